//! Nodes' lazy mounts, as the proxy sees them: what a mount's label says of it, and the `sweep` with which the stock
//! snapshotter fetches the rest of its layer. This module does no I/O.

pub mod sweep;

use std::ops::Range;

pub use self::sweep::{Sweep, SweepStep};
use crate::base::clock::Timestamp;

/// A mount can be taken up only while it is this young. This time and the next two are in milliseconds.
const YOUNG: u64 = 10_000;
/// Replicas keep the reads of every mount for this long, in case another replica takes it up.
const UNDECIDED: u64 = 15_000;
/// No start is followed for longer than this, and an older label teaches nothing.
pub const LONGEST: u64 = 30 * 60_000;

/// What a label says of its mount.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mount {
    pub id: u64,
    pub began: Timestamp,
    /// A hash of the client's address, which it cannot invent.
    pub address: u64,
}

impl Mount {
    /// The range that a snapshotter asks for first when it mounts a layer.
    pub const FIRST_RANGE: Range<u64> = 0..2;

    fn age(&self, now: Timestamp) -> u64 {
        now.since(self.began)
    }

    pub fn is_young(&self, now: Timestamp) -> bool {
        self.age(now) <= YOUNG
    }

    /// Whether the background fetch is still resting, so that every read is one that the start waits for.
    pub fn is_starting(&self, now: Timestamp) -> bool {
        self.age(now) < sweep::RESTING
    }

    pub fn is_undecided(&self, now: Timestamp) -> bool {
        self.age(now) <= UNDECIDED
    }

    pub fn is_stale(&self, now: Timestamp) -> bool {
        self.age(now) > LONGEST
    }
}
