//! Keeps the region's totals for each day, in UTC.
//!
//! A day's record has one entry for each run of a replica. A replica only replaces its own entry, so a write that is
//! repeated counts nothing twice.

use std::{
    collections::BTreeMap,
    iter::Sum,
    ops::AddAssign,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::try_join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::timeline::{Change, Timeline};
use crate::{
    base::clock::Timestamp,
    cache::Tier,
    store::{self, Key, Store},
    telemetry::metrics::{FETCHED, REDIRECTED, SENT, SENT_OF_INDEXES},
};

const DAY: u64 = 86_400_000;
const STORE_EVERY: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub lazy_starts: u64,
    pub full_pulls: u64,
    /// How many of those are over and have a time, and the sum of their times.
    pub lazy_timed: u64,
    pub lazy_ms: u64,
    pub full_timed: u64,
    pub full_ms: u64,
    /// What the timed lazy starts would have taken as full pulls of the layers that their nodes lacked.
    pub estimated_full_ms: u64,
    pub sent_bytes: u64,
    /// The part of `sent_bytes` that is zTOCs and other parts of indexes, which no upstream would have sent.
    pub index_bytes: u64,
    pub redirected_bytes: u64,
    pub upstream_bytes: u64,
}

impl Totals {
    /// The bytes that upstreams did not have to send. It is negative while more has been fetched than nodes have read.
    pub fn saved_bytes(&self) -> i64 {
        self.sent_bytes as i64 - self.index_bytes as i64 - self.upstream_bytes as i64
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        macro_rules! add {
            ($($field:ident),*) => { *self = Self { $($field: self.$field.saturating_add(other.$field)),* } };
        }
        add!(
            lazy_starts,
            full_pulls,
            lazy_timed,
            lazy_ms,
            full_timed,
            full_ms,
            estimated_full_ms,
            sent_bytes,
            index_bytes,
            redirected_bytes,
            upstream_bytes
        );
    }
}

impl Sum for Totals {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |mut sum, one| {
            sum += one;
            sum
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Day {
    pub date: String,
    #[serde(flatten)]
    pub totals: Totals,
}

type DayRecord = BTreeMap<String, Totals>;

#[derive(Default)]
struct Own {
    /// Each day's totals, and those that were last stored.
    days: BTreeMap<u64, (Totals, Totals)>,
    /// The process's byte counters, as far as `days` has them.
    counted: [u64; 4],
    stored_at: Timestamp,
}

pub struct Days {
    store: Arc<Store>,
    run: String,
    own: Mutex<Own>,
    /// This keeps an older write from overtaking a newer one.
    turn: tokio::sync::Mutex<()>,
}

fn today() -> u64 {
    Timestamp::now().0 / DAY
}

impl Days {
    pub fn new(store: Arc<Store>) -> Self {
        let own = Own { stored_at: Timestamp::now(), ..Own::default() };
        Self { store, run: store::nonce(), own: own.into(), turn: Default::default() }
    }

    pub fn count(&self, change: &Change, timeline: &Timeline) {
        let mut own = self.own.lock();
        let totals = &mut own.days.entry(today()).or_default().0;
        for outcome in change.asked.iter().chain(&change.unasked) {
            *(if outcome.is_lazy() { &mut totals.lazy_starts } else { &mut totals.full_pulls }) += 1;
        }
        for (start, time) in change.ended.iter().filter_map(|start| Some((start, start.duration()?))) {
            let (none, estimated_full_ms) = (Totals::default(), timeline.estimate(start.needed));
            *totals += match start.outcome.is_lazy() {
                true => Totals { lazy_timed: 1, lazy_ms: time, estimated_full_ms, ..none },
                false => Totals { full_timed: 1, full_ms: time, ..none },
            };
        }
    }

    /// Adds the bytes since the last call, and returns the days that are due to be stored.
    fn changed(&self, is_forced: bool) -> Vec<(u64, Totals)> {
        let (mut own, sent) = (self.own.lock(), SENT.iter().map(|tier| tier.load(Relaxed)).sum());
        let [indexes, redirected, fetched] =
            [&SENT_OF_INDEXES, &REDIRECTED, &FETCHED[Tier::Upstream as usize]].map(|bytes| bytes.load(Relaxed));
        let now = [sent, indexes, redirected, fetched];
        let [sent_bytes, index_bytes, redirected_bytes, upstream_bytes] =
            std::array::from_fn(|nth| now[nth].saturating_sub(own.counted[nth]));
        own.counted = now;
        own.days.entry(today()).or_default().0 +=
            Totals { sent_bytes, index_bytes, redirected_bytes, upstream_bytes, ..Totals::default() };
        // Yesterday's totals are kept, in case the clock is set back.
        own.days.retain(|&day, (totals, stored)| day + 1 >= today() || totals != stored);
        if !is_forced && own.stored_at.age() < STORE_EVERY {
            return Vec::new();
        }
        own.stored_at = Timestamp::now();
        own.days.iter().filter(|(_, (totals, stored))| totals != stored).map(|(&day, own)| (day, own.0)).collect()
    }

    pub async fn store(&self, is_forced: bool) {
        let _turn = self.turn.lock().await;
        for (day, totals) in self.changed(is_forced) {
            let replace = |record: &mut DayRecord| _ = record.insert(self.run.clone(), totals);
            if self.store.update(&Key::Day(day), replace).await.is_ok() {
                self.own.lock().days.entry(day).and_modify(|own| own.1 = totals);
            }
        }
    }

    pub async fn latest(&self, count: u64) -> Result<Vec<Day>, store::Error> {
        let read = |day: u64| async move {
            let record: Option<DayRecord> = self.store.get_json_unless_damaged(&Key::Day(day)).await?;
            let date = Timestamp(day * DAY).to_string()[..10].to_owned();
            Ok::<_, store::Error>(record.map(|record| Day { date, totals: record.into_values().sum() }))
        };
        Ok(try_join_all((0..count).map(|ago| read(today().saturating_sub(ago)))).await?.into_iter().flatten().collect())
    }
}
