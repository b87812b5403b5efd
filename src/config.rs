//! Settings. Each has one name: a key in the file, a flag, and a `SOCI_PROXY_*` variable. A flag beats
//! a variable, which beats the file.

mod file;
mod upstream;
mod value;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use self::value::{Address, Level, Period, Size};
pub use self::{upstream::UpstreamConfig, value::SpanSize};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: std::io::Error },
    #[error("{}:{line}: {key}{cause}", path.display())]
    Invalid { path: PathBuf, line: usize, key: String, cause: String },
    #[error("--upstream: {0}")]
    Upstreams(String),
    #[error("this user has no home folder: set --cache-dir to a full path")]
    NoHome,
}

#[derive(Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// Where nodes pull from [default: 127.0.0.1:5000]
    #[arg(long, env = "SOCI_PROXY_LISTEN", value_name = "ADDR")]
    listen: Option<Address>,
    /// Where /healthz and /readyz are served [default: 127.0.0.1:5001]
    #[arg(long, env = "SOCI_PROXY_ADMIN_LISTEN", value_name = "ADDR")]
    admin_listen: Option<Address>,
    /// A registry to stand in front of. Repeat it for more; it replaces the well-known public ones
    #[arg(long, env = "SOCI_PROXY_UPSTREAM", value_name = "NAME[=URL]", value_delimiter = ',')]
    #[serde(default, deserialize_with = "upstream::distinct")]
    upstream: Vec<UpstreamConfig>,
    /// Where layers and indexes are kept [default: soci-proxy in the user's cache folder]
    #[arg(long, env = "SOCI_PROXY_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that the cache folder holds [default: 100GiB]
    #[arg(long, env = "SOCI_PROXY_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<Size>,
    /// The most layer data held in memory [default: a quarter of what the process may use]
    #[arg(long, env = "SOCI_PROXY_MEMORY_SIZE", value_name = "SIZE")]
    memory_size: Option<Size>,
    /// How long a tag is served without asking the upstream [default: 0, the next pull sees a push]
    #[arg(long, env = "SOCI_PROXY_TAG_TTL", value_name = "DURATION")]
    tag_ttl: Option<Period>,
    /// How much of a layer, uncompressed, a node fetches at a time [default: 4MiB]
    #[arg(long, env = "SOCI_PROXY_SPAN_SIZE", value_name = "SIZE")]
    span_size: Option<SpanSize>,
    /// Smaller layers are not indexed, and nodes download them whole [default: 10MiB]
    #[arg(long, env = "SOCI_PROXY_MIN_LAYER_SIZE", value_name = "SIZE")]
    min_layer_size: Option<Size>,
    /// How long a node waits for an index before it pulls in full [default: 10m]
    #[arg(long, env = "SOCI_PROXY_INDEX_WAIT", value_name = "DURATION")]
    index_wait: Option<Period>,
    /// How long answers under way may take to finish after SIGTERM [default: 25s]
    #[arg(long, env = "SOCI_PROXY_DRAIN_TIMEOUT", value_name = "DURATION")]
    drain_timeout: Option<Period>,
    /// error, warn, info or debug, which logs each request [default: info]
    #[arg(long, env = "SOCI_PROXY_LOG_LEVEL", value_name = "LEVEL")]
    log_level: Option<Level>,
}

#[derive(Debug, PartialEq)]
pub struct Config {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    /// Never empty. The first serves requests that name none.
    pub upstreams: Vec<UpstreamConfig>,
    pub cache_dir: PathBuf,
    pub cache_size: u64,
    pub memory_size: u64,
    pub tag_ttl: Duration,
    pub span_size: u64,
    pub min_layer_size: u64,
    pub index_wait: Duration,
    pub drain_timeout: Duration,
    pub log_level: tracing::Level,
}

impl Config {
    pub fn load(path: Option<&Path>, given: Settings) -> Result<Self, Error> {
        let file = path.map(file::read).transpose()?.unwrap_or_default();
        upstream::check_distinct(&given.upstream).map_err(Error::Upstreams)?;
        let cache_dir = match (given.cache_dir, file.cache_dir, path.and_then(Path::parent)) {
            (Some(dir), ..) => locate(&dir, Path::new(""))?,
            (_, Some(dir), Some(beside_file)) => locate(&dir, beside_file)?,
            _ => dirs::cache_dir().ok_or(Error::NoHome)?.join("soci-proxy"),
        };
        let loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let upstreams = [given.upstream, file.upstream].into_iter().find(|list| !list.is_empty());
        Ok(Self {
            listen: given.listen.or(file.listen).map_or(loopback(5000), |value| value.0),
            admin_listen: given.admin_listen.or(file.admin_listen).map_or(loopback(5001), |value| value.0),
            upstreams: upstreams.unwrap_or_else(upstream::well_known),
            cache_dir,
            cache_size: given.cache_size.or(file.cache_size).map_or(100 << 30, |value| value.0),
            memory_size: given.memory_size.or(file.memory_size).map_or_else(|| usable_memory() / 4, |value| value.0),
            tag_ttl: Period::or_seconds(given.tag_ttl.or(file.tag_ttl), 0),
            span_size: given.span_size.or(file.span_size).unwrap_or_default().0,
            min_layer_size: given.min_layer_size.or(file.min_layer_size).map_or(10 << 20, |value| value.0),
            index_wait: Period::or_seconds(given.index_wait.or(file.index_wait), 600),
            // Kubernetes kills a pod 30 s after SIGTERM.
            drain_timeout: Period::or_seconds(given.drain_timeout.or(file.drain_timeout), 25),
            log_level: given.log_level.or(file.log_level).map_or(tracing::Level::INFO, |value| value.0),
        })
    }
}

/// No shell expands `~` in a file, or after `--flag=`.
fn locate(path: &Path, base: &Path) -> Result<PathBuf, Error> {
    match path.strip_prefix("~") {
        Ok(rest) => Ok(dirs::home_dir().ok_or(Error::NoHome)?.join(rest)),
        Err(_) => Ok(base.join(path)),
    }
}

/// The machine's memory, or the limit of this process's control group.
fn usable_memory() -> u64 {
    let (mut system, pid) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, ProcessRefreshKind::nothing());
    let limits = [system.process(pid).and_then(|process| process.cgroup_limits()), system.cgroup_limits()];
    limits.into_iter().flatten().map(|limit| limit.total_memory).fold(system.total_memory(), u64::min)
}

#[cfg(test)]
mod tests;
