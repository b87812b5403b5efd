//! The `node-setup` command, which the Helm chart's DaemonSet runs to set up each node.

use anyhow::Result;

use crate::{
    node::{config::PlanOptions, daemonset},
    telemetry,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: daemonset::SetupSettings,
    #[command(flatten)]
    options: PlanOptions,
}

pub fn run(Arguments { settings, options }: Arguments) -> Result<()> {
    telemetry::start_logs(tracing::Level::INFO, false)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    Ok(runtime.block_on(daemonset::run(settings, options))?)
}
