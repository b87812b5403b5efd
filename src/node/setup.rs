//! What the chart's DaemonSet runs. It installs the programs and config on its node, and reports the result in a label.
//!
//! The pod is privileged and runs in the host's PID namespace. It opens what it needs from its image, changes its root
//! to the host's, and then does what `node-config --apply` does. The agent undoes the setup: see `agent::departure`.

mod fitness;
mod programs;

use std::{
    fs::File,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::{info, warn};
use url::Url;

use self::programs::Programs;
use super::{
    Error, Options, Plan,
    agent::setup_lock,
    apply, doctor,
    files::Files,
    journal::Journal,
    kubernetes::{OwnNode, SETUP, ask},
    mounts::Mounts,
    units::OWN_FOLDER,
};

const ACCOUNT_FOLDER: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// How often the setup is repeated, in case someone has changed or repaired the node's files.
const CHECK_EVERY: Duration = Duration::from_secs(300);
const GLANCE_EVERY: Duration = Duration::from_secs(2);
/// How long to wait for the proxy before the start-up taint is removed anyway. Pods then pull in full if they must.
const PROXY_WAIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
#[group(skip)]
pub struct Settings {
    /// The node's name in Kubernetes
    #[arg(long, env = "NODE_NAME", value_name = "NAME")]
    node: String,
    /// A service in this pod's namespace, whose cluster IP replaces the host in --proxy
    #[arg(long, value_name = "NAME")]
    service: Option<String>,
    /// The snapshotter to install if the node has none, or has one that is too old
    #[arg(long, value_name = "FILE", default_value = "/usr/local/share/soci-proxy/soci-snapshotter-grpc")]
    snapshotter: PathBuf,
    /// Install the --snapshotter file only if it has one of these SHA-256 sums
    #[arg(long, value_name = "HEX", value_delimiter = ',')]
    snapshotter_sha256: Vec<String>,
    /// A taint to remove from the node once the setup has finished, whether or not it succeeded
    #[arg(long, value_name = "KEY")]
    startup_taint: Option<String>,
    /// A loopback port for the pod's readiness probe. It opens once the setup has finished, unless applying it failed
    #[arg(long, value_name = "PORT", default_value = "5004")]
    ready_port: u16,
}

/// A value of the `soci-proxy/setup` label, and its explanation.
struct Standing(&'static str, Option<String>);

const READY: &str = "ready";
const RESTART_DUE: &str = "restart-due";
const FAILED: &str = "failed";

pub async fn run(settings: Settings, mut options: Options) -> Result<(), Error> {
    // Keep the token's folder open, so that the tokens that the kubelet renews can still be read after the chroot.
    let account =
        File::open(ACCOUNT_FOLDER).map_err(|cause| format!("this runs only in a pod: {ACCOUNT_FOLDER}: {cause}"))?;
    let mut config = Config::incluster().map_err(|cause| format!("this runs only in a pod: {cause}"))?;
    config.auth_info.token_file = Some(format!("/proc/self/fd/{}/token", account.as_raw_fd()));
    let client =
        Client::try_from(config).map_err(|cause| format!("the pod's service account cannot be used: {cause}"))?;
    if let Some(service) = &settings.service {
        options.proxy = Some(at_cluster_ip(&client, service, &options.proxy.unwrap_or_default()).await?);
    }
    let (plan, programs) = (Plan::new(options)?, Programs::open(&settings.snapshotter, &settings.snapshotter_sha256)?);
    let entered = rustix::process::chroot("/proc/1/root").and_then(|()| rustix::process::chdir("/"));
    entered.map_err(|cause| format!("cannot enter the host (the pod must be privileged and have hostPID): {cause}"))?;

    let mut terminate = signal(SignalKind::terminate()).map_err(|cause| cause.to_string())?;
    let (node, presence) = (OwnNode::new(client, &settings.node), setup_lock()?);
    presence.lock().map_err(|cause| cause.to_string())?;
    let mut ready_port = None;
    loop {
        // A round is not interrupted, since it may have stopped the kubelet.
        let Standing(label, detail) = set_up(&plan, &programs, &node).await?;
        match &detail {
            Some(detail) => warn!(label, "{detail}"),
            None => info!("the node is set up"),
        }
        let rest = async {
            node.set(SETUP, label, detail.as_deref()).await?;
            if let Some(taint) = &settings.startup_taint {
                if label == READY {
                    let _ = timeout(PROXY_WAIT, proxy_answers(&plan)).await;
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
    if !is_set_up() {
        OwnNode::clear_labels().await;
    }
    Ok(())
}

async fn at_cluster_ip(client: &Client, service: &str, proxy: &str) -> Result<String, Error> {
    let found = ask(Api::<Service>::default_namespaced(client.clone()).get(service)).await?;
    let address = found.spec.and_then(|spec| spec.cluster_ip?.parse().ok());
    let (address, mut url) = (
        address.ok_or_else(|| format!("{service} has no cluster IP"))?,
        Url::parse(proxy).map_err(|cause| format!("--proxy: {cause}"))?,
    );
    url.set_ip_host(address).map_err(|()| "--proxy has no host")?;
    Ok(url.into())
}

/// Sets up the node once. A problem with the node is returned as a `Standing`; `Err` means that a Kubernetes call
/// failed.
async fn set_up(plan: &Plan, programs: &Programs, node: &OwnNode) -> Result<Standing, Error> {
    if let Err(standing) = fitness::check(plan, &node.node().await?) {
        return Ok(standing);
    }
    let replaced = match programs.install() {
        Ok(replaced) => replaced,
        Err(cause) => return Ok(Standing("unusable-program", Some(cause.to_string()))),
    };
    Ok(match apply(Some(plan), Path::new("/"), true, &replaced).await {
        Ok(outcome) => {
            outcome.sentences().iter().filter(|_| !outcome.changed.is_empty()).for_each(|sentence| info!("{sentence}"));
            let waiting = "The new settings take effect once no lazy container runs. Drain the node, or reboot it.";
            if outcome.is_pending() { Standing(RESTART_DUE, Some(waiting.into())) } else { Standing(READY, None) }
        }
        Err(cause) => {
            if !is_set_up() {
                let _ = std::fs::remove_dir_all(OWN_FOLDER);
            }
            Standing(FAILED, Some(cause.to_string()))
        }
    })
}

fn is_set_up() -> bool {
    Journal::load(&Files::under(Some(Path::new("/")))).is_ok_and(|journal| !journal.is_empty())
}

async fn wait_for_next_round(label: &str) -> Result<(), Error> {
    match label {
        // Another try would restart the daemons, and fail in the same way.
        FAILED => std::future::pending().await,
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

async fn proxy_answers(plan: &Plan) {
    while !doctor::reaches_proxy(&plan.registries[0]).await {
        sleep(GLANCE_EVERY).await;
    }
}

async fn open_ready_port(port: u16) -> Result<tokio::task::JoinHandle<Option<()>>, Error> {
    let listener = TcpListener::bind(("127.0.0.1", port))
        .await
        .map_err(|cause| format!("cannot listen on port {port}: {cause}"))?;
    Ok(crate::base::tasks::start_job("the readiness port", async move { while listener.accept().await.is_ok() {} }))
}
