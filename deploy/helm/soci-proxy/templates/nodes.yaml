{{- if .Values.nodes.enabled }}
{{- $name := printf "%s-node" (include "soci-proxy.name" .) }}
{{- $nodes := .Values.nodes }}
{{- $registries := $nodes.registries }}
{{- if not $registries }}
  {{- range .Values.upstreams }}
    {{- if contains "*" . }}{{ fail "nodes cannot take a pattern of upstreams: name each registry in nodes.registries" }}{{ end }}
    {{- $registries = append $registries (splitList "=" . | first) }}
  {{- end }}
{{- end }}
{{- if not $registries }}
  {{- if regexMatch `\[\[\s*upstream\s*\]\]` .Values.config }}{{ fail "the upstreams are in config: name them in nodes.registries too" }}{{ end }}
  {{- $registries = list "docker.io" "public.ecr.aws" "ghcr.io" "quay.io" "nvcr.io" "registry.k8s.io" "gcr.io" "mcr.microsoft.com" "registry.gitlab.com" }}
{{- end }}
{{- $proxy := $nodes.proxy | default (printf "https://cluster-ip:%d" (int .Values.service.port)) }}
{{- $isPlain := hasPrefix "http://" $proxy }}
{{- if and $isPlain (include "soci-proxy.choseLogins" .) (not $nodes.plainHttp) }}
  {{- fail "pods' pull credentials would reach the proxy in clear: give nodes.proxy https://, or set nodes.plainHttp=true" }}
{{- end }}
{{- $hasCa := and $nodes.caKey (not $isPlain) }}
{{- $selector := dict "kubernetes.io/os" "linux" }}
{{- range $label, $value := $nodes.selector }}{{ $_ := set $selector $label (toString $value) }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
rules:
  # The pod sets its node's label and removes the start-up taint.
  - { apiGroups: [""], resources: [nodes], verbs: [get, patch] }
  # It sets the condition of a node that has the stock snapshotter, and so no agent.
  - { apiGroups: [""], resources: [nodes/status], verbs: [patch] }
  - { apiGroups: [""], resources: [services], resourceNames: [{{ include "soci-proxy.name" . }}], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ .Release.Namespace }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }]
{{- if hasPrefix "system-" $nodes.priorityClassName }}
---
# GKE admits a pod of a system priority class only into a namespace that has a quota for it. This one limits nothing.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ $name }}
spec:
  hard: { pods: 1M }
  scopeSelector:
    matchExpressions: [{ scopeName: PriorityClass, operator: In, values: [{{ quote $nodes.priorityClassName }}] }]
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
spec:
  selector:
    matchLabels: {{- include "soci-proxy.nodeSelector" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: { maxUnavailable: 10% }
  template:
    metadata:
      labels: {{- include "soci-proxy.nodeSelector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      enableServiceLinks: false
      hostPID: true
      # The pod must start before the network plugin does.
      hostNetwork: true
      # This gives the pod time to finish restarting the node's daemons before it exits.
      terminationGracePeriodSeconds: 180
      priorityClassName: {{ $nodes.priorityClassName | quote }}
      nodeSelector: {{ toJson $selector }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  - { key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate] }
      tolerations: {{ toJson $nodes.tolerations }}
      imagePullSecrets: {{ include "soci-proxy.pullSecrets" . }}
      containers:
        - name: setup
          image: {{ include "soci-proxy.image" . | quote }}
          imagePullPolicy: IfNotPresent
          args:
            - node-setup
            - {{ printf "--proxy=%s" $proxy | quote }}
            - {{ printf "--registry=%s" (join "," $registries) | quote }}
            - --agent-listen=:{{ $nodes.port }}
            - --ready-port={{ add1 $nodes.port }}
            - --finish-after={{ $nodes.finishAfter }}
            - --undo-after={{ $nodes.undoAfter }}
            {{- if not $nodes.proxy }}
            - --service={{ include "soci-proxy.name" . }}
            {{- end }}
            {{- if $isPlain }}
            - --plain-http
            {{- else }}
            - --tls-name={{ include "soci-proxy.tlsName" . }}
            {{- end }}
            {{- if $hasCa }}
            - --ca-cert=/etc/soci-proxy/ca/ca.crt
            {{- end }}
            {{- if $nodes.startupTaint }}
            - --startup-taint={{ include "soci-proxy.startupTaints" . }}
            {{- end }}
            {{- with $nodes.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            # With this, `kubectl exec` of doctor, node-config or agent concerns the node.
            - { name: SOCI_PROXY_HOST_ROOT, value: /proc/1/root }
          ports:
            - { name: agent, containerPort: {{ $nodes.port }} }
          readinessProbe:
            tcpSocket: { host: 127.0.0.1, port: {{ add1 $nodes.port }} }
            periodSeconds: 2
          resources: {{ toJson $nodes.resources }}
          securityContext: { privileged: true, runAsUser: 0, runAsGroup: 0 }
          {{- if $hasCa }}
          volumeMounts:
            - { name: ca, mountPath: /etc/soci-proxy/ca, readOnly: true }
      volumes:
        # Mount only the CA certificate, so that the private key stays with the proxy.
        - name: ca
          secret:
            secretName: {{ include "soci-proxy.tlsSecret" . | quote }}
            items: [{ key: {{ quote $nodes.caKey }}, path: ca.crt }]
          {{- end }}
{{- end }}
