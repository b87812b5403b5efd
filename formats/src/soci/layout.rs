//! The positions of a layer's spans. They map a node's range request to uncompressed offsets, and uncompressed offsets
//! to spans.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Holds a pair for each span: the compressed offset of the first byte that a node requests, and the span's
/// uncompressed offset. A final pair holds the compressed and uncompressed end of the last span.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layout(Vec<(u64, u64)>);

impl Layout {
    pub fn push(&mut self, compressed: u64, uncompressed: u64) {
        self.0.push((compressed, uncompressed));
    }

    pub fn spans(&self) -> usize {
        self.0.len().saturating_sub(1)
    }

    pub fn archive_size(&self) -> u64 {
        self.0.last().map_or(0, |end| end.1)
    }

    /// The first span of a gzip layer begins after the gzip header, whereas that of a plain archive begins at zero.
    pub fn is_gzip(&self) -> bool {
        self.spans() > 0 && self.compressed(0).start > 0
    }

    /// The span's range in the compressed layer. If the span shares its last byte with the next span, the range leaves
    /// that byte out.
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
