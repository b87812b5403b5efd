//! The memory tier: a size-limited cache of chunks that evicts the least recently used.

use std::sync::Arc;

use super::{Chunk, blob::Blob};
use crate::{
    base::lru::Lru,
    telemetry::metrics::{METRICS, label},
};

/// The key is the blob's address and the chunk's index. An entry holds the blob, so the address cannot be reused.
pub struct Memory(Lru<(usize, usize), (Chunk, Arc<Blob>)>);

impl Memory {
    pub fn new(size: u64) -> Self {
        Self(Lru::new(size).weigher(|(chunk, blob)| chunk.bytes.len() as u32 + blob.weight_of_entry()))
    }

    /// Returns the bytes used and the limit.
    pub fn size(&self) -> (u64, u64) {
        self.0.size()
    }

    pub fn get(&self, blob: &Arc<Blob>, index: usize) -> Option<Chunk> {
        let (chunk, _) = self.0.get(&key(blob, index))?;
        if !blob.seal.admits(index, &chunk) {
            self.remove(blob, index);
            return None;
        }
        Some(chunk)
    }

    pub fn contains(&self, blob: &Arc<Blob>, index: usize) -> bool {
        self.0.contains_key(&key(blob, index))
    }

    pub fn insert(&self, blob: &Arc<Blob>, index: usize, chunk: Chunk) {
        for (evicted, _) in self.0.insert_evicting(key(blob, index), (chunk, blob.clone())) {
            METRICS.evicted.add(evicted.bytes.len() as u64, &[label("tier", "memory")]);
        }
    }

    pub fn remove(&self, blob: &Arc<Blob>, index: usize) {
        self.0.remove(&key(blob, index));
    }
}

pub fn key(blob: &Arc<Blob>, index: usize) -> (usize, usize) {
    (Arc::as_ptr(blob).addr(), index)
}
