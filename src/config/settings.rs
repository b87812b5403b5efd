//! Declares every setting as a flag, a variable and a key of the file. A `Settings` holds the values from one source:
//! either the file, or the flags and variables.

use std::{
    collections::HashSet,
    fs,
    num::NonZero,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use super::{
    AccessMode, BucketUrl, Certificate, ClientConfig, Mistake, Network, PushRule, Redirect, Secret, UpstreamConfig,
    WarmPods,
    rule::RuleConfig,
    value::{Address, Level, LogFormat, Period, Size, SpanSize},
};
use crate::oci::{ImageName, RegistryName};

#[derive(Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The address that nodes pull from [default: 127.0.0.1:5000]
    #[arg(long, env = "SOCI_PROXY_LISTEN", value_name = "ADDR")]
    pub(super) listen: Option<Address>,
    /// Where to serve health checks, metrics, the status page and the API [default: 127.0.0.1:5001]
    #[arg(long, env = "SOCI_PROXY_ADMIN_LISTEN", value_name = "ADDR")]
    pub(super) admin_listen: Option<Address>,
    /// A registry to pull from. Repeat it for more. Naming any replaces the well-known public registries
    #[arg(long, env = "SOCI_PROXY_UPSTREAM", value_name = "NAME[=URL]", value_delimiter = ',')]
    #[serde(default)]
    pub(super) upstream: Vec<UpstreamConfig>,
    /// Where layers and indexes are kept [default: soci-proxy in the user's cache folder]
    #[arg(long, env = "SOCI_PROXY_CACHE_DIR", value_name = "DIR")]
    pub(super) cache_dir: Option<PathBuf>,
    /// The cache folder's size limit. Records, such as zTOCs, are never evicted and can exceed it [default: 100GiB]
    #[arg(long, env = "SOCI_PROXY_CACHE_SIZE", value_name = "SIZE")]
    pub(super) cache_size: Option<Size>,
    /// A path on a disk that a kubelet watches. If the cache folder is on that disk, it leaves a fifth of it free
    #[arg(long, env = "SOCI_PROXY_KUBELET_DISK", value_name = "PATH")]
    pub(super) kubelet_disk: Option<PathBuf>,
    /// The most layer data held in memory [default: a quarter of what the process may use]
    #[arg(long, env = "SOCI_PROXY_MEMORY_SIZE", value_name = "SIZE")]
    pub(super) memory_size: Option<Size>,
    /// How long a tag is served without asking the upstream [default: 0, so the next pull sees a push]
    #[arg(long, env = "SOCI_PROXY_TAG_TTL", value_name = "DURATION")]
    pub(super) tag_ttl: Option<Period>,
    /// How long a cached tag is served while its upstream is down or throttling [default: 24h]
    #[arg(long, env = "SOCI_PROXY_STALE_TTL", value_name = "DURATION")]
    pub(super) stale_ttl: Option<Period>,
    /// How much of a layer, uncompressed, a node fetches at a time [default: 4MiB]
    #[arg(long, env = "SOCI_PROXY_SPAN_SIZE", value_name = "SIZE")]
    pub(super) span_size: Option<SpanSize>,
    /// Smaller layers are not indexed, and nodes download them whole [default: 10MiB, or 100KiB in an image with 16
    /// layers under 10MiB]
    #[arg(long, env = "SOCI_PROXY_MIN_LAYER_SIZE", value_name = "SIZE")]
    pub(super) min_layer_size: Option<Size>,
    /// How long a node waits for an index before it pulls in full [default: 10m]
    #[arg(long, env = "SOCI_PROXY_INDEX_WAIT", value_name = "DURATION")]
    pub(super) index_wait: Option<Period>,
    /// The most, uncompressed, that a node is told to fetch before it is read; 0 turns learning off
    /// [default: 1.5GiB of an image for the stock snapshotter, 64GiB of a layer for the agent]
    #[arg(long, env = "SOCI_PROXY_PREFETCH_SIZE", value_name = "SIZE")]
    pub(super) prefetch_size: Option<Size>,
    /// Start zstd layers lazily from gzip copies; every node must pull through CRI, not with nerdctl [default: false]
    #[arg(long, env = "SOCI_PROXY_LAZY_ZSTD", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    pub(super) lazy_zstd: Option<bool>,
    /// How long an upstream may take to begin its answer for a blob, as a cache does on a miss [default: 5m]
    #[arg(long, env = "SOCI_PROXY_BLOB_TIMEOUT", value_name = "DURATION")]
    pub(super) blob_timeout: Option<Period>,
    /// How long responses in flight may take to finish after SIGTERM [default: 25s]
    #[arg(long, env = "SOCI_PROXY_DRAIN_TIMEOUT", value_name = "DURATION")]
    pub(super) drain_timeout: Option<Period>,
    /// How much to log: error, warn, info or debug, which logs each request [default: info]
    #[arg(long, env = "SOCI_PROXY_LOG_LEVEL", value_name = "LEVEL")]
    pub(super) log_level: Option<Level>,
    /// The log format: text or json [default: text]
    #[arg(long, env = "SOCI_PROXY_LOG_FORMAT", value_name = "FORMAT")]
    pub(super) log_format: Option<LogFormat>,

    /// The token for the admin API and the status page, which need one when the admin listener is beyond loopback
    #[arg(long, env = "SOCI_PROXY_ADMIN_TOKEN", value_name = "TOKEN", hide_env_values = true)]
    pub(super) admin_token: Option<Secret>,
    /// How long the indexes of an image that nobody uses are kept [default: 30d]
    #[arg(long, env = "SOCI_PROXY_RETENTION", value_name = "DURATION")]
    pub(super) retention: Option<Period>,

    /// The bucket that a region's replicas share
    #[arg(long, env = "SOCI_PROXY_BUCKET", value_name = "s3://NAME/PREFIX", help_heading = "Region")]
    pub(super) bucket: Option<BucketUrl>,
    /// Encrypt what is written to the bucket with this KMS key
    #[arg(long, env = "SOCI_PROXY_BUCKET_KMS_KEY", value_name = "KEY", help_heading = "Region")]
    pub(super) bucket_kms_key: Option<String>,
    /// Rewrite pinned and in-use layers at this age, so that a lifecycle rule does not expire them [default: 3d]
    #[arg(long, env = "SOCI_PROXY_BUCKET_RENEW_AFTER", value_name = "DURATION", help_heading = "Region")]
    pub(super) bucket_renew_after: Option<Period>,
    /// An SQS queue of ECR's push events; the proxy warms the pushed images
    #[arg(long, env = "SOCI_PROXY_QUEUE", value_name = "URL", help_heading = "Region")]
    pub(super) queue: Option<String>,
    /// When to send nodes to a signed URL for layers: never, background, saturated or always [default: never]
    #[arg(long, env = "SOCI_PROXY_REDIRECT", value_name = "WHEN", help_heading = "Region")]
    pub(super) redirect: Option<Redirect>,
    /// A replica is saturated while it sends more than this many bytes a second [default: 300MB]
    #[arg(long, env = "SOCI_PROXY_SATURATED_AT", value_name = "SIZE", help_heading = "Region")]
    pub(super) saturated_at: Option<Size>,
    /// How long a signed URL of the bucket lasts [default: 15m]
    #[arg(long, env = "SOCI_PROXY_REDIRECT_TTL", value_name = "DURATION", help_heading = "Region")]
    pub(super) redirect_ttl: Option<Period>,
    #[arg(skip)]
    #[serde(default)]
    pub(super) on_push: Vec<PushRule>,
    /// An image that the proxy keeps cached and indexed, following its tag. Repeat it for more
    #[arg(long, env = "SOCI_PROXY_WARM_IMAGES", value_name = "IMAGE", value_delimiter = ',')]
    pub(super) warm_images: Option<Vec<String>>,
    #[arg(skip)]
    pub(super) warm_pods: Option<WarmPods>,

    /// A Docker config.json to take upstream credentials from
    #[arg(long, env = "SOCI_PROXY_DOCKER_CONFIG", value_name = "FILE", help_heading = "Access")]
    pub(super) docker_config: Option<PathBuf>,
    /// Who may pull: open, passthrough or clients [default: open]
    #[arg(long, env = "SOCI_PROXY_ACCESS", value_name = "MODE", help_heading = "Access")]
    pub(super) access: Option<AccessMode>,
    /// Serve only these addresses. Repeat it for more
    #[arg(long, env = "SOCI_PROXY_ALLOW_FROM", value_name = "RANGE", value_delimiter = ',', help_heading = "Access")]
    pub(super) allow_from: Option<Vec<Network>>,
    /// In passthrough mode, how long the upstream's answer about a credential is remembered [default: 1m]
    #[arg(long, env = "SOCI_PROXY_ACCESS_TTL", value_name = "DURATION", help_heading = "Access")]
    pub(super) access_ttl: Option<Period>,
    /// In passthrough mode, how long an expired credential can still read the images that it pulled [default: 7d]
    #[arg(long, env = "SOCI_PROXY_ACCESS_GRACE", value_name = "DURATION", help_heading = "Access")]
    pub(super) access_grace: Option<Period>,
    /// How long the proxy's own Bearer tokens last [default: 15m]
    #[arg(long, env = "SOCI_PROXY_TOKEN_TTL", value_name = "DURATION", help_heading = "Access")]
    pub(super) token_ttl: Option<Period>,
    #[arg(skip)]
    #[serde(default)]
    pub(super) client: Vec<ClientConfig>,
    #[arg(skip)]
    #[serde(default)]
    pub(super) rule: Vec<RuleConfig>,
    #[arg(skip)]
    #[serde(default)]
    pub(super) certificate: Vec<Certificate>,

    /// Serve TLS with this PEM certificate chain, which is read again when it changes
    #[arg(long, env = "SOCI_PROXY_TLS_CERT", value_name = "FILE", help_heading = "Listener")]
    pub(super) tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, env = "SOCI_PROXY_TLS_KEY", value_name = "FILE", help_heading = "Listener")]
    pub(super) tls_key: Option<PathBuf>,
    /// The PEM certificates of the CAs that issue client certificates
    #[arg(long, env = "SOCI_PROXY_TLS_CLIENT_CA", value_name = "FILE", help_heading = "Listener")]
    pub(super) tls_client_ca: Option<PathBuf>,
    /// Whether plain HTTP is served: never, always, or anonymous, which asks such a client for no credentials
    /// [default: only by a listener without TLS]
    #[arg(long, env = "SOCI_PROXY_PLAIN_HTTP", value_name = "WHEN", help_heading = "Listener")]
    pub(super) plain_http: Option<super::PlainHttp>,
    /// Serve the admin listener with TLS, with this PEM certificate chain
    #[arg(long, env = "SOCI_PROXY_ADMIN_TLS_CERT", value_name = "FILE", help_heading = "Listener")]
    pub(super) admin_tls_cert: Option<PathBuf>,
    /// That certificate's PEM key
    #[arg(long, env = "SOCI_PROXY_ADMIN_TLS_KEY", value_name = "FILE", help_heading = "Listener")]
    pub(super) admin_tls_key: Option<PathBuf>,
    /// The most open connections; one address has a quota of at most half [default: 40000]
    #[arg(long, env = "SOCI_PROXY_MAX_CONNECTIONS", value_name = "COUNT", help_heading = "Listener")]
    pub(super) max_connections: Option<NonZero<usize>>,
    /// The most blob responses in flight; one address has a quota of at most half [default: 4096]
    #[arg(long, env = "SOCI_PROXY_MAX_ANSWERS", value_name = "COUNT", help_heading = "Listener")]
    pub(super) max_answers: Option<NonZero<usize>>,
    /// The memory for blob responses that clients have not read yet [default: 512MiB, or an eighth of what is usable]
    #[arg(long, env = "SOCI_PROXY_ANSWER_MEMORY", value_name = "SIZE", help_heading = "Listener")]
    pub(super) answer_memory: Option<Size>,
    /// How long a client may send nothing, or read nothing, before it is disconnected [default: 2m]
    #[arg(long, env = "SOCI_PROXY_CLIENT_TIMEOUT", value_name = "DURATION", help_heading = "Listener")]
    pub(super) client_timeout: Option<Period>,
    /// Load balancers whose connections start with a PROXY protocol v2 header. Repeat it for more
    #[arg(
        long,
        env = "SOCI_PROXY_PROXY_PROTOCOL_FROM",
        value_name = "RANGE",
        value_delimiter = ',',
        help_heading = "Listener"
    )]
    pub(super) proxy_protocol_from: Option<Vec<Network>>,
    /// A DNS name by which clients reach a pull listener on loopback, as through a load balancer on this host. Repeat it
    /// for more
    #[arg(long, env = "SOCI_PROXY_HOST_NAMES", value_name = "NAME", value_delimiter = ',', help_heading = "Listener")]
    pub(super) host_names: Option<Vec<RegistryName>>,
}

impl Settings {
    /// Returns settings for a command that runs without a server. Layers pass through memory and are not kept on disk.
    pub fn transient(
        folder: &Path,
        upstream: Vec<UpstreamConfig>,
        span_size: Option<SpanSize>,
        min_layer_size: Option<Size>,
    ) -> Self {
        let (listen, cache_dir) = (Some(Address(([127, 0, 0, 1], 0).into())), Some(folder.into()));
        let (cache_size, memory_size) = (Some(Size(0)), Some(Size(512 << 20)));
        Self { listen, cache_dir, cache_size, memory_size, upstream, span_size, min_layer_size, ..Self::default() }
    }

    /// Returns every path in these settings, each with its full key, such as `upstream[0].ca_cert`.
    pub(super) fn paths(&mut self) -> Vec<(String, &mut PathBuf)> {
        let mut paths = vec![
            ("cache_dir".into(), self.cache_dir.as_mut()),
            ("kubelet_disk".into(), self.kubelet_disk.as_mut()),
            ("docker_config".into(), self.docker_config.as_mut()),
            ("admin_token".into(), self.admin_token.as_mut().and_then(Secret::path)),
            ("tls_cert".into(), self.tls_cert.as_mut()),
            ("tls_key".into(), self.tls_key.as_mut()),
            ("admin_tls_cert".into(), self.admin_tls_cert.as_mut()),
            ("admin_tls_key".into(), self.admin_tls_key.as_mut()),
            ("tls_client_ca".into(), self.tls_client_ca.as_mut()),
        ];
        for (nth, upstream) in self.upstream.iter_mut().enumerate() {
            paths.extend(upstream.paths().map(|(key, path)| (format!("upstream[{nth}].{key}"), path)));
        }
        for (nth, client) in self.client.iter_mut().enumerate() {
            paths.push((format!("client[{nth}].token"), client.token.as_mut().and_then(Secret::path)));
        }
        for (nth, Certificate { cert, key }) in self.certificate.iter_mut().enumerate() {
            paths.extend(
                [("cert", cert), ("key", key)].map(|(key, path)| (format!("certificate[{nth}].{key}"), Some(path))),
            );
        }
        paths.into_iter().filter_map(|(key, path)| Some((key, path?))).collect()
    }

    /// Resolves relative paths from `base`, and makes the checks that parsing a single value cannot make.
    pub(super) fn settle(&mut self, base: &Path) -> Result<(), Mistake> {
        for (key, path) in self.paths() {
            // No shell expands `~` in a file, or after `--flag=`.
            *path = match (path.strip_prefix("~"), dirs::home_dir()) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => base.join(&*path),
            };
            if !["cache_dir", "kubelet_disk"].contains(&&*key) {
                fs::read(&*path)
                    .map_err(|cause| Mistake::new(key, format!("cannot read {}: {cause}", path.display())))?;
            }
        }
        let is_url = |queue: &String| url::Url::parse(queue).is_ok_and(|url| matches!(url.scheme(), "http" | "https"));
        Mistake::unless(self.queue.as_ref().is_none_or(is_url), "queue", "expected the queue's URL")?;
        for (key, period) in [
            ("retention", self.retention),
            ("blob_timeout", self.blob_timeout),
            ("client_timeout", self.client_timeout),
            ("bucket_renew_after", self.bucket_renew_after),
            ("redirect_ttl", self.redirect_ttl),
        ] {
            Mistake::unless(period.is_none_or(|period| period.0.as_secs() > 0), key, "it must be at least 1s")?;
        }
        Mistake::unless(
            self.redirect_ttl.is_none_or(|ttl| ttl.0.as_secs() <= 7 * 86_400),
            "redirect_ttl",
            "S3 allows at most 7d",
        )?;
        if let Some(images) = &mut self.warm_images {
            *images = images.iter().map(|image| image.trim().to_owned()).filter(|image| !image.is_empty()).collect();
            let check = |image: &String| image.parse::<ImageName>().map(drop);
            images.iter().try_for_each(check).map_err(|cause| Mistake::new("warm_images", cause))?;
        }
        self.warm_pods.iter().try_for_each(WarmPods::check)?;
        check_each("upstream", &self.upstream, |upstream| Some(upstream.name.to_string()), UpstreamConfig::check)?;
        check_each("rule", &self.rule, |_| None, RuleConfig::check)?;
        check_each("client", &self.client, |client| Some(client.name.clone()), ClientConfig::check)
    }
}

fn check_each<T>(
    table: &str,
    items: &[T],
    name: fn(&T) -> Option<String>,
    check: fn(&T) -> Result<(), Mistake>,
) -> Result<(), Mistake> {
    let mut names = HashSet::new();
    items.iter().enumerate().try_for_each(|(nth, item)| {
        let repeated = name(item).filter(|name| !names.insert(name.clone()));
        let checked =
            repeated.map_or_else(|| check(item), |name| Err(Mistake::new("name", format!("{name} is named twice"))));
        checked.map_err(|Mistake { key, cause }| Mistake { key: format!("{table}[{nth}].{key}"), cause })
    })
}
