//! Speaks for a node that has the stock snapshotter, and so no agent. Without this, such a node would seem not to need the
//! proxy, although its lazy images do for as long as they exist.

use std::{path::Path, time::Duration};

use reqwest::Method;
use tokio::time::sleep;

use super::{STOCK, presence::Presence};
use crate::{
    node::{
        Error,
        agent::Rounds,
        containerd::{Runtime, inventory::Inventory},
        host::{Host, SOCI, kubernetes::OwnNode},
    },
    soci::{NODE_HEADER, NodeStatus},
    store,
    telemetry::metrics::host_name,
};

/// Each report lists all of containerd's images and snapshots.
const REPORT_EVERY: Duration = Duration::from_secs(15);

/// This never returns.
pub async fn keep_reporting(node: &OwnNode, proxy: Option<&Presence>) {
    let (mut rounds, key, mut shown) =
        (Rounds::new("report the node's lazy images", Duration::ZERO), store::nonce(), None);
    loop {
        let report = async {
            let images = lazy_images().await?;
            if shown.as_ref() != Some(&images) {
                node.set_needed(&images).await?;
            }
            let status = NodeStatus { name: host_name(), health: STOCK.into(), ..NodeStatus::default() };
            let (status, Some(proxy)) = (status.with_unfinished(&*shown.insert(images)), proxy) else { return Ok(()) };
            let remote = proxy.way.any_repository().await?.with_headers([(NODE_HEADER, key.clone())]);
            Ok(remote.exchange(Method::PUT, NodeStatus::PATH, store::json(&status)).await.map(drop)?)
        };
        rounds.is_done(Box::pin(report).await).await;
        sleep(REPORT_EVERY).await;
    }
}

async fn lazy_images() -> Result<Vec<String>, Error> {
    let (mut images, host) = (Vec::new(), Host::read(Path::new("/"))?);
    for runtime in Runtime::connect(host.containerd_socket()).await?.in_each_namespace().await? {
        let inventory = Inventory::take(&runtime, SOCI).await?;
        images.extend(inventory.images.iter().filter(|image| inventory.is_lazy(image)).map(|image| image.title()));
    }
    Ok(images)
}
