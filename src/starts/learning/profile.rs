//! What is known of the starts of one layer, and the rules by which that changes. This module does no I/O and never
//! reads the clock. Any replica may apply the same lesson again, which changes nothing.

mod reads;
mod shape;
mod trial;

use std::{collections::BTreeSet, ops::Range};

use serde::{Deserialize, Serialize};

use self::reads::StartReads;
pub use self::{
    reads::KnownReads,
    shape::{Recut, Shape},
    trial::Trial,
};
use super::{
    files::LayerFiles,
    packs::MadePack,
    ranges::{Ranges, in_order_of, inside, length, needed_for, outside, set_of, total},
    study::HARMLESS,
};
use crate::{
    base::clock::Timestamp,
    oci::Digest,
    soci::{Layout, PageRun},
    starts::Mount,
};

/// After this many starts, a profile is settled, and only one start in `SETTLED_PAUSE` milliseconds is followed.
const SETTLED_AFTER: u32 = 20;
const SETTLED_PAUSE: u64 = 3_600_000;
/// The profile grows only by more than one part in this many, since each change is a new generation.
const NEGLIGIBLE: u64 = 50;
/// The lists of starts and addresses keep this many entries.
const REMEMBERED: usize = 16;

/// All offsets are uncompressed. The stored names of the fields are a released format.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    /// In the order in which they were first read.
    pub hot: Vec<Range<u64>>,
    /// How often `hot` has changed.
    pub generation: u32,
    pub shape: Shape,
    pub starts: u32,
    /// It is false in the oldest records, which have none of the fields below.
    is_traced: bool,
    pub reads: KnownReads,
    /// The start pack, and the one before it.
    pub pack: Option<MadePack>,
    pub earlier_pack: Option<MadePack>,
    /// The hot bytes that come from `reads`, with their files' headers.
    pub pages: Ranges,
    /// The hot bytes that are known only as whole spans, of which a start may need little.
    pub coarse: Ranges,
    /// The hot bytes that were borrowed, or that only the addresses in `vouched_by` have read.
    unproven: Ranges,
    #[serde(rename = "teachers")]
    vouched_by: Vec<u64>,
    /// A large addition that waits for a second start to read it too, and the start that read it first.
    #[serde(rename = "doubted")]
    read_only_once: (Ranges, u64),
    /// How many starts in a row have not needed the trial.
    #[serde(rename = "strikes")]
    failed_trials: u32,
    /// How many more trials will narrow the coarse bytes.
    #[serde(rename = "rounds")]
    narrowing_trials: u32,
    /// For how many milliseconds a start goes on reading.
    pub lasts: Option<u64>,
    /// Whether the profile has been borrowed or set. That happens only once.
    pub was_given: bool,
    /// How often the layer has been cut, and the zTOC before the last cut, which nodes may still be given.
    recuts: u32,
    pub earlier: Option<Digest>,
    /// The IDs of the latest starts that have been counted, and of those whose trials have been judged.
    #[serde(rename = "counted")]
    counted_starts: Vec<u64>,
    #[serde(rename = "judged")]
    judged_starts: Vec<u64>,
    counted_at: Timestamp,
}

/// What one start has read of a layer, beyond its prefetch.
#[derive(Clone, Default)]
pub struct Lesson {
    pub start: u64,
    pub address: u64,
    /// Whole spans, in the order of their reading.
    pub read: Vec<Range<u64>>,
    /// The files that were read from end to end.
    pub whole: Ranges,
    pub lasts: u64,
}

/// Adds `item` to the list, and returns whether it is new.
fn remember(list: &mut Vec<u64>, item: u64) -> bool {
    let is_new = !list.contains(&item);
    list.extend(is_new.then_some(item));
    list.drain(..list.len().saturating_sub(REMEMBERED));
    is_new
}

fn remove<'a>(set: &mut Ranges, ranges: impl IntoIterator<Item = &'a Range<u64>>) {
    ranges.into_iter().filter(|range| !range.is_empty()).for_each(|range| set.remove(range.clone()));
}

impl Profile {
    pub fn given(hot: Vec<Range<u64>>, pages: Vec<Range<u64>>) -> Self {
        Self { hot, pages: set_of(&pages), is_traced: true, was_given: true, ..Self::default() }
    }

    /// Takes what was learnt of other layers, once that has been placed in this one.
    pub fn borrow(&mut self, placed: Self, lenders: &[&Self]) {
        if self.may_borrow() && !placed.hot.is_empty() {
            *self = Self {
                generation: 1,
                unproven: set_of(&placed.hot),
                vouched_by: lenders.iter().flat_map(|lender| lender.vouched_by.clone()).take(REMEMBERED).collect(),
                lasts: lenders.iter().filter_map(|lender| lender.lasts).max(),
                ..placed
            };
        }
    }

    pub fn may_borrow(&self) -> bool {
        self.hot.is_empty() && self.starts == 0 && !self.was_given
    }

    /// Whether nothing is known of the layer's starts.
    pub fn is_blank(&self) -> bool {
        self.hot.is_empty() && self.starts == 0
    }

    pub fn needs_upgrade(&self) -> bool {
        (!self.is_traced && !self.hot.is_empty()) || (self.reads.is_empty() && !self.pages.is_empty())
    }

    /// Brings an older record up to date. If it has only its first four fields, its hot bytes are whole spans, unless it is
    /// cut. If it has pages but not their order, that of its hot bytes stands in.
    pub fn upgrade(&mut self) {
        if !self.is_traced && !self.hot.is_empty() {
            self.starts = self.starts.max(1);
            self.coarse = if self.cut().is_some() { Ranges::new() } else { set_of(&self.hot) };
        }
        if self.reads.is_empty() && !self.pages.is_empty() {
            let runs = inside(&self.hot, &self.pages).into_iter().map(|own| PageRun(own.start, length(&own), 0));
            self.reads = KnownReads::borrowed(&Vec::from_iter(runs));
        }
        self.is_traced = true;
    }

    /// The bytes that agents have seen starts read, in their order.
    pub fn read_pages(&self) -> Vec<Range<u64>> {
        self.reads.packed().iter().map(PageRun::bytes).collect()
    }

    pub fn is_settled(&self) -> bool {
        self.starts >= SETTLED_AFTER
    }

    pub fn wants_a_start(&self, now: Timestamp) -> bool {
        !self.is_settled() || now.0 > self.counted_at.0 + SETTLED_PAUSE
    }

    /// A start that has been counted may go on reporting.
    pub fn wants_a_report(&self, start: Option<u64>, now: Timestamp) -> bool {
        let is_untaught = self.reads.is_empty() && !self.hot.is_empty();
        self.wants_a_start(now) || is_untaught || start.is_some_and(|start| self.counted_starts.contains(&start))
    }

    /// Whether starts from two addresses agree on nearly all of it.
    pub fn is_proven(&self) -> bool {
        total(self.unproven.iter()) <= total(&self.hot) / 10
    }

    /// The spans that hold the hot bytes, each once, in their order.
    pub fn spans(&self, layout: &Layout) -> Vec<usize> {
        let mut seen = BTreeSet::new();
        self.hot.iter().flat_map(|bytes| layout.spans_of(bytes)).filter(|&span| seen.insert(span)).collect()
    }

    pub fn count(&mut self, start: u64, now: Timestamp) {
        if remember(&mut self.counted_starts, start) {
            (self.starts, self.counted_at) = (self.starts.saturating_add(1), now);
        }
    }

    pub fn learn(&mut self, lesson: &Lesson, span_size: u64) {
        let hot = set_of(&self.hot);
        if !self.vouched_by.contains(&lesson.address) {
            remove(&mut self.unproven, &lesson.read);
        }
        // A span that has hot bytes is explained by those. Another start may have narrowed it meanwhile.
        let mut new = Vec::from_iter(lesson.read.iter().filter(|span| !hot.overlaps(span)).cloned());
        new.extend(outside(lesson.whole.iter(), &(&hot | &set_of(&new))));
        let added = self.add(new, lesson.start, lesson.address, span_size);
        self.coarse.extend(added.iter().cloned());
        remove(&mut self.coarse, lesson.whole.iter());
        if !added.is_empty() || self.lasts.is_none() {
            self.lasts = self.lasts.max(Some(lesson.lasts));
        }
    }

    /// Takes an agent's report: the mount of its start, what that has read so far, and whether it has ended.
    pub fn take_report(
        &mut self,
        (mount, runs, has_ended): (&Mount, &[PageRun], bool),
        files: &LayerFiles,
        span_size: u64,
        now: Timestamp,
    ) {
        if !self.wants_a_report(Some(mount.id), now) {
            return;
        }
        self.count(mount.id, now);
        let is_judged = has_ended && remember(&mut self.judged_starts, mount.id);
        self.reads.take(StartReads { start: mount.id, runs, is_judged, is_established: self.starts > 2 }, now);
        if !self.vouched_by.contains(&mount.address) {
            let read = Ranges::from_iter(runs.iter().map(PageRun::bytes));
            remove(&mut self.unproven, needed_for(&files.place(&files.parts_of(read.iter())), span_size).iter());
        }
        self.follow_reads(mount, files, span_size);
    }

    /// Forgets what only this start has read, because it has turned out to be a scan.
    pub fn withdraw(&mut self, mount: &Mount, files: &LayerFiles, span_size: u64, now: Timestamp) {
        self.reads.withdraw(mount.id, now);
        self.follow_reads(mount, files, span_size);
    }

    /// Makes the hot bytes, which are for the stock snapshotter, agree with `reads`. A coarse span without any of their
    /// pages stays, because another workload may need it.
    fn follow_reads(&mut self, mount: &Mount, files: &LayerFiles, span_size: u64) {
        let pages = files.place(&files.parts_of(&self.read_pages()));
        let (now, needed, before) = (set_of(&pages), needed_for(&pages, span_size), set_of(&self.hot));
        let changed = total(&outside(now.iter(), &self.pages)) + total(&outside(self.pages.iter(), &now));
        if changed <= total(self.pages.iter()) / NEGLIGIBLE {
            return;
        }
        let is_narrowed = |span: &&Range<u64>| self.coarse.overlaps(span) && needed.overlaps(span);
        let narrowed = &set_of(self.hot.iter().filter(|span| !span.is_empty()).filter(is_narrowed)) & &self.coarse;
        let earlier = &narrowed | &needed_for(&Vec::from_iter(self.pages.iter().cloned()), span_size);
        self.drop_ranges(&outside(earlier.iter(), &needed));
        remove(&mut self.coarse, narrowed.iter());

        let added = outside(&in_order_of(&pages, &needed), &set_of(&self.hot));
        self.make_hot(&added, mount.address);
        self.generation += u32::from(set_of(&self.hot) != before);
        (self.pages, self.narrowing_trials) = (now, 0);
    }

    fn make_hot(&mut self, new: &[Range<u64>], address: u64) {
        if self.unproven.is_empty() {
            self.vouched_by.clear();
        }
        if !new.is_empty() {
            remember(&mut self.vouched_by, address);
        }
        self.unproven.extend(new.iter().cloned());
        self.hot.extend(new.iter().cloned());
    }

    /// Makes ranges hot, unless they are negligible or need a second start, and returns those that it has added.
    fn add(&mut self, mut new: Vec<Range<u64>>, start: u64, address: u64, span_size: u64) -> Vec<Range<u64>> {
        let hot = total(&self.hot);
        // Earlier starts did without all this, so it may be a shell's doing.
        if self.starts > 2 && total(&new) > (hot / 4).max(HARMLESS as u64 * span_size) {
            let (read_before, by) = std::mem::replace(&mut self.read_only_once, (set_of(&new), start));
            new = if by == start { Vec::new() } else { inside(&new, &read_before) };
        }
        if total(&new) <= hot / NEGLIGIBLE {
            return Vec::new();
        }
        self.make_hot(&new, address);
        self.generation += 1;
        new
    }

    fn drop_ranges(&mut self, ranges: &[Range<u64>]) {
        self.hot = outside(&self.hot, &set_of(ranges));
        [&mut self.pages, &mut self.coarse, &mut self.unproven].into_iter().for_each(|set| remove(set, ranges));
    }
}

#[cfg(test)]
mod tests;
