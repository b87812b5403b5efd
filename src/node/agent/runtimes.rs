//! Looks out for pods of a runtime class that has a snapshotter of its own, as Kata's may.
//!
//! The kubelet pulls their images through the agent, and containerd then unpacks them again from the blobs, which a lazy
//! image does not have yet. Nothing tells for which pod an image is pulled, so while such a pod is on the node, none is lazy.

use std::sync::LazyLock;

use super::pods::{pod_name, tell};
use crate::{
    base::{
        lru::Lru,
        tasks::{start_job, unblock},
    },
    node::{
        containerd::{Runtime, inventory::CRI_LABEL, messages::Container},
        host::{AGENT, configs::HostConfig, kubernetes::PodEvent},
    },
};

/// Returns the sandboxes of such pods, if the containerd at `socket` has any.
pub async fn other_sandboxes(socket: &str) -> Option<Vec<Container>> {
    let named = || {
        let config = HostConfig::of_this_containerd()?;
        let others = config.runtime_snapshotters().into_iter().map(|(_, name)| name).filter(|&name| name != AGENT);
        Some(Vec::from_iter(others.map(String::from))).filter(|others| !others.is_empty())
    };
    let (others, runtime) = (unblock(named).await?, Runtime::connect(socket).await.ok()?);
    let mut sandboxes = runtime.containers_with([format!("labels.{CRI_LABEL:?}==sandbox")]).await.ok()?;
    sandboxes.retain(|sandbox| others.contains(&sandbox.snapshotter));
    Some(sandboxes).filter(|sandboxes| !sandboxes.is_empty())
}

/// The agent never sees the containers of a pod with another snapshotter, so such a pod is told once, at a pull.
pub fn tell_sandboxes(sandboxes: &[Container]) {
    static TOLD: LazyLock<Lru<String, ()>> = LazyLock::new(|| Lru::new(4096));
    for sandbox in sandboxes.iter().filter(|sandbox| TOLD.add(sandbox.id.clone())) {
        let (Some(pod), name) = (pod_name(sandbox), &sandbox.snapshotter) else { continue };
        let message = format!(
            "This node pulls in full while it has this pod, whose runtime class has the snapshotter {name:?} and needs whole images."
        );
        start_job("the event of a pod", async move { tell(&pod, PodEvent::FULL, false, message).await });
    }
}
