//! Decides which layers of an image get a zTOC, builds each zTOC once for the region, and stores the verdicts.

mod explain;
mod layer;
mod progress;
mod queue;

use std::{collections::HashSet, sync::Arc};

use futures_util::future::try_join_all;
use tracing::{info, warn};

use self::queue::Queue;
pub use self::{
    explain::LayerState,
    layer::Verdict,
    progress::{Builds, Progress},
};
use crate::{
    cache::{self, Cache},
    config::{Config, Rule, Rules},
    fault::{Classify, Fault},
    flight::Flights,
    manifests::config_of,
    oci::{Descriptor, Digest, Image, RegistryName},
    soci::{Cuts, IndexedLayer},
    store::Store,
    upstream::Remote,
};

/// overlayfs stacks at most 500 layers, so no image that can run has more than this.
const MAX_LAYERS: usize = 1000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error("too many layers are waiting to be indexed")]
    QueueFull,
    #[error("the thread that builds the zTOC could not start, or has panicked")]
    Thread,
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Cache(error) => error.fault(),
            Self::QueueFull | Self::Thread => Fault::Unavailable,
        }
    }
}

pub struct Indexer {
    cache: Arc<Cache>,
    store: Arc<Store>,
    rules: Rules,
    queue: Arc<Queue>,
    progress: Builds,
    /// For an image that gets no index although its layers could have zTOCs, the reason.
    refusals: moka::sync::Cache<Digest, String>,
    builds: Flights<(RegistryName, Digest, Cuts), Result<Verdict, Error>>,
    /// The layers that were left out for their media type, and have been logged. Only a manifest states that type, and
    /// another manifest may state another, so no verdict is stored.
    logged: moka::sync::Cache<Digest, ()>,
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
            logged: moka::sync::Cache::new(10_000),
        })
    }

    pub fn builds(&self) -> Builds {
        self.progress.clone()
    }

    /// Notes that a node is waiting for this image, which moves its builds forward.
    pub fn hurry(&self, manifest: Digest) {
        self.queue.hurry(manifest);
    }

    /// Returns the image's zTOCs in layer order. They are stored, but not yet announced. An empty list is final,
    /// while an error may be retried.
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
        let (rule, mut seen) = (self.rules.of(remote.id()), HashSet::new());
        let chosen =
            image.layers.iter().filter(|layer| self.is_chosen(remote, &rule, layer) && seen.insert(layer.digest));
        let chosen: Vec<_> = chosen.collect();
        if chosen.is_empty() {
            return Ok(Vec::new());
        }
        let diff_ids = config_of(&self.cache, remote, image).await?.map(|config| config.diff_ids);
        let Some(diff_ids) = diff_ids.filter(|diff_ids| diff_ids.len() == image.layers.len()) else {
            return refuse("its config does not give one diff ID for each layer");
        };

        let _listed = self.queue.list(name, &chosen).ok_or(Error::QueueFull)?;
        let verdicts =
            try_join_all(chosen.iter().map(|layer| self.verdict(remote, layer.digest, rule.span_size.into()))).await?;
        let mut indexed = Vec::new();
        for (layer, verdict) in chosen.into_iter().zip(verdicts) {
            let Verdict::Indexed(built) = verdict else { continue };
            // containerd shares layers between images by diff ID, and cannot verify the diff ID of a lazily loaded
            // layer.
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

    fn is_chosen(&self, remote: &Remote, rule: &Rule, layer: &Descriptor) -> bool {
        let Some((reason, _)) = explain::passed_over(rule, layer) else { return true };
        if rule.index && layer.size >= rule.min_layer_size && self.logged.entry(layer.digest).or_default().is_fresh() {
            info!(repository = %remote, layer = %layer.digest, "the layer is served without an index: {reason}");
        }
        false
    }

    pub fn refusal_of(&self, image: &Digest) -> Option<String> {
        self.refusals.get(image)
    }
}
