//! Gathers the snapshotters' reads of each layer, and adds them to its profile in the store every few seconds.

use std::{
    collections::{HashMap, hash_map::Entry},
    mem,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tracing::info;

use super::{
    Indexer,
    profile::{Profile, Reads, Shape},
};
use crate::{
    cache::{Error, Linked},
    clock::Timestamp,
    oci::Digest,
    upstream::Remote,
};

/// What a snapshotter asks for first, when it mounts a layer.
const MOUNT: Range<u64> = 0..2;
const RECORD_EVERY: Duration = Duration::from_secs(2);
/// A layer with nothing to learn is looked at again after this.
const IGNORED_FOR: Duration = Duration::from_secs(60);
/// Further layers, and further ranges in one batch, go unnoticed.
const MAX_LAYERS: usize = 1024;
const MAX_RANGES: usize = 4096;

type Name = (Remote, Digest);

/// A layer is in it for as long as its task runs.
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

impl Indexer {
    /// Notes a snapshotter's request for one range of a layer.
    pub fn observe(self: &Arc<Self>, remote: &Remote, digest: Digest, layer: &Linked, range: Range<u64>) {
        let mut watches = self.watches.0.lock();
        let has_room = watches.len() < MAX_LAYERS;
        let watch = match watches.entry((remote.key(), digest)) {
            Entry::Occupied(watch) => watch.into_mut(),
            Entry::Vacant(place) if has_room => {
                tokio::spawn(self.clone().watch(place.key().clone(), layer.clone()));
                place.insert(Watch::default())
            }
            Entry::Vacant(_) => return,
        };
        if watch.ignored_until.is_none() && watch.batch.len() < MAX_RANGES {
            let read = Reads::at(Timestamp::now(), 1);
            watch.batch.entry(range).and_modify(|reads| reads.add(read)).or_insert(read);
        }
    }

    async fn watch(self: Arc<Self>, name: Name, layer: Linked) {
        let (mut is_undecided, mut is_first) = (false, true);
        loop {
            let batch = {
                let mut watches = self.watches.0.lock();
                let Some(watch) = watches.get_mut(&name) else { return };
                let is_ignored = watch.ignored_until.is_some_and(|until| Instant::now() < until);
                // Reads wait for their mount to be on record, which another replica may have seen.
                let waits = mem::take(&mut is_first) && !watch.batch.contains_key(&MOUNT);
                if !is_ignored && !is_undecided && watch.batch.is_empty() {
                    watches.remove(&name);
                    return;
                }
                (!is_ignored).then(|| if waits { HashMap::new() } else { mem::take(&mut watch.batch) })
            };
            if let Some(batch) = batch {
                let learnt = self.learn(&name, &layer, &batch).await.ok().flatten();
                is_undecided = learnt == Some(true);
                if let (None, Some(watch)) = (learnt, self.watches.0.lock().get_mut(&name)) {
                    *watch = Watch { ignored_until: Some(Instant::now() + IGNORED_FOR), ..Watch::default() };
                }
            }
            sleep(RECORD_EVERY).await;
        }
    }

    /// `None` if there is nothing to learn; else whether a generation may become due with no further read.
    async fn learn(
        self: &Arc<Self>,
        (remote, digest): &Name,
        layer: &Linked,
        batch: &HashMap<Range<u64>, Reads>,
    ) -> Result<Option<bool>, Error> {
        let budget = self.rules.of(remote.registry(), remote.repository()).prefetch_size;
        if budget == 0 {
            return Ok(None);
        }
        let before = self.profile(remote, *digest).await?;
        let (layout, probe) = match &before.shape {
            Shape::Cut(cut) => (self.layout(remote, cut.ztoc).await?, None),
            Shape::Probing(probe, _) => {
                (self.uniform_layout(remote, *digest).await?, self.layout(remote, probe.ztoc).await?)
            }
            Shape::Uniform | Shape::Fixed => (self.uniform_layout(remote, *digest).await?, None),
        };
        let Some(layout) = layout else { return Ok(None) };
        let hot = super::prefetch::within(budget, before.spans(&layout), &layout);
        layer.favour(hot.into_iter().map(|span| layout.compressed(span)));
        if before.is_settled() && probe.is_none() {
            return Ok(None);
        }
        let (now, mut is_undecided) = (Timestamp::now(), true);
        let change = |profile: &mut Profile| {
            // Else another replica has moved it on to spans that these reads are not of.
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
        let after = self.change_profile(remote, *digest, change).await?;
        if after.generation > before.generation {
            let (generation, spans) = (after.generation, after.hot.len());
            info!(repository = %remote, layer = %digest, generation, spans, "learnt what a start reads");
        }
        if probe.is_some() {
            self.recut(remote, *digest).await?;
        }
        Ok(Some(is_undecided))
    }
}
