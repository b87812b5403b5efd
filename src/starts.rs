//! All that follows a start, which is one node's pull of an image and its container's first reads.
//!
//! - `client` says who asks and what for, and `mounts` describes nodes' lazy mounts.
//! - `candidates` tells which image a request for a layer belongs to.
//! - `timing` times each start, `learning` learns what it reads, and `lazy_reads` notes which layers are being read.

mod candidates;
mod client;
mod lazy_reads;
pub mod learning;
mod mounts;
pub mod timing;

use std::{net::IpAddr, ops::Range, sync::Arc, time::Duration};

use self::{
    candidates::Candidates,
    learning::Learning,
    timing::{LikelyImage, StartMode, Tally, Timing},
};
pub use self::{
    client::{Client, Node, NodeId, Purpose},
    lazy_reads::{CELLS, LazyReads, Readings},
    mounts::{Mount, Sweep, SweepStep},
};
use crate::{
    cache::RepoBlob,
    oci::{Digest, Manifest, RepositoryId},
    policy::Policy,
    upstream::Remote,
};

/// Hears of each request that is part of a start, and passes it on to those that need to know.
pub struct Starts {
    candidates: Candidates,
    lazy_reads: Arc<LazyReads>,
    learning: Arc<Learning>,
    policy: Arc<Policy>,
    timing: Arc<Timing>,
}

impl Starts {
    pub fn new(
        lazy_reads: Arc<LazyReads>,
        learning: Arc<Learning>,
        policy: Arc<Policy>,
        timing: Arc<Timing>,
    ) -> Arc<Self> {
        Arc::new(Self { candidates: Candidates::default(), lazy_reads, learning, policy, timing })
    }

    /// Notes a manifest that has been served. `pulled_by` is the client's address, if its request begins a pull.
    pub fn note_manifest(&self, repository: &RepositoryId, manifest: &Manifest, pulled_by: Option<IpAddr>) {
        self.candidates.served(repository, manifest);
        pulled_by.inspect(|&address| self.candidates.asked(address, manifest.digest));
    }

    /// Notes that a node has been told whether an image has an index, with which its start begins. The last argument says
    /// whether the node was sent empty pages first, and how long it has waited in all.
    pub fn note_answer(
        &self,
        id: &RepositoryId,
        node: Node,
        image: Digest,
        has_index: bool,
        (was_held, waited): (bool, Duration),
    ) {
        let mode = match has_index {
            true => StartMode::Lazy,
            false if self.policy.decisions().lazy_stopped => StartMode::Stopped,
            false if was_held => StartMode::GaveUp,
            false => StartMode::NoIndex,
        };
        self.timing.answered(id, node, image, mode, waited);
    }

    /// Returns the images that a read of `layer` shows to be pulled, each only once.
    pub fn images_shown_by(&self, repository: &RepositoryId, layer: &Digest) -> Vec<Digest> {
        self.candidates.shown_by(repository, layer)
    }

    /// Notes a request for one range of a blob, or for all of it. If it is part of a start, its bytes are to be tallied.
    pub fn note_read(
        &self,
        remote: &Remote,
        blob: &RepoBlob,
        range: &Range<u64>,
        node: Node,
        purpose: Purpose,
    ) -> Option<Tally> {
        let (id, address, layer) = (remote.id(), node.address, blob.layer());
        let likely_image = || {
            let wanted = [layer, blob.digest()].into_iter().find_map(|own| self.candidates.wanted_by(id, address, own));
            let is_stopped = self.policy.decisions().lazy_stopped;
            wanted.map(|(image, is_sure)| LikelyImage { image, is_sure, is_stopped })
        };
        match purpose {
            Purpose::Index => Some(self.timing.index_read(id, node, blob.made_from().is_some())),
            Purpose::Download { .. } if self.candidates.is_config(id, layer) => None,
            Purpose::Download { by, is_first } => {
                Some(self.timing.download((id, node), blob, by != Client::Ordinary, is_first.then(likely_image)))
            }
            Purpose::LazyRead { mount, is_background } => {
                self.lazy_reads.note(id, layer, blob.size(), range);
                self.learning.observe(remote, blob, mount.filter(|_| node.key.is_none()), range.clone());
                let mount = mount.filter(|_| !is_background)?;
                Some(self.timing.mount_read((id, node), (&mount, blob), range, likely_image))
            }
        }
    }
}

#[cfg(test)]
mod tests;
