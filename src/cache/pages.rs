//! Part of a chunk straight from the kernel's page cache, for working sets that the memory tier cannot hold.
//!
//! When a chunk from the disk has matched its seal, a CRC of each 16 KiB of it is kept. A later read then needs
//! only its own blocks, and no other thread. Whatever fails or would block takes the ordinary way.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use moka::{policy::EvictionPolicy, sync::Cache};

use super::{CHUNK, Chunk, blob::Blob, memory::key};

const BLOCK: usize = 16 << 10;
/// 32 GiB of chunks, for 16 MiB.
const MAX_CHUNKS: u64 = 32 << 10;
/// So that a chunk that has become popular gets back into memory.
const RELOAD_EVERY: u32 = 16;

struct Sums {
    of_blocks: Vec<u32>,
    reads: AtomicU32,
    /// Keeps the key from being reused.
    _blob: Arc<Blob>,
}

pub struct Pages {
    sums: Cache<(usize, usize), Arc<Sums>>,
    reloads: bool,
}

impl Pages {
    pub fn new(memory_size: u64) -> Self {
        let sums = Cache::builder().max_capacity(MAX_CHUNKS).eviction_policy(EvictionPolicy::lru()).build();
        Self { sums, reloads: memory_size > CHUNK }
    }

    pub fn learn(&self, blob: &Arc<Blob>, index: usize, chunk: &Chunk) {
        if blob.seal.is_set() && blob.seal.admits(index, chunk) {
            self.sums.get_with(key(blob, index), || {
                let of_blocks = chunk.bytes.chunks(BLOCK).map(crc_fast::crc32_iscsi).collect();
                Arc::new(Sums { of_blocks, reads: AtomicU32::new(1), _blob: blob.clone() })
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
