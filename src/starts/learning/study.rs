//! Works out what a start has taught so far. This module does no I/O and never reads the clock.

use std::{collections::BTreeSet, ops::Range, sync::Arc};

use super::{
    files::LayerFiles,
    followed::{FollowedStart, Told, Trace},
    profile::{Lesson, Trial},
    ranges::{Ranges, outside, set_of},
};
use crate::{
    oci::Digest,
    soci::Layout,
    starts::mounts::sweep::hindsight::{self, Fetched, Times},
};

/// A file of this many spans is large. If it is read to its end, it is taken to be read whole, as weights are.
const LARGE: usize = 16;
/// A span is crowded if it holds parts of this many files.
const CROWDED: usize = 4;
/// Up to this many spans take under a second to prefetch, so they are learnt even if they look like a scan.
pub const HARMLESS: usize = 32;

/// What a start has read of one layer.
pub struct Reading<'a> {
    pub layer: Digest,
    told: &'a Told,
    layout: Arc<Layout>,
    /// Whether the node has the zTOC that the trial was chosen from.
    has_trial: bool,
    fetched: Fetched,
    demanded: Times,
}

impl<'a> Reading<'a> {
    /// `layouts` are those of the trace's zTOCs. Returns `None` if the reads fit none of them.
    pub fn of(layer: Digest, trace: &'a Trace, layouts: Vec<Option<Arc<Layout>>>) -> Option<Self> {
        let (has_trial, layout, times) = layouts.into_iter().enumerate().find_map(|(nth, layout)| {
            let times = times_in(layout.as_ref()?, trace)?;
            Some((nth == 0, layout?, times))
        })?;
        let mut given = BTreeSet::from_iter(trace.told.hot.iter().flat_map(|bytes| layout.spans_of(bytes)));
        for span in trace.told.trial.iter().filter(|_| has_trial).flat_map(|bytes| layout.spans_of(bytes)) {
            given.remove(&span);
        }
        let fetched = Fetched { spans: layout.spans(), times, given };
        Some(Self { layer, told: &trace.told, layout, has_trial, fetched, demanded: Times::new() })
    }

    /// The times of the reads that are probably the prefetch, in ascending order.
    fn prefetch_times(&self) -> Vec<u64> {
        let mut times =
            Vec::from_iter(self.fetched.given.iter().filter_map(|span| self.fetched.times.get(span).copied()));
        times.sort_unstable();
        times
    }

    /// Returns the large files that the container has read to their end. The sweep may have fetched their beginning.
    fn whole_files(&self, files: &LayerFiles) -> Ranges {
        let is_read = |spans: &Range<usize>| {
            let end = spans.end - spans.len() / 4..spans.end;
            let demanded = self.demanded.range(end.clone()).count();
            let unseen = spans.clone().filter(|span| !self.fetched.times.contains_key(span)).count();
            demanded * 10 >= end.len() * 9 && unseen * 20 <= spans.len()
        };
        let large = files.iter().map(|file| self.layout.spans_of(&file.data)).filter(|spans| spans.len() >= LARGE);
        large.filter(is_read).flatten().map(|span| self.layout.uncompressed(span)).collect()
    }

    /// Counts the crowded spans, and those of them that the node has for its container.
    fn crowded(&self, files: &LayerFiles) -> (usize, usize) {
        let is_crowded =
            |&span: &usize| files.count() == 0 || files.overlapping(&self.layout.uncompressed(span)).len() >= CROWDED;
        let crowded = Vec::from_iter((0..self.layout.spans()).filter(is_crowded));
        let is_read = |span: &&usize| self.demanded.contains_key(span) || self.fetched.given.contains(span);
        (crowded.len(), crowded.iter().filter(is_read).count())
    }
}

/// Returns `None` unless nearly all of the reads are spans of this layout.
fn times_in(layout: &Layout, trace: &Trace) -> Option<Times> {
    // The stock snapshotter reads the gzip header. A URL without that read was renewed later.
    let is_gzip = layout.is_gzip();
    if is_gzip && trace.reads.iter().all(|&(start, ..)| start > 0) {
        return None;
    }
    let (mut times, mut strays) = (Times::new(), 0);
    for &(start, length, at) in trace.reads.iter().filter(|(start, ..)| !is_gzip || *start > 0) {
        match layout.span_fetched_by(&(start..start + length)) {
            Some(span) => drop(times.entry(span).and_modify(|first| *first = at.min(*first)).or_insert(at)),
            None => strays += 1,
        }
    }
    (strays * 50 <= times.len()).then_some(times)
}

pub struct Study<'a> {
    start: &'a FollowedStart,
    pub readings: Vec<Reading<'a>>,
}

impl<'a> Study<'a> {
    pub fn of(start: &'a FollowedStart, mut readings: Vec<Reading<'a>>) -> Self {
        let fetched = Vec::from_iter(readings.iter().map(|reading| &reading.fetched));
        let demanded = hindsight::demanded(&fetched);
        readings.iter_mut().zip(demanded).for_each(|(reading, demanded)| reading.demanded = demanded);
        Self { start, readings }
    }

    pub fn demanded(&self) -> usize {
        self.readings.iter().map(|reading| reading.demanded.len()).sum()
    }

    fn prefetched_at(&self) -> u64 {
        self.readings.iter().filter_map(|reading| reading.prefetch_times().pop()).max().unwrap_or(0)
    }

    /// When the prefetch or the container last read. Like all times here, it is in milliseconds since the start began.
    pub fn last_read(&self) -> u64 {
        self.readings.iter().flat_map(|reading| reading.demanded.values().copied()).fold(self.prefetched_at(), u64::max)
    }

    /// When the container will have read all that it needs, going by earlier starts.
    pub fn expected_end(&self) -> Option<u64> {
        let lasts = self.readings.iter().filter_map(|reading| reading.told.lasts).max()?;
        Some(self.prefetched_at() + lasts + lasts / 4)
    }

    /// Whether the node seems to have read every file. `files` has the table of each reading.
    pub fn is_scan(&self, files: &[Arc<LayerFiles>]) -> bool {
        let counts = Vec::from_iter(self.readings.iter().zip(files).map(|(reading, files)| reading.crowded(files)));
        self.demanded() > HARMLESS && is_nearly_all(&counts, 8, 64)
    }

    pub fn lesson(&self, reading: &Reading, files: &LayerFiles) -> Lesson {
        let mut demanded = Vec::from_iter(&reading.demanded);
        demanded.sort_by_key(|&(_, at)| at);
        let read = Vec::from_iter(demanded.into_iter().map(|(&span, _)| reading.layout.uncompressed(span)));
        Lesson {
            start: self.start.id,
            address: self.start.address,
            read: outside(&read, &set_of(&reading.told.trial)),
            whole: reading.whole_files(files),
            lasts: self.last_read().saturating_sub(self.prefetched_at()),
        }
    }

    /// Says which spans of the trial the container needed. Call it once the start has ended.
    pub fn trial(&self, reading: &Reading) -> Option<Trial> {
        let (ended, prefetch) = (self.expected_end().unwrap_or(0).max(self.last_read()), reading.prefetch_times());
        let (start, address, is_narrowing) = (self.start.id, self.start.address, reading.told.is_narrowing);
        let mut trial = Trial { start, address, is_narrowing, ..Trial::default() };
        for bytes in reading.told.trial.iter().filter(|_| reading.has_trial) {
            let span = reading.layout.spans_of(bytes).start;
            match (reading.demanded.get(&span), reading.fetched.times.get(&span)) {
                // The node has another index, which prefetches the trial too.
                (Some(at), _) if prefetch.get(prefetch.len() / 2).is_some_and(|middle| at < middle) => return None,
                (Some(_), _) => trial.read.push(bytes.clone()),
                (None, Some(&swept)) if swept < ended => trial.unknown.push(bytes.clone()),
                (None, _) => trial.unread.push(bytes.clone()),
            }
        }
        (!trial.read.is_empty() || !trial.unread.is_empty()).then_some(trial)
    }
}

/// Takes each layer's number of things and how many of them were read. It is true if nine tenths of at least
/// `in_all` were read, or nineteen twentieths of at least `in_one` in one layer. A real start reads under half of them.
pub fn is_nearly_all(counts: &[(usize, usize)], in_all: usize, in_one: usize) -> bool {
    let (all, read) = counts.iter().fold((0, 0), |sums, (all, read)| (sums.0 + all, sums.1 + read));
    (all >= in_all && read * 10 >= all * 9) || counts.iter().any(|&(all, read)| all >= in_one && read * 20 >= all * 19)
}
