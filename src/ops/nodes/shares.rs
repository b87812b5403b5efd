//! Keeps each node's report within a limit of memory that addresses share.
//!
//! When the memory is full, the address that holds the most loses its oldest report. A flood from one address then
//! displaces only itself, while a fleet behind one address may still use all the memory.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use super::HeldReport;
use crate::{base::clock::Timestamp, starts::NodeId};

/// What the four collections take for one report, when they are as sparse as they get.
const OVERHEAD: usize = 640;
const EXPIRE_EVERY: Duration = Duration::from_secs(60);

pub struct Shares {
    limit: usize,
    lasts: Duration,
    values: HashMap<NodeId, Arc<HeldReport>>,
    by_age: BTreeSet<(IpAddr, Timestamp, NodeId)>,
    /// The bytes that are held in all, and by each address.
    used: usize,
    held: HashMap<IpAddr, usize>,
    by_size: BTreeSet<(usize, IpAddr)>,
    expired_at: Timestamp,
}

impl Shares {
    pub fn new(limit: usize, lasts: Duration) -> Self {
        let (values, by_age, used, held, by_size, expired_at) = Default::default();
        Self { limit, lasts, values, by_age, used, held, by_size, expired_at }
    }

    pub fn get(&self, node: NodeId) -> Option<&Arc<HeldReport>> {
        self.values.get(&node).filter(|value| value.made_at().age() < self.lasts)
    }

    pub fn values(&self) -> impl Iterator<Item = &Arc<HeldReport>> {
        self.values.values().filter(|value| value.made_at().age() < self.lasts)
    }

    pub fn insert(&mut self, node: NodeId, value: Arc<HeldReport>) {
        self.remove(node);
        self.expire();
        self.by_age.insert((value.address(), value.made_at(), node));
        self.change_share(value.address(), |held| held + OVERHEAD + value.bytes());
        self.values.insert(node, value);
        while self.used > self.limit
            && let Some(&(_, address)) = self.by_size.last()
            && let Some(&(.., oldest)) = self.by_age.range((address, Timestamp(0), NodeId([0; _]))..).next()
        {
            self.remove(oldest);
        }
    }

    fn expire(&mut self) {
        if self.expired_at.age() > EXPIRE_EVERY {
            self.expired_at = Timestamp::now();
            let expired = Vec::from_iter(self.by_age.iter().filter(|(_, at, _)| at.age() >= self.lasts).copied());
            expired.into_iter().for_each(|(.., node)| self.remove(node));
        }
    }

    fn remove(&mut self, node: NodeId) {
        if let Some(value) = self.values.remove(&node) {
            self.by_age.remove(&(value.address(), value.made_at(), node));
            self.change_share(value.address(), |held| held - OVERHEAD - value.bytes());
        }
    }

    fn change_share(&mut self, address: IpAddr, change: impl FnOnce(usize) -> usize) {
        let before = self.held.remove(&address).unwrap_or(0);
        let after = change(before);
        self.by_size.remove(&(before, address));
        self.used = self.used - before + after;
        if after > 0 {
            self.held.insert(address, after);
            self.by_size.insert((after, address));
        }
    }
}
