//! Records the SOCI indexes that nodes have been told of.
//!
//! A snapshotter that restarts asks for each image's index again, and cannot start if a layer that it had mounted has
//! no zTOC in the new answer. So an index is stored before it is announced, and it stays listed until retention deletes
//! its image. It gives up the first place in the list only to an index that covers all its layers.
//!
//! Two kinds of index stay fetchable, but are not listed: ours from before the present checks, and the upstream's unless
//! a rule trusts it. The ordinary build then gives the image a new one.
//!
//! Agents mostly get the same indexes as the stock snapshotter. Where they need others, those lie on a [`Shelf`] of their
//! own in the same record.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::Error;
use crate::{
    base::lru::Lru,
    cache::{self, Cache, Wanted},
    config::Rules,
    manifests::Manifests,
    oci::{Digest, Manifest, Referrer, RepositoryId},
    soci::{self, IndexedLayer},
    store::{self, Cached, Key, Store},
    upstream::Remote,
};

const MAX_HELD: u64 = 4096;
/// After this time a history is read from the store again. Another replica may have added to it, or retention may have
/// deleted it.
const HELD_FOR: Duration = Duration::from_secs(5);

/// The part of an image's history that a client is told of.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shelf {
    #[default]
    Shared,
    /// This is for an image with zstd layers, which an agent always reads lazily, and for one whose upstream's index is
    /// trusted, which an agent never takes.
    Agents,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Announced {
    pub referrer: Referrer,
    pub(super) layers: BTreeSet<Digest>,
    /// The compressed bytes that the index makes a node prefetch. It is `None` for an upstream's index.
    #[serde(default)]
    pub prefetch: Option<u64>,
    #[serde(default)]
    pub shelf: Shelf,
    /// The revision of the checks that the index was made under.
    #[serde(default)]
    fit: u32,
}

impl Announced {
    fn ours(index: &Manifest, layers: &[IndexedLayer], shelf: Shelf) -> Self {
        let prefetch = layers.iter().filter_map(|own| own.prefetch.as_ref()).map(|own| own.compressed).sum();
        Self { prefetch: Some(prefetch), shelf, ..Self::theirs(soci::referrer(index), index) }
    }

    pub(super) fn theirs(referrer: Referrer, index: &Manifest) -> Self {
        let layers = index.image().map(|index| soci::covered_layers(&index)).unwrap_or_default();
        Self { referrer, layers, prefetch: None, shelf: Shelf::Shared, fit: soci::FIT_REVISION }
    }

    pub(super) fn is_ours(&self) -> bool {
        self.prefetch.is_some()
    }

    /// Whether this is our own index with the uniform zTOCs and no prefetch.
    pub fn is_plain(&self) -> bool {
        self.prefetch == Some(0)
    }

    fn is_same_as(&self, other: &Self) -> bool {
        (self.referrer.digest(), self.shelf) == (other.referrer.digest(), other.shelf)
    }
}

/// The indexes that were announced for one image. The one that nodes take is first.
pub type IndexHistory = Arc<Vec<Announced>>;

pub struct Announcements {
    pub(super) store: Arc<Store>,
    cache: Arc<Cache>,
    pub(super) manifests: Arc<Manifests>,
    rules: Rules,
    histories: Cached<Vec<Announced>>,
}

impl Announcements {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>, rules: Rules) -> Arc<Self> {
        let histories = Cached::new(store.clone(), Lru::new(MAX_HELD).time_to_live(HELD_FOR));
        Arc::new(Self { store, cache, manifests, rules, histories })
    }

    /// Returns the indexes that are listed for the image.
    pub(super) async fn history(
        &self,
        repository: &RepositoryId,
        image: Digest,
        shelf: Shelf,
    ) -> Result<IndexHistory, store::Error> {
        Ok(self.listed(repository, &self.whole_history(repository, image).await?, shelf))
    }

    /// Returns what operators see: the indexes on both shelves, with the agents' first.
    pub async fn all_listed(&self, repository: &RepositoryId, image: Digest) -> Result<Vec<Announced>, store::Error> {
        let all = self.whole_history(repository, image).await?;
        Ok([Shelf::Agents, Shelf::Shared]
            .iter()
            .flat_map(|&shelf| self.listed(repository, &all, shelf).to_vec())
            .collect())
    }

    fn listed(&self, repository: &RepositoryId, all: &[Announced], shelf: Shelf) -> IndexHistory {
        let is_trusted = self.rules.of(repository).trust_indexes;
        let is_listed = |known: &&Announced| if known.is_ours() { known.fit >= soci::FIT_REVISION } else { is_trusted };
        Arc::new(all.iter().filter(|known| known.shelf == shelf).filter(is_listed).cloned().collect())
    }

    /// Like [`Announcements::history`], but with the indexes that are no longer listed.
    pub(super) async fn whole_history(
        &self,
        repository: &RepositoryId,
        image: Digest,
    ) -> Result<IndexHistory, store::Error> {
        Ok(self.histories.get(Key::Announcements(repository.clone(), image)).await?.unwrap_or_default())
    }

    /// The layers that nodes may have mounted, through any index that was ever announced for the image.
    pub(super) async fn covered_so_far(
        &self,
        repository: &RepositoryId,
        image: Digest,
    ) -> Result<BTreeSet<Digest>, store::Error> {
        match self.whole_history(repository, image).await {
            Err(store::Error::Damaged) => Ok(BTreeSet::new()),
            history => Ok(history?.iter().flat_map(|known| &known.layers).copied().collect()),
        }
    }

    /// Makes the next call of [`Announcements::history`] read the store.
    pub(super) fn reread(&self, repository: &RepositoryId, image: Digest) {
        self.histories.reread(&Key::Announcements(repository.clone(), image));
    }

    /// Makes every blob that an index of these layers names fetchable from the repository, through any replica.
    pub async fn link_blobs(&self, remote: &Remote, layers: &[IndexedLayer]) -> Result<(), cache::Error> {
        let artifacts = layers.iter().filter_map(|layer| Some(layer.prefetch.as_ref()?.artifact.clone()));
        let small = try_join_all(artifacts.chain([soci::EMPTY_CONFIG.into()]).map(async |bytes| {
            let (digest, size) = (Digest::of(&bytes), bytes.len() as u64);
            self.cache.put_generated(remote, &digest, vec![bytes]).await.map(|()| (digest, size))
        }));
        let blobs = layers.iter().map(|layer| (layer.ztoc, layer.ztoc_size)).chain(small.await?).collect::<Vec<_>>();
        try_join_all(blobs.into_iter().map(|(digest, size)| self.cache.link_generated(remote, digest, size))).await?;
        let layers = layers.iter().map(async |layer| {
            self.store.copy_to_bucket(&Key::Layout(remote.registry().clone(), layer.spans())).await?;
            let blob = self.cache.find(remote, layer.layer.digest, Wanted::Size).await?;
            if let Some(copy) = layer.copy {
                blob.record_copy(copy).await;
                blob.copy(copy, Wanted::Size).await?.put_link().await?;
            }
            blob.copy_records_to_bucket().await
        });
        try_join_all(layers).await.map(drop)
    }

    pub(super) async fn announce_ours(
        &self,
        remote: &Remote,
        image: &Manifest,
        layers: &[IndexedLayer],
        shelf: Shelf,
    ) -> Result<IndexHistory, Error> {
        let keep = async { Ok(self.manifests.keep(remote.id(), image).await?) };
        tokio::try_join!(self.link_blobs(remote, layers), keep)?;
        let index = soci::index(Some(image), layers);
        self.announce(remote.id(), image.digest, &[], Announced::ours(&index, layers, shelf), &index).await
    }

    /// Puts `index` first in the history, unless it lacks a layer that the present first one covers. An index of ours
    /// may return to the first place after it has lost it, but an upstream's index may not.
    pub(super) async fn announce(
        &self,
        repository: &RepositoryId,
        image: Digest,
        earlier: &[Announced],
        new: Announced,
        index: &Manifest,
    ) -> Result<IndexHistory, Error> {
        let is_other = |known: &Announced| !known.is_same_as(&new);
        let may_lead = |history: &[Announced]| {
            self.listed(repository, history, new.shelf).first().is_none_or(|first| {
                first.layers.is_subset(&new.layers) && (new.is_ours() || history.iter().all(is_other))
            })
        };
        if new.layers.is_empty() || !may_lead(earlier) {
            return Ok(earlier.to_vec().into());
        }
        self.manifests.keep(repository, index).await?;
        let lead = |history: &mut Vec<Announced>| {
            if may_lead(history) {
                history.retain(is_other);
                history.insert(0, new.clone());
            }
        };
        let history = self.histories.update(Key::Announcements(repository.clone(), image), lead).await?;
        Ok(self.listed(repository, &history, new.shelf))
    }
}
