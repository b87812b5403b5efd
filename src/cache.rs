//! Gives checked bytes for any range of a blob, and fetches each missing chunk once.
//!
//! A chunk is an aligned mebibyte of a blob. A reader looks for it in memory; else it waits on the
//! chunk's slot, which one task completes from the disk or from the blob's source. That task outlives
//! the reader, and hands bytes over through the slot, so a broken tier costs only speed.
//!
//! A blob is sealed once all its chunks, in order, have hashed to its digest. The seal lists their
//! checksums, and every chunk from any tier is then checked against it. Until then ranges stream as
//! they arrive, but a read of the whole blob holds back the last chunk.

mod blob;
mod disk;
mod fill;
mod link;
mod memory;
mod reader;
mod seal;
mod slot;

use std::{path::Path, sync::Arc};

use bytes::Bytes;

use self::{blob::Blobs, disk::Disk, link::Links, memory::Memory};
pub use self::{
    link::{Linked, Wanted},
    reader::{Priority, Reader},
};
use crate::{
    store::{self, Store},
    upstream,
};

/// Small enough that a cold read waits for little else, large enough that bookkeeping is negligible.
/// Part of the stored format.
const CHUNK: u64 = 1 << 20;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("the blob's content does not match its digest")]
    WrongDigest,
    #[error("a chunk does not match the blob's seal")]
    WrongChunk,
    #[error("the fetch was abandoned")]
    Abandoned,
}

impl Error {
    fn is_retryable(&self) -> bool {
        match self {
            Self::Upstream(error) => error.is_retryable(),
            Self::WrongChunk | Self::Abandoned => true,
            Self::Store(_) | Self::WrongDigest => false,
        }
    }
}

/// Where a chunk was found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Memory,
    Disk,
    Upstream,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Disk => "disk",
            Self::Upstream => "upstream",
        }
    }
}

#[derive(Clone)]
struct Chunk {
    bytes: Bytes,
    checksum: blake3::Hash,
}

impl Chunk {
    fn new(bytes: Bytes) -> Self {
        Self { checksum: blake3::hash(&bytes), bytes }
    }
}

pub struct Cache {
    store: Arc<Store>,
    memory: Memory,
    disk: Arc<Disk>,
    blobs: Blobs,
    links: Links,
}

impl Cache {
    /// Returns at once: what the folder already holds is counted in the background.
    pub fn open(cache_dir: &Path, disk_size: u64, memory_size: u64, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(memory_size),
            disk: Disk::open(cache_dir, disk_size, store.clone()),
            store,
            blobs: Blobs::default(),
            links: Links::default(),
        })
    }

    /// Waits until the chunks that have arrived are on disk.
    pub async fn flush(&self) {
        self.disk.flush().await;
    }
}

/// Runs a short call that blocks. It is not cancelled with its caller.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(call).await.map_err(|_| Error::Abandoned)
}
