//! Undoes a node's setup once the chart's DaemonSet no longer has a pod for the node.
//!
//! The pod cannot do this as it exits: it also exits for an upgrade or a reboot, an uninstall removes its permissions
//! first, and the node may be switched off at the time. So the agent asks Kubernetes whether a pod should run here.

use std::{fs::File, path::Path, time::Duration};

use tokio::time::{Instant, sleep};
use tracing::info;

use crate::node::{
    Error,
    agent::Rounds,
    config::finish_later,
    host::{files::Files, kubernetes::OwnNode, layout::RUN_FOLDER, services::run_file},
};

#[derive(Default)]
struct Departure {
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

/// The agent runs this. It never returns.
pub async fn watch_departure(undo_after: Duration) {
    let mut rounds = Rounds::new("tell whether the DaemonSet still wants this node", Duration::from_secs(10));
    let mut departure = Departure::default();
    loop {
        rounds.is_done(departure.round(undo_after).await).await;
        sleep(Duration::from_secs(1)).await;
    }
}

impl Departure {
    async fn round(&mut self, undo_after: Duration) -> Result<(), Error> {
        if setup_lock()?.try_lock().is_err() {
            *self = Self::default();
            return Ok(());
        }
        // Kubernetes is asked twice, so that a pod that is only being replaced is not mistaken for one that has gone.
        if self.alone_since.get_or_insert_with(Instant::now).elapsed() < undo_after / 2 {
            return Ok(());
        }
        let node = OwnNode::as_kubelet().await?.ok_or("the kubelet's kubeconfig was not found")?;
        let is_left = !node.has_setup_pod().await?;
        if is_left && self.is_suspected && finish_later(&Files::here(), Some("--remove"))? {
            info!("the DaemonSet has left this node, so its setup is undone");
        }
        *self = Self { alone_since: Some(Instant::now()), is_suspected: is_left };
        Ok(())
    }
}
