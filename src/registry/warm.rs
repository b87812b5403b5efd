//! Fetching and indexing ahead of the first pull.

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

use super::{Registry, recent};
use crate::{
    cache::{Error, Wanted},
    flight::Flights,
    oci::{Descriptor, Digest, Manifest, Platform},
    upstream::Remote,
};

const BLOBS_AT_ONCE: usize = 4;
/// An outcome waits this long for its caller to ask again.
const OUTCOME_KEPT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Cache(#[from] Error),
    /// Trying again would change nothing.
    #[error("{0}")]
    Refused(String),
}

impl From<crate::upstream::Error> for Failure {
    fn from(error: crate::upstream::Error) -> Self {
        Self::Cache(error.into())
    }
}

type Job = (Remote, Digest, Vec<Platform>);

pub struct Warming {
    jobs: Flights<Job, ()>,
    outcomes: moka::sync::Cache<Job, Result<(), Failure>>,
}

impl Default for Warming {
    fn default() -> Self {
        Self { jobs: Flights::default(), outcomes: recent(10_000).time_to_live(OUTCOME_KEPT).build() }
    }
}

impl Registry {
    /// Starts or joins the work, and gives its outcome if that comes within `patience`.
    pub async fn poll_warming(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
        patience: Duration,
    ) -> Option<Result<(), Failure>> {
        let job = (remote.key(), source.digest, platforms.to_vec());
        if !self.warming.outcomes.contains_key(&job) {
            let (registry, own, source) = (self.clone(), job.clone(), source.clone());
            let work = self.warming.jobs.join(job.clone(), async move {
                let outcome = registry.warm(&own.0, &source, &own.2).await;
                registry.warming.outcomes.insert(own, outcome);
            });
            let _ = tokio::time::timeout(patience, work).await;
        }
        self.warming.outcomes.remove(&job)
    }

    /// Returns once every replica can serve the image and its index without the upstream.
    pub async fn warm(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<(), Failure> {
        let images = self.runnable(remote, source, platforms).await?;
        try_join_all(images.iter().map(async |(manifest, ..)| {
            self.refuse_denied(remote, manifest.digest).await?;
            tokio::try_join!(self.keep_manifest(remote, source), self.keep_manifest(remote, manifest))?;
            self.update_entry(remote, manifest.digest, None).await?;
            self.index_now(remote, manifest.digest).await
        }))
        .await?;
        let blobs: Vec<Descriptor> = images.iter().flat_map(|(_, image, _)| image.blobs()).cloned().collect();
        let warm =
            |blob: Descriptor| async move { self.cache.find(remote, blob.digest, Wanted::Size).await?.warm().await };
        stream::iter(blobs.clone()).map(warm).buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        self.store.flush().await;
        for blob in blobs.iter().filter(|_| self.store.bucket.is_none()) {
            if self.cache.on_disk(remote.registry(), blob.digest, blob.size).await < blob.size {
                return Err(Failure::Refused(
                    "the cache folder cannot hold all of it: raise cache_size, or free the disk".into(),
                ));
            }
        }
        Ok(())
    }

    /// Fails unless there is an image for each of `platforms`, and at least one.
    pub(super) async fn runnable(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<Vec<super::images::ForPlatform>, Failure> {
        let images = self.images_of(remote, source, platforms).await?;
        match platforms.iter().find(|wanted| !images.iter().any(|(.., own)| wanted.includes(own))) {
            Some(missing) => Err(Failure::Refused(format!("it has no image for {missing}"))),
            None if images.is_empty() => Err(Failure::Refused("it has no image for the configured platforms".into())),
            None => Ok(images),
        }
    }
}
