//! What operators have decided for the region: pins, purges, denied digests, and a stop to lazy starts. It is
//! one record, which every replica reads again every few seconds.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Registry;
use crate::{
    cache::Error,
    oci::{Digest, Manifest, Reference, RegistryName, Repository},
    soci,
    store::{self, Key},
    upstream::Remote,
};

const READ_EVERY: Duration = Duration::from_secs(4);
/// For replicas that were away.
const PURGES_KEPT: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub pins: Vec<Contents>,
    pub denied: BTreeSet<Digest>,
    pub lazy_stopped: bool,
    /// Each with a serial number.
    purges: Vec<(u64, Contents)>,
    /// What a later version has added, and a rollback must keep.
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// An image as it was named, and what it then consisted of.
#[derive(Clone, Serialize, Deserialize)]
pub struct Contents {
    pub upstream: RegistryName,
    pub repository: Repository,
    pub reference: String,
    pub manifests: Vec<Digest>,
    pub blobs: Vec<(Digest, u64)>,
}

impl Contents {
    fn is_named(&self, remote: &Remote, reference: &Reference) -> bool {
        let by_digest = matches!(reference, Reference::Digest(digest) if self.manifests.contains(digest));
        (&self.upstream, &self.repository) == (remote.registry(), remote.repository())
            && (by_digest || self.reference == reference.to_string())
    }
}

impl Policy {
    pub fn is_pinned(&self, upstream: &RegistryName, repository: &Repository, manifest: &Digest) -> bool {
        self.pins
            .iter()
            .any(|pin| (&pin.upstream, &pin.repository) == (upstream, repository) && pin.manifests.contains(manifest))
    }
}

impl Registry {
    pub fn policy(&self) -> Arc<Policy> {
        self.policy.read().clone()
    }

    pub async fn follow_policy(self: Arc<Self>) {
        while self.store.bucket.is_some() {
            tokio::time::sleep(READ_EVERY).await;
            self.read_policy().await;
        }
    }

    pub async fn read_policy(&self) {
        let _turn = self.policy_turn.lock().await;
        if let Some(policy) = self.store.recall_json(&Key::policy()).await {
            self.enforce(policy).await;
        }
    }

    async fn change_policy(&self, change: impl Fn(&mut Policy)) -> Result<(), store::Error> {
        let _turn = self.policy_turn.lock().await;
        self.enforce(self.store.update(&Key::policy(), change).await?).await;
        Ok(())
    }

    async fn enforce(&self, policy: Policy) {
        let policy = Arc::new(policy);
        *self.policy.write() = policy.clone();
        self.cache.pin(
            policy.pins.iter().flat_map(|pin| pin.blobs.iter().map(|(digest, _)| (pin.upstream.clone(), *digest))),
        );
        let done = self.store.recall_json(&Key::purged()).await.unwrap_or(0);
        for (serial, purge) in policy.purges.iter().filter(|(serial, _)| *serial > done) {
            for &(digest, size) in &purge.blobs {
                let _ = self.cache.drop_chunks(&purge.upstream, digest, size).await;
            }
            self.store.remember(&Key::purged(), store::json(serial)).await;
        }
    }

    pub(super) fn refuse_digest(&self, digest: Digest) -> Result<(), Error> {
        if self.policy.read().denied.contains(&digest) { Err(Error::Blocked(digest)) } else { Ok(()) }
    }

    /// Also refuses what holds a denied blob, and the indexes and variants of what is denied.
    pub(super) async fn refuse_denied(&self, remote: &Remote, manifest: Digest) -> Result<(), Error> {
        let mut next = Some(manifest).filter(|_| !self.policy.read().denied.is_empty());
        while let Some(digest) = next.take() {
            self.refuse_digest(digest)?;
            let Some(held) = self.held_manifest(remote, digest).await else { break };
            held.image().iter().flat_map(|image| image.blobs()).try_for_each(|blob| self.refuse_digest(blob.digest))?;
            next =
                soci::source_of(&held).or_else(|| held.fields().get("subject")?.get("digest")?.as_str()?.parse().ok());
        }
        Ok(())
    }

    /// For every platform.
    pub(super) async fn contents(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<Contents, Error> {
        let source = self.original(remote, reference).await?;
        let mut images: Vec<Manifest> = Vec::new();
        for digest in source.child_digests() {
            images.extend(self.held_manifest(remote, digest).await);
        }
        images.extend(
            self.images_of(remote, &source, &[])
                .await?
                .into_iter()
                .map(|(manifest, ..)| manifest)
                .chain([source.clone()]),
        );
        let blobs: BTreeSet<_> = images
            .iter()
            .filter_map(Manifest::image)
            .flat_map(|image| image.blobs().map(|blob| (blob.digest, blob.size)).collect::<Vec<_>>())
            .collect();
        let manifests = source.family().collect();
        let (upstream, repository) = (remote.registry().clone(), remote.repository().clone());
        Ok(Contents {
            upstream,
            repository,
            reference: reference.to_string(),
            manifests,
            blobs: blobs.into_iter().collect(),
        })
    }

    /// Pinning a tag again moves the pin to where it points now.
    pub async fn pin(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<(), Error> {
        let contents = self.contents(remote, reference).await?;
        let pin = |policy: &mut Policy| {
            policy.pins.retain(|pin| !pin.is_named(remote, reference));
            policy.pins.push(contents.clone());
        };
        Ok(self.change_policy(pin).await?)
    }

    pub async fn unpin(&self, remote: &Remote, reference: &Reference) -> Result<(), Error> {
        Ok(self.change_policy(|policy| policy.pins.retain(|pin| !pin.is_named(remote, reference))).await?)
    }

    /// Drops its pin, and its layers unless another pin has them. Its index stays: nodes may have it mounted.
    pub async fn purge(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<(), Error> {
        self.unpin(remote, reference).await?;
        let (mut contents, policy) = (self.contents(remote, reference).await?, self.policy());
        contents.blobs.retain(|blob| {
            !policy.pins.iter().any(|pin| pin.upstream == contents.upstream && pin.blobs.contains(blob))
        });
        for &(digest, size) in &contents.blobs {
            self.cache.drop_parts(remote.registry(), digest, size).await?;
        }
        let purge = |policy: &mut Policy| {
            let serial = policy.purges.last().map_or(0, |(last, _)| last + 1).max(crate::clock::Timestamp::now().0);
            policy.purges.push((serial, contents.clone()));
            policy.purges.drain(..policy.purges.len().saturating_sub(PURGES_KEPT));
        };
        Ok(self.change_policy(purge).await?)
    }

    /// The manifests that denying an image would deny.
    pub async fn manifests_of(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<Vec<Digest>, Error> {
        Ok(self.contents(remote, reference).await?.manifests)
    }

    pub async fn set_lazy_stopped(&self, is_stopped: bool) -> Result<(), Error> {
        Ok(self.change_policy(|policy| policy.lazy_stopped = is_stopped).await?)
    }

    pub async fn set_denied(&self, digests: &[Digest], is_denied: bool) -> Result<(), Error> {
        let change = |policy: &mut Policy| {
            policy.denied.retain(|other| !digests.contains(other));
            policy.denied.extend(digests.iter().filter(|_| is_denied));
        };
        Ok(self.change_policy(change).await?)
    }
}
