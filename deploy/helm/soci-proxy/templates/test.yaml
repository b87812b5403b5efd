{{- if .Values.nodes.enabled }}
{{- $name := printf "%s-test" (include "soci-proxy.name" .) }}
{{- $image := (.Values.test).image | default "docker.io/library/debian:12.0-slim" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules: [{ apiGroups: [""], resources: [events], verbs: [list] }]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }} }]
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  serviceAccountName: {{ $name }}
  # Only the last container gets the token. The image under test may be anybody's.
  automountServiceAccountToken: false
  enableServiceLinks: false
  nodeSelector: { soci-proxy/setup: ready, soci-proxy/health: ok }
  tolerations: {{ toJson .Values.nodes.tolerations }}
  imagePullSecrets: {{ include "soci-proxy.pullSecrets" . }}
  initContainers:
    # An image that an earlier test has left on the node would not be pulled again.
    - name: forget
      image: {{ include "soci-proxy.image" . | quote }}
      imagePullPolicy: IfNotPresent
      args: [node-test, {{ quote $image }}]
      env: [{ name: SOCI_PROXY_HOST_ROOT, value: /host }]
      securityContext: { runAsUser: 0, runAsGroup: 0, privileged: true }
      volumeMounts: [{ name: host, mountPath: /host, readOnly: true }]
    - name: lazy
      image: {{ quote $image }}
      imagePullPolicy: IfNotPresent
      command: {{ (.Values.test).command | default (list "true") | toJson }}
      securityContext: { runAsUser: 65532, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
  containers:
    - name: judge
      image: {{ include "soci-proxy.image" . | quote }}
      imagePullPolicy: IfNotPresent
      args: [node-test, {{ quote $image }}, --judge=$(POD_UID)]
      env:
        - name: POD_UID
          valueFrom: { fieldRef: { fieldPath: metadata.uid } }
      volumeMounts: [{ name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true }]
  volumes:
    - { name: host, hostPath: { path: / } }
    - name: account
      projected:
        sources:
          - serviceAccountToken: { path: token }
          - configMap: { name: kube-root-ca.crt }
          - downwardAPI: { items: [{ path: namespace, fieldRef: { fieldPath: metadata.namespace } }] }
{{- end }}
