//! Takes the reports of nodes' agents, and makes the index that leaves out the layers which a node already holds.
//!
//! A snapshotter gets a random key each time it starts, and sends it with every request. Its agent reports under the
//! same key. A report therefore affects nobody else, and needs no login. After a restart the key is new, so the
//! snapshotter gets whole indexes again, which cover every layer that it had mounted.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::backlog::Backlog;
use crate::{
    cache::Cache,
    clock::Timestamp,
    lru::{Lru, lru},
    manifests::{Manifests, config_of},
    oci::{Digest, Referrer},
    soci::{self, Holdings, NodeStatus},
    store::{self, Key, Prefix, Store},
    upstream::Remote,
};

/// An agent has its report stored again every ten minutes. One that has died must not mislead us for long.
const REPORT_LASTS: Duration = Duration::from_secs(30 * 60);
/// This is enough for about 20,000 nodes that hold 100 layers each.
const MEMORY_FOR_REPORTS: u64 = 32 << 20;
/// Anyone who can pull can report, so writes to the bucket are limited. 10,000 nodes at rest need 17 a second.
const WRITES_A_SECOND: f64 = 20.0;
/// This lets 2,000 nodes report a new image at once.
const WRITE_BURST: Duration = Duration::from_secs(100);
const MAX_LISTED: usize = 20_000;
const READS_AT_ONCE: usize = 64;

/// The hash of a snapshotter's key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct NodeId(blake3::Hash);

impl NodeId {
    pub fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key))
    }

    /// The first 64 bits, which is how a mount URL names the node.
    pub fn short(self) -> u64 {
        self.0.as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}

#[derive(Serialize, Deserialize)]
struct Report {
    received_at: Timestamp,
    #[serde(default)]
    address: Option<IpAddr>,
    holdings: Holdings,
}

/// A node's last report, as operators see it.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub status: NodeStatus,
    pub address: Option<IpAddr>,
    /// The layers that its snapshotter holds.
    pub layers: usize,
    pub reported_at: String,
}

impl From<&Report> for NodeReport {
    fn from(Report { received_at, address, holdings }: &Report) -> Self {
        let (status, reported_at) = (holdings.status.clone().unwrap_or_default(), received_at.to_string());
        Self { status, address: *address, layers: holdings.chains.len(), reported_at }
    }
}

/// Reports are kept in memory and in the bucket. They are too short-lived for the cache folder.
pub struct Nodes {
    store: Arc<Store>,
    cache: Arc<Cache>,
    manifests: Arc<Manifests>,
    reports: Lru<NodeId, Arc<Report>>,
    /// What has been read of reports, without their chains, and when each was read or written.
    summaries: Lru<NodeId, (Timestamp, NodeReport)>,
    writes: Backlog,
}

impl Nodes {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>) -> Arc<Self> {
        let size = |_: &_, report: &Arc<Report>| 512 + 12 * report.holdings.chains.len() as u32;
        let reports = lru(MEMORY_FOR_REPORTS).weigher(size).time_to_live(REPORT_LASTS).build();
        let summaries = lru(MAX_LISTED as u64).time_to_idle(REPORT_LASTS).build();
        Arc::new(Self { store, cache, manifests, reports, summaries, writes: Backlog::new(WRITES_A_SECOND) })
    }

    /// Returns false if the bucket could not take the report just now, so that the agent must send it again.
    pub async fn receive(&self, node: NodeId, address: IpAddr, holdings: Holdings) -> bool {
        if self.reports.get(&node).is_some_and(|known| known.holdings == holdings) {
            return true;
        }
        let report = Report { received_at: Timestamp::now(), address: Some(address), holdings };
        let is_stored = !self.store.has_bucket()
            || (self.writes.admits(1, WRITE_BURST)
                && self.store.put_in_bucket(&Key::Node(node.0), store::json(&report)).await.is_ok());
        if is_stored {
            self.reports.insert(node, report.into());
        }
        is_stored
    }

    /// The host name of a node that has reported here, or that has just asked for an index.
    pub fn name_of(&self, node: NodeId) -> Option<String> {
        let here = self.reports.get(&node).and_then(|report| report.holdings.status.clone());
        here.or_else(|| Some(self.summaries.get(&node)?.1.status))
            .map(|status| status.name)
            .filter(|name| !name.is_empty())
    }

    /// Lists the nodes of the region whose agents have reported lately, by their names.
    pub async fn list(&self) -> Result<Vec<NodeReport>, store::Error> {
        let mut all = Vec::from_iter(self.reports.iter().map(|(_, report)| (report.received_at, (&*report).into())));
        let stored = if self.store.has_bucket() { self.store.list(&Prefix::Nodes).await? } else { Vec::new() };
        let read = |(key, written): (Key, Timestamp)| async move {
            let Key::Node(hash) = key else { return None };
            if let Some(known) = self.summaries.get(&NodeId(hash)).filter(|(at, _)| *at >= written) {
                return Some(known);
            }
            let report: Report = self.store.get_json_or_miss(&key).await?;
            let summary = (written.max(report.received_at), NodeReport::from(&report));
            self.summaries.insert(NodeId(hash), summary.clone());
            Some(summary)
        };
        let recent = Vec::from_iter(stored.into_iter().filter(|(_, at)| at.age() < REPORT_LASTS).take(MAX_LISTED));
        let read: Vec<_> = stream::iter(recent).map(read).buffer_unordered(READS_AT_ONCE).collect().await;
        all.extend(read.into_iter().flatten());
        // A snapshotter that has restarted has reported under two keys.
        all.sort_by(|(at, one), (other_at, other)| (&one.status.name, other_at).cmp(&(&other.status.name, at)));
        let (mut seen, all) = (HashSet::new(), all.into_iter().map(|(_, report): (_, NodeReport)| report));
        Ok(all.filter(|report| seen.insert((report.status.name.clone(), report.address))).collect())
    }

    /// Reads the newest report, which another replica may have received.
    pub(super) async fn holdings(&self, node: NodeId, until: Instant) -> Option<Holdings> {
        let stored = timeout_at(until, self.store.get_json_or_miss(&Key::Node(node.0))).await.ok().flatten();
        let reports = self.reports.get(&node).into_iter().chain(stored.map(Arc::new));
        let newest = reports.max_by_key(|report: &Arc<Report>| report.received_at)?;
        self.summaries.insert(node, (newest.received_at, (&*newest).into()));
        (newest.received_at.age() < REPORT_LASTS).then(|| newest.holdings.clone())
    }

    /// Returns those of the image's layers that a node holds.
    pub(super) async fn held(&self, holdings: &Holdings, remote: &Remote, image: Digest) -> Option<BTreeSet<Digest>> {
        let image = Some(image).filter(|_| !holdings.chains.is_empty())?;
        let image = self.manifests.get(remote, image).await.ok()?.image()?;
        Some(holdings.among(&image.layers, &config_of(&self.cache, remote, &image).await.ok()??.diff_ids))
    }

    /// Returns the index `whole` without the `held` layers, or `None` if it has none of them.
    pub(super) async fn without(&self, remote: &Remote, whole: &Referrer, held: &BTreeSet<Digest>) -> Option<Referrer> {
        let whole = self.manifests.get(remote, whole.digest().filter(|_| !held.is_empty())?).await.ok()?;
        let index = soci::without_layers(&whole, held)?;
        // No history lists this index, so no other node gets it. The node that asked may fetch it from any replica.
        self.manifests.keep(remote.id(), &index).await.ok()?;
        Some(soci::referrer(&index))
    }
}
