//! Handles hot chunks, which containers read when they start. They are loaded before their first request, and evicted
//! after other chunks.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{RepoBlob, chunk::chunk_at, parts::PART};
use crate::tasks;

const RUNS_AT_ONCE: usize = 8;

impl RepoBlob {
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
