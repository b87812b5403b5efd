//! Decides which layers of an image get a zTOC, builds each once, keeps the verdicts, and learns what starts read.

mod explain;
mod layer;
mod learn;
mod prefetch;
mod profile;
mod progress;
mod queue;
mod recut;

use std::{collections::HashSet, sync::Arc};

use futures_util::future::try_join_all;
use tracing::{info, warn};

pub use self::{explain::LayerState, prefetch::Learnt, progress::Progress};
use self::{
    layer::Verdict,
    learn::Watches,
    profile::{Profile, Shape},
    progress::Builds,
    queue::Queue,
};
use crate::{
    cache::{Cache, Error, Wanted},
    config::{Config, Rule, Rules},
    flight::Flights,
    oci::{Descriptor, Digest, Image, ImageConfig, RegistryName},
    soci::{Cuts, IndexedLayer, Layout},
    store::Store,
    upstream::Remote,
};

/// Configs with a long build history reach a few hundred KiB.
const MAX_CONFIG: u64 = 16 << 20;
/// overlayfs stacks at most 500.
const MAX_LAYERS: usize = 1000;
/// In layouts, at 16 bytes each: 2 TiB of files.
const SPANS_HELD: u64 = 512 << 10;

pub struct Indexer {
    cache: Arc<Cache>,
    store: Arc<Store>,
    rules: Rules,
    queue: Arc<Queue>,
    pub progress: Builds,
    /// Why an image whose layers have zTOCs gets no index.
    refusals: moka::sync::Cache<Digest, String>,
    builds: Flights<(RegistryName, Digest, Cuts), Result<Verdict, Error>>,
    /// Layers left out for their media type. That is only a manifest's word, so it is no stored verdict.
    mentioned: moka::sync::Cache<Digest, ()>,
    watches: Watches,
    profiles: moka::sync::Cache<(Remote, Digest), Arc<Profile>>,
    /// By zTOC.
    layouts: moka::sync::Cache<Digest, Arc<Layout>>,
}

impl Indexer {
    pub fn new(config: &Config, cache: Arc<Cache>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            cache,
            store,
            rules: config.rules.clone(),
            queue: Queue::new(),
            progress: Builds::default(),
            refusals: moka::sync::Cache::new(10_000),
            builds: Flights::default(),
            mentioned: moka::sync::Cache::new(10_000),
            watches: Watches::default(),
            profiles: moka::sync::Cache::builder().max_capacity(1024).time_to_live(prefetch::PROFILE_HELD_FOR).build(),
            layouts: moka::sync::Cache::builder()
                .max_capacity(SPANS_HELD)
                .weigher(|_, layout: &Arc<Layout>| 16 + layout.spans() as u32)
                .build(),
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
            self.refusals.insert(name, reason.into());
            Ok(Vec::new())
        };
        if image.layers.len() > MAX_LAYERS {
            return refuse("it has over 1,000 layers");
        }
        let (rule, mut seen) = (self.rules.of(remote.registry(), remote.repository()), HashSet::new());
        let chosen =
            image.layers.iter().filter(|layer| self.is_chosen(remote, &rule, layer) && seen.insert(layer.digest));
        let chosen: Vec<_> = chosen.collect();
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let diff_ids = self.config(remote, image).await?.map(|config| config.rootfs.diff_ids);
        let Some(diff_ids) = diff_ids.filter(|diff_ids| diff_ids.len() == image.layers.len()) else {
            return refuse("its config does not give one diff ID for each layer");
        };

        let _listed = self.queue.list(name, &chosen).ok_or(Error::Busy)?;
        let verdicts =
            try_join_all(chosen.iter().map(|layer| self.verdict(remote, layer.digest, rule.span_size.into()))).await?;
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
                span_size: rule.span_size,
                uses_xattrs,
                prefetch: None,
            });
        }
        Ok(indexed)
    }

    /// Builds those of its zTOCs again that have been lost, and gives `layer` the first of them.
    pub async fn restore(self: &Arc<Self>, remote: &Remote, layer: &mut IndexedLayer) -> Result<(), Error> {
        if let Shape::Cut(recut) | Shape::Probing(recut, _) = &self.profile(remote, layer.layer.digest).await?.shape {
            self.verdict(remote, layer.layer.digest, recut.cuts.clone()).await?;
        }
        if let Verdict::Indexed(built) = self.verdict(remote, layer.layer.digest, layer.span_size.into()).await? {
            (layer.ztoc, layer.ztoc_size) = (built.ztoc, built.ztoc_size);
        }
        Ok(())
    }

    fn is_chosen(&self, remote: &Remote, rule: &Rule, layer: &Descriptor) -> bool {
        let Some((reason, _)) = explain::passed_over(rule, layer) else { return true };
        if rule.index && layer.size >= rule.min_layer_size && self.mentioned.entry(layer.digest).or_default().is_fresh()
        {
            info!(repository = %remote, layer = %layer.digest, "the layer is served without an index: {reason}");
        }
        false
    }

    pub fn refusal_of(&self, image: &Digest) -> Option<String> {
        self.refusals.get(image)
    }

    /// `None` if it is malformed or too large.
    pub async fn config(&self, remote: &Remote, image: &Image) -> Result<Option<ImageConfig>, Error> {
        let config = self.cache.find(remote, image.config.digest, Wanted::From(0)).await?;
        if config.size() > MAX_CONFIG {
            return Ok(None);
        }
        Ok(serde_json::from_slice(&config.read_all().await?).ok())
    }
}
