//! What a tag, a manifest or a list of referrers is right now.

mod announcements;
mod manifests;
mod pulls;
mod referrers;
mod tags;

use std::{sync::Arc, time::Duration};

pub use self::referrers::Referrers;
use self::{announcements::Announcements, manifests::Manifests, pulls::Pulls, referrers::Lookups, tags::Tags};
use crate::{
    cache::{Cache, Error, Linked, Wanted},
    config::Config,
    indexer::Indexer,
    oci::{Digest, Manifest, Reference},
    store::Store,
    upstream::Remote,
};

pub struct Registry {
    cache: Arc<Cache>,
    store: Arc<Store>,
    indexer: Arc<Indexer>,
    index_wait: Duration,
    manifests: Manifests,
    tags: Tags,
    lookups: Lookups,
    announcements: Announcements,
    pulls: Pulls,
}

impl Registry {
    pub fn new(config: &Config, cache: Arc<Cache>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            indexer: Indexer::new(config, cache.clone(), store.clone()),
            cache,
            store,
            index_wait: config.index_wait,
            manifests: Manifests::default(),
            tags: Tags::new(config.tag_ttl),
            lookups: Lookups::default(),
            announcements: Announcements::default(),
            pulls: Pulls::default(),
        })
    }

    /// Downloads nothing else: a scanner asks for manifests by the thousand.
    pub async fn manifest(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<Manifest, Error> {
        let manifest = match reference {
            Reference::Tag(tag) => self.resolve(remote, tag).await?,
            Reference::Digest(digest) => self.manifest_by_digest(remote, *digest).await?,
        };
        self.pulls.served(remote, &manifest);
        Ok(manifest)
    }

    /// Reading a layer shows that its image is being pulled, and starts the image's index.
    pub async fn blob(self: &Arc<Self>, remote: &Remote, digest: Digest, wanted: Wanted) -> Result<Linked, Error> {
        let blob = self.cache.find(remote, digest, wanted).await?;
        if matches!(wanted, Wanted::From(_)) {
            for image in self.pulls.shown_by(remote, &digest) {
                tokio::spawn(self.clone().index_unasked(remote.clone(), image));
            }
        }
        Ok(blob)
    }
}

/// An in-memory cache that drops what was used longest ago.
fn recent<K, V>(capacity: u64) -> moka::sync::CacheBuilder<K, V, moka::sync::Cache<K, V>>
where
    K: Eq + std::hash::Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    moka::sync::Cache::builder().max_capacity(capacity).eviction_policy(moka::policy::EvictionPolicy::lru())
}
