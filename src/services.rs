//! Builds the services and hands each one the others that it uses. It has no rules of its own.

use std::sync::Arc;

use crate::{
    cache::{Cache, Saturation},
    catalog::{Catalog, Search},
    config::Config,
    index::{Announcements, Converter, Gate, Generations, Indexes, Lookups, Repair, Variants},
    manifests::{Images, Manifests, Tags},
    ops::{Actions, Listings, Nodes, Publisher, Repacker, Reports, Retention, Warmer},
    policy::Policy,
    pull::{Pulls, Redirects},
    starts::{LazyReads, Starts, learning::Learning, timing::Timing},
    store::Store,
    upstream::Upstreams,
    ztoc::Indexer,
};

/// The services that keep state, of which a process has one each. The methods build those that only use them.
pub struct Services {
    pub store: Arc<Store>,
    pub upstreams: Arc<Upstreams>,
    pub cache: Arc<Cache>,
    pub manifests: Arc<Manifests>,
    pub tags: Arc<Tags>,
    pub images: Arc<Images>,
    pub catalog: Arc<Catalog>,
    pub policy: Arc<Policy>,
    pub indexer: Arc<Indexer>,
    pub learning: Arc<Learning>,
    pub announcements: Arc<Announcements>,
    pub gate: Arc<Gate>,
    pub generations: Arc<Generations>,
    pub lookups: Arc<Lookups>,
    pub nodes: Arc<Nodes>,
    pub repair: Arc<Repair>,
    pub redirects: Arc<Redirects>,
    pub saturation: Arc<Saturation>,
    pub starts: Arc<Starts>,
    pub timing: Arc<Timing>,
    pub lazy_reads: Arc<LazyReads>,
}

/// Builds a struct whose fields are clones of the services with the same names, beside any fields that follow.
macro_rules! wire {
    ($services:ident => $kind:ident { $($field:ident),* $(; $($rest:tt)*)? }) => {
        $kind { $($field: $services.$field.clone(),)* $($($rest)*)? }
    };
}

impl Services {
    pub fn new(config: &Config, store: Store, upstreams: Upstreams) -> Self {
        let (store, upstreams, rules) = (Arc::new(store), Arc::new(upstreams), config.rules.clone());
        let (cache, saturation) = (Cache::open(config, store.clone()), Arc::new(Saturation::new(config.saturated_at)));
        let manifests = Manifests::new(store.clone());
        let tags = Tags::new(config, manifests.clone(), store.clone());
        let catalog = Catalog::new(config, cache.clone(), manifests.clone(), tags.clone(), store.clone());
        let indexer = Indexer::new(config, cache.clone(), store.clone());
        let learning = Learning::new(config, cache.clone(), indexer.clone(), store.clone());
        let announcements = Announcements::new(store.clone(), cache.clone(), manifests.clone(), rules.clone());
        let generations =
            Generations::new(config, announcements.clone(), manifests.clone(), learning.clone(), saturation.clone());
        let repair = Repair::new(
            announcements.clone(),
            catalog.clone(),
            indexer.clone(),
            learning.clone(),
            manifests.clone(),
            cache.clone(),
        );
        let gate = Arc::new(Gate {
            announcements: announcements.clone(),
            cache: cache.clone(),
            catalog: catalog.clone(),
            indexer: indexer.clone(),
            manifests: manifests.clone(),
            repair: repair.clone(),
            rules: rules.clone(),
            store: store.clone(),
            audits: Default::default(),
        });
        let policy = Policy::new(store.clone(), cache.clone(), manifests.clone());
        let (lazy_reads, timing) = (LazyReads::new(store.clone()), Timing::new(manifests.clone(), store.clone()));
        Self {
            images: Images::new(manifests.clone(), tags.clone(), cache.clone(), rules.clone()),

            lookups: Lookups::new(
                announcements.clone(),
                generations.clone(),
                indexer.clone(),
                learning.clone(),
                manifests.clone(),
                tags.clone(),
                rules,
            ),
            nodes: Nodes::new(store.clone()),
            redirects: Redirects::new(config, saturation.clone()),
            starts: Starts::new(lazy_reads.clone(), learning.clone(), policy.clone(), timing.clone()),
            lazy_reads,
            policy,
            saturation,
            timing,
            store,
            upstreams,
            cache,
            manifests,
            tags,
            catalog,
            indexer,
            learning,
            announcements,
            gate,
            generations,
            repair,
        }
    }

    pub fn pulls(&self, config: &Config) -> Arc<Pulls> {
        let converter = wire!(self => Converter { announcements, catalog, images, indexer, learning, manifests, store; rules: config.rules.clone() });
        let variants = Variants::new(config, converter, self.tags.clone(), self.policy.clone());
        let indexes = wire!(self => Indexes { lookups, generations, policy, repair; variants });
        let Self { cache, catalog, manifests, policy, starts, tags, .. } = self;
        Pulls::new(
            cache.clone(),
            catalog.clone(),
            indexes,
            manifests.clone(),
            policy.clone(),
            starts.clone(),
            tags.clone(),
        )
    }

    pub fn actions(&self) -> Actions {
        wire!(self => Actions { cache, images, learning, manifests, policy })
    }

    pub fn listings(&self) -> Listings {
        let (builds, search) = (self.indexer.builds(), Search::new(self.store.clone()));
        wire!(self => Listings {
            announcements, catalog, gate, lookups, manifests, policy, timing, tags, lazy_reads; builds, search
        })
    }

    pub fn publisher(&self) -> Publisher {
        wire!(self => Publisher { announcements, cache, images, indexer, learning, manifests, policy })
    }

    pub fn repacker(&self) -> Repacker {
        wire!(self => Repacker { cache, images, manifests, policy, store })
    }

    pub fn reports(&self) -> Reports {
        wire!(self => Reports {
            announcements, cache, catalog, gate, images, indexer, learning, lookups, manifests, policy, timing
        })
    }

    pub fn retention(&self, config: &Config) -> Arc<Retention> {
        let periods = config.into();
        wire!(self => Retention { announcements, cache, catalog, learning, manifests, policy, store, upstreams; periods }).into()
    }

    pub fn warmer(&self) -> Arc<Warmer> {
        let jobs = Default::default();
        wire!(self => Warmer { cache, catalog, images, lookups, manifests, policy, store, tags; jobs }).into()
    }
}
