//! Learns what a container reads when it starts, so that later nodes fetch exactly that, all at once.
//!
//! Each layer of each repository has a profile in the store. `watch` feeds it with the snapshotters' reads, and
//! `profile` holds the rules by which those become hot spans. `prefetch` turns profiles into the prefetch of an index.
//! `recut` has further zTOCs built, whose spans fit the profile.

mod prefetch;
mod profile;
mod recut;
mod watch;

use std::{ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use self::{
    profile::{Profile, Shape},
    watch::Watches,
};
use crate::{
    config::{Config, Rules},
    fault::{Classify, Fault},
    indexer::{self, Indexer},
    oci::{Digest, RepositoryId},
    soci::Layout,
    store::{self, Key, Store},
};

/// After this time a profile is read from the store again, because another replica may have learnt more.
const PROFILE_HELD_FOR: Duration = Duration::from_secs(5);
const PROFILES_HELD: u64 = 1024;
/// The layouts in memory have this many spans in all, at 16 bytes each. That describes 2 TiB of files.
const SPANS_HELD: u64 = 512 << 10;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Indexer(#[from] indexer::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Store(error) => error.fault(),
            Self::Indexer(error) => error.fault(),
        }
    }
}

/// A layer's profile, as operators see it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Learnt {
    /// The uncompressed ranges that a start reads, in the order in which it first reads them.
    pub hot: Vec<Range<u64>>,
    pub starts: u32,
    pub generation: u32,
    pub settled: bool,
    /// Whether the layer's spans have been cut to fit the profile.
    pub cut: bool,
}

impl Learnt {
    pub fn bytes(&self) -> u64 {
        self.hot.iter().map(length).fold(0, u64::saturating_add)
    }
}

fn length(bytes: &Range<u64>) -> u64 {
    bytes.end.saturating_sub(bytes.start)
}

pub struct Learning {
    indexer: Arc<Indexer>,
    store: Arc<Store>,
    rules: Rules,
    watches: Watches,
    profiles: moka::sync::Cache<(RepositoryId, Digest), Arc<Profile>>,
    /// The key is the zTOC's digest.
    layouts: moka::sync::Cache<Digest, Arc<Layout>>,
}

impl Learning {
    pub fn new(config: &Config, indexer: Arc<Indexer>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            indexer,
            store,
            rules: config.rules.clone(),
            watches: Watches::default(),
            profiles: moka::sync::Cache::builder().max_capacity(PROFILES_HELD).time_to_live(PROFILE_HELD_FOR).build(),
            layouts: moka::sync::Cache::builder()
                .max_capacity(SPANS_HELD)
                .weigher(|_, layout: &Arc<Layout>| 16 + layout.spans() as u32)
                .build(),
        })
    }

    /// Returns `None` until a start has been seen.
    pub async fn learnt(&self, repository: &RepositoryId, layer: Digest) -> Result<Option<Learnt>, Error> {
        let profile = self.profile(repository, layer).await?;
        let (starts, generation, settled) = (profile.starts(), profile.generation, profile.is_settled());
        let cut = matches!(profile.shape, Shape::Cut(_));
        Ok((starts > 0).then(|| Learnt { hot: profile.hot.clone(), starts, generation, settled, cut }))
    }

    /// Replaces everything that is known of the layer's starts with these hot ranges.
    pub async fn set_profile(
        &self,
        repository: &RepositoryId,
        layer: Digest,
        hot: Vec<Range<u64>>,
    ) -> Result<(), Error> {
        self.change_profile(repository, layer, |profile| *profile = Profile::given(hot.clone())).await.map(drop)
    }

    async fn profile(&self, repository: &RepositoryId, layer: Digest) -> Result<Arc<Profile>, Error> {
        let name = (repository.clone(), layer);
        if let Some(profile) = self.profiles.get(&name) {
            return Ok(profile);
        }
        let profile = self.store.get_json_unless_damaged(&Key::Profile(repository.clone(), layer)).await?;
        Ok(self.profiles.get_with(name, || profile.unwrap_or_default()))
    }

    async fn change_profile(
        &self,
        repository: &RepositoryId,
        layer: Digest,
        change: impl FnMut(&mut Profile),
    ) -> Result<Arc<Profile>, Error> {
        let changed = Arc::new(self.store.update(&Key::Profile(repository.clone(), layer), change).await?);
        self.profiles.insert((repository.clone(), layer), changed.clone());
        self.watches.resume(&(repository.clone(), layer));
        Ok(changed)
    }

    /// Returns the layout of the layer's first zTOC, whose spans all have the configured size.
    async fn uniform_layout(&self, repository: &RepositoryId, layer: Digest) -> Result<Option<Arc<Layout>>, Error> {
        let cuts = self.rules.of(repository).span_size.into();
        match self.indexer.built_ztoc(&repository.registry, layer, &cuts).await {
            Some(ztoc) => self.layout(repository, ztoc).await,
            None => Ok(None),
        }
    }

    async fn layout(&self, repository: &RepositoryId, ztoc: Digest) -> Result<Option<Arc<Layout>>, Error> {
        if let Some(layout) = self.layouts.get(&ztoc) {
            return Ok(Some(layout));
        }
        let stored = self.store.get_json_unless_damaged(&Key::Layout(repository.registry.clone(), ztoc)).await?;
        Ok(stored.map(|layout| self.layouts.get_with(ztoc, || layout)))
    }
}

#[cfg(test)]
mod tests;
