//! Reads a slice of a chunk straight from the kernel's page cache, for working sets that do not fit in the memory tier.
//!
//! When a chunk from the disk has matched its seal, a CRC is kept for each 16 KiB block of it. A later read then
//! verifies only the blocks that it needs, on the calling thread. A read that fails or would block falls back to
//! loading the whole chunk.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use bytes::Bytes;

use super::{CHUNK, Chunk, blob::Blob, memory::key};
use crate::base::lru::Lru;

const BLOCK: usize = 16 << 10;
/// This covers 32 GiB of large blobs' chunks.
const MEMORY_FOR_SUMS: u64 = 24 << 20;
/// One read in this many loads the whole chunk, so that a chunk that has become popular returns to the memory tier.
const RELOAD_EVERY: u32 = 16;

struct Sums {
    of_blocks: Vec<u32>,
    reads: AtomicU32,
    /// Holding the blob keeps its address, which is in the key, from being reused.
    blob: Arc<Blob>,
}

pub struct Slices {
    sums: Lru<(usize, usize), Arc<Sums>>,
    reloads: bool,
}

impl Slices {
    pub fn new(memory_size: u64) -> Self {
        let weigh = |sums: &Arc<Sums>| 4 * sums.of_blocks.len() as u32 + sums.blob.weight_of_entry();
        let sums = Lru::new(MEMORY_FOR_SUMS).weigher(weigh);
        Self { sums, reloads: memory_size > CHUNK }
    }

    pub fn learn(&self, blob: &Arc<Blob>, index: usize, chunk: &Chunk) {
        if blob.seal.is_set() && blob.seal.admits(index, chunk) {
            self.sums.get_with(key(blob, index), || {
                let of_blocks = chunk.bytes.chunks(BLOCK).map(crc_fast::crc32_iscsi).collect();
                Arc::new(Sums { of_blocks, reads: AtomicU32::new(1), blob: blob.clone() })
            });
        }
    }

    /// `wanted` are offsets in the chunk.
    pub fn read(&self, blob: &Arc<Blob>, index: usize, wanted: &Range<usize>) -> Option<Bytes> {
        let sums = blob.file.contains(index).then(|| self.sums.get(&key(blob, index)))??;
        if self.reloads && sums.reads.fetch_add(1, Relaxed).is_multiple_of(RELOAD_EVERY) {
            return None;
        }
        let (first, end) = (wanted.start / BLOCK, wanted.end.next_multiple_of(BLOCK).min(blob.id.length_of(index)));
        let blocks = blob.file.read_cached(index, first * BLOCK..end)?;
        let is_whole =
            blocks.chunks(BLOCK).zip(&sums.of_blocks[first..]).all(|(block, &sum)| crc_fast::crc32_iscsi(block) == sum);
        is_whole.then(|| Bytes::from(blocks).slice(wanted.start - first * BLOCK..wanted.end - first * BLOCK))
    }
}
