//! What the nodes' agents have reported, and the index that leaves out what a node already holds.
//!
//! A snapshotter gets a random key each time it starts, and sends it with every request. Its agent reports under the
//! same key. A report therefore affects nobody else, and needs no login. After a restart the key is new, so the
//! snapshotter gets whole indexes again, which cover every layer that it had mounted.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{Registry, backlog::Backlog, recent};
use crate::{
    cache::Error,
    clock::Timestamp,
    oci::{Digest, Referrer},
    soci::{self, Holdings},
    store::{self, Key, Store},
    upstream::Remote,
};

/// An agent has its report stored again every ten minutes. One that has died must not mislead us for long.
const REPORT_LASTS: Duration = Duration::from_secs(30 * 60);
/// About 20,000 nodes that hold 100 layers each.
const MEMORY_FOR_REPORTS: u64 = 32 << 20;
/// Anyone who can pull can report, so writes to the bucket are limited. 10,000 nodes at rest need 17 a second.
const WRITES_A_SECOND: f64 = 20.0;
/// This lets 2,000 nodes report a new image at once.
const WRITE_BURST: Duration = Duration::from_secs(100);
/// For each of reading a report and making an index from it. Past it, the node gets the whole index.
const PATIENCE: Duration = Duration::from_secs(1);

/// The hash of a snapshotter's key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NodeId(blake3::Hash);

impl NodeId {
    pub fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key))
    }
}

#[derive(Serialize, Deserialize)]
struct Report {
    received_at: Timestamp,
    holdings: Holdings,
}

/// Reports are kept in memory and in the bucket. They are too short-lived for the cache folder.
pub struct Nodes {
    store: Arc<Store>,
    reports: moka::sync::Cache<NodeId, Arc<Report>>,
    writes: Backlog,
}

impl Nodes {
    pub fn new(store: Arc<Store>) -> Self {
        let size = |_: &_, report: &Arc<Report>| 256 + 12 * report.holdings.chains.len() as u32;
        let reports = recent(MEMORY_FOR_REPORTS).weigher(size).time_to_live(REPORT_LASTS).build();
        Self { store, reports, writes: Backlog::new(WRITES_A_SECOND, WRITE_BURST) }
    }

    /// False if the bucket could not take the report just now, so that the agent must send it again.
    pub async fn receive(&self, node: NodeId, holdings: Holdings) -> bool {
        if self.reports.get(&node).is_some_and(|known| known.holdings == holdings) {
            return true;
        }
        let report = Report { received_at: Timestamp::now(), holdings };
        let is_stored = self.store.bucket.is_none()
            || (self.writes.admits(1)
                && self.store.put_in_bucket(&Key::node(&node.0), store::json(&report)).await.is_ok());
        if is_stored {
            self.reports.insert(node, report.into());
        }
        is_stored
    }

    /// The newest report, which another replica may have received.
    async fn holdings(&self, node: NodeId) -> Option<Holdings> {
        let stored = timeout(PATIENCE, self.store.recall_json(&Key::node(&node.0))).await.ok().flatten();
        let reports = self.reports.get(&node).into_iter().chain(stored.map(Arc::new));
        let newest = reports.max_by_key(|report: &Arc<Report>| report.received_at)?;
        (newest.received_at.age() < REPORT_LASTS).then(|| newest.holdings.clone())
    }
}

impl Registry {
    /// The first of `listed`, without the layers that this node holds. `None` if it holds none of them.
    pub(super) async fn index_for_node(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        listed: &[Referrer],
        node: NodeId,
    ) -> Option<Referrer> {
        let whole = listed.first()?.digest()?;
        let holdings = self.nodes.holdings(node).await.filter(|holdings| !holdings.chains.is_empty())?;
        timeout(PATIENCE, self.leave_out(remote, image, whole, &holdings)).await.ok()?.ok()?
    }

    async fn leave_out(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        whole: Digest,
        holdings: &Holdings,
    ) -> Result<Option<Referrer>, Error> {
        let (image, whole) =
            tokio::try_join!(self.manifest_by_digest(remote, image), self.manifest_by_digest(remote, whole))?;
        let Some(image) = image.image() else { return Ok(None) };
        let diff_ids = self.indexer.config(remote, &image).await?.map(|config| config.rootfs.diff_ids);
        let held = holdings.among(&image.layers, &diff_ids.unwrap_or_default());
        let Some(index) = soci::without_layers(&whole, &held) else { return Ok(None) };
        // It is in no history, so it never leads. The node that asked may fetch it from any replica.
        self.keep_manifest(remote, &index).await?;
        Ok(Some(soci::referrer(&index)))
    }
}
