//! Tells from a request for a layer which image is being pulled. The request does not say, so the
//! images whose manifests were served lately are the candidates.

use std::{
    collections::{HashSet, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::recent;
use crate::{
    oci::{Digest, Image, Manifest},
    soci,
    upstream::Remote,
};

const CANDIDATE_LASTS: Duration = Duration::from_secs(600);
const CANDIDATES_A_REPOSITORY: usize = 64;
const REPOSITORIES: u64 = 1024;

struct Candidate {
    manifest: Digest,
    layers: HashSet<Digest>,
    /// The image that it is, or is a variant of, and its largest layer.
    source: (Digest, Option<Digest>),
    served_at: Instant,
    /// It stays a candidate all the same: else its layers would point to the images that share them.
    reported: bool,
}

pub struct Pulls(moka::sync::Cache<Remote, Arc<Mutex<VecDeque<Candidate>>>>);

impl Default for Pulls {
    fn default() -> Self {
        Self(recent(REPOSITORIES).build())
    }
}

impl Pulls {
    pub fn served(&self, remote: &Remote, manifest: &Manifest) {
        let Some(image) = manifest.image().filter(Image::is_runnable) else { return };
        let largest = image.layers.iter().max_by_key(|layer| (soci::is_indexable(&layer.media_type), layer.size));
        let candidates = self.0.get_with(remote.key(), Arc::default);
        let mut candidates = candidates.lock();
        candidates.retain(|other| other.manifest != manifest.digest);
        candidates.push_front(Candidate {
            manifest: manifest.digest,
            layers: image.layers.iter().map(|layer| layer.digest).collect(),
            source: (soci::source_of(manifest).unwrap_or(manifest.digest), largest.map(|layer| layer.digest)),
            served_at: Instant::now(),
            // One that names its own v2 index needs none of ours.
            reported: image.annotations.contains_key(soci::INDEX_ANNOTATION),
        });
        candidates.truncate(CANDIDATES_A_REPOSITORY);
    }

    /// The image served last whose largest layer this is. A node that downloads that one has not started lazily.
    pub fn led_by(&self, remote: &Remote, layer: &Digest) -> Option<Digest> {
        self.0
            .get(remote)?
            .lock()
            .iter()
            .map(|candidate| candidate.source)
            .find(|(_, own)| *own == Some(*layer))
            .map(|(image, _)| image)
    }

    /// The images, each reported once, whose layers are wanted whichever candidate is being pulled.
    pub fn shown_by(&self, remote: &Remote, layer: &Digest) -> Vec<Digest> {
        let Some(candidates) = self.0.get(remote) else { return Vec::new() };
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
