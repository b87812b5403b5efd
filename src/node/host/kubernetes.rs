//! Reads and updates this node in the Kubernetes API: its labels, its start-up taint, and the pods assigned to it.

use std::{path::Path, time::Duration};

use k8s_openapi::api::{
    authentication::v1::SelfSubjectReview,
    core::v1::{Node, Pod},
};
use kube::{
    Api, Client, Config,
    api::{ListParams, Patch},
    config::Kubeconfig,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::services::Service;
use crate::{base::net::Proxies, node::Error};

/// The agent sets this label to `ok`, or to the code of `doctor`'s first finding that is not a warning.
pub const HEALTH: &str = "soci-proxy/health";
/// The DaemonSet sets this label to `ready`, or to the reason why the node is not ready.
pub const SETUP: &str = "soci-proxy/setup";
/// The chart gives its DaemonSet's pods this label.
const SETUP_PODS: &str = "app.kubernetes.io/name=soci-proxy-node";
/// Where kubeadm and EKS keep the kubelet's kubeconfig. These are tried if no running kubelet names one.
const KUBECONFIGS: [&str; 2] = ["/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"];
const PATIENCE: Duration = Duration::from_secs(10);

pub struct OwnNode {
    client: Client,
    node: String,
}

impl OwnNode {
    pub fn new(client: Client, node: &str) -> Self {
        Self { client, node: node.into() }
    }

    /// Connects with the kubelet's credentials, which allow labelling this node and listing its pods. Returns `None`
    /// outside Kubernetes.
    pub async fn as_kubelet() -> Result<Option<Self>, Error> {
        let kubelet = Service::Kubelet.process();
        let mut paths = kubelet.iter().filter_map(|kubelet| kubelet.flag("--kubeconfig")).chain(KUBECONFIGS);
        let Some(path) = paths.find(|path| Path::new(path).is_file()) else { return Ok(None) };
        // The cause is left out, since it may quote the file's secrets.
        let unusable = || format!("the kubelet's credentials in {path} cannot be used");
        let config = Kubeconfig::read_from(path).map_err(|_| unusable())?;
        let config = Config::from_custom_kubeconfig(config, &Default::default()).await.map_err(|_| unusable())?;
        let client = Client::try_from(Proxies::from_env().exempt_cluster(config)).map_err(|_| unusable())?;
        let review = ask(Api::all(client.clone()).create(&Default::default(), &SelfSubjectReview::default())).await?;
        let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
        let node = user.strip_prefix("system:node:").ok_or_else(|| format!("{path} does not belong to a node"))?;
        Ok(Some(Self::new(client, node)))
    }

    /// Removes our labels and annotations, which would mislead once the setup is gone. Errors are ignored.
    pub async fn clear_labels() {
        if let Ok(Some(node)) = Self::as_kubelet().await {
            let nothing = json!({ HEALTH: null, SETUP: null });
            let _ = node.patch(json!({ "metadata": { "labels": nothing, "annotations": nothing } })).await;
        }
    }

    /// Sets a label, and puts `detail` in an annotation of the same name.
    pub async fn set(&self, label: &str, value: &str, detail: Option<&str>) -> Result<(), Error> {
        self.patch(json!({ "metadata": { "labels": { label: value }, "annotations": { label: detail } } })).await
    }

    pub async fn node(&self) -> Result<Node, Error> {
        ask(Api::all(self.client.clone()).get(&self.node)).await
    }

    pub async fn remove_taint(&self, key: &str) -> Result<(), Error> {
        let node = self.node().await?;
        let all = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let kept = Vec::from_iter(all.iter().filter(|taint| taint.key != key));
        if kept.len() == all.len() {
            return Ok(());
        }
        // `resourceVersion` makes the patch fail if someone else has changed the node in the meantime.
        self.patch(
            json!({ "metadata": { "resourceVersion": node.metadata.resource_version }, "spec": { "taints": kept } }),
        )
        .await
    }

    /// Whether the chart's DaemonSet has a pod for this node, running or not.
    pub async fn has_setup_pod(&self) -> Result<bool, Error> {
        let wanted = ListParams::default().labels(SETUP_PODS).fields(&format!("spec.nodeName={}", self.node));
        Ok(!ask(Api::<Pod>::all(self.client.clone()).list_metadata(&wanted)).await?.items.is_empty())
    }

    async fn patch(&self, change: Value) -> Result<(), Error> {
        let nodes = Api::<Node>::all(self.client.clone());
        ask(nodes.patch_metadata(&self.node, &Default::default(), &Patch::Merge(change))).await.map(drop)
    }
}

pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    match timeout(PATIENCE, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(refusal))) => {
            Err(format!("Kubernetes refused a request: {:?}", refusal.message).into())
        }
        // Other errors are not shown, because they may quote what a credential helper printed.
        _ => Err("the Kubernetes API cannot be reached".into()),
    }
}
