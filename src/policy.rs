//! Keeps and enforces what operators have decided for the region: pins, purges, denied digests, and a stop to lazy
//! starts. The decisions are one record, which every replica reads again every few seconds.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{
    cache::Cache,
    clock::Timestamp,
    fault::{Classify, Fault},
    manifests::Manifests,
    oci::{Digest, Reference, RegistryName, Repository, RepositoryId},
    soci,
    store::{self, Key, Store},
};

const READ_EVERY: Duration = Duration::from_secs(4);
/// The record keeps this many purges, so that a replica which was down can carry them out later.
const PURGES_KEPT: usize = 256;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0} is denied by the proxy's operator")]
pub struct Denied(Digest);

impl Classify for Denied {
    fn fault(&self) -> Fault {
        Fault::Denied
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Decisions {
    pub pins: Vec<Contents>,
    pub denied: BTreeSet<Digest>,
    pub lazy_stopped: bool,
    /// Each purge has a serial number, and a replica remembers the last one that it has carried out.
    purges: Vec<(u64, Contents)>,
    /// The fields that a later version has added, which must survive a rollback.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// An image as an operator named it, and the manifests and blobs that it consisted of at that time.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    pub upstream: RegistryName,
    pub repository: Repository,
    pub reference: String,
    pub manifests: Vec<Digest>,
    /// Each blob's digest and size.
    pub blobs: Vec<(Digest, u64)>,
}

impl Contents {
    pub fn repository_id(&self) -> RepositoryId {
        RepositoryId::new(&self.upstream, &self.repository)
    }

    fn is_named(&self, repository: &RepositoryId, reference: &Reference) -> bool {
        let by_digest = matches!(reference, Reference::Digest(digest) if self.manifests.contains(digest));
        self.repository_id() == *repository && (by_digest || self.reference == reference.to_string())
    }
}

impl Decisions {
    pub fn is_pinned(&self, repository: &RepositoryId, manifest: &Digest) -> bool {
        self.pins.iter().any(|pin| pin.manifests.contains(manifest) && pin.repository_id() == *repository)
    }

    /// Adds a pin, in place of any that `reference` names. Pinning a tag again therefore moves the pin with the tag.
    pub fn pin(&mut self, reference: &Reference, contents: &Contents) {
        self.unpin(&contents.repository_id(), reference);
        self.pins.push(contents.clone());
    }

    pub fn unpin(&mut self, repository: &RepositoryId, reference: &Reference) {
        self.pins.retain(|pin| !pin.is_named(repository, reference));
    }

    /// Tells every replica to drop these blobs from its memory and its disk.
    pub fn purge(&mut self, contents: &Contents) {
        let serial = self.purges.last().map_or(0, |(last, _)| last + 1).max(Timestamp::now().0);
        self.purges.push((serial, contents.clone()));
        self.purges.drain(..self.purges.len().saturating_sub(PURGES_KEPT));
    }
}

pub struct Policy {
    store: Arc<Store>,
    cache: Arc<Cache>,
    manifests: Arc<Manifests>,
    in_force: RwLock<Arc<Decisions>>,
    /// This lock is held from reading the record until it is in force, so that an older one cannot overtake a newer.
    turn: tokio::sync::Mutex<()>,
}

impl Policy {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>) -> Arc<Self> {
        Arc::new(Self { store, cache, manifests, in_force: RwLock::default(), turn: tokio::sync::Mutex::default() })
    }

    pub fn decisions(&self) -> Arc<Decisions> {
        self.in_force.read().clone()
    }

    /// Keeps reading what other replicas have decided. Without a bucket there are none, and this returns at once.
    pub async fn follow(self: Arc<Self>) {
        while self.store.has_bucket() {
            tokio::time::sleep(READ_EVERY).await;
            self.read().await;
        }
    }

    pub async fn read(&self) {
        let _turn = self.turn.lock().await;
        if let Some(decisions) = self.store.get_json_or_miss(&Key::Policy).await {
            self.enforce(decisions).await;
        }
    }

    /// Changes the region's decisions, and returns once they are in force on this replica.
    pub async fn change(&self, change: impl Fn(&mut Decisions)) -> Result<(), store::Error> {
        let _turn = self.turn.lock().await;
        self.enforce(self.store.update(&Key::Policy, change).await?).await;
        Ok(())
    }

    async fn enforce(&self, decisions: Decisions) {
        let decisions = Arc::new(decisions);
        *self.in_force.write() = decisions.clone();
        self.cache.pin(
            decisions.pins.iter().flat_map(|pin| pin.blobs.iter().map(|(digest, _)| (pin.upstream.clone(), *digest))),
        );
        let done = self.store.get_json_or_miss(&Key::Purged).await.unwrap_or(0);
        for (serial, purge) in decisions.purges.iter().filter(|(serial, _)| *serial > done) {
            for &(digest, size) in &purge.blobs {
                let _ = self.cache.drop_chunks(&purge.upstream, digest, size).await;
            }
            self.store.put_best_effort(&Key::Purged, store::json(serial)).await;
        }
    }

    pub fn check_digest(&self, digest: Digest) -> Result<(), Denied> {
        if self.in_force.read().denied.contains(&digest) { Err(Denied(digest)) } else { Ok(()) }
    }

    /// Refuses a manifest that is denied, that lists a denied blob, or that is an index or a variant of such a
    /// manifest.
    pub async fn check_manifest(&self, repository: &RepositoryId, manifest: Digest) -> Result<(), Denied> {
        let mut next = Some(manifest).filter(|_| !self.in_force.read().denied.is_empty());
        while let Some(digest) = next.take() {
            self.check_digest(digest)?;
            let Some(held) = self.manifests.stored_or_miss(repository, digest).await else { break };
            held.image().iter().flat_map(|image| image.blobs()).try_for_each(|blob| self.check_digest(blob.digest))?;
            next =
                soci::source_of(&held).or_else(|| held.fields().get("subject")?.get("digest")?.as_str()?.parse().ok());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
