//! Handles hot chunks, which containers read when they start. They are loaded before their first request, and evicted
//! after other chunks.

use std::{ops::Range, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{RepoBlob, chunk::chunk_at, parts::PART};
use crate::tasks;

const RUNS_AT_ONCE: usize = 8;

/// A chunk that was read this recently is not demoted. A node may be pulling its layer in full.
const IN_USE_FOR: Duration = Duration::from_secs(60);

impl RepoBlob {
    /// Replaces all the ranges that starts read, which may be more than [`RepoBlob::mark_hot`] is given.
    pub fn set_start_reads(&self, ranges: impl Iterator<Item = Range<u64>>) {
        *self.blob.hot.lock() = ranges.filter(|range| !range.is_empty()).collect();
    }

    /// Whether starts read any of these bytes. A span may share its last byte with the next, so that one does not count.
    pub fn is_read_by_starts(&self, bytes: &Range<u64>) -> bool {
        bytes.start + 1 < bytes.end && self.blob.hot.lock().overlaps(&(bytes.start..bytes.end - 1))
    }

    /// Whether starts read all the bytes between these offsets.
    pub fn is_all_read_by_starts(&self, from: u64, to: u64) -> bool {
        from >= to || self.blob.hot.lock().gaps(&(from..to)).next().is_none()
    }

    /// Makes the chunks that no start reads the first to be evicted, because nodes get them from elsewhere.
    pub fn demote_cold(&self) {
        let (hot, id) = (self.blob.hot.lock().clone(), &self.blob.id);
        self.blob.file.demote_idle(IN_USE_FOR, |index| !hot.is_empty() && !hot.overlaps(&id.bytes_of(index)));
    }

    /// Replaces the blob's hot ranges. If they have changed, the chunks that the disk lacks are loaded in the given
    /// order.
    pub fn mark_hot(&self, ranges: impl Iterator<Item = Range<u64>>) {
        let within = ranges.filter(|range| !range.is_empty() && range.end <= self.size());
        let mut chunks: Vec<_> = within.flat_map(|range| chunk_at(range.start)..=chunk_at(range.end - 1)).collect();
        chunks.dedup();
        if !self.blob.file.mark_hot(chunks.iter().copied().collect()) {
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
