//! Tracks the progress of the builds that are under way.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use crate::oci::Digest;

#[derive(Clone, Copy)]
pub enum BuildProgress {
    Queued,
    /// Another replica holds the lease.
    Elsewhere,
    /// The build is running, and has read this many bytes.
    Building(u64),
}

#[derive(Clone)]
pub struct Build {
    pub repository: String,
    pub size: u64,
    pub progress: BuildProgress,
}

#[derive(Clone, Default)]
pub struct Builds(Arc<Mutex<BTreeMap<Digest, Build>>>);

impl Builds {
    pub fn start(&self, repository: String, layer: Digest, size: u64) -> Tracker {
        self.0.lock().insert(layer, Build { repository, size, progress: BuildProgress::Queued });
        Tracker(self.clone(), layer)
    }

    pub fn of(&self, layer: &Digest) -> Option<BuildProgress> {
        self.0.lock().get(layer).map(|build| build.progress)
    }

    pub fn all(&self) -> BTreeMap<Digest, Build> {
        self.0.lock().clone()
    }
}

pub struct Tracker(Builds, Digest);

impl Tracker {
    pub fn set(&self, progress: BuildProgress) {
        self.0.0.lock().entry(self.1).and_modify(|build| build.progress = progress);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
