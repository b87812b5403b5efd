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
    access::Access,
    admin::{self, Admin},
    cache::Cache,
    clock::Timestamp,
    config::{AccessMode, Config, LogFormat, Settings},
    events::Events,
    http::{Api, server::Server, tls::Tls},
    registry::{Registry, Retention},
    store::Store,
    telemetry::{self, Export},
    upstream::Upstreams,
};

const POLICY_WAIT: Duration = Duration::from_secs(4);
const JOIN_AGAIN_AFTER: Duration = Duration::from_secs(30);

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
    let store = Store::open(config);
    let store = Arc::new(store.with_context(|| format!("cannot use the cache folder {}", config.cache_dir.display()))?);
    let cache = Cache::open(config, store.clone());
    let upstreams = Arc::new(Upstreams::new(&config.upstreams).await?);
    let registry = Registry::new(config, cache.clone(), store.clone());
    let (drain, mut draining) = watch::channel(false);
    let (token, is_on_loopback) = (config.admin_token.clone(), config.admin_listen.ip().is_loopback());
    let admin = Admin {
        registry: registry.clone(),
        upstreams: upstreams.clone(),
        cache: cache.clone(),
        store: store.clone(),
        prometheus,
        started: Timestamp::now(),
        token,
        is_on_loopback,
        draining: draining.clone(),
    };
    let (access, ()) = tokio::join!(
        Access::new(config, registry.clone(), store.clone()),
        start_upkeep(config, &registry, &upstreams, &store)
    );
    cache.survey();
    let api = Api::new(access, registry, upstreams, &config.limits);
    let tls = config.tls.as_ref().map(Tls::start).transpose()?;
    let takes_credentials = config.has_mode(AccessMode::Passthrough) || config.has_mode(AccessMode::Clients);
    if takes_credentials && tls.is_none() && !config.listen.ip().is_loopback() {
        warn!(
            "clients' credentials cross the network in clear, unless a load balancer adds TLS: set tls_cert and tls_key"
        );
    }
    let server = Server::new(api, tls, config.proxy_protocol_from.clone(), &config.limits);
    let (listen, admin_listen) = (pulls.local_addr()?, operators.local_addr()?);
    match config.log_format {
        LogFormat::Text => drop(io::stdout().write_all(greeting(config, listen, admin_listen).as_bytes())),
        LogFormat::Json => info!(%listen, %admin_listen, "serving"),
    }

    tokio::spawn(Server::new(admin::router(admin), None, Vec::new(), &config.limits).serve(operators, pending()));
    let serving = tokio::spawn(server.serve(pulls, async move { drop(draining.changed().await) }));
    signalled().await;
    info!("draining");
    drain.send_replace(true);
    tokio::select! {
        () = async { drop(serving.await); cache.flush().await } => {}
        () = sleep(config.drain_timeout) => warn!("closing connections that are still busy"),
        () = signalled() => {}
    }
    Ok(())
}

/// Returns once the operators' policy is in force, or the bucket has had its chance to give it.
async fn start_upkeep(config: &Config, registry: &Arc<Registry>, upstreams: &Arc<Upstreams>, store: &Arc<Store>) {
    if let Some(bucket) = store.bucket.clone() {
        let store = store.clone();
        tokio::spawn(async move {
            bucket.check().await;
            while store.join_bucket().await.is_err() {
                sleep(JOIN_AGAIN_AFTER).await;
            }
        });
    }
    if let Some(queue) = config.queue.clone() {
        let (rules, registry, upstreams, store) =
            (config.on_push.clone(), registry.clone(), upstreams.clone(), store.clone());
        tokio::spawn(Events { queue, rules, registry, upstreams, store }.run());
    }
    tokio::spawn(Retention::new(config, registry.clone(), upstreams.clone()).run());
    tokio::spawn(registry.clone().follow_policy());
    let registry = registry.clone();
    let _ = timeout(POLICY_WAIT, tokio::spawn(async move { registry.read_policy().await })).await;
}

fn greeting(config: &Config, pulls: SocketAddr, operators: SocketAddr) -> String {
    let names: Vec<_> = config.upstreams.iter().map(|upstream| upstream.name.to_string()).collect();
    let image = if names[0] == "docker.io" { "library/python:3.12" } else { "<repository>:<tag>" };
    let host = if pulls.ip().is_unspecified() { format!("<this host>:{}", pulls.port()) } else { pulls.to_string() };
    let plain = if config.tls.is_none() { " --plain-http" } else { "" };
    format!(
        "Listening on {pulls}\n\
         Admin on {operators}\n\
         Status page: http://{operators}/\n\
         Caching in {}, up to {} on disk and {} in memory\n\
         Upstreams: {}\n\n\
         Put the proxy's address before an image's full name:\n  \
         ctr images pull{plain} --snapshotter soci {host}/{}/{image}\n\
         For a lazy start, the snapshotter's config needs [pull_modes.soci_v1] enable = true.\n\
         To keep images' own names instead, see `soci-proxy node-config --help`.\n",
        config.cache_dir.display(),
        ByteSize(config.cache_size),
        ByteSize(config.memory_size),
        names.join(", "),
        names[0],
    )
}
