//! Keeps an image's index up to date with what has been learnt. A generation covers the same layers as the plain index,
//! with the spans and the prefetch that their profiles call for at that time.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{Announcements, Error, announcements::History, backlog::Backlog};
use crate::{
    cache::Saturation,
    config::Config,
    learning::Learning,
    manifests::Manifests,
    oci::{Digest, Manifest, Referrer},
    soci::{self, IndexedLayer},
    upstream::Remote,
};

/// A replica promises nodes no more prefetch than it can send in this time at `saturated_at`. A mount fails if its
/// prefetch takes 30 s.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);
/// The snapshotter waits 3 s for its list of referrers, so preparing a probe may take only some of that time.
const PROBE_WAIT: Duration = Duration::from_secs(1);

pub struct Generations {
    announcements: Arc<Announcements>,
    manifests: Arc<Manifests>,
    learning: Arc<Learning>,
    saturation: Arc<Saturation>,
    /// The prefetch that this replica has told nodes to ask for, and has not sent yet.
    backlog: Backlog,
}

impl Generations {
    pub fn new(
        config: &Config,
        announcements: Arc<Announcements>,
        manifests: Arc<Manifests>,
        learning: Arc<Learning>,
        saturation: Arc<Saturation>,
    ) -> Arc<Self> {
        let backlog = Backlog::new(config.saturated_at as f64, LONGEST_BACKLOG);
        Arc::new(Self { announcements, manifests, learning, saturation, backlog })
    }

    /// Announces the generation that the profiles call for now, unless an upstream's index is first in the history.
    pub(super) async fn announce_newest(
        &self,
        remote: &Remote,
        image: Digest,
        history: History,
    ) -> Result<History, Error> {
        match self.newest(remote, image, &history).await? {
            Some((image, layers))
                if Some(soci::index(Some(&image), &layers).digest) != history[0].referrer.digest() =>
            {
                self.announcements.announce_ours(remote, &image, &layers).await
            }
            _ => Ok(history),
        }
    }

    /// Returns the index that the asking node should take in place of the newest generation. That is the plain index if
    /// this replica could not send the prefetch in time, or a probe if one is due.
    pub(super) async fn instead_of_newest(&self, remote: &Remote, image: Digest) -> Option<Referrer> {
        let history = self.announcements.history(remote.id(), image).await.ok()?;
        let bytes = history.first()?.prefetch.filter(|&bytes| bytes > 0)?;
        if self.saturation.is_saturated() || !self.backlog.admits(bytes) {
            return history.iter().find(|known| known.is_plain()).map(|plain| plain.referrer.clone());
        }
        timeout(PROBE_WAIT, self.probe(remote, image, &history)).await.ok()?.ok()?
    }

    async fn newest(
        &self,
        remote: &Remote,
        image: Digest,
        history: &History,
    ) -> Result<Option<(Manifest, Vec<IndexedLayer>)>, Error> {
        let plain = history.iter().find(|known| known.is_plain());
        let plain = plain.filter(|plain| history[0].prefetch.is_some() && !plain.is_unchecked());
        let Some(plain) = plain.and_then(|plain| plain.referrer.digest()) else { return Ok(None) };
        let (index, image) = tokio::try_join!(self.manifests.get(remote, plain), self.manifests.get(remote, image))?;
        let mut layers = index.image().map(|index| soci::indexed_layers(&index)).unwrap_or_default();
        self.learning.add_prefetch(remote.id(), &mut layers).await?;
        Ok(Some((image, layers)))
    }

    /// The probe is claimed last. If the bucket is too slow for this node, the probe is thus left for the next one.
    async fn probe(&self, remote: &Remote, image: Digest, history: &History) -> Result<Option<Referrer>, Error> {
        let began = Instant::now();
        let Some((image, mut layers)) = self.newest(remote, image, history).await? else { return Ok(None) };
        if !self.learning.add_probes(remote, &mut layers).await? {
            return Ok(None);
        }
        let probe = self.announcements.announce_probe(remote, image, &layers, history).await?;
        let has_time = began.elapsed() < PROBE_WAIT / 2;
        Ok((has_time && self.learning.claim_probes(remote, &layers).await?).then_some(probe))
    }
}
