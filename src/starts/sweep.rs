//! Tells the snapshotter's background fetch from a container's reads, one read at a time, from those that reach this replica.
//!
//! The background fetch moves through a layer from its start, and pauses between its steps.

use std::ops::Range;

use crate::clock::Timestamp;

/// A step may begin this far beyond the last one, since other replicas get the steps in between.
const REACH: u64 = 32 << 20;
/// Steps are at least this many milliseconds apart.
const PACE: u64 = 70;

#[derive(Default)]
pub struct Sweep {
    /// The end of its last step.
    position: u64,
    /// The end and the time of the last read that did not seem to be a step. The sweep may have skipped to there.
    other: Option<(u64, Timestamp)>,
}

impl Sweep {
    /// `is_skipped` says whether the node has probably prefetched everything between two offsets.
    pub fn has_made(&mut self, read: &Range<u64>, now: Timestamp, is_skipped: impl Fn(u64, u64) -> bool) -> bool {
        // A span may share a byte with the one before it.
        let follows =
            |end: u64| read.start + 1 >= end && (read.start < end + REACH || is_skipped(end + REACH, read.start));
        let is_step =
            follows(self.position) || self.other.is_some_and(|(end, at)| follows(end) && now.since(at) >= PACE);
        match is_step {
            true => self.position = read.end,
            false => self.other = Some((read.end, now)),
        }
        is_step
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sweep_is_followed_past_a_containers_reads_and_over_what_the_node_has() {
        let mut sweep = Sweep::default();
        let reads = [(0, 0), (4, 100), (500, 110), (502, 111), (8, 200), (1, 210), (200, 300), (204, 400), (208, 500)];
        let steps = reads.map(|(at, time)| sweep.has_made(&(at << 20..(at + 2) << 20), Timestamp(time), |_, _| false));
        assert_eq!(steps, [true, true, false, false, true, false, false, true, true]);
    }
}
