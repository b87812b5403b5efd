apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "soci-proxy.name" . }}
data:
  config.toml: {{ include "soci-proxy.config" . | quote }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "soci-proxy.account" . | quote }}
  {{- with .Values.serviceAccount.roleArn }}
  annotations:
    eks.amazonaws.com/role-arn: {{ quote . }}
  {{- end }}
automountServiceAccountToken: false
{{- if not .Values.admin.tokenSecret }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "soci-proxy.tokenSecret" .) }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "soci-proxy.tokenSecret" . }}
data:
  token: {{ dig "data" "token" (randAlphaNum 40 | b64enc) $earlier | quote }}
{{- end }}
