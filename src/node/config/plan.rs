//! The options of `node-config`, and the validated `Plan` made from them. All of the operator's text is validated here,
//! so it is safe to embed in every generated format.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use tokio_rustls::rustls::pki_types::{CertificateDer, DnsName, pem::PemObject};
use url::{Host, Url};

use crate::{
    config::{Address, Period, WELL_KNOWN},
    node::{
        Error,
        host::{AGENT, SOCI, layout::CA_FILE, way::is_exposed},
    },
    oci::RegistryName,
};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum NodeTarget {
    /// The files of any host with containerd and systemd
    Host,
    /// User data for EKS on Amazon Linux 2023
    Al2023,
    /// User data for Amazon Linux 2023, inside a Karpenter EC2NodeClass
    Karpenter,
    /// User data for Bottlerocket, which cannot start images lazily
    Bottlerocket,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum PullMode {
    /// Containers start before their layers are downloaded
    Lazy,
    /// The stock SOCI snapshotter downloads and unpacks whole layers in parallel
    Parallel,
    /// containerd alone, with the proxy as its mirror
    Containerd,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum NodeWay {
    /// Requests go to the proxy's own address, and to the registry if the proxy fails
    Forward,
    /// The registries' names resolve to the proxy, which has certificates for them
    Dns,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ContainerdLine {
    #[value(name = "1.7")]
    V1,
    #[value(name = "2", alias = "2.x")]
    V2,
}

#[derive(Clone, clap::Args)]
pub struct PlanOptions {
    /// The URL at which nodes reach the proxy, such as https://proxy.example:5000
    #[arg(long, value_name = "URL", required = true)]
    pub(in crate::node) proxy: Option<String>,
    /// A registry to pull from through the proxy, as image names spell it. Repeat the flag for more registries
    #[arg(long, value_name = "NAME", value_delimiter = ',', default_values = WELL_KNOWN)]
    registry: Vec<String>,
    /// The platform to generate settings for
    #[arg(long, default_value = "host")]
    target: NodeTarget,
    /// How nodes pull images [default: lazy; for Bottlerocket, containerd, or parallel with --way dns]
    #[arg(long)]
    pull: Option<PullMode>,
    /// How requests reach the proxy
    #[arg(long, default_value = "forward")]
    way: NodeWay,
    /// PEM certificates that nodes must trust to reach the proxy
    #[arg(long, value_name = "FILE")]
    pub(in crate::node) ca_cert: Option<PathBuf>,
    /// Allow an http:// proxy. Pull credentials then travel unencrypted
    #[arg(long)]
    plain_http: bool,
    /// With --pull lazy: when an image has no index, pull its layers in parallel instead of one by one
    #[arg(long)]
    parallel_fallback: bool,
    /// With --pull containerd: unpack twelve layers at once. A folder that has no entry in its layer then belongs to root,
    /// with the mode 0755, whatever the lower layers say
    #[arg(long)]
    parallel_unpack: bool,
    /// containerd's version [default: the installed one's, or 2]
    #[arg(long, value_name = "VERSION")]
    containerd: Option<ContainerdLine>,
    /// Karpenter: the cluster whose role and discovery tags the EC2NodeClass names
    #[arg(long, default_value = "my-cluster", value_name = "NAME")]
    cluster: String,
    /// With --pull containerd: download each layer in parallel chunks, for a proxy that is far away. This fails with some
    /// registries
    #[arg(long)]
    parallel_fetch: bool,
    /// Apply the settings again before each start of containerd, on a host that rewrites its config at boot
    #[arg(long)]
    reapply: bool,
    /// Start images lazily with the stock SOCI snapshotter, which must be installed, instead of the agent
    #[arg(long)]
    no_agent: bool,
    #[command(flatten)]
    agent: AgentPlan,
}

#[derive(Clone, clap::Args)]
pub struct AgentPlan {
    /// The https://, http:// or s3:// URL from which nodes download soci-proxy. {arch} stands for x86_64 or aarch64
    /// [default: in user data, the proxy]
    #[arg(long, value_name = "URL", requires = "agent_sha256", conflicts_with = "no_agent")]
    pub agent_url: Option<String>,
    /// The SHA-256 that the download must have. Give one for each architecture
    #[arg(long, value_name = "HEX", value_delimiter = ',', conflicts_with = "no_agent")]
    pub agent_sha256: Vec<String>,
    /// The name in the proxy's certificate, if --proxy has an IP address that the certificate lacks
    #[arg(long, value_name = "NAME", conflicts_with = "no_agent")]
    pub tls_name: Option<String>,
    /// The address on which the agent serves /metrics. `:5003` listens on every interface
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:5003")]
    pub agent_listen: Address,
    /// The agent finishes a pull once its start has run for this long, or has read nothing for a twelfth of it
    #[arg(long, value_name = "PERIOD", default_value = "1m")]
    pub finish_after: Period,
    /// For the Helm chart: undo the node's setup once the DaemonSet has had no pod on the node for this long
    #[arg(long, value_name = "PERIOD")]
    pub undo_after: Option<Period>,
}

impl AgentPlan {
    /// After this, the URL and the sums are safe to embed in a shell script.
    fn checked(self) -> Result<Self, Error> {
        let agent_url = self.agent_url.map(|url| url.trim().to_owned());
        let is_plain = |url: &String| {
            let is_safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/:%+[]".contains(&byte);
            ["https://", "http://", "s3://"].iter().any(|scheme| url.starts_with(scheme))
                && url.replace("{arch}", "").bytes().all(is_safe)
        };
        if !agent_url.iter().all(is_plain) {
            return Err("--agent-url: expected an https://, http:// or s3:// URL, with no login and no query".into());
        }
        let sums = self.agent_sha256.iter().map(|sum| sum.trim().trim_start_matches("sha256:").to_ascii_lowercase());
        let agent_sha256 = Vec::from_iter(sums);
        if !agent_sha256.iter().all(|sum| hex::decode(sum).is_ok_and(|bytes| bytes.len() == 32)) {
            return Err("--agent-sha256: expected 64 hex digits".into());
        }
        if self.tls_name.as_deref().is_some_and(|name| DnsName::try_from(name).is_err()) {
            return Err("--tls-name: expected a DNS name".into());
        }
        Ok(Self { agent_url, agent_sha256, ..self })
    }

    fn arguments(&self) -> String {
        let undo = self.undo_after.map(|period| format!(" --undo-after {period}")).unwrap_or_default();
        let name = self.tls_name.as_ref().map(|name| format!(" --tls-name {name}")).unwrap_or_default();
        format!("--agent-listen {} --finish-after {}{undo}{name}", self.agent_listen.0, self.finish_after)
    }
}

#[derive(Clone)]
pub struct Plan {
    /// The proxy's scheme, host and port.
    pub(super) proxy: String,
    /// The proxy's IP address, if `--proxy` gave an address instead of a name.
    pub(super) address: Option<IpAddr>,
    pub(in crate::node) registries: Vec<RegistryName>,
    pub target: NodeTarget,
    pub(super) pull: PullMode,
    pub(super) way: NodeWay,
    pub(super) ca: Option<String>,
    pub(super) parallel_fallback: bool,
    pub(super) containerd: Option<ContainerdLine>,
    pub(super) cluster: String,
    pub(super) parallel_fetch: bool,
    pub(super) parallel_unpack: bool,
    /// `None` with `--no-agent`, and on nodes that do not pull lazily.
    pub(in crate::node) agent: Option<AgentPlan>,
    pub(super) reapplies: bool,
}

impl Plan {
    pub fn new(options: PlanOptions) -> Result<Self, Error> {
        let PlanOptions {
            target, way, parallel_fallback, containerd, cluster, parallel_fetch, parallel_unpack, ..
        } = options;
        let url = proxy_url(&options.proxy.unwrap_or_default())?;
        let address = match url.host() {
            Some(Host::Ipv4(address)) => Some(IpAddr::from(address)),
            Some(Host::Ipv6(address)) => Some(address.into()),
            _ => None,
        };
        let mut registries = Vec::new();
        for typed in
            options.registry.iter().map(|typed| typed.trim().trim_start_matches("https://").trim_end_matches('/'))
        {
            let name: RegistryName = typed.parse().map_err(|cause| format!("--registry {typed:?}: {cause}"))?;
            registries.extend((!registries.contains(&name)).then_some(name));
        }
        let pull = options.pull.unwrap_or(match (target, way) {
            (NodeTarget::Bottlerocket, NodeWay::Forward) => PullMode::Containerd,
            (NodeTarget::Bottlerocket, NodeWay::Dns) => PullMode::Parallel,
            _ => PullMode::Lazy,
        });
        let port_of =
            |name: &RegistryName| name.as_str().split_once(':').map_or(Some(443), |(_, port)| port.parse().ok());
        let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        Err(Error::from(match (target, way, pull) {
            (_, NodeWay::Dns, _) if url.scheme() == "http" => "the DNS way needs an https:// proxy",
            (_, NodeWay::Dns, _) if registries.iter().any(|name| port_of(name) != url.port_or_known_default()) => {
                "in the DNS way the proxy must be on the registries' own port, which is usually 443"
            }
            _ if is_exposed(&url) && !options.plain_http => {
                "pull credentials would reach an http:// proxy in clear: use https://, or add --plain-http"
            }
            (NodeTarget::Bottlerocket, _, PullMode::Lazy) => "Bottlerocket's snapshotter cannot be lazy",
            (NodeTarget::Bottlerocket, NodeWay::Forward, PullMode::Parallel) => {
                "Bottlerocket's snapshotter ignores mirrors: use --way dns"
            }
            (.., PullMode::Parallel | PullMode::Containerd) if parallel_fallback => {
                "--parallel-fallback goes with --pull lazy"
            }
            (.., PullMode::Lazy | PullMode::Parallel) if parallel_unpack => {
                "--parallel-unpack goes with --pull containerd"
            }
            (NodeTarget::Al2023 | NodeTarget::Karpenter, ..) if parallel_unpack => {
                "--parallel-unpack has no effect with nodeadm's settings for containerd: use --pull parallel"
            }
            _ if parallel_fetch && pull != PullMode::Containerd && target != NodeTarget::Bottlerocket => {
                "--parallel-fetch goes with --pull containerd"
            }
            _ if cluster.is_empty() || !cluster.bytes().all(is_word) => {
                "--cluster: a name has only letters, digits, - and _"
            }
            _ => {
                let (proxy, ca) =
                    (url.origin().ascii_serialization(), options.ca_cert.as_deref().map(certificates).transpose()?);
                return Ok(Self {
                    proxy,
                    address,
                    registries,
                    target,
                    pull,
                    way,
                    ca,
                    parallel_fallback,
                    containerd,
                    cluster,
                    parallel_fetch,
                    parallel_unpack,
                    reapplies: options.reapply || options.agent.undo_after.is_some(),
                    agent: Some(options.agent.checked()?).filter(|_| pull == PullMode::Lazy && !options.no_agent),
                });
            }
        }))
    }

    /// The arguments with which `node-config` applies this plan to a host again.
    pub(super) fn arguments(&self) -> String {
        fn name(value: impl ValueEnum) -> String {
            value.to_possible_value().expect("no value is hidden").get_name().into()
        }
        let registries = Vec::from_iter(self.registries.iter().map(RegistryName::as_str)).join(",");
        let words = [
            Some(format!("--apply --proxy {} --registry {registries}", self.proxy)),
            Some(format!("--pull {} --way {}", name(self.pull), name(self.way))),
            self.proxy.starts_with("http:").then(|| "--plain-http".into()),
            self.ca.as_ref().map(|_| format!("--ca-cert {CA_FILE}")),
            self.parallel_fallback.then(|| "--parallel-fallback".into()),
            self.parallel_fetch.then(|| "--parallel-fetch".into()),
            self.parallel_unpack.then(|| "--parallel-unpack".into()),
            self.containerd.map(|version| format!("--containerd {}", name(version))),
            self.reapplies.then(|| "--reapply".into()),
            Some(self.agent.as_ref().map_or("--no-agent".into(), AgentPlan::arguments)),
        ];
        Vec::from_iter(words.into_iter().flatten()).join(" ")
    }

    /// The snapshotter that CRI is to use, if that is one of the two that we configure.
    pub(super) fn snapshotter(&self) -> Option<&'static str> {
        (self.pull != PullMode::Containerd).then_some(if self.agent.is_some() { AGENT } else { SOCI })
    }

    pub(super) fn only_mirror(&self) -> Self {
        Self { pull: PullMode::Containerd, agent: None, reapplies: false, ..self.clone() }
    }

    /// The names that must resolve to the proxy in the DNS way.
    pub(super) fn host_names(&self) -> Vec<&str> {
        self.registries.iter().filter_map(|name| name.host().split(':').next()).collect()
    }
}

fn proxy_url(typed: &str) -> Result<Url, Error> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_:[]".contains(&byte);
    let url = Url::parse(typed.trim()).ok().filter(|url| {
        matches!((url.scheme(), url.path()), ("http" | "https", "/" | "/v2" | "/v2/"))
            && (url.username(), url.password(), url.query(), url.fragment()) == ("", None, None, None)
            && url.host_str().is_some_and(|host| host.bytes().all(is_plain))
    });
    url.ok_or_else(|| {
        "--proxy: expected a scheme, a host and perhaps a port, such as https://proxy.example:5000".into()
    })
}

/// Reads the certificates in a PEM file and re-encodes them, so that nothing else in the file, such as a private key,
/// reaches a node.
fn certificates(path: &Path) -> Result<String, Error> {
    let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found = found.ok().filter(|found| !found.is_empty());
    let encode = |certificate: &CertificateDer<'_>| {
        let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    Ok(found
        .ok_or_else(|| format!("--ca-cert: cannot read a PEM certificate from {}", path.display()))?
        .iter()
        .map(encode)
        .collect())
}
