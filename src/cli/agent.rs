//! The `agent` command, which runs the node agent and serves its metrics.

use std::{future::pending, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::listen::bind;
use crate::{
    api::listener::{Server, routed},
    base::tasks::Supervisor,
    config::Limits,
    node::agent::{self, Agent, Settings},
    oci::RegistryName,
    telemetry,
};

/// The limits are small because the agent's listener serves only Prometheus.
const LIMITS: Limits = Limits {
    max_connections: 64,
    max_answers: 64,
    answer_memory: 0,
    client_timeout: Duration::from_secs(120),
    blob_timeout: Duration::ZERO,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A registry that the node pulls from through the proxy. The health checks use it
    #[arg(long, value_name = "NAME", required_unless_present = "before_snapshotter")]
    registry: Option<RegistryName>,
    #[command(flatten)]
    settings: Settings,
    /// Prepare the snapshotter's data folder before the snapshotter starts, then exit
    #[arg(long, conflicts_with = "registry")]
    before_snapshotter: bool,
}

pub fn run(Arguments { registry, settings, .. }: Arguments) -> Result<()> {
    telemetry::start_logs(tracing::Level::INFO, false)?;
    // A GPU node has a hundred cores or more, and the agent has no use for a thread on each.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let Some(registry) = registry else { return Ok(agent::before_snapshotter().await?) };
        let (mut terminate, listener) =
            (signal(SignalKind::terminate())?, bind(settings.agent_listen.0, "--agent-listen"));
        let agent = Agent::new(registry, settings)?;
        let mut supervisor = Supervisor::default();
        let listener = listener.inspect_err(|error| warn!("the agent continues without metrics: {error:#}")).ok();
        let serving = listener.map(|listener| {
            let server = Server::new(routed(agent.router()), None, Vec::new(), &LIMITS);
            supervisor.essential("the metrics listener", server.serve(listener, pending()))
        });
        tokio::select! {
            outcome = agent.run(terminate.recv()) => Ok(outcome?),
            // systemd then starts the agent again, as it does after a panic of any other task.
            Some(_) = OptionFuture::from(serving) => bail!("the metrics listener has panicked"),
        }
    });
    runtime.shutdown_background();
    outcome
}
