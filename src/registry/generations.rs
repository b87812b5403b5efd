//! An index's generations: the same layers, with the spans and the prefetch that their profiles call for now.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, timeout};

use super::{Registry, announcements::History, backlog::Backlog};
use crate::{
    cache::Error,
    config::Config,
    oci::{Digest, Manifest, Reference, Referrer},
    soci::{self, IndexedLayer},
    upstream::Remote,
};

/// The most prefetch to promise, in seconds of sending at `saturated_at`. A mount fails after 30 s.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);

/// The snapshotter waits 3 s for its answer.
const PROBE_WAIT: Duration = Duration::from_secs(1);

/// The prefetch that this replica has asked nodes for, and has yet to send.
pub fn prefetch_backlog(config: &Config) -> Backlog {
    Backlog::new(config.saturated_at as f64, LONGEST_BACKLOG)
}

impl Registry {
    /// Puts the generation that is due in first place, unless an upstream's index has that.
    pub(super) async fn newest_generation(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        history: History,
    ) -> Result<History, Error> {
        match self.due(remote, image, &history).await? {
            Some((image, layers))
                if Some(soci::index(Some(&image), &layers).digest) != history[0].referrer.digest() =>
            {
                self.announce_ours(remote, &image, &layers).await
            }
            _ => Ok(history),
        }
    }

    async fn due(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        history: &History,
    ) -> Result<Option<(Manifest, Vec<IndexedLayer>)>, Error> {
        let plain = history.iter().find(|known| known.is_plain()).filter(|_| history[0].prefetch.is_some());
        let Some(plain) = plain.and_then(|plain| plain.referrer.digest()) else { return Ok(None) };
        let (index, image) =
            tokio::try_join!(self.manifest_by_digest(remote, plain), self.manifest_by_digest(remote, image))?;
        let mut layers = index.image().map(|index| soci::indexed_layers(&index)).unwrap_or_default();
        self.indexer.add_prefetch(remote, &mut layers).await?;
        Ok(Some((image, layers)))
    }

    /// Puts first the index that this node is to take: the plain one, if this replica could not send its prefetch
    /// in time; or a probe, if one is due.
    pub(super) async fn choose_for_node(self: &Arc<Self>, remote: &Remote, image: Digest, listed: &mut Vec<Referrer>) {
        let history = self.history(remote, image).await.unwrap_or_default();
        let Some(bytes) = history.first().and_then(|first| first.prefetch).filter(|&bytes| bytes > 0) else { return };
        let probe = self.probe_for_node(remote, image, &history);
        let chosen = match self.redirects.is_saturated() || !self.backlog.admits(bytes) {
            true => history.iter().find(|known| known.is_plain()).map(|plain| plain.referrer.clone()),
            false => timeout(PROBE_WAIT, probe).await.ok().and_then(Result::ok).flatten(),
        };
        if let Some(chosen) = chosen {
            listed.retain(|other| *other != chosen);
            listed.insert(0, chosen);
        }
    }

    /// It is claimed last, so a slow bucket leaves it for the next node and does not waste it.
    async fn probe_for_node(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        history: &History,
    ) -> Result<Option<Referrer>, Error> {
        let began = Instant::now();
        let Some((image, mut layers)) = self.due(remote, image, history).await? else { return Ok(None) };
        if !self.indexer.add_probes(remote, &mut layers).await? {
            return Ok(None);
        }
        let probe = self.announce_probe(remote, image, &layers, history).await?;
        let has_time = began.elapsed() < PROBE_WAIT / 2;
        Ok((has_time && self.indexer.claim_probes(remote, &layers).await?).then_some(probe))
    }

    /// Forgets what was learnt of its layers, for every image of the repository that has them.
    pub async fn reset_profiles(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<(), Error> {
        let layers = self.contents(remote, reference).await?.blobs.into_iter().map(|(layer, _)| (layer, Vec::new()));
        self.set_profiles(remote, layers.collect()).await
    }

    pub async fn set_profiles(&self, remote: &Remote, hot: HashMap<Digest, Vec<Range<u64>>>) -> Result<(), Error> {
        try_join_all(hot.into_iter().map(|(layer, hot)| self.indexer.set_profile(remote, layer, hot))).await.map(drop)
    }
}
