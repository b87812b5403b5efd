//! A chunk, and how a blob divides into chunks.

use std::ops::Range;

use bytes::Bytes;

use crate::{
    oci::{Digest, RegistryName},
    store::{BlobId, Key},
};

/// The size of a chunk, which the stored format fixes. It is small enough that a cold read waits for little else, and
/// large enough that bookkeeping is negligible.
pub const CHUNK: u64 = 1 << 20;

#[derive(Clone)]
pub struct Chunk {
    pub bytes: Bytes,
    pub checksum: blake3::Hash,
}

impl Chunk {
    pub fn new(bytes: Bytes) -> Self {
        Self { checksum: blake3::hash(&bytes), bytes }
    }
}

impl BlobId {
    /// Returns `None` for a size above the limit, which a manifest may state although no such blob exists.
    pub fn new(upstream: &RegistryName, digest: Digest, size: u64) -> Option<Self> {
        (size <= crate::upstream::MAX_BLOB).then(|| Self { upstream: upstream.clone(), digest, size })
    }

    pub fn chunks(&self) -> usize {
        self.size.div_ceil(CHUNK) as usize
    }

    pub fn bytes_of(&self, index: usize) -> Range<u64> {
        let start = index as u64 * CHUNK;
        start..self.size.min(start + CHUNK)
    }

    pub fn length_of(&self, index: usize) -> usize {
        let bytes = self.bytes_of(index);
        (bytes.end - bytes.start) as usize
    }

    pub fn seal_key(&self) -> Key {
        Key::Seal(self.upstream.clone(), self.digest, self.size)
    }
}

pub fn chunk_at(offset: u64) -> usize {
    (offset / CHUNK) as usize
}
