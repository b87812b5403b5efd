//! Takes the reports of nodes' agents, and makes the index that leaves out the layers which a node already holds.
//!
//! A snapshotter gets a random key each time it starts, and sends it with every request. Its agent reports under the
//! same key. A report therefore affects nobody else, and needs no login. After a restart the key is new, so the
//! snapshotter gets whole indexes again, which cover every layer that it had mounted.

mod shares;

use std::{
    collections::{BTreeSet, HashSet},
    mem,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use self::shares::Shares;
use super::backlog::Backlog;
use crate::{
    base::{clock::Timestamp, lru::Lru},
    cache::Cache,
    manifests::{Manifests, config_of},
    oci::{Digest, Referrer},
    soci::{self, Holdings, NodeStatus, ShortChain},
    starts::NodeId,
    store::{self, Key, Prefix, Store},
    upstream::Remote,
};

/// An agent has its report stored again every ten minutes. One that has died must not mislead us for long.
const REPORT_LASTS: Duration = Duration::from_secs(30 * 60);
/// This is enough for about 18,000 nodes that hold 100 layers each.
const MEMORY_FOR_REPORTS: usize = 32 << 20;
/// Anyone who can pull can report, so writes to the bucket are limited. 10,000 nodes at rest need 17 a second.
const WRITES_A_SECOND: f64 = 20.0;
/// This lets 2,000 nodes report a new image at once.
const WRITE_BURST: Duration = Duration::from_secs(100);
/// One node writes no more often than this. An address that does may use only half of the burst, which leaves the rest
/// to others.
const WRITES_OF_A_NODE: f64 = 0.1;
/// The most addresses whose writes are remembered. That is as many as can write during one burst's time.
const MAX_WRITERS: u64 = 4096;
const READS_AT_ONCE: usize = 64;

#[derive(Clone, Serialize, Deserialize)]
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

/// A report as it is kept in memory.
#[derive(Clone)]
struct HeldReport {
    /// Its chains have been taken out, because a set takes over twice the memory of a slice.
    report: Report,
    layers: usize,
    /// This is `None` for a report that another replica has received, which is kept only to be listed.
    chains: Option<Box<[ShortChain]>>,
    /// The bucket need not be read again for a report that was written up to this time.
    current_at: Timestamp,
}

impl HeldReport {
    fn new(mut report: Report, keeps_chains: bool) -> Self {
        let chains = mem::take(&mut report.holdings.chains);
        let (layers, current_at) = (chains.len(), report.received_at);
        Self { report, layers, chains: keeps_chains.then(|| chains.into_iter().collect()), current_at }
    }

    fn holdings(&self) -> Option<Holdings> {
        Some(Holdings { chains: self.chains.as_ref()?.iter().copied().collect(), ..self.report.holdings.clone() })
    }

    fn name(&self) -> &str {
        self.report.holdings.status.as_ref().map_or("", |status| &status.name)
    }

    fn listed(&self) -> NodeReport {
        let Report { received_at, address, holdings } = &self.report;
        let (status, reported_at) = (holdings.status.clone().unwrap_or_default(), received_at.to_string());
        NodeReport { status, address: *address, layers: self.layers, reported_at }
    }

    fn address(&self) -> IpAddr {
        self.report.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into())
    }

    fn made_at(&self) -> Timestamp {
        self.report.received_at
    }

    /// The memory that it takes on the heap.
    fn bytes(&self) -> usize {
        // The allocator adds up to this much to each text.
        const SLACK: usize = 24;
        let of_status = |NodeStatus { name, version, health, findings }: &NodeStatus| {
            let texts = [name, version, health].into_iter().chain(findings);
            findings.capacity() * size_of::<String>() + texts.map(|text| text.capacity() + SLACK).sum::<usize>()
        };
        size_of::<HeldReport>()
            + self.chains.as_deref().map_or(0, size_of_val)
            + self.report.holdings.status.as_ref().map_or(0, of_status)
    }
}

/// Reports are kept in memory and in the bucket. They are too short-lived for the cache folder.
pub struct Nodes {
    store: Arc<Store>,
    cache: Arc<Cache>,
    manifests: Arc<Manifests>,
    reports: Mutex<Shares>,
    writes: Backlog,
    writers: Lru<IpAddr, Arc<Backlog>>,
}

impl Nodes {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>) -> Arc<Self> {
        let reports = Shares::new(MEMORY_FOR_REPORTS, REPORT_LASTS).into();
        let (writes, writers) = (Backlog::new(WRITES_A_SECOND), Lru::new(MAX_WRITERS).time_to_idle(WRITE_BURST));
        Arc::new(Self { store, cache, manifests, reports, writes, writers })
    }

    fn known(&self, node: NodeId) -> Option<Arc<HeldReport>> {
        self.reports.lock().get(node).cloned()
    }

    /// Returns false if the bucket could not take the report just now, so that the agent must send it again.
    pub async fn receive(&self, node: NodeId, address: IpAddr, holdings: Holdings) -> bool {
        if self.known(node).and_then(|known| known.holdings()).is_some_and(|known| known == holdings) {
            return true;
        }
        let report = Report { received_at: Timestamp::now(), address: Some(address), holdings };
        let is_stored = !self.store.has_bucket()
            || (self.admits_write(address)
                && self.store.put_in_bucket(&Key::Node(node.0.into()), store::json(&report)).await.is_ok());
        if is_stored {
            self.reports.lock().insert(node, HeldReport::new(report, true).into());
        }
        is_stored
    }

    fn admits_write(&self, address: IpAddr) -> bool {
        let own = self.writers.get_with(address, || Backlog::new(WRITES_OF_A_NODE).into());
        self.writes.admits(1, if own.admits(1, WRITE_BURST) { WRITE_BURST } else { WRITE_BURST / 2 })
    }

    /// Notes a report that was read from the bucket, where it had been written by `written`.
    fn note_stored(&self, node: NodeId, report: Report, written: Timestamp) {
        let mut reports = self.reports.lock();
        let own = reports.get(node).filter(|own| own.report.received_at >= report.received_at);
        let mut known = own.map_or_else(|| HeldReport::new(report, false), |own| HeldReport::clone(own));
        known.current_at = known.current_at.max(written);
        reports.insert(node, known.into());
    }

    /// The host name of a node that has reported here, or that has just asked for an index.
    pub fn name_of(&self, node: NodeId) -> Option<String> {
        self.known(node).map(|known| known.name().to_owned()).filter(|name| !name.is_empty())
    }

    /// Lists the nodes of the region whose agents have reported lately, by their names.
    pub async fn list(&self) -> Result<Vec<NodeReport>, store::Error> {
        let stored = if self.store.has_bucket() { self.store.list(&Prefix::Nodes).await? } else { Vec::new() };
        let read = |(key, written): (Key, Timestamp)| async move {
            if let Key::Node(hash) = key
                && written.age() < REPORT_LASTS
                && self.known(NodeId(hash.into())).is_none_or(|known| known.current_at < written)
                && let Some(report) = self.store.get_json_or_miss(&key).await
            {
                self.note_stored(NodeId(hash.into()), report, written);
            }
        };
        stream::iter(stored).for_each_concurrent(READS_AT_ONCE, read).await;
        let mut all = Vec::from_iter(self.reports.lock().values().cloned());
        // A snapshotter that has restarted has reported under two keys.
        all.sort_by(|one, other| (one.name(), other.made_at()).cmp(&(other.name(), one.made_at())));
        let mut seen = HashSet::new();
        Ok(all.iter().filter(|known| seen.insert((known.name(), known.address()))).map(|own| own.listed()).collect())
    }

    /// Reads the newest report, which another replica may have received.
    pub(super) async fn holdings(&self, node: NodeId, until: Instant) -> Option<Holdings> {
        let key = Key::Node(node.0.into());
        let stored: Option<Report> = timeout_at(until, self.store.get_json_or_miss(&key)).await.ok().flatten();
        let own = self.known(node);
        let is_newest = |stored: &Report| own.as_ref().is_none_or(|own| own.made_at() <= stored.received_at);
        let Some(stored) = stored.filter(is_newest) else { return own?.holdings() };
        let holdings = (stored.received_at.age() < REPORT_LASTS).then(|| stored.holdings.clone())?;
        self.note_stored(node, stored, Timestamp::default());
        Some(holdings)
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
