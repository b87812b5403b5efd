//! Gathers the reads that come through mount URLs, and adds them to their repository's starts every few seconds.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    mem,
    ops::Range,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    Error, LayerKey, Learning,
    followed::{FollowedStarts, Told},
    profile::Profile,
    ranges::set_of,
};
use crate::{
    base::{clock::Timestamp, lru::Lru, tasks},
    cache::RepoBlob,
    oci::{Digest, RepositoryId},
    starts::Mount,
    upstream::Remote,
};

/// The pause between two rounds, with a bucket and without one.
const PAUSES: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(1)];
/// A watch ends after this many rounds with nothing to do.
const IDLE_ROUNDS: u32 = 30;
/// A layer's hot chunks are marked again after this time, since another replica may have learnt more.
const MARKED_FOR: Duration = Duration::from_secs(60);
/// The most repositories that are watched, and for each the most mounts and reads that wait for a round.
const MAX_REPOSITORIES: usize = 256;
const MAX_MOUNTS: usize = 8192;
const MAX_READS: usize = 100_000;

pub struct Watches {
    /// A repository has an entry for as long as its task runs.
    all: Mutex<HashMap<RepositoryId, Watch>>,
    marked: Lru<LayerKey, ()>,
}

#[derive(Default)]
struct Watch {
    batch: GatheredMounts,
    reads: usize,
    /// The mounts of a followed start get twice the room in a batch, and the ignored mounts get none.
    followed: HashSet<u64>,
    ignored: HashSet<u64>,
}

/// The key is the mount's ID.
type GatheredMounts = HashMap<u64, Gathered>;

struct Gathered {
    layer: Digest,
    mount: Mount,
    reads: Vec<(Range<u64>, Timestamp)>,
}

impl Default for Watches {
    fn default() -> Self {
        Self { all: Mutex::default(), marked: Lru::new(10_000).time_to_live(MARKED_FOR) }
    }
}

impl Watches {
    pub fn mark_again(&self, name: &LayerKey) {
        self.marked.remove(name);
    }
}

impl Watch {
    fn add(&mut self, layer: Digest, mount: Mount, reads: impl IntoIterator<Item = (Range<u64>, Timestamp)>) {
        let factor = if self.followed.contains(&mount.id) { 2 } else { 1 };
        let has_room = self.reads < factor * MAX_READS && self.batch.len() < factor * MAX_MOUNTS;
        if has_room && !self.ignored.contains(&mount.id) {
            let own = &mut self.batch.entry(mount.id).or_insert(Gathered { layer, mount, reads: Vec::new() }).reads;
            self.reads -= own.len();
            own.extend(reads);
            self.reads += own.len();
        }
    }
}

impl Learning {
    /// Notes a request for one range of a lazy layer. `mount` is that of the stock snapshotter's URL, if that is valid.
    pub fn observe(self: &Arc<Self>, remote: &Remote, blob: &RepoBlob, mount: Option<Mount>, range: Range<u64>) {
        let layer = blob.layer();
        if self.watches.marked.add((remote.id().clone(), layer)) {
            let (this, repository, blob) = (self.clone(), remote.id().clone(), blob.clone());
            tasks::start_job(
                "the marking of hot chunks",
                async move { this.mark_hot(&repository, layer, &blob).await },
            );
        }
        let now = Timestamp::now();
        let Some(mount) = mount.filter(|mount| !mount.is_stale(now)) else { return };
        if mount.is_young(now) {
            self.recuts.note_mount(mount.began);
        }
        let mut watches = self.watches.all.lock();
        let has_room = watches.len() < MAX_REPOSITORIES;
        let watch = match watches.entry(remote.id().clone()) {
            Entry::Occupied(watch) => watch.into_mut(),
            Entry::Vacant(place) if has_room => {
                tasks::start_job("the watch of a repository", self.clone().watch(remote.as_proxy()));
                place.insert(Watch::default())
            }
            Entry::Vacant(_) => return,
        };
        watch.add(layer, mount, (range != Mount::FIRST_RANGE).then_some((range, now)));
    }

    /// Has the cache load the chunks that a prefetch will ask for, and keep them longer.
    async fn mark_hot(&self, repository: &RepositoryId, layer: Digest, blob: &RepoBlob) -> Result<(), Error> {
        let (profile, budget) = (self.profile(repository, layer).await?, self.budget(repository));
        if let Some((_, layout)) = self.current_layout(repository, layer, &profile).await? {
            let spans = profile.spans(&layout);
            blob.set_start_reads(spans.iter().map(|&span| layout.compressed(span)));
            let hot = super::prefetch::within(budget, spans, &layout);
            blob.mark_hot(hot.into_iter().map(|span| layout.compressed(span)));
        }
        Ok(())
    }

    async fn watch(self: Arc<Self>, remote: Remote) {
        if let Err(panic) = AssertUnwindSafe(self.run_rounds(&remote)).catch_unwind().await {
            // The next read in the repository then starts a new watch.
            self.watches.all.lock().remove(remote.id());
            resume_unwind(panic);
        }
    }

    async fn run_rounds(self: &Arc<Self>, remote: &Remote) {
        let (id, mut idle, mut has_starts) = (remote.id(), 0, false);
        loop {
            let batch = {
                let mut watches = self.watches.all.lock();
                let Some(watch) = watches.get_mut(id) else { return };
                idle = if has_starts || !watch.batch.is_empty() { 0 } else { idle + 1 };
                if idle > IDLE_ROUNDS {
                    return drop(watches.remove(id));
                }
                watch.reads = 0;
                mem::take(&mut watch.batch)
            };
            if idle == 0 {
                let recorded = self.record(id, &batch).await.ok();
                self.keep_unrecorded(id, batch, recorded.as_deref());
                has_starts = recorded.as_ref().map_or(has_starts, |starts| !starts.0.is_empty());
                for start in recorded.iter().flat_map(|starts| &starts.0) {
                    // After a failure, the next round does the same work again.
                    let _ = Box::pin(self.advance(remote, start)).await;
                }
            }
            sleep(PAUSES[usize::from(!self.store.has_bucket())]).await;
        }
    }

    /// Takes up the batch's young mounts, and stores the reads of all that are followed.
    async fn record(&self, repository: &RepositoryId, batch: &GatheredMounts) -> Result<Arc<FollowedStarts>, Error> {
        if self.budget(repository) == 0 {
            return Ok(Arc::default());
        }
        let (now, mut layers) = (Timestamp::now(), HashMap::new());
        let mut young = Vec::from_iter(batch.values().filter(|own| own.mount.is_young(now)));
        young.sort_by_key(|own| own.mount.began);
        for layer in HashSet::<_>::from_iter(young.iter().map(|own| own.layer)) {
            let profile = self.profile(repository, layer).await?;
            layers.extend(
                self.told(repository, layer, &profile).await?.map(|told| (layer, (told, profile.wants_a_start(now)))),
            );
        }
        let change = |starts: &mut FollowedStarts| {
            // The second pass adds the mounts that came before the one which opened their start.
            for own in young.iter().chain(&young) {
                if let Some((told, may_open)) = layers.get(&own.layer) {
                    starts.take_up(own.layer, &own.mount, told, *may_open);
                }
            }
            batch.values().for_each(|own| starts.add(&own.mount, &own.reads));
        };
        self.change_followed(repository, change).await
    }

    /// Returns `None` for a layer that has no zTOC of ours.
    async fn told(&self, repository: &RepositoryId, layer: Digest, profile: &Profile) -> Result<Option<Told>, Error> {
        let Some((ztoc, layout)) = self.current_layout(repository, layer, profile).await? else { return Ok(None) };
        let uniform =
            self.uniforms(repository, layer).await.into_iter().map(|(_, built)| built.ztoc).filter(|&own| own != ztoc);
        Ok(Some(Told {
            ztocs: [ztoc].into_iter().chain(uniform).chain(profile.earlier).collect(),
            hot: set_of(&profile.hot),
            trial: profile.trial(&layout).into_iter().map(|span| layout.uncompressed(span)).collect(),
            is_narrowing: profile.is_narrowing(),
            lasts: profile.lasts,
        }))
    }

    /// Puts back the reads that may yet be wanted. `recorded` is `None` if the store has failed.
    fn keep_unrecorded(&self, repository: &RepositoryId, batch: GatheredMounts, recorded: Option<&FollowedStarts>) {
        let (now, mut watches) = (Timestamp::now(), self.watches.all.lock());
        let Some(watch) = watches.get_mut(repository) else { return };
        if let Some(starts) = recorded {
            watch.followed = starts.mounts().collect();
        }
        if watch.ignored.len() > MAX_READS {
            watch.ignored.clear();
        }
        for Gathered { layer, mount, reads } in batch.into_values() {
            match (recorded.is_some(), watch.followed.contains(&mount.id)) {
                (true, true) => {}
                (_, is_followed) if is_followed || mount.is_undecided(now) => watch.add(layer, mount, reads),
                _ => drop(watch.ignored.insert(mount.id)),
            }
        }
    }
}
