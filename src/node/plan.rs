//! The options of `node-config`, and the validated `Plan` made from them. All of the operator's text is validated here,
//! so it is safe to embed in every generated format.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use url::{Host, Url};

use super::{
    Error,
    agent::{AgentOptions, AgentPlan},
};
use crate::oci::RegistryName;

pub const CA_FOLDER: &str = "/etc/soci-proxy/certs";

pub fn ca_path() -> String {
    format!("{CA_FOLDER}/ca.crt")
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Target {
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
pub enum Pull {
    /// The SOCI snapshotter starts containers before their layers are downloaded
    Lazy,
    /// The SOCI snapshotter downloads and unpacks whole layers in parallel
    Parallel,
    /// containerd alone, with the proxy as its mirror
    Containerd,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Way {
    /// The proxy is containerd's mirror and the snapshotter's HTTP_PROXY; the registry is the fallback
    Forward,
    /// The registries' names resolve to the proxy, which has certificates for them
    Dns,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Containerd {
    #[value(name = "1.7")]
    V1,
    #[value(name = "2", alias = "2.x")]
    V2,
}

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The URL at which nodes reach the proxy, such as https://proxy.example:5000
    #[arg(long, value_name = "URL", required = true)]
    pub(super) proxy: Option<String>,
    /// A registry to pull from through the proxy, as image names spell it. Repeat the flag for more registries
    #[arg(long, value_name = "NAME", value_delimiter = ',', required = true)]
    registry: Vec<String>,
    /// The platform to generate settings for
    #[arg(long, default_value = "host")]
    target: Target,
    /// How nodes pull images [default: lazy; for Bottlerocket, containerd, or parallel with --way dns]
    #[arg(long)]
    pull: Option<Pull>,
    /// How requests reach the proxy
    #[arg(long, default_value = "forward")]
    way: Way,
    /// PEM certificates that nodes must trust to reach the proxy
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Allow an http:// proxy. Pull credentials then travel unencrypted
    #[arg(long)]
    plain_http: bool,
    /// With --pull lazy: when an image has no index, pull its layers in parallel instead of one by one
    #[arg(long)]
    parallel_fallback: bool,
    /// containerd's version [default: the installed one's, or 2]
    #[arg(long, value_name = "VERSION")]
    containerd: Option<Containerd>,
    /// Karpenter: the cluster whose role and discovery tags the EC2NodeClass names
    #[arg(long, default_value = "my-cluster", value_name = "NAME")]
    cluster: String,
    /// Bottlerocket: download each layer in parallel chunks. This fails with some registries
    #[arg(long)]
    parallel_fetch: bool,
    #[command(flatten)]
    agent: AgentOptions,
}

pub struct Plan {
    /// The proxy's scheme, host and port.
    pub(super) proxy: String,
    /// The proxy's IP address, if `--proxy` gave an address instead of a name.
    pub(super) address: Option<IpAddr>,
    pub(super) registries: Vec<RegistryName>,
    pub target: Target,
    pub(super) pull: Pull,
    pub(super) way: Way,
    pub(super) ca: Option<String>,
    pub(super) parallel_fallback: bool,
    pub(super) containerd: Option<Containerd>,
    pub(super) cluster: String,
    pub(super) parallel_fetch: bool,
    /// `None` with `--no-agent`, and on nodes that do not pull lazily.
    pub(super) agent: Option<AgentPlan>,
}

impl Plan {
    pub fn new(options: Options) -> Result<Self, Error> {
        let Options { target, way, parallel_fallback, containerd, cluster, parallel_fetch, .. } = options;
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
            (Target::Bottlerocket, Way::Forward) => Pull::Containerd,
            (Target::Bottlerocket, Way::Dns) => Pull::Parallel,
            _ => Pull::Lazy,
        });
        let port_of =
            |name: &RegistryName| name.as_str().split_once(':').map_or(Some(443), |(_, port)| port.parse().ok());
        let is_word = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        Err(Error::from(match (target, way, pull) {
            (_, Way::Dns, _) if url.scheme() == "http" => "the DNS way needs an https:// proxy",
            (_, Way::Dns, _) if registries.iter().any(|name| port_of(name) != url.port_or_known_default()) => {
                "in the DNS way the proxy must be on the registries' own port, which is usually 443"
            }
            _ if is_exposed(&url) && !options.plain_http => {
                "pull credentials would reach an http:// proxy in clear: use https://, or add --plain-http"
            }
            (Target::Bottlerocket, _, Pull::Lazy) => "Bottlerocket's snapshotter cannot be lazy",
            (Target::Bottlerocket, Way::Forward, Pull::Parallel) => {
                "Bottlerocket's snapshotter ignores mirrors: use --way dns"
            }
            (.., Pull::Parallel | Pull::Containerd) if parallel_fallback => "--parallel-fallback goes with --pull lazy",
            _ if parallel_fetch && target != Target::Bottlerocket => "--parallel-fetch goes with --target bottlerocket",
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
                    agent: options.agent.check()?.filter(|_| pull == Pull::Lazy),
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
            self.ca.as_ref().map(|_| format!("--ca-cert {}", ca_path())),
            self.parallel_fallback.then(|| "--parallel-fallback".into()),
            self.containerd.map(|version| format!("--containerd {}", name(version))),
            Some(self.agent.as_ref().map_or("--no-agent".into(), |agent| agent.settings.arguments())),
        ];
        Vec::from_iter(words.into_iter().flatten()).join(" ")
    }

    pub(super) fn uses_snapshotter(&self) -> bool {
        self.pull != Pull::Containerd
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

/// Whether what a node sends to this proxy crosses a network in clear.
pub fn is_exposed(proxy: &Url) -> bool {
    let is_local = match proxy.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    proxy.scheme() == "http" && !is_local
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
