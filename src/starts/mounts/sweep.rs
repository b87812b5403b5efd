//! Tells the stock snapshotter's background fetch from a container's reads, which look the same.
//!
//! The background fetch is a sweep. It moves through each of the node's layers from its start, and takes one step every
//! 100 ms or more, in one layer after another. Each step fetches the layer's next span, unless the node has it.
//!
//! [`Sweep`] judges each read as it arrives, from the reads that have reached this replica. Learning can wait until every
//! replica has stored its reads, and `hindsight` then judges them more exactly. Times are in milliseconds.

pub mod hindsight;

use std::ops::Range;

use crate::base::clock::Timestamp;

/// The sweep's steps are at least this far apart. A container that reads a file in order is quicker.
const PACE: u64 = 70;
/// The sweep rests for 30 s after the first mount, and no container runs before that mount.
pub const RESTING: u64 = 28_000;
/// A step may begin this many bytes beyond the last one, since other replicas get the steps in between.
const REACH: u64 = 32 << 20;

/// A read that is probably the sweep's.
#[derive(Clone, Copy)]
pub struct SweepStep {
    /// The end of an earlier read, if the sweep would have fetched nothing between that read and this one.
    pub follows: Option<u64>,
    /// Whether it has come no sooner than a step can.
    pub is_paced: bool,
}

/// The end and the time of a read.
type LastRead = Option<(u64, Timestamp)>;

/// Follows the sweep through one mount.
#[derive(Default)]
pub struct Sweep {
    last_step: LastRead,
    /// The last read that did not seem to be a step. The sweep may have skipped to there.
    last_other: LastRead,
}

impl Sweep {
    /// Judges a read of bytes that no start needs. `is_skipped` says whether the node has probably prefetched everything
    /// between two offsets.
    pub fn step(
        &mut self,
        read: &Range<u64>,
        now: Timestamp,
        is_skipped: impl Fn(u64, u64) -> bool,
    ) -> Option<SweepStep> {
        let after = |last: LastRead| {
            let (end, at) = last.unwrap_or_default();
            // A span may share a byte with the one before it.
            let is_near = read.start + 1 >= end && (read.start < end + REACH || is_skipped(end + REACH, read.start));
            let follows = || last.and(Some(end)).filter(|_| is_skipped(end, read.start));
            is_near.then(|| SweepStep { follows: follows(), is_paced: now.since(at) >= PACE })
        };
        let step =
            after(self.last_step).or_else(|| self.last_other.and(after(self.last_other)).filter(|step| step.is_paced));
        *(if step.is_some() { &mut self.last_step } else { &mut self.last_other }) = Some((read.end, now));
        step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_is_followed_past_a_containers_reads_and_over_what_the_node_has() {
        let mut sweep = Sweep::default();
        let reads = [(0, 0), (4, 100), (500, 110), (502, 111), (8, 200), (1, 210), (200, 300), (204, 400), (208, 500)];
        let steps = reads.map(|(at, time)| sweep.step(&(at << 20..(at + 2) << 20), Timestamp(time), |_, _| false));
        assert_eq!(steps.map(|step| step.is_some()), [true, true, false, false, true, false, false, true, true]);
    }
}
