//! Removes snapshots from containerd, without stopping or harming a container.

use std::{cmp::Reverse, collections::BTreeSet};

use crate::node::{
    Error,
    containerd::{
        Runtime,
        inventory::{Inventory, SNAPSHOT_REFERENCE},
        snapshots::Snapshots,
    },
    host::{mounts::Mounts, state::DataFolder},
};

/// The name of a snapshot that never exists. An image whose label points to it counts as having lost its snapshots.
const NO_SNAPSHOT: &str = "removed-by-soci-proxy";

/// Removes the snapshots that `is_doomed` selects. If it selects a snapshot, it must also select all descendants.
///
/// Containers keep their records, which the kubelet reads to learn how they exited. Running containers also keep their
/// files, which move to a folder that the snapshotter does not know about.
pub async fn remove_snapshots(
    runtime: &Runtime,
    data: &DataFolder,
    inventory: &Inventory,

    is_doomed: impl Fn(&Snapshots, &str) -> bool,
) -> Result<(), Error> {
    let (Some(all), snapshotter) = (&inventory.snapshots, inventory.snapshotter) else { return Ok(()) };
    let mut doomed = Vec::from_iter(all.iter().map(|snapshot| &*snapshot.name).filter(|name| is_doomed(all, name)));
    let mounts = Mounts::read()?;
    let mut in_use = BTreeSet::new();
    for root in mounts.roots_in(data) {
        // An image volume's snapshot is named after the place where it is mounted.
        let container = inventory.containers.iter().find(|container| Some(&*container.id) == root.container());
        let top = container.map_or(&*root.place, |container| &container.snapshot);
        let folders = all.chain(top).zip(&root.folders);
        let local = folders.filter(|(snapshot, _)| !snapshot.is_lazy() && is_doomed(all, &snapshot.name));
        in_use.extend(local.map(|(_, folder)| folder));
    }
    data.set_aside(in_use)?;
    for container in inventory.own_containers().filter(|own| doomed.contains(&&*own.snapshot)) {
        runtime.detach_snapshot(&container.id).await?;
    }
    doomed.sort_by_cached_key(|name| Reverse(all.chain(name).count()));
    let mut refused = Vec::new();
    for name in doomed {
        if !runtime.remove_snapshot(snapshotter, name).await? {
            refused.push(name);
        }
    }
    // containerd's garbage collector leaves a removed snapshot on its parent's list of children, and from then on only
    // the collector can remove that parent. It does so once no image refers to the parent any more.
    let unpacked = inventory.images.iter().filter_map(|image| image.unpacked_in(snapshotter));
    for image in unpacked.filter(|image| refused.contains(&&*image.top)) {
        runtime
            .label_blob(&image.config, [(format!("{SNAPSHOT_REFERENCE}{snapshotter}"), NO_SNAPSHOT.into())].into())
            .await?;
    }
    // The snapshotter keeps the snapshots until garbage collection has run, and would reuse them for the next pull.
    runtime.collect_garbage().await?;
    let left = runtime.snapshots(snapshotter).await?.unwrap_or_default();
    match left.iter().find(|snapshot| refused.contains(&&*snapshot.name)) {
        Some(kept) => {
            Err(format!("containerd keeps the snapshot {}, because something still uses it", kept.name).into())
        }
        None => Ok(()),
    }
}
