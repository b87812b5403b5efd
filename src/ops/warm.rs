//! Fetches and indexes an image before its first pull: when an operator asks, when a push `queue` names it, or when it is
//! `upcoming` because the config lists it or one of the cluster's pending `pods` has it.

mod pods;
mod queue;
mod upcoming;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

pub use self::{pods::watch_pods, queue::PushQueue, upcoming::Upcoming};
use super::{Error, required_images};
use crate::{
    base::{flight::Flights, lru::Lru},
    cache::{Cache, Wanted},
    catalog::Catalog,
    index::Lookups,
    manifests::{Images, Manifests, PlatformImage, Tags},
    oci::{Descriptor, Digest, Manifest, Platform, Reference, RepositoryId},
    policy::Policy,
    soci,
    store::Store,
    upstream::Remote,
};

const BLOBS_AT_ONCE: usize = 4;
/// An outcome is kept this long for its caller to ask again.
const OUTCOME_KEPT: Duration = Duration::from_secs(30);

type WarmJob = (RepositoryId, Reference, Digest, Vec<Platform>);

pub struct Warmer {
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub images: Arc<Images>,
    pub lookups: Arc<Lookups>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    pub store: Arc<Store>,
    pub tags: Arc<Tags>,
    pub jobs: WarmJobs,
}

/// The warming that callers poll for.
pub struct WarmJobs {
    running: Flights<WarmJob, ()>,
    outcomes: Lru<WarmJob, Result<(), Error>>,
}

impl Default for WarmJobs {
    fn default() -> Self {
        Self { running: Flights::default(), outcomes: Lru::new(10_000).time_to_live(OUTCOME_KEPT) }
    }
}

impl Warmer {
    /// Starts warming, or joins it if it is under way. Returns the outcome if there is one within `patience`.
    pub async fn poll(
        self: &Arc<Self>,
        remote: &Remote,
        reference: &Reference,
        source: &Manifest,
        platforms: &[Platform],
        patience: Duration,
    ) -> Option<Result<(), Error>> {
        let job = (remote.id().clone(), reference.clone(), source.digest, platforms.to_vec());
        if !self.jobs.outcomes.contains_key(&job) {
            let (warmer, own, remote, source) = (self.clone(), job.clone(), remote.clone(), source.clone());
            let work = self.jobs.running.join(job.clone(), async move {
                let outcome = warmer.warm(&remote, &own.1, &source, &own.3).await;
                warmer.jobs.outcomes.insert(own, outcome);
            });
            let _ = tokio::time::timeout(patience, work).await;
        }
        self.jobs.outcomes.remove(&job)
    }

    /// Returns once every replica can serve the image and its index without the upstream. `reference` led to `source`.
    pub async fn warm(
        &self,
        remote: &Remote,
        reference: &Reference,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<(), Error> {
        let (images, id) = (required_images(&self.images, remote, source, platforms).await?, remote.id());
        try_join_all(images.iter().map(async |PlatformImage { manifest, .. }| {
            self.register(remote, source, manifest).await?;
            Ok::<_, Error>(self.lookups.index_now(remote, manifest.digest).await?)
        }))
        .await?;
        let blobs = self.fill(remote, &images).await?;
        if let Reference::Tag(tag) = reference {
            for tag in soci::tag_behind(tag).iter().chain([tag]) {
                self.tags.keep(id, tag).await?;
            }
        }
        for blob in blobs.iter().filter(|_| !self.store.has_bucket()) {
            if self.cache.on_disk(remote.registry(), blob.digest, blob.size).await < blob.size {
                return Err(Error::Refused(
                    "the cache folder cannot hold all of it: raise cache_size, or free the disk".into(),
                ));
            }
        }
        Ok(())
    }

    /// Caches an image that is meant for full pulls, and builds no index.
    pub async fn cache_only(&self, remote: &Remote, source: &Manifest) -> Result<(), Error> {
        let images = required_images(&self.images, remote, source, &[]).await?;
        try_join_all(images.iter().map(|image| self.register(remote, source, &image.manifest))).await?;
        self.fill(remote, &images).await.map(drop)
    }

    /// Keeps the manifests of one of `source`'s images, and enters it in the catalog.
    async fn register(&self, remote: &Remote, source: &Manifest, image: &Manifest) -> Result<(), Error> {
        self.policy.check_manifest(remote.id(), image.digest).await?;
        tokio::try_join!(self.manifests.keep(remote.id(), source), self.manifests.keep(remote.id(), image))?;
        self.catalog.update(remote, image.digest, None).await?;
        Ok(())
    }

    /// Caches the images' blobs, and returns them.
    async fn fill(&self, remote: &Remote, images: &[PlatformImage]) -> Result<Vec<Descriptor>, Error> {
        let blobs: Vec<Descriptor> = images.iter().flat_map(|one| one.image.blobs()).cloned().collect();
        let warm =
            |blob: Descriptor| async move { self.cache.find(remote, blob.digest, Wanted::Size).await?.warm().await };
        stream::iter(blobs.clone()).map(warm).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        Ok(blobs)
    }
}
