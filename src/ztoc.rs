//! Builds, checks and cuts zTOCs, each once for the region.
//!
//! - `image` chooses the layers of an index, and `layer` builds one layer's zTOC in the order of the `queue`.
//! - `fit` checks that a zTOC gives the files of a full pull, and `corrected` stores those that had to be changed.
//! - `guide` gives a zTOC the form that agents take, and `extract` gets chosen bytes out of a layer.
//! - `audit` compares an image's own index with ours, and `refine` cuts a zTOC's spans to a profile.

mod audit;
mod copy;
mod corrected;
mod explain;
mod extract;
mod fit;
mod guide;
mod image;
mod layer;
mod progress;
mod queue;
mod refine;
mod unindexed;

use std::{path::PathBuf, pin::pin, sync::Arc, time::Duration};

use tokio::{sync::Semaphore, time::timeout};

use self::{corrected::DerivedZtoc, extract::Harvests, guide::Guides, queue::Queue};
pub use self::{
    explain::LayerState,
    extract::Extract,
    image::{AMBIGUOUS, Zstd},
    layer::{Built, Verdict},
    progress::{BuildProgress, Builds},
};
use crate::{
    base::{
        fault::{Classify, Fault},
        flight::Flights,
        lru::Lru,
    },
    cache::{self, Cache},
    config::{Config, Rules},
    oci::{Digest, RegistryName},
    soci::{Cuts, IndexedLayer, Unindexable},
    store::{self, Key, Store},
};

/// A decoded zTOC and its layer's files take much memory, so only this many are worked on at once.
const DECODED_AT_ONCE: usize = 2;
const HURRY_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error("the layer cannot be indexed: {0}")]
    Unindexable(Unindexable),
    #[error("the blob has no gzip copy")]
    NoCopy,
    #[error("too many layers are waiting to be indexed")]
    QueueFull,
    #[error("the thread that builds the zTOC could not start, or has panicked")]
    Thread,
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Cache(error) => error.fault(),
            Self::Store(error) => error.fault(),
            Self::Unindexable(_) => Fault::Impossible,
            Self::NoCopy => Fault::NotFound,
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
    refusals: Lru<Digest, String>,
    builds: Flights<(RegistryName, Digest, Cuts), Result<Verdict, Error>>,
    decoded: Semaphore,
    joins: Flights<Key, Result<DerivedZtoc, Error>>,
    /// The layers that were left out for their media type, and have been logged. Only a manifest states that type, and
    /// another manifest may state another, so no verdict is stored.
    logged: Lru<Digest, ()>,
    guides: Guides,
    harvests: Harvests,
    /// Where extracts are written.
    folder: PathBuf,
}

impl Indexer {
    pub fn new(config: &Config, cache: Arc<Cache>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            cache,
            store,
            rules: config.rules.clone(),
            queue: Queue::new(),
            progress: Builds::default(),
            refusals: Lru::new(10_000),
            builds: Flights::default(),
            decoded: Semaphore::new(DECODED_AT_ONCE),
            joins: Flights::default(),
            logged: Lru::new(10_000),
            guides: Guides::default(),
            harvests: Harvests::default(),
            folder: config.cache_dir.clone(),
        })
    }

    pub fn builds(&self) -> Builds {
        self.progress.clone()
    }

    /// Notes that a node is waiting for this image, which moves its builds forward.
    pub fn hurry(&self, manifest: Digest) {
        self.queue.hurry(manifest);
    }

    /// Waits for `work`, and keeps the builds of these images hurried meanwhile.
    pub async fn hurrying<T>(&self, images: &[Digest], work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            images.iter().for_each(|&image| self.hurry(image));
            if let Ok(outcome) = timeout(HURRY_EVERY, &mut work).await {
                return outcome;
            }
        }
    }

    /// Ranks further builds of these layers as the image's own, for as long as the result is held.
    pub fn rank_as(&self, image: Digest, layers: &[IndexedLayer]) -> impl Send + use<> {
        self.queue.list(image, &Vec::from_iter(layers.iter().map(|layer| &layer.layer)))
    }

    pub fn refusal_of(&self, image: &Digest) -> Option<String> {
        self.refusals.get(image)
    }
}
