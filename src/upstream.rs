//! Speaks to registries. Everything is asked of a [`Remote`], one repository of one upstream, and comes
//! back checked as far as it can be alone: a manifest against its digest, a range against the request.

mod blob;
mod error;
mod listing;
mod manifest;
mod permits;
mod token;
mod transport;

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use url::Url;

use self::{blob::Locations, permits::Permits, token::Tokens};
pub use self::{
    blob::{MAX_BLOB, Part},
    error::Error,
    permits::Urgency,
};
use crate::{
    config::UpstreamConfig,
    oci::{RegistryName, Repository},
};

pub struct Upstream {
    name: RegistryName,
    api: Url,
    client: reqwest::Client,
    tokens: Tokens,
    permits: Permits,
    locations: Locations,
}

/// The only registries that are ever dialled.
pub struct Upstreams(Vec<Arc<Upstream>>);

impl Upstreams {
    pub fn new(configs: &[UpstreamConfig]) -> Result<Self, Error> {
        let upstream = |config: &UpstreamConfig| {
            Ok(Arc::new(Upstream {
                name: config.name.clone(),
                client: transport::client(&config.api())?,
                api: config.api(),
                tokens: Tokens::default(),
                permits: Permits::default(),
                locations: Locations::default(),
            }))
        };
        configs.iter().map(upstream).collect::<Result<_, _>>().map(Self)
    }

    pub fn named(&self, name: &RegistryName) -> Option<Arc<Upstream>> {
        self.0.iter().find(|upstream| upstream.name == *name).cloned()
    }

    pub fn first(&self) -> Option<Arc<Upstream>> {
        self.0.first().cloned()
    }
}

#[derive(Clone)]
pub struct Remote {
    upstream: Arc<Upstream>,
    repository: Repository,
}

impl Remote {
    pub fn new(upstream: Arc<Upstream>, repository: Repository) -> Self {
        Self { repository: upstream.name.canonical(repository), upstream }
    }

    pub fn registry(&self) -> &RegistryName {
        &self.upstream.name
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    fn url(&self, kind: &str, last: impl fmt::Display) -> Url {
        let mut url = self.upstream.api.clone();
        url.set_path(&format!("{}{}/{kind}/{last}", url.path(), self.repository));
        url
    }
}

impl PartialEq for Remote {
    fn eq(&self, other: &Self) -> bool {
        (self.registry(), self.repository()) == (other.registry(), other.repository())
    }
}

impl Eq for Remote {}

impl Hash for Remote {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.registry(), self.repository()).hash(state);
    }
}

impl fmt::Display for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry(), self.repository)
    }
}
