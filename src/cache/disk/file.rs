//! One blob's sparse file, `<upstream>/<algorithm>-<hex>-<size>`: a table of the chunks' BLAKE3
//! checksums, padded to a page, and then the blob. An absent chunk is a hole, with zeros in the table.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, File},
    io::{self, IoSliceMut},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{
        OnceLock,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use rustix::{
    buffer::spare_capacity,
    fs::{CWD, FallocateFlags, Mode, OFlags, ResolveFlags, fallocate, openat2},
    io::{ReadWriteFlags, pread, preadv2},
};

use crate::{
    cache::chunk::Chunk,
    oci::{Digest, RepositoryId},
    store::BlobId,
};

const PAGE: u64 = 4096;
const CHECKSUM: usize = blake3::OUT_LEN;
const ABSENT: u64 = 0;
/// Eviction treats a hot chunk as if it had been used this much later. The value is a week, in microseconds.
const HOT_BONUS: u64 = 7 * 86_400_000_000;

pub struct ChunkFile {
    pub path: PathBuf,
    id: BlobId,
    /// A gzip copy is pinned together with this layer, which it is made from.
    pub copy_of: OnceLock<Digest>,
    /// For each chunk, when it was last used, in microseconds.
    used_at: Box<[AtomicU64]>,
    /// The number of chunks present. The lock is held while chunks are added or removed. A read needs no lock, because
    /// it verifies the checksum.
    present: Mutex<usize>,
    hot: Mutex<HashMap<RepositoryId, BTreeSet<usize>>>,
    /// While a pass makes this layer's gzip copy, the chunks before this one rank as demoted. That covers a chunk which
    /// is written or read again just after the pass has used it.
    pub passed: AtomicUsize,
    /// Set while the file holds chunks that are no longer counted, because removing it failed.
    is_leftover: AtomicBool,
}

pub fn blob_at(path: &Path) -> Option<BlobId> {
    let id = BlobId::from_names(path.parent()?.file_name()?.to_str()?, path.file_name()?.to_str()?);
    id.filter(|id| id.size <= crate::upstream::MAX_BLOB)
}

impl ChunkFile {
    pub fn open(root: &Path, id: BlobId) -> Self {
        let path = root.join(id.to_string());
        let mut table = vec![[0; CHECKSUM]; id.chunks()];
        let written_at = File::open(&path).and_then(|file| {
            file.read_exact_at(table.as_flattened_mut(), 0)?;
            file.metadata()?.modified()
        });
        let written_at = written_at.map_or(ABSENT, |time| microseconds(time.min(SystemTime::now())));
        let used_at = table.iter().map(|checksum| if *checksum == [0; CHECKSUM] { ABSENT } else { written_at });
        let present = Mutex::new(used_at.clone().filter(|&time| time != ABSENT).count());
        Self {
            path,
            id,
            copy_of: OnceLock::new(),
            used_at: used_at.map(AtomicU64::new).collect(),
            present,
            hot: Mutex::default(),
            passed: AtomicUsize::new(0),
            is_leftover: false.into(),
        }
    }

    pub fn contains(&self, index: usize) -> bool {
        self.used_at[index].load(Relaxed) != ABSENT
    }

    pub fn is_complete(&self) -> bool {
        (0..self.used_at.len()).rev().all(|index| self.contains(index))
    }

    /// Lists the chunks that are present, each with the time of its last use.
    pub fn chunks(&self) -> impl Iterator<Item = (usize, u64)> {
        self.used_at.iter().map(|time| time.load(Relaxed)).enumerate().filter(|&(_, time)| time != ABSENT)
    }

    /// Lists the chunks that are present, each with its rank. The lowest rank is evicted first.
    pub fn ranked(&self) -> Vec<(usize, u64)> {
        let (hot, passed) = (self.hot_chunks(), self.passed.load(Relaxed));
        let rank = |index, used_at| used_at * u64::from(index >= passed) + HOT_BONUS * u64::from(hot.contains(&index));
        self.chunks().map(|(index, used_at)| (index, rank(index, used_at))).collect()
    }

    fn hot_chunks(&self) -> BTreeSet<usize> {
        self.hot.lock().values().flatten().copied().collect()
    }

    /// Replaces a repository's hot chunks, and returns whether they have changed.
    pub fn mark_hot(&self, repository: &RepositoryId, chunks: BTreeSet<usize>) -> bool {
        let mut hot = self.hot.lock();
        let earlier = hot.remove(repository).unwrap_or_default();
        chunks.difference(&earlier).for_each(|&index| self.touch(index));
        let has_changed = chunks != earlier;
        hot.extend((!chunks.is_empty()).then(|| (repository.clone(), chunks)));
        has_changed
    }

    /// Estimates a chunk's disk usage, on the high side: its length in whole pages, plus one page for the table.
    pub fn cost(&self, index: usize) -> u64 {
        (self.id.length_of(index) as u64).next_multiple_of(PAGE) + PAGE
    }

    pub fn touch(&self, index: usize) {
        self.set_used_at(index, SystemTime::now());
    }

    /// Makes these chunks the first to be evicted, until they are read again.
    pub fn demote(&self, chunks: Range<usize>) {
        chunks.for_each(|index| self.set_used_at(index, UNIX_EPOCH));
    }

    /// Demotes the chunks that `is_cold` picks, unless they are hot or have been used within `idle`.
    pub fn demote_idle(&self, idle: Duration, is_cold: impl Fn(usize) -> bool) {
        let (since, hot) = (microseconds(SystemTime::now() - idle), self.hot_chunks());
        let cold = self.chunks().filter(|&(index, used_at)| used_at < since && !hot.contains(&index) && is_cold(index));
        cold.for_each(|(index, _)| self.set_used_at(index, UNIX_EPOCH));
    }

    /// Demotes every chunk, in a way that lasts through a restart. It blocks.
    pub fn demote_all(&self) {
        self.demote(0..self.used_at.len());
        let _ = File::open(&self.path).and_then(|file| file.set_modified(UNIX_EPOCH));
    }

    fn set_used_at(&self, index: usize, time: SystemTime) {
        let time = microseconds(time);
        let _ = self.used_at[index].fetch_update(Relaxed, Relaxed, |last| (last != ABSENT).then_some(time));
    }

    fn data_offset(&self, index: usize) -> u64 {
        table_offset(self.used_at.len()).next_multiple_of(PAGE) + self.id.bytes_of(index).start
    }

    /// Reads and verifies a chunk. `bytes` must be empty, with a capacity of exactly the chunk's length.
    pub fn read(&self, index: usize, mut bytes: Vec<u8>) -> io::Result<Chunk> {
        let (file, mut checksum) = (File::open(&self.path)?, [0; CHECKSUM]);
        file.read_exact_at(&mut checksum, table_offset(index))?;
        while bytes.len() < bytes.capacity() {
            let offset = self.data_offset(index) + bytes.len() as u64;
            if pread(&file, spare_capacity(&mut bytes), offset)? == 0 {
                break;
            }
        }
        let chunk = Chunk::new(bytes.into());
        if chunk.checksum == checksum { Ok(chunk) } else { Err(io::Error::other("a chunk is damaged")) }
    }

    /// Returns unverified bytes of a chunk, if the kernel has cached both them and the file's path. It never waits for
    /// the disk.
    pub fn read_cached(&self, index: usize, within: Range<usize>) -> Option<Vec<u8>> {
        let file =
            openat2(CWD, &self.path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::CACHED).ok()?;
        let (mut bytes, offset) = (vec![0; within.len()], self.data_offset(index) + within.start as u64);
        let read = preadv2(file, &mut [IoSliceMut::new(&mut bytes)], offset, ReadWriteFlags::NOWAIT).ok()?;
        (read == bytes.len()).then_some(bytes)
    }

    /// Writes a chunk, and returns true if the file did not have it before.
    pub fn write(&self, index: usize, chunk: &Chunk) -> io::Result<bool> {
        let mut present = self.present.lock();
        let open = || File::options().write(true).create(true).truncate(false).open(&self.path);
        let file = open().or_else(|_| fs::create_dir_all(self.path.with_file_name("")).and_then(|()| open()))?;
        file.write_all_at(&chunk.bytes, self.data_offset(index))?;
        file.write_all_at(chunk.checksum.as_bytes(), table_offset(index))?;
        let is_new = self.used_at[index].swap(microseconds(SystemTime::now()), Relaxed) == ABSENT;
        *present += usize::from(is_new);
        Ok(is_new)
    }

    /// Removes a chunk and returns the disk usage that was freed. If a hole cannot be punched, the whole file is
    /// removed.
    pub fn remove(&self, index: usize) -> u64 {
        let mut present = self.present.lock();
        if self.used_at[index].swap(ABSENT, Relaxed) == ABSENT {
            return 0;
        }
        *present -= 1;
        let punch = || {
            let file = File::options().write(true).open(&self.path)?;
            self.punch_hole(&file, index)?;
            file.write_all_at(&[0; CHECKSUM], table_offset(index))
        };
        self.cost(index) + if *present > 0 && punch().is_ok() { 0 } else { self.unlink(&mut present) }
    }

    /// Frees the space of chunks that the table does not list, which a crash leaves when it interrupts a write. Eviction
    /// would never find them. Returns the counted disk usage that was freed, as `remove` does.
    pub fn remove_unlisted(&self) -> u64 {
        let mut present = self.present.lock();
        let counted: u64 = self.chunks().map(|(index, _)| self.cost(index)).sum();
        if !fs::metadata(&self.path).is_ok_and(|file| file.blocks() * 512 > counted) {
            return 0;
        }
        let punch = || {
            let file = File::options().write(true).open(&self.path)?;
            let mut absent = (0..self.used_at.len()).filter(|&index| !self.contains(index));
            absent.try_for_each(|index| self.punch_hole(&file, index))
        };
        if *present > 0 && punch().is_ok() { 0 } else { self.unlink(&mut present) }
    }

    fn punch_hole(&self, file: &File, index: usize) -> io::Result<()> {
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        Ok(fallocate(file, hole, self.data_offset(index), self.cost(index) - PAGE)?)
    }

    pub fn remove_all(&self) -> u64 {
        self.unlink(&mut self.present.lock())
    }

    fn unlink(&self, present: &mut usize) -> u64 {
        *present = 0;
        let dropped = (0..self.used_at.len()).filter(|&index| self.used_at[index].swap(ABSENT, Relaxed) != ABSENT);
        let freed = dropped.map(|index| self.cost(index)).sum();
        let has_failed = fs::remove_file(&self.path).is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
        self.is_leftover.store(has_failed, Relaxed);
        freed
    }

    pub fn is_leftover(&self) -> bool {
        self.is_leftover.load(Relaxed)
    }
}

fn table_offset(index: usize) -> u64 {
    (index * CHECKSUM) as u64
}

fn microseconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64).max(ABSENT + 1)
}
