//! The settings of one upstream, from an `[[upstream]]` table or an `--upstream` flag.

use std::{path::PathBuf, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};
use serde_with::{As, DeserializeFromStr, DisplayFromStr};
use url::Url;

use super::{AccessMode, EcrHost, Mistake, Network, Period, Redirect, Secret, pattern::NamePattern};
use crate::oci::RegistryName;

pub const WELL_KNOWN: [&str; 9] = [
    "docker.io",
    "public.ecr.aws",
    "ghcr.io",
    "quay.io",
    "nvcr.io",
    "registry.k8s.io",
    "gcr.io",
    "mcr.microsoft.com",
    "registry.gitlab.com",
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpstreamConfig {
    pub name: NamePattern,
    url: Option<Endpoint>,
    pub access: Option<AccessMode>,
    pub allow_from: Option<Vec<Network>>,

    pub username: Option<String>,
    pub password: Option<Secret>,
    /// An OAuth refresh token, such as Azure issues.
    pub identity_token: Option<Secret>,
    pub docker_config: Option<PathBuf>,
    /// Whether to log in with the AWS credential chain. By default this is done for a private ECR, and for the public
    /// one only if `role_arn` is set.
    aws: Option<bool>,
    pub role_arn: Option<String>,
    pub external_id: Option<String>,
    /// Token services on other hosts than the registry's that may be given its credentials.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub token_hosts: Vec<String>,

    pub ca_cert: Option<PathBuf>,
    pub client_cert: Option<PathBuf>,
    pub client_key: Option<PathBuf>,
    /// The URL of an outbound proxy. It is a secret because it may hold a password.
    pub proxy: Option<Secret>,
    /// Whether this process's proxy variables are ignored, as they are when `doctor` asks in another program's place.
    #[serde(skip)]
    pub ignores_proxy_variables: bool,
    /// The name that the certificate may have in place of the URL's IP address, as when an agent asks a cluster's proxy.
    #[serde(skip)]
    pub tls_name: Option<String>,
    pub max_connections: Option<u16>,
    pub(super) blob_timeout: Option<Period>,
    /// Whether downloads from the registry are limited or charged for, so that nodes must not be redirected to it.
    metered: Option<bool>,
}

impl UpstreamConfig {
    /// The URL to which a repository's name is appended, for a registry that this entry matches. It ends in `/v2/`, or
    /// in a prefix of all its repositories that follows `/v2/`.
    pub fn api(&self, name: &RegistryName) -> Url {
        let by_name = || format!("https://{}", name.host()).parse().expect("a registry name is a valid host");
        self.url.clone().unwrap_or_else(by_name).0
    }

    /// A cache such as Artifactory downloads a whole blob before it answers. This default allows for 10 GB at 35 MB/s.
    pub fn blob_timeout(&self) -> Duration {
        Period::or_seconds(self.blob_timeout, 300)
    }

    /// The ECR endpoint that the URL names, as it does for a pull-through repository.
    fn ecr_by_url(&self) -> Option<EcrHost> {
        EcrHost::recognise(self.url.as_ref()?.0.host_str()?)
    }

    /// Whether nodes may be sent to the registry's own signed URLs. Unless the config says, a fleet's background fetch
    /// goes only to a private ECR.
    pub fn takes_redirects(&self, name: &RegistryName, when: Redirect) -> bool {
        let ecr = self.ecr_by_url().or_else(|| EcrHost::recognise(name.as_str()).filter(|_| !self.has_url()));
        !self.metered.unwrap_or(when == Redirect::Background && ecr.is_none_or(|host| host == EcrHost::Public))
    }

    /// Whether every registry that matches its name is reached at the same host.
    pub fn is_one_host(&self) -> bool {
        self.has_url() || self.name.exact().is_some()
    }

    pub fn has_url(&self) -> bool {
        self.url.is_some()
    }

    /// Returns the ECR endpoint to get a password from, for a registry that this entry matches.
    pub fn ecr(&self, name: &RegistryName) -> Option<EcrHost> {
        let host = self.ecr_by_url().or_else(|| EcrHost::recognise(name.as_str()))?;
        self.aws.unwrap_or(host != EcrHost::Public || self.role_arn.is_some()).then_some(host)
    }

    pub(super) fn has_credentials(&self) -> bool {
        let may_be_ecr = match self.name.exact() {
            Some(name) => self.ecr(name).is_some(),
            None => {
                self.aws != Some(false)
                    && (self.ecr_by_url().is_some() || EcrHost::may_be_among(&self.name.to_string()))
            }
        };
        may_be_ecr
            || self.password.as_ref().or(self.identity_token.as_ref()).is_some()
            || self.docker_config.as_ref().or(self.client_cert.as_ref()).is_some()
    }

    pub(super) fn paths(&mut self) -> [(&'static str, Option<&mut PathBuf>); 7] {
        [
            ("password", self.password.as_mut().and_then(Secret::path)),
            ("identity_token", self.identity_token.as_mut().and_then(Secret::path)),
            ("proxy", self.proxy.as_mut().and_then(Secret::path)),
            ("docker_config", self.docker_config.as_mut()),
            ("ca_cert", self.ca_cert.as_mut()),
            ("client_cert", self.client_cert.as_mut()),
            ("client_key", self.client_key.as_mut()),
        ]
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let (has_password, has_token) = (self.password.is_some(), self.identity_token.is_some());
        Mistake::unless(self.username.is_some() || !has_password, "password", "it needs a username")?;
        Mistake::unless(self.username.is_none() || has_password, "username", "it needs a password")?;
        Mistake::unless(!(has_password && has_token), "identity_token", "give either this or a password")?;
        Mistake::unless(
            !(has_password || has_token) || self.name.exact().is_some() || self.url.is_some(),
            "name",
            "a client could have this credential sent to any host that matches: name one host, or use docker_config",
        )?;
        let is_ecr = self.ecr_by_url().is_some()
            || self.name.exact().map_or(EcrHost::may_be_among(&self.name.to_string()), |name| {
                EcrHost::recognise(name.as_str()).is_some()
            });
        Mistake::unless(is_ecr || self.aws != Some(true), "aws", "the name is not that of an ECR registry")?;
        Mistake::unless(is_ecr || self.role_arn.is_none(), "role_arn", "the name is not that of an ECR registry")?;
        let is_arn = self.role_arn.as_ref().is_none_or(|arn| arn.starts_with("arn:") && arn.contains(":role/"));
        Mistake::unless(is_arn, "role_arn", "expected an ARN, such as arn:aws:iam::123456789012:role/pull")?;
        Mistake::unless(self.role_arn.is_some() || self.external_id.is_none(), "external_id", "it needs a role_arn")?;
        Mistake::unless(
            self.client_cert.is_some() || self.client_key.is_none(),
            "client_key",
            "it needs a client_cert",
        )?;
        Mistake::unless(
            self.client_key.is_some() || self.client_cert.is_none(),
            "client_cert",
            "it needs a client_key",
        )?;
        let is_positive = self.blob_timeout.is_none_or(|period| period.0.as_secs() > 0);
        Mistake::unless(is_positive, "blob_timeout", "it must be at least 1s")?;
        Mistake::unless(self.max_connections.is_none_or(|most| most >= 4), "max_connections", "it must be at least 4")
    }
}

impl FromStr for UpstreamConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, url) = text.split_once('=').map_or((text, None), |(name, url)| (name, Some(url)));
        if name.contains("://") {
            return Err("give the upstream a name, as in local=http://127.0.0.1:5002".into());
        }
        let entry = [("name", Some(name)), ("url", url)].into_iter().filter_map(|(key, value)| Some((key, value?)));
        let entry: toml::Table = entry.map(|(key, value)| (key.into(), value.into())).collect();
        entry.try_into().map_err(|error: toml::de::Error| error.message().into())
    }
}

#[derive(Clone, Debug, PartialEq, DeserializeFromStr, Serialize)]
pub struct Endpoint(#[serde(with = "As::<DisplayFromStr>")] Url);

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("expected a URL that starts with https:// or http://")?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err("an upstream's URL takes no user, password, query or fragment".into());
        }
        let path = url.path().trim_end_matches('/');
        let has_prefix = path.starts_with("/v2/") && !path.ends_with("/v2");
        url.set_path(&if has_prefix { format!("{path}/") } else { format!("{}/v2/", path.trim_end_matches("/v2")) });
        Ok(Self(url))
    }
}

pub fn well_known() -> Vec<UpstreamConfig> {
    WELL_KNOWN.iter().map(|name| name.parse().expect("a well-known name is valid")).collect()
}
