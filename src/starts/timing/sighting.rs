//! What one replica has seen of nodes since its last merge. This module does no I/O.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::{base::clock::Timestamp, oci::Digest, starts::Node};

/// A start's reads have fallen quiet when there has been none for this many milliseconds.
pub const QUIET: u64 = 10_000;
/// The most answers, and the most other sightings, that wait in one repository.
const MAX_SIGHTINGS: usize = 100_000;
/// A sighting that could not be merged is dropped after this many milliseconds, as when the bucket is down.
const KEPT: u64 = 600_000;

/// Whether a start is lazy, and if it is not, why.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum StartMode {
    Lazy,
    NotAsked,
    GaveUp,
    NoIndex,
    Stopped,
}

impl StartMode {
    pub fn is_lazy(self) -> bool {
        self == Self::Lazy
    }

    pub fn mode(self) -> &'static str {
        if self.is_lazy() { "lazy" } else { "full" }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Lazy => "lazy",
            Self::NotAsked => "in full, because the node did not ask for the index",
            Self::GaveUp => "in full, because no index came while the node waited",
            Self::NoIndex => "in full, because the image had no index yet",
            Self::Stopped => "in full, because an operator had stopped lazy starts",
        }
    }
}

/// The image for which a layer is probably wanted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LikelyImage {
    pub image: Digest,
    /// Whether this very address has asked for the image's manifest.
    pub is_sure: bool,
    /// Whether lazy starts were stopped at the time.
    pub is_stopped: bool,
}

/// A snapshotter has been told whether an image has an index.
#[derive(Clone)]
pub struct IndexAnswer {
    pub node: Node,
    pub image: Digest,
    pub outcome: StartMode,
    pub at: Timestamp,
    pub waited: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Requested {
    Index,
    Mount {
        layer: Digest,
        began: Timestamp,
        size: u64,
    },
    /// The layer's `size` is set for the request that begins the download.
    Download {
        layer: Digest,
        began: Timestamp,
        size: Option<u64>,
        by_snapshotter: bool,
    },
}

/// The periods in which bytes were sent. They are in order, and no two are within [`QUIET`] of each other.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Busy(pub Vec<(Timestamp, Timestamp)>);

impl Busy {
    pub fn add(&mut self, periods: &[(Timestamp, Timestamp)]) {
        self.0.extend(periods);
        self.0.sort_unstable();
        self.0.dedup_by(|later, earlier| {
            let joins = later.0.since(earlier.1) <= QUIET;
            earlier.1 = if joins { earlier.1.max(later.1) } else { earlier.1 };
            joins
        });
    }

    /// When the reads that go on at this time fell quiet.
    pub fn end_after(&self, time: Timestamp) -> Timestamp {
        self.0.iter().rfind(|period| period.0.since(time) <= QUIET).map_or(time, |period| period.1.max(time))
    }
}

#[derive(Clone, Default)]
pub struct Activity {
    pub busy: Busy,
    pub sent: u64,
    /// The part of `sent` that the node was told to prefetch, and when the last of it was sent.
    pub prefetched: (u64, Timestamp),
    /// The downloads that have begun, less those that have ended.
    pub under_way: i32,
    pub likely_image: Option<LikelyImage>,
}

impl Activity {
    pub fn at(time: Timestamp) -> Self {
        Self { busy: Busy(vec![(time, time)]), ..Self::default() }
    }

    /// Ends the activity of a single request.
    pub fn end(&mut self, now: Timestamp, is_prefetch: bool) {
        self.busy.0.iter_mut().for_each(|period| period.1 = now);
        self.prefetched = if is_prefetch { (self.sent, now) } else { self.prefetched };
    }

    pub fn first(&self) -> Timestamp {
        self.busy.0.first().map_or_else(Timestamp::default, |period| period.0)
    }

    pub fn last(&self) -> Timestamp {
        self.busy.0.last().map_or_else(Timestamp::default, |period| period.1)
    }

    fn add(&mut self, other: &Self) {
        self.busy.add(&other.busy.0);
        self.sent += other.sent;
        self.prefetched = (self.prefetched.0 + other.prefetched.0, self.prefetched.1.max(other.prefetched.1));
        self.under_way += other.under_way;
        self.likely_image = self.likely_image.or(other.likely_image);
    }
}

#[derive(Default)]
pub struct Batch {
    pub answers: Vec<IndexAnswer>,
    pub sightings: HashMap<(Node, Requested), Activity>,
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.answers.is_empty() && self.sightings.is_empty()
    }

    pub fn answer(&mut self, answer: IndexAnswer) {
        self.answers.extend((self.answers.len() < MAX_SIGHTINGS).then_some(answer));
    }

    pub fn add(&mut self, node: Node, requested: Requested, activity: Activity) {
        if self.sightings.len() < MAX_SIGHTINGS {
            self.sightings.entry((node, requested)).and_modify(|known| known.add(&activity)).or_insert(activity);
        }
    }

    /// Takes back what has not been merged, unless it is too old.
    pub fn take_back(&mut self, left: Self) {
        let is_recent = |at: Timestamp| Timestamp::now().since(at) < KEPT;
        left.answers.into_iter().filter(|answer| is_recent(answer.at)).for_each(|answer| self.answer(answer));
        for ((node, requested), activity) in left.sightings.into_iter().filter(|(_, own)| is_recent(own.last())) {
            self.add(node, requested, activity);
        }
    }

    /// The images of the starts that this batch may begin.
    pub fn images(&self) -> impl Iterator<Item = Digest> {
        let guessed = self.sightings.values().filter_map(|activity| Some(activity.likely_image?.image));
        self.answers.iter().map(|answer| answer.image).chain(guessed)
    }
}
