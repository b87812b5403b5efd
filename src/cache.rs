//! Serves verified bytes for any range of a blob, and fetches each missing chunk only once.
//!
//! A chunk is an aligned mebibyte of a blob. A reader looks for it in memory first. Otherwise the reader waits on the
//! chunk's slot, which one task completes from the disk, the bucket or the upstream. That task outlives the reader and
//! passes the bytes through the slot, so a broken tier slows reads down but does not fail them.
//!
//! A blob is sealed once all its chunks, in order, have hashed to its digest. The seal lists their
//! checksums, and every chunk from any tier is then checked against it. Until then ranges stream as
//! they arrive, but a read of the whole blob holds back the last chunk, and a chunk that an earlier request
//! has left in a tier is in `doubt`.

mod blob;
mod chunk;
mod copy;
mod disk;
mod doubt;
mod draft;
mod fill;
mod forms;
mod hot;
mod inventory;
mod link;
mod locate;
mod memory;
mod parts;
mod reader;
mod saturation;
mod seal;
mod slices;
mod slot;
mod upload;
mod whole;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use self::{blob::Blobs, chunk::Chunk, disk::Disk, forms::Gzipped, link::Links, memory::Memory, slices::Slices};
pub use self::{
    chunk::CHUNK,
    draft::Draft,
    forms::Form,
    link::{RepoBlob, Wanted},
    reader::{Priority, Reader, SMALLEST_FULL_PULL_RANGE},
    saturation::Saturation,
    whole::Lifetimes,
};
use crate::{
    base::{
        fault::{Classify, Fault},
        flight::Flights,
        tasks::unblock,
    },
    config::Config,
    store::{self, BlobId, Parts, Store},
    telemetry::metrics,
    upstream,
};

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
    #[error("the layer no longer gives its gzip copy")]
    WrongCopy,
}

impl Error {
    fn is_retryable(&self) -> bool {
        match self {
            Self::Upstream(error) => error.is_retryable(),
            Self::WrongChunk | Self::Abandoned | Self::Store(store::Error::Bucket(_)) => true,
            Self::Store(_) | Self::WrongDigest | Self::WrongCopy => false,
        }
    }
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Upstream(error) => error.fault(),
            Self::Store(error) => error.fault(),
            Self::WrongDigest | Self::WrongChunk | Self::WrongCopy => Fault::WrongContent,
            Self::Abandoned => Fault::Unavailable,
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

pub struct Cache {
    store: Arc<Store>,
    bucket: Option<Parts>,
    memory: Memory,
    slices: Slices,
    disk: Arc<Disk>,
    blobs: Blobs,
    links: Links,
    gzipped: Gzipped,
    downloads: Arc<Semaphore>,
    claims: Arc<Semaphore>,
    uploads: Semaphore,
    /// When a fill last gave up waiting for a turn to claim a part.
    lagged_at: Mutex<Option<Instant>>,
    whole_uploads: Flights<BlobId, Result<(), Error>>,
    lifetimes: Lifetimes,
    copying: Semaphore,
    renew_after: Duration,
    note_use_every: Duration,
}

impl Cache {
    pub fn open(config: &Config, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            memory: Memory::new(config.memory_size),
            slices: Slices::new(config.memory_size),
            disk: Disk::open(config, store.clone()),
            bucket: store.parts(),
            store,
            blobs: Blobs::default(),
            links: Links::default(),
            gzipped: Gzipped::default(),
            downloads: Arc::new(Semaphore::new(parts::DOWNLOADS)),
            claims: Arc::new(Semaphore::new(parts::CLAIMS)),
            uploads: Semaphore::new(parts::UPLOADS),
            lagged_at: Mutex::default(),
            whole_uploads: Flights::default(),
            lifetimes: config.into(),
            copying: Semaphore::new(copy::AT_ONCE),
            renew_after: config.bucket_renew_after,
            note_use_every: config.note_use_every(),
        })
    }

    /// Counts what the folder already holds and evicts down to the limit. The pins must be known by then.
    pub async fn survey(self: Arc<Self>) {
        unblock(move || self.disk.survey()).await;
    }

    /// Returns the name, the bytes used and the limit of the memory tier and of the disk tier.
    pub fn use_of_tiers(&self) -> [(&'static str, u64, u64); 2] {
        [(Tier::Memory, self.memory.size()), (Tier::Disk, self.disk.size())]
            .map(|(tier, (used, limit))| (tier.name(), used, limit))
    }

    /// Returns the bytes of records on the disk, if they take more than half of its limit.
    pub fn crowding_records(&self) -> Option<u64> {
        self.disk.crowding_records()
    }

    /// Waits until the chunks and records that have arrived are on disk and in the bucket.
    pub async fn flush(&self) {
        self.disk.flush().await;
        let _ = self.claims.acquire_many(parts::CLAIMS as u32).await;
        self.store.flush().await;
    }
}

/// Runs a short call that blocks. It is not cancelled with its caller.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(call).await.map_err(|_| Error::Abandoned)
}

#[cfg(test)]
mod tests;
