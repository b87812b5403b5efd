//! The client for upstream registries. Every request goes through a [`Remote`], which is one repository of one
//! upstream. Each response is checked as far as is possible in isolation: a manifest against its digest, and a range
//! against the request.

mod blob;
mod challenge;
mod client;
mod credential;
mod document;
mod error;
mod guard;
mod health;
mod listing;
mod login;
mod manifest;
mod pauses;
mod permits;
mod push;
mod remote;
mod token;
mod transport;

use std::{collections::HashMap, sync::Arc};

use parking_lot::{Mutex, RwLock};
use url::Url;

use self::{
    blob::Locations,
    client::Dialler,
    guard::Guard,
    health::UpstreamHealth,
    login::{Login, Logins},
    pauses::Pauses,
    permits::Permits,
    token::Tokens,
};
pub use self::{
    blob::{BlobBody, MAX_BLOB},
    client::{PRODUCT, VIA},
    credential::Credential,
    error::Error,
    health::{UpstreamReport, UpstreamState},
    login::{docker_config::DockerConfig, pull_secrets::logins_for},
    permits::{Interest, Urgency},
    push::Pusher,
    remote::Remote,
};
use crate::{
    base::lru::Lru,
    config::UpstreamConfig,
    oci::{ImageName, Reference, RegistryName, Repository, RepositoryId},
};

/// Clients can invent any number of registry names that match a pattern. Beyond this many upstreams, the idle ones that
/// came from a pattern are dropped from time to time.
const MAX_UPSTREAMS: usize = 1024;
/// A repository that is forgotten only waits the full time once more.
const MAX_AILING: u64 = 4096;

pub struct Upstream {
    name: RegistryName,
    config: Arc<UpstreamConfig>,
    api: Url,
    client: reqwest::Client,
    guard: Arc<Guard>,
    login: Login,
    tokens: Tokens,
    permits: Permits,
    pauses: Pauses,
    locations: Locations,
    /// The repositories whose last request for a manifest or a list failed or was overdue.
    ailing: Lru<Repository, ()>,
    health: Mutex<UpstreamHealth>,
}

#[derive(Debug, thiserror::Error)]
#[error("upstream {name}: {cause}")]
pub struct SetupError {
    name: String,
    cause: String,
}

/// One `[[upstream]]`. The registries that match it share its HTTP client, which takes milliseconds to build.
struct Configured {
    config: Arc<UpstreamConfig>,
    client: reqwest::Client,
    /// The guard of the client's resolver.
    guard: Arc<Guard>,
    logins: Logins,
}

impl Configured {
    async fn new(config: &UpstreamConfig) -> Result<Self, String> {
        let (dialler, logins) = (Dialler::new(config).await?, Logins::new(config).await?);
        // For a pattern, the resolver judges every host alike, so any name that matches will do.
        let name = config.name.to_string().replace('*', "x").parse().map_err(|cause| format!("{cause}"))?;
        let guard = Arc::new(Guard::new(config.api(&name), config.is_one_host()));
        Ok(Self { config: Arc::new(config.clone()), client: dialler.client(guard.clone())?, guard, logins })
    }

    fn upstream(&self, name: &RegistryName) -> Arc<Upstream> {
        let (config, api) = (self.config.clone(), self.config.api(name));
        Arc::new(Upstream {
            name: name.clone(),
            client: self.client.clone(),
            guard: if config.is_one_host() { self.guard.clone() } else { Arc::new(Guard::new(api.clone(), false)) },
            login: self.logins.for_registry(&config, name),
            tokens: Tokens::default(),
            permits: Permits::new(config.max_connections),
            pauses: Pauses::default(),
            locations: Locations::default(),
            ailing: Lru::new(MAX_AILING),
            health: Mutex::default(),
            config,
            api,
        })
    }
}

impl Upstream {
    /// Splits the API's path after its `/v2/`. The second part is the prefix of all repositories, and mostly empty.
    fn root_and_prefix(&self) -> (&str, &str) {
        let path = self.api.path();
        path.split_at(if path.ends_with("/v2/") { path.len() } else { "/v2/".len() })
    }

    fn root(&self) -> Url {
        let mut root = self.api.clone();
        root.set_path(self.root_and_prefix().0);
        root
    }
}

/// The configured upstreams, which are the only registries that the proxy contacts. An exact name takes precedence over
/// a pattern, and an earlier pattern over a later one.
pub struct Upstreams {
    entries: Vec<Configured>,
    made: RwLock<HashMap<RegistryName, Arc<Upstream>>>,
}

impl Upstreams {
    pub async fn new(configs: &[UpstreamConfig]) -> Result<Self, SetupError> {
        let (mut entries, mut made) = (Vec::new(), HashMap::new());
        for config in configs {
            let entry =
                Configured::new(config).await.map_err(|cause| SetupError { name: config.name.to_string(), cause })?;
            made.extend(config.name.exact().map(|name| (name.clone(), entry.upstream(name))));
            entries.push(entry);
        }
        Ok(Self { entries, made: RwLock::new(made) })
    }

    pub fn named(&self, name: &RegistryName) -> Option<Arc<Upstream>> {
        if let Some(upstream) = self.made.read().get(name) {
            return Some(upstream.clone());
        }
        let upstream = self.entries.iter().find(|entry| entry.config.name.matches(name))?.upstream(name);
        // The idle ones are dropped after the lock is released, and looked for only when the map would have to grow.
        let (mut idle, mut made) = (Vec::new(), self.made.write());
        if made.len() >= MAX_UPSTREAMS && made.len() == made.capacity() {
            idle.extend(made.extract_if(|_, own| own.config.name.exact().is_none() && Arc::strong_count(own) == 1));
        }
        Some(made.entry(name.clone()).or_insert(upstream).clone())
    }

    /// Returns the remote for a repository that a stored record names, if its upstream is still configured.
    pub fn remote(&self, repository: &RepositoryId) -> Option<Remote> {
        Some(Remote::new(self.named(&repository.registry)?, repository.name.clone()))
    }

    /// Resolves an image name as a user would write it. Its first component may also be an upstream whose name is a
    /// plain word, with no dot or port.
    pub fn locate(&self, text: &str) -> Result<(Remote, Reference), String> {
        let prefixed =
            text.trim().split_once('/').and_then(|(first, rest)| Some((self.named(&first.parse().ok()?)?, rest)));
        let mut name: ImageName = text.parse()?;
        if let Some((upstream, rest)) = prefixed.filter(|(upstream, _)| upstream.name != name.registry) {
            name = ImageName { registry: upstream.name.clone(), ..format!("localhost/{rest}").parse()? };
        }
        let upstream =
            self.named(&name.registry).ok_or_else(|| format!("{} is not an upstream of this proxy", name.registry))?;
        Ok((Remote::new(upstream, name.repository), name.reference))
    }

    /// Returns the first configured upstream whose name is not a pattern.
    pub fn first(&self) -> Option<Arc<Upstream>> {
        self.named(self.entries.iter().find_map(|entry| entry.config.name.exact())?)
    }
}

#[cfg(test)]
mod tests;
