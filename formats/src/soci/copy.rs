//! Makes the gzip copy of a zstd layer, which holds the same archive in a form that the snapshotter can read lazily.
//!
//! A lost copy must be made again byte for byte, by any later release. So the encoder is our own, and this recipe is a
//! released format: a change to its output needs a new recipe beside this one.
//!
//! A copy is one gzip member. The archive is cut into segments, which are encoded independently, so the output does not
//! depend on the number of threads.

mod block;
mod huffman;
mod matches;

use std::{collections::VecDeque, mem, ops::ControlFlow};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{DCtx, DParameter, InBuffer, OutBuffer, zstd_sys::ZSTD_ErrorCode};

use super::{
    Unindexable,
    decoder::{Inflated, Landmark, Mark},
    gzip::MAX_EXPANSION,
    pool::{Pool, PoolTurn, Promise},
    usage::Counter,
};
use crate::oci::Digest;

/// The header has no name and no time, and its operating system is "unknown".
pub const GZIP_HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
/// An empty stored block that is marked as the last.
const LAST_BLOCK: [u8; 5] = [1, 0, 0, 0xff, 0xff];
const SEGMENT: usize = 1 << 20;

/// The decoder holds a frame's window in memory. The limit is 128 MiB, which `zstd --long` and level 22 use.
const MAX_WINDOW_LOG: u32 = 27;
/// This much of an archive may have any ratio to its layer. It is less than for gzip, because zstd expands up to 30,000 times.
const ANY_EXPANSION: u64 = 512 << 20;
/// gzip cannot use repetitions that lie far apart. A copy may be this many times as large as its layer, plus `ANY_GROWTH`.
const MAX_GROWTH: u64 = 4;
const ANY_GROWTH: u64 = 256 << 20;
/// This many threads encode as fast as one thread decodes.
const MAX_THREADS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GzipCopy {
    pub digest: Digest,
    pub size: u64,
}

/// Whether a layer that begins with these bytes is compressed with zstd. Its first frame may be a skippable one.
pub fn has_zstd_magic(head: &[u8]) -> bool {
    matches!(head, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

/// Why a [`Copier`] has stopped. `None` means that the receiver of its output wants no more.
pub type Halt = Option<Unindexable>;

/// Decodes a layer on the caller's thread, and encodes it on helper threads.
pub struct Copier {
    zstd: DCtx<'static>,
    is_between_frames: bool,
    layer_size: u64,
    consumed: u64,
    /// The bytes of the archive that have been decoded, and those of the copy that have been passed on.
    produced: u64,
    written: u64,
    crc: crc_fast::Digest,
    segment: Vec<u8>,
    /// The stretches of the copy that have not been passed on, in order.
    pending: VecDeque<Promise<Inflated>>,
    threads: usize,
    pool: Pool,
}

impl Copier {
    pub fn new(layer_size: u64) -> Self {
        Self::timed(layer_size, Counter::default())
    }

    pub(super) fn timed(layer_size: u64, helpers: Counter) -> Self {
        let mut zstd = DCtx::create();
        zstd.set_parameter(DParameter::WindowLogMax(MAX_WINDOW_LOG)).expect("zstd allows this limit");
        Self {
            zstd,
            is_between_frames: true,
            layer_size,
            consumed: 0,
            produced: 0,
            written: 0,
            crc: crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc),
            segment: Vec::with_capacity(SEGMENT),
            pending: [framing(GZIP_HEADER.into(), Vec::new())].into(),
            threads: 1,
            pool: Pool::new(helpers),
        }
    }

    /// Copies a whole layer, and hands the copy to `write` piece by piece.
    pub fn run(
        mut self,
        layer: impl IntoIterator<Item = Bytes>,
        threads: usize,
        mut write: impl FnMut(Bytes) -> ControlFlow<()>,
    ) -> Result<(), Halt> {
        let emit = &mut |stretch: Inflated| write(stretch.input);
        layer.into_iter().try_for_each(|piece| self.push(&piece, threads, emit))?;
        self.finish(emit)
    }

    pub(super) fn push(&mut self, input: &[u8], threads: usize, emit: Emit<'_>) -> Result<(), Halt> {
        self.threads = threads.clamp(1, MAX_THREADS);
        let mut input = InBuffer::around(input);
        loop {
            let (read, filled) = (input.pos(), self.segment.len());
            let hint = self.zstd.decompress_stream(&mut OutBuffer::around_pos(&mut self.segment, filled), &mut input);
            let hint = hint.map_err(|code| self.refusal(code))?;
            if input.pos() > read || self.segment.len() > filled {
                self.is_between_frames = hint == 0;
            }
            self.consumed += (input.pos() - read) as u64;
            if self.segment.len() == SEGMENT {
                self.encode_segment()?;
                self.pass_on(2 * self.threads, emit)?;
            } else if input.pos() == input.src.len() {
                return Ok(());
            }
        }
    }

    pub(super) fn finish(mut self, emit: Emit<'_>) -> Result<(), Halt> {
        if !self.is_between_frames {
            return Err(Some(Unindexable::ZstdFrame(self.consumed)));
        }
        if !self.segment.is_empty() {
            self.encode_segment()?;
        }
        let (crc, size) = (self.crc.finalize() as u32, self.produced as u32);
        let end = [&LAST_BLOCK[..], &crc.to_le_bytes(), &size.to_le_bytes()].concat();
        let marks = [(0, Landmark::Block { bits: 0 }), (end.len(), Landmark::EndOfMember { crc, size })];
        self.pending.push_back(framing(end, marks.map(|(input, landmark)| Mark { input, output: 0, landmark }).into()));
        self.pass_on(0, emit)
    }

    fn encode_segment(&mut self) -> Result<(), Halt> {
        let segment = Bytes::from(mem::replace(&mut self.segment, Vec::with_capacity(SEGMENT)));
        self.produced += segment.len() as u64;
        if self.produced > ANY_EXPANSION + MAX_EXPANSION * self.layer_size {
            return Err(Some(Unindexable::Expands));
        }
        self.crc.update(&segment);
        self.pending.push_back(self.pool.run(self.threads, PoolTurn::Last, || block::encode(segment)));
        Ok(())
    }

    /// Passes stretches on until no more than `most` are pending.
    fn pass_on(&mut self, most: usize, emit: Emit<'_>) -> Result<(), Halt> {
        for stretch in self.pending.drain(..self.pending.len().saturating_sub(most)).map(Promise::wait) {
            self.written += stretch.input.len() as u64;
            if self.written > ANY_GROWTH + MAX_GROWTH * self.layer_size {
                return Err(Some(Unindexable::CopyTooLarge));
            }
            emit(stretch).continue_value().ok_or(None)?;
        }
        Ok(())
    }

    fn refusal(&self, code: usize) -> Unindexable {
        let is = |error: ZSTD_ErrorCode| code.wrapping_neg() == error as usize;
        if is(ZSTD_ErrorCode::ZSTD_error_frameParameter_windowTooLarge) {
            Unindexable::ZstdWindow
        } else if is(ZSTD_ErrorCode::ZSTD_error_dictionary_wrong) {
            Unindexable::ZstdDictionary
        } else {
            Unindexable::ZstdFrame(self.consumed)
        }
    }
}

/// Takes a stretch of the copy, with the bytes of the archive that it holds.
type Emit<'a> = &'a mut dyn FnMut(Inflated) -> ControlFlow<()>;

/// A stretch of the copy that holds nothing of the archive.
fn framing(bytes: Vec<u8>, marks: Vec<Mark>) -> Promise<Inflated> {
    Promise::Kept(Inflated { input: bytes.into(), output: Bytes::new(), marks, ends_in_damage: false })
}

#[cfg(test)]
mod tests;
