//! Gathers the snapshotters' reads of each layer, and adds them to its profile in the store every few seconds.

use std::{
    collections::{HashMap, hash_map::Entry},
    mem,
    ops::Range,
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    Error, Learning,
    profile::{Profile, Reads, Shape},
};
use crate::{
    cache::RepoBlob,
    clock::Timestamp,
    oci::{Digest, RepositoryId},
    tasks,
    upstream::Remote,
};

/// The range that a snapshotter asks for first when it mounts a layer.
const MOUNT: Range<u64> = 0..2;
const RECORD_EVERY: Duration = Duration::from_secs(2);
/// A layer with nothing to learn is looked at again after this.
const IGNORED_FOR: Duration = Duration::from_secs(60);
/// The most layers that are watched, and the most ranges in one batch. Any more are ignored.
const MAX_LAYERS: usize = 1024;
const MAX_RANGES: usize = 4096;

type Name = (RepositoryId, Digest);

/// The watched layers. A layer has an entry for as long as its task runs.
#[derive(Default)]
pub struct Watches(Mutex<HashMap<Name, Watch>>);

#[derive(Default)]
struct Watch {
    batch: HashMap<Range<u64>, Reads>,
    ignored_until: Option<Instant>,
}

impl Watches {
    pub fn resume(&self, name: &Name) {
        self.0.lock().get_mut(name).into_iter().for_each(|watch| watch.ignored_until = None);
    }
}

impl Learning {
    /// Notes a snapshotter's request for one range of a layer.
    pub fn observe(self: &Arc<Self>, remote: &Remote, digest: Digest, layer: &RepoBlob, range: Range<u64>) {
        let mut watches = self.watches.0.lock();
        let has_room = watches.len() < MAX_LAYERS;
        let watch = match watches.entry((remote.id().clone(), digest)) {
            Entry::Occupied(watch) => watch.into_mut(),
            Entry::Vacant(place) if has_room => {
                let watch = self.clone().watch(remote.as_proxy(), digest, layer.clone());
                tasks::start_job("the watch of a layer", watch);
                place.insert(Watch::default())
            }
            Entry::Vacant(_) => return,
        };
        if watch.ignored_until.is_none() && watch.batch.len() < MAX_RANGES {
            let read = Reads::at(Timestamp::now(), 1);
            watch.batch.entry(range).and_modify(|reads| reads.add(read)).or_insert(read);
        }
    }

    async fn watch(self: Arc<Self>, remote: Remote, digest: Digest, layer: RepoBlob) {
        let name = (remote.id().clone(), digest);
        if let Err(panic) = AssertUnwindSafe(self.record_batches(&remote, &name, &layer)).catch_unwind().await {
            // The next read of the layer then starts a new watch.
            self.watches.0.lock().remove(&name);
            resume_unwind(panic);
        }
    }

    async fn record_batches(self: &Arc<Self>, remote: &Remote, name: &Name, layer: &RepoBlob) {
        let (mut is_undecided, mut is_first) = (false, true);
        loop {
            let batch = {
                let mut watches = self.watches.0.lock();
                let Some(watch) = watches.get_mut(name) else { return };
                let is_ignored = watch.ignored_until.is_some_and(|until| Instant::now() < until);
                // A first batch without a mount waits one round, because another replica may have seen the mount and
                // must record it first.
                let waits = mem::take(&mut is_first) && !watch.batch.contains_key(&MOUNT);
                if !is_ignored && !is_undecided && watch.batch.is_empty() {
                    watches.remove(name);
                    return;
                }
                (!is_ignored).then(|| if waits { HashMap::new() } else { mem::take(&mut watch.batch) })
            };
            if let Some(batch) = batch {
                let learnt = self.learn(remote, name.1, layer, &batch).await.ok().flatten();
                is_undecided = learnt == Some(true);
                if let (None, Some(watch)) = (learnt, self.watches.0.lock().get_mut(name)) {
                    *watch = Watch { ignored_until: Some(Instant::now() + IGNORED_FOR), ..Watch::default() };
                }
            }
            sleep(RECORD_EVERY).await;
        }
    }

    /// Adds a batch of reads to the layer's profile. Returns `None` if there is nothing to learn, and otherwise whether
    /// a generation may become due without any further read.
    async fn learn(
        self: &Arc<Self>,
        remote: &Remote,
        digest: Digest,
        layer: &RepoBlob,
        batch: &HashMap<Range<u64>, Reads>,
    ) -> Result<Option<bool>, Error> {
        let budget = self.rules.of(remote.id()).prefetch_size;
        if budget == 0 {
            return Ok(None);
        }
        let before = self.profile(remote.id(), digest).await?;
        let (layout, probe) = match &before.shape {
            Shape::Cut(cut) => (self.layout(remote.id(), cut.ztoc).await?, None),
            Shape::Probing(probe, _) => {
                (self.uniform_layout(remote.id(), digest).await?, self.layout(remote.id(), probe.ztoc).await?)
            }
            Shape::Uniform | Shape::Fixed => (self.uniform_layout(remote.id(), digest).await?, None),
        };
        let Some(layout) = layout else { return Ok(None) };
        let hot = super::prefetch::within(budget, before.spans(&layout), &layout);
        layer.mark_hot(hot.into_iter().map(|span| layout.compressed(span)));
        if before.is_settled() && probe.is_none() {
            return Ok(None);
        }
        let (now, mut is_undecided) = (Timestamp::now(), true);
        let change = |profile: &mut Profile| {
            // Drop the reads if another replica has changed the profile's shape, since they refer to the old spans.
            if mem::discriminant(&profile.shape) != mem::discriminant(&before.shape) {
                return;
            }
            batch.get(&MOUNT).into_iter().for_each(|mount| profile.mounted(mount.first, &layout));
            for (span, reads) in batch.iter().filter_map(|(range, reads)| Some((layout.span_fetched_by(range)?, reads)))
            {
                profile.read(span, *reads, &layout);
            }
            let others = batch.iter().filter(|(range, _)| layout.span_fetched_by(range).is_none());
            let is_probing = probe.as_ref().is_some_and(|probe| profile.probe_read(others, now, probe));
            is_undecided = profile.conclude(now, &layout) || is_probing;
        };
        let after = self.change_profile(remote.id(), digest, change).await?;
        if after.generation > before.generation {
            let (generation, spans) = (after.generation, after.hot.len());
            info!(repository = %remote, layer = %digest, generation, spans, "learnt what a start reads");
        }
        if probe.is_some() {
            self.recut(remote, digest).await?;
        }
        Ok(Some(is_undecided))
    }
}
