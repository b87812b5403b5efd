//! The exact pages that agents have seen starts read, and the rules by which pages join and leave them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::NEGLIGIBLE;
use crate::{
    base::clock::Timestamp,
    soci::{PageRun, Pages},
    starts::learning::ranges::{Ranges, inside, length, outside},
};

/// Pages leave when this many starts in a row have done without them, or one fewer if only one start has ever read them.
const MOST_MISSES: u8 = 3;
/// One start's additions go to the end of the pack if they are over one part in this many of what was known.
const LATE_SHARE: u64 = 16;
/// In a profile that starts have long done with, they wait for a second start if they are over this size and a quarter.
const LARGE: u64 = 128 << 20;
/// No start has this ID.
const BORROWED: u32 = 0;

/// Each number is the ID of the only start that has read the pages.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Standing {
    #[serde(rename = "c")]
    Confirmed,
    #[serde(rename = "s")]
    Sole(u32),
    /// The pages come last in the pack, so that a wrong report delays none of the others.
    #[serde(rename = "l")]
    Late(u32),
    /// The pages are left out of the pack.
    #[serde(rename = "h")]
    Held(u32),
}

impl Standing {
    fn is_by(self, start: u32) -> bool {
        matches!(self, Self::Sole(own) | Self::Late(own) | Self::Held(own) if own == start)
    }
}

/// The last field counts the starts in a row that have not read the run.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct KnownRun(PageRun, Standing, u8);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct KnownReads {
    /// No two of these overlap, and they are in the order of their reading.
    runs: Vec<KnownRun>,
    /// This stands for [`KnownReads::packed`]. It is 0 if there is nothing to pack.
    pub recipe: u64,
    pub changed_at: Timestamp,
}

/// All that one start has read of a layer so far.
pub struct StartReads<'a> {
    pub start: u64,
    pub runs: &'a [PageRun],
    /// Whether to count the pages that it has not read against them. That is done once for each start.
    pub is_judged: bool,
    /// Whether several starts have been content with the profile.
    pub is_established: bool,
}

/// The parts of `run` that are these bytes.
fn parts(run: PageRun, bytes: Vec<Range<u64>>) -> impl Iterator<Item = PageRun> {
    bytes.into_iter().map(move |own| PageRun(own.start, length(&own), run.2))
}

fn size<'a>(runs: impl IntoIterator<Item = &'a KnownRun>) -> u64 {
    runs.into_iter().map(|known| known.0.1).sum()
}

fn id_of(start: u64) -> u32 {
    (start as u32).max(BORROWED + 1)
}

impl KnownReads {
    /// Takes runs that no start of this layer has read yet.
    pub fn borrowed(runs: &[PageRun]) -> Self {
        let mut reads = Self::default();
        reads.add(runs, Standing::Sole(BORROWED));
        reads.note_change(Timestamp::default());
        reads
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn count(&self) -> usize {
        self.runs.len()
    }

    /// The runs that a pack should have, in its order.
    pub fn packed(&self) -> Vec<PageRun> {
        let is_late = |known: &&KnownRun| matches!(known.1, Standing::Late(_));
        let first = self.runs.iter().filter(|known| matches!(known.1, Standing::Confirmed | Standing::Sole(_)));
        let late = self
            .runs
            .iter()
            .filter(is_late)
            .map(|&KnownRun(PageRun(start, length, _), ..)| PageRun(start, length, u32::MAX));
        let mut packed = Vec::from_iter(first.map(|known| known.0).chain(late));
        // A run that has been split by its standing is the same run to a pack.
        packed.dedup_by(|next, run| {
            let joins = (run.bytes().end, run.2) == (next.0, next.2);
            run.1 += if joins { next.1 } else { 0 };
            joins
        });
        packed
    }

    pub fn take(&mut self, StartReads { start, runs, is_judged, is_established }: StartReads<'_>, now: Timestamp) {
        let (start, read) = (id_of(start), Ranges::from_iter(runs.iter().filter(|run| run.1 > 0).map(PageRun::bytes)));
        let judged = self.runs.iter().flat_map(|&KnownRun(run, standing, misses)| {
            let when_read = if standing.is_by(start) { standing } else { Standing::Confirmed };
            let misses = misses.saturating_add(is_judged.into());
            let mut split =
                Vec::from_iter(parts(run, inside([&run.bytes()], &read)).map(|own| KnownRun(own, when_read, 0)));
            split.extend(parts(run, outside([&run.bytes()], &read)).map(|own| KnownRun(own, standing, misses)));
            split.sort_by_key(|known| known.0.0);
            split
        });
        self.runs = judged.collect();
        self.add(runs, Standing::Sole(start));

        let own = size(self.runs.iter().filter(|known| known.1.is_by(start)));
        let standing = match size(&self.runs) - own {
            others if is_established && others > 0 && own > LARGE.max(others / 4) => Standing::Held(start),
            others if others > 0 && own > others / LATE_SHARE => Standing::Late(start),
            _ => Standing::Sole(start),
        };
        self.runs.iter_mut().filter(|known| known.1.is_by(start)).for_each(|known| known.1 = standing);

        let is_stale = |known: &KnownRun| known.2 >= MOST_MISSES - u8::from(known.1 != Standing::Confirmed);
        let packed = size(self.runs.iter().filter(|known| !matches!(known.1, Standing::Held(_))));
        if size(self.runs.iter().filter(|known| is_stale(known))) > packed / NEGLIGIBLE
            || self.runs.len() >= Pages::MAX_RUNS
        {
            self.runs.retain(|known| !is_stale(known));
        }
        self.runs.truncate(Pages::MAX_RUNS);
        self.note_change(now);
    }

    /// Removes what only this start has read.
    pub fn withdraw(&mut self, start: u64, now: Timestamp) {
        self.runs.retain(|known| !known.1.is_by(id_of(start)));
        self.note_change(now);
    }

    fn add(&mut self, runs: &[PageRun], standing: Standing) {
        let mut known = Ranges::from_iter(self.runs.iter().map(|known| known.0.bytes()));
        for &run in runs.iter().filter(|run| run.1 > 0) {
            let room = Pages::MAX_RUNS.saturating_sub(self.runs.len());
            self.runs
                .extend(parts(run, outside([&run.bytes()], &known)).take(room).map(|own| KnownRun(own, standing, 0)));
            known.insert(run.bytes());
        }
        self.runs.sort_by_key(|known| known.0.2);
    }

    fn note_change(&mut self, now: Timestamp) {
        let (packed, mut hasher) = (self.packed(), blake3::Hasher::new());
        packed
            .iter()
            .for_each(|run| _ = hasher.update([run.0, run.1, run.2.into()].map(u64::to_le_bytes).as_flattened()));
        let hash = hasher.finalize().as_bytes().first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
        let recipe = if packed.is_empty() { 0 } else { hash | 1 };
        if recipe != self.recipe {
            (self.recipe, self.changed_at) = (recipe, now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Applies a whole start, which reads these mebibytes in this order, and returns those that are then packed.
    fn start(reads: &mut KnownReads, start: u64, read: impl IntoIterator<Item = u64>) -> Vec<u64> {
        let runs = Vec::from_iter(read.into_iter().zip(0..).map(|(nth, at)| PageRun(nth * MIB, MIB, at)));
        for (count, is_judged) in [(runs.len() / 2, false), (runs.len(), true), (runs.len(), false)] {
            reads.take(
                StartReads { start, runs: &runs[..count], is_judged, is_established: start > 2 },
                Timestamp(start),
            );
        }
        reads.packed().iter().flat_map(|run| run.0 / MIB..run.bytes().end / MIB).collect()
    }

    #[test]
    fn one_start_teaches_its_order_and_the_same_start_again_changes_nothing() {
        let mut reads = KnownReads::default();
        assert_eq!(start(&mut reads, 1, [9, 2, 5]), [9, 2, 5]);
        assert_eq!((start(&mut reads, 2, [5, 9, 2]), reads.changed_at), (vec![9, 2, 5], Timestamp(1)));
    }

    #[test]
    fn what_is_no_longer_read_leaves_and_two_workloads_in_turn_keep_both() {
        let mut reads = KnownReads::default();
        (1..9).for_each(|nth| _ = start(&mut reads, nth, [1, 2 + nth % 2]));
        assert_eq!(start(&mut reads, 9, [1, 3]), [1, 3, 2]);
        assert_eq!([10, 11].map(|nth| start(&mut reads, nth, [1, 3]).len()), [3, 2]);
    }

    #[test]
    fn a_wrong_report_delays_no_known_page_and_is_gone_after_two_starts() {
        let mut reads = KnownReads::default();
        start(&mut reads, 1, [1, 2]);
        assert_eq!(start(&mut reads, 2, [7, 8, 1, 2]), [1, 2, 7, 8]);
        assert_eq!(start(&mut reads, 3, (100..400).chain([1, 2])), [1, 2, 7, 8]);
        assert_eq!(start(&mut reads, 4, [1, 2]), [1, 2]);
        start(&mut reads, 5, [1, 2]);
        assert_eq!(reads.runs.len(), 2);
    }

    #[test]
    fn a_large_addition_is_packed_once_a_second_start_has_read_it() {
        let mut reads = KnownReads::default();
        (1..3).for_each(|nth| _ = start(&mut reads, nth, [1]));
        assert_eq!([3, 4].map(|nth| start(&mut reads, nth, 1..300).len()), [1, 299]);
        assert_eq!(start(&mut reads, 5, 1..310).len(), 309);
        reads.withdraw(5, Timestamp(5));
        assert_eq!(size(&reads.runs), 299 * MIB);
    }
}
