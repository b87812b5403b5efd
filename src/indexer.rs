//! Decides which layers of an image get a zTOC, builds each once, and keeps the verdicts.

mod layer;
mod queue;

use std::{collections::HashSet, sync::Arc};

use futures_util::future::try_join_all;
use tracing::{info, warn};

use self::{layer::Verdict, queue::Queue};
use crate::{
    cache::{Cache, Error, Wanted},
    config::Config,
    flight::Flights,
    oci::{Descriptor, Digest, Image, ImageConfig, RegistryName},
    soci::{self, IndexedLayer},
    store::Store,
    upstream::Remote,
};

/// Configs with a long build history reach a few hundred KiB.
const MAX_CONFIG: u64 = 16 << 20;
/// overlayfs stacks at most 500.
const MAX_LAYERS: usize = 1000;

pub struct Indexer {
    cache: Arc<Cache>,
    store: Arc<Store>,
    span_size: u64,
    min_layer_size: u64,
    queue: Arc<Queue>,
    builds: Flights<(RegistryName, Digest), Result<Verdict, Error>>,
    /// Layers left out for their media type. That is only a manifest's word, so it is no stored verdict.
    mentioned: moka::sync::Cache<Digest, ()>,
}

impl Indexer {
    pub fn new(config: &Config, cache: Arc<Cache>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            cache,
            store,
            span_size: config.span_size,
            min_layer_size: config.min_layer_size,
            queue: Queue::new(),
            builds: Flights::default(),
            mentioned: moka::sync::Cache::new(10_000),
        })
    }

    /// Notes that a node is waiting for this image, which moves its builds forward.
    pub fn hurry(&self, manifest: Digest) {
        self.queue.hurry(manifest);
    }

    /// The image's zTOCs in layer order, stored but not yet announced. None of them is a lasting
    /// answer; an error is not.
    pub async fn index(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let refuse = |reason: &str| {
            warn!(repository = %remote, manifest = %name, "the image gets no index: {reason}");
            Ok(Vec::new())
        };
        if image.layers.len() > MAX_LAYERS {
            return refuse("it has over 1,000 layers");
        }
        let mut seen = HashSet::new();
        let chosen = image.layers.iter().filter(|layer| self.is_chosen(remote, layer) && seen.insert(layer.digest));
        let chosen: Vec<_> = chosen.collect();
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let Some(diff_ids) = self.diff_ids(remote, image).await? else {
            return refuse("its config does not give one diff ID for each layer");
        };

        let _listed = self.queue.list(name, &chosen);
        let verdicts = try_join_all(chosen.iter().map(|layer| self.verdict(remote, layer.digest))).await?;
        let mut indexed = Vec::new();
        for (layer, verdict) in chosen.into_iter().zip(verdicts) {
            let Verdict::Indexed(built) = verdict else { continue };
            // containerd shares layers between images by diff ID, and cannot check a lazy one's.
            let mut claims = image.layers.iter().zip(&diff_ids).filter(|(other, _)| other.digest == layer.digest);
            if claims.any(|(claim, &diff_id)| diff_id != built.diff_id || claim.size != built.layer_size) {
                return refuse(&format!("layer {} does not have the diff ID and size that it names", layer.digest));
            }
            let (ztoc, ztoc_size, uses_xattrs) = (built.ztoc, built.ztoc_size, built.uses_xattrs);
            indexed.push(IndexedLayer {
                layer: layer.clone(),
                ztoc,
                ztoc_size,
                span_size: self.span_size,
                uses_xattrs,
            });
        }
        Ok(indexed)
    }

    fn is_chosen(&self, remote: &Remote, layer: &Descriptor) -> bool {
        if layer.size < self.min_layer_size {
            return false;
        }
        let indexable = soci::is_indexable(&layer.media_type);
        if !indexable && self.mentioned.entry(layer.digest).or_default().is_fresh() {
            let reason = format!("SOCI cannot load {:?} lazily", layer.media_type);
            info!(repository = %remote, layer = %layer.digest, "the layer is served without an index: {reason}");
        }
        indexable
    }

    async fn diff_ids(&self, remote: &Remote, image: &Image) -> Result<Option<Vec<Digest>>, Error> {
        let config = self.cache.find(remote, image.config.digest, Wanted::From(0)).await?;
        if config.size() > MAX_CONFIG {
            return Ok(None);
        }
        let config = serde_json::from_slice::<ImageConfig>(&config.read_all().await?).ok();
        Ok(config.map(|config| config.rootfs.diff_ids).filter(|diff_ids| diff_ids.len() == image.layers.len()))
    }
}
