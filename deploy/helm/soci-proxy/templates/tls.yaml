{{- $name := include "soci-proxy.name" . }}
{{- $secret := include "soci-proxy.tlsSecret" . }}
{{- $names := list (include "soci-proxy.tlsName" .) (printf "%s-admin.%s.svc" $name .Release.Namespace) }}
{{- $addresses := compact (list .Values.service.clusterIP) }}
{{- with .Values.nodes.proxy }}
  {{- $host := (urlParse .).hostname }}
  {{- if regexMatch `^[0-9.]+$|:` $host }}{{ $addresses = append $addresses $host | uniq }}{{ else }}{{ $names = append $names $host | uniq }}{{ end }}
{{- end }}
{{- if (.Values.tls.issuerRef).name }}
{{- if .Values.tls.secret }}{{ fail "set either tls.secret or tls.issuerRef" }}{{ end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: {{ $name }}
spec:
  secretName: {{ $secret }}
  issuerRef: {{ toJson .Values.tls.issuerRef }}
  dnsNames: {{ toJson $names }}
  ipAddresses: {{ toJson $addresses }}
{{- else if not .Values.tls.secret }}
{{- /* The CA is made once. The certificate is made again only for other names, which nodes do not notice. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (printf "%s-ca" $name)).data }}
{{- $authority := dict }}
{{- if $kept }}
  {{- $authority = buildCustomCert (get $kept "tls.crt") (get $kept "tls.key") }}
{{- else }}
  {{- $authority = genCA (printf "%s in %s" $name .Release.Namespace | trunc 64) 3650 }}
{{- end }}
{{- $issuedFor := list $names $addresses $authority.Cert | toJson | sha256sum }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace $secret }}
{{- $data := $earlier.data }}
{{- if ne (dig "metadata" "annotations" "soci-proxy/issued-for" "" $earlier) $issuedFor }}
  {{- $own := genSignedCert "soci-proxy" $addresses $names 3650 $authority }}
  {{- $data = dict "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) "ca.crt" (b64enc $authority.Cert) }}
{{- end }}
# No pod mounts this secret.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-ca
type: kubernetes.io/tls
data: {{ dict "tls.crt" (b64enc $authority.Cert) "tls.key" (b64enc $authority.Key) | toJson }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  annotations:
    soci-proxy/issued-for: {{ quote $issuedFor }}
type: kubernetes.io/tls
data: {{ toJson $data }}
{{- end }}
