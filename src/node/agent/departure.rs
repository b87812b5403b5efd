//! Undoes the setup of a node that the chart's DaemonSet has left.
//!
//! The pod cannot do that as it ends: it also ends for an upgrade or a reboot, an uninstall takes its permissions
//! away first, and a node may be switched off at the time. So the agent asks Kubernetes whether a pod is meant to run here.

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
    /// Since when no pod has run, or Kubernetes last said that one should.
    alone_since: Option<Instant>,
    /// Kubernetes has said that there is no pod, and has not said otherwise since.
    is_suspected: bool,
}

/// The DaemonSet's pod keeps this file locked while it runs, which spares Kubernetes the question.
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
        // Kubernetes is asked twice, so that a pod which is only being replaced cannot be missed.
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
