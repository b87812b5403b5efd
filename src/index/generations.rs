//! Keeps an image's index up to date with what has been learnt. A generation covers the same layers as the plain index,
//! with the spans and the prefetch that their profiles call for at that time.
//!
//! A job waits for its slowest node, so all nodes that ask together get the same generation. If this replica could not
//! send one more prefetch before the stock snapshotter's mounts time out, that node waits for its turn, unless the
//! replica can redirect the prefetch. An agent always gets the plain index, and a start pack beside it.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};

use super::{
    Announcements, Error, GRACE, Query,
    announcements::{IndexHistory, Shelf},
};
use crate::{
    base::{backlog::Backlog, flight::Flights, lru::Lru},
    cache::Saturation,
    config::{Config, Redirect, Rules},
    manifests::Manifests,
    oci::{Digest, Manifest, Referrer, RepositoryId},
    soci::{self, IndexedLayer},
    starts::learning::{Audience, Learning},
    upstream::Remote,
};

/// The prefetch that a replica has promised must take no longer than this at `saturated_at`. It is a third of the stock
/// snapshotter's default timeout for a mount.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);
/// The snapshotter waits 3 s for a page of referrers, so each step here may take only some of that time.
const PATIENCE: Duration = Duration::from_millis(500);
/// A node that waits for its turn asks this often. A generation is worked out only once in this time.
const TURN: Duration = Duration::from_secs(1);
/// A node waits no longer than this for a new generation to be stored.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Which index a node gets.
pub(super) enum IndexChoice {
    Index(Referrer),
    /// The first that is listed.
    Listed,
    /// The node is to ask again.
    Later,
}

pub struct Generations {
    announcements: Arc<Announcements>,
    manifests: Arc<Manifests>,
    learning: Arc<Learning>,
    announcing: Flights<(RepositoryId, Digest), Result<IndexHistory, Error>>,
    /// The generation that was chosen a moment ago, for an image.
    chosen: Lru<(RepositoryId, Digest), Referrer>,
    /// The prefetch that this replica has told nodes to ask for, and has not sent yet.
    backlog: Backlog,
    rules: Rules,
    saturation: Arc<Saturation>,
}

impl Generations {
    pub fn new(
        config: &Config,
        announcements: Arc<Announcements>,
        manifests: Arc<Manifests>,
        learning: Arc<Learning>,
        saturation: Arc<Saturation>,
    ) -> Arc<Self> {
        let (chosen, backlog) = (Lru::new(4096).time_to_live(TURN), Backlog::new(config.saturated_at as f64));
        Arc::new(Self {
            announcements,
            manifests,
            learning,
            announcing: Flights::default(),
            chosen,
            backlog,
            rules: config.rules.clone(),
            saturation,
        })
    }

    /// Announces the generation that the profiles call for now, unless an upstream's index is first in the history.
    pub(super) async fn announce_newest(
        &self,
        remote: &Remote,
        image: Digest,
        history: IndexHistory,
    ) -> Result<IndexHistory, Error> {
        let Some((image, mut layers)) = self.plain(remote, image, &history).await? else { return Ok(history) };
        self.learning.borrow(remote, &layers, None).await;
        if history[0].shelf == Shelf::Agents {
            return Ok(history);
        }
        self.learning.add_prefetch(remote.id(), &mut layers, Audience::Stock).await?;
        match soci::index(Some(&image), &layers).digest {
            index if Some(index) == history[0].referrer.digest() => Ok(history),
            index => self.announce(remote, image, layers, index).await,
        }
    }

    /// Returns the index that an agent gets.
    pub(super) async fn plain_index(
        &self,
        remote: &Remote,
        image: Digest,
        shelf: Shelf,
    ) -> Result<Option<Referrer>, Error> {
        let history = self.announcements.history(remote.id(), image, shelf).await?;
        Ok(history.iter().find(|known| known.is_plain()).map(|plain| plain.referrer.clone()))
    }

    /// Returns the layers of that index.
    pub(super) async fn plain_layers(
        &self,
        remote: &Remote,
        image: Digest,
        shelf: Shelf,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let history = self.announcements.history(remote.id(), image, shelf).await?;
        Ok(self.plain(remote, image, &history).await?.map(|(_, layers)| layers).unwrap_or_default())
    }

    /// Chooses the generation for a node with the stock snapshotter.
    pub(super) async fn choose(
        &self,
        remote: &Remote,
        image: Digest,
        Query { waited, deadline, .. }: Query<'_>,
    ) -> IndexChoice {
        let in_time = || (deadline + GRACE).min(Instant::now() + PATIENCE);
        let name = (remote.id().clone(), image);
        if let Some(chosen) = self.chosen.get(&name) {
            return IndexChoice::Index(chosen);
        }
        let Ok(Ok(Some((history, image, layers)))) = timeout_at(in_time(), self.newest(remote, image)).await else {
            return IndexChoice::Listed;
        };
        let index = soci::index(Some(&image), &layers).digest;
        let find = |history: &IndexHistory| {
            history.iter().map(|known| &known.referrer).find(|known| known.digest() == Some(index)).cloned()
        };
        if let Some(known) = find(&history) {
            return IndexChoice::Index(self.chosen.get_with(name, || known));
        }
        match timeout_at(in_time(), self.announce(remote, image, layers, index)).await {
            Ok(Ok(history)) => find(&history).map_or(IndexChoice::Listed, IndexChoice::Index),
            Err(_) if waited < LONGEST_WAIT => IndexChoice::Later,
            _ => IndexChoice::Listed,
        }
    }

    /// Gives the node `index` once its prefetch can be sent in time. If that cannot be waited for, it gets the plain one.
    pub(super) async fn take_turn(
        &self,
        remote: &Remote,
        image: Digest,
        index: Referrer,
        Query { waited, deadline, .. }: Query<'_>,
    ) -> IndexChoice {
        let history = self.announcements.history(remote.id(), image, Shelf::Shared).await.unwrap_or_default();
        let bytes = history.iter().find(|known| known.referrer == index).and_then(|known| known.prefetch).unwrap_or(0);
        let may_wait = waited < self.rules.of(remote.id()).index_wait;
        let has_urls = self.announcements.store.has_bucket()
            || remote.config().takes_redirects(remote.registry(), Redirect::Background);
        let redirects = has_urls && self.rules.of(remote.id()).redirect == Redirect::Background;
        if bytes == 0 || self.backlog.admits(bytes, LONGEST_BACKLOG) || (redirects && self.saturation.redirects_work())
        {
            return IndexChoice::Index(index);
        }
        if may_wait && self.backlog.could_admit(bytes, LONGEST_BACKLOG) {
            tokio::time::sleep_until(deadline.min(Instant::now() + TURN)).await;
            return IndexChoice::Later;
        }
        IndexChoice::Index(history.iter().find(|known| known.is_plain()).map_or(index, |plain| plain.referrer.clone()))
    }

    async fn newest(
        &self,
        remote: &Remote,
        image: Digest,
    ) -> Result<Option<(IndexHistory, Manifest, Vec<IndexedLayer>)>, Error> {
        let history = self.announcements.history(remote.id(), image, Shelf::Shared).await?;
        let Some((image, mut layers)) = self.plain(remote, image, &history).await? else { return Ok(None) };
        self.learning.add_prefetch(remote.id(), &mut layers, Audience::Stock).await?;
        Ok(Some((history, image, layers)))
    }

    /// Returns the image's manifest and the layers of its plain index, unless an upstream's index leads.
    async fn plain(
        &self,
        remote: &Remote,
        image: Digest,
        history: &IndexHistory,
    ) -> Result<Option<(Manifest, Vec<IndexedLayer>)>, Error> {
        let plain = history.iter().find(|known| known.is_plain());
        let plain = plain.filter(|_| history[0].is_ours());
        let Some(plain) = plain.map(|plain| &plain.referrer).and_then(Referrer::digest) else { return Ok(None) };
        let (index, image) = tokio::try_join!(self.manifests.get(remote, plain), self.manifests.get(remote, image))?;
        Ok(Some((image, index.image().map(|index| soci::indexed_layers(&index)).unwrap_or_default())))
    }

    /// The work goes on if its caller stops waiting.
    async fn announce(
        &self,
        remote: &Remote,
        image: Manifest,
        layers: Vec<IndexedLayer>,
        index: Digest,
    ) -> Result<IndexHistory, Error> {
        let (announcements, from) = (self.announcements.clone(), remote.clone());
        let announce =
            async move { Box::pin(announcements.announce_ours(&from, &image, &layers, Shelf::Shared)).await };
        self.announcing.join((remote.id().clone(), index), announce).await
    }
}
