//! What the chart's DaemonSet runs. It installs the program and config on its node, and reports the result in a label.
//!
//! The pod is privileged and runs in the host's PID namespace. It opens what it needs from its image, changes its root
//! to the host's, and then does what `node-config --apply` does. The agent undoes the setup: see `departure`.

mod departure;
mod fitness;
mod programs;

use std::{fs::File, os::fd::AsRawFd, path::Path, time::Duration};

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::{info, warn};
use url::Url;

pub use self::departure::watch_departure;
use self::{departure::setup_lock, programs::OwnProgram};
use super::{
    Doing, Error,
    config::{Plan, PlanOptions, apply, is_set_up, is_stock_set_up, take_turn},
    doctor,
    host::{
        files::{Files, OWN_FOLDER},
        kubernetes::{OwnNode, SETUP, ask},
        mounts::Mounts,
    },
};

const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// How often the setup is repeated, in case someone has changed or repaired the node's files.
const CHECK_EVERY: Duration = Duration::from_secs(300);
const GLANCE_EVERY: Duration = Duration::from_secs(2);
/// How long to wait for the proxy before the start-up taint is removed anyway. Pods then pull in full if they must.
const PROXY_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub struct SetupSettings {
    /// The node's name in Kubernetes
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: String,
    /// A service in this pod's namespace, whose cluster IP replaces the host in --proxy
    #[arg(long, value_name = "NAME")]
    service: Option<String>,

    /// A taint to remove from the node once the setup has finished, whether or not it succeeded
    #[arg(long, value_name = "KEY")]
    startup_taint: Option<String>,
    /// A loopback port for the pod's readiness probe. It opens once the setup has finished, unless applying it failed
    #[arg(long, value_name = "PORT", default_value = "5004")]
    ready_port: u16,
}

/// A value of the `soci-proxy/setup` label, and its explanation.
struct NodeStanding(&'static str, Option<String>);

const READY: &str = "ready";
const RESTART_DUE: &str = "restart-due";
const STOCK: &str = "stock-snapshotter";
const FAILED: &str = "failed";

pub async fn run(settings: SetupSettings, mut options: PlanOptions) -> Result<(), Error> {
    // Keep the token's folder open, so that the tokens that the kubelet renews can still be read after the chroot.
    let account = File::open(ACCOUNT_FOLDER).doing(format_args!("this runs only in a pod: {ACCOUNT_FOLDER}"))?;
    let mut config = Config::incluster().doing("this runs only in a pod")?;
    config.auth_info.token_file = Some(format!("/proc/self/fd/{}/token", account.as_raw_fd()));
    let client = Client::try_from(config).doing("the pod's service account cannot be used")?;
    if let Some(service) = &settings.service {
        options.proxy = Some(at_cluster_ip(&client, service, &options.proxy.unwrap_or_default()).await?);
    }
    let (plan, program) = (Plan::new(options)?, OwnProgram::open()?);
    plan.agent.as_ref().ok_or("the DaemonSet sets up only the agent, which also undoes the setup")?;
    let entered = rustix::process::chroot("/proc/1/root").and_then(|()| rustix::process::chdir("/"));
    entered.doing("cannot enter the host (the pod must be privileged and have hostPID)")?;

    let mut terminate = signal(SignalKind::terminate()).doing("cannot wait for signals")?;
    let (node, presence) = (OwnNode::new(client, &settings.node), setup_lock()?);
    presence.lock().doing("cannot lock the setup")?;
    let mut ready_port = None;
    loop {
        // A round is not interrupted, since it may have stopped the kubelet.
        let NodeStanding(label, detail) = set_up(&plan, &program, &node).await?;
        match &detail {
            Some(detail) => warn!(label, "{detail}"),
            None => info!("the node is set up"),
        }
        let rest = async {
            node.set(SETUP, label, detail.as_deref()).await?;
            if let Some(taint) = &settings.startup_taint {
                if label == READY {
                    let _ = timeout(PROXY_WAIT, proxy_answers()).await;
                }
                node.remove_taint(taint).await?;
            }
            // After a failure the pod stays unready, which stops a bad change from rolling out to the other nodes.
            if label != FAILED && ready_port.is_none() {
                ready_port = Some(open_ready_port(settings.ready_port).await?);
            }
            wait_for_next_round(label).await
        };
        tokio::select! {
            rested = rest => rested?,
            _ = terminate.recv() => break,
        }
    }
    // A node that was left untouched has no agent to take the label off later.
    if !is_set_up(&host_files()) {
        OwnNode::clear_labels().await;
    }
    Ok(())
}

async fn at_cluster_ip(client: &Client, service: &str, proxy: &str) -> Result<String, Error> {
    let found = ask(Api::<Service>::default_namespaced(client.clone()).get(service)).await?;
    let address = found.spec.and_then(|spec| spec.cluster_ip?.parse().ok());
    let (address, mut url) =
        (address.ok_or_else(|| format!("{service} has no cluster IP"))?, Url::parse(proxy).doing("--proxy")?);
    url.set_ip_host(address).map_err(|()| "--proxy has no host")?;
    Ok(url.into())
}

/// Sets up the node once. A problem with the node is returned as a `NodeStanding`; `Err` means that a Kubernetes call
/// failed.
async fn set_up(plan: &Plan, program: &OwnProgram, node: &OwnNode) -> Result<NodeStanding, Error> {
    if let Err(standing) = fitness::check(plan, &node.node().await?) {
        return Ok(standing);
    }
    let replaced = match program.install() {
        Ok(replaced) => replaced,
        Err(cause) => return Ok(NodeStanding("unusable-program", Some(cause.to_string()))),
    };
    Ok(match apply(Some(plan), Path::new("/"), true, replaced.as_slice()).await {
        Ok(outcome) => {
            outcome.sentences().iter().filter(|_| !outcome.changed.is_empty()).for_each(|sentence| info!("{sentence}"));
            let waiting = "The new settings take effect once no lazy container runs. Drain the node, or reboot it.";
            if outcome.is_pending() {
                NodeStanding(RESTART_DUE, Some(waiting.into()))
            } else {
                NodeStanding(READY, None)
            }
        }
        Err(cause) => {
            if !is_set_up(&host_files()) {
                let _ = std::fs::remove_dir_all(OWN_FOLDER);
            }
            NodeStanding(FAILED, Some(cause.to_string()))
        }
    })
}

fn host_files() -> Files {
    Files::under(Some(Path::new("/")))
}

async fn wait_for_next_round(label: &str) -> Result<(), Error> {
    match label {
        // Another try would restart the daemons, and fail in the same way.
        FAILED => std::future::pending().await,
        STOCK => {
            while is_stock_set_up(&host_files()) {
                sleep(GLANCE_EVERY).await;
            }
            // The removal ends by deleting the folder into which the next round installs.
            take_turn()?;
        }
        RESTART_DUE => loop {
            sleep(GLANCE_EVERY).await;
            if Mounts::read()?.lazy_roots().next().is_none() {
                return Ok(());
            }
        },
        _ => sleep(CHECK_EVERY).await,
    }
    Ok(())
}

async fn proxy_answers() {
    while !doctor::reaches_proxy().await {
        sleep(GLANCE_EVERY).await;
    }
}

async fn open_ready_port(port: u16) -> Result<tokio::task::JoinHandle<Option<()>>, Error> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.doing(format_args!("cannot listen on port {port}"))?;
    Ok(crate::base::tasks::start_job("the readiness port", async move { while listener.accept().await.is_ok() {} }))
}
