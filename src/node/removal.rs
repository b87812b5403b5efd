//! Takes images and snapshots out of containerd, without stopping or harming a container.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    Error,
    inventory::{Image, Inventory},
    mounts::Mounts,
    runtime::Runtime,
    snapshots::{SOCI, Snapshots},
    state::{Aside, State},
};

/// The kubelet then pulls it again when a pod needs it, with that pod's credentials.
pub async fn forget(runtime: &Runtime, image: &Image) -> Result<(), Error> {
    for name in &image.names {
        runtime.delete_image(name).await?;
    }
    Ok(())
}

/// Removes the SOCI snapshots that `is_doomed` names. It must name all that lie on top of one that it names.
///
/// Containers keep their records, from which the kubelet tells how they ended. Those that still run keep their
/// files too, in a folder that the snapshotter does not know.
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
    for name in doomed {
        runtime.remove_snapshot(SOCI, name).await?;
    }
    // Until then the snapshotter still has them, and would give them to the next pull.
    runtime.collect_garbage().await
}
