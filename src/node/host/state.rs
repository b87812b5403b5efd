//! A snapshotter's data folder: its layout, and its deletion. Every call here blocks.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use crate::{
    node::{Doing, Error},
    store::nonce,
};

const SNAPSHOTTER: &str = "snapshotter";
/// This holds the folders of containers that outlive their snapshotter.
const RETIRED: &str = "soci-proxy-retired";
/// The stock snapshotter's indexes and blobs, and the sign that the `soci` command has built some of them on this host.
const CONTENT: [&str; 2] = ["content", "artifacts.db"];
/// The rest of what the snapshotters keep.
const OTHERS: [&str; 6] = [SNAPSHOTTER, "metadata.db", "metadata", "soci", "unpack", "soci-proxy-trash"];

#[derive(Clone)]
pub struct DataFolder(pub PathBuf);

impl DataFolder {
    pub fn snapshots(&self) -> PathBuf {
        self.0.join(SNAPSHOTTER).join("snapshots")
    }

    /// The agent locks the folder while it runs, and the stock snapshotter its database.
    pub fn is_in_use(&self) -> bool {
        let locked = [self.0.clone(), self.0.join(SNAPSHOTTER).join("metadata.db")];
        locked.iter().any(|path| File::open(path).is_ok_and(|file| file.try_lock_shared().is_err()))
    }

    /// Deletes all but what may exist nowhere else. The snapshotter must be stopped, and its layers must be unmounted.
    pub fn delete(&self) -> Result<(), Error> {
        let content = Some(CONTENT[0]).filter(|_| !self.0.join(CONTENT[1]).exists());
        for path in OTHERS.into_iter().chain(content).map(|name| self.0.join(name)) {
            let deleted = if path.is_dir() { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
            unless_gone(deleted).doing(format_args!("cannot delete {}", path.display()))?;
        }
        let _ = fs::remove_dir(&self.0);
        Ok(())
    }

    /// Moves snapshot folders out of the snapshotter's reach. overlayfs keeps using a folder that is renamed, so the
    /// container notices nothing.
    pub fn set_aside<'a>(&self, folders: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
        let batch = self.aside().join(nonce());
        folders.into_iter().try_for_each(|folder| {
            let path = self.snapshots().join(folder);
            let moved = fs::create_dir_all(&batch).and_then(|()| fs::rename(&path, batch.join(folder)));
            unless_gone(moved).doing(format_args!("cannot move {}", path.display()))
        })
    }

    pub fn aside(&self) -> PathBuf {
        self.0.join(RETIRED)
    }
}

pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

pub fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
