//! Decides which SOCI index each node gets, and keeps every index that was announced fetchable.
//!
//! - `announcements` records the v1 indexes that nodes have been told of.
//! - `referrers` finds an image's index: one that we build, or the upstream's own if a rule trusts that.
//! - `generations` adds what has been learnt since, and `nodes` leaves out the layers that a node already holds.
//! - `gate` keeps the indexes that we have not checked from snapshotters.
//! - `variants` makes the v2 images that `-soci` tags name.
//! - `repair` generates again what was announced and then lost.

mod announcements;
mod backlog;
mod gate;
mod generations;
mod nodes;
mod reachable;
mod referrers;
mod repair;
mod variants;

use std::{sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::{Instant, timeout_at};

use self::generations::{IndexChoice, PrefetchTurn};
pub use self::{
    announcements::Announcements,
    gate::Gate,
    generations::Generations,
    nodes::{NodeReport, Nodes},
    referrers::{Lookups, Referrers},
    repair::Repair,
    variants::{Converter, Variants},
};
use crate::{
    base::fault::{Classify, Fault},
    cache,
    config::{Rules, is_essential},
    manifests::{self, Resolved},
    oci::{Digest, Manifest, Referrer, RepositoryId, Tag},
    policy::{self, Policy},
    soci::INDEX_V1,
    starts::{
        Client, NodeId,
        learning::{self, STOCK_MOUNT_TIMEOUT},
    },
    store,
    upstream::{self, Remote},
    ztoc,
};

/// A node's mount timeout is rounded down to one of these seconds, because each can have an index of its own.
const MOUNT_TIMEOUTS: [u64; 6] = [STOCK_MOUNT_TIMEOUT.as_secs(), 60, 120, 300, 600, 1800];

/// Reading a node's report may take this long, and so may making an index from it. Otherwise the node gets the whole index.
const STEP_WAIT: Duration = Duration::from_millis(700);
/// An index may be found just before the deadline. The steps that choose among its forms then still get this long.
const GRACE: Duration = Duration::from_millis(300);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error(transparent)]
    Indexer(#[from] ztoc::Error),
    #[error(transparent)]
    Learning(#[from] learning::Error),
    #[error(transparent)]
    Policy(#[from] policy::Error),
    #[error("the proxy keeps this manifest from snapshotters, so the node pulls in full: {0}")]
    Withheld(String),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Upstream(error) => error.fault(),
            Self::Store(error) => error.fault(),
            Self::Cache(error) => error.fault(),
            Self::Manifests(error) => error.fault(),
            Self::Indexer(error) => error.fault(),
            Self::Learning(error) => error.fault(),
            Self::Policy(error) => error.fault(),
            Self::Withheld(_) => Fault::Impossible,
        }
    }
}

/// One request for a manifest's referrers.
#[derive(Clone, Copy)]
pub struct Query<'a> {
    pub subject: Digest,
    pub artifact_type: Option<&'a str>,
    /// The time that this client has already spent on earlier, empty pages.
    pub waited: Duration,
    /// A request for an index is answered by this time, with an empty page if need be.
    pub deadline: Instant,
    pub client: Client,
}

impl Query<'_> {
    /// The snapshotter waits 3 s for a page. A query's deadline is this long after the arrival of its request.
    pub const PAGE_WAIT: Duration = Duration::from_secs(2);

    /// The empty page that has the client ask again.
    fn later(&self) -> Referrers {
        Referrers::Building { waited: self.waited_until_now() }
    }

    pub fn waited_until_now(&self) -> Duration {
        self.waited + (self.deadline - Self::PAGE_WAIT).elapsed()
    }

    /// The time until which a step may run that could take up to `patience`.
    fn within(&self, patience: Duration) -> Instant {
        self.deadline.min(Instant::now() + patience)
    }

    pub fn wants_index(&self) -> bool {
        self.artifact_type == Some(INDEX_V1)
    }
}

pub struct Indexes {
    pub lookups: Arc<Lookups>,
    pub generations: Arc<Generations>,
    pub nodes: Arc<Nodes>,
    pub policy: Arc<Policy>,
    pub repair: Arc<Repair>,
    pub rules: Rules,
    pub variants: Arc<Variants>,
}

impl Indexes {
    /// As [`Variants::resolve`].
    pub async fn variant(&self, remote: &Remote, tag: &Tag, behind: &Tag) -> Result<Resolved, Error> {
        self.variants.resolve(remote, tag, behind).await
    }

    /// As [`Variants::revive`].
    pub async fn revive_variant(&self, remote: &Remote, variant: &Manifest) {
        self.variants.revive(remote, variant).await;
    }

    /// As [`Lookups::note_pull`].
    pub fn note_pull(&self, repository: &RepositoryId) {
        self.lookups.note_pull(repository);
    }

    /// As [`Lookups::index_unasked`].
    pub fn index_unasked(&self, remote: &Remote, image: Digest) -> impl Future<Output = ()> + use<> {
        self.lookups.clone().index_unasked(remote.clone(), image)
    }

    /// As [`Repair::repair`].
    pub async fn repair(&self, remote: &Remote, digest: Digest) -> Result<bool, Error> {
        self.repair.repair(remote, digest).await
    }

    /// Whether this query is to be told that there is no index, whatever has been announced.
    fn withholds_index(&self, remote: &Remote, query: Query<'_>) -> bool {
        // A snapshotter without a key may be asking about layers that it has mounted, so it is told of earlier indexes.
        let must_pull_in_full = matches!(query.client, Client::Stock(Some(_)))
            && is_essential(remote.repository())
            && !self.rules.of(remote.id()).index;
        query.wants_index() && (self.policy.decisions().lazy_stopped || must_pull_in_full)
    }

    /// Lists the referrers. A snapshotter takes the first index in the list, so that is the one chosen for its node.
    pub async fn referrers(&self, remote: &Remote, query: Query<'_>) -> Result<Referrers, Error> {
        if self.withholds_index(remote, query) {
            return Ok(Referrers::Complete(Vec::new()));
        }
        let mut found = self.lookups.find(remote, query).await?;
        if let (Referrers::Complete(listed), Client::Stock(node), true) =
            (&mut found, query.client, query.wants_index())
        {
            match Box::pin(self.choose(remote, query, listed, node)).await? {
                IndexChoice::Index(chosen) => {
                    listed.retain(|other| *other != chosen);
                    listed.insert(0, chosen);
                }
                IndexChoice::Listed => {}
                IndexChoice::Later => found = query.later(),
            }
        }
        Ok(found)
    }

    async fn choose(
        &self,
        remote: &Remote,
        query: Query<'_>,
        listed: &[Referrer],
        node: Option<NodeId>,
    ) -> Result<IndexChoice, Error> {
        let Query { subject: image, waited, .. } = query;
        let Some(first) = listed.first() else { return Ok(IndexChoice::Listed) };
        let holdings = OptionFuture::from(node.map(|node| self.nodes.holdings(node, query.within(STEP_WAIT) + GRACE)))
            .await
            .flatten()
            .unwrap_or_default();
        let mount_timeout = timeout_class(holdings.mount_timeout);
        let whole = match self.generations.choose(remote, image, mount_timeout, query).await {
            IndexChoice::Index(chosen) => chosen,
            IndexChoice::Listed => first.clone(),
            later => return Ok(later),
        };
        let in_time = || query.within(STEP_WAIT) + GRACE;
        let held =
            timeout_at(in_time(), self.nodes.held(&holdings, remote, image)).await.ok().flatten().unwrap_or_default();
        let turn =
            PrefetchTurn { mount_timeout, held: &held, may_wait: waited < self.rules.of(remote.id()).index_wait };
        Ok(match self.generations.take_turn(remote, image, whole, turn, query.deadline).await {
            IndexChoice::Index(whole) => {
                let shortened = timeout_at(in_time(), self.nodes.without(remote, &whole, &held)).await;
                IndexChoice::Index(shortened.ok().flatten().unwrap_or(whole))
            }
            later => later,
        })
    }
}

fn timeout_class(seconds: Option<u64>) -> Duration {
    let class = MOUNT_TIMEOUTS.into_iter().rfind(|&class| Some(class) <= seconds);
    class.map_or(STOCK_MOUNT_TIMEOUT, Duration::from_secs)
}

#[cfg(test)]
mod tests;
