//! The `node-config` command, which prints, applies or removes the settings that a node needs to use the proxy.

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Result, ensure};

use crate::node::config::{self, NodeTarget, Plan, PlanOptions};

#[derive(clap::Args)]
#[command(mut_args(required_unless_removing))]
pub struct Arguments {
    #[command(flatten)]
    options: PlanOptions,
    /// Merge the settings into this host's files, and restart the services that are safe to restart
    #[arg(long)]
    apply: bool,
    /// Undo --apply: finish the lazy pulls, hand the images back to containerd's own snapshotter, and delete our data
    #[arg(long, conflicts_with = "apply")]
    remove: bool,
    /// Use the host files under this folder, and restart nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Write the files, but restart nothing
    #[arg(long)]
    no_restart: bool,
    /// Print what --apply or --remove has done, and what is left to do, as JSON
    #[arg(long)]
    json: bool,
    /// Exit with status 3 if a restart or the removal is still pending
    #[arg(long)]
    fail_if_pending: bool,
}

fn required_unless_removing(argument: clap::Arg) -> clap::Arg {
    if argument.is_required_set() { argument.required(false).required_unless_present("remove") } else { argument }
}

pub fn run(
    Arguments { options, apply, remove, root, no_restart, json, fail_if_pending }: Arguments,
) -> Result<ExitCode> {
    let plan = (!remove).then(|| Plan::new(options)).transpose()?;
    let is_for_host = plan.as_ref().is_none_or(|plan| plan.target == NodeTarget::Host);
    ensure!(
        is_for_host || (!apply && root.is_none()),
        "user data is only printed: --apply and --root are for --target host"
    );
    if let Some(plan) = plan.as_ref().filter(|_| !apply) {
        ensure!(!json, "--json needs --apply or --remove");
        let (text, notes) = config::render(plan, root.as_deref())?;
        io::stdout().write_all(text.as_bytes())?;
        notes.iter().for_each(|note| eprintln!("{note}"));
        return Ok(ExitCode::SUCCESS);
    }
    let outcome =
        super::block_on(config::apply(plan.as_ref(), root.as_deref().unwrap_or(Path::new("/")), !no_restart, &[]))??;
    outcome.sentences().iter().for_each(|sentence| eprintln!("{sentence}"));
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&outcome)?)?;
    }
    Ok(ExitCode::from(if fail_if_pending && outcome.is_pending() { 3 } else { 0 }))
}
