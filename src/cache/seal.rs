//! A blob's seal: the checksums of chunks that together hash to its digest. Stored, it is those
//! checksums in order.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use tokio::sync::Mutex;

use super::{
    Chunk, Error,
    blob::{Blob, BlobId},
    blocking,
};
use crate::oci::Hasher;

pub struct Seal {
    checksums: OnceLock<Box<[blake3::Hash]>>,
    /// Shared by all readers of the whole blob, so that whoever is ahead hashes for the rest.
    frontier: Arc<Mutex<Frontier>>,
}

struct Frontier {
    hasher: Hasher,
    checksums: Vec<blake3::Hash>,
}

pub enum Absorbed {
    Consistent,
    /// That was the last chunk: here is the seal, to be stored.
    Sealed(Bytes),
    /// The digest is wrong, or the source has given two versions of a chunk.
    Wrong,
}

impl Seal {
    pub fn new(id: &BlobId, stored: Option<&[u8]>) -> Self {
        let frontier = Frontier { hasher: id.digest.hasher(), checksums: Vec::new() };
        let seal = Self { checksums: OnceLock::new(), frontier: Arc::new(Mutex::new(frontier)) };
        stored.inspect(|stored| seal.adopt(id, stored));
        seal
    }

    pub fn adopt(&self, id: &BlobId, stored: &[u8]) {
        if let (stored, []) = stored.as_chunks()
            && stored.len() == id.chunks()
        {
            let _ = self.checksums.set(stored.iter().copied().map(blake3::Hash::from).collect());
        }
    }

    pub fn is_set(&self) -> bool {
        self.checksums.get().is_some()
    }

    pub fn admits(&self, index: usize, chunk: &Chunk) -> bool {
        self.checksums.get().is_none_or(|checksums| checksums[index] == chunk.checksum)
    }

    /// The first chunk that has not been hashed.
    pub async fn frontier(&self) -> usize {
        self.frontier.lock().await.checksums.len()
    }
}

/// Takes the next chunk of a reader that has given every earlier one, or that began at the frontier.
pub async fn absorb(blob: &Arc<Blob>, index: usize, chunk: &Chunk) -> Result<Absorbed, Error> {
    let mut frontier = blob.seal.frontier.clone().lock_owned().await;
    if blob.seal.is_set() {
        return if blob.seal.admits(index, chunk) { Ok(Absorbed::Consistent) } else { Err(Error::WrongChunk) };
    }
    if let Some(&earlier) = frontier.checksums.get(index) {
        let failed_at_the_end = index + 1 == blob.id.chunks();
        return Ok(if earlier != chunk.checksum || failed_at_the_end { Absorbed::Wrong } else { Absorbed::Consistent });
    }
    let (blob, chunk) = (blob.clone(), chunk.clone());
    blocking(move || {
        frontier.hasher.update(&chunk.bytes);
        frontier.checksums.push(chunk.checksum);
        if frontier.checksums.len() < blob.id.chunks() {
            return Absorbed::Consistent;
        }
        if frontier.hasher.clone().finish() != blob.id.digest {
            return Absorbed::Wrong;
        }
        let checksums = blob.seal.checksums.get_or_init(|| std::mem::take(&mut frontier.checksums).into());
        Absorbed::Sealed(checksums.iter().flat_map(|checksum| *checksum.as_bytes()).collect())
    })
    .await
}
