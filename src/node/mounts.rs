//! Reads the kernel's mount table to find the snapshotter's mounts, and the container file systems built on them.
//!
//! The snapshotter keeps each snapshot in a numbered folder, and mounts a lazy one's FUSE file system on `<number>/fs`.
//! For a pod with a user namespace it mounts each layer once more, on `<number>_<the container's number>/fs`.

use std::{
    fs::{self, File},
    io::{self, ErrorKind},
    path::Path,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, retry_on_intr},
};
use serde::Deserialize;

use super::Error;
use crate::oci::Digest;

/// The mount table of PID 1. The snapshotter is in the same mount namespace, while this process may be in another.
pub const MOUNT_TABLE: &str = "/proc/1/mounts";
const SNAPSHOTS: &str = "/snapshotter/snapshots/";
/// A hidden folder in the root of each lazy layer, which directory listings omit. Its one file holds a `LayerState`.
const LAYER_STATE: &str = ".soci-snapshotter";
/// The end of `LayerState::error` when the snapshotter has closed a layer that is still mounted. The snapshotter never
/// reopens such a layer.
const CLOSED: &str = "is already closed";

#[derive(Deserialize)]
struct LayerState {
    digest: String,
    #[serde(default)]
    error: String,
}

#[derive(Default)]
pub struct Mounts {
    /// The mount points of the lazy layers.
    pub layers: Vec<String>,
    pub roots: Vec<Root>,
}

/// A container's root file system, or an image volume.
pub struct Root {
    pub place: String,
    /// The names of the snapshot folders in this overlay, from the writable one down.
    pub folders: Vec<String>,
}

impl Mounts {
    pub fn read() -> Result<Self, Error> {
        let table = fs::read(MOUNT_TABLE).map_err(|cause| format!("cannot read {MOUNT_TABLE}: {cause}"))?;
        Ok(Self::parse(&String::from_utf8_lossy(&table)))
    }

    pub(super) fn parse(table: &str) -> Self {
        let mut mounts = Self::default();
        for line in table.lines() {
            let [source, place, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else { continue };
            if kind.starts_with("fuse") && source == "soci" && place.contains(SNAPSHOTS) {
                mounts.layers.push(place.into());
            } else if kind == "overlay" && options.contains(SNAPSHOTS) {
                // containerd shortens a long list of lower folders to paths such as `12/fs`.
                let paths = |key| {
                    let values = options.split(',').filter_map(move |option| option.strip_prefix(key)?.split_once('='));
                    values.flat_map(|(_, paths)| paths.split(':'))
                };
                let folders = paths("upperdir").chain(paths("lowerdir")).filter_map(folder_of).map(String::from);
                mounts.roots.push(Root { place: place.into(), folders: folders.collect() });
            }
        }
        mounts
    }

    /// The roots that read through the snapshotter, and would not survive its restart.
    pub fn lazy_roots(&self) -> impl Iterator<Item = &Root> {
        let is_lazy = |folder: &String| self.layers.iter().any(|place| folder_of(place) == folder.split('_').next());
        self.roots.iter().filter(move |root| root.folders.iter().any(is_lazy))
    }

    /// The extra layer mounts made for a user namespace, for containers that have started. Before a container starts,
    /// containerd briefly mounts its root elsewhere, which does not count.
    pub fn remapped_layers(&self) -> impl Iterator<Item = &String> {
        let started = || self.roots.iter().filter(|root| root.container().is_some()).flat_map(|root| &root.folders);
        let is_used = move |folder: &str| folder.contains('_') && started().any(|own| own == folder);
        self.layers.iter().filter(move |place| folder_of(place).is_some_and(is_used))
    }

    /// The mount points of the lazy layers, without the extra ones for user namespaces.
    pub fn own_layers(&self) -> impl Iterator<Item = &String> {
        self.layers.iter().filter(|place| folder_of(place).is_some_and(|folder| !folder.contains('_')))
    }

    pub fn uses(&self, folder: &str) -> bool {
        self.roots.iter().any(|root| root.folders.iter().any(|own| own == folder))
    }

    /// Returns the digest of each lazy layer that the snapshotter still serves. This call blocks.
    pub fn live_layers(&self) -> io::Result<Vec<String>> {
        let mut digests = Vec::new();
        for place in self.own_layers() {
            match layer_state(place) {
                Ok(LayerState { digest, error }) => digests.extend((!error.ends_with(CLOSED)).then_some(digest)),
                // The process that served the layer has exited, or the layer has just been unmounted.
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::NOTCONN) => {}
                Err(cause) if cause.kind() == ErrorKind::NotFound && !Self::is_mounted(place) => {}
                Err(cause) => return Err(cause),
            }
        }
        Ok(digests)
    }

    fn is_mounted(place: &str) -> bool {
        Self::read().is_ok_and(|now| now.layers.iter().any(|own| own == place))
    }
}

impl Root {
    /// containerd mounts a container's root on `<namespace>/<container>/rootfs`.
    pub fn container(&self) -> Option<&str> {
        self.place.strip_suffix("/rootfs")?.rsplit('/').next()
    }
}

/// Waits for a change of the mount table. The kernel reports every change after [`Watch::begin`], so none is missed
/// while the table is being read.
pub struct Watch(File);

impl Watch {
    pub fn begin() -> Result<Self, Error> {
        File::open(MOUNT_TABLE).map(Self).map_err(|cause| format!("{MOUNT_TABLE}: {cause}").into())
    }

    /// This call blocks.
    pub fn until_changed(self) -> Result<(), Error> {
        let changed = retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], None));
        changed.map(drop).map_err(|cause| format!("{MOUNT_TABLE}: {cause}").into())
    }
}

/// Returns the digest of the layer that is mounted here. This call blocks.
pub fn layer_in(place: &str) -> io::Result<Digest> {
    layer_state(place)?.digest.parse().map_err(|_| ErrorKind::InvalidData.into())
}

fn layer_state(place: &str) -> io::Result<LayerState> {
    let file = fs::read_dir(Path::new(place).join(LAYER_STATE))?.next().ok_or(ErrorKind::NotFound)??;
    Ok(serde_json::from_slice(&fs::read(file.path())?)?)
}

fn folder_of(path: &str) -> Option<&str> {
    path.strip_suffix("/fs")?.rsplit('/').next()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_roots_on_lazy_layers_are_lazy_however_their_folders_are_written() {
        let table = "soci @2/fs fuse.rawBridge rw 0 0\nsoci @2_9/fs fuse.rawBridge rw 0 0\n\
             soci @2_10/fs fuse.rawBridge rw 0 0\n\
             overlay /run/k8s.io/long/rootfs overlay rw,lowerdir=@3/fs:@2/fs,upperdir=@7/fs,workdir=@7/work 0 0\n\
             overlay /run/k8s.io/short/rootfs overlay rw,lowerdir=3/fs:2/fs,upperdir=@8/fs,workdir=@8/work 0 0\n\
             overlay /run/k8s.io/remapped/rootfs overlay rw,lowerdir+=@3_9/fs,lowerdir+=@2_9/fs,upperdir=@9/fs 0 0\n\
             overlay /tmpmounts/containerd-mount1 overlay ro,lowerdir=@10/fs:@2_10/fs 0 0\n\
             overlay /run/k8s.io/local/rootfs overlay rw,lowerdir=@22/fs,upperdir=@23/fs,workdir=@23/work 0 0\n\
             overlay /run/k8s.io/other/rootfs overlay rw,lowerdir=/overlayfs/snapshots/2/fs,\
             upperdir=/overlayfs/snapshots/4/fs 0 0";
        let mounts = Mounts::parse(&table.replace('@', "/data/snapshotter/snapshots/"));
        let lazy =
            Vec::from_iter(mounts.lazy_roots().filter_map(|root| Some((root.container()?, root.folders.join(" ")))));
        assert_eq!(lazy, [("long", "7 3 2".into()), ("short", "8 3 2".into()), ("remapped", "9 3_9 2_9".into())]);
        assert_eq!(Vec::from_iter(mounts.remapped_layers()), ["/data/snapshotter/snapshots/2_9/fs"]);
        assert_eq!(mounts.roots.len(), 5);
    }
}
