{{- define "soci-proxy.name" -}}
{{ contains "soci-proxy" .Release.Name | ternary .Release.Name (printf "%s-soci-proxy" .Release.Name) | trunc 45 | trimSuffix "-" }}
{{- end }}

{{- define "soci-proxy.selector" -}}
app.kubernetes.io/name: soci-proxy
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "soci-proxy.account" -}}
{{ .Values.serviceAccount.name | default (include "soci-proxy.name" .) }}
{{- end }}

{{- define "soci-proxy.tokenSecret" -}}
{{ .Values.admin.tokenSecret | default (printf "%s-admin" (include "soci-proxy.name" .)) }}
{{- end }}

{{- define "soci-proxy.config" -}}
{{ .Values.config }}

# Started lazily, the proxy would read its own files from itself.
[[rule]]
repositories = [{{ .Values.image.repository | quote }}]
index = false
{{- end }}
