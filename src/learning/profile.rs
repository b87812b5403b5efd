//! Records what container starts have read of one layer, and decides which spans are hot. This module does no I/O and
//! never reads the clock.
//!
//! Reads are not traced to nodes, because nodes share addresses and spread their reads over replicas. A node fetches a
//! span only once, so a span's read count is the number of nodes that read it, and the highest count is the number of
//! starts. A span that nodes were told to prefetch is in the profile already, so reads of it add nothing.

mod shape;
mod sweep;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use serde::{Deserialize, Serialize};

pub use self::shape::{Recut, Shape};
use crate::{clock::Timestamp, soci::Layout};

/// Reads that come more than this long after a mount do not count towards a start. This time and the next four are in
/// milliseconds.
const EPISODE: u64 = 120_000;
/// The snapshotter pauses its background fetch for 30 s after a mount, so reads within this time are a container's.
const RESTING: u64 = 28_000;
/// This long after a mount, the background fetches of earlier nodes are taken to have ended.
const SWEPT_AFTER: u64 = 900_000;
/// A start is over when it has read nothing new for this long.
const QUIET: u64 = 4_000;
/// A start is taken to be over after this long anyway, because a fleet of nodes may never stop reading.
const LONGEST_START: u64 = 45_000;
/// The background fetches of more nodes than this cannot be told apart.
const FEW: u32 = 8;
/// A start that reads more bytes than this, or more than three quarters of the layer, looks like a scan. Another start
/// must confirm it.
const PLAUSIBLE: u64 = 2 << 30;
const MAX_GENERATIONS: u32 = 4;
const MAX_EPISODES: u32 = 20;

/// All offsets are uncompressed.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    /// In the order in which they were first read.
    pub hot: Vec<Range<u64>>,
    /// How often `hot` has grown.
    pub generation: u32,
    pub shape: Shape,
    /// This field and the next two sum up the episodes before the last: how many there were, how many starts they had,
    /// and how many nodes read each span.
    episodes: u32,
    starts: u32,
    votes: BTreeMap<u64, u32>,
    episode: Option<Episode>,
}

/// The two minutes after a mount.
#[derive(Clone, Serialize, Deserialize)]
struct Episode {
    began: Timestamp,
    /// No earlier node is still fetching in the background.
    is_alone: bool,
    had_prefetch: bool,
    reads: BTreeMap<u64, Reads>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Reads {
    pub count: u32,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl Reads {
    pub fn at(time: Timestamp, count: u32) -> Self {
        Self { count, first: time, last: time }
    }

    pub fn add(&mut self, more: Self) {
        *self = Self {
            count: self.count.saturating_add(more.count),
            first: self.first.min(more.first),
            last: self.last.max(more.last),
        };
    }
}

impl Profile {
    pub fn given(hot: Vec<Range<u64>>) -> Self {
        Self { hot, ..Self::default() }
    }

    pub fn is_settled(&self) -> bool {
        self.generation >= MAX_GENERATIONS || self.episodes >= MAX_EPISODES
    }

    pub fn starts(&self) -> u32 {
        self.starts.saturating_add(self.episode.as_ref().map_or(0, Episode::starts))
    }

    /// The spans that hold the hot bytes, each once, in their order.
    pub fn spans(&self, layout: &Layout) -> Vec<usize> {
        let mut seen = BTreeSet::new();
        self.hot.iter().flat_map(|bytes| layout.spans_of(bytes)).filter(|&span| seen.insert(span)).collect()
    }

    pub fn mounted(&mut self, at: Timestamp, layout: &Layout) {
        let since = self.episode.as_ref().map(|episode| at.0.saturating_sub(episode.began.0));
        if self.is_settled() || since.is_some_and(|since| since <= EPISODE) {
            return;
        }
        for (span, reads) in self.of_containers(layout) {
            let votes = self.votes.entry(layout.uncompressed(span).start).or_default();
            *votes = votes.saturating_add(reads.count);
        }
        (self.starts, self.episodes) = (self.starts(), self.episodes + u32::from(since.is_some()));
        let is_alone = since.is_none_or(|since| since > SWEPT_AFTER);
        self.episode =
            Some(Episode { began: at, is_alone, had_prefetch: !self.hot.is_empty(), reads: BTreeMap::new() });
    }

    pub fn read(&mut self, span: usize, reads: Reads, layout: &Layout) {
        if let Some(episode) = self.episode.as_mut().filter(|episode| reads.first.0 <= episode.began.0 + EPISODE) {
            episode.reads.entry(layout.uncompressed(span).start).and_modify(|own| own.add(reads)).or_insert(reads);
        }
    }

    /// Makes a new generation, if one is due. Returns true if one may become due without any further read.
    pub fn conclude(&mut self, now: Timestamp, layout: &Layout) -> bool {
        let (hot, starts) = (BTreeSet::from_iter(self.spans(layout)), self.starts());
        let mut new = Vec::from_iter(self.of_containers(layout).into_iter().filter(|(span, _)| !hot.contains(span)));
        let is_scan = self.looks_like_a_scan(layout);
        new.retain(|(span, reads)| {
            let earlier = self.votes.get(&layout.uncompressed(*span).start).copied().unwrap_or(0);
            let votes = earlier.saturating_add(reads.count);
            if is_scan { votes > (starts / 2).max(1) } else { votes >= starts.div_ceil(4) }
        });
        if self.is_settled() || new.len() <= hot.len() / 20 {
            return false;
        }
        new.sort_by_key(|(_, reads)| reads.first);
        // If the reads look like a scan, wait until the start that confirms them has ended.
        let ages = new.iter().map(|(_, reads)| now.0.saturating_sub(if is_scan { reads.last } else { reads.first }.0));
        let (shortest, longest) = (ages.clone().min().unwrap_or(0), ages.max().unwrap_or(0));
        if shortest < QUIET && (longest < LONGEST_START || starts < 2) {
            return true;
        }
        self.hot.extend(new.into_iter().map(|(span, _)| layout.uncompressed(span)));
        self.generation += 1;
        false
    }

    fn looks_like_a_scan(&self, layout: &Layout) -> bool {
        let read = self.episode.iter().flat_map(|episode| episode.by_span(layout).into_keys());
        let lengths = read.map(|span| layout.uncompressed(span)).map(|bytes| bytes.end - bytes.start);
        let (bytes, all) =
            (lengths.sum::<u64>(), layout.spans().checked_sub(1).map_or(0, |last| layout.uncompressed(last).end));
        bytes > PLAUSIBLE.min(all / 4 * 3)
    }

    /// Returns the reads that containers made in the last episode, leaving out the snapshotter's background fetch.
    fn of_containers(&self, layout: &Layout) -> BTreeMap<usize, Reads> {
        let Some(episode) = &self.episode else { return BTreeMap::new() };
        let mut reads = episode.by_span(layout);
        let earlier = self.votes.keys().flat_map(|&start| layout.spans_of(&(start..start + 1)));
        let swept = sweep::find(&reads, &earlier.chain(self.spans(layout)).collect());
        let are_few = episode.starts() <= FEW;
        reads.retain(|span, reads| {
            let is_resting = episode.is_alone && reads.first.0 < episode.began.0 + RESTING;
            // The background fetch's pause begins only when the mount completes, and a prefetch delays that.
            if swept.contains(span) { is_resting && !episode.had_prefetch } else { is_resting || are_few }
        });
        reads
    }
}

impl Episode {
    fn starts(&self) -> u32 {
        self.reads.values().map(|reads| reads.count).max().unwrap_or(0)
    }

    fn by_span(&self, layout: &Layout) -> BTreeMap<usize, Reads> {
        self.reads.iter().filter_map(|(&at, &reads)| Some((layout.spans_of(&(at..at + 1)).next()?, reads))).collect()
    }
}

#[cfg(test)]
mod tests;
