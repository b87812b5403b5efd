//! Records the SOCI indexes that nodes have been told of.
//!
//! A snapshotter that restarts asks for each image's index again, and cannot start if a layer that it had mounted has
//! no zTOC in the new answer. So an index is stored before it is announced, and it stays listed until retention deletes
//! its image. It gives up the first place in the list only to an index that covers all its layers. The one exception is
//! an index that `recheck` finds to be wrong.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::Error;
use crate::{
    cache::{self, Cache, Wanted},
    flight::Flights,
    lru::{Lru, lru},
    manifests::Manifests,
    oci::{Digest, Manifest, Referrer, RepositoryId},
    soci::{self, IndexedLayer},
    store::{self, Key, Store},
    upstream::Remote,
};

const MAX_HELD: u64 = 4096;
/// After this time a history is read from the store again. Another replica may have added to it, or retention may have
/// deleted it.
const HELD_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct Announced {
    pub referrer: Referrer,
    pub(super) layers: BTreeSet<Digest>,
    /// The compressed bytes that the index makes a node prefetch. It is `None` for an upstream's index.
    #[serde(default)]
    pub prefetch: Option<u64>,
    /// Version 0.1.0 gave an index with finer spans and no prefetch to single nodes.
    #[serde(default)]
    pub is_probe: bool,
    /// The revision of the rules for exact mounts that the index was made under.
    #[serde(default)]
    fit: u32,
    #[serde(default)]
    pub(super) standing: Standing,
}

/// Who is told of an index. It is fetchable in every case.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Standing {
    #[default]
    Listed,
    /// Only snapshotters without an agent are told of it, because they may have mounted it.
    Mounted,
    Withdrawn,
}

impl Announced {
    fn new(referrer: Referrer, layers: BTreeSet<Digest>, prefetch: Option<u64>) -> Self {
        Self { referrer, layers, prefetch, is_probe: false, fit: soci::FIT_REVISION, standing: Standing::Listed }
    }

    /// Whether this is an index of ours that was made under earlier rules for exact mounts.
    pub(super) fn is_unchecked(&self) -> bool {
        self.prefetch.is_some() && self.fit < soci::FIT_REVISION
    }

    /// Whether this is our own index with the uniform zTOCs and no prefetch.
    pub fn is_plain(&self) -> bool {
        self.prefetch == Some(0) && !self.is_probe
    }
}

/// The indexes that were announced for one image. The one that nodes take is first.
pub type History = Arc<[Announced]>;

fn listed(all: History) -> History {
    let is_listed = |known: &Announced| known.standing == Standing::Listed;
    if all.iter().all(is_listed) { all } else { all.iter().filter(|known| is_listed(known)).cloned().collect() }
}

fn prefetch_of(layers: &[IndexedLayer]) -> u64 {
    layers.iter().filter_map(|layer| Some(layer.prefetch.as_ref()?.compressed)).sum()
}

pub struct Announcements {
    pub(super) store: Arc<Store>,
    cache: Arc<Cache>,
    pub(super) manifests: Arc<Manifests>,
    /// An empty history is never held here, because it could overwrite an announcement that was made while it was read.
    held: Lru<(RepositoryId, Digest), History>,
    /// A read goes on when its caller's deadline has passed, so that the next page finds its result.
    reads: Flights<(RepositoryId, Digest), Result<History, store::Error>>,
}

impl Announcements {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>) -> Arc<Self> {
        let held = lru(MAX_HELD).time_to_live(HELD_FOR).build();
        Arc::new(Self { store, cache, manifests, held, reads: Flights::default() })
    }

    /// Returns the indexes that are listed for the image.
    pub async fn history(&self, repository: &RepositoryId, image: Digest) -> Result<History, store::Error> {
        self.whole_history(repository, image).await.map(listed)
    }

    /// Returns the earlier index that snapshotters without an agent must still get, if there is one.
    pub async fn still_mounted(
        &self,
        repository: &RepositoryId,
        image: Digest,
    ) -> Result<Option<Referrer>, store::Error> {
        let history = self.whole_history(repository, image).await?;
        let mounted = history.iter().filter(|known| known.standing == Standing::Mounted);
        Ok(mounted.min_by_key(|known| !known.is_plain()).map(|known| known.referrer.clone()))
    }

    /// Stops telling any node of the index that [`Announcements::still_mounted`] returns.
    pub async fn withdraw(&self, repository: &RepositoryId, image: Digest) -> Result<(), store::Error> {
        self.reread(repository, image);
        if self.still_mounted(repository, image).await?.is_some() {
            self.set_standing(repository, image, |known| known.standing == Standing::Mounted, Standing::Withdrawn)
                .await?;
        }
        Ok(())
    }

    pub(super) async fn set_standing(
        &self,
        repository: &RepositoryId,
        image: Digest,
        applies: impl Fn(&Announced) -> bool,
        standing: Standing,
    ) -> Result<(), store::Error> {
        let change = |history: &mut Vec<Announced>| {
            history.iter_mut().filter(|known| applies(known)).for_each(|known| known.standing = standing);
        };
        let history = self.store.update(&Key::Announcements(repository.clone(), image), change).await?;
        self.held.insert((repository.clone(), image), history.into());
        Ok(())
    }

    /// Like [`Announcements::history`], but with the indexes that are no longer listed.
    pub(super) async fn whole_history(
        &self,
        repository: &RepositoryId,
        image: Digest,
    ) -> Result<History, store::Error> {
        let name = (repository.clone(), image);
        if let Some(history) = self.held.get(&name) {
            return Ok(history);
        }
        let (store, held, key) = (self.store.clone(), self.held.clone(), Key::Announcements(repository.clone(), image));
        let read = self.reads.join(name.clone(), async move {
            Ok(match store.get_json(&key).await? {
                Some(history) => held.get_with(name, || history),
                None => held.get(&name).unwrap_or_default(),
            })
        });
        read.await
    }

    /// Makes the next call of [`Announcements::history`] read the store.
    pub(super) fn reread(&self, repository: &RepositoryId, image: Digest) {
        self.held.invalidate(&(repository.clone(), image));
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

    /// Makes the blobs of an index fetchable, and stores a manifest that it needs.
    async fn prepare(&self, remote: &Remote, layers: &[IndexedLayer], manifest: &Manifest) -> Result<(), Error> {
        let keep = async { Ok(self.manifests.keep(remote.id(), manifest).await?) };
        tokio::try_join!(self.link_blobs(remote, layers), keep)?;
        Ok(())
    }

    pub(super) async fn announce_ours(
        &self,
        remote: &Remote,
        image: &Manifest,
        layers: &[IndexedLayer],
    ) -> Result<History, Error> {
        self.prepare(remote, layers, image).await?;
        let index = soci::index(Some(image), layers);
        self.announce(remote.id(), image.digest, &[], (soci::referrer(&index), Some(prefetch_of(layers))), &index).await
    }

    /// Adds an index that is only for some nodes to the end of the history.
    pub(super) async fn announce_aside(
        &self,
        remote: &Remote,
        image: &Manifest,
        layers: &[IndexedLayer],
    ) -> Result<History, Error> {
        let (index, covered) =
            (soci::index(Some(image), layers), layers.iter().map(|layer| layer.layer.digest).collect());
        let aside = Announced::new(soci::referrer(&index), covered, Some(prefetch_of(layers)));
        self.prepare(remote, layers, &index).await?;
        let add = |history: &mut Vec<Announced>| {
            if !history.is_empty() && history.iter().all(|known| known.referrer != aside.referrer) {
                history.push(aside.clone());
            }
        };
        let history = self.store.update(&Key::Announcements(remote.id().clone(), image.digest), add).await?;
        self.reread(remote.id(), image.digest);
        Ok(listed(history.into()))
    }

    /// Puts `index` first in the history, unless it lacks a layer that the present first one covers. An index of ours
    /// may return to the first place after it has lost it, but an upstream's index may not.
    pub(super) async fn announce(
        &self,
        repository: &RepositoryId,
        image: Digest,
        earlier: &[Announced],
        (referrer, prefetch): (Referrer, Option<u64>),
        index: &Manifest,
    ) -> Result<History, Error> {
        let layers = index.image().map(|index| soci::covered_layers(&index)).unwrap_or_default();
        let is_other = |known: &Announced| known.referrer.digest() != Some(index.digest);
        let may_lead = |history: &[Announced]| {
            history.iter().find(|known| known.standing == Standing::Listed).is_none_or(|first| {
                first.layers.is_subset(&layers) && (prefetch.is_some() || history.iter().all(is_other))
            })
        };
        if layers.is_empty() || !may_lead(earlier) {
            return Ok(earlier.into());
        }
        self.manifests.keep(repository, index).await?;
        let lead = |history: &mut Vec<Announced>| {
            if may_lead(history) {
                history.retain(is_other);
                history.insert(0, Announced::new(referrer.clone(), layers.clone(), prefetch));
            }
        };
        let history: History = self.store.update(&Key::Announcements(repository.clone(), image), lead).await?.into();
        self.held.insert((repository.clone(), image), history.clone());
        Ok(listed(history))
    }
}
