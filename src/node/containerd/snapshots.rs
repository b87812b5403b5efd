//! One snapshotter's snapshots as a tree, and which of them are dead.
//!
//! A lazy snapshot of the stock snapshotter is dead when no running snapshotter serves its layer. containerd cannot see this: it treats the
//! layer as present and never pulls it again, so every container that is built on the layer fails.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter,
    time::Duration,
};

use super::{
    KUBERNETES, Runtime,
    messages::{Snapshot, SnapshotRequest},
};
use crate::{
    base::tasks::unblock,
    node::{Doing, Error, host::mounts::Mounts},
};

/// The label that holds the chain ID of a layer's snapshot.
pub const CHAIN_LABEL: &str = "containerd.io/snapshot.ref";
/// The label that names the image for which a layer is unpacked.
pub const IMAGE_LABEL: &str = "containerd.io/snapshot/cri.image-ref";
/// The label that holds the digest of that image's manifest.
pub const MANIFEST_LABEL: &str = "containerd.io/snapshot/cri.manifest-digest";
pub const LAYER_LABEL: &str = "containerd.io/snapshot/cri.layer-digest";
/// The label that lists the digests of that layer and of those above it, as far as they fit, with commas between them.
pub const LAYERS_LABEL: &str = "containerd.io/snapshot/cri.image-layers";
/// Only the stock snapshotter sets this label.
const LAZY_LABEL: &str = "containerd.io/snapshot/remote";

/// The timeout for reading the state of the lazy mounts. A healthy mount answers from memory.
const MOUNTS_PATIENCE: Duration = Duration::from_secs(30);

impl SnapshotRequest {
    /// containerd names a snapshot by its namespace, a number and the client's key.
    pub fn namespace(&self) -> &str {
        self.key.split_once('/').map_or(KUBERNETES, |(namespace, _)| namespace)
    }
}

#[derive(Default)]
pub struct Snapshots {
    all: BTreeMap<String, Snapshot>,
    dead: BTreeSet<String>,
}

impl Snapshots {
    /// `None` if containerd has no such snapshotter.
    pub async fn list(runtime: &Runtime, snapshotter: &str) -> Result<Option<Self>, Error> {
        // List the snapshots before reading the mounts. A layer is mounted before its snapshot is listed, so a new
        // layer is never mistaken for a dead one.
        let Some(listed) = runtime.snapshots(snapshotter).await? else { return Ok(None) };
        let mounts = if listed.iter().any(Snapshot::is_lazy) { Mounts::read()? } else { Mounts::default() };
        let live = tokio::time::timeout(MOUNTS_PATIENCE, unblock(move || mounts.live_layers())).await;
        let live = live.doing("a lazy layer's mount does not answer")?.doing("a lazy layer's mount cannot be read")?;
        Ok(Some(Self::new(listed, live)))
    }

    pub(super) fn new(mut listed: Vec<Snapshot>, mut live_layers: Vec<String>) -> Self {
        // One layer can have several snapshots, on different parents. If only some are mounted, those are the newest.
        listed.sort_by_key(|snapshot| -snapshot.created_at.as_ref().map_or(0, |time| time.seconds));
        let mut is_dead = |snapshot: &Snapshot| {
            let mount = live_layers.iter().position(|layer| Some(&**layer) == snapshot.lazy_layer());
            snapshot.is_lazy() && mount.map(|at| live_layers.swap_remove(at)).is_none()
        };
        let dead = listed.iter().filter(|snapshot| is_dead(snapshot)).map(|snapshot| snapshot.name.clone()).collect();
        Self { all: listed.into_iter().map(|snapshot| (snapshot.name.clone(), snapshot)).collect(), dead }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Snapshot> {
        self.all.values()
    }

    pub fn contains(&self, name: &str) -> bool {
        self.all.contains_key(name)
    }

    /// The snapshot and those below it, from the top down.
    pub fn chain(&self, top: &str) -> impl Iterator<Item = &Snapshot> + use<'_> {
        iter::successors(self.all.get(top), |snapshot| self.all.get(&snapshot.parent)).take(self.all.len())
    }

    /// Whether `top`, or a snapshot below it, is lazy.
    pub fn is_lazy(&self, top: &str) -> bool {
        self.chain(top).any(Snapshot::is_lazy)
    }

    /// Whether `top`, or a snapshot below it, is dead.
    pub fn is_dead(&self, top: &str) -> bool {
        !self.dead.is_empty() && self.chain(top).any(|snapshot| self.dead.contains(&snapshot.name))
    }
}

impl Snapshot {
    pub fn is_lazy(&self) -> bool {
        self.labels.contains_key(LAZY_LABEL)
    }

    /// The digest of the snapshot's layer, if the snapshot is lazy.
    pub fn lazy_layer(&self) -> Option<&str> {
        self.labels.get(LAYER_LABEL).filter(|_| self.is_lazy()).map(String::as_str)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::node::containerd::messages::Time;

    /// Builds a tree from `(name, parent, lazy layer)` tuples, oldest first.
    pub fn tree(snapshots: &[(&str, &str, Option<&str>)], live: &[&str]) -> Snapshots {
        let listed = snapshots.iter().zip(0..).map(|(&(name, parent, layer), seconds)| {
            let lazy = layer.into_iter().flat_map(|layer| [(LAZY_LABEL, "remote"), (LAYER_LABEL, layer)]);
            let labels = lazy.chain([(CHAIN_LABEL, name)]).map(|(key, value)| (key.into(), value.into())).collect();
            Snapshot {
                name: name.into(),
                parent: parent.into(),
                created_at: Some(Time { seconds, nanos: 0 }),
                labels,
                ..Snapshot::default()
            }
        });
        Snapshots::new(listed.collect(), live.iter().map(|&layer| layer.into()).collect())
    }

    #[test]
    fn what_lies_on_an_unmounted_layer_is_dead_and_what_lies_below_it_is_not() {
        let listed = [("base", "", None), ("old", "base", Some("L")), ("top", "old", None), ("new", "", Some("L"))];
        for (live, usable) in [(&["L", "L"][..], "base new old top"), (&["L"], "base new"), (&["other"], "base")] {
            let tree = tree(&listed, live);
            let sound = tree.iter().map(|snapshot| &*snapshot.name).filter(|name| !tree.is_dead(name));
            assert_eq!(Vec::from_iter(sound).join(" "), usable);
        }
    }
}
