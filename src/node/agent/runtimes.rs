//! Looks out for pods of a runtime class that has a snapshotter of its own, as Kata's may.
//!
//! The kubelet pulls their images through the agent, and containerd then unpacks them again from the blobs, which a lazy
//! image does not have yet. Nothing tells for which pod an image is pulled, so while such a pod is on the node, none is lazy.

use std::path::Path;

use crate::{
    base::tasks::unblock,
    node::{
        containerd::{Runtime, inventory::CRI_LABEL, messages::Container},
        host::{AGENT, configs::HostConfig, files::Files},
    },
};

/// Returns the sandboxes of such pods, if the containerd at `socket` has any.
pub async fn other_sandboxes(socket: &str) -> Option<Vec<Container>> {
    let named = || {
        // Every version keeps the runtimes where the files have them, and asking for it would start a program.
        let config = HostConfig::of_containerd(&Files::under(Some(Path::new("/"))), (2, 0)).ok()?;
        let others = config.runtime_snapshotters().into_iter().map(|(_, name)| name).filter(|&name| name != AGENT);
        Some(Vec::from_iter(others.map(String::from))).filter(|others| !others.is_empty())
    };
    let (others, runtime) = (unblock(named).await?, Runtime::connect(socket).await.ok()?);
    let mut sandboxes = runtime.containers_with([format!("labels.{CRI_LABEL:?}==sandbox")]).await.ok()?;
    sandboxes.retain(|sandbox| others.contains(&sandbox.snapshotter));
    Some(sandboxes).filter(|sandboxes| !sandboxes.is_empty())
}
