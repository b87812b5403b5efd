//! Makes again what we have announced and then lost. It is a function of the layers, so it comes out the same.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::try_join_all;
use tracing::warn;

use super::{Entry, Registry, recent};
use crate::{
    cache::Error,
    flight::Flights,
    oci::{Digest, Platform},
    soci::{self, Converted},
    store::Key,
    upstream::Remote,
};

/// A repository's images that were asked for last. Older ones are mended once they are asked for again.
const IMAGES: usize = 100;
/// So that requests for digests that never existed cost little.
const PARTS_HELD_FOR: Duration = Duration::from_secs(5);

/// What we have generated for a repository, each with its image and all of that image's parts.
type Parts = Arc<HashMap<Digest, Arc<(Entry, HashSet<Digest>)>>>;

pub struct Mending {
    parts: moka::sync::Cache<Remote, Parts>,
    listings: Flights<Remote, Result<Parts, Error>>,
    repairs: Flights<(Remote, Digest), Result<(), Error>>,
}

impl Default for Mending {
    fn default() -> Self {
        Self {
            parts: recent(256).time_to_live(PARTS_HELD_FOR).build(),
            listings: Flights::default(),
            repairs: Flights::default(),
        }
    }
}

impl Registry {
    /// For a manifest or blob that could not be served. True if it is ours, and worth another try.
    pub async fn mend(self: &Arc<Self>, remote: &Remote, digest: Digest) -> Result<bool, Error> {
        let parts = match self.mending.parts.get(remote) {
            Some(parts) => parts,
            None => self.mending.listings.join(remote.key(), self.clone().generated_parts(remote.key())).await?,
        };
        let Some(image) = parts.get(&digest).cloned() else { return Ok(false) };
        let (registry, from) = (self.clone(), remote.clone());
        let repair = async move {
            warn!(repository = %from, %digest, "mending a part of an index that was lost or damaged");
            registry.cache.drop_damaged(&from, digest).await?;
            registry.generate_again(&from, &image.0, &image.1).await
        };
        self.mending.repairs.join((remote.clone(), digest), repair).await.map(|()| true)
    }

    async fn generated_parts(self: Arc<Self>, remote: Remote) -> Result<Parts, Error> {
        let listed = self.store.list_everywhere(&Key::images_of(remote.registry(), remote.repository())).await?;
        let mut generated = HashMap::new();
        for entry in self.read_entries(listed, IMAGES).await? {
            let parts = self.parts_of(&remote, entry.variants.iter().copied().chain([entry.digest]).collect()).await?;
            let image = self.stored_manifest(&remote, entry.digest).await?.and_then(|manifest| manifest.image());
            let theirs = HashSet::<_>::from_iter(
                image.map(|image| image.config.digest).into_iter().chain(entry.layers.clone()).chain([entry.digest]),
            );
            let image = Arc::new((entry, parts));
            generated.extend(image.1.difference(&theirs).map(|&part| (part, image.clone())));
        }
        Ok(self.mending.parts.get_with(remote, || generated.into()))
    }

    async fn generate_again(
        self: &Arc<Self>,
        remote: &Remote,
        entry: &Entry,
        parts: &HashSet<Digest>,
    ) -> Result<(), Error> {
        let manifest = self.manifest_by_digest(remote, entry.digest).await?;
        let mut layers = Vec::new();
        // An index that is still there tells the settings that it was made with.
        for &part in parts {
            let index = self.held_manifest(remote, part).await.and_then(|manifest| manifest.image());
            if let Some(index) = index.filter(|index| layers.is_empty() && soci::is_ours(index)) {
                layers = soci::indexed_layers(&index);
            }
        }
        if let Some(image) = manifest.image().filter(|_| layers.is_empty()) {
            self.indexer.hurry(entry.digest);
            layers = self.indexer.index(remote, entry.digest, &image).await?;
        }
        try_join_all(layers.iter_mut().map(|layer| self.indexer.restore(remote, layer))).await?;
        for prefetches in [false, true] {
            if prefetches {
                self.indexer.add_prefetch(remote, &mut layers).await?;
            }
            self.link_parts(remote, &layers).await?;
            // Only a list of platforms would name the platform.
            let v2 = Converted::new(&manifest, Platform::linux(""), &layers);
            for made in [soci::index(Some(&manifest), &layers), v2.index, v2.image] {
                self.keep_manifest(remote, &made).await?;
            }
        }
        Ok(())
    }
}
