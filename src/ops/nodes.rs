//! Takes the reports of nodes' agents, and lists them for operators.
//!
//! An agent reports under a random key, which is new each time that it starts. A report therefore affects nobody else,
//! and needs no login.

mod shares;

use std::{collections::HashSet, net::IpAddr, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::shares::Shares;

use crate::{
    base::{backlog::Backlog, clock::Timestamp, lru::Lru},
    soci::NodeStatus,
    starts::NodeId,
    store::{self, Key, Prefix, Store},
};

/// An unchanged report is stored again after this long.
const RENEW_AFTER: Duration = Duration::from_secs(10 * 60);
/// An agent that has died must not mislead operators for long.
const REPORT_LASTS: Duration = Duration::from_secs(30 * 60);
/// This is enough for about 35,000 nodes.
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
struct StoredReport {
    received_at: Timestamp,
    address: IpAddr,
    status: NodeStatus,
}

/// A node's last report, as operators see it.
#[derive(Clone, Serialize, Deserialize)]
pub struct NodeReport {
    #[serde(flatten)]
    pub status: NodeStatus,
    pub address: Option<IpAddr>,

    pub reported_at: String,
}

/// A report as it is kept in memory.
#[derive(Clone)]
struct HeldReport {
    report: StoredReport,
    /// The bucket need not be read again for a report that was written up to this time.
    current_at: Timestamp,
}

impl HeldReport {
    fn new(report: StoredReport) -> Self {
        Self { current_at: report.received_at, report }
    }

    fn name(&self) -> &str {
        &self.report.status.name
    }

    fn listed(&self) -> NodeReport {
        let StoredReport { received_at, address, status } = &self.report;
        NodeReport { status: status.clone(), address: Some(*address), reported_at: received_at.to_string() }
    }

    fn address(&self) -> IpAddr {
        self.report.address
    }

    fn made_at(&self) -> Timestamp {
        self.report.received_at
    }

    /// The memory that it takes on the heap.
    fn bytes(&self) -> usize {
        // The allocator adds up to this much to each text.
        const SLACK: usize = 24;
        let status = &self.report.status;
        let texts = status.texts().map(|text| text.capacity() + SLACK).sum::<usize>();
        size_of::<HeldReport>()
            + (status.findings.capacity() + status.unfinished.capacity()) * size_of::<String>()
            + texts
    }
}

/// Reports are kept in memory and in the bucket. They are too short-lived for the cache folder.
pub struct Nodes {
    store: Arc<Store>,
    reports: Mutex<Shares>,
    writes: Backlog,
    writers: Lru<IpAddr, Arc<Backlog>>,
}

impl Nodes {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let reports = Shares::new(MEMORY_FOR_REPORTS, REPORT_LASTS).into();
        let (writes, writers) = (Backlog::new(WRITES_A_SECOND), Lru::new(MAX_WRITERS).time_to_idle(WRITE_BURST));
        Arc::new(Self { store, reports, writes, writers })
    }

    fn known(&self, node: NodeId) -> Option<Arc<HeldReport>> {
        self.reports.lock().get(node).cloned()
    }

    /// Returns false if the bucket could not take the report just now, so that the agent must send it again.
    pub async fn receive(&self, node: NodeId, address: IpAddr, status: NodeStatus) -> bool {
        if self.known(node).is_some_and(|known| known.report.status == status && known.made_at().age() < RENEW_AFTER) {
            return true;
        }
        let report = StoredReport { received_at: Timestamp::now(), address, status };
        let is_stored = !self.store.has_bucket()
            || (self.admits_write(address)
                && self.store.put_in_bucket(&Key::Node(node.0.into()), store::json(&report)).await.is_ok());
        if is_stored {
            self.reports.lock().insert(node, HeldReport::new(report).into());
        }
        is_stored
    }

    fn admits_write(&self, address: IpAddr) -> bool {
        let own = self.writers.get_with(address, || Backlog::new(WRITES_OF_A_NODE).into());
        self.writes.admits(1, if own.admits(1, WRITE_BURST) { WRITE_BURST } else { WRITE_BURST / 2 })
    }

    /// Notes a report that was read from the bucket, where it had been written by `written`.
    fn note_stored(&self, node: NodeId, report: StoredReport, written: Timestamp) {
        let mut reports = self.reports.lock();
        let own = reports.get(node).filter(|own| own.report.received_at >= report.received_at);
        let mut known = own.map_or_else(|| HeldReport::new(report), |own| HeldReport::clone(own));
        known.current_at = known.current_at.max(written);
        reports.insert(node, known.into());
    }

    /// The host name of a node that has reported here, or that has been listed here.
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
        // An agent that has restarted has reported under two keys.
        all.sort_by(|one, other| (one.name(), other.made_at()).cmp(&(other.name(), one.made_at())));
        let mut seen = HashSet::new();
        Ok(all.iter().filter(|known| seen.insert((known.name(), known.address()))).map(|own| own.listed()).collect())
    }
}
