//! The SOCI indexes that nodes have been told of. A snapshotter that restarts asks again, and cannot
//! start if a layer that it had mounted has no zTOC any more. So an index is recorded before it is
//! announced, is never taken back, and gives up its first place only to one that covers all its layers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{Registry, recent};
use crate::{
    cache::{Error, Wanted},
    flight::Flights,
    oci::{Digest, Manifest, Referrer},
    soci::{self, IndexedLayer},
    store::{self, Key},
    upstream::Remote,
};

const MAX_HELD: u64 = 4096;
/// Then the store is asked again: another replica may have added to a history, or retention removed it.
const HELD_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Serialize, Deserialize)]
pub struct Announced {
    pub referrer: Referrer,
    layers: BTreeSet<Digest>,
    /// What it makes a node prefetch, compressed. `None` for an upstream's index.
    #[serde(default)]
    pub prefetch: Option<u64>,
    /// It is for one node, and never leads.
    #[serde(default)]
    pub is_probe: bool,
}

impl Announced {
    /// Ours, with the first zTOCs and no prefetch.
    pub fn is_plain(&self) -> bool {
        self.prefetch == Some(0) && !self.is_probe
    }
}

/// The one that nodes take is first.
pub type History = Arc<[Announced]>;

pub struct Announcements {
    /// No empty history, which an announcement could overtake.
    held: moka::sync::Cache<(Remote, Digest), History>,
    probes: Flights<(Remote, Digest), Result<(), Error>>,
}

impl Default for Announcements {
    fn default() -> Self {
        Self { held: recent(MAX_HELD).time_to_live(HELD_FOR).build(), probes: Flights::default() }
    }
}

impl Announcements {
    pub fn forget(&self, remote: &Remote, image: Digest) {
        self.held.invalidate(&(remote.key(), image));
    }
}

impl Registry {
    pub(super) async fn history(&self, remote: &Remote, image: Digest) -> Result<History, store::Error> {
        let name = (remote.key(), image);
        if let Some(history) = self.announcements.held.get(&name) {
            return Ok(history);
        }
        Ok(match self.store.get_json(&key(remote, &image)).await? {
            Some(history) => self.announcements.held.get_with(name, || history),
            None => History::default(),
        })
    }

    /// Makes the blobs of an index of these layers part of the repository.
    pub(super) async fn link_parts(&self, remote: &Remote, layers: &[IndexedLayer]) -> Result<(), Error> {
        let artifacts = layers.iter().filter_map(|layer| Some(layer.prefetch.as_ref()?.artifact.clone()));
        let small = try_join_all(artifacts.chain([soci::EMPTY_CONFIG.into()]).map(async |bytes| {
            let (digest, size) = (Digest::of(&bytes), bytes.len() as u64);
            self.cache.put_generated(remote, &digest, vec![bytes]).await.map(|()| (digest, size))
        }));
        let blobs = layers.iter().map(|layer| (layer.ztoc, layer.ztoc_size)).chain(small.await?).collect::<Vec<_>>();
        try_join_all(blobs.into_iter().map(|(digest, size)| self.cache.link_generated(remote, digest, size))).await?;
        let layers = layers.iter().map(async |layer| {
            self.store.share(&Key::layout(remote.registry(), &layer.ztoc)).await?;
            self.cache.find(remote, layer.layer.digest, Wanted::Size).await?.share_records().await
        });
        try_join_all(layers).await.map(drop)
    }

    pub(super) async fn announce_ours(
        &self,
        remote: &Remote,
        image: &Manifest,
        layers: &[IndexedLayer],
    ) -> Result<History, Error> {
        tokio::try_join!(self.link_parts(remote, layers), self.keep_manifest(remote, image))?;
        let index = soci::index(Some(image), layers);
        let prefetch = layers.iter().filter_map(|layer| Some(layer.prefetch.as_ref()?.compressed)).sum();
        self.announce(remote, image.digest, &[], (soci::referrer(&index), Some(prefetch)), &index).await
    }

    /// It goes on if its caller leaves.
    pub(super) async fn announce_probe(
        self: &Arc<Self>,
        remote: &Remote,
        image: Manifest,
        layers: &[IndexedLayer],
        history: &History,
    ) -> Result<Referrer, Error> {
        let (index, layers) = (soci::index(Some(&image), layers), layers.to_vec());
        let (referrer, covered) = (soci::referrer(&index), layers.iter().map(|layer| layer.layer.digest).collect());
        let probe = Announced { referrer: referrer.clone(), layers: covered, prefetch: Some(0), is_probe: true };
        let is_known = history.iter().any(|known| known.referrer == referrer);
        let (registry, from, name) = (self.clone(), remote.clone(), (remote.clone(), index.digest));
        let announce = async move {
            tokio::try_join!(registry.link_parts(&from, &layers), registry.keep_manifest(&from, &index))?;
            let add = |history: &mut Vec<Announced>| {
                if !history.is_empty() && history.iter().all(|known| known.referrer != probe.referrer) {
                    history.push(probe.clone());
                }
            };
            registry.store.update(&key(&from, &image.digest), add).await?;
            registry.announcements.forget(&from, image.digest);
            Ok(())
        };
        if !is_known {
            self.announcements.probes.join(name, announce).await?;
        }
        Ok(referrer)
    }

    /// Leaves the history as it is if `index` covers less than its first entry. Only one of ours may lead again.
    pub(super) async fn announce(
        &self,
        remote: &Remote,
        image: Digest,
        earlier: &[Announced],
        (referrer, prefetch): (Referrer, Option<u64>),
        index: &Manifest,
    ) -> Result<History, Error> {
        let layers = index.image().map(|index| soci::covered_layers(&index)).unwrap_or_default();
        let is_other = |known: &Announced| known.referrer.digest() != Some(index.digest);
        let may_lead = |history: &[Announced]| {
            history.first().is_none_or(|first| {
                first.layers.is_subset(&layers) && (prefetch.is_some() || history.iter().all(is_other))
            })
        };
        if layers.is_empty() || !may_lead(earlier) {
            return Ok(earlier.into());
        }
        self.keep_manifest(remote, index).await?;
        let lead = |history: &mut Vec<Announced>| {
            if may_lead(history) {
                history.retain(is_other);
                history.insert(
                    0,
                    Announced { referrer: referrer.clone(), layers: layers.clone(), prefetch, is_probe: false },
                );
            }
        };
        let history: History = self.store.update(&key(remote, &image), lead).await?.into();
        self.announcements.held.insert((remote.key(), image), history.clone());
        Ok(history)
    }
}

fn key(remote: &Remote, image: &Digest) -> Key {
    Key::announcements(remote.registry(), remote.repository(), image)
}
