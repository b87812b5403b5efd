//! Describes starts to operators, and works out what a full pull would have taken.

use serde::{Deserialize, Serialize};

use super::{
    StartMode,
    timeline::{TimedStart, Timeline},
};
use crate::oci::Digest;

/// The bytes a millisecond at which containerd pulls in `docs/performance.md`. Unpacking limits that rate,
/// and the proxy cannot see it, so a quicker download does not raise the estimate.
const ASSUMED_RATE: f64 = 42e3;
const REPORTED: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub struct StartReport {
    /// The node's host name if its agent has reported one, and otherwise its address.
    pub node: String,
    pub began_at: String,
    pub outcome: StartMode,
    pub index_wait_ms: u64,
    /// When the prefetch began and ended, counted from `began_at`. Both are zero if there was none.
    pub prefetch_from_ms: u64,
    pub prefetch_until_ms: u64,
    pub prefetch_bytes: u64,
    /// The time until its reads fell quiet, which is unknown if the node got no bytes from the proxy.
    pub duration_ms: Option<u64>,
    pub sent_bytes: u64,
    /// The size of the layers that the node did not have before.
    pub needed_bytes: u64,
    pub is_over: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct FullPull {
    pub duration_ms: u64,
    pub is_estimate: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StartHistory {
    /// The latest start is the first.
    pub latest: Vec<StartReport>,
    pub full_pull: FullPull,
}

impl From<&TimedStart> for StartReport {
    fn from(start: &TimedStart) -> Self {
        let (prefetch_bytes, until) = start.prefetched;
        let from = start.first_mount.filter(|_| prefetch_bytes > 0).unwrap_or_default();
        Self {
            node: start.node.name.clone().unwrap_or_else(|| start.node.address.to_string()),
            began_at: start.began.to_string(),
            outcome: start.outcome,
            index_wait_ms: start.index_wait,
            prefetch_from_ms: from.since(start.began),
            prefetch_until_ms: until.since(start.began),
            prefetch_bytes,
            duration_ms: start.duration(),
            sent_bytes: start.sent,
            needed_bytes: start.needed,
            is_over: start.open.is_none(),
        }
    }
}

impl Timeline {
    /// Estimates the milliseconds of a full pull of this many bytes, which is slower if the repository's downloads are.
    pub(super) fn estimate(&self, bytes: u64) -> u64 {
        let (pulled, time) = self.pulled;
        (bytes as f64 / ASSUMED_RATE.min(if pulled > 0 { pulled as f64 / time as f64 } else { ASSUMED_RATE })) as u64
    }

    pub fn history(&self, image: Digest, size: u64) -> StartHistory {
        let starts = || self.starts.iter().rev().filter(move |start| start.image == image);
        // A node that had some of the layers shows nothing about a pull of all of them.
        let whole = starts().filter(|start| !start.outcome.is_lazy() && start.sent >= size - size / 10);
        let mut times =
            Vec::from_iter(whole.filter_map(|start| Some(start.duration()?.saturating_sub(start.index_wait))));
        times.sort_unstable();
        let seen = times.get(times.len() / 2).copied();
        let full_pull = FullPull { duration_ms: seen.unwrap_or(self.estimate(size)), is_estimate: seen.is_none() };
        StartHistory { latest: starts().take(REPORTED).map(StartReport::from).collect(), full_pull }
    }
}
