//! The `agent` command, which runs the snapshotter, watches its node and serves its metrics.

use std::{future::pending, path::PathBuf, time::Duration};

use anyhow::{Result, bail};
use futures_util::future::OptionFuture;
use tokio::signal::unix::{SignalKind, signal};
use tracing::warn;

use super::listen::bind;
use crate::{
    api::listener::{Server, routed},
    base::tasks::Supervisor,
    config::Limits,
    node::{
        agent::{AGENT_CONFIG, AGENT_METRICS, Agent, AgentSettings, finish_now, serve_pushes},
        daemonset::watch_departure,
        doctor::HealthWatch,
    },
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
    /// The agent's config, which `node-config` writes
    #[arg(long, value_name = "FILE", default_value = AGENT_CONFIG)]
    config: PathBuf,
    /// Have the running agent finish every pull now, and wait until it has
    #[arg(long)]
    finish: bool,
    /// Run the helper that the agent starts, which puts pages into the page cache
    #[arg(long, hide = true)]
    push: bool,
}

pub fn run(Arguments { config, finish, push }: Arguments) -> Result<()> {
    if push {
        return Ok(serve_pushes()?);
    }
    let settings = AgentSettings::load(&config)?;
    if finish {
        return super::block_on(finish_now(&settings.socket()))??.trouble().map_or(Ok(()), |trouble| bail!(trouble));
    }
    telemetry::start_logs(tracing::Level::INFO, false)?;
    // A GPU node has a hundred cores or more, and the agent has no use for a thread on each.
    let threads = std::thread::available_parallelism().map_or(2, usize::from).clamp(2, 8);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let outcome = runtime.block_on(Box::pin(serve(settings)));
    runtime.shutdown_background();
    outcome
}

async fn serve(settings: AgentSettings) -> Result<()> {
    let (mut terminate, agent) = (signal(SignalKind::terminate())?, Agent::start(settings)?);
    let (mut supervisor, health) = (Supervisor::default(), HealthWatch::new(&agent));
    let listener = bind(agent.settings.metrics, "--agent-listen");
    let listener = listener.inspect_err(|error| warn!("the agent continues without metrics: {error:#}")).ok();
    let serving = listener.map(|listener| {
        let server = Server::new(routed(AGENT_METRICS.router()), None, Vec::new(), &LIMITS);
        supervisor.essential("the metrics listener", server.serve(listener, pending()))
    });
    let undo_after = agent.settings.undo_after.filter(|_| !agent.settings.leaving);
    let watch =
        async { tokio::join!(health.run(), OptionFuture::from(undo_after.map(|period| watch_departure(period.0)))) };
    // Reads are served until the last words have been said.
    let stop = async {
        tokio::select! { _ = terminate.recv() => {}, _ = Box::pin(watch) => {} }
        health.say_stopped().await;
    };
    tokio::select! {
        outcome = Box::pin(agent.serve(stop)) => Ok(outcome?),
        // systemd then starts the agent again.
        Some(_) = OptionFuture::from(serving) => bail!("the metrics listener has panicked"),
    }
}
