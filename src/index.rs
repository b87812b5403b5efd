//! Decides which SOCI index each node gets, and keeps every index that was announced fetchable.
//!
//! - `announcements` records the v1 indexes that nodes have been told of.
//! - `referrers` finds an image's index: one that we build, or the upstream's own if a rule trusts that.
//! - `generations` adds what has been learnt since.
//! - `gate` keeps the indexes that we have not checked from snapshotters.
//! - `variants` makes the v2 images that `-soci` tags name.
//! - `repair` generates again what was announced and then lost.

mod announcements;
mod gate;
mod generations;
mod reachable;
mod referrers;
mod repair;
mod variants;

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use self::generations::IndexChoice;
pub use self::{
    announcements::{Announcements, Shelf},
    gate::Gate,
    generations::Generations,
    referrers::{Lookups, Referrers},
    repair::Repair,
    variants::{Converter, Variants},
};
use crate::{
    base::fault::{Classify, Fault},
    cache,
    manifests::{self, Resolved},
    oci::{Digest, Manifest, RepositoryId, Tag},
    policy::{self, Policy},
    soci::INDEX_V1,
    starts::{Client, learning},
    store,
    upstream::{self, Remote},
    ztoc,
};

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

    pub policy: Arc<Policy>,
    pub repair: Arc<Repair>,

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

    /// Lists the referrers. A snapshotter takes the first index in the list, so that is the one chosen for its node.
    pub async fn referrers(&self, remote: &Remote, query: Query<'_>) -> Result<Referrers, Error> {
        if query.wants_index() && self.policy.decisions().lazy_stopped {
            return Ok(Referrers::Complete(Vec::new()));
        }
        let shelf = Box::pin(self.lookups.shelf_for(remote, query)).await;
        let mut found = self.lookups.find(remote, query, shelf).await?;
        if let Referrers::Complete(listed) = &mut found
            && let Some(first) = listed.first().filter(|_| query.wants_index() && query.client != Client::Ordinary)
        {
            let choice = match query.client {
                Client::Stock => match Box::pin(self.generations.choose(remote, query.subject, query)).await {
                    IndexChoice::Later => IndexChoice::Later,
                    choice => {
                        let index = if let IndexChoice::Index(index) = choice { index } else { first.clone() };
                        Box::pin(self.generations.take_turn(remote, query.subject, index, query)).await
                    }
                },
                _ => match self.generations.plain_index(remote, query.subject, shelf).await? {
                    Some(plain) => IndexChoice::Index(plain),
                    None => return Ok(Referrers::Complete(Vec::new())),
                },
            };
            let IndexChoice::Index(chosen) = choice else { return Ok(query.later()) };
            listed.retain(|other| *other != chosen);
            listed.insert(0, chosen);
        }
        Ok(found)
    }
}

#[cfg(test)]
mod tests;
