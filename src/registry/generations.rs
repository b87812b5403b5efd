//! An index's generations: the same zTOCs, with the prefetch that their profiles call for now.

use std::{collections::HashMap, ops::Range, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Registry, announcements::History};
use crate::{
    cache::Error,
    config::Config,
    oci::{Digest, Reference, Referrer},
    soci,
    upstream::Remote,
};

/// Of sending at the rate of saturation. A mount fails after 30 s.
const LONGEST_BACKLOG: Duration = Duration::from_secs(10);

/// The prefetch that this replica has asked nodes for, as the time at which it will have sent it.
pub struct Backlog {
    bytes_a_second: f64,
    sent_by: Mutex<Instant>,
}

impl Backlog {
    pub fn new(config: &Config) -> Self {
        Self { bytes_a_second: config.saturated_at as f64, sent_by: Mutex::new(Instant::now()) }
    }

    fn admits(&self, bytes: u64) -> bool {
        let (mut sent_by, now) = (self.sent_by.lock(), Instant::now());
        let backlog = sent_by.saturating_duration_since(now).as_secs_f64() + bytes as f64 / self.bytes_a_second;
        let backlog = Duration::try_from_secs_f64(backlog).ok().filter(|&backlog| backlog <= LONGEST_BACKLOG);
        backlog.map(|backlog| *sent_by = now + backlog).is_some()
    }
}

impl Registry {
    /// Puts the generation that is due in first place, unless an upstream's index has that.
    pub(super) async fn newest_generation(
        self: &Arc<Self>,
        remote: &Remote,
        image: Digest,
        history: History,
    ) -> Result<History, Error> {
        let Some(first) =
            history.first().filter(|first| first.prefetch.is_some()).and_then(|first| first.referrer.digest())
        else {
            return Ok(history);
        };
        let (index, image) =
            tokio::try_join!(self.manifest_by_digest(remote, first), self.manifest_by_digest(remote, image))?;
        let mut layers = index.image().map(|index| soci::indexed_layers(&index)).unwrap_or_default();
        self.indexer.add_prefetch(remote, &mut layers).await?;
        if soci::index(Some(&image), &layers).digest == first {
            return Ok(history);
        }
        self.announce_ours(remote, &image, &layers).await
    }

    /// A node whose prefetch this replica could not send in time is given the index that has none.
    pub(super) async fn ration_prefetch(&self, remote: &Remote, image: Digest, listed: &mut [Referrer]) {
        let history = self.history(remote, image).await.unwrap_or_default();
        let prefetch = |referrer: &Referrer| history.iter().find(|known| known.referrer == *referrer)?.prefetch;
        let Some(bytes) = listed.first().and_then(prefetch).filter(|&bytes| bytes > 0) else { return };
        if (self.is_saturated() || !self.backlog.admits(bytes))
            && let Some(plain) = listed.iter().position(|referrer| prefetch(referrer) == Some(0))
        {
            listed[..=plain].rotate_right(1);
        }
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
