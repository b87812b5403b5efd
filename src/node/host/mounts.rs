//! Reads the kernel's mount table to find the containers' file systems, and the stock snapshotter's lazy layers.
//!
//! Both snapshotters keep each snapshot in a numbered folder. The stock one mounts a lazy layer on `<number>/fs`, and for a
//! pod with a user namespace once more on `<number>_<the container's number>/fs`.

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
};

use rustix::io::Errno;
use serde::Deserialize;

use super::state::DataFolder;
use crate::node::{Doing, Error};

/// The mount table of PID 1. The snapshotter is in the same mount namespace, while this process may be in another.
const MOUNT_TABLE: &str = "/proc/1/mounts";
const SNAPSHOTS: &str = "/snapshotter/snapshots/";
/// A hidden folder in the root of each lazy layer, which directory listings omit. Its one file holds a `LayerState`.
const LAYER_STATE: &str = ".soci-snapshotter";
/// The end of `LayerState::error` when the snapshotter has closed a layer that is still mounted. The snapshotter never
/// reopens such a layer.
const CLOSED: &str = "is already closed";

#[derive(Deserialize)]
struct MountState {
    digest: String,
    #[serde(default)]
    error: String,
}

#[derive(Default)]
pub struct Mounts {
    /// The mount points of the stock snapshotter's lazy layers.
    pub layers: Vec<String>,
    roots: Vec<MountedRoot>,
}

/// A container's root file system, or an image volume.
pub struct MountedRoot {
    pub place: String,
    options: String,
    /// The names of the snapshot folders in this overlay, from the writable one down.
    pub folders: Vec<String>,
}

impl Mounts {
    pub fn read() -> Result<Self, Error> {
        let table = fs::read(MOUNT_TABLE).doing(format_args!("cannot read {MOUNT_TABLE}"))?;
        Ok(Self::parse(&String::from_utf8_lossy(&table)))
    }

    fn parse(table: &str) -> Self {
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
                mounts.roots.push(MountedRoot {
                    place: place.into(),
                    options: options.replace(r"\040", " "),
                    folders: folders.collect(),
                });
            }
        }
        mounts
    }

    /// The roots that are built on the snapshots in this data folder.
    pub fn roots_in(&self, data: &DataFolder) -> impl Iterator<Item = &MountedRoot> + use<'_> {
        let snapshots = format!("={}/", data.snapshots().display());
        self.roots.iter().filter(move |root| root.options.contains(&snapshots))
    }

    /// The roots that read through the stock snapshotter, and would not survive its restart.
    pub fn lazy_roots(&self) -> impl Iterator<Item = &MountedRoot> {
        let is_lazy = |folder: &String| self.layers.iter().any(|place| folder_of(place) == folder.split('_').next());
        self.roots.iter().filter(move |root| root.folders.iter().any(is_lazy))
    }

    /// Returns the digest of each lazy layer that the snapshotter still serves. This call blocks.
    pub fn live_layers(&self) -> io::Result<Vec<String>> {
        let mut digests = Vec::new();
        for place in self.layers.iter().filter(|place| folder_of(place).is_some_and(|folder| !folder.contains('_'))) {
            match layer_state(place) {
                Ok(MountState { digest, error }) => digests.extend((!error.ends_with(CLOSED)).then_some(digest)),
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

impl MountedRoot {
    /// containerd mounts a container's root on `<namespace>/<container>/rootfs`.
    pub fn container(&self) -> Option<&str> {
        self.place.strip_suffix("/rootfs")?.rsplit('/').next()
    }
}

fn layer_state(place: &str) -> io::Result<MountState> {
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
        assert_eq!(["/data", "/other"].map(|data| mounts.roots_in(&DataFolder(data.into())).count()), [5, 0]);
    }
}
