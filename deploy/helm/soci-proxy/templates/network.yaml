apiVersion: v1
kind: Service
metadata:
  name: {{ include "soci-proxy.name" . }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  trafficDistribution: PreferClose
  selector: {{- include "soci-proxy.selector" . | nindent 4 }}
  ports:
    - { name: pull, port: {{ .Values.service.port }}, targetPort: pull }
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "soci-proxy.name" . }}-admin
spec:
  clusterIP: None
  selector: {{- include "soci-proxy.selector" . | nindent 4 }}
  ports:
    - { name: admin, port: 5001, targetPort: admin }
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "soci-proxy.name" . }}
spec:
  podSelector:
    matchLabels: {{- include "soci-proxy.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{ port: 5000 }]
      from:
        {{- range .Values.networkPolicy.nodeCidrs }}
        - ipBlock: { cidr: {{ quote . }} }
        {{- end }}
    - ports: [{ port: 5001 }]
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ append .Values.networkPolicy.adminNamespaces .Release.Namespace | toJson }}
{{- end }}
