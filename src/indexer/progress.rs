//! How far the builds under way have come.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::oci::Digest;

#[derive(Clone, Copy)]
pub enum Progress {
    Queued,
    /// Another replica holds the lease.
    Elsewhere,
    /// With the bytes that have been read.
    Building(u64),
}

#[derive(Clone, Default)]
pub struct Builds(Arc<Mutex<HashMap<Digest, Progress>>>);

impl Builds {
    pub fn start(&self, layer: Digest) -> Tracker {
        let tracker = Tracker(self.clone(), layer);
        tracker.set(Progress::Queued);
        tracker
    }

    pub fn of(&self, layer: &Digest) -> Option<Progress> {
        self.0.lock().get(layer).copied()
    }
}

pub struct Tracker(Builds, Digest);

impl Tracker {
    pub fn set(&self, progress: Progress) {
        self.0.0.lock().insert(self.1, progress);
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        self.0.0.lock().remove(&self.1);
    }
}
