//! Recognises the images that a node needs in order to reach the proxy. They are not indexed by default: if one were
//! started lazily, it would need the proxy in order to start, and the node would need it in order to reach the proxy.

use crate::oci::Repository;

/// These match the last component of a repository's name, in any registry.
const PROGRAMS: [&str; 20] = [
    "amazon-k8s-cni",
    "amazon-k8s-cni-init",
    "aws-ebs-csi-driver",
    "aws-network-policy-agent",
    "coredns",
    "csi-node-driver-registrar",
    "eks-pod-identity-agent",
    "etcd",
    "flannel",
    "flannel-cni-plugin",
    "k8s-dns-node-cache",
    "kindnetd",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-router",
    "kube-scheduler",
    "kube-vip",
    "pause",
    "soci-proxy",
];

/// These match any component of the name, because these network plugins have many images each.
const PROJECTS: [&str; 4] = ["antrea", "calico", "cilium", "tigera"];

pub fn is_essential(repository: &Repository) -> bool {
    let mut components = repository.as_str().rsplit('/');
    components.clone().next().is_some_and(|last| PROGRAMS.contains(&last))
        || components.any(|component| PROJECTS.contains(&component))
}
