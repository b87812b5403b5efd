//! Hears each read of a container, records it, and reads ahead of it.
//!
//! The kernel's own read-ahead is off, since it would ask for pages that nobody needs, and the record would have them too.
//! Spans are fetched ahead freely, because the record does not see that. While a start is being recorded, pages are pushed
//! only where the reader is all but sure to want them.

use std::{
    collections::VecDeque,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::{
    guess::{CORES, Guesser},
    layer::Layer,
    pack_map::PackMap,
    pusher,
};
use crate::base::tasks::start_job;

/// This many readers of one mount are followed at once.
const MOST_RUNS: usize = 64;
/// A recorded run is pushed ahead by this share of what it has read, so the record has at most that much too much.
const RECORDED_SHARE: u64 = 8;
const SMALLEST_PUSH: u64 = 16 << 10;
const LARGEST_PUSH: u64 = 8 << 20;
/// When nothing is being recorded, a read brings this much around it, as it would from a disk.
const AROUND: u64 = 128 << 10;
/// Once a run has this length, the spans ahead of it are fetched: for twice its length, and up to this much for each core.
const LONG_RUN: u64 = 512 << 10;
const FETCHED_FOR_A_CORE: u64 = 16 << 20;
/// Files with these endings are read whole by whatever opens them, if they are no larger than this.
const READ_WHOLE: [&str; 8] = [".pyc", ".py", ".json", ".js", ".mjs", ".rb", ".class", ".txt"];
const LARGEST_READ_WHOLE: u64 = 4 << 20;
/// A piece is not pushed again within this time, in which its reader may still be ahead of the last push.
const PUSH_TAKES: Duration = Duration::from_millis(20);

/// Consecutive reads of one file.
struct ReadRun {
    file: u32,
    begin: u64,
    read_to: u64,
    pushed_to: u64,
    fetched_to: u64,
}

/// Follows the readers of one mount.
pub struct ReadAhead {
    layer: Arc<Layer>,
    place: PathBuf,
    guesser: Guesser,
    runs: VecDeque<ReadRun>,
    /// The piece that was last pushed, and when.
    pushed: Option<((usize, u32), Instant)>,
}

/// Returns the whole pages in these runs of the archive, as offsets in the file that has this `data`.
pub fn pages_in(runs: &[Range<u64>], data: &Range<u64>) -> Vec<Range<u64>> {
    let page = rustix::param::page_size() as u64;
    let pages = runs.iter().map(|run| {
        let end = run.end - data.start;
        (run.start - data.start).next_multiple_of(page)..if run.end == data.end { end } else { end / page * page }
    });
    pages.filter(|run| !run.is_empty()).collect()
}

impl ReadAhead {
    pub fn new(layer: Arc<Layer>, place: &Path) -> Self {
        Self { layer, place: place.into(), guesser: Guesser::default(), runs: VecDeque::new(), pushed: None }
    }

    /// `data` is the file's place in the archive, and `bytes` are offsets in the file.
    pub fn note(&mut self, file: u32, data: &Range<u64>, bytes: Range<u64>) {
        let (layer, read) = (self.layer.clone(), data.start + bytes.start..data.start + bytes.end);
        let listed = layer.pack_map.get().and_then(|map| Some((map, map.frame_at(read.start)?)));
        if let Some((map, frame)) = listed.filter(|(map, frame)| map.frame(*frame).stored.is_some())
            && !layer.pack().is_some_and(|pack| pack.is_lost())
        {
            self.note_piece(map, (frame, file), data);
            return layer.record(read, false);
        }
        let is_miss = listed.is_none() && layer.spans().is_some_and(|spans| spans.lacks(read.start));
        let until = data.start + self.follow(file, data, bytes);
        layer.record(read.start..until, listed.is_none());
        match listed {
            Some(_) => layer.start.note_hit(until - read.start),
            None if is_miss => layer.start.note_miss(),
            None => {}
        }
        // Beside a pack that is mostly right, the neighbours of a missing page are already here.
        if !layer.start.is_foreseen() {
            self.guesser.note(&layer, file, data, read.start);
        }
    }

    fn note_piece(&mut self, map: &PackMap, name @ (frame, file): (usize, u32), data: &Range<u64>) {
        let (layer, piece) = (self.layer.clone(), map.piece(frame, data));
        if map.hit.lock().insert(name) {
            layer.start.note_hit(piece.iter().map(|run| run.end - run.start).sum());
            piece.iter().for_each(|run| layer.record(run.clone(), false));
            // This is the page that the stream has withheld.
            if map.pushed[frame].load(Relaxed) {
                return;
            }
        }
        // The container is ahead of the stream, or has a mount of its own, or the kernel has dropped the pages.
        if self.pushed.is_none_or(|(last, at)| last != name || at.elapsed() > PUSH_TAKES) {
            self.pushed = Some((name, Instant::now()));
            self.push(file, &pages_in(&piece, data));
        }
    }

    fn push(&self, file: u32, pages: &[Range<u64>]) {
        self.layer.path_at(&self.place, file).map(|path| pusher::try_push(&path, pages));
    }

    /// Returns the offset up to which the file counts as read.
    fn follow(&mut self, file: u32, data: &Range<u64>, bytes: Range<u64>) -> u64 {
        let (size, page) = (data.end - data.start, rustix::param::page_size() as u64);
        let is_its = |run: &ReadRun| run.file == file && (run.read_to..=run.pushed_to).contains(&bytes.start);
        let known = self.runs.iter().position(is_its).and_then(|at| self.runs.remove(at));
        let mut run = known.unwrap_or(ReadRun { file, begin: bytes.start, read_to: 0, pushed_to: 0, fetched_to: 0 });
        run.read_to = bytes.end;
        let (length, is_at_front) = (run.read_to - run.begin, run.read_to > run.pushed_to);
        run.pushed_to = run.pushed_to.max(run.read_to);
        // A longer read has bypassed the page cache.
        if is_at_front && bytes.end - bytes.start <= page {
            let pages = self.worth_pushing(&run, data);
            if pages.end - pages.start >= SMALLEST_PUSH.min(3 * page) {
                self.push(file, std::slice::from_ref(&pages));
                run.pushed_to = pages.end.max(run.pushed_to);
            }
        }
        let reach = size.min(run.read_to + (2 * length).min(FETCHED_FOR_A_CORE * (*CORES).min(16) as u64));
        if length >= LONG_RUN
            && reach > run.fetched_to
            && let Some(spans) = self.layer.spans().filter(|_| self.layer.is_unfinished())
        {
            let wanted = data.start + run.fetched_to.max(run.read_to)..data.start + reach;
            start_job("reading ahead", async move { spans.fetch_ahead(wanted).await });
            run.fetched_to = reach;
        }
        let until = run.pushed_to;
        self.runs.push_front(run);
        self.runs.truncate(MOST_RUNS);
        until
    }

    fn worth_pushing(&self, run: &ReadRun, data: &Range<u64>) -> Range<u64> {
        let (size, length, at) = (data.end - data.start, run.read_to - run.begin, run.read_to);
        let is_named_so = || {
            let path = self.layer.loaded_tree().map(|tree| tree.path(run.file)).unwrap_or_default();
            READ_WHOLE.iter().any(|ending| path.ends_with(ending.as_bytes()))
        };
        let ahead = |most: u64| at..size.min(at + most.min(LARGEST_PUSH) / SMALLEST_PUSH * SMALLEST_PUSH);
        match () {
            () if run.begin == 0 && size <= LARGEST_READ_WHOLE && is_named_so() => at..size,
            () if self.layer.is_recording() => ahead(length / RECORDED_SHARE),
            () if length >= SMALLEST_PUSH => ahead(length.max(AROUND)),
            () => {
                // This guess is not worth another span.
                let (start, span) = ((at - 1) / AROUND * AROUND, self.layer.at_hand(data.start + at - 1));
                let around =
                    (data.start + start).max(span.start)..(data.start + size.min(start + AROUND)).min(span.end);
                pages_in(&[around], data).pop().unwrap_or(at..at)
            }
        }
    }
}
