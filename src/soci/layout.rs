//! Where a layer's spans lie: what turns a node's request into uncompressed offsets, and those into spans.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// For each span, the first byte that a node asks for and the uncompressed offset; then the ends of both.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layout(Vec<(u64, u64)>);

impl Layout {
    pub fn push(&mut self, compressed: u64, uncompressed: u64) {
        self.0.push((compressed, uncompressed));
    }

    pub fn spans(&self) -> usize {
        self.0.len().saturating_sub(1)
    }

    /// It may leave out the last byte, which the next span shares.
    pub fn compressed(&self, span: usize) -> Range<u64> {
        self.0[span].0..self.0[span + 1].0
    }

    pub fn uncompressed(&self, span: usize) -> Range<u64> {
        self.0[span].1..self.0[span + 1].1
    }

    /// The span that a node fetches with exactly this range.
    pub fn span_fetched_by(&self, range: &Range<u64>) -> Option<usize> {
        let span = self.0[..self.spans()].binary_search_by_key(&range.start, |edge| edge.0).ok()?;
        matches!(range.end.checked_sub(self.compressed(span).end), Some(0 | 1)).then_some(span)
    }

    /// The spans that hold any of these uncompressed bytes.
    pub fn spans_of(&self, bytes: &Range<u64>) -> Range<usize> {
        let first = self.0.get(1..).unwrap_or_default().partition_point(|edge| edge.1 <= bytes.start);
        let end = self.0[..self.spans()].partition_point(|edge| edge.1 < bytes.end);
        if bytes.is_empty() { 0..0 } else { first..end.max(first) }
    }
}
