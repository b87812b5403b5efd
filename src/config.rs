//! Loads the proxy's settings. A setting has the same name as a key in the file, as a flag, and as a `SOCI_PROXY_*`
//! variable. A flag overrides a variable, which overrides the file.

mod access;
mod bucket;
mod essential;
mod file;
mod pattern;
mod push;
mod rule;
mod secret;
mod settings;
mod show;
mod upstream;
mod value;
mod warm;

use std::{
    net::SocketAddr,
    num::NonZero,
    path::{Path, PathBuf},
    time::Duration,
};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

pub use self::{
    access::{AccessMode, ClientConfig, Network, PlainHttp},
    bucket::BucketUrl,
    essential::is_essential,
    push::{PieceSize, PushRule, SociVersion},
    rule::{Redirect, Rule, Rules},
    secret::Secret,
    settings::Settings,
    upstream::{UpstreamConfig, WELL_KNOWN},
    value::{Address, LogFormat, Period, Size, SpanSize},
    warm::{WarmPods, is_kubernetes_name},
};
pub use crate::ecr::EcrHost;
use crate::oci::RegistryName;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{}:{line}: {key}{cause}", path.display())]
    Invalid { path: PathBuf, line: usize, key: String, cause: String },
    #[error("--{flag}: {cause}")]
    Flag { flag: String, cause: String },
    #[error("this user has no home folder: set --cache-dir")]
    NoHome,
    #[error(
        "anyone who can reach {listen} could pull from {upstream} with the proxy's credentials. \
         Choose --access open if the network is the boundary, or else passthrough or clients"
    )]
    AccessUnchosen { listen: SocketAddr, upstream: String },
    #[error("{0}")]
    Incomplete(&'static str),
}

/// A wrong setting, under a key such as `upstream[2].password`.
struct Mistake {
    key: String,
    cause: String,
}

impl Mistake {
    fn new(key: impl Into<String>, cause: impl Into<String>) -> Self {
        Self { key: key.into(), cause: cause.into() }
    }

    fn unless(holds: bool, key: &str, cause: &str) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self::new(key, cause)) }
    }
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TlsConfig {
    /// This list is never empty. The first certificate is used when none matches the requested server name.
    pub certificates: Vec<Certificate>,
    pub client_ca: Option<PathBuf>,
    /// Whether the listener serves plain HTTP too, on the same port.
    pub is_optional: bool,
}

#[derive(Debug, PartialEq)]
pub struct Limits {
    pub max_connections: usize,
    pub max_answers: usize,
    pub answer_memory: u64,
    pub client_timeout: Duration,
    /// The longest `blob_timeout` of any upstream.
    pub blob_timeout: Duration,
}

#[derive(Debug, PartialEq)]
pub struct Config {
    pub limits: Limits,
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// This list is never empty. The first upstream that is not a pattern serves the requests that name no upstream.
    pub upstreams: Vec<UpstreamConfig>,
    pub cache_dir: PathBuf,
    pub cache_size: u64,
    pub kubelet_disk: Option<PathBuf>,
    pub memory_size: u64,
    pub tag_ttl: Duration,
    pub stale_ttl: Duration,
    pub rules: Rules,
    pub drain_timeout: Duration,
    pub log_level: tracing::Level,
    pub log_format: LogFormat,
    pub access_ttl: Duration,
    pub access_grace: Duration,
    pub token_ttl: Duration,
    pub clients: Vec<ClientConfig>,
    pub tls: Option<TlsConfig>,
    pub admin_tls: Option<TlsConfig>,
    pub plain_http: Option<PlainHttp>,
    pub proxy_protocol_from: Vec<Network>,
    pub host_names: Vec<RegistryName>,
    pub admin_token: Option<Secret>,
    pub retention: Duration,
    pub bucket: Option<BucketUrl>,
    pub bucket_kms_key: Option<String>,
    pub bucket_renew_after: Duration,
    pub queue: Option<String>,
    pub on_push: Vec<PushRule>,
    pub warm_images: Vec<String>,
    pub warm_pods: Option<WarmPods>,
    /// The sending rate at which the proxy counts as saturated, in bytes a second.
    pub saturated_at: u64,
    pub redirect_ttl: Duration,
}

impl Config {
    pub fn load(path: Option<&Path>, mut given: Settings) -> Result<Self, Error> {
        let file = path.map(file::read).transpose()?.unwrap_or_default();
        given.settle(Path::new("")).map_err(|Mistake { key, cause }| Error::Flag {
            flag: key.split('[').next().unwrap_or_default().replace('_', "-"),
            cause,
        })?;
        let cache_dir = given.cache_dir.or(file.cache_dir).or_else(|| Some(dirs::cache_dir()?.join("soci-proxy")));
        let loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let upstreams = [given.upstream, file.upstream].into_iter().find(|list| !list.is_empty());
        let mut upstreams = upstreams.unwrap_or_else(upstream::well_known);
        let (allow_from, docker_config) =
            (given.allow_from.or(file.allow_from), given.docker_config.or(file.docker_config));
        for upstream in &mut upstreams {
            upstream.access = upstream.access.or(given.access).or(file.access);
            upstream.blob_timeout = upstream.blob_timeout.or(given.blob_timeout).or(file.blob_timeout);
            upstream.allow_from = upstream.allow_from.take().or_else(|| allow_from.clone());
            upstream.docker_config = upstream.docker_config.take().or_else(|| docker_config.clone());
        }
        let client_ca = given.tls_client_ca.or(file.tls_client_ca);
        let main = match (given.tls_cert.or(file.tls_cert), given.tls_key.or(file.tls_key)) {
            (Some(cert), Some(key)) => Some(Certificate { cert, key }),
            (None, None) if client_ca.is_none() || !file.certificate.is_empty() => None,
            _ => return Err(Error::Incomplete("TLS needs both tls_cert and tls_key")),
        };
        let certificates: Vec<_> = main.into_iter().chain(file.certificate).collect();
        let plain_http = given.plain_http.or(file.plain_http);
        if plain_http == Some(PlainHttp::Never) && certificates.is_empty() {
            return Err(Error::Incomplete("plain_http is \"never\", which needs tls_cert and tls_key"));
        }
        let is_optional = plain_http.is_some_and(|chosen| chosen != PlainHttp::Never);
        let tls = (!certificates.is_empty()).then_some(TlsConfig { certificates, client_ca, is_optional });
        let admin_tls = match (given.admin_tls_cert.or(file.admin_tls_cert), given.admin_tls_key.or(file.admin_tls_key))
        {
            (Some(cert), Some(key)) => {
                Some(TlsConfig { certificates: vec![Certificate { cert, key }], client_ca: None, is_optional })
            }
            (None, None) => None,
            _ => {
                return Err(Error::Incomplete("TLS on the admin listener needs both admin_tls_cert and admin_tls_key"));
            }
        };
        let otherwise = Rule {
            index: true,
            platforms: None,
            prefetch_size: given.prefetch_size.or(file.prefetch_size).map(|value| value.0),
            profile_group: None,
            prefetch_variants: false,
            trust_indexes: false,
            lazy_zstd: given.lazy_zstd.or(file.lazy_zstd).unwrap_or(false),
            redirect: given.redirect.or(file.redirect).unwrap_or(Redirect::Never),
            span_size: given.span_size.or(file.span_size).unwrap_or_default().0,
            min_layer_size: given.min_layer_size.or(file.min_layer_size).map(|value| value.0),
            index_wait: Period::or_seconds(given.index_wait.or(file.index_wait), 600),
        };
        let memory = usable_memory();
        Self {
            listen: given.listen.or(file.listen).map_or(loopback(5000), |value| value.0),
            admin_listen: given.admin_listen.or(file.admin_listen).map_or(loopback(5001), |value| value.0),
            limits: Limits {
                max_connections: given.max_connections.or(file.max_connections).map_or(40_000, NonZero::get),
                max_answers: given.max_answers.or(file.max_answers).map_or(4096, NonZero::get),
                answer_memory: given
                    .answer_memory
                    .or(file.answer_memory)
                    .map_or((memory / 8).min(512 << 20), |value| value.0),
                blob_timeout: upstreams.iter().map(UpstreamConfig::blob_timeout).max().unwrap_or_default(),
                // Go's clients keep an idle connection for 90 s, and should be the ones to close it.
                client_timeout: Period::or_seconds(given.client_timeout.or(file.client_timeout), 120),
            },
            upstreams,
            cache_dir: cache_dir.ok_or(Error::NoHome)?,
            cache_size: given.cache_size.or(file.cache_size).map_or(100 << 30, |value| value.0),
            kubelet_disk: given.kubelet_disk.or(file.kubelet_disk),
            memory_size: given.memory_size.or(file.memory_size).map_or(memory / 4, |value| value.0),
            tag_ttl: Period::or_seconds(given.tag_ttl.or(file.tag_ttl), 0),
            rules: Rules { otherwise, rules: file.rule.into() },
            // Kubernetes kills a pod 30 s after SIGTERM.
            drain_timeout: Period::or_seconds(given.drain_timeout.or(file.drain_timeout), 25),
            log_level: given.log_level.or(file.log_level).map_or(tracing::Level::INFO, |value| value.0),
            log_format: given.log_format.or(file.log_format).unwrap_or_default(),
            stale_ttl: Period::or_seconds(given.stale_ttl.or(file.stale_ttl), 86_400),
            access_ttl: Period::or_seconds(given.access_ttl.or(file.access_ttl), 60),
            access_grace: Period::or_seconds(given.access_grace.or(file.access_grace), 7 * 86_400),
            token_ttl: Period::or_seconds(given.token_ttl.or(file.token_ttl), 900),
            admin_token: given.admin_token.or(file.admin_token),
            retention: Period::or_seconds(given.retention.or(file.retention), 30 * 86_400),
            bucket: given.bucket.or(file.bucket),
            bucket_kms_key: given.bucket_kms_key.or(file.bucket_kms_key),
            bucket_renew_after: Period::or_seconds(given.bucket_renew_after.or(file.bucket_renew_after), 3 * 86_400),
            queue: given.queue.or(file.queue),
            on_push: file.on_push,
            warm_images: given.warm_images.or(file.warm_images).unwrap_or_default(),
            warm_pods: file.warm_pods,
            saturated_at: given.saturated_at.or(file.saturated_at).map_or(300_000_000, |value| value.0),
            redirect_ttl: Period::or_seconds(given.redirect_ttl.or(file.redirect_ttl), 900),
            clients: file.client,
            plain_http,
            tls,
            admin_tls,
            proxy_protocol_from: given.proxy_protocol_from.or(file.proxy_protocol_from).unwrap_or_default(),
            host_names: given.host_names.or(file.host_names).unwrap_or_default(),
        }
        .check_access()
    }

    fn check_access(self) -> Result<Self, Error> {
        let exposed = self.upstreams.iter().find(|upstream| upstream.access.is_none() && upstream.has_credentials());
        if let Some(upstream) = exposed.filter(|_| !self.listen.ip().is_loopback()) {
            return Err(Error::AccessUnchosen { listen: self.listen, upstream: upstream.name.to_string() });
        }
        let verifies_certificates = self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some());
        Err(Error::Incomplete(match (self.has_mode(AccessMode::Clients), self.clients.is_empty()) {
            (true, true) => "access is \"clients\", but the config file has no [[client]]",
            (false, false) => "the config file has a [[client]], but access is not \"clients\" for any upstream",
            _ if !verifies_certificates && self.clients.iter().any(|client| client.certificate.is_some()) => {
                "a [[client]] is known by its certificate, which needs tls_client_ca"
            }
            _ if self.queue.is_none() && !self.on_push.is_empty() => "[[on_push]] needs a queue",
            _ if self.on_push.iter().any(|rule| rule.split.is_some() && !rule.repacks()) => {
                "[[on_push]] cannot have split together with repack = false"
            }
            _ if self.bucket.is_none() && self.bucket_kms_key.is_some() => "bucket_kms_key needs a bucket",
            _ if self.token_ttl < Duration::from_secs(1) => "token_ttl must be at least 1s",
            _ => return Ok(self),
        }))
    }

    /// How often the use of an object is recorded. This is well within `retention` and `bucket_renew_after`, which both
    /// depend on that record.
    pub fn note_use_every(&self) -> Duration {
        (self.retention.min(self.bucket_renew_after) / 10).min(Duration::from_secs(6 * 3600))
    }

    pub fn has_mode(&self, mode: AccessMode) -> bool {
        self.upstreams.iter().any(|upstream| upstream.access.unwrap_or_default() == mode)
    }
}

/// Returns the machine's memory, or the limit of this process's control group if that is lower.
fn usable_memory() -> u64 {
    let (mut system, pid) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = [system.process(pid).and_then(|process| process.cgroup_limits()), system.cgroup_limits()];
    limits.into_iter().flatten().map(|limit| limit.total_memory).fold(system.total_memory(), u64::min)
}

#[cfg(test)]
mod tests;
