//! Where an image stands, for operators.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Entry, Failure, Registry, Starts};
use crate::{
    cache::Error,
    indexer::{LayerState, Learnt},
    oci::{Descriptor, Digest, Image, Manifest, Platform},
    soci,
    upstream::Remote,
};

const LAYERS_AT_ONCE: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct ImageReport {
    pub platform: String,
    pub digest: Digest,
    pub index: Option<Digest>,
    /// Why it gets no index, if that is not the layers' doing.
    pub refusal: Option<String>,
    /// Why its last build failed, if that was just now.
    pub failure: Option<String>,
    pub pinned: bool,
    pub denied: bool,
    pub asked_at: Option<String>,
    /// Through the replica that answers.
    pub starts: Starts,
    pub annotations: BTreeMap<String, String>,
    pub layers: Vec<LayerReport>,
}

#[derive(Serialize, Deserialize)]
pub struct LayerReport {
    pub digest: Digest,
    pub size: u64,
    /// Of the replica that answers.
    pub on_disk: u64,
    pub in_bucket: Option<u64>,
    pub profile: Option<Learnt>,
    #[serde(flatten)]
    pub state: LayerState,
}

impl Registry {
    /// Fetches manifests and perhaps a config, but no layer.
    pub async fn inspect(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<Vec<ImageReport>, Failure> {
        let mut reports = Vec::new();
        for (manifest, image, platform) in self.runnable(remote, source, platforms).await? {
            reports.push(ImageReport {
                platform: platform.to_string(),
                ..self.report(remote, manifest.digest, image).await?
            });
        }
        Ok(reports)
    }

    /// For an image of the catalog, without its platform. It asks no upstream.
    pub async fn look_up(&self, remote: &Remote, digest: Digest) -> Result<Option<(Entry, ImageReport)>, Error> {
        let image = self.stored_manifest(remote, digest).await?.and_then(|manifest| manifest.image());
        let Some((entry, image)) = self.entry(remote, &digest).await.zip(image) else { return Ok(None) };
        Ok(Some((entry, self.report(remote, digest, image).await?)))
    }

    async fn report(&self, remote: &Remote, digest: Digest, image: Image) -> Result<ImageReport, Error> {
        let layer = |layer: Descriptor| async move {
            let (held, state, profile) = tokio::try_join!(
                self.cache.held(remote.registry(), layer.digest, layer.size),
                self.indexer.state_of(remote, &layer),
                self.indexer.learnt(remote, layer.digest)
            )?;
            let (digest, size, on_disk, in_bucket) = (layer.digest, layer.size, held.on_disk, held.in_bucket);
            Ok::<_, Error>(LayerReport { digest, size, on_disk, in_bucket, profile, state })
        };
        let own_index = image.annotations.get(soci::INDEX_ANNOTATION).and_then(|index| index.parse().ok());
        Ok(ImageReport {
            platform: String::new(),
            digest,
            index: self.history(remote, digest).await?.first().and_then(|first| first.referrer.digest()).or(own_index),
            refusal: self.indexer.refusal_of(&digest),
            failure: self.lookups.failure_of(remote, digest),
            pinned: self.policy().is_pinned(remote.registry(), remote.repository(), &digest),
            denied: self.refuse_denied(remote, digest).await.is_err(),
            asked_at: self.entry(remote, &digest).await.map(|entry| entry.asked_at.to_string()),
            starts: self.starts(remote, digest),
            annotations: image.annotations,
            layers: stream::iter(image.layers).map(layer).buffered(LAYERS_AT_ONCE).try_collect().await?,
        })
    }
}
