//! Reads and updates this node in the Kubernetes API: its labels, condition and start-up taint, and its pods' events.

use std::{path::Path, sync::LazyLock, time::Duration};

use k8s_openapi::api::{
    authentication::v1::SelfSubjectReview,
    core::v1::{Event, Node, Pod},
};
use kube::{
    Api, Client, Config,
    api::{ListParams, Patch},
    config::Kubeconfig,
};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    installation::Installation,
    processes::{HostProcess, flag_in},
    services::Service,
};
use crate::{
    base::{clock::Timestamp, lru::Lru},
    node::Error,
    store::nonce,
};

/// The agent sets this label to `ok`, or to the code of `doctor`'s first finding that is not a warning.
pub const HEALTH: &str = "soci-proxy/health";
/// The DaemonSet sets this label to `ready`, or to the reason why the node is not ready.
pub const SETUP: &str = "soci-proxy/setup";
/// The chart gives its DaemonSet's pods this label.
const SETUP_PODS: &str = "app.kubernetes.io/name=soci-proxy-node";
/// The node's condition that is true while one of its images needs the proxy.
const NEEDED: &str = "SociProxyNeeded";
/// Where kubeadm and EKS keep the kubelet's kubeconfig. These are tried if no running kubelet names one.
const KUBECONFIGS: [&str; 2] = ["/etc/kubernetes/kubelet.conf", "/var/lib/kubelet/kubeconfig"];
/// The source of the events on pods.
pub const COMPONENT: &str = "soci-proxy";
/// Kubernetes takes no longer message in an event.
const LONGEST_MESSAGE: usize = 1024;
/// The kubelet renews its credentials, so they are read again after this long.
const CLIENT_LASTS: Duration = Duration::from_secs(60);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct PodEvent {
    pub reason: &'static str,
    pub is_warning: bool,
    pub message: String,
}

impl PodEvent {
    pub const LAZY: &str = "StartedLazily";
    pub const FULL: &str = "PulledInFull";
}

#[derive(Clone)]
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
        static CONNECTED: LazyLock<Lru<(), OwnNode>> = LazyLock::new(|| Lru::new(1).time_to_live(CLIENT_LASTS));
        match CONNECTED.get(&()) {
            None => Ok(Box::pin(Self::connect()).await?.map(|node| CONNECTED.get_with((), || node))),
            known => Ok(known),
        }
    }

    async fn connect() -> Result<Option<Self>, Error> {
        let (kubelet, installation) = (Service::Kubelet.process(), Installation::here());
        let named = kubelet.as_ref().and_then(|kubelet| flag_in(&kubelet.arguments, "kubeconfig"));
        let ranchers = installation.rancher.as_ref().map(|folder| format!("{folder}/agent/kubelet.kubeconfig"));
        let mut paths = named.into_iter().chain(ranchers.as_deref()).chain(KUBECONFIGS);
        let Some(path) = paths.find(|path| Path::new(path).is_file()) else { return Ok(None) };
        // The cause is left out, since it may quote the file's secrets.
        let unusable = || format!("the kubelet's credentials in {path} cannot be used");
        let file = Kubeconfig::read_from(path).map_err(|_| unusable())?;
        let names_proxy =
            file.clusters.iter().filter_map(|own| own.cluster.as_ref()).any(|own| own.proxy_url.is_some());
        let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await.map_err(|_| unusable())?;
        // The kubelet is known to reach the API, so its variables choose the way, and this process's do not.
        if !names_proxy {
            let variables = kubelet.as_ref().and_then(HostProcess::environment).unwrap_or_default();
            config.proxy_url = variables.proxy_for(&config.cluster_url.to_string()).and_then(|own| own.parse().ok());
        }
        let client = Client::try_from(config).map_err(|_| unusable())?;
        let review = ask(Api::all(client.clone()).create(&Default::default(), &SelfSubjectReview::default())).await?;
        let user = review.status.and_then(|status| status.user_info?.username).unwrap_or_default();
        let node = user.strip_prefix("system:node:").ok_or_else(|| format!("{path} does not belong to a node"))?;
        Ok(Some(Self::new(client, node)))
    }

    /// Removes our labels, annotations and condition, which would mislead once the setup is gone. Errors are ignored.
    pub async fn clear_labels() {
        if let Ok(Some(node)) = Self::as_kubelet().await {
            let nothing = json!({ HEALTH: null, SETUP: null });
            let _ = node.patch(json!({ "metadata": { "labels": nothing, "annotations": nothing } })).await;
            let _ = node.patch_condition(json!({ "type": NEEDED, "$patch": "delete" })).await;
        }
    }

    /// Sets a label, and puts `detail` in an annotation of the same name.
    pub async fn set(&self, label: &str, value: &str, detail: Option<&str>) -> Result<(), Error> {
        self.patch(json!({ "metadata": { "labels": { label: value }, "annotations": { label: detail } } })).await
    }

    /// Sets the condition that says whether the node still needs the proxy, for these unfinished images.
    pub async fn set_needed(&self, images: &[String]) -> Result<(), Error> {
        let (status, reason, message) = match images {
            [] => ("False", "ImagesFinished", "Every image on this node is local.".into()),
            _ => ("True", "ImagesUnfinished", format!("These images are not local yet: {}", images.join(", "))),
        };
        let conditions = self.node().await?.status.and_then(|status| status.conditions).unwrap_or_default();
        let (now, was_so) =
            (Timestamp::now().to_string(), conditions.iter().any(|own| own.type_ == NEEDED && own.status == status));
        let mut condition =
            json!({ "type": NEEDED, "status": status, "reason": reason, "message": message, "lastHeartbeatTime": now });
        if !was_so {
            condition["lastTransitionTime"] = now.into();
        }
        self.patch_condition(condition).await
    }

    async fn patch_condition(&self, condition: Value) -> Result<(), Error> {
        let change = Patch::Strategic(json!({ "status": { "conditions": [condition] } }));
        ask(Api::<Node>::all(self.client.clone()).patch_status(&self.node, &Default::default(), &change))
            .await
            .map(drop)
    }

    /// Adds an event to a pod, which is given by its namespace, its name and its UID.
    pub async fn tell(&self, [namespace, name, uid]: &[String; 3], event: &PodEvent) -> Result<(), Error> {
        let (now, message) = (Timestamp::now().to_string(), event.message.replace(char::is_control, " "));
        let made = json!({
            "metadata": { "name": format!("{COMPONENT}.{}", nonce()) },
            "involvedObject": { "apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid },
            "type": if event.is_warning { "Warning" } else { "Normal" }, "reason": event.reason,
            "message": message[..message.floor_char_boundary(LONGEST_MESSAGE)],
            "source": { "component": COMPONENT, "host": self.node }, "firstTimestamp": now, "lastTimestamp": now, "count": 1,
        });
        let made: Event = serde_json::from_value(made).expect("these are an event's fields");
        ask(Api::namespaced(self.client.clone(), namespace).create(&Default::default(), &made)).await.map(drop)
    }

    pub async fn node(&self) -> Result<Node, Error> {
        ask(Api::all(self.client.clone()).get(&self.node)).await
    }

    pub async fn remove_taints(&self, keys: &[String]) -> Result<(), Error> {
        if keys.is_empty() {
            return Ok(());
        }
        let node = self.node().await?;
        let all = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let kept = Vec::from_iter(all.iter().filter(|taint| !keys.contains(&taint.key)));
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
