{{- $claim := include "soci-proxy.claim" . | fromJson }}
{{- $size := .Values.cache.size }}
{{- $resources := deepCopy .Values.resources }}
{{- if not $claim }}
  {{- $size = include "soci-proxy.emptyDirSize" . }}
  {{- $_ := merge $resources (dict "requests" (dict "ephemeral-storage" $size)) }}
{{- end }}
{{- /*
Beside TLS of the chart's making the proxy serves plain HTTP, for nodes that were set up that way. They are asked for credentials
only if the operator has chosen both a mode that needs them and a way without the chart's TLS.
*/}}
{{- $mayBePlain := or .Values.nodes.plainHttp (not .Values.nodes.enabled) .Values.nodes.proxy }}
{{- $plainHttp := and (include "soci-proxy.choseLogins" .) $mayBePlain | empty | ternary "anonymous" "always" }}
{{- /* An operator may have mounted a certificate, and named it in the config. */}}
{{- $hasTls := or .Values.tls.secret (not (regexMatch `(?m)^\s*(tls_cert\s*=|\[\[\s*certificate)` .Values.config)) }}
{{- $isOwnTls := and $hasTls (not .Values.tls.secret) }}
{{- $affinity := deepCopy .Values.affinity }}
{{- if not (or .Values.allowSpot $affinity.nodeAffinity) }}
  {{- $onDemand := list
        (dict "key" "karpenter.sh/capacity-type" "operator" "NotIn" "values" (list "spot"))
        (dict "key" "eks.amazonaws.com/capacityType" "operator" "NotIn" "values" (list "SPOT")) }}
  {{- $terms := dict "nodeSelectorTerms" (list (dict "matchExpressions" $onDemand)) }}
  {{- $_ := set $affinity "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" $terms) }}
{{- end }}
{{- $tolerations := .Values.tolerations }}
{{- if .Values.nodes.startupTaint }}
  {{- /* A node keeps the taint while it waits for the proxy, and the proxy may have no other node to run on. */}}
  {{- range splitList "," (include "soci-proxy.startupTaints" .) }}
    {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists") }}
  {{- end }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "soci-proxy.name" . }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "soci-proxy.name" . }}-admin
  podManagementPolicy: Parallel
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "soci-proxy.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "soci-proxy.selector" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "soci-proxy.config" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ include "soci-proxy.account" . | quote }}
      {{- if ((.Values.warm).pods).enabled }}
      automountServiceAccountToken: true
      {{- end }}
      # Service links for a service named soci-proxy would set SOCI_PROXY_* variables, which the proxy reads.
      enableServiceLinks: false
      # This covers the preStop sleep, drain_timeout and a margin.
      terminationGracePeriodSeconds: 45
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson $tolerations }}
      imagePullSecrets: {{ include "soci-proxy.pullSecrets" . }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity: {{ toJson $affinity }}
      topologySpreadConstraints:
        {{- range list "topology.kubernetes.io/zone" "kubernetes.io/hostname" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "soci-proxy.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: soci-proxy
          image: {{ include "soci-proxy.image" . | quote }}
          imagePullPolicy: IfNotPresent
          env:
            {{- $defaults := dict }}
            {{- range $key, $value := dict "access" "passthrough" "redirect" "background" "plain_http" (and $isOwnTls $plainHttp) }}
              {{- if not (include "soci-proxy.isInConfig" (dict "key" $key "config" $.Values.config)) }}{{ $_ := set $defaults $key $value }}{{ end }}
            {{- end }}
            {{- $hasAdminTls := and $defaults.plain_http (not (include "soci-proxy.isInConfig" (dict "key" "admin_tls_cert" "config" .Values.config))) }}
            {{- /* The kubelet mounts /etc/hosts from its own disk. A volume may be on that disk too, as on k3s and kind. */}}
            {{- $variables := dict
                  "SOCI_PROXY_CONFIG" "/etc/soci-proxy/config/config.toml"
                  "SOCI_PROXY_CACHE_SIZE" (printf "%sB" $size)
                  "SOCI_PROXY_KUBELET_DISK" "/etc/hosts"
                  "SOCI_PROXY_LOG_FORMAT" "json"
                  "SOCI_PROXY_BUCKET" .Values.bucket
                  "SOCI_PROXY_UPSTREAM" (join "," .Values.upstreams)
                  "SOCI_PROXY_WARM_IMAGES" (join "," (.Values.warm).images)
                  "SOCI_PROXY_ACCESS" (.Values.access | default $defaults.access)
                  "SOCI_PROXY_REDIRECT" $defaults.redirect
                  "SOCI_PROXY_PLAIN_HTTP" $defaults.plain_http
                  "SOCI_PROXY_TLS_CERT" (and $hasTls "/etc/soci-proxy/tls/tls.crt")
                  "SOCI_PROXY_TLS_KEY" (and $hasTls "/etc/soci-proxy/tls/tls.key")
                  "SOCI_PROXY_ADMIN_TLS_CERT" (and $hasAdminTls "/etc/soci-proxy/tls/tls.crt")
                  "SOCI_PROXY_ADMIN_TLS_KEY" (and $hasAdminTls "/etc/soci-proxy/tls/tls.key")
                  "AWS_REGION" .Values.region }}
            {{- range .Values.env }}{{ $_ := unset $variables .name }}{{ end }}
            {{- range $name, $value := $variables }}{{ if $value }}
            - { name: {{ $name }}, value: {{ quote $value }} }
            {{- end }}{{ end }}
            - name: SOCI_PROXY_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ include "soci-proxy.tokenSecret" . | quote }}, key: token }
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - { name: pull, containerPort: 5000 }
            - { name: admin, containerPort: 5001 }
          readinessProbe:
            httpGet: { path: /readyz, port: admin }
            periodSeconds: 2
            timeoutSeconds: 5
          # The liveness probe is lenient, because killing a busy replica breaks its responses in flight.
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Keep serving until every node's kube-proxy has stopped sending connections to this pod.
            preStop:
              sleep: { seconds: 10 }
          resources: {{ toJson $resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /var/cache/soci-proxy }
            - { name: config, mountPath: /etc/soci-proxy/config, readOnly: true }
            {{- if $hasTls }}
            - { name: tls, mountPath: /etc/soci-proxy/tls, readOnly: true }
            {{- end }}
            {{- with .Values.volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- if not $claim }}
        # There is no sizeLimit, because a pod that exceeds one is evicted. The proxy evicts layer data itself to stay
        # within what it requests.
        - { name: cache, emptyDir: {} }
        {{- end }}
        - name: config
          configMap:
            name: {{ include "soci-proxy.name" . }}
        {{- if $hasTls }}
        - name: tls
          secret: { secretName: {{ include "soci-proxy.tlsSecret" . | quote }} }
        {{- end }}
        {{- with .Values.volumes }}{{ toYaml . | nindent 8 }}{{ end }}
  {{- if $claim }}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.cache.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ $claim.size }} }
  {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "soci-proxy.name" . }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "soci-proxy.selector" . | nindent 6 }}
