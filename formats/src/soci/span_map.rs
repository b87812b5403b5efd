//! Says which bytes of a layer hold which bytes of its archive, and inflates one span.

use std::{iter, ops::Range};

use bytes::Bytes;

use super::{
    StoredZtoc,
    checkpoint::{Checkpoints, PLACE},
    windows,
    ztoc::Compression,
};
use crate::oci::Digest;

/// A span is held in memory while its digest is checked, so a layer with a larger one is not mounted.
const LARGEST_SPAN: u64 = 256 << 20;
/// A plain span is handed on in pieces of this size, as an inflated one is.
const PIECE: usize = 512 << 10;

pub struct MappedSpan {
    pub compressed: Range<u64>,
    pub uncompressed: Range<u64>,
    /// The digest of the compressed bytes.
    pub digest: Digest,
    /// Whether the span needs no window, because its archive is not compressed.
    pub is_plain: bool,
}

pub struct SpanMap(Vec<MappedSpan>);

/// A span has matched its digest, but does not give the bytes that the zTOC promises.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("a span does not inflate as its zTOC says")]
pub struct DamagedSpan;

impl SpanMap {
    /// `ztoc` comes from an outline. Returns `None` unless its spans cover the archive, in order.
    pub fn new(ztoc: &StoredZtoc, span_size: u64) -> Option<Self> {
        let (digests, layer_size) = (ztoc.spans.digests.iter().copied(), ztoc.spans.layer_size);
        let spans = if ztoc.spans.compression == Compression::None {
            if span_size == 0
                || layer_size.div_ceil(span_size) != digests.len() as u64
                || ztoc.archive_size > layer_size
            {
                return None;
            }
            Vec::from_iter(digests.zip(0..).map(|(digest, nth): (_, u64)| {
                let bytes = nth * span_size..(nth + 1).saturating_mul(span_size).min(layer_size);
                MappedSpan { compressed: bytes.clone(), uncompressed: bytes, digest, is_plain: true }
            }))
        } else {
            let all = Checkpoints::of_length(ztoc, PLACE).filter(Checkpoints::are_in_order)?;
            Vec::from_iter(digests.enumerate().map(|(nth, digest)| MappedSpan {
                compressed: all.compressed(nth),
                uncompressed: all.uncompressed(nth),
                digest,
                is_plain: false,
            }))
        };
        spans.iter().all(|span| span.compressed.end - span.compressed.start <= LARGEST_SPAN).then_some(Self(spans))
    }

    pub fn spans(&self) -> &[MappedSpan] {
        &self.0
    }

    /// The size of the blob that the spans are in.
    pub fn layer_size(&self) -> u64 {
        self.0.last().map_or(0, |span| span.compressed.end)
    }

    /// The spans that hold these bytes of the archive. Returns `None` if there are none, or some lie beyond its end.
    pub fn spans_of(&self, bytes: &Range<u64>) -> Option<Range<usize>> {
        let span_at = |offset| self.0.partition_point(|span| span.uncompressed.end <= offset);
        let last = span_at(bytes.end.checked_sub(1)?);
        (!bytes.is_empty() && last < self.0.len()).then(|| span_at(bytes.start)..last + 1)
    }
}

impl MappedSpan {
    /// Returns the span's uncompressed bytes, piece by piece. `window` is its entry in the list of windows.
    pub fn inflate(&self, window: &[u8], mut input: Bytes) -> impl Iterator<Item = Result<Bytes, DamagedSpan>> + use<> {
        let mut decoder = windows::read(window).filter(|_| !input.is_empty()).map(|own| own.resume(&mut input));
        let (mut left, is_plain) = (self.uncompressed.end - self.uncompressed.start, self.is_plain);
        iter::from_fn(move || {
            let wanted = Some(std::mem::take(&mut left)).filter(|&wanted| wanted > 0)?;
            let piece = match &mut decoder {
                Some(decoder) => decoder.next(&mut input, u64::MAX).map(|stretch| stretch.output),
                None => (is_plain && !input.is_empty()).then(|| input.split_to(PIECE.min(input.len()))),
            };
            let Some(mut piece) = piece else { return Some(Err(DamagedSpan)) };
            piece.truncate(wanted.try_into().unwrap_or(usize::MAX));
            left = wanted - piece.len() as u64;
            Some(Ok(piece))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soci::{
        Builder,
        builder::streams::{mixed, text},
    };

    #[test]
    fn the_spans_give_the_archive_and_a_short_one_gives_an_error() {
        let archive = rig::archive(&[("file", &text(1, 2 << 20))]);
        for layer in [Bytes::from_iter(archive.chunks(300_000).flat_map(mixed)), archive.clone().into()] {
            let mut builder = Builder::new(700_000, 1);
            let _ = builder.push(layer.clone());
            let built = builder.finish().unwrap();
            let outline = StoredZtoc::decode(&built.pieces.concat().into()).unwrap().into_outline().unwrap();
            let map = SpanMap::new(&StoredZtoc::from_outline(&outline).unwrap(), 700_000).unwrap();
            let part = |all: &Bytes, range: &Range<u64>| all.slice(range.start as usize..range.end as usize);
            let places = windows::window_places(&built.windows);
            let inflate = |nth: usize, input| {
                map.spans()[nth]
                    .inflate(&places.get(nth).map(|own| part(&built.windows, own)).unwrap_or_default(), input)
            };
            let pieces =
                map.spans().iter().enumerate().flat_map(|(nth, own)| inflate(nth, part(&layer, &own.compressed)));
            assert!(Vec::from_iter(pieces.map(Result::unwrap)).concat() == archive && map.spans().len() > 2);
            let short = part(&layer, &map.spans()[0].compressed).slice(..1000);
            assert_eq!(inflate(0, short).last(), Some(Err(DamagedSpan)));
        }
    }
}
