//! Tells from a request for a layer which image is being pulled. The request does not say, so the
//! images whose manifests were served lately are the candidates.

use std::{
    collections::{HashSet, VecDeque},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    base::lru::Lru,
    oci::{Digest, Image, Manifest, RepositoryId},
    soci,
};

const CANDIDATE_LASTS: Duration = Duration::from_secs(600);
const CANDIDATES_A_REPOSITORY: usize = 64;
const REPOSITORIES: u64 = 1024;
const MAX_ASKED: u64 = 50_000;
const ASKED_LASTS: Duration = Duration::from_secs(3600);

struct Candidate {
    manifest: Digest,
    layers: HashSet<Digest>,
    config: Digest,
    /// The original image, which differs from `manifest` for a variant.
    source: Digest,
    served_at: Instant,
    /// A reported image stays a candidate. Otherwise reads of its layers would be put down to other images that have
    /// them.
    reported: bool,
}

pub struct Candidates {
    candidates: Lru<RepositoryId, Arc<Mutex<VecDeque<Candidate>>>>,
    /// When an address last asked for a manifest.
    asked: Lru<(IpAddr, Digest), Instant>,
}

impl Default for Candidates {
    fn default() -> Self {
        Self { candidates: Lru::new(REPOSITORIES), asked: Lru::new(MAX_ASKED).time_to_live(ASKED_LASTS) }
    }
}

impl Candidates {
    pub fn served(&self, repository: &RepositoryId, manifest: &Manifest) {
        let Some(image) = manifest.image().filter(Image::is_runnable) else { return };
        let candidates = self.candidates.get_with(repository.clone(), Arc::default);
        let mut candidates = candidates.lock();
        candidates.retain(|other| other.manifest != manifest.digest);
        candidates.push_front(Candidate {
            manifest: manifest.digest,
            layers: image.layers.iter().map(|layer| layer.digest).collect(),
            config: image.config.digest,
            source: soci::source_of(manifest).unwrap_or(manifest.digest),
            served_at: Instant::now(),
            // An image that names its own v2 index needs no index of ours.
            reported: image.annotations.contains_key(soci::INDEX_ANNOTATION),
        });
        candidates.truncate(CANDIDATES_A_REPOSITORY);
    }

    /// Notes that a client has asked for a manifest, as containerd does to begin a pull.
    pub fn asked(&self, address: IpAddr, manifest: Digest) {
        self.asked.insert((address, manifest), Instant::now());
    }

    pub fn is_config(&self, repository: &RepositoryId, blob: Digest) -> bool {
        self.candidates.get(repository).is_some_and(|all| all.lock().iter().any(|candidate| candidate.config == blob))
    }

    /// Returns the image with this layer that the address has asked for last, and true. If it has asked for none here, this
    /// returns the only image that has the layer, and false.
    pub fn wanted_by(&self, repository: &RepositoryId, address: IpAddr, layer: Digest) -> Option<(Digest, bool)> {
        let candidates = self.candidates.get(repository)?;
        let candidates = candidates.lock();
        let holders = || candidates.iter().filter(|candidate| candidate.layers.contains(&layer));
        let asked = holders().filter_map(|own| Some((self.asked.get(&(address, own.manifest))?, own.source))).max();
        let only = holders().next().map(|own| own.source).filter(|&one| holders().all(|own| own.source == one));
        asked.map(|(_, image)| (image, true)).or(only.map(|image| (image, false)))
    }

    /// Returns the images that a read of `layer` makes worth indexing, each only once. An image qualifies if every
    /// candidate that has this layer also has all of the image's layers, so that no build is wasted.
    pub fn shown_by(&self, repository: &RepositoryId, layer: &Digest) -> Vec<Digest> {
        let Some(candidates) = self.candidates.get(repository) else { return Vec::new() };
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
