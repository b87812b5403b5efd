//! The record of the starts that are being followed in one repository. Every replica adds the reads that it has seen,
//! so a start's traces are whole whichever replicas its node reaches. This module does no I/O.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Serialize};

use super::ranges::Ranges;
use crate::{base::clock::Timestamp, oci::Digest, starts::Mount};

/// A node's mounts belong to one start if they begin within this many milliseconds.
const TOGETHER: u64 = 20_000;
/// The nodes of a gang all read the same, so this many starts of a layer are followed at once.
const AT_ONCE: usize = 2;
const MAX_STARTS: usize = 8;
/// The most reads in one start. With 4 MiB spans, that is 234 GiB of files.
const MAX_READS: usize = 60_000;

/// What nodes were told of a layer when a mount began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Told {
    /// The zTOC that the prefetch was for, and then those that the node may have instead.
    pub ztocs: Vec<Digest>,
    pub hot: Ranges,
    /// The hot spans that were left out of the prefetch, to see whether the container needs them.
    pub trial: Vec<Range<u64>>,
    pub is_narrowing: bool,
    /// For how many milliseconds an earlier start went on reading.
    pub lasts: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Trace {
    mount: u64,
    pub told: Told,
    /// Each read is its first byte, its length, and the milliseconds since the start began.
    pub reads: Vec<(u64, u64, u64)>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct StudyProgress {
    /// How many of the container's reads have been learnt from.
    pub taught: usize,
    pub is_judged: bool,
}

/// One node's mounts of an image's layers.
#[derive(Clone, Serialize, Deserialize)]
pub struct FollowedStart {
    pub id: u64,
    pub began: Timestamp,
    pub address: u64,
    pub traces: BTreeMap<Digest, Trace>,
    pub progress: StudyProgress,
}

#[derive(Default, Serialize, Deserialize)]
pub struct FollowedStarts(pub Vec<FollowedStart>);

impl FollowedStarts {
    /// The IDs of the mounts that are followed.
    pub fn mounts(&self) -> impl Iterator<Item = u64> {
        self.0.iter().flat_map(|start| start.traces.values()).map(|trace| trace.mount)
    }

    /// Begins to follow a mount, as a part of its node's start. A new start is opened only if `may_open` is set and
    /// there is room.
    pub fn take_up(&mut self, layer: Digest, mount: &Mount, told: &Told, may_open: bool) {
        if self.mounts().any(|id| id == mount.id) {
            return;
        }
        let trace = || Trace { mount: mount.id, told: told.clone(), reads: Vec::new() };
        let is_own = |start: &&mut FollowedStart| {
            start.address == mount.address
                && start.began.0.abs_diff(mount.began.0) <= TOGETHER
                && !start.progress.is_judged
                && !start.traces.contains_key(&layer)
        };
        if let Some(start) = self.0.iter_mut().find(is_own) {
            start.traces.insert(layer, trace());
        } else if may_open && self.has_room(layer, mount.address) {
            let Mount { id, began, address } = *mount;
            let (traces, progress) = ([(layer, trace())].into(), StudyProgress::default());
            self.0.push(FollowedStart { id, began, address, traces, progress });
        }
    }

    /// One address cannot take all the room, either for a layer or in the record.
    fn has_room(&self, layer: Digest, address: u64) -> bool {
        let rivals = || self.0.iter().filter(|start| !start.progress.is_judged && start.traces.contains_key(&layer));
        let is_one_other =
            rivals().all(|start| start.address != address && rivals().all(|other| other.address == start.address));
        let own = self.0.iter().filter(|start| start.address == address).count();
        (rivals().count() < AT_ONCE || is_one_other) && self.0.len() < MAX_STARTS && own < MAX_STARTS * 3 / 4
    }

    pub fn add(&mut self, mount: &Mount, reads: &[(Range<u64>, Timestamp)]) {
        for start in &mut self.0 {
            let room = MAX_READS.saturating_sub(start.traces.values().map(|trace| trace.reads.len()).sum());
            for trace in start.traces.values_mut().filter(|trace| trace.mount == mount.id) {
                let read = |(bytes, at): &(Range<u64>, Timestamp)| {
                    (bytes.start, bytes.end - bytes.start, at.0.saturating_sub(start.began.0))
                };
                trace.reads.extend(reads.iter().take(room).map(read));
            }
        }
    }

    pub fn change(&mut self, id: u64, change: impl Fn(&mut StudyProgress)) {
        self.0.iter_mut().filter(|start| start.id == id).for_each(|start| change(&mut start.progress));
    }

    pub fn forget(&mut self, layers: &[Digest]) {
        self.0.iter_mut().for_each(|start| start.traces.retain(|layer, _| !layers.contains(layer)));
        self.0.retain(|start| !start.traces.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_nodes_of_a_gang_are_followed_whole_and_one_address_cannot_shut_out_the_others() {
        let (mut starts, mut id, [a, b, c]) =
            (FollowedStarts::default(), 0, [b"a", b"b", b"c"].map(|name| Digest::of(name)));
        let mut mount = |address, layers: &[Digest]| {
            for &layer in layers {
                id += 1;
                starts.take_up(layer, &Mount { id, began: Timestamp(id), address }, &Told::default(), true);
            }
        };
        (0..10).for_each(|_| mount(1, &[a, b]));
        (120..170).for_each(|address| mount(address, &[a, b]));
        mount(170, &[c, a]);
        let followed = Vec::from_iter(starts.0.iter().map(|start| (start.address, start.traces.len())));
        assert_eq!(followed, [(1, 2), (1, 2), (120, 2), (170, 2)]);
    }
}
