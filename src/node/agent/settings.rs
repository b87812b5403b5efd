//! The agent's config file, which `node-config` writes.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    config::Period,
    node::{
        Doing, Error,
        host::{
            files::Files,
            layout::{AGENT_RUN, AGENT_SOCKET},
            way::Way,
        },
    },
    oci::RegistryName,
};

/// containerd sends pull secrets here. Only root can listen on a port below 1024, so nobody else can pose as the agent.
pub const USUAL_MIRROR: &str = "127.0.0.1:1003";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AgentSettings {
    /// The proxy's scheme, host and port.
    pub proxy: String,
    /// Whether the registries' own names lead to the proxy, as in the DNS way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_dns: bool,
    pub ca_cert: Option<String>,
    /// The name in the proxy's certificate, if that does not have the IP address in `proxy`.
    pub tls_name: Option<String>,
    pub registries: Vec<RegistryName>,
    /// containerd's socket.
    pub containerd: String,
    pub data: PathBuf,
    /// The folder for the socket, the mounts and the credentials. It must be in memory.
    #[serde(default = "usual_run", skip_serializing_if = "is_usual_run")]
    pub run: PathBuf,
    pub mirror: SocketAddr,
    pub metrics: SocketAddr,
    pub finish_after: Period,
    pub undo_after: Option<Period>,
    /// Whether the setup is being removed. The agent then finishes every pull at once, and begins no lazy one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub leaving: bool,
}

fn usual_run() -> PathBuf {
    AGENT_RUN.into()
}

fn is_usual_run(run: &Path) -> bool {
    run == Path::new(AGENT_RUN)
}

impl AgentSettings {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let path = std::path::absolute(path).doing("--config")?.display().to_string();
        let settings = Self::read(&Files::here(), &path)?;
        settings.ok_or_else(|| format!("{path} does not exist: `soci-proxy node-config --apply` writes it").into())
    }

    /// Returns `None` if there is no such file.
    pub(in crate::node) fn read(files: &Files, path: &str) -> Result<Option<Self>, Error> {
        let Some(text) = files.get(path)? else { return Ok(None) };
        files.parse_toml(path, &text)?;
        let settings: Self = toml::from_str(&text).map_err(|error| files.wrong(path, None, error.message()))?;
        let fault = match () {
            () if settings.registries.is_empty() => "registries: name at least one",
            () if !settings.mirror.ip().is_loopback() => {
                "mirror: pull secrets arrive here in clear, so it must be on loopback"
            }
            () if !(settings.data.is_absolute() && settings.run.is_absolute()) => "data and run must be absolute paths",
            () if !url::Url::parse(&settings.proxy).is_ok_and(|url| matches!(url.scheme(), "http" | "https")) => {
                "proxy: expected a URL that starts with https:// or http://"
            }
            () => return Ok(Some(settings)),
        };
        Err(files.wrong(path, None, fault))
    }

    pub fn socket(&self) -> PathBuf {
        self.run.join(Path::new(AGENT_SOCKET).file_name().expect("it names a file"))
    }

    pub fn mirror_url(&self) -> String {
        format!("http://{}", self.mirror)
    }

    /// Whether an image's name has the proxy itself as its registry.
    fn is_proxy(&self, registry: &RegistryName) -> bool {
        self.proxy.split_once("://").is_some_and(|(_, host)| host == registry.as_str())
    }

    pub fn serves(&self, registry: &RegistryName) -> bool {
        self.registries.contains(registry) || self.is_proxy(registry)
    }

    /// The way to a registry's repositories through the proxy.
    pub(in crate::node) fn way_to(&self, registry: &RegistryName, files: &Files) -> Way {
        let url = match () {
            () if self.is_proxy(registry) => self.proxy.clone(),
            () if self.by_dns => format!("https://{}", registry.host()),
            () => format!("{}/v2/{registry}/", self.proxy),
        };
        let (trusted, tls_name) = (Way::trusting(files, self.ca_cert.clone()), self.tls_name.clone());
        Way { registry: registry.clone(), url, proxy: None, trusted, tls_name }
    }
}
