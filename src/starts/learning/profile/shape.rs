//! Decides when a layer needs a zTOC whose spans are cut to its profile, and with which cuts.

use serde::{Deserialize, Serialize};

use super::Profile;
use crate::{
    oci::Digest,
    soci::{Cuts, Layout},
    starts::learning::ranges::{bridged, length, set_of, total},
};

/// For trials, each coarse span is cut into this many pieces. Each piece adds 32 KiB to the zTOC.
const PIECES: u64 = 8;
/// Smaller spans than this are only a few deflate blocks long, and are not cut.
const SMALLEST_SPAN: u64 = 256 << 10;
/// A layer with this many spans is cut for the sake of thinned checkpoints alone.
const WORTH_THINNING: usize = 8;
/// Each cut is one more zTOC to keep.
const MAX_RECUTS: u32 = 8;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Shape {
    #[default]
    Uniform,
    /// Only the oldest records have this. Its zTOC was announced, so it must stay fetchable, but nodes get uniform spans.
    Probing(Recut, serde_json::Value),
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
    pub fn cut(&self) -> Option<&Recut> {
        if let Shape::Cut(cut) = &self.shape { Some(cut) } else { None }
    }

    /// Returns the cuts of the zTOC to build next, if one is due. `layout` is that of the present one.
    ///
    /// No span is larger than in the uniform zTOC, so a read that the profile lacks is no slower than with no profile.
    pub fn cuts_due(&self, layout: &Layout, span_size: u64) -> Option<Cuts> {
        let is_gzip = layout.is_gzip();
        if !is_gzip || span_size < SMALLEST_SPAN || self.recuts >= MAX_RECUTS || matches!(self.shape, Shape::Fixed) {
            return None;
        }
        let has_pieces = self.cut().is_some_and(|cut| cut.cuts.has_pieces());
        if self.narrowing_trials > 0 {
            let coarse = self.coarse.iter().cloned().collect();
            return (!has_pieces).then(|| Cuts::refining(span_size, coarse, span_size / PIECES, span_size));
        }
        let runs = bridged(&set_of(&self.hot), span_size);
        let fetched: u64 = self.spans(layout).into_iter().map(|span| length(&layout.uncompressed(span))).sum();
        // Spans end only between deflate blocks, so each run brings some more bytes with it however it is cut.
        let (hot, slack) = (total(runs.iter()), runs.len() as u64 * (span_size / 16));
        let is_wasteful = fetched.saturating_sub(hot + slack) > (hot / 16).max(2 * span_size);
        let cuts = Cuts::refining(span_size, runs.into_iter().collect(), span_size, span_size);
        let is_thick = layout.spans() >= WORTH_THINNING && !self.cut().is_some_and(|cut| cut.cuts.is_thin);
        ((is_thick || (hot > 0 && (is_wasteful || has_pieces))) && self.cut().is_none_or(|cut| cut.cuts != cuts))
            .then_some(cuts)
    }

    /// Moves to the zTOC that was built. `built` is `None` if the layer could not be indexed with those cuts.
    pub fn take_shape(&mut self, built: Option<Recut>) {
        if self.cut().map(|cut| cut.ztoc) != built.as_ref().map(|cut| cut.ztoc) || built.is_none() {
            (self.earlier, self.recuts) = (self.cut().map(|cut| cut.ztoc), self.recuts + 1);
        }
        self.shape = built.map_or(Shape::Fixed, Shape::Cut);
    }
}
