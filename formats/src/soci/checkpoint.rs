//! The checkpoints of a gzip layer, as a zTOC encodes them: a header, and then for each span where it begins and the
//! output before it.

use std::ops::Range;

use bytes::{BufMut, Bytes};

use super::{StoredZtoc, decoder::Decoder, window::WINDOW, ztoc::Compression};

pub const HEADER: usize = 4 + 8;
pub const CHECKPOINT: usize = 8 + 8 + 1 + WINDOW;

pub fn header(count: usize, span_size: u64) -> Bytes {
    [&(count as u32).to_le_bytes()[..], &span_size.to_le_bytes()].concat().into()
}

/// Appends a checkpoint. Its block begins in the top `bits` bits of the byte before `compressed`.
pub fn write(to: &mut Vec<u8>, compressed: u64, uncompressed: u64, bits: u8, window: &[u8]) {
    to.put_u64_le(compressed);
    to.put_u64_le(uncompressed);
    to.put_u8(bits);
    to.put_slice(window);
}

#[derive(Clone)]
pub struct Checkpoint(pub(super) Bytes);

impl Checkpoint {
    pub(super) fn new(compressed: u64, uncompressed: u64, bits: u8, window: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(CHECKPOINT);
        write(&mut bytes, compressed, uncompressed, bits, window);
        Self(bytes.into())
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
    pub fn of(StoredZtoc { spans, archive_size, .. }: &StoredZtoc) -> Option<Self> {
        let all = spans.checkpoints.first().filter(|_| spans.compression == Compression::Gzip)?;
        let count = spans.digests.len();
        (all.len() == HEADER + count * CHECKPOINT && all[..4] == header(count, 0)[..4]).then(|| Self {
            list: all[HEADER..].chunks_exact(CHECKPOINT).map(|own| Checkpoint(all.slice_ref(own))).collect(),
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
