//! Keeps each layer's start pack up to date with its profile, and retires the packs that it replaces.

mod build;
mod frames;

use std::{num::NonZero, sync::Arc, thread, time::Duration};

use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};
use tracing::warn;

use super::{Error, LayerKey, Learning, profile::Profile};
use crate::{
    base::{flight::Flights, lru::Lru, tasks::start_job},
    cache::Wanted,
    config::Config,
    oci::{Digest, RepositoryId},
    soci::BlobRef,
    store::{Key, Work},
    upstream::Remote,
};

/// A pack holds up to this many bytes of a layer, and no more than this share of `cache_size`.
const MOST_STORED: u64 = 1 << 30;
const SHARE_OF_CACHE: u64 = 8;
const BUILDS_AT_ONCE: usize = 3;
/// A pack is built once no report has changed its profile for this long, or at the latest after `LONGEST_DELAY`. An agent
/// whose start is still reading reports more often than that.
const CALM: Duration = Duration::from_secs(6);
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// Nodes wait this long, from the first one's request, for a layer that has no pack at all.
const WORTH_WAITING: Duration = Duration::from_secs(4);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(60);
const CHECK_EVERY: Duration = Duration::from_secs(60);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MadePack {
    /// That of the reads which it was made from.
    recipe: u64,
    pub table: BlobRef,
    pub parts: Vec<BlobRef>,
}

impl MadePack {
    pub fn blobs(&self) -> impl Iterator<Item = BlobRef> {
        self.parts.iter().copied().chain([self.table])
    }
}

pub struct Packs {
    cache_size: u64,
    cores: usize,
    turns: Semaphore,
    delayed: Flights<LayerKey, ()>,
    building: Flights<LayerKey, ()>,
    /// Until when nodes wait for a layer's first pack.
    awaited: Lru<LayerKey, Instant>,
    failed: Lru<LayerKey, ()>,
    /// The tables of the packs that have lately been found in the store.
    checked: Lru<Digest, ()>,
}

impl Packs {
    pub fn new(config: &Config) -> Self {
        Self {
            cache_size: config.cache_size,
            cores: thread::available_parallelism().map_or(1, NonZero::get).min(16),
            turns: Semaphore::new(BUILDS_AT_ONCE),
            delayed: Flights::default(),
            building: Flights::default(),
            awaited: Lru::new(10_000).time_to_live(TRY_AGAIN_AFTER),
            failed: Lru::new(10_000).time_to_live(TRY_AGAIN_AFTER),
            checked: Lru::new(10_000).time_to_live(CHECK_EVERY),
        }
    }
}

impl Profile {
    fn needs_packing(&self) -> bool {
        self.pack.as_ref().map_or(0, |pack| pack.recipe) != self.reads.recipe
    }

    /// The blobs of its pack and of the one before, which nodes may still be fetching.
    fn pack_blobs(&self) -> Vec<BlobRef> {
        self.pack.iter().chain(&self.earlier_pack).flat_map(MadePack::blobs).collect()
    }
}

impl Learning {
    /// The most bytes of a layer that a new pack may hold. Packs are not evicted, so they leave half of the cache to chunks.
    pub(super) fn room_for_pack(&self) -> u64 {
        let cache_size = self.packs.cache_size;
        MOST_STORED.min(cache_size / SHARE_OF_CACHE).min((cache_size / 2).saturating_sub(self.store.size()))
    }

    /// Returns the pack for a node that is about to mount the layer. A failure costs only speed.
    pub async fn pack_for_node(self: &Arc<Self>, remote: &Remote, layer: Digest) -> Option<MadePack> {
        let (id, name) = (remote.id(), (remote.id().clone(), layer));
        self.recuts.note_start();
        let mut profile = self.profile(id, layer).await.ok().filter(|_| self.budget(id) > 0)?;
        if profile.needs_packing() && profile.pack.is_none() {
            let until = self.packs.awaited.get_with(name, || Instant::now() + WORTH_WAITING);
            timeout_at(until, self.pack_now(remote, layer)).await.ok()?;
            profile = self.profile(id, layer).await.ok()?;
        } else if profile.needs_packing() {
            self.pack_later(remote, layer);
        }
        let pack = profile.pack.clone()?;
        if self.packs.checked.add(pack.table.digest) {
            start_job("the check of a start pack", self.clone().check_pack(remote.clone(), layer, pack.clone()));
        }
        Some(pack)
    }

    /// Builds the pack once the start that is teaching it has fallen quiet, and then shares the profile.
    pub(super) fn pack_later(self: &Arc<Self>, remote: &Remote, layer: Digest) {
        let (this, remote) = (self.clone(), remote.as_proxy());
        drop(self.packs.delayed.join((remote.id().clone(), layer), async move {
            loop {
                let deadline = Instant::now() + LONGEST_DELAY;
                while let Ok(profile) = this.profile(remote.id(), layer).await
                    && let Some(left) =
                        profile.reads.changed_at.after(CALM).left().filter(|_| Instant::now() < deadline)
                {
                    sleep(left.min(CALM)).await;
                }
                this.pack_now(&remote, layer).await;
                let is_behind = this.profile(remote.id(), layer).await.is_ok_and(|own| own.needs_packing());
                if !is_behind || this.packs.failed.contains_key(&(remote.id().clone(), layer)) {
                    break;
                }
                sleep(CALM).await;
            }
        }));
    }

    /// Returns when the layer has the pack that its profile called for, or cannot have it now.
    pub(super) fn pack_now(self: &Arc<Self>, remote: &Remote, layer: Digest) -> impl Future<Output = ()> + use<> {
        let (this, remote, name) = (self.clone(), remote.clone(), (remote.id().clone(), layer));
        self.packs.building.join(name.clone(), async move {
            if !this.packs.failed.contains_key(&name)
                && let Err(error) = Box::pin(this.replace_pack(&remote, layer)).await
            {
                warn!(repository = %remote, %layer, %error, "the layer gets no new start pack for now");
                this.packs.failed.insert(name, ());
            }
        })
    }

    async fn replace_pack(self: &Arc<Self>, remote: &Remote, layer: Digest) -> Result<(), Error> {
        let (id, key) = (remote.id(), Key::Profile(remote.id().clone(), layer));
        if !self.profile(id, layer).await?.needs_packing() {
            return Ok(());
        }
        let _turn = (self.packs.turns.acquire().await, self.store.contend(Work::Build(&key)).wait_to_hold().await);
        self.profiles.reread(&key);
        let profile = self.profile(id, layer).await?;
        if !profile.needs_packing() {
            return Ok(());
        }
        let made = match profile.reads.recipe {
            0 => None,
            _ => Some(Box::pin(self.build_pack(remote, layer, &profile.reads)).await?),
        };
        let replace = |profile: &mut Profile| {
            // A profile that has been reset meanwhile gets no pack.
            let new = made.clone().filter(|_| profile.reads.recipe != 0);
            profile.earlier_pack = std::mem::replace(&mut profile.pack, new).or(profile.earlier_pack.take());
        };
        self.change_packs(remote, layer, replace).await?;
        if let Some(made) = made.filter(|made| self.packs.checked.add(made.table.digest)) {
            start_job("the check of a start pack", self.clone().check_pack(remote.clone(), layer, made));
        }
        Ok(())
    }

    /// Changes a profile, and deletes the blobs of the packs that it then no longer names.
    pub(super) async fn change_packs(
        &self,
        remote: &Remote,
        layer: Digest,
        change: impl Fn(&mut Profile),
    ) -> Result<(), Error> {
        let mut before = Vec::new();
        let noting = |profile: &mut Profile| {
            before = profile.pack_blobs();
            change(profile);
        };
        let kept = self.change_profile(remote.id(), layer, noting).await?.pack_blobs();
        before.retain(|blob| !kept.contains(blob));
        join_all(before.into_iter().map(|blob| self.cache.delete_generated(remote, blob))).await;
        Ok(())
    }

    /// Deletes the layers' packs. Each is made again when a node next asks for it.
    pub async fn drop_packs(&self, remote: &Remote, layers: &[Digest]) -> Result<(), Error> {
        for &layer in layers {
            if !self.profile(remote.id(), layer).await?.pack_blobs().is_empty() {
                self.change_packs(remote, layer, |own| (own.pack, own.earlier_pack) = (None, None)).await?;
            }
        }
        Ok(())
    }

    /// Makes sure that this replica can send the pack. Its blobs are sealed by that, so later damage shows too.
    async fn check_pack(self: Arc<Self>, remote: Remote, layer: Digest, pack: MadePack) {
        for blob in pack.blobs() {
            let is_there = self.cache.has_generated(&remote, &blob.digest, blob.size).await;
            let sealed = async { self.cache.find(&remote, blob.digest, Wanted::Size).await?.ensure_sealed().await };
            if matches!(is_there, Ok(false)) || Box::pin(sealed).await.is_err() {
                let _ = Box::pin(self.mend(&remote, layer, blob.digest)).await;
            }
        }
    }

    /// Call this for a blob of the layer's pack that could not be sent. Later nodes get a new one.
    pub async fn mend(self: &Arc<Self>, remote: &Remote, layer: Digest, blob: Digest) -> Result<(), Error> {
        self.cache.drop_damaged(remote, blob).await?;
        let Some(pack) = self.profile(remote.id(), layer).await?.pack.clone() else { return Ok(()) };
        let held = pack.blobs().map(async |own| self.cache.has_generated(remote, &own.digest, own.size).await);
        if try_join_all(held).await?.contains(&false) {
            warn!(repository = %remote, %layer, "a start pack was lost or damaged, and is made again");
            self.change_packs(remote, layer, |profile| drop(profile.pack.take_if(|own| *own == pack))).await?;
            self.packs.checked.remove(&pack.table.digest);
            self.pack_later(remote, layer);
        }
        Ok(())
    }

    /// The generated blobs that the layer's profile names.
    pub async fn blobs_of(&self, repository: &RepositoryId, layer: Digest) -> Result<Vec<BlobRef>, Error> {
        Ok(self.profile(repository, layer).await?.pack_blobs())
    }
}
