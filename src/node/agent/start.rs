//! What the layers of one pull share while its container starts: a clock for their records, and the credit of their packs.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rangemap::RangeSet;
use tokio::{sync::watch, time::Instant};

use crate::soci::{PageRun, Pages};

/// The packs may be fetched this far before the container has read any of them. Each byte that it does read from them earns
/// `GAIN` more, and each read for which a span must be fetched costs `MISS`. A wrong pack therefore soon stops.
const FIRST_CREDIT: i64 = 64 << 20;
const GAIN: i64 = 12;
const MISS: i64 = 4 << 20;
/// A start is foreseen while it has this many hits for each miss.
const FORESEEN: u64 = 8;

pub struct Start {
    /// Whether the proxy wants to be told what the start reads.
    pub is_reported: bool,
    progress: Mutex<StartProgress>,
    credit: watch::Sender<i64>,
}

#[derive(Clone, Copy, Default)]
pub struct StartProgress {
    /// The times of the first read, and of the latest that was recorded.
    pub read_at: Option<(Instant, Instant)>,
    /// How many of the recorded reads no pack has foreseen.
    pub news: u64,
    /// When earlier starts have made their last read, since their first.
    pub expected: Duration,
    hits: u64,
    misses: u64,
}

/// What a start has read of one layer, in order.
#[derive(Default)]
pub struct Record {
    pub runs: Vec<PageRun>,
    seen: RangeSet<u64>,
}

impl Start {
    pub fn new(is_reported: bool) -> Arc<Self> {
        Arc::new(Self { is_reported, progress: Mutex::default(), credit: watch::Sender::new(FIRST_CREDIT) })
    }

    pub fn progress(&self) -> StartProgress {
        *self.progress.lock()
    }

    pub fn expect(&self, duration: Duration) {
        self.progress.lock().expected = duration;
    }

    /// Adds bytes of the archive to a layer's record. They are `news` unless its pack lists them.
    pub fn note(&self, record: &mut Record, bytes: Range<u64>, is_news: bool) {
        for run in Vec::from_iter(record.seen.gaps(&bytes)) {
            if record.runs.len() == Pages::MAX_RUNS {
                return;
            }
            let (now, progress) = (Instant::now(), &mut *self.progress.lock());
            let first = progress.read_at.map_or(now, |(first, _)| first);
            (progress.read_at, progress.news) = (Some((first, now)), progress.news + u64::from(is_news));
            match record.runs.last_mut().filter(|last| last.bytes().end == run.start) {
                Some(last) => last.1 += run.end - run.start,
                None => record.runs.push(PageRun(run.start, run.end - run.start, (now - first).as_millis() as u32)),
            }
            record.seen.insert(run);
        }
    }

    /// Notes that the container has read this many of the bytes that its packs list.
    pub fn note_hit(&self, bytes: u64) {
        self.progress.lock().hits += 1;
        self.credit.send_modify(|credit| *credit += GAIN * bytes as i64);
    }

    pub fn note_miss(&self) {
        self.progress.lock().misses += 1;
        self.credit.send_modify(|credit| *credit = (*credit - MISS).max(-FIRST_CREDIT));
    }

    /// Whether the packs have been right far more often than not.
    pub fn is_foreseen(&self) -> bool {
        let StartProgress { hits, misses, .. } = self.progress();
        hits > FORESEEN * misses
    }

    /// Returns once this many more bytes of the packs may be fetched.
    pub async fn spend(&self, bytes: u64) {
        let _ = self.credit.subscribe().wait_for(|&credit| credit > 0).await;
        self.credit.send_modify(|credit| *credit -= bytes as i64);
    }
}
