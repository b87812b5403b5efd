//! Times each start of an image, and keeps the region's totals.
//!
//! A node's requests may reach any replica, and most of them name only a layer. So each replica gathers `sighting`s, and
//! merges them every few seconds into the `timeline` of their repository, where they become starts. `days` holds the
//! totals, and `report` says what operators see.

mod days;
mod report;
mod sighting;

mod timeline;

use std::{
    collections::{HashMap, HashSet},
    mem,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use self::{
    days::Days,
    sighting::{Activity, Batch, IndexAnswer, Requested},
    timeline::{Change, Merge},
};
pub use self::{
    days::{Day, Totals},
    report::{StartHistory, StartReport},
    sighting::{LikelyImage, StartMode},
    timeline::{Counts, Timeline},
};
use crate::{
    base::clock::Timestamp,
    cache::RepoBlob,
    manifests::Manifests,
    oci::{Digest, RepositoryId},
    starts::{Mount, Node},
    store::{self, Key, Store},
    telemetry::metrics::{METRICS, label},
};

/// The pause between two merges, with a bucket and without one.
const PAUSES: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(1)];
/// The most repositories whose sightings wait for a merge.
const MAX_REPOSITORIES: usize = 4096;

const MERGES_AT_ONCE: usize = 8;

pub struct Timing {
    manifests: Arc<Manifests>,
    store: Arc<Store>,
    days: Days,
    pending: Mutex<HashMap<RepositoryId, Batch>>,
    /// When the next start of each repository may be over. The lock is held for a whole round of merges.
    due: tokio::sync::Mutex<HashMap<RepositoryId, Timestamp>>,
}

/// Counts the bytes of one answer, and notes them when it is dropped.
pub struct Tally {
    timing: Arc<Timing>,
    repository: RepositoryId,
    sighting: Option<(Node, Requested, Activity)>,
    is_prefetch: bool,
}

impl Tally {
    pub fn add(&mut self, bytes: usize) {
        self.sighting.iter_mut().for_each(|(.., activity)| activity.sent += bytes as u64);
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        if let Some((node, requested, mut activity)) = self.sighting.take() {
            activity.end(Timestamp::now(), self.is_prefetch);
            self.timing.note(&self.repository, |batch| batch.add(node, requested, activity));
        }
    }
}

impl Timing {
    pub fn new(manifests: Arc<Manifests>, store: Arc<Store>) -> Arc<Self> {
        let (days, (pending, due)) = (Days::new(store.clone()), Default::default());
        Arc::new(Self { manifests, store, days, pending, due })
    }

    fn note(&self, repository: &RepositoryId, add: impl FnOnce(&mut Batch)) {
        let mut pending = self.pending.lock();
        if pending.len() < MAX_REPOSITORIES || pending.contains_key(repository) {
            add(pending.entry(repository.clone()).or_default());
        }
    }

    /// Notes that a snapshotter has been told, after this wait, whether an image has an index.
    pub fn answered(&self, repository: &RepositoryId, node: Node, image: Digest, outcome: StartMode, waited: Duration) {
        METRICS.starts.add(1, &[label("mode", outcome.mode())]);
        let (at, waited) = (Timestamp::now(), waited.as_millis() as u64);
        self.note(repository, |batch| batch.answer(IndexAnswer { node, image, outcome, at, waited }));
    }

    /// Notes a request through a mount URL. The background fetch is no part of a start.
    pub fn mount_read(
        self: &Arc<Self>,
        (repository, node): (&RepositoryId, Node),
        (mount, blob): (&Mount, &RepoBlob),
        range: &Range<u64>,
        likely_image: impl FnOnce() -> Option<LikelyImage>,
    ) -> Tally {
        let (now, is_hot) = (Timestamp::now(), blob.is_read_by_starts(range));
        let (layer, is_read) = (blob.layer(), *range != Mount::FIRST_RANGE);
        let activity = Activity {
            likely_image: (is_read && mount.is_young(now)).then(likely_image).flatten(),
            ..Activity::at(now)
        };
        let requested = Requested::Mount { layer, began: mount.began, size: blob.size() };
        self.tally(repository, (node, requested, activity), is_hot)
    }

    /// Notes a request for a layer that is downloaded whole, or for one part of such a download.
    pub fn download(
        self: &Arc<Self>,
        (repository, node): (&RepositoryId, Node),
        blob: &RepoBlob,
        by_snapshotter: bool,
        first: Option<Option<LikelyImage>>,
    ) -> Tally {
        let (layer, began) = (blob.layer(), Timestamp::now());
        let size = first.is_some().then_some(blob.size());
        let requested = Requested::Download { layer, began, size, by_snapshotter };
        let begun = Activity { likely_image: first.flatten(), under_way: 1, ..Activity::at(began) };
        self.note(repository, |batch| batch.add(node.clone(), requested, begun));
        let requested = Requested::Download { layer, began, size: None, by_snapshotter };
        self.tally(repository, (node, requested, Activity { under_way: -1, ..Activity::at(began) }), false)
    }

    /// Notes a snapshotter's request for a part of an index, such as a zTOC, or of a start pack.
    pub fn index_read(self: &Arc<Self>, repository: &RepositoryId, node: Node, is_pack: bool) -> Tally {
        self.tally(repository, (node, Requested::Index, Activity::at(Timestamp::now())), is_pack)
    }

    fn tally(self: &Arc<Self>, id: &RepositoryId, sighting: (Node, Requested, Activity), is_prefetch: bool) -> Tally {
        Tally { timing: self.clone(), repository: id.clone(), sighting: Some(sighting), is_prefetch }
    }

    pub async fn run(self: Arc<Self>) {
        loop {
            sleep(PAUSES[usize::from(!self.store.has_bucket())]).await;
            self.merge_all().await;
            self.days.store(false).await;
        }
    }

    /// Stores all that this replica has seen, so that a report or another replica has it.
    pub async fn flush(self: Arc<Self>) {
        self.merge_all().await;
        self.days.store(true).await;
    }

    /// As [`Timing::flush`], but it does not wait for a slow bucket.
    pub async fn catch_up(self: &Arc<Self>) {
        self.store.unless_slow("the storing of starts", self.clone().flush()).await;
    }

    async fn merge_all(&self) {
        let mut due = self.due.lock().await;
        let mut batches = mem::take(&mut *self.pending.lock());
        due.extract_if(|_, at| at.has_come()).for_each(|(id, _)| _ = batches.entry(id).or_default());
        let merge = |(id, batch): (RepositoryId, Batch)| async move {
            let (left, next) = match Box::pin(self.merge(&id, &batch)).await {
                Ok(merged) => merged,
                Err(_) => (batch, Some(Timestamp::now())),
            };
            if !left.is_empty() {
                self.note(&id, |pending| pending.take_back(left));
            }
            next.map(|next| (id, next))
        };
        let next: Vec<_> = stream::iter(batches).map(merge).buffer_unordered(MERGES_AT_ONCE).collect().await;
        due.extend(next.into_iter().flatten());
    }

    /// Returns the sightings that may yet find their start, and when the next start may be over.
    async fn merge(&self, id: &RepositoryId, batch: &Batch) -> Result<(Batch, Option<Timestamp>), store::Error> {
        let (key, mut layers) = (Key::Timeline(id.clone()), HashMap::new());
        for image in batch.images().collect::<HashSet<_>>() {
            let known = self.manifests.stored_or_miss(id, image).await.and_then(|manifest| manifest.image());
            layers.extend(known.map(|known| (image, Vec::from_iter(known.layers.iter().map(|layer| layer.digest)))));
        }
        let merge =
            Merge { batch, layers, nonce: store::nonce(), now: Timestamp::now(), is_shared: self.store.has_bucket() };
        let mut change = Change::default();
        // Sightings that can begin no start must not make a record for their repository.
        let timeline = if merge.layers.is_empty() && self.timeline(id).await?.is_empty() {
            change = Timeline::default().merge(&merge).unwrap_or_default();
            Timeline::default()
        } else {
            let apply = |timeline: &mut Timeline| timeline.merge(&merge).into_iter().for_each(|new| change = new);
            self.store.update(&key, apply).await?
        };
        change.unasked.iter().for_each(|outcome| METRICS.starts.add(1, &[label("mode", outcome.mode())]));
        for (start, is_lazy) in change.ended.iter().map(|start| (start, start.outcome.is_lazy())) {
            let seconds = start.duration().map(|milliseconds| milliseconds as f64 / 1000.0);
            seconds.inspect(|&seconds| METRICS.start_time.record(seconds, &[label("mode", start.outcome.mode())]));
            is_lazy.then(|| METRICS.index_wait.record(start.index_wait as f64 / 1000.0, &[]));
        }
        self.days.count(&change, &timeline);
        Ok((change.left, timeline.next_end()))
    }

    pub async fn timeline(&self, repository: &RepositoryId) -> Result<Timeline, store::Error> {
        Ok(self.store.get_json_unless_damaged(&Key::Timeline(repository.clone())).await?.unwrap_or_default())
    }

    /// Returns the region's totals for each of the last `count` days that has any, the latest first.
    pub async fn days(&self, count: u64) -> Result<Vec<Day>, store::Error> {
        self.days.latest(count).await
    }
}
