//! Sends requests as containerd or the snapshotter would: to the same URL, through the same proxy, with the same CAs.

use std::io::Write;

use toml::Table;

use super::Findings;
use crate::{
    config::UpstreamConfig,
    node::files::Files,
    oci::{RegistryName, Repository},
    upstream::{Error, Remote, Upstreams},
};

#[derive(Clone)]
pub struct Way {
    pub registry: RegistryName,
    pub url: String,
    /// The forward proxy that requests go through, if any.
    pub proxy: Option<String>,
    /// PEM certificates to trust in addition to the system's.
    pub trusted: String,
}

impl Way {
    pub fn trusting(files: &Files, paths: impl IntoIterator<Item = String>) -> String {
        paths
            .into_iter()
            .filter_map(|path| files.get(&path).ok()?)
            .filter(|text| text.contains("BEGIN CERTIFICATE"))
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Makes a client for `repository`. `login` holds the credential settings, with the keys of an upstream's config.
    pub async fn remote(&self, repository: Repository, mut login: Table) -> Result<Remote, Error> {
        let unusable = |cause: &dyn std::fmt::Display| Error::Unusable(cause.to_string());
        let mut trusted = tempfile::NamedTempFile::new().map_err(|cause| unusable(&cause))?;
        trusted.write_all(self.trusted.as_bytes()).map_err(|cause| unusable(&cause))?;
        let ca_cert = (!self.trusted.is_empty()).then(|| trusted.path().display().to_string());
        let keys = [
            ("name", Some(self.registry.to_string())),
            ("url", Some(self.url.clone())),
            ("proxy", self.proxy.clone()),
            ("ca_cert", ca_cert),
        ];
        login.extend(keys.into_iter().filter_map(|(key, value)| Some((key.into(), value?.into()))));
        let mut config: UpstreamConfig =
            login.try_into().map_err(|error: toml::de::Error| unusable(&error.message()))?;
        config.ignores_proxy_variables = true;
        let upstream = Upstreams::new(&[config]).await.map_err(|cause| unusable(&cause))?.first();
        Ok(Remote::new(upstream.ok_or(Error::NotFound)?, repository))
    }

    /// Whether the server that answers these requests is soci-proxy.
    pub async fn leads_to_proxy(&self) -> Result<bool, Error> {
        self.remote("any".parse().expect("a valid name"), Table::new()).await?.is_soci_proxy().await
    }

    /// Adds a finding for a failed connection. `trust` is the advice on how to make `program` trust a certificate.
    pub fn report(&self, program: &str, error: &Error, trust: &str, findings: &mut Findings) {
        // A proxy's URL may hold a password.
        let place = self.proxy.as_ref().map_or(&*self.url, |proxy| proxy.rsplit('@').next().unwrap_or_default());
        if error.to_string().contains("certificate") {
            findings.problem(
                "untrusted-certificate",
                format!("{program} would refuse the certificate of {place}: {error}"),
                trust,
            );
        } else {
            findings.problem(
                "unreachable",
                format!("{program} cannot reach {place}: {error}"),
                "Start the proxy, or correct its address.",
            );
        }
    }
}
