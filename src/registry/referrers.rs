//! Referrers: the upstream's, behind the SOCI indexes that we have announced.
//!
//! The snapshotter asks once for each image and keeps the answer, "none" too. It waits only 3 s for
//! one, but follows any number of empty pages, so that is what it gets while the index is built.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::OptionFuture;
use tokio::time::timeout;
use tracing::{info, warn};

use super::{
    NodeId, Registry,
    announcements::{Announced, History},
    recent,
};
use crate::{
    cache::Error,
    config::is_essential,
    flight::{Flight, Flights},
    oci::{Digest, Image, Referrer, Tag},
    soci::INDEX_V1,
    store,
    telemetry::metrics::Waiting,
    upstream::{self, Remote},
};

const PAGE_WAIT: Duration = Duration::from_secs(2);
/// With an index in hand, a slow upstream may delay a node by this much.
const UPSTREAM_WAIT: Duration = Duration::from_secs(1);
/// Until then nodes are not held up for a build that has just failed.
const REBUILD_AFTER: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: u64 = 10_000;

pub enum Referrers {
    Complete(Vec<Referrer>),
    /// Ask again, saying that this much time has been spent.
    Building {
        waited: Duration,
    },
}

#[derive(Clone, Copy)]
pub enum Asker {
    /// With its node's ID, where the node has an agent.
    Snapshotter(Option<NodeId>),
    Other,
}

type Subject = (Remote, Digest);
type Listing = Result<Vec<Referrer>, Error>;

pub struct Lookups {
    upstream: Flights<Subject, Listing>,
    indexes: Flights<Subject, Listing>,
    unindexable: moka::sync::Cache<Subject, ()>,
    failed: moka::sync::Cache<Subject, Error>,
}

impl Default for Lookups {
    fn default() -> Self {
        Self {
            upstream: Flights::default(),
            indexes: Flights::default(),
            unindexable: recent(MAX_REMEMBERED).build(),
            failed: recent(MAX_REMEMBERED).time_to_live(REBUILD_AFTER).build(),
        }
    }
}

impl Lookups {
    pub fn failure_of(&self, remote: &Remote, image: Digest) -> Option<String> {
        self.failed.get(&(remote.key(), image)).map(|error| error.to_string())
    }
}

impl Registry {
    /// `waited` is what earlier pages have cost this client.
    pub async fn referrers(
        self: &Arc<Self>,
        remote: &Remote,
        subject: Digest,
        artifact_type: Option<&str>,
        waited: Duration,
        asker: Asker,
    ) -> Result<Referrers, Error> {
        // A snapshotter without a key may be asking about layers that it has mounted, so it is told of earlier indexes.
        let must_pull_in_full = matches!(asker, Asker::Snapshotter(Some(_)))
            && is_essential(remote.repository())
            && !self.rule(remote).index;
        if artifact_type == Some(INDEX_V1) && (self.policy().lazy_stopped || must_pull_in_full) {
            self.refuse_denied(remote, subject).await?;
            return Ok(Referrers::Complete(Vec::new()));
        }
        let mut found = self.find_referrers(remote, subject, artifact_type, waited).await?;
        if let (Referrers::Complete(listed), Some(INDEX_V1), Asker::Snapshotter(node)) =
            (&mut found, artifact_type, asker)
        {
            match OptionFuture::from(node.map(|node| self.index_for_node(remote, subject, listed, node)))
                .await
                .flatten()
            {
                Some(own) => listed.insert(0, own),
                None => self.choose_for_node(remote, subject, listed).await,
            }
            self.snapshotter_was_told(remote, subject, listed, waited);
        }
        Ok(found)
    }

    async fn find_referrers(
        self: &Arc<Self>,
        remote: &Remote,
        subject: Digest,
        artifact_type: Option<&str>,
        waited: Duration,
    ) -> Result<Referrers, Error> {
        self.refuse_denied(remote, subject).await?;
        if artifact_type == Some(INDEX_V1) {
            self.note_use(remote, subject);
            let lookup = self.look_for_index(remote, subject);
            let history = self.history(remote, subject).await.unwrap_or_default();
            if !history.is_empty() {
                let fresh = timeout(UPSTREAM_WAIT, remote.briefly(lookup)).await.ok().and_then(Result::ok);
                return Ok(Referrers::Complete(fresh.unwrap_or_else(|| merge(&history, Vec::new(), None))));
            }
            let wait = PAGE_WAIT.min(self.rule(remote).index_wait.saturating_sub(waited));
            if !wait.is_zero() {
                self.indexer.hurry(subject);
                let _waiting = Waiting::begin();
                return match timeout(wait, lookup).await {
                    Ok(found) => found.map(Referrers::Complete),
                    Err(_) => Ok(Referrers::Building { waited: waited + wait }),
                };
            }
        }
        let listed = self.upstream_referrers(remote, subject).await?;
        // Whoever looks for signatures must not be held up by our store.
        let history = self
            .history(remote, subject)
            .await
            .or_else(|error| if artifact_type == Some(INDEX_V1) { Err(error) } else { Ok(History::default()) })?;
        Ok(Referrers::Complete(merge(&history, listed, artifact_type)))
    }

    /// For an image whose layers are being pulled in full, so that the next node need not.
    pub(super) async fn index_unasked(self: Arc<Self>, remote: Remote, image: Digest) {
        self.note_use(&remote, image);
        let has_index = self.history(&remote, image).await.is_ok_and(|history| !history.is_empty());
        if !has_index && self.is_worth_building(&(remote.clone(), image)) {
            drop(self.look_for_index(&remote, image));
        }
    }

    /// Returns once the image has an index or is known to get none, whatever has failed before.
    pub(super) async fn index_now(self: &Arc<Self>, remote: &Remote, image: Digest) -> Result<(), Error> {
        let subject = (remote.key(), image);
        self.lookups.failed.invalidate(&subject);
        let listed = self.look_for_index(remote, image).await?;
        self.lookups.failed.get(&subject).filter(|_| listed.is_empty()).map_or(Ok(()), Err)
    }

    fn is_worth_building(&self, subject: &Subject) -> bool {
        // A queue that was full for warming may have room for a node.
        let may_try = self.lookups.failed.get(subject).is_none_or(|error| matches!(error, Error::Busy));
        may_try && !self.lookups.unindexable.contains_key(subject)
    }

    fn look_for_index(self: &Arc<Self>, remote: &Remote, image: Digest) -> Flight<Listing> {
        self.lookups.indexes.join((remote.clone(), image), self.clone().settle_index(remote.clone(), image))
    }

    /// The image's SOCI indexes, once it has the upstream's own, or ours, or it is known to get none.
    async fn settle_index(self: Arc<Self>, remote: Remote, image: Digest) -> Listing {
        let mut history = match self.history(&remote, image).await {
            // The same layers give the same index again.
            Err(store::Error::Damaged) => History::default(),
            recorded => recorded?,
        };
        let listed = self.upstream_referrers(&remote, image).await;
        if let Some(theirs) = listed.iter().flatten().find(|referrer| referrer.is_of_type(INDEX_V1)) {
            history = self.adopt(&remote, image, history, theirs).await?;
        }
        // Its zTOCs are the upstream's, and may go with it.
        let is_withdrawn = history.first().is_some_and(|first| first.prefetch.is_none())
            && listed.as_ref().is_ok_and(|listed| listed.iter().all(|other| !other.is_of_type(INDEX_V1)));
        if history.is_empty() || is_withdrawn {
            history =
                Some(self.build(remote.clone(), image).await).filter(|built| !built.is_empty()).unwrap_or(history);
        }
        if !history.is_empty() {
            let history = self.newest_generation(&remote, image, history.clone()).await.unwrap_or(history);
            return Ok(merge(&history, listed.unwrap_or_default(), Some(INDEX_V1)));
        }
        // "None" is said only when both the store and the upstream say so. Another replica may have
        // announced an index while our own build was failing.
        let history = self.history(&remote, image).await?;
        Ok(merge(&history, if history.is_empty() { listed? } else { listed.unwrap_or_default() }, Some(INDEX_V1)))
    }

    async fn adopt(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        history: History,
        theirs: &Referrer,
    ) -> Result<History, Error> {
        let is_new = |digest: &Digest| history.iter().all(|known| known.referrer.digest() != Some(*digest));
        let Some(digest) = theirs.digest().filter(is_new) else { return Ok(history) };
        match self.manifest_by_digest(remote, digest).await {
            Ok(index) => self.announce(remote, image, &history, (theirs.clone(), None), &index).await,
            // The tag that lists referrers outlives them.
            Err(Error::Upstream(upstream::Error::NotFound)) => Ok(history),
            Err(error) => Err(error),
        }
    }

    /// Empty if the image gets no index, for now or for good.
    async fn build(self: &Arc<Self>, remote: Remote, image: Digest) -> History {
        let subject = (remote.key(), image);
        if !self.is_worth_building(&subject) {
            return History::default();
        }
        let built = async {
            let manifest = match self.manifest_by_digest(&remote, image).await {
                Err(Error::Upstream(upstream::Error::NotFound | upstream::Error::Denied(_))) => {
                    return Ok(History::default());
                }
                manifest => manifest?,
            };
            let layers = match manifest.image().filter(Image::is_runnable) {
                Some(parsed) => self.indexer.index(&remote, image, &parsed).await?,
                None => Vec::new(),
            };
            if layers.is_empty() {
                self.lookups.unindexable.insert(subject.clone(), ());
                return Ok(History::default());
            }
            let history = self.announce_ours(&remote, &manifest, &layers).await?;
            info!(repository = %remote, manifest = %image, layers = layers.len(), "the image has a SOCI index");
            Ok(history)
        };
        built.await.unwrap_or_else(|error: Error| {
            warn!(repository = %remote, manifest = %image, %error, "the index build failed; nodes pull in full for now");
            self.lookups.failed.insert(subject.clone(), error);
            History::default()
        })
    }

    /// From its API, or else from the tag that stands in for one.
    fn upstream_referrers(self: &Arc<Self>, remote: &Remote, subject: Digest) -> Flight<Listing> {
        let (registry, from) = (self.clone(), remote.clone());
        self.lookups.upstream.join((remote.clone(), subject), async move {
            if let Some(listed) = from.referrers(&subject).await? {
                return Ok(listed);
            }
            match registry.resolve(&from, &Tag::for_referrers_of(&subject)).await {
                Ok(list) => Ok(list.manifest.children()),
                Err(Error::Upstream(upstream::Error::NotFound)) => Ok(Vec::new()),
                Err(error) => Err(error),
            }
        })
    }
}

fn merge(history: &[Announced], listed: Vec<Referrer>, artifact_type: Option<&str>) -> Vec<Referrer> {
    let mut seen = HashSet::new();
    let all = history.iter().map(|announced| announced.referrer.clone()).chain(listed);
    all.filter(|referrer| artifact_type.is_none_or(|wanted| referrer.is_of_type(wanted)))
        .filter(|referrer| referrer.digest().is_none_or(|digest| seen.insert(digest)))
        .collect()
}
