image:
  # Required: where you pushed the Dockerfile's image. Nodes must be able to pull it while the proxy is down.
  repository: ""
  # Left empty, it is the chart's appVersion.
  tag: ""
  # An image digest (sha256:…). If it is set, the tag is ignored.
  digest: ""
  pullSecrets: []

# More than one replica needs a bucket.
replicas: 1
# s3://NAME/PREFIX, and its region.
bucket: ""
region: ""

# Each entry is NAME or NAME=URL. Left empty, the upstreams are those in `config`, or else the well-known public registries.
upstreams: []
# Who may pull: open, passthrough or clients. Left empty, it is the mode in `config`, or else passthrough, in which a
# private image is served only to a pod whose pull secret its registry accepts.
access: ""
# Further settings, as the text of a config file. Unless it is set here, redirect is "background".
# Set saturated_at to a little under the sustained rate of a replica's network.
config: ""
# Further variables and volumes, for credentials and OTEL_*.
env: []
volumes: []
volumeMounts: []

# With neither of these, the chart makes a CA and a certificate, and keeps them through upgrades. A tool that only renders
# the chart, such as Argo CD, would make new ones at each sync, so set one of them there.
tls:
  # A kubernetes.io/tls secret of yours. It must name <release>.<namespace>.svc, or the address at which nodes reach the
  # proxy. A renewed certificate is used without a restart.
  secret: ""
  # The issuer from which cert-manager is to get the certificate, such as { name: internal, kind: ClusterIssuer }.
  issuerRef: {}

admin:
  # A secret whose key `token` holds the token for the admin API and the status page. Left empty, the chart makes one.
  tokenSecret: ""

nodes:
  # A privileged DaemonSet that sets nodes up for lazy starts. Turning it off, or taking a node out of the selector,
  # undoes that.
  enabled: false
  # The labels of the nodes to set up. Left empty, it is every Linux node.
  selector: {}
  # The registries that nodes pull through the proxy. Left empty, they are `upstreams`, or else the well-known ones.
  registries: []
  # The proxy as nodes reach it, such as https://proxy.example:5000. Left empty, it is the service's cluster IP.
  proxy: ""
  # The key of the TLS secret that holds the CA for nodes to trust. Leave it empty if they trust the certificate anyway.
  caKey: ca.crt
  # Allow pods' pull credentials to reach the proxy without TLS, from nodes that are set up with an http:// address.
  plainHttp: false
  # Remove the taint startup-taint.cluster-autoscaler.kubernetes.io/soci-proxy, or soci-proxy/not-ready, from each node once
  # it is set up. Your node pool must add the taint.
  startupTaint: false
  # A pull is finished once its start has run for this long, or has read nothing for a twelfth of it.
  finishAfter: 1m
  # A node's setup is undone once it has had none of the DaemonSet's pods for this long.
  undoAfter: 20s
  # The port for the agent's metrics, on every interface of the node. The next port is also used, on loopback.
  port: 5003
  # Further arguments, as node-config takes them.
  extraArgs: []
  tolerations: [{ operator: Exists }]
  priorityClassName: system-node-critical
  resources:
    requests: { cpu: 10m, memory: 32Mi }

test:
  # The image that `helm test` removes from a node and starts lazily. It must come from one of nodes.registries, and no
  # other pod may use it or its layers. It is pulled with image.pullSecrets.
  image: docker.io/library/debian:12.0-slim
  command: ["true"]

warm:
  # Images that the proxy keeps cached and indexed, following their tags.
  images: []
  pods:
    # Warm the images of pending pods while their nodes boot. This gives the proxy a role that lists and watches pods.
    enabled: false
    # Left empty, it is every namespace.
    namespaces: []
    # Patterns of <upstream>/<repository>. Left empty, it is every repository.
    repositories: []
    # The pull secrets that the proxy may read, by namespace, such as { training: [registry] }. It uses them only with
    # access = passthrough.
    pullSecrets: {}

cache:
  # `volume` claims a persistent volume for each replica. `emptyDir` uses the node's disk, and is lost with the pod.
  # `auto` is a volume, unless the cluster has no default storage class and none is named here, as on a new EKS cluster.
  kind: auto
  # An emptyDir takes at most half of the smallest disk among the nodes that nodeSelector names, and the pod requests that.
  # To enlarge a volume later, enlarge its claims first: the upgrade tells you how.
  size: 200Gi
  # Left empty, the cluster's default. A volume's throughput bounds a cold pull.
  storageClass: ""

serviceAccount:
  # Left empty, the release's name. Pod Identity refers to it.
  name: ""
  # For IRSA.
  roleArn: ""

service:
  # ClusterIP, NodePort or LoadBalancer.
  type: ClusterIP
  # Nodes do not use the cluster's DNS, so they know the proxy by this address. Set it to choose it in advance.
  clusterIP: ""
  port: 5000
  # For NodePort and LoadBalancer. At 0, Kubernetes chooses one.
  nodePort: 0
  # Ask AWS, Google Cloud or Azure for a load balancer that only the private network reaches.
  internal: false
  loadBalancerClass: ""
  # SingleStack, PreferDualStack or RequireDualStack. The proxy listens on IPv4 and IPv6.
  ipFamilyPolicy: ""
  annotations: {}

networkPolicy:
  enabled: true
  # The address ranges that may pull. Narrow them to the nodes' subnets.
  nodeCidrs: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16, 100.64.0.0/10, "fc00::/7"]
  # Namespaces that may reach the admin port, besides the release's own.
  adminNamespaces: [monitoring]

monitoring:
  # A PodMonitor and a PrometheusRule for the Prometheus Operator, and a dashboard for Grafana's sidecar.
  enabled: false
  labels: {}

# A quarter of the memory limit becomes the memory tier. Responses that clients have not read yet may hold an eighth.
# These fit a node of two vCPUs. The proxy uses every core that is idle, and a large fleet needs more: see docs/capacity.md.
resources:
  requests: { cpu: 250m, memory: 1Gi }
  limits: { memory: 2Gi }

# Starting containers read from these pods, so by default they avoid Spot nodes and autoscalers' consolidation.
allowSpot: false
podAnnotations:
  karpenter.sh/do-not-disrupt: "true"
  cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
nodeSelector: {}
# A nodeAffinity here replaces the one that avoids Spot.
affinity: {}
tolerations: []
priorityClassName: ""
