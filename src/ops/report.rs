//! Tells operators what is cached, indexed and learnt of an image.

use std::{collections::BTreeMap, sync::Arc};

use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Error, required_images};
use crate::{
    cache::Cache,
    catalog::Catalog,
    index::{Announcements, Gate, Lookups, Shelf},
    manifests::{Images, Manifests, PlatformImage},
    oci::{Descriptor, Digest, Image, Manifest, Platform},
    policy::{self, Policy},
    soci,
    starts::{
        learning::{FileUsage, Learning, Learnt},
        timing::{Counts, StartHistory, Timing},
    },
    upstream::Remote,
    ztoc::{Indexer, LayerState, Zstd},
};

const LAYERS_AT_ONCE: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct ImageReport {
    pub platform: String,
    pub digest: Digest,
    pub index: Option<Digest>,
    /// Why the image gets no index, if the cause is not in a single layer.
    pub refusal: Option<String>,
    /// Why its last build failed, if it has no index.
    pub failure: Option<String>,
    pub pinned: bool,
    pub denied: bool,
    pub asked_at: Option<String>,
    /// The starts in the whole region.
    pub starts: Counts,
    #[serde(default)]
    pub timeline: StartHistory,
    pub annotations: BTreeMap<String, String>,
    pub layers: Vec<LayerReport>,
}

#[derive(Serialize, Deserialize)]
pub struct LayerReport {
    pub digest: Digest,
    pub size: u64,
    /// The bytes on the disk of the replica that answers.
    pub on_disk: u64,
    pub in_bucket: Option<u64>,
    pub profile: Option<Learnt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gzip_copy: Option<CopyReport>,
    #[serde(flatten)]
    pub state: LayerState,
}

/// What the gzip copy of a zstd layer takes, beside the layer itself.
#[derive(Serialize, Deserialize)]
pub struct CopyReport {
    pub digest: Digest,
    pub size: u64,
    pub on_disk: u64,
    pub in_bucket: Option<u64>,
}

pub struct Reports {
    pub announcements: Arc<Announcements>,
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub gate: Arc<Gate>,
    pub images: Arc<Images>,
    pub indexer: Arc<Indexer>,
    pub learning: Arc<Learning>,
    pub lookups: Arc<Lookups>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    pub timing: Arc<Timing>,
}

impl Reports {
    /// Reports on the image for each platform. It may fetch manifests and a config, but never a layer.
    pub async fn inspect(
        &self,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<Vec<ImageReport>, Error> {
        let mut reports = Vec::new();
        for PlatformImage { manifest, image, platform } in
            required_images(&self.images, remote, source, platforms).await?
        {
            let report = self.report(remote, manifest.digest, image).await?;
            reports.push(ImageReport { platform: platform.to_string(), ..report });
        }
        Ok(reports)
    }

    /// Adds the names of the files to each layer's profile.
    pub async fn name_files(&self, remote: &Remote, images: &mut [ImageReport]) -> Result<(), Error> {
        for layer in images.iter_mut().flat_map(|image| &mut image.layers) {
            if let Some(learnt) = layer.profile.as_mut().filter(|learnt| !learnt.hot.is_empty()) {
                self.learning.name_files(remote.id(), layer.digest, learnt).await?;
            }
        }
        Ok(())
    }

    /// Reports on an image of the catalog, without asking its upstream. The report's platform is empty.
    pub async fn look_up(&self, remote: &Remote, digest: Digest) -> Result<Option<ImageReport>, Error> {
        let image = self.manifests.stored(remote.id(), digest).await?.and_then(|manifest| manifest.image());
        let Some(image) = image else { return Ok(None) };
        self.report(remote, digest, image).await.map(Some)
    }

    /// Says why an agent is offered no index for the image, in whole sentences. `None` means that it may yet get one.
    pub async fn obstacle(&self, remote: &Remote, digest: Digest) -> Option<String> {
        if self.policy.decisions().lazy_stopped {
            return Some("An operator has stopped lazy starts. `soci-proxy resume-lazy` resumes them.".into());
        } else if let Some(failure) = self.lookups.failure_of(remote.id(), digest).await {
            return Some(format!("Its index could not be built: {failure}. The next pull tries again."));
        } else if let Some(refusal) = self.indexer.refusal_of(&digest) {
            return Some(format!("It gets no index: {refusal}."));
        }
        let layers = self.manifests.get(remote, digest).await.ok()?.image()?.layers;
        let largest = (0..layers.len()).max_by_key(|&at| layers[at].size)?;
        match self.indexer.state_of(remote, &layers, largest, Some(Zstd::Copied)).await.ok()? {
            LayerState::Unindexed { reason, remedy } => {
                Some(format!("Its largest layer has no index: {reason}. {remedy}"))
            }
            _ => None,
        }
    }

    /// Says which files of an image its starts read, and which they do not, in the layers whose starts have been seen.
    pub async fn usage(&self, remote: &Remote, image: &ImageReport) -> Result<FileUsage, Error> {
        let mut usage = FileUsage::default();
        for layer in image.layers.iter().filter(|layer| layer.profile.is_some()) {
            usage.add(self.learning.usage(remote.id(), layer.digest).await?);
        }
        Ok(usage)
    }

    async fn report(&self, remote: &Remote, digest: Digest, image: Image) -> Result<ImageReport, Error> {
        let id = remote.id();
        let history = self.announcements.all_listed(id, digest).await?;
        let zstd = history.first().filter(|first| first.shelf == Shelf::Agents).map(|_| Zstd::Copied);
        let layers = stream::iter(0..image.layers.len()).map(|at| self.report_layer(remote, &image.layers, at, zstd));
        let own_index = soci::index_named_by(&image);
        let finding = if own_index.is_some() { self.gate.finding(id, digest).await } else { None };

        let index =
            history.first().and_then(|first| first.referrer.digest()).or(own_index).filter(|_| finding.is_none());
        let timeline = self.timing.timeline(id).await.unwrap_or_default();
        let size = image.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
        Ok(ImageReport {
            platform: String::new(),
            digest,
            index,
            refusal: finding.or_else(|| self.indexer.refusal_of(&digest).filter(|_| zstd.is_none())),
            failure: if index.is_none() { self.lookups.failure_of(id, digest).await } else { None },
            pinned: self.policy.decisions().is_pinned(id, &digest),
            denied: matches!(self.policy.check_manifest(id, digest).await, Err(policy::Error::Denied(_))),
            asked_at: self.catalog.entry(id, digest).await.map(|entry| entry.asked_at.to_string()),
            starts: timeline.counts(digest),
            timeline: timeline.history(digest, size),
            layers: layers.buffered(LAYERS_AT_ONCE).try_collect().await?,
            annotations: image.annotations,
        })
    }

    async fn report_layer(
        &self,
        remote: &Remote,
        layers: &[Descriptor],
        at: usize,
        zstd: Option<Zstd>,
    ) -> Result<LayerReport, Error> {
        let Descriptor { digest, size, .. } = layers[at];
        let (held, state, profile) = tokio::try_join!(
            self.cache.held(remote.registry(), digest, size).err_into::<Error>(),
            self.indexer.state_of(remote, layers, at, zstd).err_into(),
            self.learning.learnt(remote.id(), digest).err_into()
        )?;
        let mut gzip_copy = None;
        if soci::is_zstd(&layers[at].media_type)
            && let Some(soci::GzipCopy { digest, size }) = self.cache.recorded_copy(remote.registry(), digest).await
        {
            let held = self.cache.held(remote.registry(), digest, size).await?;
            gzip_copy = Some(CopyReport { digest, size, on_disk: held.on_disk, in_bucket: held.in_bucket });
        }
        Ok(LayerReport { digest, size, on_disk: held.on_disk, in_bucket: held.in_bucket, profile, gzip_copy, state })
    }
}
