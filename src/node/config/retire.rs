//! Cleans up containerd's images and snapshots, and a snapshotter's data, when a node stops starting images lazily with it.
//!
//! Images are carried to the snapshotter that comes next. The agent has finished its own by then. containerd never had the
//! blobs of the stock snapshotter's lazy images, so those are removed, to be pulled again.

use rustix::mount::{UnmountFlags, unmount};

use super::removal::remove_snapshots;
use crate::node::{
    Doing, Error, Notes,
    containerd::{
        Runtime,
        carry::{carry, forget},
        inventory::Inventory,
    },
    host::{Host, OVERLAY, SOCI, mounts::Mounts},
};

/// A tmpfiles.d config that has systemd delete the remaining folders at the next boot. The snapshotter's name ends it.
const BOOT_CLEANUP: &str = "/etc/tmpfiles.d/soci-proxy-retired";

pub struct Retirement<'a> {
    pub snapshotter: &'static str,
    pub before: &'a Host,
    pub after: &'a Host,
}

impl Retirement<'_> {
    /// What containerd has in each of its namespaces.
    pub async fn inventories(&self) -> Result<Vec<(Runtime, Inventory)>, Error> {
        let mut all = Vec::new();
        for runtime in Runtime::connect(self.before.containerd_socket()).await?.in_each_namespace().await? {
            all.push((runtime.clone(), Inventory::take(&runtime, self.snapshotter).await?));
        }
        Ok(all)
    }

    /// Returns a message if a container that is not the kubelet's would lose its files.
    pub async fn obstacle(&self) -> Result<Option<String>, Error> {
        if Runtime::connect(self.before.containerd_socket()).await.is_err() {
            return Ok(None);
        }
        Ok(self.inventories().await?.iter().find_map(|(runtime, inventory)| {
            let is_lazy = |snapshot| inventory.snapshots.as_ref().is_some_and(|all| all.is_lazy(snapshot));
            let mut foreign = inventory.foreign_containers();
            let id = &foreign.find(|own| !self.after.has_plugin(self.snapshotter) || is_lazy(&own.snapshot))?.id;
            let namespace = runtime.namespace();
            Some(format!("The container {id:?} in containerd's namespace {namespace:?} has its files in the snapshotter. Remove it."))
        }))
    }

    /// Removes the lazy images, and carries the others to the next snapshotter. This is safe while containers run.
    pub async fn images(&self) -> Result<Notes, Error> {
        let (mut removed, stays) = (0, self.after.cri_snapshotter() == self.snapshotter);
        // containerd may not know the stock snapshotter yet, and so its images get there by way of overlayfs.
        let next = Some(self.after.cri_snapshotter()).filter(|&next| next != SOCI).unwrap_or(OVERLAY);
        for (runtime, inventory) in self.inventories().await? {
            for (image, source) in
                inventory.images.iter().filter_map(|image| Some((image, image.unpacked_in(self.snapshotter)?)))
            {
                let is_local = inventory.is_sound(image) && !inventory.is_lazy(image);
                match next {
                    _ if stays && is_local => {}
                    _ if !stays && image.unpacked_in(next).is_some() => {}
                    OVERLAY if is_local => drop(carry(&runtime, &inventory, image, source, OVERLAY).await?),
                    _ if image.has_blobs || !image.was_pulled => {}
                    _ => {
                        forget(&runtime, image).await?;
                        removed += 1;
                    }
                }
            }
        }
        Ok(Notes::from_iter(
            (removed > 0).then(|| format!("Removed {removed} lazy images, which will be pulled again.")),
        ))
    }

    /// Removes the lazy snapshots, or all of them if the plugin is being removed. No lazy container may be running, and the
    /// kubelet must be stopped.
    pub async fn snapshots(&self) -> Result<(), Error> {
        let (keeps_plugin, data) = (self.after.has_plugin(self.snapshotter), self.before.data_of(self.snapshotter));
        for (runtime, inventory) in self.inventories().await? {
            remove_snapshots(&runtime, &data, &inventory, |all, name| !keeps_plugin || all.is_lazy(name)).await?;
        }
        Ok(())
    }

    /// Deletes the snapshotter's data, once it has stopped.
    pub fn data(&self) -> Result<Notes, Error> {
        let (data, mounts) = (self.before.data_of(self.snapshotter), Mounts::read()?);
        if data.is_in_use() {
            return Ok(vec![format!("A snapshotter still runs, so its data stays in {}.", data.0.display())]);
        }
        for place in mounts.layers.iter().filter(|_| self.snapshotter == SOCI) {
            unmount(place, UnmountFlags::DETACH).doing(format_args!("cannot unmount {place}"))?;
        }
        // containerd may have forgotten the snapshotter before its containers' folders were moved.
        data.set_aside(mounts.roots_in(&data).flat_map(|root| &root.folders))?;
        if mounts.roots_in(&data).next().is_none() {
            let _ = std::fs::remove_dir_all(data.aside());
        }
        data.delete()?;
        let (left, cleanup) = (data.aside().display().to_string(), format!("{BOOT_CLEANUP}-{}.conf", self.snapshotter));
        if !data.aside().exists() {
            return Ok(Notes::new());
        }
        self.before.files.replace(&cleanup, Some(&format!("R! {left:?}\nR! {cleanup:?}\n")), 0o644)?;
        Ok(vec![format!("Running containers still use {left}, which the next boot deletes.")])
    }
}
