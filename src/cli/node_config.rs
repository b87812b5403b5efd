use std::{
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Result, ensure};

use crate::node::{self, Options, Plan, Target};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Merge into this host's files, and restart what is safe to restart
    #[arg(long)]
    apply: bool,
    /// Undo --apply
    #[arg(long, conflicts_with = "apply")]
    remove: bool,
    /// Take the host's files from under this folder, and restart nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// Only write the files
    #[arg(long)]
    no_restart: bool,
}

pub fn run(Arguments { options, apply, remove, root, no_restart }: Arguments) -> Result<()> {
    let plan = (!remove).then(|| Plan::new(options)).transpose()?;
    let is_for_host = plan.as_ref().is_none_or(|plan| plan.target == Target::Host);
    ensure!(
        is_for_host || (!apply && root.is_none()),
        "user data is only printed: --apply and --root are for --target host"
    );
    let notes = match plan {
        Some(plan) if !apply => {
            let (text, notes) = node::render(&plan, root.as_deref())?;
            io::stdout().write_all(text.as_bytes())?;
            notes
        }
        plan => node::apply(plan.as_ref(), root.as_deref().unwrap_or(Path::new("/")), !no_restart)?,
    };
    notes.iter().for_each(|note| eprintln!("{note}"));
    Ok(())
}
