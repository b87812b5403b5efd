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

use std::{
    collections::HashMap,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::{Mutex, RwLock};
use url::Url;

use self::{
    blob::Locations,
    client::Dialler,
    guard::Guard,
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
    health::Health,
    permits::{Interest, Urgency},
    push::Pusher,
    remote::Remote,
};
use crate::{
    config::UpstreamConfig,
    oci::{ImageName, Reference, RegistryName, RepositoryId},
};

/// Clients can invent any number of registry names that match a pattern. Once this many upstreams exist, the idle ones
/// that came from a pattern are dropped.
const MAX_UPSTREAMS: usize = 1024;

pub struct Upstream {
    name: RegistryName,
    config: Arc<UpstreamConfig>,
    api: Url,
    client: reqwest::Client,
    dialler: Arc<Dialler>,
    guard: Arc<Guard>,
    login: Login,
    tokens: Tokens,
    permits: Permits,
    pauses: Pauses,
    locations: Locations,
    /// Whether the last request for a manifest or a list failed or was overdue.
    ailing: AtomicBool,
    health: Mutex<Health>,
}

#[derive(Debug, thiserror::Error)]
#[error("upstream {name}: {cause}")]
pub struct SetupError {
    name: String,
    cause: String,
}

struct Entry {
    config: Arc<UpstreamConfig>,
    dialler: Arc<Dialler>,
    logins: Logins,
}

impl Entry {
    fn upstream(&self, name: &RegistryName) -> Result<Arc<Upstream>, String> {
        let (config, api) = (self.config.clone(), self.config.api(name));
        let guard = Arc::new(Guard::new(api.clone(), config.has_url() || config.name.exact().is_some()));
        Ok(Arc::new(Upstream {
            name: name.clone(),
            client: self.dialler.client(guard.clone(), false)?,
            dialler: self.dialler.clone(),
            login: self.logins.for_registry(&config, name),
            tokens: Tokens::default(),
            permits: Permits::new(config.max_connections),
            pauses: Pauses::default(),
            locations: Locations::default(),
            ailing: AtomicBool::new(false),
            health: Mutex::default(),
            config,
            api,
            guard,
        }))
    }
}

/// The configured upstreams, which are the only registries that the proxy contacts. An exact name takes precedence over
/// a pattern, and an earlier pattern over a later one.
pub struct Upstreams {
    entries: Vec<Entry>,
    made: RwLock<HashMap<RegistryName, Arc<Upstream>>>,
}

impl Upstreams {
    pub async fn new(configs: &[UpstreamConfig]) -> Result<Self, SetupError> {
        let (mut entries, mut made) = (Vec::new(), HashMap::new());
        for config in configs {
            let wrong = |cause| SetupError { name: config.name.to_string(), cause };
            let (dialler, logins) =
                (Dialler::new(config).await.map_err(wrong)?, Logins::new(config).await.map_err(wrong)?);
            let entry = Entry { config: Arc::new(config.clone()), dialler: Arc::new(dialler), logins };
            if let Some(name) = config.name.exact() {
                made.insert(name.clone(), entry.upstream(name).map_err(wrong)?);
            }
            entries.push(entry);
        }
        Ok(Self { entries, made: RwLock::new(made) })
    }

    pub fn named(&self, name: &RegistryName) -> Option<Arc<Upstream>> {
        if let Some(upstream) = self.made.read().get(name) {
            return Some(upstream.clone());
        }
        let entry = self.entries.iter().find(|entry| entry.config.name.matches(name))?;
        let upstream = entry.upstream(name).inspect_err(|cause| tracing::error!(upstream = %name, "{cause}")).ok()?;
        let mut made = self.made.write();
        if made.len() >= MAX_UPSTREAMS {
            made.retain(|_, upstream| upstream.config.name.exact().is_some() || Arc::strong_count(upstream) > 1);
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
