//! Narrows a profile down to less than whole spans. Reads show only which spans were needed, so one node is given a
//! probe: an index with no prefetch, whose zTOC has the hot spans cut finely. The final zTOC is cut around the pieces
//! that this node reads.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Profile, Reads};
use crate::{
    clock::Timestamp,
    oci::Digest,
    soci::{Cuts, Layout},
};

/// A probe cuts each hot span into this many pieces. Each piece adds 32 KiB to the zTOC that the node downloads.
const PIECES: u64 = 8;
const SMALLEST_PIECE: u64 = 32 << 10;
/// A layer is probed only if its number of hot spans is in this range. Fewer are not worth two more passes over the
/// layer, and more would make the probe too large.
const WORTHWHILE: Range<usize> = 8..1024;
/// Give up re-cutting the layer after this many probes that showed nothing.
const MAX_PROBES: u32 = 5;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    #[default]
    Uniform,
    Probing(Recut, Box<Profile>),
    Cut(Recut),
    /// The layer could not be re-cut, so it keeps its uniform spans.
    Fixed,
}

/// A further zTOC of the layer, and the cuts that it is built with.
#[derive(Clone, Serialize, Deserialize)]
pub struct Recut {
    pub ztoc: Digest,
    pub size: u64,
    pub cuts: Cuts,
}

impl Profile {
    /// Returns the cuts of the zTOC to build next, if one is due. `uniform` is the layout of the layer's first zTOC.
    pub fn cuts_due(&self, uniform: &Layout, span_size: u64) -> Option<Cuts> {
        match &self.shape {
            Shape::Uniform => {
                let (hot, is_gzip) = (self.hot.len(), uniform.spans() > 0 && uniform.compressed(0).start > 0);
                let is_sparse = WORTHWHILE.contains(&hot) && 4 * hot < 3 * uniform.spans();
                (is_gzip && is_sparse && span_size / PIECES >= SMALLEST_PIECE)
                    .then(|| Cuts::around(self.hot.clone(), span_size / PIECES, span_size))
            }
            // Spans outside the hot ranges are only twice the usual size, because an unexpected read waits for a whole
            // span.
            Shape::Probing(_, seen) if seen.generation > 0 => {
                Some(Cuts::around(self.narrowed(seen), span_size / 2, span_size * 2))
            }
            _ => None,
        }
    }

    /// Moves to the next shape after a build. `built` is `None` if the layer could not be indexed with those cuts.
    pub fn take_shape(&mut self, built: Option<Recut>) {
        self.shape = match (&self.shape, built) {
            (Shape::Uniform, Some(probe)) => Shape::Probing(probe, Box::default()),
            (Shape::Probing(_, seen), Some(cut)) => {
                (self.hot, self.starts) = (self.narrowed(seen), self.starts());
                self.votes.clear();
                self.episode.iter_mut().for_each(|episode| episode.reads.clear());
                Shape::Cut(cut)
            }
            _ => Shape::Fixed,
        };
    }

    /// Replaces each hot span with the pieces of it that the probe's node read. A span that this node did not read
    /// stays whole, because another workload needs it.
    fn narrowed(&self, seen: &Profile) -> Vec<Range<u64>> {
        let pieces = |span: &Range<u64>| {
            let read = Vec::from_iter(seen.hot.iter().filter(|piece| span.contains(&piece.start)).cloned());
            if read.is_empty() { std::iter::once(span.clone()).collect() } else { read }
        };
        self.hot.iter().flat_map(pieces).collect()
    }

    /// The probe, if it is time to give it to another node.
    pub fn probe_due(&self, now: Timestamp) -> Option<&Recut> {
        let Shape::Probing(probe, seen) = &self.shape else { return None };
        let is_out = seen.episode.as_ref().is_some_and(|episode| now.0 <= episode.began.0 + super::EPISODE);
        (seen.generation == 0 && seen.episodes + 1 < MAX_PROBES && !is_out).then_some(probe)
    }

    pub fn probe_given(&mut self, now: Timestamp, probe: &Layout) {
        if let Shape::Probing(_, seen) = &mut self.shape {
            seen.mounted(now, probe);
        }
    }

    /// Records reads of the probe's spans, and returns what [`Profile::conclude`] does for them. Only the probe has
    /// such ranges, so the reads come from a node with no prefetch.
    pub fn probe_read<'a>(
        &mut self,
        reads: impl Iterator<Item = (&'a Range<u64>, &'a Reads)>,
        now: Timestamp,
        layout: &Layout,
    ) -> bool {
        let Shape::Probing(probe, seen) = &mut self.shape else { return false };
        for (span, reads) in reads.filter_map(|(range, reads)| Some((layout.span_fetched_by(range)?, reads))) {
            if probe.cuts.is_fine_at(layout.uncompressed(span).start) && seen.generation == 0 {
                seen.read(span, *reads, layout);
            }
        }
        seen.conclude(now, layout)
    }
}
