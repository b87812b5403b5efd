apiVersion: v2
name: soci-proxy
description: A pull-through registry proxy that makes any image start lazily
version: 0.2.0
appVersion: 0.2.0
# The preStop sleep and the service's trafficDistribution need this version.
kubeVersion: ">=1.31.0-0"
