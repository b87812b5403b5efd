//! A blob's seal lists the checksums of chunks that together hash to the blob's digest. Its stored form is those
//! checksums in order.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::Mutex;

use super::{Error, blocking, chunk::Chunk};
use crate::{
    oci::{Digest, Hasher},
    store::BlobId,
};

pub struct Seal {
    digest: Digest,
    chunks: usize,
    checksums: OnceLock<Box<[blake3::Hash]>>,
    /// The hashing done so far. All readers of the whole blob share it, so the one that is ahead hashes for the rest.
    frontier: Arc<Mutex<Frontier>>,
}

struct Frontier {
    hasher: Hasher,
    checksums: Vec<blake3::Hash>,
}

pub enum Absorbed {
    Consistent,
    /// The last chunk has been hashed and the digest matches. The caller must store this seal.
    Sealed(Bytes),
    /// The digest is wrong, or the source has given two versions of a chunk.
    Wrong,
}

impl Seal {
    pub fn new(id: &BlobId, stored: Option<&[u8]>) -> Arc<Self> {
        let frontier = Frontier { hasher: id.digest.hasher(), checksums: Vec::new() };
        let seal = Self {
            digest: id.digest,
            chunks: id.chunks(),
            checksums: OnceLock::new(),
            frontier: Arc::new(Mutex::new(frontier)),
        };
        stored.inspect(|stored| seal.adopt(stored));
        Arc::new(seal)
    }

    pub fn adopt(&self, stored: &[u8]) {
        if let (stored, []) = stored.as_chunks()
            && stored.len() == self.chunks
        {
            let _ = self.checksums.set(stored.iter().copied().map(blake3::Hash::from).collect());
        }
    }

    pub fn is_set(&self) -> bool {
        self.checksums.get().is_some()
    }

    /// Returns the stored form, once the blob is sealed.
    pub fn record(&self) -> Option<Bytes> {
        Some(self.checksums.get()?.iter().flat_map(|checksum| *checksum.as_bytes()).collect())
    }

    pub fn admits(&self, index: usize, chunk: &Chunk) -> bool {
        self.checksums.get().is_none_or(|checksums| checksums[index] == chunk.checksum)
    }

    /// The first chunk that has not been hashed.
    pub async fn frontier(&self) -> usize {
        self.frontier.lock().await.checksums.len()
    }

    /// Hashes a reader's next chunk. The reader must have passed in every earlier chunk, or have begun at the frontier.
    pub async fn absorb(self: &Arc<Self>, index: usize, chunk: &Chunk) -> Result<Absorbed, Error> {
        let mut frontier = self.frontier.clone().lock_owned().await;
        if self.is_set() {
            return if self.admits(index, chunk) { Ok(Absorbed::Consistent) } else { Err(Error::WrongChunk) };
        }
        if let Some(&earlier) = frontier.checksums.get(index) {
            let failed_at_the_end = index + 1 == self.chunks;
            return Ok(if earlier != chunk.checksum || failed_at_the_end {
                Absorbed::Wrong
            } else {
                Absorbed::Consistent
            });
        }
        let (seal, chunk) = (self.clone(), chunk.clone());
        blocking(move || {
            frontier.hasher.update(&chunk.bytes);
            frontier.checksums.push(chunk.checksum);
            if frontier.checksums.len() < seal.chunks {
                return Absorbed::Consistent;
            }
            if frontier.hasher.clone().finish() != seal.digest {
                return Absorbed::Wrong;
            }
            seal.checksums.get_or_init(|| std::mem::take(&mut frontier.checksums).into());
            Absorbed::Sealed(seal.record().unwrap_or_default())
        })
        .await
    }
}
