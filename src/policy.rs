//! Keeps and enforces what operators have decided for the region: pins, purges, denied digests, and a stop to lazy
//! starts. The decisions are one record, which every replica reads again every few seconds.
//!
//! A replica keeps a copy of the last decisions that it has read, and falls back on it. If it has neither the record nor
//! that copy, it cannot know what is denied, and so serves nothing.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::sync::watch;
use tracing::warn;

use crate::{
    base::{
        clock::Timestamp,
        fault::{Classify, Fault},
    },
    cache::Cache,
    manifests::Manifests,
    oci::{Digest, Reference, RegistryName, Repository, RepositoryId},
    soci,
    store::{self, Key, Store},
    telemetry::Throttle,
};

const READ_EVERY: Duration = Duration::from_secs(4);
/// The record keeps this many purges, so that a replica which was down can carry them out later.
const PURGES_KEPT: usize = 256;
/// A replica that starts finishes the purges that fell due within this time. Retention deletes what older ones have left.
const PURGES_RESUMED: Duration = Duration::from_secs(86_400);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} is denied by the proxy's operator")]
    Denied(Digest),
    #[error("the operators' policy cannot be read, and this replica has no copy of it")]
    Unknown,
    #[error(transparent)]
    Store(#[from] store::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Denied(_) => Fault::Denied,
            Self::Unknown => Fault::Unavailable,
            Self::Store(error) => error.fault(),
        }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Decisions {
    pub pins: Vec<Contents>,
    pub denied: BTreeSet<Digest>,
    pub lazy_stopped: bool,
    /// Each purge has a serial number, which is its time, and a replica remembers the last one that it has carried out.
    purges: Vec<(u64, Contents)>,
    /// This makes every change rewrite the record, and so replace a damaged one.
    changed_at: Timestamp,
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
    /// This is `None` until the decisions are known.
    in_force: watch::Sender<Option<Arc<Decisions>>>,
    complaints: Throttle,
    /// This lock is held from reading the record until it is in force, so that an older one cannot overtake a newer.
    turn: tokio::sync::Mutex<()>,
}

impl Policy {
    pub fn new(store: Arc<Store>, cache: Arc<Cache>, manifests: Arc<Manifests>) -> Arc<Self> {
        let (in_force, complaints, turn) = Default::default();
        Arc::new(Self { store, cache, manifests, in_force, complaints, turn })
    }

    pub fn known_decisions(&self) -> Result<Arc<Decisions>, Error> {
        self.in_force.borrow().clone().ok_or(Error::Unknown)
    }

    /// Returns no decisions while they are unknown. It is for reports, and for requests that have passed a check.
    pub fn decisions(&self) -> Arc<Decisions> {
        self.known_decisions().unwrap_or_default()
    }

    pub async fn until_known(&self) {
        let _ = self.in_force.subscribe().wait_for(Option::is_some).await;
    }

    /// Keeps reading what other replicas have decided. Without a bucket there are none, and this returns once the
    /// decisions are known.
    pub async fn follow(self: Arc<Self>) {
        self.read().await;
        let keep_reading = async {
            while self.store.has_bucket() || self.known_decisions().is_err() {
                tokio::time::sleep(READ_EVERY).await;
                self.read().await;
            }
        };
        tokio::select! { () = Box::pin(keep_reading) => {}, () = Box::pin(self.finish_purges()) => {} }
    }

    /// Keeps deleting the bare copies that purges have retired, once no signed URL leads to them. It never returns.
    async fn finish_purges(&self) {
        let (wait, mut done) = (self.cache.retirement(), 0);
        loop {
            let (decisions, due) = (self.decisions(), wait..wait + PURGES_RESUMED);
            for (serial, purge) in &decisions.purges {
                if *serial > done && due.contains(&Timestamp(*serial).age()) {
                    if !self.delete_retired(purge).await {
                        break;
                    }
                    done = *serial;
                }
            }
            tokio::time::sleep(READ_EVERY).await;
        }
    }

    async fn delete_retired(&self, purge: &Contents) -> bool {
        for &(digest, size) in &purge.blobs {
            if !self.cache.delete_retired(&purge.upstream, digest, size).await.unwrap_or(false) {
                return false;
            }
        }
        true
    }

    pub async fn read(&self) {
        let _turn = self.turn.lock().await;
        let (stored, is_known) = (self.store.get_json(&Key::Policy).await, self.known_decisions().is_ok());
        match &stored {
            Ok(Some(decisions)) => self.enforce(Decisions::clone(decisions)).await,
            _ if is_known => {}
            _ => match self.store.get_json_or_miss(&Key::LastPolicy).await {
                Some(last) => self.enforce(last).await,
                // A record that is certainly absent is the only case in which nothing has been decided. With a bucket,
                // even that is worth a copy, for a restart during an outage.
                None if stored.is_ok() && self.store.has_bucket() => self.enforce(Decisions::default()).await,
                None if stored.is_ok() || self.store.lacks_its_bucket() => {
                    drop(self.in_force.send_replace(Some(Arc::default())))
                }
                None => {}
            },
        }
        match (stored, self.known_decisions()) {
            (Err(error), Err(_)) if self.complaints.allows() => {
                warn!(record = %Key::Policy, %error, "the policy cannot be read, so this replica serves nothing for now");
            }
            (Err(error), Ok(_)) if !matches!(error, store::Error::Bucket(_)) && self.complaints.allows() => {
                warn!(record = %Key::Policy, %error, "the policy cannot be read, so the last one known stays in force");
            }
            _ => {}
        }
    }

    /// Changes the region's decisions, and returns once they are in force on this replica. If the record is damaged,
    /// the change applies to the last decisions that are known.
    pub async fn change(&self, change: impl Fn(&mut Decisions)) -> Result<(), Error> {
        let _turn = self.turn.lock().await;
        let last = self.known_decisions()?;
        let changed = self.store.update(&Key::Policy, |stored: &mut Option<Decisions>| {
            let decisions = stored.get_or_insert_with(|| Decisions::clone(&last));
            change(decisions);
            decisions.changed_at = Timestamp::now();
        });
        self.enforce(changed.await?.ok_or(Error::Unknown)?).await;
        Ok(())
    }

    async fn enforce(&self, decisions: Decisions) {
        let (copy, decisions) = (store::json(&decisions), Arc::new(decisions));
        self.cache.pin(
            decisions.pins.iter().flat_map(|pin| pin.blobs.iter().map(|(digest, _)| (pin.upstream.clone(), *digest))),
        );
        self.in_force.send_replace(Some(decisions.clone()));
        if self.store.get_or_miss(&Key::LastPolicy).await.as_ref() != Some(&copy)
            && let Err(error) = self.store.put(&Key::LastPolicy, copy).await
            && self.complaints.allows()
        {
            warn!(%error, "this replica cannot keep a copy of the policy");
        }
        let done = self.store.get_json_or_miss(&Key::Purged).await.unwrap_or(0);
        for (serial, purge) in decisions.purges.iter().filter(|(serial, _)| *serial > done) {
            for &(digest, size) in &purge.blobs {
                let _ = self.cache.drop_chunks(&purge.upstream, digest, size).await;
            }
            self.store.put_best_effort(&Key::Purged, store::json(serial)).await;
        }
    }

    pub fn check_digest(&self, digest: Digest) -> Result<(), Error> {
        let is_denied = self.in_force.borrow().as_ref().ok_or(Error::Unknown)?.denied.contains(&digest);
        if is_denied { Err(Error::Denied(digest)) } else { Ok(()) }
    }

    /// Refuses a manifest that is denied, that lists a denied blob, or that is an index, a variant or a repacked
    /// copy of such a manifest.
    pub async fn check_manifest(&self, repository: &RepositoryId, manifest: Digest) -> Result<(), Error> {
        let mut next = (!self.known_decisions()?.denied.is_empty()).then_some(manifest);
        while let Some(digest) = next.take() {
            self.check_digest(digest)?;
            let Some(held) = self.manifests.stored_or_miss(repository, digest).await else { break };
            held.image().iter().flat_map(|image| image.blobs()).try_for_each(|blob| self.check_digest(blob.digest))?;
            next = soci::source_of(&held).or_else(|| crate::repack::source_of(&held)).or_else(|| held.subject());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
