//! Tells from a request for a layer which image is being pulled. The request does not say, so the
//! images whose manifests were served lately are the candidates.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    lru::{Lru, lru},
    oci::{Digest, Image, Manifest, RepositoryId},
    soci,
};

const CANDIDATE_LASTS: Duration = Duration::from_secs(600);
const CANDIDATES_A_REPOSITORY: usize = 64;
const REPOSITORIES: u64 = 1024;

struct Candidate {
    manifest: Digest,
    layers: HashSet<Digest>,
    /// The original image, which differs from `manifest` for a variant, and the image's largest layer.
    source: (Digest, Option<Digest>),
    served_at: Instant,
    /// A reported image stays a candidate. Otherwise reads of its layers would be put down to other images that have
    /// them.
    reported: bool,
}

pub struct Pulls(Lru<RepositoryId, Arc<Mutex<VecDeque<Candidate>>>>);

impl Default for Pulls {
    fn default() -> Self {
        Self(lru(REPOSITORIES).build())
    }
}

impl Pulls {
    pub fn served(&self, repository: &RepositoryId, manifest: &Manifest) {
        let Some(image) = manifest.image().filter(Image::is_runnable) else { return };
        let may_be_lazy = |kind: &str| soci::is_indexable(kind) || soci::is_zstd(kind);
        let largest = image.layers.iter().max_by_key(|layer| (may_be_lazy(&layer.media_type), layer.size));
        let candidates = self.0.get_with(repository.clone(), Arc::default);
        let mut candidates = candidates.lock();
        candidates.retain(|other| other.manifest != manifest.digest);
        candidates.push_front(Candidate {
            manifest: manifest.digest,
            layers: image.layers.iter().map(|layer| layer.digest).collect(),
            source: (soci::source_of(manifest).unwrap_or(manifest.digest), largest.map(|layer| layer.digest)),
            served_at: Instant::now(),
            // An image that names its own v2 index needs no index of ours.
            reported: image.annotations.contains_key(soci::INDEX_ANNOTATION),
        });
        candidates.truncate(CANDIDATES_A_REPOSITORY);
    }

    /// Returns the latest image whose largest layer this is. A node that downloads that layer has not started lazily.
    pub fn led_by(&self, repository: &RepositoryId, layer: &Digest) -> Option<Digest> {
        self.0
            .get(repository)?
            .lock()
            .iter()
            .map(|candidate| candidate.source)
            .find(|(_, own)| *own == Some(*layer))
            .map(|(image, _)| image)
    }

    /// Returns the images that a read of `layer` makes worth indexing, each only once. An image qualifies if every
    /// candidate that has this layer also has all of the image's layers, so that no build is wasted.
    pub fn shown_by(&self, repository: &RepositoryId, layer: &Digest) -> Vec<Digest> {
        let Some(candidates) = self.0.get(repository) else { return Vec::new() };
        let mut candidates = candidates.lock();
        if candidates.iter().all(|candidate| candidate.reported) {
            return Vec::new();
        }
        candidates.retain(|candidate| candidate.served_at.elapsed() < CANDIDATE_LASTS);
        let holders = || candidates.iter().filter(|candidate| candidate.layers.contains(layer));
        let certain =
            holders().filter(|one| !one.reported && holders().all(|other| one.layers.is_subset(&other.layers)));
        let certain: Vec<_> = certain.map(|candidate| candidate.manifest).collect();
        candidates.iter_mut().for_each(|candidate| candidate.reported |= certain.contains(&candidate.manifest));
        certain
    }
}
