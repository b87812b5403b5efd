use std::{collections::HashSet, str::FromStr};

use serde::{Deserialize, Deserializer, de};
use url::Url;

use super::value;
use crate::oci::RegistryName;

const WELL_KNOWN: [&str; 9] = [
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

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpstreamConfig {
    #[serde(deserialize_with = "value::parse")]
    pub name: RegistryName,
    url: Option<Endpoint>,
}

impl UpstreamConfig {
    /// The root of the registry's API, ending in `/v2/`.
    pub fn api(&self) -> Url {
        let host = if self.name.is_docker_hub() { "registry-1.docker.io" } else { self.name.as_str() };
        let by_name = || format!("https://{host}").parse().expect("a registry name is a valid host");
        self.url.clone().unwrap_or_else(by_name).0
    }
}

impl FromStr for UpstreamConfig {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, url) = text.split_once('=').map_or((text, None), |(name, url)| (name, Some(url)));
        if name.contains("://") {
            return Err("give the upstream a name, as in local=http://127.0.0.1:5002".into());
        }
        let name = name.trim().parse().map_err(|cause| format!("{cause}"))?;
        Ok(Self { name, url: url.map(str::parse).transpose()? })
    }
}

#[derive(Clone, Debug, PartialEq)]
struct Endpoint(Url);

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or("expected a URL that starts with https:// or http://")?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err("an upstream's URL takes no user, password, query or fragment".into());
        }
        url.set_path(&format!("{}/v2/", url.path().trim_end_matches('/').trim_end_matches("/v2")));
        Ok(Self(url))
    }
}

impl<'de> Deserialize<'de> for Endpoint {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        value::parse(from)
    }
}

pub fn well_known() -> Vec<UpstreamConfig> {
    WELL_KNOWN.iter().map(|name| name.parse().expect("a well-known name is valid")).collect()
}

pub fn check_distinct(upstreams: &[UpstreamConfig]) -> Result<(), String> {
    let mut names = HashSet::new();
    let repeated = upstreams.iter().find(|upstream| !names.insert(&upstream.name));
    repeated.map_or(Ok(()), |upstream| Err(format!("{} is named twice", upstream.name)))
}

pub fn distinct<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<UpstreamConfig>, D::Error> {
    let upstreams = Vec::deserialize(from)?;
    check_distinct(&upstreams).map_err(de::Error::custom)?;
    Ok(upstreams)
}
