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

{{/* cert-manager gets a secret of another name, so that it and Helm never own the same one. */}}
{{- define "soci-proxy.tlsSecret" -}}
{{ .Values.tls.secret | default (printf "%s-%s" (include "soci-proxy.name" .) ((.Values.tls.issuerRef).name | empty | ternary "tls" "issued")) }}
{{- end }}

{{/* Nodes dial the service's cluster IP, which is not known before the install, and accept this name in the certificate. */}}
{{- define "soci-proxy.tlsName" -}}
{{ include "soci-proxy.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{/* This is not empty if the config sets this key for the whole proxy. A variable of the chart's would override that. */}}
{{- define "soci-proxy.isInConfig" -}}
{{- $topLevel := first (regexSplit `(?m)^\s*\[` (.config | default "") 2) }}
{{- if regexMatch (printf `(?m)^\s*["']?%s["']?\s*=` .key) $topLevel }}true{{ end }}
{{- end }}

{{/* This is not empty if the operator has chosen a mode that asks for credentials. */}}
{{- define "soci-proxy.choseLogins" -}}
{{- if or (has .Values.access (list "passthrough" "clients")) (regexMatch `access\s*=\s*["'](passthrough|clients)` .Values.config) }}true{{ end }}
{{- end }}

{{/*
The size of a cache in an emptyDir: cache.size, or half of the smallest disk that the pod may be given, so that it fits beside
the node's images.
*/}}
{{- define "soci-proxy.emptyDirSize" -}}
{{- $size := include "soci-proxy.gibibytes" .Values.cache.size | int64 }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
  {{- $disk := dig "status" "allocatable" "ephemeral-storage" "0" $node }}
  {{- $bytes := mul (regexFind "^[0-9]+" $disk) (get $units (regexFind "[A-Za-z]*$" $disk)) }}
  {{- range $label, $value := $.Values.nodeSelector }}
    {{- if ne (dig "metadata" "labels" $label "" $node) $value }}{{ $bytes = 0 }}{{ end }}
  {{- end }}
  {{- if $bytes }}{{ $size = min $size (max 1 (div $bytes 2147483648)) }}{{ end }}
{{- end }}
{{- $size }}Gi
{{- end }}

{{- define "soci-proxy.config" -}}
{{ .Values.config }}

# Started lazily, the proxy would read its own files from itself.
[[rule]]
repositories = [{{ .Values.image.repository | quote }}]
index = false
{{- if ((.Values.warm).pods).enabled }}

[warm_pods]
namespaces = {{ .Values.warm.pods.namespaces | default list | uniq | toJson }}
repositories = {{ .Values.warm.pods.repositories | default list | toJson }}
{{- end }}
{{- end }}

{{- define "soci-proxy.image" -}}
{{ with .Values.image }}{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}{{ end }}
{{- end }}

{{- define "soci-proxy.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{ name: {{ quote . }} }, {{ end }}]
{{- end }}

{{/* Cluster Autoscaler grows an empty pool only if its taint has the first key's prefix. Any other pool may have either. */}}
{{- define "soci-proxy.startupTaints" -}}
startup-taint.cluster-autoscaler.kubernetes.io/soci-proxy,soci-proxy/not-ready
{{- end }}

{{/* The agent looks for pods with this name to tell whether its node is still wanted. */}}
{{- define "soci-proxy.nodeSelector" -}}
app.kubernetes.io/name: soci-proxy-node
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/*
The cache's volume claim as JSON, which is empty for an emptyDir. Kubernetes lets no StatefulSet change its claim, so
an installed one keeps its own, and a change that cannot be made is refused with the steps that make it.
*/}}
{{- define "soci-proxy.claim" -}}
{{- $name := include "soci-proxy.name" . }}
{{- $cache := .Values.cache }}
{{- $installed := lookup "apps/v1" "StatefulSet" .Release.Namespace $name }}
{{- $earlier := dig "spec" "volumeClaimTemplates" list $installed | first }}
{{- $isVolume := ne $cache.kind "emptyDir" }}
{{- if and (eq $cache.kind "auto") (not $cache.storageClass) }}
  {{- if $installed }}
    {{- $isVolume = not (empty $earlier) }}
  {{- else }}
    {{- /* Without a cluster to ask, as in `helm template`, the list itself is empty. */}}
    {{- with lookup "storage.k8s.io/v1" "StorageClass" "" "" }}
      {{- $isVolume = false }}
      {{- range .items }}
        {{- if eq (dig "metadata" "annotations" "storageclass.kubernetes.io/is-default-class" "" .) "true" }}{{ $isVolume = true }}{{ end }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $kubectl := printf "kubectl --namespace %s" .Release.Namespace }}
{{- if and $installed (or (eq $isVolume (empty $earlier)) (and $earlier (ne (dig "spec" "storageClassName" "" $earlier) $cache.storageClass))) }}
  {{- fail (printf "Kubernetes cannot change the kind or the storage class of a StatefulSet's cache. Run `%s delete statefulset %s --cascade=orphan`, which keeps the pods running, and upgrade again. Existing claims keep their class until you delete them." $kubectl $name) }}
{{- end }}
{{- $size := $cache.size }}
{{- if $earlier }}
  {{- $size = $earlier.spec.resources.requests.storage }}
  {{- range until (int .Values.replicas) }}
    {{- $claim := printf "cache-%s-%d" $name . }}
    {{- $has := dig "spec" "resources" "requests" "storage" $size (lookup "v1" "PersistentVolumeClaim" $.Release.Namespace $claim) }}
    {{- if lt (include "soci-proxy.gibibytes" $has | int) (include "soci-proxy.gibibytes" $cache.size | int) }}
      {{- fail (printf "cache.size is %s, but the claim %s has %s, and Helm cannot resize it. If its storage class allows expansion, run `%s patch pvc %s --patch '{\"spec\":{\"resources\":{\"requests\":{\"storage\":\"%s\"}}}}'` for each replica, and upgrade again. For a replica that is yet to come, first run `%s delete statefulset %s --cascade=orphan`." $cache.size $claim $has $kubectl $claim $cache.size $kubectl $name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $isVolume | ternary (dict "size" $size) dict | toJson }}
{{- end }}

{{- define "soci-proxy.gibibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (hasSuffix "Ti" . | ternary 1024 1) }}
{{- end }}
