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
    /// If this is set, the zTOC is a [`Refinement`](super::Refinement) of the uniform one, in which the spans outside
    /// the runs are joined up to this size. Otherwise it is built in a pass of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    widest: Option<u64>,
    /// Whether the checkpoints are thinned. Only a refinement's can be.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_thin: bool,
}

impl From<u64> for Cuts {
    fn from(span_size: u64) -> Self {
        Self { span_size, runs: Vec::new(), fine_size: span_size, widest: None, is_thin: false }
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
        Self { span_size, runs: hot, fine_size, widest: None, is_thin: false }
    }

    /// `span_size` is that of the uniform zTOC.
    pub fn refining(span_size: u64, hot: Vec<Range<u64>>, fine_size: u64, widest: u64) -> Self {
        Self { widest: Some(widest), is_thin: true, ..Self::around(hot, fine_size, span_size) }
    }

    pub fn is_refining(&self) -> bool {
        self.widest.is_some()
    }

    /// Whether the runs are cut into pieces that are smaller than the uniform spans.
    pub fn has_pieces(&self) -> bool {
        self.is_refining() && self.fine_size < self.span_size
    }

    pub(super) fn touches(&self, bytes: &Range<u64>) -> bool {
        self.run_from(bytes.start).is_some_and(|run| run.start < bytes.end)
    }

    /// Whether a span of these bytes would be cut further.
    pub(super) fn divides(&self, span: &Range<u64>) -> bool {
        let is_inside = self.run_from(span.start).is_some_and(|run| run.start <= span.start && span.end <= run.end);
        self.touches(span) && (self.has_pieces() || !is_inside)
    }

    pub(super) fn is_full(&self, length: u64) -> bool {
        self.has_pieces() && length > self.fine_size
    }

    pub(super) fn may_join(&self, bytes: &Range<u64>) -> bool {
        !self.touches(bytes) && self.widest.is_some_and(|widest| bytes.end - bytes.start <= widest)
    }

    pub fn is_uniform(&self) -> bool {
        self.runs.is_empty() && !self.is_thin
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
