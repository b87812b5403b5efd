//! Sends requests as containerd or the snapshotter would: to the same URL, through the same proxy, with the same CAs.

use std::{fs::File, io::Write, os::fd::AsRawFd, path::Path, sync::Arc};

use rustix::fs::{MemfdFlags, memfd_create};

use toml::{Table, Value};
use url::{Host, Url};

use super::files::Files;
use crate::{
    config::UpstreamConfig,
    oci::{RegistryName, Repository},
    upstream::{Error, Remote, Upstream, Upstreams},
};

#[derive(Clone)]
pub struct Way {
    pub registry: RegistryName,
    pub url: String,
    /// The forward proxy that requests go through, if any.
    pub proxy: Option<String>,
    /// PEM certificates to trust in addition to the system's.
    pub trusted: String,
    /// The name that the certificate may have in place of the URL's IP address.
    pub tls_name: Option<String>,
}

impl Way {
    /// The URL of a registry that has no settings. Both containerd and the stock snapshotter use plain HTTP on loopback.
    pub fn usual_url(registry: &RegistryName, is_insecure: bool) -> String {
        let name = registry.host().split(':').next().unwrap_or_default();
        let is_plain = is_insecure || name == "localhost" || name.starts_with("127.");
        format!("{}://{}", if is_plain { "http" } else { "https" }, registry.host())
    }

    /// The way to one of the hosts in the `hosts.toml` at `path`.
    pub fn of_host(files: &Files, registry: &RegistryName, path: &str, url: &str, settings: &Table) -> Self {
        let listed =
            settings.get("ca").map(|ca| ca.as_array().cloned().unwrap_or(vec![ca.clone()])).unwrap_or_default();
        let trusted = Self::trusting(files, listed.iter().filter_map(Value::as_str).map(|ca| Self::beside(path, ca)));
        let url = if url.contains("://") { url.into() } else { format!("https://{url}") };
        Self { registry: registry.clone(), url, proxy: None, trusted, tls_name: None }
    }

    /// Resolves a path that the file at `path` names.
    pub fn beside(path: &str, named: &str) -> String {
        Path::new(path).with_file_name("").join(named).display().to_string()
    }

    pub fn without_login() -> Table {
        Table::from_iter([("aws".into(), false.into())])
    }

    pub fn trusting(files: &Files, paths: impl IntoIterator<Item = String>) -> String {
        paths
            .into_iter()
            .filter_map(|path| files.get(&path).ok()?)
            .filter(|text| text.contains("BEGIN CERTIFICATE"))
            .collect::<Vec<_>>()
            .join("\n")
    }

    pub async fn remote(&self, repository: Repository, login: Table) -> Result<Remote, Error> {
        Ok(Remote::new(self.upstream(login).await?, repository))
    }

    /// `login` holds the credential settings, with the keys of an upstream's config.
    pub async fn upstream(&self, mut login: Table) -> Result<Arc<Upstream>, Error> {
        let unusable = |cause: &dyn std::fmt::Display| Error::Unusable(cause.to_string());
        // The file is in memory, since a read must find its source on a full disk too.
        let trusted = memfd_create("trusted", MemfdFlags::CLOEXEC).map_err(|cause| unusable(&cause))?;
        let mut trusted = File::from(trusted);
        trusted.write_all(self.trusted.as_bytes()).map_err(|cause| unusable(&cause))?;
        let ca_cert = (!self.trusted.is_empty()).then(|| format!("/proc/self/fd/{}", trusted.as_raw_fd()));
        let keys = [
            ("name", Some(self.registry.to_string())),
            ("url", Some(self.url.clone())),
            ("proxy", self.proxy.clone()),
            ("ca_cert", ca_cert),
        ];
        login.extend(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))));
        let mut config: UpstreamConfig =
            login.try_into().map_err(|error: toml::de::Error| unusable(&error.message()))?;
        (config.ignores_proxy_variables, config.tls_name) = (true, self.tls_name.clone());
        Upstreams::new(&[config]).await.map_err(|cause| unusable(&cause))?.first().ok_or(Error::NotFound)
    }

    /// Whether the server that answers these requests is soci-proxy.
    pub async fn leads_to_proxy(&self) -> Result<bool, Error> {
        self.any_repository().await?.is_soci_proxy().await
    }

    /// Returns the server, for a request that concerns no repository.
    pub async fn any_repository(&self) -> Result<Remote, Error> {
        self.remote("any".parse().expect("a valid name"), Self::without_login()).await
    }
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
