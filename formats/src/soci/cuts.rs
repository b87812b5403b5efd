//! The rule that decides where a gzip layer's spans end. The spans of an uncompressed tar all have the same size.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// How to cut a layer into spans. All sizes and offsets are in uncompressed bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cuts {
    pub span_size: u64,
    /// The ranges to cut finely, sorted and disjoint. A span ends at each edge of a range, and spans inside a range use
    /// `fine_size`.
    runs: Vec<Range<u64>>,
    fine_size: u64,
}

impl From<u64> for Cuts {
    fn from(span_size: u64) -> Self {
        Self { span_size, runs: Vec::new(), fine_size: span_size }
    }
}

impl Cuts {
    pub fn around(mut hot: Vec<Range<u64>>, fine_size: u64, span_size: u64) -> Self {
        hot.sort_by_key(|run| run.start);
        hot.dedup_by(|next, run| {
            next.start <= run.end && {
                run.end = run.end.max(next.end);
                true
            }
        });
        Self { span_size, runs: hot, fine_size }
    }

    pub fn is_uniform(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn is_fine_at(&self, offset: u64) -> bool {
        self.run_from(offset).is_some_and(|run| run.start <= offset)
    }

    fn run_from(&self, offset: u64) -> Option<&Range<u64>> {
        self.runs.get(self.runs.partition_point(|run| run.end <= offset))
    }

    /// Whether the span that begins at `start` should end at the deflate block boundary `at`.
    pub fn ends(&self, start: u64, at: u64) -> bool {
        match self.run_from(start) {
            Some(run) if run.start <= start => at >= run.end || at - start > self.fine_size,
            next => next.is_some_and(|run| at >= run.start) || at - start > self.span_size,
        }
    }
}
