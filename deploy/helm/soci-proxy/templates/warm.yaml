{{- with (.Values.warm).pods }}{{ if .enabled }}
{{- /* A cluster role's name must not clash with that of a release in another namespace. */}}
{{- $name := printf "%s-%s" $.Release.Namespace (include "soci-proxy.name" $) }}
{{- $grants := list }}
{{- range .namespaces | default list | uniq | default (list "") }}
  {{- $rule := dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list" "watch") }}
  {{- $grants = append $grants (dict "name" (printf "%s-pods" $name) "namespace" . "rule" $rule) }}
{{- end }}
{{- range $namespace, $secrets := .pullSecrets }}
  {{- $rule := dict "apiGroups" (list "") "resources" (list "secrets") "verbs" (list "get") "resourceNames" $secrets }}
  {{- $grants = append $grants (dict "name" (printf "%s-pull-secrets" $name) "namespace" $namespace "rule" $rule) }}
{{- end }}
{{- range $grants }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := empty .namespace | ternary (pick . "name") (pick . "name" "namespace") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: [{{ toJson .rule }}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ quote .name }} }
subjects:
  - { kind: ServiceAccount, name: {{ include "soci-proxy.account" $ | quote }}, namespace: {{ quote $.Release.Namespace }} }
{{- end }}
{{- end }}{{ end }}
