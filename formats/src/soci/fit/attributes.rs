//! The owner, mode, time and xattrs of a file: as an archive states them, and as containerd leaves them on disk.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Cause;
use crate::soci::tar::{Entry, Kind};

const CAPABILITY: &[u8] = b"security.capability";
const SET_GID: i64 = 0o2000;

#[derive(Clone, PartialEq)]
pub struct Attributes {
    pub mode: i64,
    pub uid: u32,
    pub gid: u32,
    /// `None` stands for the time of the pull, which a folder keeps if no entry gives it another.
    pub modified: Option<Timestamp>,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl Attributes {
    /// The attributes of the root, and of every folder that the snapshotter makes without an entry.
    pub const PLAIN: Self = Self { mode: 0o755, uid: 0, gid: 0, modified: None, xattrs: BTreeMap::new() };

    pub fn as_written(entry: &Entry) -> Self {
        let xattrs = entry.xattrs().map(|(key, value)| (key.to_vec(), value.to_vec())).collect();
        Self { mode: entry.mode & 0o7777, uid: entry.uid, gid: entry.gid, modified: Some(entry.modified), xattrs }
    }

    /// Returns the attributes of a new folder in the folder that has these. It inherits the group of a setgid folder.
    pub fn for_subfolder(&self) -> Self {
        Self { gid: if self.mode & SET_GID == 0 { 0 } else { self.gid }, ..Self::PLAIN }
    }

    pub fn equals_apart_from_time(&self, other: &Self) -> bool {
        (self.mode, self.uid, self.gid, &self.xattrs) == (other.mode, other.uid, other.gid, &other.xattrs)
    }

    /// Applies an entry to a file of this `kind`, as containerd does for every entry, hard links included.
    pub fn apply(&mut self, entry: &Entry, kind: Kind) -> Result<(), Cause> {
        if entry.uid == u32::MAX || entry.gid == u32::MAX {
            return Err(Cause::Differs("its owner is -1, which chown ignores"));
        }
        // The kernel drops a file's capabilities when its owner is set.
        if kind != Kind::Folder {
            self.xattrs.remove(CAPABILITY);
        }
        for (key, value) in entry.xattrs() {
            if is_stored(key, value, kind)? {
                self.xattrs.insert(key.to_vec(), value.to_vec());
            }
        }
        self.mode = if kind == Kind::Symlink { 0o777 } else { entry.mode & 0o7777 };
        (self.uid, self.gid, self.modified) = (entry.uid, entry.gid, Some(time_on_disk(entry)));
        Ok(())
    }
}

/// containerd writes 1970 in place of an earlier time, and of one after 2262.
pub fn time_on_disk(entry: &Entry) -> Timestamp {
    let is_in_range = (0..=i128::from(i64::MAX)).contains(&entry.modified.as_nanosecond());
    if is_in_range { entry.modified } else { Timestamp::UNIX_EPOCH }
}

/// containerd skips `trusted.` xattrs, which include overlayfs's own, and those that the kernel does not support.
fn is_stored(key: &[u8], value: &[u8], kind: Kind) -> Result<bool, Cause> {
    let is_capability = matches!((value, value.len()), ([0 | 1, 0, 0, 2, ..], 20) | ([0 | 1, 0, 0, 3, ..], 24));
    if key.starts_with(b"system.posix_acl_") {
        Err(Cause::Differs("it has an ACL, which the snapshotter does not enforce"))
    } else if matches!(key, b"" | b"user." | b"security.")
        || key.len() > 255
        || value.len() > 64 << 10
        || (key == CAPABILITY && !is_capability)
    {
        Err(Cause::Fails("one of its xattrs is not valid"))
    } else {
        Ok(key.starts_with(b"security.") || (key.starts_with(b"user.") && matches!(kind, Kind::File | Kind::Folder)))
    }
}
