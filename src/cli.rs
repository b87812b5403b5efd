//! The command line: defines the subcommands and runs the chosen one.

mod agent;
mod api;
mod check_config;
mod doctor;
mod hash_password;
mod inspect;
mod listen;
mod node_config;
mod node_setup;
mod node_test;
mod operate;
mod publish;
mod run;
mod serve;
mod show;
mod warm;
mod ztoc;

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Context;
use clap::{CommandFactory, Parser};

use crate::{node, upstream::Credential};

/// A pull-through registry proxy that builds SOCI indexes on first request, so that any image starts lazily.
#[derive(Parser)]
#[command(name = "soci-proxy", version)]
enum Command {
    /// Run the proxy
    Serve(Box<serve::Arguments>),
    /// Print the settings that `serve` would use, with secrets hidden
    CheckConfig(Box<serve::Arguments>),
    /// Fetch and index images ahead of their first pull, and wait until the whole region can serve them
    Warm(warm::Arguments),
    /// Show how much of an image is cached and indexed
    Inspect(inspect::Arguments),
    #[command(flatten)]
    Show(show::Command),
    #[command(flatten)]
    Operate(operate::Command),
    /// Push an image's index, or a copy that is quicker to pull, for nodes that cannot use the agent
    Publish(publish::Arguments),
    /// Write the settings with which a node pulls through the proxy
    NodeConfig(Box<node_config::Arguments>),
    /// Pull an image lazily and run it, on a host that `node-config` has set up
    Run(run::Arguments),
    /// Have systemd read its units again, unless a container would lose its GPUs. The packages run it
    #[command(hide = true)]
    ReloadUnits,
    /// Prepare or judge the pod of `helm test`
    #[command(hide = true)]
    NodeTest(node_test::Arguments),
    /// Serve containerd as its snapshotter. The units that `node-config` writes run it
    Agent(agent::Arguments),
    /// Set up the node that this pod runs on, and keep it set up. The Helm chart's DaemonSet runs it
    NodeSetup(Box<node_setup::Arguments>),
    /// Say whether an image would start lazily on this node, and if not, what to change
    Doctor(doctor::Arguments),
    /// Build the zTOC of a layer file
    Ztoc(ztoc::Arguments),
    /// Read a password from standard input, and print its password_hash
    HashPassword,
    /// Print a script of completions for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the `soci-proxy` command with this process's arguments.
pub fn run() -> ExitCode {
    let done = |()| ExitCode::SUCCESS;
    let command = Command::parse();
    let outcome = enter_host_for(&command).and_then(|()| match command {
        Command::Run(arguments) => run::run(arguments).map(done),
        Command::NodeTest(arguments) => node_test::run(&arguments).map(done),
        Command::ReloadUnits => {
            node::reload_units()?.inspect(|note| eprintln!("{note}"));
            Ok(ExitCode::SUCCESS)
        }
        Command::Serve(arguments) => serve::run(*arguments).map(done),
        Command::CheckConfig(arguments) => check_config::run(*arguments).map(done),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "soci-proxy", &mut script);
            io::stdout().write_all(&script).map(done).map_err(Into::into)
        }
        Command::NodeConfig(arguments) => node_config::run(*arguments),
        Command::Agent(arguments) => agent::run(arguments).map(done),
        Command::NodeSetup(arguments) => node_setup::run(*arguments).map(done),
        Command::Warm(arguments) => warm::run(arguments).map(done),
        Command::Inspect(arguments) => inspect::run(&arguments).map(done),
        Command::Show(command) => show::run(command).map(done),
        Command::Operate(command) => operate::run(command).map(done),
        Command::Publish(arguments) => publish::run(arguments).map(done),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Ztoc(arguments) => ztoc::run(&arguments).map(done),
        Command::HashPassword => hash_password::run().map(done),
    });
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// In the chart's pods on nodes, the commands that concern a host concern the node, and not the container.
fn enter_host_for(command: &Command) -> anyhow::Result<()> {
    let is_for_host =
        matches!(command, Command::Doctor(_) | Command::NodeConfig(_) | Command::Agent(_) | Command::NodeTest(_));
    let root = std::env::var_os("SOCI_PROXY_HOST_ROOT").filter(|_| is_for_host);
    Ok(root.map_or(Ok(()), |root| node::daemonset::enter_host(root.as_ref()))?)
}

/// Runs `work` on a new runtime. Tasks that are still running when it ends are dropped. That is safe, because fills and
/// builds restart from the chunks that they have stored.
fn block_on<T>(work: impl Future<Output = T>) -> std::io::Result<T> {
    // Blocking threads only wait for a disk. The default of 512 would be 1 GiB of stacks.
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().max_blocking_threads(128).build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    Ok(outcome)
}

/// Reads the value of `--login`. An empty one, as from an unset secret in CI, stands for none.
fn login(typed: Option<&str>) -> anyhow::Result<Option<Credential>> {
    let typed = typed.map(str::trim).filter(|login| !login.is_empty());
    anyhow::ensure!(typed.is_none_or(|login| login.contains(':')), "--login: expected USER:PASSWORD");
    Ok(typed.map(Credential::from_pair))
}

/// Escapes the control characters in text that a node or a registry has chosen, so that it cannot drive the terminal.
fn printable(text: &str) -> String {
    text.chars().map(|own| if own.is_control() { own.escape_default().to_string() } else { own.into() }).collect()
}

/// Reads a file, or standard input for `-`, and strips any byte-order mark.
fn read_text(path: &Path) -> anyhow::Result<String> {
    let text = if path == Path::new("-") { io::read_to_string(io::stdin()) } else { fs::read_to_string(path) };
    Ok(text.with_context(|| format!("cannot read {}", path.display()))?.trim_start_matches('\u{feff}').into())
}
