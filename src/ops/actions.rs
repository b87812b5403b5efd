//! The changes that an operator can make through the admin API. Each variant of [`Action`] becomes a route by itself.

use std::{collections::BTreeSet, sync::Arc};

use super::Error;
use crate::{
    cache::Cache,
    manifests::{Images, Manifests},
    oci::{Digest, Manifest, Reference},
    policy::{Contents, Policy},
    starts::learning::Learning,
    upstream::Remote,
};

/// An action's name, in kebab case, is its route and its name in the audit log.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumIter)]
#[strum(serialize_all = "kebab-case")]
pub enum Action {
    /// Keeps an image cached and indexed, whether it is used or not.
    Pin,
    Unpin,
    /// Unpins an image and drops its layers, with their gzip copies and start packs, except those that another pin holds.
    /// Its index stays, because nodes may have it mounted.
    Purge,
    /// Forgets what was learnt of an image's layers, for every image of the repository that has them.
    Reset,
    Deny,
    Allow,
    StopLazy,
    ResumeLazy,
}

/// What an action applies to.
pub enum Target {
    Region,
    Digest(Digest),
    Image(Remote, Reference),
}

impl Action {
    /// Whether it applies to the whole region, and so takes no image.
    pub fn is_regional(self) -> bool {
        matches!(self, Self::StopLazy | Self::ResumeLazy)
    }

    /// Whether a bare digest may stand in place of an image's name.
    pub fn takes_digest(self) -> bool {
        matches!(self, Self::Deny | Self::Allow)
    }
}

pub struct Actions {
    pub cache: Arc<Cache>,
    pub images: Arc<Images>,
    pub learning: Arc<Learning>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
}

impl Actions {
    pub async fn perform(&self, action: Action, target: &Target) -> Result<(), Error> {
        use {Action::*, Target::*};
        match (action, target) {
            (StopLazy | ResumeLazy, _) => self.policy.change(|own| own.lazy_stopped = action == StopLazy).await?,
            (Deny | Allow, Digest(digest)) => self.set_denied(&[*digest], action == Deny).await?,
            (Deny | Allow, Image(remote, reference)) => {
                self.set_denied(&self.contents(remote, reference).await?.manifests, action == Deny).await?;
            }
            (Pin, Image(remote, reference)) => {
                let contents = self.contents(remote, reference).await?;
                self.policy.change(|own| own.pin(reference, &contents)).await?;
            }
            (Unpin, Image(remote, reference)) => self.policy.change(|own| own.unpin(remote.id(), reference)).await?,
            (Purge, Image(remote, reference)) => self.purge(remote, reference).await?,
            (Reset, Image(remote, reference)) => {
                let blobs = self.contents(remote, reference).await?.blobs;
                self.learning.forget(remote, &Vec::from_iter(blobs.into_iter().map(|(blob, _)| blob))).await?;
            }
            (Pin | Unpin | Purge | Reset, Region | Digest(_)) | (Deny | Allow, Region) => {
                return Err(Error::Refused(format!("{action} needs the name of an image")));
            }
        }
        Ok(())
    }

    async fn set_denied(&self, digests: &[Digest], is_denied: bool) -> Result<(), Error> {
        let changed = self.policy.change(|own| {
            own.denied.retain(|other| !digests.contains(other));
            own.denied.extend(digests.iter().filter(|_| is_denied));
        });
        Ok(changed.await?)
    }

    async fn purge(&self, remote: &Remote, reference: &Reference) -> Result<(), Error> {
        self.policy.change(|own| own.unpin(remote.id(), reference)).await?;
        let (mut contents, decisions) = (self.contents(remote, reference).await?, self.policy.decisions());
        contents.blobs.retain(|blob| {
            !decisions.pins.iter().any(|pin| pin.upstream == contents.upstream && pin.blobs.contains(blob))
        });
        self.learning.drop_packs(remote, &Vec::from_iter(contents.blobs.iter().map(|(blob, _)| *blob))).await?;
        for (layer, _) in contents.blobs.clone() {
            let copy = self.cache.recorded_copy(remote.registry(), layer).await;
            contents.blobs.extend(copy.map(|copy| (copy.digest, copy.size)));
        }
        for &(digest, size) in &contents.blobs {
            self.cache.retire_whole(remote.registry(), digest, size).await?;
            self.cache.drop_parts(remote.registry(), digest, size).await?;
        }
        Ok(self.policy.change(|own| own.purge(&contents)).await?)
    }

    /// Lists an image's manifests and blobs, for the configured platforms and for every other platform that we hold.
    async fn contents(&self, remote: &Remote, reference: &Reference) -> Result<Contents, Error> {
        let source = self.images.original(remote, reference).await?;
        let mut manifests = vec![source.clone()];
        for digest in source.child_digests() {
            manifests.extend(self.manifests.stored_or_miss(remote.id(), digest).await);
        }
        manifests.extend(self.images.of(remote, &source, &[]).await?.into_iter().map(|image| image.manifest));
        let images: Vec<_> = manifests.iter().filter_map(Manifest::image).collect();
        let blobs: BTreeSet<_> =
            images.iter().flat_map(|image| image.blobs()).map(|blob| (blob.digest, blob.size)).collect();
        Ok(Contents {
            upstream: remote.registry().clone(),
            repository: remote.repository().clone(),
            reference: reference.to_string(),
            manifests: source.family().collect(),
            blobs: blobs.into_iter().collect(),
        })
    }
}
