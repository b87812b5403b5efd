{{- if .Values.monitoring.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "soci-proxy.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "soci-proxy.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: admin
{{- if .Values.nodes.enabled }}
---
# The DaemonSet's pods have their nodes' addresses, at which the agents answer.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "soci-proxy.name" . }}-node
  labels: {{ toJson .Values.monitoring.labels }}
spec:
  selector:
    matchLabels: {{- include "soci-proxy.nodeSelector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: agent
      relabelings:
        - { sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance }
        - { replacement: soci-proxy-agent, targetLabel: job }
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "soci-proxy.name" . }}
  labels: {{ toJson .Values.monitoring.labels }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "soci-proxy.name" . }}-dashboard
  labels: { grafana_dashboard: "1" }
data:
  soci-proxy.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
