//! What a tag, a manifest or a list of referrers is right now.

mod announcements;
mod backlog;
mod catalog;
mod generations;
mod images;
mod manifests;
mod mend;
mod nodes;
mod policy;
mod publish;
mod pulls;
mod redirects;
mod referrers;
mod report;
mod retention;
mod tags;
mod traffic;
mod variants;
mod warm;

use std::sync::Arc;

use parking_lot::RwLock;

use self::{
    announcements::Announcements, backlog::Backlog, catalog::Catalog, manifests::Manifests, mend::Mending,
    nodes::Nodes, policy::Policy, pulls::Pulls, redirects::Redirects, referrers::Lookups, tags::Tags, traffic::Traffic,
    variants::Variants, warm::Warming,
};
pub use self::{
    catalog::Entry,
    nodes::NodeId,
    publish::Publication,
    referrers::{Asker, Referrers},
    report::{ImageReport, LayerReport},
    retention::Retention,
    tags::Resolved,
    traffic::{CELLS, Starts},
    warm::Failure,
};
use crate::{
    cache::{Cache, Error, Linked, Wanted},
    config::{Config, Rule, Rules},
    indexer::Indexer,
    oci::{Digest, Reference},
    soci,
    store::Store,
    telemetry::trace,
    upstream::Remote,
};

pub struct Registry {
    cache: Arc<Cache>,
    store: Arc<Store>,
    pub indexer: Arc<Indexer>,
    pub nodes: Nodes,
    rules: Rules,
    variants: Variants,
    manifests: Manifests,
    tags: Tags,
    lookups: Lookups,
    announcements: Announcements,
    pulls: Pulls,
    catalog: Catalog,
    policy: RwLock<Arc<Policy>>,
    /// Held from reading the policy until it is in force, so that an older one cannot overtake a newer.
    policy_turn: tokio::sync::Mutex<()>,
    redirects: Redirects,
    warming: Warming,
    backlog: Backlog,
    traffic: Traffic,
    mending: Mending,
}

impl Registry {
    pub fn new(config: &Config, cache: Arc<Cache>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            indexer: Indexer::new(config, cache.clone(), store.clone()),
            nodes: Nodes::new(store.clone()),
            cache,
            store,
            rules: config.rules.clone(),
            variants: Variants::new(config.tag_ttl),
            manifests: Manifests::default(),
            tags: Tags::new(config),
            lookups: Lookups::default(),
            announcements: Announcements::default(),
            pulls: Pulls::default(),
            catalog: Catalog::new(config.note_use_every()),
            policy: RwLock::default(),
            policy_turn: tokio::sync::Mutex::default(),
            redirects: Redirects::new(config),
            warming: Warming::default(),
            backlog: generations::prefetch_backlog(config),
            traffic: Traffic::default(),
            mending: Mending::default(),
        })
    }

    pub fn rule(&self, remote: &Remote) -> Rule {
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
        self.refuse_denied(remote, resolved.manifest.digest).await?;
        if soci::source_of(&resolved.manifest).is_some() {
            self.note_use(remote, resolved.manifest.digest);
        }
        self.pulls.served(remote, &resolved.manifest);
        Ok(resolved)
    }

    pub async fn blob(&self, remote: &Remote, digest: Digest, wanted: Wanted) -> Result<Linked, Error> {
        self.refuse_digest(digest)?;
        self.cache.find(remote, digest, wanted).await
    }

    /// Reading a layer shows that its image is being pulled.
    pub fn index_what_is_pulled(self: &Arc<Self>, remote: &Remote, layer: Digest) {
        for image in self.pulls.shown_by(remote, &layer) {
            tokio::spawn(trace::inherit(self.clone().index_unasked(remote.clone(), image)));
        }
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
