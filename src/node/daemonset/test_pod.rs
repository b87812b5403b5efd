//! What the pod of `helm test` runs before and after the container that is to start lazily.

use std::{path::Path, time::Duration};

use k8s_openapi::api::core::v1::Event;
use kube::{Api, Client, Config, api::ListParams};
use tokio::time::sleep;

use crate::{
    node::{
        Doing, Error,
        containerd::{Runtime, carry::forget, inventory::Inventory},
        host::{
            AGENT, Host,
            kubernetes::{COMPONENT, PodEvent, ask},
        },
    },
    oci::ImageName,
};

/// Each of the two waits is for up to this many seconds.
const LOOKS: usize = 60;

/// Removes the image from the node, where an earlier test has left it.
pub async fn forget_image(name: &ImageName) -> Result<(), Error> {
    let runtime = Runtime::connect(Host::read(Path::new("/"))?.containerd_socket()).await?;
    // The kubelet may still be deleting the containers of the last test.
    for _ in 0..LOOKS {
        let inventory = Inventory::take(&runtime, AGENT).await?;
        match inventory.images.iter().find(|image| image.references().any(|own| own == *name)) {
            Some(image) if inventory.is_used(image) || image.is_pinned => sleep(Duration::from_secs(1)).await,
            Some(image) => return forget(&runtime, image).await.and(runtime.collect_garbage().await),
            None => return Ok(()),
        }
    }
    Err(format!("this node uses {name}, so it would not be pulled: set test.image to an image that no pod has").into())
}

/// Returns what the agent has said of the lazy start of the pod with this UID, and fails with what it has said otherwise.
pub async fn judge(uid: &str, name: &ImageName) -> Result<String, Error> {
    let config = Config::incluster().doing("this runs only in a pod")?;
    let events =
        Api::<Event>::default_namespaced(Client::try_from(config).doing("the pod's service account cannot be used")?);
    let wanted = ListParams::default().fields(&format!("involvedObject.uid={uid},source={COMPONENT}"));
    for _ in 0..LOOKS {
        for event in ask(events.list(&wanted)).await? {
            match (event.reason.as_deref(), event.message.filter(|own| own.contains(name.repository.as_str()))) {
                (Some(PodEvent::LAZY), Some(message)) => return Ok(message),
                (Some(PodEvent::FULL), Some(message)) => return Err(message.into()),
                _ => {}
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
    Err(format!("the node's agent has said nothing of {name}: see the node's label soci-proxy/health").into())
}
