//! Handles hot chunks, which containers read when they start. They are loaded before their first request, and evicted
//! after other chunks. Repositories that share a layer each have their own, and a chunk is kept while any of them has it.

use std::{ops::Range, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use rangemap::RangeSet;

use super::{RepoBlob, chunk::chunk_at, parts::PART};
use crate::base::tasks;

const RUNS_AT_ONCE: usize = 8;

/// A chunk that was read this recently is not demoted. A node may be pulling its layer in full.
const IN_USE_FOR: Duration = Duration::from_secs(60);

impl RepoBlob {
    /// Replaces all the ranges that this repository's starts read, which may be more than [`RepoBlob::mark_hot`] is
    /// given.
    pub fn set_start_reads(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let (own, mut hot) = (RangeSet::from_iter(ranges.filter(|range| !range.is_empty())), self.blob.hot.lock());
        match own.is_empty() {
            true => hot.remove(self.remote.id()),
            false => hot.insert(self.remote.id().clone(), own),
        };
    }

    /// Whether this repository's starts read any of these bytes. A span may share its last byte with the next, so that
    /// one does not count.
    pub fn is_read_by_starts(&self, bytes: &Range<u64>) -> bool {
        let overlaps = |own: &RangeSet<u64>| own.overlaps(&(bytes.start..bytes.end - 1));
        bytes.start + 1 < bytes.end && self.blob.hot.lock().get(self.remote.id()).is_some_and(overlaps)
    }

    /// Whether this repository's starts read all the bytes between these offsets.
    pub fn is_all_read_by_starts(&self, from: u64, to: u64) -> bool {
        let covers = |own: &RangeSet<u64>| own.gaps(&(from..to)).next().is_none();
        from >= to || self.blob.hot.lock().get(self.remote.id()).is_some_and(covers)
    }

    /// Makes the chunks that no start in any repository reads the first to be evicted, because nodes get them from
    /// elsewhere.
    pub fn demote_cold(&self) {
        let hot = RangeSet::from_iter(self.blob.hot.lock().values().flat_map(|own| own.iter().cloned()));
        let is_cold = |index| !hot.is_empty() && !hot.overlaps(&self.blob.id.bytes_of(index));
        self.blob.file.demote_idle(IN_USE_FOR, is_cold);
    }

    /// Replaces this repository's hot ranges of the blob. If they have changed, the chunks that the disk lacks are
    /// loaded in the given order.
    pub fn mark_hot(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let within = ranges.filter(|range| !range.is_empty() && range.end <= self.size());
        let mut chunks: Vec<_> = within.flat_map(|range| chunk_at(range.start)..=chunk_at(range.end - 1)).collect();
        chunks.dedup();
        if !self.blob.file.mark_hot(self.remote.id(), chunks.iter().copied().collect()) {
            return;
        }
        chunks.retain(|&index| !self.blob.file.contains(index));
        let runs = chunks.chunk_by(|one, next| one + 1 == *next && !next.is_multiple_of(PART));
        let (runs, source) = (Vec::from_iter(runs.map(|run| run[0]..run[0] + run.len())), self.clone());
        tasks::start_job("the loading of hot chunks", async move {
            let load = async |run| source.whole_chunks(run).await.map(drop);
            stream::iter(runs).map(load).buffer_unordered(RUNS_AT_ONCE).try_collect::<()>().await
        });
    }
}
