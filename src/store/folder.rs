//! The store as files under `records/`, in a cache folder that one process holds at a time.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io::{self, BufWriter, ErrorKind, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::{
        Arc, Once,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use bytes::Bytes;

use super::{Error, Key, Prefix};
use crate::{base::clock::Timestamp, record::envelope};

pub struct Folder {
    records: PathBuf,
    unfinished: PathBuf,
    size: AtomicI64,
    counted: Once,
    _lock: File,
}

impl Folder {
    pub fn open(cache_dir: &Path) -> io::Result<Arc<Self>> {
        // It will hold private images.
        DirBuilder::new().recursive(true).mode(0o700).create(cache_dir)?;
        let lock = File::open(cache_dir)?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => io::Error::other("another soci-proxy is using it"),
            TryLockError::Error(error) => error,
        })?;
        let (records, unfinished) = (cache_dir.join("records"), cache_dir.join("records/_unfinished"));
        let _ = fs::remove_dir_all(&unfinished);
        Ok(Arc::new(Self { records, unfinished, size: AtomicI64::new(0), counted: Once::new(), _lock: lock }))
    }

    pub fn count(&self) {
        self.counted.call_once_force(|_| _ = self.size.fetch_add(size_under(&self.records), Relaxed));
    }

    /// An estimate: low while the first count runs, and high by what was written during it.
    pub fn size(&self) -> u64 {
        self.size.load(Relaxed).max(0) as u64
    }

    pub fn path(&self, key: &Key) -> PathBuf {
        self.records.join(key.to_string())
    }

    pub fn read(&self, key: &Key) -> io::Result<Option<Bytes>> {
        if_present(fs::read(self.path(key)).map(Bytes::from))
    }

    pub fn size_of(&self, key: &Key) -> io::Result<Option<u64>> {
        if_present(fs::metadata(self.path(key)).map(|file| file.len()))
    }

    pub fn read_range(&self, key: &Key, range: Range<u64>) -> io::Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        File::open(self.path(key))?.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes.into())
    }

    /// Fails if a later version has written the file.
    pub fn refuse_newer(&self, key: &Key) -> Result<(), Error> {
        self.read_range(key, 0..envelope::HEADER as u64).map_or(Ok(()), |start| Ok(envelope::refuse_newer(&start)?))
    }

    pub fn write(&self, key: &Key, pieces: &[Bytes], sync: bool) -> io::Result<()> {
        let path = self.path(key);
        let parent = path.parent().unwrap_or(&self.records);
        fs::create_dir_all(parent)?;
        fs::create_dir_all(&self.unfinished)?;
        let mut writer = BufWriter::new(tempfile::NamedTempFile::new_in(&self.unfinished)?);
        pieces.iter().try_for_each(|piece| writer.write_all(piece))?;
        let file = writer.into_inner()?;
        if sync {
            file.as_file().sync_all()?;
        }
        let growth = size_on_disk(file.path()) - size_on_disk(&path);
        file.persist(&path)?;
        self.size.fetch_add(growth, Relaxed);
        if sync { File::open(parent)?.sync_all() } else { Ok(()) }
    }

    pub fn list(&self, under: &Prefix) -> io::Result<Vec<(Key, Timestamp)>> {
        let (mut found, mut folders) = (Vec::new(), vec![self.records.join(under.to_string())]);
        while let Some(folder) = folders.pop() {
            for entry in if_present(fs::read_dir(folder))?.into_iter().flatten() {
                let (path, Some(file)) = entry.and_then(|entry| Ok((entry.path(), if_present(entry.metadata())?)))?
                else {
                    continue;
                };
                if !file.is_dir() {
                    let key = path.strip_prefix(&self.records).ok().and_then(Path::to_str).and_then(Key::from_path);
                    found.extend(key.zip(Some(file.modified()?.into())));
                } else if path != self.unfinished {
                    folders.push(path);
                }
            }
        }
        Ok(found)
    }

    pub fn remove(&self, key: &Key) -> io::Result<()> {
        let path = self.path(key);
        let size = size_on_disk(&path);
        if_present(fs::remove_file(path))?;
        self.size.fetch_sub(size, Relaxed);
        Ok(())
    }
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

fn size_on_disk(path: &Path) -> i64 {
    fs::symlink_metadata(path).map_or(0, |file| file.blocks() as i64 * 512)
}

fn size_under(folder: &Path) -> i64 {
    let size = |entry: fs::DirEntry| match entry.file_type() {
        Ok(kind) if kind.is_dir() => size_under(&entry.path()),
        _ => size_on_disk(&entry.path()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}
