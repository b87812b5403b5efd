//! What nodes have done with each image. Counts and maps are this replica's, since its start; that a layer
//! is being read lazily is on record for the region.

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

use super::{Registry, catalog::Entry, recent};
use crate::{
    cache::Linked,
    clock::Timestamp,
    oci::{Digest, Manifest, Referrer},
    soci,
    store::{self, Key},
    telemetry::metrics::{METRICS, label},
    upstream::Remote,
};

/// Of a layer's map.
pub const CELLS: u64 = 120;
const MAX_REMEMBERED: u64 = 20_000;
const NOTE_READING_EVERY: Duration = Duration::from_secs(60);
/// A full pull asks for the whole layer or for parts of 16 MB, at round offsets.
const SMALLEST_PART: u64 = 8 << 20;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Starts {
    pub lazy: u64,
    pub full: u64,
    /// Nodes that waited for an index in vain, and those that were told at once that there is none.
    pub gave_up: u64,
    pub told_none: u64,
}

struct Reads {
    cells: [AtomicBool; CELLS as usize],
    noted_at: AtomicU64,
}

pub struct Traffic {
    starts: moka::sync::Cache<(Remote, Digest), Starts>,
    reads: moka::sync::Cache<(Remote, Digest), Arc<Reads>>,
}

impl Default for Traffic {
    fn default() -> Self {
        Self { starts: recent(MAX_REMEMBERED).build(), reads: recent(MAX_REMEMBERED).build() }
    }
}

impl Traffic {
    fn count(&self, remote: &Remote, image: Digest, mode: Option<&'static str>, count: impl FnOnce(&mut Starts)) {
        mode.into_iter().for_each(|mode| METRICS.starts.add(1, &[label("mode", mode)]));
        self.starts.entry((remote.key(), image)).and_upsert_with(|earlier| {
            let mut starts = earlier.map(moka::Entry::into_value).unwrap_or_default();
            count(&mut starts);
            starts
        });
    }
}

impl Registry {
    /// Notes a request for one range of a blob, or for all of it.
    pub fn observe(&self, remote: &Remote, digest: Digest, blob: &Linked, range: Range<u64>, is_snapshotter: bool) {
        if blob.is_generated() || range.is_empty() {
            return;
        }
        if range.start == 0 && range.end >= blob.size().min(SMALLEST_PART) {
            if let Some(image) = self.pulls.led_by(remote, &digest) {
                self.traffic.count(remote, image, Some("full"), |starts| starts.full += 1);
            }
        } else if is_snapshotter {
            let is_round = [1 << 20, 1_000_000].iter().any(|unit| range.start.is_multiple_of(*unit));
            if range.end - range.start < SMALLEST_PART || !is_round {
                self.note_reading(remote, digest, blob.size(), &range);
            }
            self.indexer.observe(remote, digest, blob, range);
        }
    }

    fn note_reading(&self, remote: &Remote, layer: Digest, size: u64, range: &Range<u64>) {
        let new = || Arc::new(Reads { cells: [const { AtomicBool::new(false) }; _], noted_at: AtomicU64::new(0) });
        let reads = self.traffic.reads.get_with((remote.key(), layer), new);
        let [first, last] = [range.start, range.end - 1].map(|offset| (offset * CELLS / size) as usize);
        reads.cells[first..=last].iter().for_each(|cell| cell.store(true, Relaxed));
        let is_due = |last| (Timestamp(last).age() > NOTE_READING_EVERY).then(|| Timestamp::now().0);
        if reads.noted_at.fetch_update(Relaxed, Relaxed, is_due).is_ok() {
            let (store, key) = (self.store.clone(), Key::reading(remote.registry(), remote.repository(), &layer));
            tokio::spawn(async move { store.remember(&key, store::json(&())).await });
        }
    }

    /// A snapshotter fetches an image's manifest to see whether that names a v2 index.
    pub fn snapshotter_fetched(&self, remote: &Remote, manifest: &Manifest) {
        if manifest.image().is_some_and(|image| image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            let image = soci::source_of(manifest).unwrap_or(manifest.digest);
            self.traffic.count(remote, image, Some("lazy"), |starts| starts.lazy += 1);
        }
    }

    pub(super) fn snapshotter_was_told(&self, remote: &Remote, image: Digest, listed: &[Referrer], waited: Duration) {
        let is_lazy = listed.iter().any(|referrer| referrer.is_of_type(soci::INDEX_V1));
        self.traffic.count(remote, image, is_lazy.then_some("lazy"), |starts| match (is_lazy, waited.is_zero()) {
            (true, _) => starts.lazy += 1,
            (false, true) => starts.told_none += 1,
            (false, false) => starts.gave_up += 1,
        });
    }

    pub fn starts(&self, remote: &Remote, image: Digest) -> Starts {
        self.traffic.starts.get(&(remote.key(), image)).unwrap_or_default()
    }

    /// For each cell of the layer, whether a node has read from it lazily. Empty if none has read at all.
    pub fn map_of_reads(&self, remote: &Remote, layer: Digest) -> Vec<bool> {
        let reads = self.traffic.reads.get(&(remote.key(), layer));
        reads.iter().flat_map(|reads| &reads.cells).map(|cell| cell.load(Relaxed)).collect()
    }

    /// When a node last read one of each image's layers lazily, through any replica, to within a minute.
    pub async fn read_lazily_at(&self, entries: &[Entry]) -> Result<Vec<Option<Timestamp>>, store::Error> {
        let listed = self.store.list(&Key::readings()).await?;
        let read_at: HashMap<_, _> = listed.iter().map(|(key, at)| (key.as_str(), *at)).collect();
        let of = |entry: &Entry, layer| {
            read_at.get(Key::reading(&entry.upstream, &entry.repository, layer).as_str()).copied()
        };
        Ok(entries.iter().map(|entry| entry.layers.iter().filter_map(|layer| of(entry, layer)).max()).collect())
    }
}
