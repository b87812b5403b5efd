//! The node agent, which does the upkeep of lazy images that can only be done on the node itself.
//!
//! No pull or read passes through the agent, so both keep working without it. It never stops a container, and deletes
//! only what can be pulled again. Each duty is a task that runs in rounds. A round works from the current state of
//! containerd and the kernel, so the agent keeps no state that a crash could lose.

mod before_start;
mod departure;
mod disk;
mod health;
mod metrics;
mod pages;
mod proxy;
mod read_ahead;
mod remapped;
mod repair;
mod report;
mod settings;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use axum::Router;
use parking_lot::Mutex;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use self::metrics::Metrics;
pub use self::{
    before_start::before_snapshotter,
    departure::setup_lock,
    repair::adopt_images,
    settings::{AgentOptions, AgentPlan, Settings},
};
use super::{Error, host::Host, runtime::Runtime, state::State};
use crate::{oci::RegistryName, soci::NodeStatus, telemetry::metrics::host_name};

/// How often a duty checks whether the snapshotter's database has changed.
const GLANCE_EVERY: Duration = Duration::from_millis(250);
const FAREWELL_PATIENCE: Duration = Duration::from_secs(3);

pub struct Agent {
    registry: RegistryName,
    settings: Settings,
    containerd_socket: String,
    state: State,
    /// The folders in which the snapshotter may store an index's blobs.
    content_stores: [PathBuf; 2],
    metrics: Metrics,
    /// The result of the last health check, which the next report carries.
    status: Mutex<NodeStatus>,
}

trait Duty: Default + Send + 'static {
    /// What the duty does, worded to follow "the agent cannot" in a log line.
    const NAME: &str;
    /// The longest time between two rounds.
    const EVERY: Duration;
    /// The delay before a failed round is retried. The usual cause is that containerd or the snapshotter is starting.
    const RETRY: Duration = Duration::from_secs(2);
    /// If set, a round also runs this long after a snapshot is added or removed.
    const AFTER_CHANGE: Option<Duration> = None;

    fn round(&mut self, agent: &Agent) -> impl Future<Output = Result<(), Error>> + Send;
}

impl Agent {
    pub fn new(registry: RegistryName, settings: Settings) -> Result<Arc<Self>, Error> {
        let host = Host::read(Path::new("/"))?;
        let (containerd_socket, state) = (host.containerd_socket().into(), host.state());
        let content_stores = host.content_stores();
        let status =
            NodeStatus { name: host_name(), version: env!("CARGO_PKG_VERSION").into(), ..NodeStatus::default() };
        let (metrics, status) = (Metrics::default(), status.into());
        Ok(Arc::new(Self { registry, settings, containerd_socket, state, content_stores, metrics, status }))
    }

    /// Returns the router that serves `/metrics`.
    pub fn router(&self) -> Router {
        self.metrics.router()
    }

    /// Runs the duties until `stop` completes. If a duty panics, the process exits and systemd restarts it.
    pub async fn run(self: Arc<Self>, stop: impl Future) -> Result<(), Error> {
        let mut duties = JoinSet::new();
        duties.spawn(self.clone().attend::<repair::Repair>());
        duties.spawn(self.clone().attend::<remapped::Remapped>());
        duties.spawn(self.clone().attend::<report::Report>());
        duties.spawn(self.clone().attend::<disk::Disk>());
        duties.spawn(self.clone().attend::<health::Health>());
        duties.spawn(self.clone().attend::<pages::Reporter>());
        if !self.settings.no_read_ahead {
            duties.spawn(self.clone().attend::<read_ahead::ReadAhead>());
        }
        if self.settings.undo_after.is_some() {
            duties.spawn(self.clone().attend::<departure::Departure>());
        }
        info!("the agent has started");
        tokio::select! {
            _ = duties.join_next() => return Err("one of the agent's tasks has ended".into()),
            _ = stop => duties.shutdown().await,
        }
        let status = NodeStatus { health: health::STOPPED.into(), ..self.status.lock().clone() };
        let _ =
            timeout(FAREWELL_PATIENCE, async { tokio::join!(report::withdraw(status), health::say_stopped()) }).await;
        Ok(())
    }

    async fn attend<D: Duty>(self: Arc<Self>) {
        let (mut duty, mut complaint) = (D::default(), None);
        let changed_at = || self.state.database().metadata().and_then(|database| database.modified()).ok();
        loop {
            let (seen, outcome) = (changed_at(), duty.round(&self).await.map_err(|error| error.to_string()));
            if let Some(cause) = outcome.as_ref().err().filter(|&cause| Some(cause) != complaint.as_ref()) {
                warn!("the agent cannot {}, and will try again: {cause}", D::NAME);
            }
            complaint = outcome.err();
            let due = Instant::now() + if complaint.is_some() { D::RETRY } else { D::EVERY };
            while Instant::now() < due {
                sleep(D::AFTER_CHANGE.map_or(due - Instant::now(), |_| GLANCE_EVERY)).await;
                if let Some(pause) = D::AFTER_CHANGE.filter(|_| changed_at() != seen) {
                    sleep(pause).await;
                    break;
                }
            }
        }
    }

    async fn containerd(&self) -> Result<Runtime, Error> {
        Runtime::connect(&self.containerd_socket).await
    }
}

/// Runs blocking work on another thread, so that it does not delay the other duties.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| cause.to_string())?
}
