//! Generates again what we have announced and then lost. An index and its blobs depend only on the layers and on the
//! stored recipe, so they come out with the same digests.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::future::{OptionFuture, try_join_all};
use tracing::warn;

use super::{Announcements, Error};
use crate::{
    base::{flight::Flights, lru::Lru},
    cache::Cache,
    catalog::Catalog,
    manifests::Manifests,
    oci::{Digest, Manifest, Platform, RepositoryId},
    soci::{self, Converted, IndexedLayer},
    starts::learning::{Audience, Learning},
    upstream::Remote,
    ztoc::{Indexer, Zstd},
};

/// Only this many of a repository's latest images are searched for a lost digest. An older image becomes one of them
/// when it is asked for again.
const IMAGES: usize = 100;
/// A repository's generated digests are cached this long, so that requests for digests that never existed are
/// cheap.
const LISTING_HELD_FOR: Duration = Duration::from_secs(5);

/// An image, and every digest that can be reached from it.
struct Owner {
    image: Digest,
    reachable: HashSet<Digest>,
}

/// Maps each digest that we have generated in a repository to its image.
type Generated = Arc<HashMap<Digest, Arc<Owner>>>;
/// A repository, and its revision in the catalog.
type Listing = (RepositoryId, u64);

pub struct Repair {
    announcements: Arc<Announcements>,
    catalog: Arc<Catalog>,
    indexer: Arc<Indexer>,
    learning: Arc<Learning>,
    manifests: Arc<Manifests>,
    cache: Arc<Cache>,
    generated: Lru<Listing, Generated>,
    listings: Flights<Listing, Result<Generated, Error>>,
    repairs: Flights<(RepositoryId, Digest), Result<(), Error>>,
}

impl Repair {
    pub fn new(
        announcements: Arc<Announcements>,
        catalog: Arc<Catalog>,
        indexer: Arc<Indexer>,
        learning: Arc<Learning>,
        manifests: Arc<Manifests>,
        cache: Arc<Cache>,
    ) -> Arc<Self> {
        let (generated, listings, repairs) =
            (Lru::new(256).time_to_live(LISTING_HELD_FOR), Flights::default(), Flights::default());
        Arc::new(Self { announcements, catalog, indexer, learning, manifests, cache, generated, listings, repairs })
    }

    /// Call this for a manifest or a blob that could not be served. It returns true if the digest is one of ours and
    /// has been generated again, so that serving it is worth another try.
    pub async fn repair(self: &Arc<Self>, remote: &Remote, digest: Digest) -> Result<bool, Error> {
        // A start pack is made again for later nodes, and this one does without.
        let link = self.cache.generated_link(remote, digest).await;
        if let Some(layer) = link.flatten() {
            return Ok(Box::pin(self.learning.mend(remote, layer, digest)).await.map(|()| false)?);
        }
        let listing = (remote.id().clone(), self.catalog.revision(remote.id()).await);
        let generated = match self.generated.get(&listing) {
            Some(generated) => generated,
            None => self.listings.join(listing.clone(), self.clone().list_generated(listing)).await?,
        };
        let Some(owner) = generated.get(&digest).cloned() else {
            // So is a guide, once its damaged blob has gone.
            OptionFuture::from(link.map(|_| self.cache.drop_damaged(remote, digest))).await.transpose()?;
            return Ok(false);
        };
        let (this, from) = (self.clone(), remote.clone());
        let repair = async move {
            warn!(repository = %from, %digest, "repairing an index whose manifest or blob was lost or damaged");
            this.cache.drop_damaged(&from, digest).await?;
            Box::pin(this.generate_again(&from, &owner, digest)).await
        };
        self.repairs.join((remote.id().clone(), digest), repair).await.map(|()| true)
    }

    async fn list_generated(self: Arc<Self>, (repository, revision): Listing) -> Result<Generated, Error> {
        let mut generated = HashMap::new();
        for entry in self.catalog.latest_of(&repository, IMAGES).await? {
            let reachable = self.announcements.reachable(&repository, entry.roots()).await.if_complete()?;
            let image = self.manifests.stored(&repository, entry.digest).await?.and_then(|manifest| manifest.image());
            let config = image.map(|image| image.config.digest);
            let upstreams = HashSet::from_iter(config.into_iter().chain(entry.layers).chain([entry.digest]));
            let owner = Arc::new(Owner { image: entry.digest, reachable });
            generated.extend(owner.reachable.difference(&upstreams).map(|&digest| (digest, owner.clone())));
        }
        Ok(self.generated.get_with((repository, revision), || generated.into()))
    }

    /// Makes the image's indexes again, by each recipe that may have given `lost`.
    async fn generate_again(&self, remote: &Remote, owner: &Owner, lost: Digest) -> Result<(), Error> {
        let manifest = self.manifests.get(remote, owner.image).await?;
        let (mut recipes, mut made) = (HashSet::new(), HashSet::new());
        self.indexer.hurry(owner.image);
        // An index that is still stored shows the settings that it was made with, which may have changed since.
        for &digest in &owner.reachable {
            let index = self.manifests.stored_or_miss(remote.id(), digest).await.and_then(|manifest| manifest.image());
            let Some(mut layers) = index.filter(soci::is_ours).as_ref().map(soci::indexed_layers) else { continue };
            let recipe = |own: &IndexedLayer| (own.layer.digest, own.span_size, own.spans_from.is_some());
            if !recipes.insert(Vec::from_iter(layers.iter().map(recipe))) {
                continue;
            }
            if layers.iter().any(|layer| layer.spans_from.is_some()) {
                for fresh in self.indexer.index_again(remote, &manifest, &layers).await? {
                    if let Some(layer) = layers.iter_mut().find(|layer| layer.layer.digest == fresh.layer.digest) {
                        *layer = fresh;
                    }
                }
            }
            made.extend(self.store_again(remote, owner, &manifest, layers).await?);
        }
        for zstd in [Zstd::LeftOut, Zstd::Copied] {
            if !made.contains(&lost) {
                let earlier = self.announcements.covered_so_far(remote.id(), owner.image).await?;
                for also in BTreeSet::from([BTreeSet::new(), earlier]) {
                    let layers = self.indexer.index(remote, &manifest, zstd, also).await?;
                    made.extend(self.store_again(remote, owner, &manifest, layers).await?);
                }
            }
        }
        Ok(())
    }

    /// Stores the blobs of these layers' indexes, and those of their manifests that were announced. It returns the
    /// digests of both.
    async fn store_again(
        &self,
        remote: &Remote,
        owner: &Owner,
        manifest: &Manifest,
        mut layers: Vec<IndexedLayer>,
    ) -> Result<Vec<Digest>, Error> {
        let (mut digests, mut made) = (Vec::new(), HashSet::new());
        try_join_all(layers.iter_mut().map(|layer| self.learning.restore(remote, layer))).await?;
        for audience in [None, Some(Audience::Lasting), Some(Audience::Stock)] {
            let mut layers = layers.clone();
            if let Some(audience) = audience {
                self.learning.add_prefetch(remote.id(), &mut layers, audience).await?;
            }
            if !made.insert(soci::index(None, &layers).digest) {
                continue;
            }
            self.announcements.link_blobs(remote, &layers).await?;
            // The platform does not matter here, because only a variant's list of platforms names it.
            let (v1, v2) =
                (soci::index(Some(manifest), &layers), Converted::new(manifest, Platform::linux(""), &layers));
            digests.extend(layers.iter().filter_map(|layer| Some(layer.copy?.digest)));
            digests.extend(v1.image().iter().flat_map(|index| index.blobs()).map(|blob| blob.digest));
            for (made, named_by) in [(&v1, v1.digest), (&v2.index, v2.image.digest), (&v2.image, v2.image.digest)] {
                if owner.reachable.contains(&named_by) {
                    self.manifests.keep(remote.id(), made).await?;
                    digests.push(made.digest);
                }
            }
        }
        Ok(digests)
    }
}
