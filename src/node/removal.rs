//! Removes images and snapshots from containerd, without stopping or harming a container.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    Error,
    inventory::{Image, Inventory, SNAPSHOT_REFERENCE},
    mounts::Mounts,
    runtime::Runtime,
    snapshots::{SOCI, Snapshots},
    state::{Aside, State},
};

/// The name of a snapshot that never exists. An image whose label points to it counts as having lost its snapshots.
const NO_SNAPSHOT: &str = "removed-by-soci-proxy";

/// Deletes every name of the image. The kubelet pulls it again when a pod needs it, with that pod's credentials.
pub async fn forget(runtime: &Runtime, image: &Image) -> Result<(), Error> {
    for name in &image.names {
        runtime.delete_image(name).await?;
    }
    Ok(())
}

/// Removes the SOCI snapshots that `is_doomed` selects. If it selects a snapshot, it must also select all descendants.
///
/// Containers keep their records, which the kubelet reads to learn how they exited. Running containers also keep their
/// files, which move to a folder that the snapshotter does not know about.
pub async fn remove_snapshots(
    runtime: &Runtime,
    state: &State,
    inventory: &Inventory,
    why: Aside,
    is_doomed: impl Fn(&Snapshots, &str) -> bool,
) -> Result<(), Error> {
    let Some(soci) = &inventory.soci else { return Ok(()) };
    let mut doomed = Vec::from_iter(soci.iter().map(|snapshot| &*snapshot.name).filter(|name| is_doomed(soci, name)));
    let mounts = Mounts::read()?;
    let mut in_use = BTreeSet::new();
    for root in &mounts.roots {
        // An image volume's snapshot is named after the place where it is mounted.
        let container = inventory.containers.iter().find(|container| Some(&*container.id) == root.container());
        let top = container.map_or(&*root.place, |container| &container.snapshot);
        let folders = soci.chain(top).zip(&root.folders);
        let local = folders.filter(|(snapshot, _)| !snapshot.is_lazy() && is_doomed(soci, &snapshot.name));
        in_use.extend(local.map(|(_, folder)| folder));
    }
    state.set_aside(why, in_use)?;
    for container in inventory.containers.iter().filter(|own| own.is_in_soci() && doomed.contains(&&*own.snapshot)) {
        runtime.detach_snapshot(&container.id).await?;
    }
    doomed.sort_by_cached_key(|name| Reverse(soci.chain(name).count()));
    let mut refused = Vec::new();
    for name in doomed {
        if !runtime.remove_snapshot(SOCI, name).await? {
            refused.push(name);
        }
    }
    // containerd's garbage collector leaves a removed snapshot on its parent's list of children, and from then on only
    // the collector can remove that parent. It does so once no image refers to the parent any more.
    let unpacked = inventory.images.iter().filter_map(|image| image.unpacked_in(SOCI));
    for image in unpacked.filter(|image| refused.contains(&&*image.top)) {
        runtime.label_blob(&image.config, &format!("{SNAPSHOT_REFERENCE}{SOCI}"), NO_SNAPSHOT).await?;
    }
    // The snapshotter keeps the snapshots until garbage collection has run, and would reuse them for the next pull.
    runtime.collect_garbage().await?;
    let left = runtime.snapshots(SOCI).await?.unwrap_or_default();
    match left.iter().find(|snapshot| refused.contains(&&*snapshot.name)) {
        Some(kept) => {
            Err(format!("containerd keeps the snapshot {}, because something still uses it", kept.name).into())
        }
        None => Ok(()),
    }
}
