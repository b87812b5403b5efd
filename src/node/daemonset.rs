//! What the chart's DaemonSet runs. It installs the program and config on its node, and reports the result in a label.
//!
//! The pod is privileged and runs in the host's PID namespace. It opens what it needs from its image, changes its root
//! to the host's, and does what `node-config --apply` does once the proxy answers. The agent undoes the setup: see
//! `departure`.

mod departure;
mod fitness;
mod presence;
mod programs;
mod stock;
mod test_pod;

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::Service;
use kube::{Api, Client, Config};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};
use url::Url;

use self::{departure::setup_lock, presence::Presence, programs::OwnProgram};
pub use self::{
    departure::watch_departure,
    test_pod::{forget_image, judge},
};
use super::{
    Doing, Error,
    config::{Plan, PlanOptions, apply, is_set_up, is_stock_set_up, take_turn},
    containerd::carry::spare_essential_images,
    host::{
        AGENT, Host,
        files::{Files, GKE_FOLDER},
        kubernetes::{OwnNode, SETUP, ask},
        mounts::Mounts,
    },
};

const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount/token";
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

    /// The taints to remove from the node once the setup has finished, whether or not it succeeded
    #[arg(long, value_name = "KEY", value_delimiter = ',')]
    startup_taint: Vec<String>,
    /// A loopback port for the pod's readiness probe. It opens once the setup has finished, unless applying it failed
    #[arg(long, value_name = "PORT", default_value = "5004")]
    ready_port: u16,
}

/// A value of the `soci-proxy/setup` label, and its explanation.
struct NodeStanding(&'static str, Option<String>);

const READY: &str = "ready";
const WAITING: &str = "waiting-for-proxy";
const RESTART_DUE: &str = "restart-due";
const STOCK: &str = "stock-snapshotter";
const FAILED: &str = "failed";

/// Changes this process's root to the host's, which the pod has at `root`.
pub fn enter_host(root: &Path) -> Result<(), Error> {
    let entered = rustix::process::chroot(root).and_then(|()| rustix::process::chdir("/"));
    entered.doing("cannot enter the host (the pod must be privileged and have hostPID)")
}

/// Opens the folder of a file that the kubelet renews. The result has a path to the file that holds after [`enter_host`].
fn keep_within_reach(file: &Path) -> io::Result<(File, PathBuf)> {
    let folder = File::open(file.with_file_name("."))?;
    let path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(file.file_name().unwrap_or_default());
    Ok((folder, path))
}

pub async fn run(settings: SetupSettings, mut options: PlanOptions) -> Result<(), Error> {
    let (_account, token) =
        keep_within_reach(Path::new(TOKEN)).doing(format_args!("this runs only in a pod: {TOKEN}"))?;
    let mut config = Config::incluster().doing("this runs only in a pod")?;
    config.auth_info.token_file = Some(token.display().to_string());
    let authority = options.ca_cert.as_deref().map(keep_within_reach).transpose().doing("--ca-cert")?;
    options.ca_cert = authority.as_ref().map(|(_, path)| path.clone());
    let client = Client::try_from(config).doing("the pod's service account cannot be used")?;
    if let Some(service) = &settings.service {
        options.proxy = Some(at_cluster_ip(&client, service, &options.proxy.unwrap_or_default()).await?);
    }
    let program = OwnProgram::open()?;
    Plan::new(options.clone())?.agent.ok_or("the DaemonSet sets up only the agent, which also undoes the setup")?;
    enter_host(Path::new("/proc/1/root"))?;

    let mut terminate = signal(SignalKind::terminate()).doing("cannot wait for signals")?;
    let (node, lock, began) = (OwnNode::new(client, &settings.node), setup_lock()?, Instant::now());
    lock.lock().doing("cannot lock the setup")?;
    let (mut ready_port, trusted) = (None, || options.ca_cert.as_ref().map(|path| fs::read(path).ok()));
    loop {
        let (trusted_now, plan) = (trusted(), Plan::new(options.clone())?);
        // A round is not interrupted, since it may have stopped the kubelet.
        let NodeStanding(label, detail) = Box::pin(set_up(&plan, &program, &node, &settings.startup_taint)).await?;
        match &detail {
            Some(detail) => warn!(label, "{detail}"),
            None => info!("the node is set up"),
        }
        let rest = async {
            node.set(SETUP, label, detail.as_deref()).await?;
            if label != WAITING || began.elapsed() > PROXY_WAIT {
                node.remove_taints(&settings.startup_taint).await?;
            }
            // An unready pod stops a change from rolling out to the other nodes, and keeps `helm --wait` waiting.
            if ![FAILED, WAITING].contains(&label) && ready_port.is_none() {
                ready_port = Some(open_ready_port(settings.ready_port).await?);
            }
            wait_for_next_round(label, &plan, &node).await
        };
        let is_renewed = async {
            while trusted() == trusted_now {
                sleep(GLANCE_EVERY).await;
            }
        };
        tokio::select! {
            rested = Box::pin(rest) => rested?,
            () = is_renewed => {}
            _ = terminate.recv() => break,
        }
    }
    // A node that was left untouched has no agent to take the label off later.
    if !is_set_up(&Files::here()) {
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
async fn set_up(plan: &Plan, program: &OwnProgram, node: &OwnNode, taints: &[String]) -> Result<NodeStanding, Error> {
    let described = node.node().await?;
    let planned = match fitness::check(plan, &described) {
        Ok(planned) => planned,
        Err(standing) => return Ok(standing),
    };
    let is_tainted =
        described.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).any(|own| taints.contains(&own.key));
    let (host, is_installed) = (Host::of(Files::here())?, program.is_installed());
    // GKE's nodes lose their settings at a reboot. Their images are then out of reach, and the way to the proxy may need one.
    let has_lost_setup = host.data_of(AGENT).snapshots().exists() && !host.has_plugin(AGENT);
    if (is_tainted || !is_installed || planned.differ_from_disk())
        && let Some(proxy) = Presence::of(&planned).filter(|_| !has_lost_setup)
        && let Err(cause) = proxy.check().await
    {
        return Ok(NodeStanding(WAITING, Some(format!("The node is not changed while {cause}."))));
    }
    let replaced = match (!is_installed).then(|| program.install()).transpose() {
        Ok(replaced) => replaced,
        Err(cause) => return Ok(NodeStanding("unusable-program", Some(cause.to_string()))),
    };
    Ok(match apply(Some(plan), Path::new("/"), true, replaced.as_slice()).await {
        Ok(outcome) => {
            outcome.sentences().iter().filter(|_| !outcome.changed.is_empty()).for_each(|sentence| info!("{sentence}"));
            if OwnProgram::folder() == GKE_FOLDER
                && let Err(error) = spare_essential_images(host.containerd_socket()).await
            {
                warn!(%error, "the images that this node needs after a reboot have not been given to overlayfs");
            }
            let waiting = "The new settings take effect once no lazy container runs. Drain the node, or reboot it.";
            if outcome.is_pending() {
                NodeStanding(RESTART_DUE, Some(waiting.into()))
            } else {
                NodeStanding(READY, None)
            }
        }
        Err(cause) => {
            if !is_set_up(&Files::here()) {
                let _ = fs::remove_dir_all(OwnProgram::folder());
            }
            NodeStanding(FAILED, Some(cause.to_string()))
        }
    })
}

async fn wait_for_next_round(label: &str, plan: &Plan, node: &OwnNode) -> Result<(), Error> {
    let proxy = || fitness::planned(plan).ok().as_ref().and_then(Presence::of);
    match label {
        WAITING => drop(timeout(PROXY_WAIT, proxy().ok_or("the node's files have changed")?.wait()).await),
        // Another try would restart the daemons, and fail in the same way.
        FAILED => std::future::pending().await,
        STOCK => {
            let (proxy, is_removed) = (proxy(), async {
                while is_stock_set_up(&Files::here()) {
                    sleep(GLANCE_EVERY).await;
                }
            });
            tokio::select! { () = is_removed => {}, () = stock::keep_reporting(node, proxy.as_ref()) => {} }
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

async fn open_ready_port(port: u16) -> Result<tokio::task::JoinHandle<Option<()>>, Error> {
    let listener = TcpListener::bind(("127.0.0.1", port)).await.doing(format_args!("cannot listen on port {port}"))?;
    Ok(crate::base::tasks::start_job("the readiness port", async move { while listener.accept().await.is_ok() {} }))
}
