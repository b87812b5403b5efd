//! Notes which parts of each layer nodes read lazily.
//!
//! The maps of reads belong to this replica, and begin when it starts. The note that a layer is being read is stored for
//! the whole region.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    base::{clock::Timestamp, lru::Lru, tasks},
    catalog::CatalogEntry,
    oci::{Digest, RepositoryId},
    store::{self, Key, Prefix, Store},
};

/// The status page draws a layer as this many cells of equal size.
pub const CELLS: u64 = 120;
const MAX_REMEMBERED: u64 = 20_000;
const NOTE_READING_EVERY: Duration = Duration::from_secs(60);

struct Reads {
    cells: [AtomicBool; CELLS as usize],
    noted_at: AtomicU64,
}

pub struct LazyReads {
    store: Arc<Store>,
    reads: Lru<(RepositoryId, Digest), Arc<Reads>>,
}

impl LazyReads {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self { store, reads: Lru::new(MAX_REMEMBERED) })
    }

    pub(super) fn note(&self, repository: &RepositoryId, layer: Digest, size: u64, range: &Range<u64>) {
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

    /// Says for each cell of the layer whether a node has read from it lazily. It is empty if no node has read the
    /// layer.
    pub fn map_of_reads(&self, repository: &RepositoryId, layer: Digest) -> Vec<bool> {
        let reads = self.reads.get(&(repository.clone(), layer));
        reads.iter().flat_map(|reads| &reads.cells).map(|cell| cell.load(Relaxed)).collect()
    }

    pub async fn readings(&self) -> Result<Readings, store::Error> {
        Ok(Readings(self.store.list(&Prefix::Readings).await?.into_iter().collect()))
    }
}

/// When each layer was last read lazily, through any replica, to within a minute.
pub struct Readings(HashMap<Key, Timestamp>);

impl Readings {
    pub fn of(&self, entry: &CatalogEntry) -> Option<Timestamp> {
        entry.layers.iter().filter_map(|&layer| self.0.get(&Key::Reading(entry.repository_id(), layer))).max().copied()
    }

    pub fn repositories_within(&self, period: Duration) -> HashSet<RepositoryId> {
        let repository = |(key, at): (&Key, &Timestamp)| match key {
            Key::Reading(repository, _) if at.age() <= period => Some(repository.clone()),
            _ => None,
        };
        self.0.iter().filter_map(repository).collect()
    }
}
