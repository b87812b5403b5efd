//! Keeps every image that the kubelet can see usable.
//!
//! After the snapshotter restarts, its lazy layers are dead: nothing serves them. If a pod uses a broken image and the
//! node's own credentials can read it, the agent pulls it again by digest, so the pod gets the same image. Other broken
//! images are removed, and the kubelet pulls them again with the pod's pull secret, from the proxy or the registry.

use std::{path::Path, time::Duration};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Agent, Duty};
use crate::{
    node::{
        Error, SNAPSHOTTER_SOCKET,
        carry::{Carried, carry},
        doctor::ask_as_node,
        host::Host,
        inventory::{Image, Inventory},
        removal::{forget, remove_snapshots},
        runtime::Runtime,
        snapshots::{OVERLAY, SOCI, Snapshots},
        state::Aside,
    },
    oci::ImageName,
    upstream::Credential,
};

/// How long to wait for the proxy before images are left to the kubelet. After a boot, kube-proxy and a proxy on this
/// node need a few seconds to start.
const PROXY_WAIT: Duration = Duration::from_secs(30);
const ASK_EVERY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Repair;

impl Duty for Repair {
    const NAME: &str = "look after the images";
    const EVERY: Duration = Duration::from_secs(30);
    const AFTER_CHANGE: Option<Duration> = Some(Duration::from_secs(1));

    async fn round(&mut self, agent: &Agent) -> Result<(), Error> {
        let containerd = agent.containerd().await?;
        let inventory = Inventory::take(&containerd).await?;
        let dead = inventory.soci.as_ref().map_or(0, Snapshots::dead_layers);
        agent.metrics.dead_layers.set(dead as i64);
        if dead > 0 || inventory.images.iter().any(|image| inventory.is_broken(image)) {
            recover(agent, &containerd, &inventory).await?;
        }
        adopt(&containerd, &inventory).await
    }
}

async fn recover(agent: &Agent, containerd: &Runtime, inventory: &Inventory) -> Result<(), Error> {
    // Snapshots under containers that the kubelet did not create are kept, and so are the images that use them, because
    // those containers' own files could not be pulled again.
    let foreign = Vec::from_iter(inventory.foreign_containers().map(|container| container.snapshot.clone()));
    let is_doomed = |soci: &Snapshots, name: &str| {
        let mut kept = foreign.iter().flat_map(|top| soci.chain(top));
        soci.is_dead(name) && kept.all(|own| own.name != name)
    };
    let Some(soci) = &inventory.soci else { return Ok(()) };
    let can_go = |image: &&Image| image.top_in(SOCI).is_some_and(|top| !soci.contains(top) || is_doomed(soci, top));
    let broken = Vec::from_iter(inventory.images.iter().filter(|image| inventory.is_broken(image)).filter(can_go));
    if broken.is_empty() && !soci.iter().any(|snapshot| is_doomed(soci, &snapshot.name)) {
        return Ok(());
    }

    // Keep the dead snapshots until we know how to restore each image. Without them, containerd would ask the
    // snapshotter for the layers with no pull secret, and the snapshotter would remember the refusal as "no index".
    let host = Host::read(Path::new("/"))?;
    let ways = join_all(broken.iter().map(|image| way_to_restore(&host, inventory, image))).await;
    // An image with all its blobs needs no pull: containerd unpacks it again.
    for (image, _) in broken.iter().zip(&ways).filter(|(image, way)| way.is_none() && !image.has_blobs) {
        give_up(agent, containerd, image).await?;
    }
    // Containers may have come and gone during the wait.
    remove_snapshots(containerd, &agent.state, &Inventory::take(containerd).await?, Aside::CutOff, is_doomed).await?;

    let restore = async |image: &Image, (name, credential): (ImageName, Option<Credential>)| match async {
        Runtime::connect(SNAPSHOTTER_SOCKET).await?.pull(&name, credential.as_ref()).await
    }
    .await
    {
        Ok(()) => {
            info!(image = image.title(), "restored an image whose lazy layers were dead");
            agent.metrics.images.with_label_values(&["restored"]).inc();
            Ok(())
        }
        Err(cause) => {
            warn!(image = image.title(), "an image could not be restored: {cause}");
            give_up(agent, containerd, image).await
        }
    };
    let restores = broken.into_iter().zip(ways).filter_map(|(image, way)| Some(restore(image, way?)));
    join_all(Vec::from_iter(restores)).await.into_iter().collect()
}

/// Returns the name and the credential to pull the image with, or `None` if the pull should be left to the kubelet.
async fn way_to_restore(host: &Host, inventory: &Inventory, image: &Image) -> Option<(ImageName, Option<Credential>)> {
    let name = image.by_digest().filter(|_| inventory.is_used(image))?;
    let answer = timeout(PROXY_WAIT, async {
        loop {
            match ask_as_node(host, &name).await {
                Some(answer) if answer.as_ref().err().is_none_or(|error| !error.is_retryable()) => break answer,
                _ => sleep(ASK_EVERY).await,
            }
        }
    });
    let credential = answer.await.ok()?.ok()?;
    Some((name, credential))
}

async fn give_up(agent: &Agent, containerd: &Runtime, image: &Image) -> Result<(), Error> {
    forget(containerd, image).await?;
    info!(image = image.title(), "removed an image whose lazy layers were dead, so that it is pulled again");
    agent.metrics.images.with_label_values(&["dropped"]).inc();
    Ok(())
}

/// Carries over to the SOCI snapshotter the images that containerd had unpacked with overlayfs.
pub async fn adopt_images(containerd_socket: &str) -> Result<(), Error> {
    let containerd = Runtime::connect(containerd_socket).await?;
    adopt(&containerd, &Inventory::take(&containerd).await?).await
}

async fn adopt(containerd: &Runtime, inventory: &Inventory) -> Result<(), Error> {
    let is_new = |image: &&Image| inventory.soci.is_some() && !inventory.is_sound(image) && !inventory.is_broken(image);
    for image in inventory.images.iter().filter(is_new) {
        let Some(source) = image.unpacked_in(OVERLAY) else { continue };
        if carry(containerd, inventory, image, source, SOCI).await? == Carried::Over {
            info!(image = image.title(), "carried an image over from overlayfs");
        }
    }
    Ok(())
}
