//! The in-memory state of one blob. All concurrent users of a blob share one [`Blob`].

use std::{
    collections::{HashMap, HashSet},
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::{sync::OnceCell, time::Instant};

use super::{Cache, Error, blocking, disk::ChunkFile, doubt::Doubts, seal::Seal, slot::Slot};
use crate::{base::flight::Flights, oci::RepositoryId, soci::GzipCopy, store::BlobId};

/// The outcome when replicas compete to fetch a part that the bucket lacks.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// Another replica has uploaded the part.
    Arrived,
    /// This replica must fetch the part.
    Ours,
}

pub struct Blob {
    pub id: BlobId,
    pub seal: Arc<Seal>,
    pub doubts: Doubts,
    pub file: Arc<ChunkFile>,
    /// The chunks that are being fetched or loaded. A slot is removed only after its chunk has entered a tier. While
    /// this lock is held, a chunk that has no slot and is in no tier therefore needs fetching.
    pub slots: Mutex<HashMap<usize, Arc<Slot>>>,
    /// Set once the upstream has ignored a range. Fills then take turns at `whole_pass`, as those of a gzip copy do.
    pub ignores_ranges: AtomicBool,
    pub whole_pass: tokio::sync::Mutex<()>,
    /// Parts that this replica is fetching for the region, and those that it is contending for.
    pub claimed: Mutex<HashSet<usize>>,
    pub claims: Flights<usize, Claim>,
    /// The parts for which the bucket has shown another replica's marker or data.
    pub held_elsewhere: Mutex<HashSet<usize>>,
    /// Set while the bucket seems to have nothing of the blob but what this replica has uploaded, which is these parts.
    pub seems_new: AtomicBool,
    pub uploaded: Mutex<HashSet<usize>>,
    /// When the bucket was last asked for a seal.
    pub seal_sought_at: Mutex<Option<Instant>>,
    pub seal_search: Flights<(), ()>,
    pub has_sought_seal: AtomicBool,
    /// The bytes that starts read, in each repository that has learnt any.
    pub hot: Mutex<HashMap<RepositoryId, RangeSet<u64>>>,
    pub is_zstd: OnceLock<bool>,
    pub gzip_copy: OnceLock<GzipCopy>,
    discarded: AtomicBool,
    /// Set once a discarded blob has left every tier.
    dropped: OnceCell<()>,
}

impl Blob {
    /// The memory that this state takes, with its seal, its table of the disk, and the times of unsealed chunks.
    pub fn weight(&self) -> u32 {
        2560 + 96 * self.id.chunks() as u32
    }

    /// The memory that a cache's entry for one chunk takes, with its share of the state that it keeps alive.
    pub fn weight_of_entry(&self) -> u32 {
        384 + self.weight() / self.id.chunks().max(1) as u32
    }

    pub fn is_discarded(&self) -> bool {
        self.discarded.load(Relaxed)
    }

    /// Returns whether a client wants the slot's chunk. A reader starts a slot's task before it marks the slot, and
    /// holds the lock through both steps, so taking the lock here waits for the mark.
    pub fn is_for_client(&self, slot: &Slot) -> bool {
        let _marked = self.slots.lock();
        slot.is_for_client()
    }

    pub fn vacate(&self, index: usize, slot: &Arc<Slot>) {
        let mut slots = self.slots.lock();
        if slots.get(&index).is_some_and(|current| Arc::ptr_eq(current, slot)) {
            slots.remove(&index);
        }
    }
}

#[derive(Default)]
pub struct Blobs(Mutex<HashMap<BlobId, Weak<Blob>>>);

impl Cache {
    pub(super) async fn blob(&self, id: BlobId) -> Result<Arc<Blob>, Error> {
        let live = |blob: &Weak<Blob>| blob.upgrade().filter(|blob| !blob.is_discarded());
        if let Some(blob) = self.blobs.0.lock().get(&id).and_then(live) {
            return Ok(blob);
        }
        let (disk, on_disk, key) = (self.disk.clone(), id.clone(), id.seal_key());
        let (file, seal) = tokio::join!(blocking(move || disk.file(&on_disk)), self.store.get_own_or_miss(&key));

        let mut blobs = self.blobs.0.lock();
        if let Some(blob) = blobs.get(&id).and_then(live) {
            return Ok(blob);
        }
        if blobs.len() == blobs.capacity() {
            blobs.retain(|_, blob| blob.strong_count() > 0);
        }
        let blob = Arc::new(Blob {
            seal: Seal::new(&id, seal.as_deref()),
            id: id.clone(),
            doubts: Doubts::default(),
            file: file?,
            slots: Mutex::default(),
            ignores_ranges: AtomicBool::new(false),
            whole_pass: tokio::sync::Mutex::default(),
            claimed: Mutex::default(),
            claims: Flights::default(),
            held_elsewhere: Mutex::default(),
            seems_new: AtomicBool::new(false),
            uploaded: Mutex::default(),
            seal_sought_at: Mutex::default(),
            seal_search: Flights::default(),
            has_sought_seal: AtomicBool::new(false),
            hot: Mutex::default(),
            is_zstd: OnceLock::new(),
            gzip_copy: OnceLock::new(),
            discarded: AtomicBool::new(false),
            dropped: OnceCell::new(),
        });
        blobs.insert(id, Arc::downgrade(&blob));
        Ok(blob)
    }

    /// Drops every chunk, since a wrong digest does not tell which is bad. Every caller waits until they are gone.
    pub(super) async fn discard(&self, blob: &Arc<Blob>) {
        blob.discarded.store(true, Relaxed);
        let drop_all = async || {
            let _ = self.empty(blob).await;
            let _ = self.drop_parts(&blob.id.upstream, blob.id.digest, blob.id.size).await;
        };
        blob.dropped.get_or_init(|| Box::pin(drop_all())).await;
    }

    pub(super) async fn empty(&self, blob: &Arc<Blob>) -> Result<(), Error> {
        blob.uploaded.lock().clear();
        (0..blob.id.chunks()).for_each(|index| self.memory.remove(blob, index));
        let (disk, file) = (self.disk.clone(), blob.file.clone());
        blocking(move || disk.remove_all(&file)).await
    }
}
