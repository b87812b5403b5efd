//! Cleans up containerd's images and snapshots, and the snapshotter's data, when a node stops starting images lazily.
//!
//! containerd never had a lazy image's blobs, so it could not unpack it for another snapshotter. Lazy images are
//! therefore removed, to be pulled again, and the others are carried to the snapshotter that comes next.

use rustix::mount::{UnmountFlags, unmount};

use super::{
    Error, Notes,
    carry::carry,
    files::Files,
    host::Host,
    inventory::Inventory,
    mounts::Mounts,
    removal::{forget, remove_snapshots},
    runtime::Runtime,
    snapshots::{OVERLAY, SOCI},
    state::{Aside, State},
};

/// A tmpfiles.d config that has systemd delete the remaining folders at the next boot.
const BOOT_CLEANUP: &str = "/etc/tmpfiles.d/soci-proxy-retired.conf";

/// Returns a message if lazy starts cannot be ended yet, because a container that is not the kubelet's would lose its
/// files.
pub async fn obstacle(before: &Host, after: &Host) -> Result<Option<String>, Error> {
    let Ok(containerd) = Runtime::connect(before.containerd_socket()).await else { return Ok(None) };
    for runtime in containerd.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime).await?;
        let is_lazy = |snapshot| inventory.soci.as_ref().is_some_and(|soci| soci.is_lazy(snapshot));
        if let Some(container) =
            inventory.foreign_containers().find(|own| !after.has_soci_plugin() || is_lazy(&own.snapshot))
        {
            let (id, namespace) = (&container.id, runtime.namespace());
            return Ok(Some(format!(
                "The container {id:?} in containerd's namespace {namespace:?} \
                 has its files in the snapshotter. Remove it."
            )));
        }
    }
    Ok(None)
}

/// Removes the lazy images, and carries the others to the next snapshotter. This is safe while containers run.
pub async fn images(before: &Host, after: &Host) -> Result<Notes, Error> {
    let (mut removed, next) = (0, after.cri_snapshotter());
    for runtime in Runtime::connect(before.containerd_socket()).await?.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime).await?;
        for (image, source) in inventory.images.iter().filter_map(|image| Some((image, image.unpacked_in(SOCI)?))) {
            let is_local = inventory.is_sound(image) && !inventory.is_lazy(image);
            match next {
                SOCI if is_local => {}
                _ if next != SOCI && image.unpacked_in(next).is_some() => {}
                OVERLAY if is_local => drop(carry(&runtime, &inventory, image, source, OVERLAY).await?),
                _ if image.has_blobs || !image.was_pulled => {}
                _ => {
                    forget(&runtime, image).await?;
                    removed += 1;
                }
            }
        }
    }
    Ok(Notes::from_iter((removed > 0).then(|| format!("Removed {removed} lazy images, which will be pulled again."))))
}

/// Removes the lazy snapshots, or all SOCI snapshots if the plugin is being removed. No lazy container may be running,
/// and the kubelet must be stopped.
pub async fn snapshots(before: &Host, after: &Host) -> Result<(), Error> {
    let keeps_plugin = after.has_soci_plugin();
    for runtime in Runtime::connect(before.containerd_socket()).await?.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime).await?;
        let state = before.state();
        remove_snapshots(&runtime, &state, &inventory, Aside::Retired, |soci, name| {
            !keeps_plugin || soci.is_lazy(name)
        })
        .await?;
    }
    Ok(())
}

/// Deletes the snapshotter's data, once it has stopped.
pub fn data(state: &State, files: &Files) -> Result<Notes, Error> {
    if state.is_in_use() {
        return Ok(vec![format!("A snapshotter still runs, so its data stays in {}.", state.0.display())]);
    }
    for place in Mounts::read()?.layers {
        unmount(&place, UnmountFlags::DETACH).map_err(|cause| format!("cannot unmount {place}: {cause}"))?;
    }
    state.discard_all()?;
    state.empty_trash()?;
    let left = [Aside::Retired, Aside::CutOff].map(|why| state.aside(why)).into_iter().filter(|folder| folder.exists());
    let left = Vec::from_iter(left.map(|folder| folder.display().to_string()));
    if left.is_empty() {
        let _ = std::fs::remove_dir(&state.0);
        return Ok(Notes::new());
    }
    let lines: String =
        left.iter().map(String::as_str).chain([BOOT_CLEANUP]).map(|path| format!("R! {path:?}\n")).collect();
    files.replace(BOOT_CLEANUP, Some(&lines), 0o644)?;
    Ok(vec![format!("Running containers still use {}, which the next boot deletes.", left.join(" and "))])
}
