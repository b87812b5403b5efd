//! What a tag, a manifest or a list of referrers is right now.

mod announcements;
mod manifests;
mod pulls;
mod referrers;
mod tags;
mod variants;

use std::{collections::HashSet, sync::Arc};

use self::{
    announcements::Announcements, manifests::Manifests, pulls::Pulls, referrers::Lookups, tags::Tags,
    variants::Variants,
};
pub use self::{referrers::Referrers, tags::Resolved};
use crate::{
    cache::{Cache, Error, Linked, Wanted},
    config::{Config, Rule, Rules},
    indexer::Indexer,
    oci::{Digest, Reference, Referrer},
    soci,
    store::Store,
    upstream::Remote,
};

pub struct Registry {
    cache: Arc<Cache>,
    store: Arc<Store>,
    indexer: Arc<Indexer>,
    rules: Rules,
    variants: Variants,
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
            rules: config.rules.clone(),
            variants: Variants::new(config.tag_ttl),
            manifests: Manifests::default(),
            tags: Tags::new(config),
            lookups: Lookups::default(),
            announcements: Announcements::default(),
            pulls: Pulls::default(),
        })
    }

    fn rule(&self, remote: &Remote) -> Rule {
        self.rules.of(remote.registry(), remote.repository())
    }

    /// Downloads nothing else, unless a variant is asked for: a scanner asks for manifests by the thousand.
    pub async fn manifest(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<Resolved, Error> {
        let resolved = match reference {
            Reference::Tag(tag) => match soci::tag_behind(tag) {
                Some(behind) => self.resolve_variant(remote, tag, &behind).await?,
                None => self.resolve(remote, tag).await?,
            },
            Reference::Digest(digest) => self.manifest_by_digest(remote, *digest).await?.into(),
        };
        self.pulls.served(remote, &resolved.manifest);
        Ok(resolved)
    }

    /// All that these manifests lead to, as far as we hold it: platforms, configs, layers, SOCI indexes and zTOCs.
    pub async fn parts_of(&self, remote: &Remote, mut manifests: Vec<Digest>) -> HashSet<Digest> {
        let mut parts = HashSet::new();
        let mut seen = HashSet::new();
        while let Some(digest) = manifests.pop() {
            let manifest = if seen.insert(digest) { self.held_manifest(remote, digest).await } else { None };
            let Some(manifest) = manifest else { continue };
            manifests.extend(manifest.children().iter().filter_map(Referrer::digest));
            let Some(image) = manifest.image() else { continue };
            parts.extend(image.layers.iter().chain([&image.config]).map(|blob| blob.digest));
            manifests
                .extend(image.annotations.get(soci::INDEX_ANNOTATION).and_then(|index| index.parse::<Digest>().ok()));
            let history = self.history(remote, digest).await.unwrap_or_default();
            manifests.extend(history.iter().filter_map(|announced| announced.referrer.digest()));
        }
        parts.extend(seen);
        parts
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
