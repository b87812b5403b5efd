//! Counts what nodes have done with each image.
//!
//! The counts and the maps of reads belong to this replica, and begin when it starts. Only the note that a layer is
//! being read lazily is stored for the whole region.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Entry,
    clock::Timestamp,
    lru::{Lru, lru},
    oci::{Digest, Manifest, Referrer, RepositoryId},
    soci,
    store::{self, Key, Prefix, Store},
    tasks,
    telemetry::metrics::{METRICS, label},
};

/// The status page draws a layer as this many cells of equal size.
pub const CELLS: u64 = 120;
const MAX_REMEMBERED: u64 = 20_000;
const NOTE_READING_EVERY: Duration = Duration::from_secs(60);
/// A full pull asks for the whole layer, or for ranges of about 16 MB at round offsets. A span is smaller than this.
const SMALLEST_FULL_PULL_RANGE: u64 = 8 << 20;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Starts {
    pub lazy: u64,
    pub full: u64,
    /// The nodes that waited for an index and got none.
    pub gave_up: u64,
    /// The nodes that were told at once that there is no index.
    pub told_none: u64,
}

struct Reads {
    cells: [AtomicBool; CELLS as usize],
    noted_at: AtomicU64,
}

pub struct Traffic {
    store: Arc<Store>,
    starts: Lru<(RepositoryId, Digest), Starts>,
    reads: Lru<(RepositoryId, Digest), Arc<Reads>>,
}

/// Whether a request for this range of a layer is the first request of a full pull.
pub fn begins_full_pull(range: &Range<u64>, size: u64) -> bool {
    range.start == 0 && range.end >= size.min(SMALLEST_FULL_PULL_RANGE)
}

impl Traffic {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, starts: lru(MAX_REMEMBERED).build(), reads: lru(MAX_REMEMBERED).build() })
    }

    pub(super) fn pulled_in_full(&self, repository: &RepositoryId, image: Digest) {
        self.count(repository, image, Some("full"), |starts| starts.full += 1);
    }

    /// Notes a lazy read, unless the range looks like one of the snapshotter's parallel full pull.
    pub(super) fn snapshotter_read(&self, repository: &RepositoryId, layer: Digest, size: u64, range: &Range<u64>) {
        let is_round = [1 << 20, 1_000_000].iter().any(|unit| range.start.is_multiple_of(*unit));
        if is_round && range.end - range.start >= SMALLEST_FULL_PULL_RANGE {
            return;
        }
        let new = || Arc::new(Reads { cells: [const { AtomicBool::new(false) }; _], noted_at: AtomicU64::new(0) });
        let reads = self.reads.get_with((repository.clone(), layer), new);
        let [first, last] = [range.start, range.end - 1].map(|offset| (offset * CELLS / size) as usize);
        reads.cells[first..=last].iter().for_each(|cell| cell.store(true, Relaxed));
        let is_due = |last| (Timestamp(last).age() > NOTE_READING_EVERY).then(|| Timestamp::now().0);
        if reads.noted_at.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
            let (store, key) = (self.store.clone(), Key::Reading(repository.clone(), layer));
            tasks::start_job(
                "the note of a lazy read",
                async move { store.put_best_effort(&key, store::json(&())).await },
            );
        }
    }

    /// Counts a lazy start if the manifest names a v2 index. A snapshotter fetches the manifest to look for one.
    pub fn snapshotter_fetched(&self, repository: &RepositoryId, manifest: &Manifest) {
        if manifest.image().is_some_and(|image| image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            let image = soci::source_of(manifest).unwrap_or(manifest.digest);
            self.count(repository, image, Some("lazy"), |starts| starts.lazy += 1);
        }
    }

    pub(super) fn snapshotter_was_told(
        &self,
        repository: &RepositoryId,
        image: Digest,
        listed: &[Referrer],
        waited: Duration,
    ) {
        let is_lazy = listed.iter().any(|referrer| referrer.is_of_type(soci::INDEX_V1));
        self.count(repository, image, is_lazy.then_some("lazy"), |starts| match (is_lazy, waited.is_zero()) {
            (true, _) => starts.lazy += 1,
            (false, true) => starts.told_none += 1,
            (false, false) => starts.gave_up += 1,
        });
    }

    pub fn starts(&self, repository: &RepositoryId, image: Digest) -> Starts {
        self.starts.get(&(repository.clone(), image)).unwrap_or_default()
    }

    /// Says for each cell of the layer whether a node has read from it lazily. It is empty if no node has read the
    /// layer.
    pub fn map_of_reads(&self, repository: &RepositoryId, layer: Digest) -> Vec<bool> {
        let reads = self.reads.get(&(repository.clone(), layer));
        reads.iter().flat_map(|reads| &reads.cells).map(|cell| cell.load(Relaxed)).collect()
    }

    /// Says for each image when a node last read one of its layers lazily, through any replica, to within a minute.
    pub async fn read_lazily_at(&self, entries: &[Entry]) -> Result<Vec<Option<Timestamp>>, store::Error> {
        let read_at: HashMap<_, _> = self.store.list(&Prefix::Readings).await?.into_iter().collect();
        let of = |entry: &Entry, layer| read_at.get(&Key::Reading(entry.repository_id(), layer)).copied();
        Ok(entries.iter().map(|entry| entry.layers.iter().filter_map(|&layer| of(entry, layer)).max()).collect())
    }

    fn count(
        &self,
        repository: &RepositoryId,
        image: Digest,
        mode: Option<&'static str>,
        count: impl FnOnce(&mut Starts),
    ) {
        mode.into_iter().for_each(|mode| METRICS.starts.add(1, &[label("mode", mode)]));
        self.starts.entry((repository.clone(), image)).and_upsert_with(|earlier| {
            let mut starts = earlier.map(moka::Entry::into_value).unwrap_or_default();
            count(&mut starts);
            starts
        });
    }
}
