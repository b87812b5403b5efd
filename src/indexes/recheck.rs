//! Checks the indexes that were announced before the present rules for exact mounts, and replaces them.
//!
//! An earlier index stays fetchable in every case. If the new one covers the same layers, it simply takes the first
//! place. Otherwise the earlier one is no longer listed, with one exception: a snapshotter that restarts needs a zTOC
//! for every layer that it has mounted. So if nodes have mounted a layer that is now left out, snapshotters without an
//! agent keep getting the earlier index, until an operator withdraws it.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tracing::{info, warn};

use super::{
    Announcements, Error,
    announcements::{Announced, History, Standing},
};
use crate::{
    flight::{Flight, Flights},
    indexer::Indexer,
    lru::{Lru, lru},
    oci::{Digest, RepositoryId},
    soci,
    store::Key,
    upstream::Remote,
};

/// After a check has failed, nodes get the earlier index for this long.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(30);

pub struct Rechecks {
    announcements: Arc<Announcements>,
    indexer: Arc<Indexer>,
    running: Flights<(RepositoryId, Digest), ()>,
    failed: Lru<(RepositoryId, Digest), ()>,
}

impl Rechecks {
    pub fn new(announcements: Arc<Announcements>, indexer: Arc<Indexer>) -> Arc<Self> {
        let failed = lru(10_000).time_to_live(TRY_AGAIN_AFTER).build();
        Arc::new(Self { announcements, indexer, running: Flights::default(), failed })
    }

    /// Starts the check, or joins it, if the index that leads the history needs one.
    pub fn start_if_due(self: &Arc<Self>, remote: &Remote, image: Digest, history: &History) -> Option<Flight<()>> {
        let name = (remote.id().clone(), image);
        if !history.first().is_some_and(Announced::is_unchecked) || self.failed.contains_key(&name) {
            return None;
        }
        let (this, remote, history) = (self.clone(), remote.clone(), history.clone());
        Some(self.running.join(name.clone(), async move {
            if let Err(error) = Box::pin(this.check(&remote, image, &history)).await {
                warn!(repository = %remote, manifest = %image, %error, "an earlier index cannot be checked for now");
                this.failed.insert(name, ());
            }
        }))
    }

    async fn check(&self, remote: &Remote, image: Digest, history: &History) -> Result<(), Error> {
        let Announcements { manifests, store, .. } = &*self.announcements;
        let earlier = history.iter().find(|known| known.is_plain()).unwrap_or(&history[0]);
        let earlier = manifests.get(remote, earlier.referrer.digest().unwrap_or(image)).await?;
        let earlier = earlier.image().map(|index| soci::indexed_layers(&index)).unwrap_or_default();
        let manifest = manifests.get(remote, image).await?;
        let layers = match manifest.image() {
            Some(parsed) => self.indexer.index_again(remote, image, &parsed, &earlier).await?,
            None => Vec::new(),
        };
        let is_left_out = |digest: &Digest| layers.iter().all(|layer| layer.layer.digest != *digest);
        let left_out = Vec::from_iter(history[0].layers.iter().copied().filter(is_left_out));
        if !left_out.is_empty() {
            let was_read =
                async |&layer: &Digest| store.get_unless_damaged(&Key::Reading(remote.id().clone(), layer)).await;
            let is_mounted = try_join_all(left_out.iter().map(was_read)).await?.iter().any(Option::is_some);
            let standing = if is_mounted { Standing::Mounted } else { Standing::Withdrawn };
            let is_superseded = |known: &Announced| known.standing == Standing::Listed && known.is_unchecked();
            self.announcements.set_standing(remote.id(), image, is_superseded, standing).await?;
            if is_mounted {
                warn!(
                    repository = %remote, manifest = %image,
                    "an earlier index has layers that should not be lazy; nodes without an agent keep it until it is withdrawn"
                );
            }
        }
        if !layers.is_empty() {
            self.announcements.announce_ours(remote, &manifest, &layers).await?;
        }
        info!(repository = %remote, manifest = %image, left_out = left_out.len(), "checked an earlier index");
        Ok(())
    }
}

#[cfg(test)]
mod tests;
