//! The snapshotter's data folder: its layout, its disk usage, and what may be deleted. Every call here blocks.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use super::{Error, mounts::Mounts};
use crate::store::nonce;

/// The spans fetched for lazy layers. The snapshotter never reads the spans of an earlier run.
const SPANS: &str = "soci/spancache";
/// Indexes, zTOCs, and the blob of every unindexed layer. The snapshotter deletes none of them.
const CONTENT: &str = "content";
/// The lazy layers' file tables, in either of the two kinds of store. The snapshotter does not reuse these either.
const FILE_TABLES: [&str; 2] = ["metadata.db", "metadata"];
const SNAPSHOTTER: &str = "snapshotter";
/// Files are discarded by renaming them into this folder, which is instant. They are deleted later, when that delays
/// nothing.
const TRASH: &str = "soci-proxy-trash";

/// Why a running container's folders were moved out of the snapshotter's reach.
#[derive(Clone, Copy)]
pub enum Aside {
    /// The container's lazy layers are dead, and its snapshots had to be removed so that the image can be pulled again.
    CutOff,
    /// The container is healthy, but containerd has stopped using the snapshotter.
    Retired,
}

#[derive(Clone)]
pub struct State(pub PathBuf);

pub struct Usage {
    pub spans: u64,
    pub content: u64,
    pub file_tables: u64,
}

impl State {
    /// The snapshotter's database. The snapshotter locks it while it runs, and writes to it whenever a snapshot is
    /// added or removed.
    pub fn database(&self) -> PathBuf {
        self.0.join(SNAPSHOTTER).join("metadata.db")
    }

    pub fn is_in_use(&self) -> bool {
        File::open(self.database()).is_ok_and(|database| database.try_lock_shared().is_err())
    }

    /// The folder of the content store's blobs. `None` if the `soci` command keeps indexes there that were built
    /// on this host, and might exist nowhere else.
    pub fn blobs(&self) -> Option<PathBuf> {
        (!self.0.join("artifacts.db").exists()).then(|| self.content())
    }

    pub fn content(&self) -> PathBuf {
        self.0.join(CONTENT).join("blobs/sha256")
    }

    /// Discards the last run's spans and file tables, and also the content store, since a power cut may have left zTOCs
    /// half written. The snapshotter must be stopped.
    pub fn discard_last_run(&self) -> Result<(), Error> {
        let content = self.blobs().map(|_| CONTENT);
        FILE_TABLES.into_iter().chain([SPANS]).chain(content).try_for_each(|name| self.discard(&self.0.join(name)))
    }

    /// Discards all of the snapshotter's data. The snapshotter must be stopped, and its layers must be unmounted.
    pub fn discard_all(&self) -> Result<(), Error> {
        self.discard_last_run()?;
        [SNAPSHOTTER, "soci", "unpack"].into_iter().try_for_each(|name| self.discard(&self.0.join(name)))
    }

    fn discard(&self, path: &Path) -> Result<(), Error> {
        move_into(path, &self.0.join(TRASH), &nonce())
    }

    /// Moves snapshot folders out of the snapshotter's reach. overlayfs keeps using a folder that is renamed, so the
    /// container notices nothing.
    pub fn set_aside<'a>(&self, why: Aside, folders: impl IntoIterator<Item = &'a String>) -> Result<(), Error> {
        let (snapshots, batch) = (self.0.join(SNAPSHOTTER).join("snapshots"), self.aside(why).join(nonce()));
        folders.into_iter().try_for_each(|folder| move_into(&snapshots.join(folder), &batch, folder))
    }

    pub fn aside(&self, why: Aside) -> PathBuf {
        self.0.join(match why {
            Aside::CutOff => "soci-proxy-cut-off",
            Aside::Retired => "soci-proxy-retired",
        })
    }

    fn folders_aside(&self, why: Aside) -> impl Iterator<Item = fs::DirEntry> + use<> {
        entries(&self.aside(why)).flat_map(|batch| entries(&batch.path()))
    }

    /// The IDs of the containers that still run although their lazy layers are dead.
    pub fn cut_off_containers(&self, mounts: &Mounts) -> Vec<String> {
        let aside = Vec::from_iter(self.folders_aside(Aside::CutOff).map(|folder| folder.file_name()));
        let roots =
            mounts.roots.iter().filter(|root| root.folders.first().is_some_and(|top| aside.contains(&top.into())));
        roots.filter_map(|root| root.container().map(String::from)).collect()
    }

    /// Deletes what was discarded, and what was set aside for containers that have since ended.
    pub fn empty_trash(&self) -> Result<(), Error> {
        for why in [Aside::CutOff, Aside::Retired] {
            // List the folders before reading the mounts, so that every running container with a listed folder is seen.
            let (folders, mounts) = (Vec::from_iter(self.folders_aside(why)), Mounts::read()?);
            for folder in folders.iter().filter(|folder| !mounts.uses(&folder.file_name().to_string_lossy())) {
                self.discard(&folder.path())?;
                folder.path().ancestors().skip(1).take(2).for_each(|emptied| drop(fs::remove_dir(emptied)));
            }
        }
        let trash = self.0.join(TRASH);
        unless_gone(fs::remove_dir_all(&trash))
            .map_err(|cause| format!("cannot delete {}: {cause}", trash.display()).into())
    }

    /// The disk usage that the kubelet cannot see. containerd already counts unpacked layers and containers' own files.
    pub fn usage(&self) -> Usage {
        let size = |name| size_of(&self.0.join(name));
        Usage { spans: size(SPANS), content: size(CONTENT), file_tables: FILE_TABLES.into_iter().map(size).sum() }
    }

    /// Returns the size of the folder's file system and the space that is still available, in bytes.
    pub fn capacity(&self) -> Result<(u64, u64), Error> {
        let disk = rustix::fs::statvfs(&self.0).map_err(|cause| format!("{}: {cause}", self.0.display()))?;
        Ok((disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize))
    }
}

pub fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn size_of(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => entries(path).map(|entry| size_of(&entry.path())).sum(),
        found => found.map_or(0, |file| file.blocks() * 512),
    }
}

fn move_into(path: &Path, folder: &Path, name: &str) -> Result<(), Error> {
    let moved = fs::symlink_metadata(path)
        .and_then(|_| fs::create_dir_all(folder))
        .and_then(|()| fs::rename(path, folder.join(name)));
    unless_gone(moved).map_err(|cause| format!("cannot move {}: {cause}", path.display()).into())
}

fn unless_gone(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|cause| if cause.kind() == ErrorKind::NotFound { Ok(()) } else { Err(cause) })
}
