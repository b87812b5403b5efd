//! Names a container's pod, and adds an event to it.

use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use tracing::warn;

use crate::node::{
    Error,
    containerd::messages::Container,
    host::kubernetes::{OwnNode, PodEvent},
};

/// The API may be away for a moment, as while k3s restarts.
const TRIES: ConstantBuilder = ConstantBuilder::new().with_delay(Duration::from_secs(10)).with_max_times(6);

/// A pod's namespace, name and UID.
pub type PodName = [String; 3];

pub fn pod_name(container: &Container) -> Option<PodName> {
    let label = |name| container.labels.get(&format!("io.kubernetes.pod.{name}")).cloned();
    Some([label("namespace")?, label("name")?, label("uid")?])
}

pub async fn tell(pod: &PodName, reason: &'static str, is_warning: bool, message: String) {
    let event = &PodEvent { reason, is_warning, message };
    let send = || async move {
        let Some(node) = OwnNode::as_kubelet().await? else { return Ok::<_, Error>(()) };
        node.tell(pod, event).await
    };
    if let Err(error) = Box::pin(send.retry(TRIES)).await {
        warn!(pod = pod[1], reason, %error, "a pod has not been given its event");
    }
}
