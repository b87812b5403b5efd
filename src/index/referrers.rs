//! Lists a manifest's referrers: first the SOCI indexes that we have announced, and then the upstream's own referrers.
//! The upstream's SOCI indexes are left out, unless a rule trusts them. A request for the index of an image that has
//! none starts its build.
//!
//! The snapshotter asks once for each image and keeps the answer, even an empty one. It waits only 3 s for a page, but
//! follows any number of empty pages, so it gets those while the index is being built.

use std::{collections::HashSet, sync::Arc, time::Duration};

use tokio::time::{sleep_until, timeout_at};
use tracing::{info, warn};

use super::{
    Announcements, Error, Generations, Query,
    announcements::{Announced, IndexHistory, Shelf},
};
use crate::{
    base::{
        flight::{Flight, Flights},
        lru::Lru,
    },
    catalog::ImageKey,
    config::Rules,
    manifests::{self, Manifests, Tags},
    oci::{Digest, Reference, Referrer, RepositoryId, Tag},
    soci::{self, INDEX_V1},
    starts::{Client, learning::Learning},
    store::{self, Key},
    telemetry::metrics::Waiting,
    upstream::{self, Remote},
    ztoc::{self, Indexer, Zstd},
};

/// When an index has been announced already, a slow upstream may delay a node by no more than this.
const UPSTREAM_WAIT: Duration = Duration::from_secs(1);
/// For this long after a build has failed, nodes are told at once that there is no index.
const REBUILD_AFTER: Duration = Duration::from_secs(30);
/// Deciding whether a node should wait may take this much of its first page's time.
const JUDGING_WAIT: Duration = Duration::from_millis(400);
/// A snapshotter asks for the index within this time of containerd's request for the manifest.
const PULL_BEGINS_WITHIN: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: u64 = 10_000;

pub enum Referrers {
    Complete(Vec<Referrer>),
    /// The index is being built, or it is not this node's turn yet. The client is to ask again, and to say that it has
    /// waited this long.
    Building {
        waited: Duration,
    },
}

type Shelved = (RepositoryId, Digest, Shelf);
type ReferrersAnswer = Result<Vec<Referrer>, Error>;

pub struct Lookups {
    announcements: Arc<Announcements>,
    generations: Arc<Generations>,
    indexer: Arc<Indexer>,
    learning: Arc<Learning>,
    manifests: Arc<Manifests>,
    tags: Arc<Tags>,
    rules: Rules,
    upstream_listings: Flights<ImageKey, ReferrersAnswer>,
    searches: Flights<Shelved, ReferrersAnswer>,
    unindexable: Lru<Shelved, ()>,
    failed: Lru<Shelved, Error>,
    pulling: Lru<RepositoryId, ()>,
}

impl Lookups {
    pub fn new(
        announcements: Arc<Announcements>,
        generations: Arc<Generations>,
        indexer: Arc<Indexer>,
        learning: Arc<Learning>,
        manifests: Arc<Manifests>,
        tags: Arc<Tags>,
        rules: Rules,
    ) -> Arc<Self> {
        Arc::new(Self {
            announcements,
            generations,
            indexer,
            learning,
            manifests,
            tags,
            rules,
            upstream_listings: Flights::default(),
            searches: Flights::default(),
            unindexable: Lru::new(MAX_REMEMBERED),
            failed: Lru::new(MAX_REMEMBERED).time_to_live(REBUILD_AFTER),
            pulling: Lru::new(MAX_REMEMBERED).time_to_live(PULL_BEGINS_WITHIN),
        })
    }

    /// Says why the image's last build failed, on any replica. Ask only about an image that has no index.
    pub async fn failure_of(&self, repository: &RepositoryId, image: Digest) -> Option<String> {
        self.announcements.store.get_json_or_miss(&Key::Failure(repository.clone(), image)).await
    }

    async fn has_zstd(&self, remote: &Remote, image: Digest) -> bool {
        let image = self.manifests.get(remote, image).await.ok().and_then(|manifest| manifest.image());
        image.is_some_and(|image| image.layers.iter().any(|layer| soci::is_zstd(&layer.media_type)))
    }

    pub(super) async fn shelf_for(&self, remote: &Remote, Query { subject, client, .. }: Query<'_>) -> Shelf {
        let is_apart = async || self.rules.of(remote.id()).trust_indexes || self.has_zstd(remote, subject).await;
        if client.key().is_some() && is_apart().await { Shelf::Agents } else { Shelf::Shared }
    }

    pub(super) async fn find(
        self: &Arc<Self>,
        remote: &Remote,
        query: Query<'_>,
        shelf: Shelf,
    ) -> Result<Referrers, Error> {
        let subject = query.subject;
        if query.wants_index() {
            match Box::pin(self.find_index(remote, query, shelf)).await? {
                Some(found) => return Ok(found),
                None if query.client.key().is_some() => return Ok(Referrers::Complete(Vec::new())),
                None => {}
            }
        }
        let listed = self.upstream_referrers(remote, subject).await?;
        let history = match self.announcements.history(remote.id(), subject, Shelf::Shared).await {
            // A failure of our store must not stop a client that is looking for signatures.
            Err(_) if !query.wants_index() => IndexHistory::default(),
            history => history?,
        };
        Ok(Referrers::Complete(merge(&history, listed, query.artifact_type)))
    }

    /// Answers by the query's deadline. Returns `None` if the image has no index yet, and the client is not to wait.
    async fn find_index(
        self: &Arc<Self>,
        remote: &Remote,
        query: Query<'_>,
        shelf: Shelf,
    ) -> Result<Option<Referrers>, Error> {
        let (Query { subject, waited, .. }, mut search) = (query, self.search(remote, query.subject, shelf));
        let may_wait = self.rules.of(remote.id()).index_wait.saturating_sub(waited);
        // With a slow bucket, an earlier page's search may end before this page has read the history.
        let history = tokio::select! {
            biased;
            history = self.announcements.history(remote.id(), subject, shelf) => history.unwrap_or_default(),
            found = &mut search => return found.map(Referrers::Complete).map(Some),
            () = sleep_until(query.deadline), if !may_wait.is_zero() => return Ok(Some(query.later())),
        };
        // An agent takes only our indexes, so it does not wait to hear of the upstream's.
        if !history.is_empty() && query.client.key().is_some() {
            return Ok(Some(Referrers::Complete(merge(&history, Vec::new(), None))));
        }
        if !history.is_empty() {
            let fresh = timeout_at(query.within(UPSTREAM_WAIT), remote.briefly(search)).await.ok().and_then(Result::ok);
            return Ok(Some(Referrers::Complete(fresh.unwrap_or_else(|| merge(&history, Vec::new(), None)))));
        }
        if may_wait.is_zero() || Box::pin(self.is_quicker_in_full(remote, query)).await {
            return Ok(None);
        }
        self.indexer.hurry(subject);
        let _waiting = Waiting::begin();
        let wait = may_wait.min(Query::PAGE_WAIT);
        match timeout_at(query.within(wait), search).await {
            Ok(found) => found.map(Referrers::Complete).map(Some),
            Err(_) => Ok(Some(Referrers::Building { waited: waited + wait })),
        }
    }

    /// Notes that a client other than a snapshotter has asked for a manifest, as containerd does to begin a pull.
    pub fn note_pull(&self, repository: &RepositoryId) {
        if self.rules.of(repository).lazy_zstd {
            self.pulling.insert(repository.clone(), ());
        }
    }

    /// Whether a node should pull the image in full at once, while the gzip copies of its layers are made.
    async fn is_quicker_in_full(&self, remote: &Remote, query: Query<'_>) -> bool {
        // A replica without a bucket may have lost its folder. A snapshotter that asks with no pull under way is then
        // restarting, and needs the index again, however long that takes.
        let has_copies = match query.client {
            Client::Ordinary => false,
            Client::Stock => {
                let is_new_pull = self.announcements.store.has_bucket() || self.pulling.contains_key(remote.id());
                is_new_pull && self.rules.of(remote.id()).lazy_zstd
            }
            Client::Agent(_) => true,
        };
        if !has_copies || !query.waited.is_zero() {
            return false;
        }
        let judge = async {
            let image = self.manifests.get(remote, query.subject).await.ok()?.image()?;
            Some(self.indexer.copies_take_too_long(remote, &image).await)
        };
        timeout_at(query.within(JUDGING_WAIT), judge).await == Ok(Some(true))
    }

    /// Starts the build for an image that a node is pulling in full, so that the next node can start it lazily.
    pub async fn index_unasked(self: Arc<Self>, remote: Remote, image: Digest) {
        let has_index = self.announcements.all_listed(remote.id(), image).await.is_ok_and(|listed| !listed.is_empty());
        if !has_index && self.is_worth_building(&(remote.id().clone(), image, Shelf::Shared)) {
            drop(self.search(&remote, image, Shelf::Shared));
        }
    }

    /// Returns once the image has its indexes or is known to get none. It tries again even if a build has just failed.
    pub async fn index_now(self: &Arc<Self>, remote: &Remote, image: Digest) -> Result<(), Error> {
        for shelf in self.has_zstd(remote, image).await.then_some(Shelf::Agents).into_iter().chain([Shelf::Shared]) {
            let subject = (remote.id().clone(), image, shelf);
            self.failed.remove(&subject);
            let listed = self.search(remote, image, shelf).await?;
            self.failed.get(&subject).filter(|_| listed.is_empty()).map_or(Ok(()), Err)?;
            // The first node makes whatever fails here.
            for layer in self.generations.plain_layers(remote, image, shelf).await.unwrap_or_default() {
                let _ = tokio::join!(
                    self.indexer.guide(remote, &layer),
                    Box::pin(self.learning.cut_now(remote, layer.layer.digest))
                );
            }
        }
        Ok(())
    }

    fn is_worth_building(&self, subject: &Shelved) -> bool {
        // A queue that was too full for warming may still have room for a node that waits.
        let may_try =
            self.failed.get(subject).is_none_or(|error| matches!(error, Error::Indexer(ztoc::Error::QueueFull)));
        may_try && !self.unindexable.contains_key(subject)
    }

    fn search(self: &Arc<Self>, remote: &Remote, image: Digest, shelf: Shelf) -> Flight<ReferrersAnswer> {
        self.searches
            .join((remote.id().clone(), image, shelf), self.clone().adopt_or_build(remote.clone(), image, shelf))
    }

    /// Lists the image's SOCI indexes, once it has the upstream's own or ours, or is known to get none.
    async fn adopt_or_build(self: Arc<Self>, remote: Remote, image: Digest, shelf: Shelf) -> ReferrersAnswer {
        let mut history = match self.announcements.history(remote.id(), image, shelf).await {
            // Nothing is lost with a damaged history, since the same layers give the same index again.
            Err(store::Error::Damaged) => IndexHistory::default(),
            recorded => recorded?,
        };
        let listed =
            if shelf == Shelf::Shared { self.upstream_referrers(&remote, image).await } else { Ok(Vec::new()) };
        if let Some(theirs) = listed.iter().flatten().find(|referrer| referrer.is_of_type(INDEX_V1)) {
            history = self.adopt(&remote, image, history, theirs).await?;
        }
        // When an upstream stops listing its index, it may delete the zTOCs too, so we build our own.
        let is_withdrawn = history.first().is_some_and(|first| !first.is_ours())
            && listed.as_ref().is_ok_and(|listed| listed.iter().all(|other| !other.is_of_type(INDEX_V1)));
        if history.is_empty() || is_withdrawn {
            history =
                Some(self.build(&remote, image, shelf).await).filter(|built| !built.is_empty()).unwrap_or(history);
        }
        if !history.is_empty() {
            let history = self.generations.announce_newest(&remote, image, history.clone()).await.unwrap_or(history);
            return Ok(merge(&history, listed.unwrap_or_default(), Some(INDEX_V1)));
        }
        // The list is empty only if both the store and the upstream say so. Another replica may have announced an index
        // while our own build was failing.
        let history = self.announcements.history(remote.id(), image, shelf).await?;
        Ok(merge(&history, if history.is_empty() { listed? } else { listed.unwrap_or_default() }, Some(INDEX_V1)))
    }

    /// Announces an index that the upstream lists.
    async fn adopt(
        &self,
        remote: &Remote,
        image: Digest,
        history: IndexHistory,
        theirs: &Referrer,
    ) -> Result<IndexHistory, Error> {
        let is_new = |digest: &Digest| history.iter().all(|known| known.referrer.digest() != Some(*digest));
        let Some(digest) = theirs.digest().filter(is_new) else { return Ok(history) };
        match self.manifests.get(remote, digest).await {
            Ok(index) => {
                let theirs = Announced::theirs(theirs.clone(), &index);
                self.announcements.announce(remote.id(), image, &history, theirs, &index).await
            }
            // The tag that lists referrers can still name an index that has been deleted.
            Err(manifests::Error::Upstream(upstream::Error::NotFound)) => Ok(history),
            Err(error) => Err(error.into()),
        }
    }

    /// Builds and announces our index. The history is empty if the build fails, or if the image can have no index.
    async fn build(&self, remote: &Remote, image: Digest, shelf: Shelf) -> IndexHistory {
        let subject = (remote.id().clone(), image, shelf);
        if !self.is_worth_building(&subject) {
            return IndexHistory::default();
        }
        let (store, failure) = (&self.announcements.store, Key::Failure(remote.id().clone(), image));
        let built = async {
            let manifest = match self.manifests.get(remote, image).await {
                Err(manifests::Error::Upstream(upstream::Error::NotFound | upstream::Error::Denied(_))) => {
                    return Ok(IndexHistory::default());
                }
                manifest => manifest?,
            };
            let earlier = self.announcements.covered_so_far(remote.id(), image).await?;
            let zstd = if shelf == Shelf::Agents { Zstd::Copied } else { (&self.rules.of(remote.id())).into() };
            let described = manifest.image().map(|image| image.layers).unwrap_or_default();
            let _harvests = Box::pin(self.learning.prepare_harvests(remote, &described)).await;
            let layers = self.indexer.index(remote, &manifest, zstd, earlier).await?;
            if layers.is_empty() {
                self.unindexable.insert(subject.clone(), ());
                if self.failure_of(remote.id(), image).await.is_some() {
                    store.delete_best_effort(&failure).await;
                }
                return Ok(IndexHistory::default());
            }
            Box::pin(self.learning.borrow_and_pack(remote, &layers)).await;
            let history = self.announcements.announce_ours(remote, &manifest, &layers, shelf).await?;
            info!(repository = %remote, manifest = %image, layers = layers.len(), "the image has a SOCI index");
            Ok(history)
        };
        let error: Error = match built.await {
            Ok(history) => return history,
            Err(error) => error,
        };
        warn!(repository = %remote, manifest = %image, %error, "the index build failed; nodes pull in full for now");
        store.put_best_effort(&failure, store::json(&error.to_string())).await;
        self.failed.insert(subject.clone(), error);
        IndexHistory::default()
    }

    async fn upstream_referrers(&self, remote: &Remote, subject: Digest) -> ReferrersAnswer {
        let (mut listed, rule) = (self.ask_upstream(remote, subject).await?, self.rules.of(remote.id()));
        listed.retain(|referrer| rule.trust_indexes || !referrer.is_of_type(INDEX_V1));
        Ok(listed)
    }

    /// Asks the upstream's referrers API, or reads the `sha256-<hex>` tag if the upstream has no such API.
    fn ask_upstream(&self, remote: &Remote, subject: Digest) -> Flight<ReferrersAnswer> {
        let (tags, from) = (self.tags.clone(), remote.clone());
        self.upstream_listings.join((remote.id().clone(), subject), async move {
            if let Some(listed) = from.referrers(&subject).await? {
                return Ok(listed);
            }
            match tags.resolve(&from, &Tag::for_referrers_of(&subject)).await {
                // Some registries take a tag of this form for the digest itself.
                Ok(list) if list.manifest.digest == subject => Ok(Vec::new()),
                Ok(list) => Ok(list.manifest.children()),
                Err(manifests::Error::Upstream(upstream::Error::NotFound)) => Ok(Vec::new()),
                Err(manifests::Error::Upstream(error)) if error.may_mean_absent() => {
                    // The login is not at fault if it opens the subject.
                    Ok(from.manifest(&Reference::Digest(subject)).await.map(|_| Vec::new())?)
                }
                Err(error) => Err(error.into()),
            }
        })
    }
}

/// Lists what we announced before what the upstream lists, each digest once, and only of the wanted type.
fn merge(history: &[Announced], listed: Vec<Referrer>, artifact_type: Option<&str>) -> Vec<Referrer> {
    let mut seen = HashSet::new();
    let all = history.iter().map(|announced| announced.referrer.clone()).chain(listed);
    all.filter(|referrer| artifact_type.is_none_or(|wanted| referrer.is_of_type(wanted)))
        .filter(|referrer| referrer.digest().is_none_or(|digest| seen.insert(digest)))
        .collect()
}
