//! Says which bytes of a layer hold which bytes of its archive, and inflates one span.
//!
//! The map leaves the checkpoints' windows in the zTOC, where they take 8 MiB for each GiB of files.

use std::{iter, ops::Range};

use bytes::Bytes;

use super::{
    StoredZtoc,
    checkpoint::{CHECKPOINT, Checkpoint, Checkpoints},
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
    /// Where the span's checkpoint lies in the zTOC. It is empty for a plain archive.
    pub checkpoint: Range<u64>,
}

pub struct SpanMap(Vec<MappedSpan>);

/// A span has matched its digest, but does not give the bytes that the zTOC promises.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("a span does not inflate as its zTOC says")]
pub struct DamagedSpan;

impl SpanMap {
    /// `ztoc` was decoded from `encoded`. Returns `None` unless its spans cover the archive, in order.
    pub fn new(ztoc: &StoredZtoc, encoded: &Bytes, span_size: u64) -> Option<Self> {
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
                MappedSpan { compressed: bytes.clone(), uncompressed: bytes, digest, checkpoint: 0..0 }
            }))
        } else {
            let all = Checkpoints::of(ztoc).filter(Checkpoints::are_in_order)?;
            Vec::from_iter(digests.enumerate().map(|(nth, digest)| {
                let at = encoded.element_offset(&all.list[nth].0[0]).expect("it is a slice of the zTOC") as u64;
                let checkpoint = at..at + CHECKPOINT as u64;
                MappedSpan { compressed: all.compressed(nth), uncompressed: all.uncompressed(nth), digest, checkpoint }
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

    /// The span that holds this byte of the archive.
    pub fn span_at(&self, offset: u64) -> Option<usize> {
        Some(self.0.partition_point(|span| span.uncompressed.end <= offset)).filter(|&span| span < self.0.len())
    }
}

impl MappedSpan {
    /// Returns the span's uncompressed bytes, piece by piece. The arguments hold the bytes that its ranges name.
    pub fn inflate(
        &self,
        checkpoint: Bytes,
        mut input: Bytes,
    ) -> impl Iterator<Item = Result<Bytes, DamagedSpan>> + use<> {
        let is_whole = checkpoint.len() == CHECKPOINT && Checkpoint(checkpoint.clone()).bits() < 8 && !input.is_empty();
        let mut decoder = is_whole.then(|| Checkpoint(checkpoint).resume(&mut input));
        let (mut left, is_plain) = (self.uncompressed.end - self.uncompressed.start, self.checkpoint.is_empty());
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
            let encoded: Bytes = builder.finish().unwrap().pieces.concat().into();
            let map = SpanMap::new(&StoredZtoc::decode(&encoded).unwrap(), &encoded, 700_000).unwrap();
            let part = |all: &Bytes, range: &Range<u64>| all.slice(range.start as usize..range.end as usize);
            let inflate = |span: &MappedSpan, input| span.inflate(part(&encoded, &span.checkpoint), input);
            let pieces = map.spans().iter().flat_map(|span| inflate(span, part(&layer, &span.compressed)));
            assert!(Vec::from_iter(pieces.map(Result::unwrap)).concat() == archive && map.spans().len() > 2);
            let first = &map.spans()[0];
            assert_eq!(inflate(first, part(&layer, &first.compressed).slice(..1000)).last(), Some(Err(DamagedSpan)));
        }
    }
}
