apiVersion: v2
name: soci-proxy
description: A pull-through registry proxy that makes any image start lazily
version: 0.1.0
appVersion: 0.1.0
# For the preStop sleep, and trafficDistribution.
kubeVersion: ">=1.31.0-0"
