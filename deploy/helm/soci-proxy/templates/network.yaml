{{- $service := .Values.service }}
{{- $annotations := deepCopy $service.annotations }}
{{- if $service.internal }}
  {{- if ne $service.type "LoadBalancer" }}{{ fail "service.internal needs service.type=LoadBalancer" }}{{ end }}
  {{- $_ := merge $annotations (dict
        "service.beta.kubernetes.io/aws-load-balancer-scheme" "internal"
        "service.beta.kubernetes.io/aws-load-balancer-internal" "true"
        "service.beta.kubernetes.io/azure-load-balancer-internal" "true"
        "networking.gke.io/load-balancer-type" "Internal") }}
{{- end }}
{{- if and $service.nodePort (eq $service.type "ClusterIP") }}{{ fail "service.nodePort needs service.type=NodePort" }}{{ end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "soci-proxy.name" . }}
  annotations: {{ toJson $annotations }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  {{- with $service.loadBalancerClass }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  {{- with $service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  trafficDistribution: PreferClose
  selector: {{- include "soci-proxy.selector" . | nindent 4 }}
  ports:
    - { name: pull, port: {{ .Values.service.port }}, targetPort: pull{{ with $service.nodePort }}, nodePort: {{ . }}{{ end }} }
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
