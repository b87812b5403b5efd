//! The checkpoints of a gzip layer, as a zTOC encodes them: a header, and then for each span where it begins and the
//! output before it.

use std::ops::Range;

use bytes::Bytes;

use super::{StoredZtoc, decoder::Decoder, window::WINDOW, ztoc::Compression};

pub const HEADER: usize = 4 + 8;
/// The length of a checkpoint without its window, as an outline has it.
pub const PLACE: usize = 8 + 8 + 1;
pub const CHECKPOINT: usize = PLACE + WINDOW;

pub fn header(count: usize, span_size: u64) -> Bytes {
    [&(count as u32).to_le_bytes()[..], &span_size.to_le_bytes()].concat().into()
}

#[derive(Clone)]
pub struct Checkpoint(pub(super) Bytes);

impl Checkpoint {
    /// The block begins in the top `bits` bits of the byte before `compressed`.
    pub(super) fn new(compressed: u64, uncompressed: u64, bits: u8, window: &[u8]) -> Self {
        Self([&compressed.to_le_bytes()[..], &uncompressed.to_le_bytes(), &[bits], window].concat().into())
    }

    fn number(&self, at: usize) -> u64 {
        self.0[at..].first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }

    pub(super) fn compressed(&self) -> u64 {
        self.number(0)
    }

    pub(super) fn uncompressed(&self) -> u64 {
        self.number(8)
    }

    pub(super) fn bits(&self) -> u8 {
        self.0[16]
    }

    pub(super) fn window(&self) -> &[u8] {
        &self.0[CHECKPOINT - WINDOW..]
    }

    /// Starts to inflate here. `input` begins with the span's first byte, which is taken off if two spans share it.
    pub(super) fn resume(&self, input: &mut Bytes) -> Decoder {
        let shared = input.split_to((self.bits() != 0).into());
        Decoder::resume(self.compressed(), self.window(), self.bits(), shared.first().map_or(0, |&own| own))
    }
}

/// The checkpoints of one layer, and the ends of its last span.
pub struct Checkpoints {
    pub list: Vec<Checkpoint>,
    pub layer_size: u64,
    pub archive_size: u64,
}

impl Checkpoints {
    /// Returns `None` unless the layer is gzip-compressed, and has one checkpoint for each span.
    pub fn of(ztoc: &StoredZtoc) -> Option<Self> {
        Self::of_length(ztoc, CHECKPOINT)
    }

    pub fn of_length(StoredZtoc { spans, archive_size, .. }: &StoredZtoc, length: usize) -> Option<Self> {
        let all = spans.checkpoints.first().filter(|_| spans.compression == Compression::Gzip)?;
        let count = spans.digests.len();
        (all.len() == HEADER + count * length && all[..4] == header(count, 0)[..4]).then(|| Self {
            list: all[HEADER..].chunks_exact(length).map(|own| Checkpoint(all.slice_ref(own))).collect(),
            layer_size: spans.layer_size,
            archive_size: *archive_size,
        })
    }

    /// Whether the spans follow each other, from the start of the archive to its end.
    pub fn are_in_order(&self) -> bool {
        let (Some(first), Some(last)) = (self.list.first(), self.list.last()) else { return false };
        (first.compressed() > 0 && first.uncompressed() == 0)
            && (last.compressed() < self.layer_size && last.uncompressed() <= self.archive_size)
            && self.list.iter().all(|own| own.bits() < 8)
            && self.list.is_sorted_by(|one, next| {
                one.compressed() < next.compressed() && one.uncompressed() < next.uncompressed()
            })
    }

    /// The bytes of the layer that a span needs.
    pub fn compressed(&self, span: usize) -> Range<u64> {
        let (own, next) = (&self.list[span], self.list.get(span + 1));
        own.compressed() - u64::from(own.bits() != 0)..next.map_or(self.layer_size, Checkpoint::compressed)
    }

    pub fn uncompressed(&self, span: usize) -> Range<u64> {
        self.list[span].uncompressed()..self.list.get(span + 1).map_or(self.archive_size, Checkpoint::uncompressed)
    }
}
