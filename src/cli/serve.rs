//! The `serve` command, which starts the services and listeners, and drains them on SIGTERM or SIGINT.

use std::{
    future::pending,
    io::{self, Write},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::listen::bind;
use crate::{
    api::{
        access::Access,
        admin::{self, Admin, FirstSteps},
        listener::{Server, routed, tls::Tls},
        pull::PullApi,
    },
    base::{clock::Timestamp, tasks::Supervisor, turns::Turns},
    config::{AccessMode, Config, LogFormat, PlainHttp, Settings, WELL_KNOWN},
    ops::{PushQueue, Retention, Upcoming, watch_pods},
    policy::Policy,
    services::Services,
    starts::timing::Timing,
    store::Store,
    telemetry::{self, Export},
    upstream::Upstreams,
};

/// How long startup waits for the operators' policy to be read.
const POLICY_WAIT: Duration = Duration::from_secs(4);

/// How long a shutdown waits for the starts and totals to be stored.
const STARTS_WAIT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file of settings, whose keys are these flags' names with _ for -
    #[arg(long, env = "SOCI_PROXY_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Arguments {
    pub fn load(self) -> Result<Config> {
        Ok(Config::load(self.config.as_deref(), self.settings)?)
    }
}

pub fn run(arguments: Arguments) -> Result<()> {
    let config = arguments.load()?;
    telemetry::start_logs(config.log_level, config.log_format == LogFormat::Json)?;
    let export = Export::start().map_err(anyhow::Error::msg)?;
    // Each node holds connections open, and the usual soft limit is 1,024.
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
    let served = super::block_on(serve(&config, export.prometheus.clone()));
    export.finish();
    served?
}

async fn serve(config: &Config, prometheus: prometheus::Registry) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut signalled = async || tokio::select! { _ = terminate.recv() => (), _ = interrupt.recv() => () };
    let pulls = bind(config.listen, "--listen")?;
    let operators = bind(config.admin_listen, "--admin-listen")?;
    let store =
        Store::open(config).with_context(|| format!("cannot use the cache folder {}", config.cache_dir.display()))?;
    let services = Services::new(config, store, Upstreams::new(&config.upstreams).await?);
    let (mut supervisor, (drain, mut draining)) = (Supervisor::default(), watch::channel(false));
    let admin = Admin {
        actions: services.actions(),
        builds: services.indexer.builds(),
        cache: services.cache.clone(),
        images: services.images.clone(),
        listings: services.listings(),
        nodes: services.nodes.clone(),
        policy: services.policy.clone(),
        reports: services.reports(),
        timing: services.timing.clone(),
        store: services.store.clone(),
        lazy_reads: services.lazy_reads.clone(),
        upstreams: services.upstreams.clone(),
        warmer: services.warmer(),
        prometheus,
        first_steps: first_steps(config, pulls.local_addr()?),
        started: Timestamp::now(),
        token: config.admin_token.clone(),
        is_on_loopback: config.admin_listen.ip().is_loopback(),
        health: supervisor.health(),
        draining: draining.clone(),
    };
    let access =
        Access::new(config, services.announcements.clone(), services.manifests.clone(), services.store.clone());
    tokio::join!(access.load_keys(&mut supervisor), start_upkeep(config, &services, &mut supervisor));
    // The survey of the cache folder evicts data, so it waits for the policy, which holds the pins.
    let surveyed = (services.policy.clone(), services.cache.clone());
    supervisor.restarting("the survey of the cache folder", surveyed, async |(policy, cache)| {
        policy.until_known().await;
        cache.survey().await;
    });
    let [tls, admin_tls] = [&config.tls, &config.admin_tls].map(|tls| tls.as_ref().map(Tls::load).transpose());
    let (tls, admin_tls) = (tls?, admin_tls?);
    for tls in tls.iter().chain(&admin_tls).cloned() {
        supervisor.restarting("the reloading of TLS certificates", tls, Tls::follow_files);
    }
    let takes_credentials = config.has_mode(AccessMode::Passthrough) || config.has_mode(AccessMode::Clients);
    let in_clear = config.plain_http.map_or(tls.is_none(), |chosen| chosen == PlainHttp::Always);
    if takes_credentials && in_clear && !config.listen.ip().is_loopback() {
        warn!(
            "clients' credentials cross the network in clear, unless a load balancer adds TLS: set tls_cert and tls_key"
        );
    }
    let api = PullApi::new(config, &services, access).into_service(&config.limits);
    let server = Server::new(api, tls, config.proxy_protocol_from.clone(), &config.limits);
    let (listen, admin_listen) = (pulls.local_addr()?, operators.local_addr()?);
    match config.log_format {
        LogFormat::Text => drop(io::stdout().write_all(greeting(config, listen, admin_listen).as_bytes())),
        LogFormat::Json => info!(%listen, %admin_listen, "serving"),
    }

    let admin = Server::new(routed(admin::router(admin)), admin_tls, Vec::new(), &config.limits);
    supervisor.essential("the admin listener", admin.serve(operators, pending()));
    let serving =
        supervisor.essential("the pull listener", server.serve(pulls, async move { drop(draining.changed().await) }));
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        warn!(%error, "cannot tell systemd that the proxy is ready");
    }
    signalled().await;
    info!("draining");
    drain.send_replace(true);
    let finish = async {
        drop(serving.await);
        let _ = tokio::join!(services.cache.flush(), timeout(STARTS_WAIT, services.timing.clone().flush()));
    };
    tokio::select! {
        () = finish => {}
        () = sleep(config.drain_timeout) => warn!("closing connections that are still busy"),
        () = signalled() => {}
    }
    Ok(())
}

/// Starts the background tasks. Returns once the operators' policy is in force, or after `POLICY_WAIT` if it cannot
/// be read. The replica is then unready until it can.
async fn start_upkeep(config: &Config, services: &Services, supervisor: &mut Supervisor) {
    supervisor
        .restarting("the check of the bucket", services.store.clone(), async |store| store.prepare_bucket().await);
    if let Some(queue) = config.queue.clone() {
        let events = PushQueue {
            queue,
            on_push: config.on_push.clone(),
            rules: config.rules.clone(),
            images: services.images.clone(),
            warmer: services.warmer(),
            publisher: services.publisher(),
            repacker: services.repacker(),
            repacking: Turns::new(1),
            upstreams: services.upstreams.clone(),
            store: services.store.clone(),
        };
        supervisor.restarting("the reader of push events", Arc::new(events), PushQueue::run);
    }
    let upcoming = Upcoming::new(services.images.clone(), services.upstreams.clone(), services.warmer());
    if !config.warm_images.is_empty() {
        let shared = (upcoming.clone(), config.warm_images.clone());
        supervisor.restarting("the warming of listed images", shared, |(upcoming, listed)| upcoming.keep_warm(listed));
    }
    if let Some(settings) = config.warm_pods.clone() {
        supervisor.restarting("the watch of pods", (upcoming, settings), |(upcoming, settings)| {
            watch_pods(upcoming, settings)
        });
    }
    supervisor.restarting("the timing of starts", services.timing.clone(), Timing::run);
    supervisor.restarting("retention", services.retention(config), Retention::run);
    supervisor.restarting("the reader of the policy", services.policy.clone(), Policy::follow);
    let _ = timeout(POLICY_WAIT, services.policy.until_known()).await;
}

fn first_steps(config: &Config, pulls: SocketAddr) -> FirstSteps {
    let exact = config.upstreams.iter().find_map(|upstream| upstream.name.exact());
    let registry = exact.map_or("<registry>".into(), ToString::to_string);
    let image =
        format!("{registry}/{}", if registry == "docker.io" { "library/python:3.12" } else { "<repository>:<tag>" });
    let host = if pulls.ip().is_unspecified() { format!("<this host>:{}", pulls.port()) } else { pulls.to_string() };
    let pull_url = format!("{}://{host}", if config.tls.is_none() { "http" } else { "https" });
    let plain = if config.tls.is_none() && !pulls.ip().is_loopback() { " --plain-http" } else { "" };
    let names = Vec::from_iter(config.upstreams.iter().filter_map(|upstream| Some(upstream.name.exact()?.as_str())));
    let registries = match &names[..] {
        [] => format!(" --registry {registry}"),
        names if names == WELL_KNOWN => String::new(),
        names => format!(" --registry {}", names.join(",")),
    };
    let node_commands = [
        format!("sudo soci-proxy node-config --apply --proxy {pull_url}{plain}{registries}"),
        format!(
            "sudo soci-proxy run {}",
            if registry == "docker.io" { "python:3.12 python3 --version" } else { &image }
        ),
    ];
    FirstSteps { pull_url, image, node_commands }
}

fn greeting(config: &Config, pulls: SocketAddr, operators: SocketAddr) -> String {
    let names: Vec<_> = config.upstreams.iter().map(|upstream| upstream.name.to_string()).collect();
    let scheme = if config.admin_tls.is_none() { "http" } else { "https" };
    format!(
        "Listening on {pulls}\n\
         Admin on {operators}\n\
         Status page: {scheme}://{operators}/\n\
         Caching in {}, up to {} on disk and {} in memory\n\
         Upstreams: {}\n\n\
         To start an image lazily, set a host with containerd up, and run the image there:\n  \
         {}\n",
        config.cache_dir.display(),
        ByteSize(config.cache_size),
        ByteSize(config.memory_size),
        names.join(", "),
        first_steps(config, pulls).node_commands.join("\n  "),
    )
}
