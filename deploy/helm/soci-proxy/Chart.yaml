apiVersion: v2
name: soci-proxy
description: A pull-through registry proxy that makes any image start lazily
version: 0.1.0
appVersion: 0.1.0
# The preStop sleep and the service's trafficDistribution need this version.
kubeVersion: ">=1.31.0-0"
