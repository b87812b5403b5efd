//! Tests a profile against later starts. A prefetch hides what a container reads, so a few hot spans are left out of
//! it. That is the trial, and a start's trace then shows which of those spans it needed.
//!
//! A small sample of the unproven spans shows whether they are worth their prefetch. Where no agent reports exact
//! pages, the coarse spans are cut into pieces, and four trials each leave out a quarter of those.

use std::ops::Range;

use super::{Profile, remember, remove};
use crate::{
    soci::Layout,
    starts::learning::ranges::{Ranges, outside, set_of, total},
};

/// The sample has one span for each `SAMPLE_EVERY` that are unproven, up to `MAX_SAMPLE`.
const SAMPLE_EVERY: usize = 8;
const MAX_SAMPLE: usize = 6;
/// The unproven bytes are dropped when this many starts in a row have not needed their sample.
const MOST_FAILED_TRIALS: u32 = 2;
const NARROWING_TRIALS: u32 = 4;
/// Coarse bytes are narrowed by trials if they make this many spans. Fewer are not worth two more zTOCs, and more
/// would make the first of those too large.
const WORTHWHILE: Range<u64> = 8..1024;

/// What became of each span of a trial in one start.
#[derive(Default)]
pub struct Trial {
    pub start: u64,
    pub address: u64,
    pub is_narrowing: bool,
    pub read: Vec<Range<u64>>,
    pub unread: Vec<Range<u64>>,
    /// The background fetch took these before the start had ended.
    pub unknown: Vec<Range<u64>>,
}

impl Profile {
    /// Whether trials are narrowing the coarse bytes, which are cut into pieces for that.
    pub fn is_narrowing(&self) -> bool {
        self.narrowing_trials > 0 && self.cut().is_some_and(|cut| cut.cuts.has_pieces())
    }

    /// Begins to narrow the coarse bytes by trials, if they are worth it and no agent has reported any pages.
    pub fn narrow(&mut self, span_size: u64) {
        let coarse = total(self.coarse.iter());
        let is_worthwhile = WORTHWHILE.contains(&(coarse / span_size)) && coarse > total(&self.hot) / 50;
        if self.narrowing_trials == 0 && self.pages.is_empty() && is_worthwhile {
            self.narrowing_trials = NARROWING_TRIALS;
        }
    }

    /// Chooses the spans to leave out of the prefetch, in ascending order.
    pub fn trial(&self, layout: &Layout) -> Vec<usize> {
        let spans = |set: &Ranges| {
            let mut spans = Vec::from_iter(set.iter().flat_map(|bytes| layout.spans_of(bytes)));
            spans.dedup();
            spans
        };
        if self.is_narrowing() {
            return spans(&self.coarse).into_iter().step_by(self.narrowing_trials as usize).collect();
        }
        // The sample is spread evenly over the bytes, since those are what a wrong prefetch costs.
        let count = (spans(&self.unproven).len() / SAMPLE_EVERY).min(MAX_SAMPLE) as u64;
        let (step, mut sample, mut passed) = (total(self.unproven.iter()) / count.max(1), Vec::new(), 0);
        for bytes in self.unproven.iter() {
            let own = passed..passed + (bytes.end - bytes.start);
            let points = (0..count).map(|nth| nth * step + step / 3).filter(|point| own.contains(point));
            sample.extend(
                points.map(|point| bytes.start + point - own.start).flat_map(|at| layout.spans_of(&(at..at + 1))),
            );
            passed = own.end;
        }
        sample.dedup();
        sample
    }

    pub fn judge(&mut self, trial: &Trial) {
        let tried = || trial.read.iter().chain(&trial.unread).chain(&trial.unknown);
        let open = if trial.is_narrowing { &self.coarse } else { &self.unproven };
        if !tried().any(|span| open.overlaps(span)) || !remember(&mut self.judged_starts, trial.start) {
            return;
        }
        // Each coarse span has at least one piece in eight that a start needs.
        let passes =
            trial.read.len() * if trial.is_narrowing { 12 } else { 2 } >= trial.read.len() + trial.unread.len();
        let (is_witness, before) = (!self.vouched_by.contains(&trial.address), total(&self.hot));
        self.failed_trials = if passes { 0 } else { self.failed_trials + 1 };
        match (passes, trial.is_narrowing) {
            (true, true) => {
                self.drop_ranges(&trial.unread);
                remove(&mut self.coarse, tried());
                remove(&mut self.unproven, tried().filter(|_| is_witness));
                self.narrowing_trials = self.narrowing_trials.saturating_sub(1);
            }
            (true, false) if is_witness => self.unproven.clear(),
            (false, _) if self.failed_trials >= MOST_FAILED_TRIALS => {
                self.drop_ranges(&outside(self.unproven.iter(), &set_of(&trial.read)));
                (self.failed_trials, self.narrowing_trials) = (0, 0);
                self.unproven.clear();
                self.coarse.clear();
            }
            _ => {}
        }
        if self.unproven.is_empty() {
            self.vouched_by.clear();
        }
        self.generation += u32::from(total(&self.hot) < before);
    }
}
