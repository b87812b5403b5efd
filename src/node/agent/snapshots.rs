//! The snapshots and their records. Every call that changes one blocks.
//!
//! A snapshot is a numbered folder. It exists from the moment that its record does, and a record is replaced atomically,
//! so a power cut leaves at worst a folder without one. Its files are in `fs`, which is a symbolic link to a mount while
//! the layer is lazy.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Write},
    iter,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use prost::Message;
use tonic::Code;
use tracing::{error, warn};

use crate::node::{
    Doing, Error,
    containerd::messages::{COMMITTED, Labels, Snapshot, SnapshotUsage, Time},
    host::state::{DataFolder, entries, unless_gone},
};

const RECORD: &str = "record";
pub const FILES: &str = "fs";

/// A stored record. Its fields' numbers are a released format.
#[derive(Clone, PartialEq, Message)]
pub struct SnapshotRecord {
    #[prost(message, required, tag = 1)]
    pub info: Snapshot,
    /// For a lazy layer this is what it will take, because containerd asks only once.
    #[prost(message, required, tag = 2)]
    pub usage: SnapshotUsage,
    /// Whether a layer below was lazy when this snapshot was made.
    #[prost(bool, tag = 3)]
    pub began_lazily: bool,
    #[prost(uint64, tag = 4)]
    pub id: u64,
}

pub struct SnapshotRecords {
    folder: PathBuf,
    state: Mutex<RecordsState>,
}

#[derive(Default)]
struct RecordsState {
    by_name: HashMap<String, SnapshotRecord>,
    /// The folders that have no record, and must not be deleted.
    drafts: HashSet<u64>,
    last_id: u64,
}

/// The folder of a snapshot that has no record yet.
pub struct SnapshotDraft {
    pub id: u64,
    pub folder: PathBuf,
    records: Arc<SnapshotRecords>,
}

impl Drop for SnapshotDraft {
    fn drop(&mut self) {
        self.records.state.lock().drafts.remove(&self.id);
    }
}

pub fn refusal(code: Code, name: &str, fault: &str) -> Error {
    Error::Call { code, message: format!("the snapshot {name:?} {fault}") }
}

impl RecordsState {
    fn get(&self, name: &str) -> Result<&SnapshotRecord, Error> {
        self.by_name.get(name).ok_or_else(|| refusal(Code::NotFound, name, "does not exist"))
    }

    fn check_new(&self, name: &str, parent: &str) -> Result<(), Error> {
        match () {
            () if self.by_name.contains_key(name) => Err(refusal(Code::AlreadyExists, name, "exists already")),
            () if parent.is_empty() || self.get(parent)?.info.kind == COMMITTED => Ok(()),
            () => Err(refusal(Code::InvalidArgument, parent, "is not committed")),
        }
    }
}

impl SnapshotRecords {
    pub fn open(data: &Path) -> Result<Arc<Self>, Error> {
        let (folder, mut state) = (DataFolder(data.into()).snapshots(), RecordsState::default());
        fs::create_dir_all(&folder).doing(format_args!("cannot make {}", folder.display()))?;
        for (id, path) in numbered(&folder) {
            state.last_id = state.last_id.max(id);
            match fs::read(path.join(RECORD)).and_then(|bytes| Ok(SnapshotRecord::decode(&bytes[..])?)) {
                Ok(record) if record.id == id => drop(state.by_name.insert(record.info.name.clone(), record)),
                Err(cause) if cause.kind() == ErrorKind::NotFound => {}
                _ => {
                    error!(folder = %path.display(), "a snapshot's record cannot be read, so its files are kept but not used");
                    state.drafts.insert(id);
                }
            }
        }
        Ok(Arc::new(Self { folder, state: state.into() }))
    }

    pub fn folder(&self, id: u64) -> PathBuf {
        self.folder.join(id.to_string())
    }

    pub fn get(&self, name: &str) -> Result<SnapshotRecord, Error> {
        self.state.lock().get(name).cloned()
    }

    /// Every snapshot, with the newest first.
    pub fn all(&self) -> Vec<SnapshotRecord> {
        let mut all = Vec::from_iter(self.state.lock().by_name.values().cloned());
        all.sort_by_key(|record| std::cmp::Reverse(record.id));
        all
    }

    /// The numbers of all snapshots and drafts.
    pub fn ids(&self) -> HashSet<u64> {
        let state = self.state.lock();
        state.by_name.values().map(|record| record.id).chain(state.drafts.iter().copied()).collect()
    }

    pub fn layers(&self) -> usize {
        self.state.lock().by_name.values().filter(|record| record.info.kind == COMMITTED).count()
    }

    /// The numbers of a snapshot and of those below it, from the top down.
    pub fn chain(&self, top: &str) -> Vec<u64> {
        let all = &self.state.lock().by_name;
        iter::successors(all.get(top), |own| all.get(&own.info.parent)).take(all.len()).map(|own| own.id).collect()
    }

    pub fn draft(self: &Arc<Self>) -> Result<SnapshotDraft, Error> {
        let state = &mut *self.state.lock();
        state.last_id += 1;
        let (id, folder) = (state.last_id, self.folder(state.last_id));
        make_folder(&folder, 0o700)?;
        state.drafts.insert(id);
        Ok(SnapshotDraft { id, folder, records: self.clone() })
    }

    pub fn check_new(&self, name: &str, parent: &str) -> Result<(), Error> {
        self.state.lock().check_new(name, parent)
    }

    pub fn add(&self, draft: &SnapshotDraft, mut record: SnapshotRecord) -> Result<SnapshotRecord, Error> {
        let (state, now) = (&mut *self.state.lock(), Some(Time::now()));
        state.check_new(&record.info.name, &record.info.parent)?;
        (record.id, record.info.created_at, record.info.updated_at) = (draft.id, now, now);
        self.store(state, record).inspect(|_| _ = state.drafts.remove(&draft.id))
    }

    pub fn commit(&self, key: &str, name: &str, labels: Labels, usage: SnapshotUsage) -> Result<(), Error> {
        let (state, now) = (&mut *self.state.lock(), Some(Time::now()));
        state.check_new(name, "")?;
        let active = state.get(key)?.clone();
        let info =
            Snapshot { name: name.into(), kind: COMMITTED, created_at: now, updated_at: now, labels, ..active.info };
        self.store(state, SnapshotRecord { info, usage, ..active })?;
        state.by_name.remove(key);
        Ok(())
    }

    pub fn relabel(
        &self,
        name: &str,
        change: impl FnOnce(&mut Labels) -> Result<(), Error>,
    ) -> Result<Snapshot, Error> {
        let state = &mut *self.state.lock();
        let mut record = state.get(name)?.clone();
        change(&mut record.info.labels)?;
        record.info.updated_at = Some(Time::now());
        self.store(state, record).map(|record| record.info)
    }

    fn store(&self, state: &mut RecordsState, mut record: SnapshotRecord) -> Result<SnapshotRecord, Error> {
        // containerd removes a label by giving it an empty value.
        record.info.labels.retain(|_, value| !value.is_empty());
        write_durably(&self.folder(record.id).join(RECORD), &record.encode_to_vec())?;
        state.by_name.insert(record.info.name.clone(), record.clone());
        Ok(record)
    }

    /// This needs no free space, and leaves the files to [`Records::clean_up`].
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        let state = &mut *self.state.lock();
        let id = state.get(name)?.id;
        if state.by_name.values().any(|other| other.info.parent == name) {
            return Err(refusal(Code::FailedPrecondition, name, "cannot be removed, because others are on top of it"));
        }
        let folder = self.folder(id);
        // If the record came back after a power cut, it would name a layer of which some files had been deleted.
        unless_gone(fs::remove_file(folder.join(RECORD)).and_then(|()| File::open(&folder)?.sync_all()))
            .doing("cannot delete a snapshot's record")?;
        state.by_name.remove(name);
        Ok(())
    }

    /// Deletes the folders that have no record.
    pub fn clean_up(&self) {
        let found = Vec::from_iter(numbered(&self.folder));
        let kept = self.ids();
        for (_, folder) in found.into_iter().filter(|(id, _)| !kept.contains(id)) {
            if let Err(error) = unless_gone(fs::remove_dir_all(&folder)) {
                warn!(folder = %folder.display(), %error, "a removed snapshot's files cannot be deleted");
            }
        }
    }
}

/// The entries of a folder whose names are numbers.
pub fn numbered(folder: &Path) -> impl Iterator<Item = (u64, PathBuf)> + use<> {
    entries(folder).filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path())))
}

/// Makes a folder with exactly this mode, whatever the umask.
pub fn make_folder(path: &Path, mode: u32) -> Result<(), Error> {
    let made = fs::create_dir(path).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)));
    made.doing(format_args!("cannot make {}", path.display()))
}

/// Replaces a file atomically, and returns once it would survive a power cut.
pub fn write_durably(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    let write = || {
        let new = path.with_extension("new");
        let mut file = File::create(&new)?;
        file.write_all(bytes).and_then(|()| file.sync_data())?;
        fs::rename(new, path)?;
        File::open(path.parent().ok_or(ErrorKind::NotFound)?)?.sync_all()
    };
    io::Result::doing(write(), format_args!("cannot write {}", path.display()))
}

/// Measures the files under a folder, and counts each hard link's file once.
pub fn disk_usage(root: &Path) -> SnapshotUsage {
    let (mut usage, mut linked, mut pending) = (SnapshotUsage::default(), HashSet::new(), vec![root.to_owned()]);
    while let Some(path) = pending.pop() {
        // A running container may have deleted the file since it was listed.
        let Ok(file) = fs::symlink_metadata(&path) else { continue };
        if file.is_dir() {
            pending.extend(entries(&path).map(|entry| entry.path()));
        }
        if file.is_dir() || file.nlink() == 1 || linked.insert(file.ino()) {
            (usage.size, usage.inodes) = (usage.size + file.blocks() * 512, usage.inodes + 1);
        }
    }
    usage
}
