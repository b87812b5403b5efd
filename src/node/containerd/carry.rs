//! Carries unpacked images over when containerd switches from one snapshotter to another.
//!
//! With `discard_unpacked_layers`, containerd has no blobs to unpack again. It goes on listing such an image, so the
//! kubelet never pulls it, and its containers fail with "content digest not found". These snapshotters all keep a layer as
//! a plain overlayfs folder, so hard links give the new one the same layers, with no download and no more space.

use std::process::Stdio;

use tokio::process::Command;
use tracing::info;

use super::{
    Runtime,
    inventory::{Inventory, NodeImage, SNAPSHOT_REFERENCE, UnpackedAt},
    messages::SnapshotMount,
    snapshots::{CHAIN_LABEL, Snapshots},
};
use crate::{
    config::is_essential,
    node::{
        Error,
        host::{AGENT, OVERLAY, SOCI},
    },
    store::nonce,
};

/// The result of `carry`.
#[derive(Clone, Copy, PartialEq)]
pub enum Carried {
    Over,
    /// Linking failed, but containerd has the image's blobs, and unpacks them when a container needs the image.
    Unneeded,
    /// Linking failed and nothing uses the image, so it was removed. It is pulled again when it is needed.
    Forgotten,
}

/// Carries over to the snapshotter `to` the kubelet's images that were unpacked before CRI used it.
pub async fn adopt_images(containerd_socket: &str, to: &'static str) -> Result<(), Error> {
    let runtime = Runtime::connect(containerd_socket).await?;
    let ours = Inventory::take(&runtime, to).await?;
    ours.snapshots.as_ref().ok_or_else(|| format!("containerd has yet to be restarted with the snapshotter {to}"))?;
    for image in ours.images.iter().filter(|image| !ours.is_sound(image) && !ours.is_broken(image)) {
        let Some(source) = image.unpacked_in(OVERLAY).or(image.unpacked_in(SOCI)) else { continue };
        let theirs = Snapshots::list(&runtime, &source.snapshotter).await?;
        if theirs.is_some_and(|theirs| theirs.contains(&source.top) && !theirs.is_lazy(&source.top)) {
            if carry(&runtime, &ours, image, source, to).await? == Carried::Over {
                info!(image = image.title(), "carried an image over from {}", source.snapshotter);
            }
        } else if image.was_pulled && !image.has_blobs {
            forget(&runtime, image).await?;
        }
    }
    Ok(())
}

/// Gives overlayfs too the images that a node needs in order to be set up, for a node that loses its settings at a reboot.
pub async fn spare_essential_images(containerd_socket: &str) -> Result<(), Error> {
    let runtime = Runtime::connect(containerd_socket).await?;
    let ours = Inventory::take(&runtime, AGENT).await?;
    for image in ours.images.iter().filter(|image| !image.has_blobs && image.unpacked_in(OVERLAY).is_none()) {
        if let Some(source) =
            image.unpacked_in(AGENT).filter(|_| image.references().any(|own| is_essential(&own.repository)))
        {
            copy(&runtime, source, OVERLAY, "--link").await?;
        }
    }
    Ok(())
}

/// Deletes every name of the image. The kubelet pulls it again when a pod needs it, with that pod's credentials.
pub async fn forget(runtime: &Runtime, image: &NodeImage) -> Result<(), Error> {
    for name in &image.names {
        runtime.delete_image(name).await?;
    }
    Ok(())
}

/// Makes the image usable in the snapshotter `to`. `source` must not be lazy.
pub async fn carry(
    runtime: &Runtime,
    inventory: &Inventory,
    image: &NodeImage,
    source: &UnpackedAt,
    to: &str,
) -> Result<Carried, Error> {
    // Hard links fail between file systems. A real copy is worth its space only for an image that is needed.
    match copy(runtime, source, to, "--link").await {
        Ok(()) => Ok(Carried::Over),
        Err(_) if image.has_blobs => Ok(Carried::Unneeded),
        Err(_) if image.was_pulled && !image.is_pinned && !inventory.is_used(image) => {
            forget(runtime, image).await.map(|()| Carried::Forgotten)
        }
        Err(_) => copy(runtime, source, to, "--reflink=auto").await.map(|()| Carried::Over),
    }
}

async fn copy(runtime: &Runtime, source: &UnpackedAt, to: &str, how: &str) -> Result<(), Error> {
    let from = &source.snapshotter;
    let work = async |runtime: &Runtime| {
        let (theirs, ours) = tokio::try_join!(Snapshots::list(runtime, from), Snapshots::list(runtime, to))?;
        let (theirs, ours) =
            theirs.zip(ours).ok_or_else(|| format!("containerd does not have both {from} and {to}"))?;
        let view = runtime.view(from, &nonce(), &source.top).await?;
        let layers = Vec::from_iter(theirs.chain(&source.top).zip(folders(&view, "lowerdir=")));
        for (layer, folder) in layers.into_iter().rev().filter(|(layer, _)| !ours.contains(&layer.name)) {
            let key = format!("soci-proxy-{}", nonce());
            let target = runtime.prepare(to, &key, &layer.parent).await?;
            let mut cp = Command::new("cp");
            cp.args(["--archive", "--no-target-directory", how, "--", folder]).args(folders(&target, "upperdir="));
            match cp.stdin(Stdio::null()).stderr(Stdio::null()).status().await {
                Ok(status) if status.success() => {}
                _ => return Err(format!("`cp` could not copy {folder}: check the disk's free space").into()),
            }
            runtime.commit(to, &key, &layer.name, [(CHAIN_LABEL.into(), layer.name.clone())].into()).await?;
        }
        runtime.label_blob(&source.config, [(format!("{SNAPSHOT_REFERENCE}{to}"), source.top.clone())].into()).await
    };
    runtime.leased(work).await
}

/// The folders in one option of an overlay mount, from the top down. A snapshot of one folder is a bind mount.
fn folders<'a>(mount: &'a SnapshotMount, option: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    mount.options.iter().find_map(|own| own.strip_prefix(option)).unwrap_or(&mount.source).split(':')
}
