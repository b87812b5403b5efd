//! The disk tier: one file for each blob under `chunks/v1`, and eviction of the chunks that were read
//! longest ago. Nothing is synced, since every read is checked. Any failure is a logged miss.

mod file;

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytesize::ByteSize;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{field::display, warn};

pub use self::file::ChunkFile;
use super::chunk::Chunk;
use crate::{
    config::Config,
    oci::{Digest, RegistryName},
    store::{BlobId, Store},
    telemetry::{
        Throttle,
        metrics::{METRICS, label},
    },
};

/// This many chunks may wait in memory to be written. When that many are waiting, a fill waits too, and after
/// `LONGEST_WAIT_TO_WRITE` it skips the disk.
const PENDING_WRITES: usize = 16;
const LONGEST_WAIT_TO_WRITE: Duration = Duration::from_secs(1);
/// The space to leave free on the file system for zTOCs and records. A small file system keeps a twentieth free.
const RESERVE: u64 = 2 << 30;
/// By default a kubelet removes images and evicts pods once less than 15% of its disk is free.
const KUBELET_RESERVE_SHARE: u64 = 5;

pub struct Disk {
    cache_dir: PathBuf,
    root: PathBuf,
    /// The size limit for the chunks and the store's records together.
    limit: u64,
    is_on_kubelet_disk: bool,
    store: Arc<Store>,
    used: AtomicU64,
    files: Mutex<HashMap<BlobId, Arc<ChunkFile>>>,
    writes: Arc<Semaphore>,
    evicting: Mutex<()>,
    pub pinned: Mutex<HashSet<(RegistryName, Digest)>>,
    complaints: Throttle,
    crowding: Throttle,
}

impl Disk {
    pub fn open(config: &Config, store: Arc<Store>) -> Arc<Self> {
        let (cache_dir, device) = (&config.cache_dir, |path: &Path| fs::metadata(path).ok().map(|own| own.dev()));
        Arc::new(Self {
            cache_dir: cache_dir.into(),
            root: cache_dir.join("chunks/v1"),
            limit: config.cache_size,
            is_on_kubelet_disk: config.kubelet_disk.as_deref().is_some_and(|path| device(path) == device(cache_dir)),
            store,
            used: AtomicU64::new(0),
            files: Mutex::default(),
            writes: Arc::new(Semaphore::new(PENDING_WRITES)),
            evicting: Mutex::default(),
            pinned: Mutex::default(),
            complaints: Throttle::default(),
            crowding: Throttle::default(),
        })
    }

    /// Reads the table of every file in the folder, and then evicts down to the limit. It blocks.
    pub fn survey(&self) {
        let list = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let paths = list(&self.root).flat_map(|upstream| list(&upstream));
        for id in paths.filter_map(|path| file::blob_at(&path)) {
            self.used.fetch_sub(self.file(&id).remove_unlisted(), Relaxed);
        }
        self.store.count();
        self.make_room(0);
    }

    /// Returns the bytes used, including the store's, and the limit.
    pub fn size(&self) -> (u64, u64) {
        (self.used.load(Relaxed) + self.store.size(), self.limit)
    }

    /// Returns the bytes of the store's records, if they take more than half of the limit. A limit of 0 asks for no
    /// chunks at all.
    pub fn crowding_records(&self) -> Option<u64> {
        Some(self.store.size()).filter(|&records| self.limit > 0 && records > self.limit / 2)
    }

    /// Returns the blob's file. The first call for a blob reads its table of checksums from the disk.
    pub fn file(&self, id: &BlobId) -> Arc<ChunkFile> {
        if let Some(file) = self.files.lock().get(id) {
            return file.clone();
        }
        let found = ChunkFile::open(&self.root, id.clone());
        let mut files = self.files.lock();
        if files.len() == files.capacity() {
            files.retain(|_, file| Arc::strong_count(file) > 1 || file.is_leftover() || file.chunks().next().is_some());
        }
        let file = files.entry(id.clone()).or_insert_with(|| {
            self.used.fetch_add(found.chunks().map(|(index, _)| found.cost(index)).sum(), Relaxed);
            Arc::new(found)
        });
        file.clone()
    }

    pub fn read(
        &self,
        file: &ChunkFile,
        index: usize,
        buffer: Vec<u8>,
        admits: impl FnOnce(&Chunk) -> bool,
    ) -> Option<Chunk> {
        let error = match file.read(index, buffer) {
            Ok(chunk) if admits(&chunk) => {
                file.touch(index);
                return Some(chunk);
            }
            Ok(_) => io::Error::other("a chunk does not match the blob's seal"),
            Err(error) => error,
        };
        // A chunk that was evicted during the read is an ordinary miss, and no failure of the disk.
        if file.contains(index) {
            self.complain(file, &error);
            self.remove(file, index);
        }
        None
    }

    pub async fn turn_to_write(&self) -> Option<OwnedSemaphorePermit> {
        tokio::time::timeout(LONGEST_WAIT_TO_WRITE, self.writes.clone().acquire_owned()).await.ok()?.ok()
    }

    pub async fn flush(&self) {
        let _ = self.writes.acquire_many(PENDING_WRITES as u32).await;
    }

    pub fn write(&self, file: &ChunkFile, index: usize, chunk: &Chunk) -> bool {
        let cost = file.cost(index);
        self.used.fetch_add(cost, Relaxed);
        let added = if self.make_room(cost) { file.write(index, chunk) } else { Ok(false) };
        if !added.inspect_err(|error| self.complain(file, error)).unwrap_or(false) {
            self.used.fetch_sub(cost, Relaxed);
        }
        file.contains(index)
    }

    pub fn remove_all(&self, file: &ChunkFile) {
        self.used.fetch_sub(file.remove_all(), Relaxed);
    }

    pub fn remove(&self, file: &ChunkFile, index: usize) {
        self.used.fetch_sub(file.remove(index), Relaxed);
    }

    /// Evicts chunks to make room for `cost`, which `used` already includes. Returns false if it would not fit even
    /// with every other chunk evicted.
    fn make_room(&self, cost: u64) -> bool {
        if let Some(records) = self.crowding_records().filter(|_| self.crowding.allows()) {
            let (records, cache_size) = (display(ByteSize(records)), display(ByteSize(self.limit)));
            warn!(
                records,
                cache_size, "records leave little or no room for layers: raise cache_size, or shorten retention"
            );
        }
        let used = self.used.load(Relaxed);
        let mut room = self.limit.saturating_sub(self.store.size());
        if let Ok(volume) = rustix::fs::statvfs(&self.cache_dir) {
            let size = volume.f_blocks * volume.f_frsize;
            let reserve = if self.is_on_kubelet_disk { size / KUBELET_RESERVE_SHARE } else { RESERVE.min(size / 20) };
            room = room.min((used - cost + volume.f_bavail * volume.f_frsize).saturating_sub(reserve));
        }
        // Other writers go on meanwhile: eviction frees space faster than they fill it.
        if used > room
            && let Some(_evicting) = self.evicting.try_lock()
        {
            while self.evict_to(room - room / 20) && self.used.load(Relaxed) > room {}
        }
        cost <= room
    }

    /// Frees only what is over `target` when it begins. Chunks that arrive meanwhile are not on its list, so making
    /// room for them too would evict pinned and hot chunks in their place. Returns false if there was nothing to evict.
    fn evict_to(&self, target: u64) -> bool {
        let (excess, mut freed) = (self.used.load(Relaxed).saturating_sub(target), 0);
        let pinned = self.pinned.lock().clone();
        let files: Vec<_> = self
            .files
            .lock()
            .iter()
            .map(|(id, file)| {
                let mut names = file.copy_of.get().into_iter().chain([&id.digest]);
                (names.any(|&digest| pinned.contains(&(id.upstream.clone(), digest))), file.clone())
            })
            .collect();
        // A disk that was read-only for a moment has kept these. Nothing else would ever free their space.
        for (_, file) in files.iter().filter(|(_, file)| file.is_leftover()) {
            freed += file.remove_all();
        }
        self.used.fetch_sub(freed, Relaxed);
        let chunks = files.iter().flat_map(|(is_pinned, file)| {
            file.ranked().into_iter().map(move |(index, rank)| ((is_pinned, rank), index, file))
        });
        let mut chunks: Vec<_> = chunks.collect();
        chunks.sort_unstable_by_key(|&(rank, index, _)| (rank, index));
        for (_, index, file) in chunks {
            if freed >= excess {
                break;
            }
            freed += file.cost(index);
            METRICS.evicted.add(file.cost(index), &[label("tier", "disk")]);
            self.remove(file, index);
        }
        freed > 0
    }

    fn complain(&self, file: &ChunkFile, error: &io::Error) {
        if self.complaints.allows() {
            warn!(file = %file.path.display(), %error, "the disk tier failed; carrying on from the upstream");
        }
    }
}
