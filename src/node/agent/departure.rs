//! Undoes a node's setup once the chart's DaemonSet no longer has a pod for the node.
//!
//! The pod cannot do this as it exits: it also exits for an upgrade or a reboot, an uninstall removes its permissions
//! first, and the node may be switched off at the time. So the agent asks Kubernetes whether a pod should run here.

use std::{fs::File, path::Path, time::Duration};

use tokio::time::Instant;
use tracing::info;

use super::{Agent, Duty};
use crate::node::{
    Error, RUN_FOLDER,
    files::Files,
    kubernetes::{OwnNode, SETUP},
    services::run_file,
    units,
};

#[derive(Default)]
pub struct Departure {
    /// When the wait began: when the agent found no pod running, or when it last asked Kubernetes.
    alone_since: Option<Instant>,
    /// Whether Kubernetes's last answer was that this node has no pod.
    is_suspected: bool,
}

/// Opens the file that the DaemonSet's pod keeps locked while it runs. While it is locked, the agent need not ask
/// Kubernetes.
pub fn setup_lock() -> Result<File, Error> {
    run_file(&Path::new(RUN_FOLDER).join("setup.lock"))
}

impl Duty for Departure {
    const NAME: &str = "tell whether the DaemonSet still wants this node";
    const EVERY: Duration = Duration::from_secs(2);
    const RETRY: Duration = Duration::from_secs(10);

    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        if setup_lock()?.try_lock().is_err() {
            *self = Self::default();
            return Ok(());
        }
        // Kubernetes is asked twice, so that a pod that is only being replaced is not mistaken for one that has gone.
        let half = agent.settings.undo_after.map_or(Duration::MAX, |period| period.0 / 2);
        if self.alone_since.get_or_insert_with(Instant::now).elapsed() < half {
            return Ok(());
        }
        let node = OwnNode::as_kubelet().await?.ok_or("the kubelet's kubeconfig was not found")?;
        let is_left = !node.has_setup_pod().await?;
        if is_left && self.is_suspected && units::finish_later(&Files::under(Some(Path::new("/"))), Some("--remove"))? {
            info!("the DaemonSet has left this node, so its setup is undone as soon as no lazy container runs");
            node.set(SETUP, "removal-pending", Some("The setup is undone as soon as no lazy container runs.")).await?;
        }
        *self = Self { alone_since: Some(Instant::now()), is_suspected: is_left };
        Ok(())
    }
}
