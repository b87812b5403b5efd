//! Gives checked bytes for any range of a blob, and fetches each missing chunk once.
//!
//! A chunk is an aligned mebibyte of a blob. A reader looks for it in memory; else it waits on the
//! chunk's slot, which one task completes from the disk, the bucket or the upstream. That task outlives
//! the reader, and hands bytes over through the slot, so a broken tier costs only speed.
//!
//! A blob is sealed once all its chunks, in order, have hashed to its digest. The seal lists their
//! checksums, and every chunk from any tier is then checked against it. Until then ranges stream as
//! they arrive, but a read of the whole blob holds back the last chunk.

mod blob;
mod disk;
mod favour;
mod fill;
mod link;
mod memory;
mod pages;
mod parts;
mod reader;
mod seal;
mod share;
mod slot;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use self::{
    blob::{BlobId, Blobs},
    disk::Disk,
    link::Links,
    memory::Memory,
    pages::Pages,
};
pub use self::{
    link::{Linked, Wanted, unless_unknown},
    reader::{Priority, Reader},
};
use crate::{
    config::Config,
    flight::Flights,
    store::{self, Store},
    telemetry::metrics,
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
    #[error("too many layers are waiting to be indexed")]
    Busy,
    #[error("{0} is denied by the proxy's operator")]
    Blocked(crate::oci::Digest),
}

impl Error {
    fn is_retryable(&self) -> bool {
        match self {
            Self::Upstream(error) => error.is_retryable(),
            Self::WrongChunk | Self::Abandoned | Self::Busy | Self::Store(store::Error::Bucket(_)) => true,
            Self::Store(_) | Self::WrongDigest | Self::Blocked(_) => false,
        }
    }
}

/// Where a chunk was found, in the order of [`metrics::TIERS`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tier {
    Memory,
    Disk,
    Bucket,
    Upstream,
}

impl Tier {
    pub fn name(self) -> &'static str {
        metrics::TIERS[self as usize]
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
    pages: Pages,
    disk: Arc<Disk>,
    blobs: Blobs,
    links: Links,
    downloads: Arc<Semaphore>,
    uploads: Arc<Semaphore>,
    /// When a fill last gave up waiting for a turn to upload.
    lagged_at: Mutex<Option<Instant>>,
    copies: Flights<BlobId, ()>,
    renew_after: Duration,
    note_use_every: Duration,
}

impl Cache {
    pub fn open(config: &Config, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(config.memory_size),
            pages: Pages::new(config.memory_size),
            disk: Disk::open(&config.cache_dir, config.cache_size, store.clone()),
            store,
            blobs: Blobs::default(),
            links: Links::default(),
            downloads: Arc::new(Semaphore::new(parts::DOWNLOADS)),
            uploads: Arc::new(Semaphore::new(parts::UPLOADS)),
            lagged_at: Mutex::default(),
            copies: Flights::default(),
            renew_after: config.bucket_renew_after,
            note_use_every: config.note_use_every(),
        })
    }

    /// Counts what the folder already holds and evicts to the limit, in the background. Pins must be known by then.
    pub fn survey(&self) {
        self.disk.survey();
    }

    /// The bytes that the memory and the disk hold, and may hold.
    pub fn use_of_tiers(&self) -> [(&'static str, u64, u64); 2] {
        [(Tier::Memory, self.memory.size()), (Tier::Disk, self.disk.size())]
            .map(|(tier, (used, limit))| (tier.name(), used, limit))
    }

    /// Waits until the chunks and records that have arrived are on disk and in the bucket.
    pub async fn flush(&self) {
        self.disk.flush().await;
        let _ = self.uploads.acquire_many(parts::UPLOADS as u32).await;
        self.store.flush().await;
    }
}

/// Runs a short call that blocks. It is not cancelled with its caller.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(call).await.map_err(|_| Error::Abandoned)
}
