image:
  # Required: where you pushed the Dockerfile's image. Nodes must be able to pull it while the proxy is down.
  repository: ""
  # Left empty, it is the chart's appVersion.
  tag: ""
  pullSecrets: []

# More than one needs a bucket.
replicas: 1
# s3://NAME/PREFIX, and its region.
bucket: ""
region: ""

# NAME or NAME=URL. Left empty, they are those of `config`, or else the well-known public registries.
upstreams: []
# open, passthrough or clients. It must be chosen once an upstream has credentials, as ECR does.
access: ""
# Further settings, as the text of a config file.
config: ""
# Further variables and volumes, for credentials and OTEL_*.
env: []
volumes: []
volumeMounts: []

tls:
  # A kubernetes.io/tls secret. A renewed certificate is used without a restart.
  secret: ""

admin:
  # A secret whose key `token` opens the API and the status page. Left empty, the chart makes one.
  tokenSecret: ""

cache:
  size: 200Gi
  # Left empty, the cluster's default. A volume's throughput bounds a cold pull.
  storageClass: ""

serviceAccount:
  # Left empty, the release's name. Pod Identity refers to it.
  name: ""
  # For IRSA.
  roleArn: ""

service:
  type: ClusterIP
  # Nodes do not use the cluster's DNS, so they know the proxy by this address. Fix it, to know it beforehand.
  clusterIP: ""
  port: 5000
  annotations: {}

networkPolicy:
  enabled: true
  # Who may pull. Narrow it to the nodes' subnets.
  nodeCidrs: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  # Namespaces that may reach the admin port, besides the release's own.
  adminNamespaces: [monitoring]

monitoring:
  # A PodMonitor and a PrometheusRule for the Prometheus Operator, and a dashboard for Grafana's sidecar.
  enabled: false
  labels: {}

# A quarter of the memory limit becomes the memory tier.
resources:
  requests: { cpu: "2", memory: 8Gi }
  limits: { memory: 8Gi }

# Running containers read from these pods, so by default they avoid Spot and consolidation.
allowSpot: false
podAnnotations:
  karpenter.sh/do-not-disrupt: "true"
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
nodeSelector: {}
tolerations: []
priorityClassName: ""
