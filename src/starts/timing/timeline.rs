//! The record of a repository's starts, and the rules by which sightings join it. This module does no I/O.
//!
//! A start begins when a snapshotter is told whether an image has an index, or else with a node's first read of a layer.
//! Times and periods are in milliseconds.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};

use super::sighting::{Activity, Batch, Busy, IndexAnswer, LikelyImage, Requested, StartMode};
use crate::{base::clock::Timestamp, oci::Digest, starts::Node};

/// The clocks of two replicas may differ by this much.
const SKEW: u64 = 2000;
/// A start is over after this time without a read, if it is lazy and if it is not. A full pull pauses to unpack a layer.
const OVER_AFTER: [u64; 2] = [25_000, 60_000];
const LONGEST: u64 = 3_600_000;
/// A sighting waits this long for another replica to record the beginning of its start.
const PATIENCE: u64 = 12_000;
/// Further starts that are under way at once are counted, but not timed.
const MAX_OPEN: usize = 4096;
const MAX_OPEN_AN_ADDRESS: usize = 256;
/// A start that is not timed is taken to go on for this long, if it is lazy and if it is not.
const UNTIMED_FOR: [u64; 2] = [300_000, LONGEST];
/// An image remembers this many addresses with such starts, at 27 bytes each. Further ones are noted as `ANYWHERE`.
const MAX_UNTIMED: usize = 32_768;
const ANYWHERE: u32 = 0;
const KEPT_AN_IMAGE: usize = 50;
const KEPT: usize = 500;
const MAX_IMAGES: usize = 1000;
const MERGES_KEPT: usize = 16;
/// A smaller full pull says little about the rate of a large one.
const SMALLEST_SAMPLE: u64 = 32 << 20;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub lazy: u64,
    pub full: u64,
    /// The full pulls of nodes that waited for an index and got none.
    pub gave_up: u64,
    /// The full pulls of nodes that were told at once that there is no index.
    pub told_none: u64,
    /// The full pulls while lazy starts were stopped.
    pub stopped: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TimedStart {
    pub node: Node,
    pub image: Digest,
    pub outcome: StartMode,
    pub began: Timestamp,
    pub index_wait: u64,
    pub first_mount: Option<Timestamp>,
    /// The bytes of its prefetch, and when the last of them was sent.
    pub prefetched: (u64, Timestamp),
    pub sent: u64,
    /// The size of the layers that the node has mounted or downloaded, and so did not have before.
    pub needed: u64,
    /// When its last mount began, or its last download ended. No pause before that time ends the start.
    pulled_at: Timestamp,
    busy: Busy,
    /// This is `None` once the start is over.
    pub open: Option<Open>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Open {
    mounted: BTreeSet<u32>,
    downloaded: BTreeSet<u32>,
    /// The downloads that have not ended, by the time at which they began.
    under_way: BTreeMap<u64, i32>,
}

impl TimedStart {
    fn quiet_at(&self) -> Timestamp {
        self.busy.end_after(self.pulled_at)
    }

    /// The time until its reads fell quiet. It is unknown if the node got none of its bytes from the proxy.
    pub fn duration(&self) -> Option<u64> {
        (self.sent > 0).then(|| self.quiet_at().since(self.began))
    }

    fn over_at(&self) -> Option<Timestamp> {
        let quiet = self.quiet_at().0 + OVER_AFTER[usize::from(!self.outcome.is_lazy())];
        let latest = self.began.0 + LONGEST;
        self.open.as_ref().map(|open| Timestamp(if open.under_way.is_empty() { quiet.min(latest) } else { latest }))
    }

    fn absorb(&mut self, requested: Requested, activity: &Activity) {
        let Some(open) = &mut self.open else { return };
        let (layer, size, own, other, pulled_at) = match requested {
            Requested::Mount { layer, began, size } => {
                self.first_mount = Some(self.first_mount.map_or(began, |first| first.min(began)));
                (Some(layer), size, &mut open.mounted, &open.downloaded, began)
            }
            Requested::Download { layer, size, .. } => {
                (size.and(Some(layer)), size.unwrap_or(0), &mut open.downloaded, &open.mounted, activity.last())
            }
            Requested::Index => (None, 0, &mut open.mounted, &open.downloaded, activity.last()),
        };
        if layer.map(short).is_some_and(|layer| own.insert(layer) && !other.contains(&layer)) {
            self.needed += size;
        }
        if let Requested::Download { began, .. } = requested {
            *open.under_way.entry(began.0).or_default() += activity.under_way;
            open.under_way.retain(|_, count| *count > 0);
        }
        self.pulled_at = self.pulled_at.max(pulled_at);
        self.busy.add(&activity.busy.0);
        self.sent += activity.sent;
        self.prefetched = (self.prefetched.0 + activity.prefetched.0, self.prefetched.1.max(activity.prefetched.1));
    }
}

/// The first 32 bits of a digest are enough to tell the layers of one repository apart.
fn short(layer: Digest) -> u32 {
    u32::from_str_radix(&layer.short()[..8], 16).unwrap_or_default()
}

/// A short name for a node's address.
fn address_of(node: &Node) -> u32 {
    let address = format!("{} {}", node.address, node.endpoint.as_deref().unwrap_or_default());
    short(Digest::of(address.as_bytes())).max(ANYWHERE + 1)
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct ImageStarts {
    counts: Counts,
    started_at: Timestamp,
    /// The layers are listed only while a start of the image is under way.
    layers: BTreeSet<u32>,
    /// Until when each address has a start that is counted but not timed. Its reads must not begin another.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    untimed: BTreeMap<u32, Timestamp>,
}

impl ImageStarts {
    fn has_untimed(&self, node: &Node, at: Timestamp) -> bool {
        !self.untimed.is_empty()
            && [address_of(node), ANYWHERE].iter().any(|own| self.untimed.get(own).is_some_and(|&until| at <= until))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Timeline {
    pub(super) starts: Vec<TimedStart>,
    images: BTreeMap<Digest, ImageStarts>,
    /// The bytes and the time of all full pulls so far.
    pub(super) pulled: (u64, u64),
    /// The latest merges. A write whose answer was lost is tried again, and must not count twice.
    merges: Vec<String>,
}

pub struct Merge<'a> {
    pub batch: &'a Batch,
    /// The layers of the batch's images.
    pub layers: HashMap<Digest, Vec<Digest>>,
    pub nonce: String,
    pub now: Timestamp,
    /// Whether other replicas add to the timeline too.
    pub is_shared: bool,
}

#[derive(Default)]
pub struct Change {
    /// The starts that have begun with an answer, and those that have begun without one.
    pub asked: Vec<StartMode>,
    pub unasked: Vec<StartMode>,
    pub ended: Vec<TimedStart>,
    /// The sightings that may yet find their start.
    pub left: Batch,
}

/// The places of the open starts of each address.
type Places = HashMap<IpAddr, Vec<usize>>;

impl Timeline {
    pub fn is_empty(&self) -> bool {
        self.images.is_empty()
    }

    pub fn counts(&self, image: Digest) -> Counts {
        self.images.get(&image).map(|image| image.counts).unwrap_or_default()
    }

    pub(super) fn next_end(&self) -> Option<Timestamp> {
        self.starts.iter().filter_map(TimedStart::over_at).min()
    }

    /// Returns `None` if the timeline has this merge already.
    pub(super) fn merge(&mut self, merge: &Merge<'_>) -> Option<Change> {
        if self.merges.contains(&merge.nonce) {
            return None;
        }
        let (mut change, mut places, mut is_changed) = (Change::default(), Places::new(), false);
        for (place, start) in self.starts.iter().enumerate().filter(|(_, start)| start.open.is_some()) {
            places.entry(start.node.address).or_default().push(place);
        }
        for answer in merge.batch.answers.iter().filter(|answer| merge.layers.contains_key(&answer.image)) {
            self.begin(answer, merge, &mut places);
            change.asked.push(answer.outcome);
        }
        let mut sightings = Vec::from_iter(&merge.batch.sightings);
        sightings.sort_by_key(|((_, requested), activity)| {
            (activity.first(), -activity.under_way, activity.likely_image.is_none(), *requested == Requested::Index)
        });
        // The second pass takes the sightings that came before the one which began their start.
        for is_last_pass in [false, true] {
            sightings.retain(|&((node, requested), activity)| {
                let place = self.place_of(node, *requested, activity, &places).or_else(|| {
                    let answer = self.unasked(node, *requested, activity, merge)?;
                    change.unasked.push(answer.outcome);
                    self.begin(&answer, merge, &mut places)
                });
                place.inspect(|&place| self.starts[place].absorb(*requested, activity));
                is_changed |= place.is_some();
                if place.is_none() && is_last_pass && merge.now.since(activity.first()) < 3 * PATIENCE {
                    change.left.add(node.clone(), *requested, activity.clone());
                }
                place.is_none()
            });
        }
        change.ended = self.close(merge.now);
        if is_changed || !change.asked.is_empty() || !change.unasked.is_empty() || !change.ended.is_empty() {
            self.merges.push(merge.nonce.clone());
            self.merges.drain(..self.merges.len().saturating_sub(MERGES_KEPT));
        }
        Some(change)
    }

    fn has_room(&self, node: &Node, places: &Places) -> bool {
        self.starts.len() < KEPT + MAX_OPEN
            && places.get(&node.address).is_none_or(|own| own.len() < MAX_OPEN_AN_ADDRESS)
    }

    /// Counts a start, and returns its place if there is room to time it.
    fn begin(&mut self, answer: &IndexAnswer, merge: &Merge<'_>, places: &mut Places) -> Option<usize> {
        let (IndexAnswer { node, image, outcome, at, waited }, has_room) =
            (answer.clone(), self.has_room(&answer.node, places));
        let ImageStarts { counts, started_at, layers, untimed } = self.images.entry(image).or_default();
        counts.lazy += u64::from(outcome.is_lazy());
        counts.full += u64::from(!outcome.is_lazy());
        counts.gave_up += u64::from(outcome == StartMode::GaveUp);
        counts.told_none += u64::from(outcome == StartMode::NoIndex);
        counts.stopped += u64::from(outcome == StartMode::Stopped);
        *started_at = at;
        *layers = merge.layers.get(&image).into_iter().flatten().copied().map(short).collect();
        if !has_room {
            let address = if untimed.len() < MAX_UNTIMED { address_of(&node) } else { ANYWHERE };
            let until = untimed.entry(address).or_default();
            until.0 = until.0.max(at.0 + UNTIMED_FOR[usize::from(!outcome.is_lazy())]);
        }
        has_room.then(|| {
            places.entry(node.address).or_default().push(self.starts.len());
            let (began, open) = (Timestamp(at.0.saturating_sub(waited)), Some(Open::default()));
            let (first_mount, prefetched, sent, needed, busy) = Default::default();
            let (index_wait, pulled_at) = (waited, at);
            self.starts.push(TimedStart {
                node,
                image,
                outcome,
                began,
                index_wait,
                first_mount,
                prefetched,
                sent,
                needed,
                pulled_at,
                busy,
                open,
            });
            self.starts.len() - 1
        })
    }

    /// Finds the start that a sighting belongs to.
    fn place_of(&self, node: &Node, requested: Requested, activity: &Activity, places: &Places) -> Option<usize> {
        let (layer, began) = match requested {
            Requested::Mount { layer, began, .. } | Requested::Download { layer, began, .. } => {
                (Some(short(layer)), began)
            }
            Requested::Index => (None, activity.first()),
        };
        let sure_of = activity.likely_image.filter(|own| own.is_sure).map(|own| own.image);
        let fits = |&place: &usize| {
            let start = &self.starts[place];
            let has_layer = |layer| self.images.get(&start.image).is_some_and(|image| image.layers.contains(&layer));
            let suits = match requested {
                // containerd downloads nothing for a lazy start.
                Requested::Download { by_snapshotter: false, .. } => {
                    !start.outcome.is_lazy() && sure_of.is_none_or(|image| image == start.image)
                }
                Requested::Index => start.outcome.is_lazy(),
                _ => true,
            };
            suits && start.node.may_be(node) && start.began.since(began) <= SKEW && layer.is_none_or(has_layer)
        };
        let mut fitting = places.get(&node.address)?.iter().copied().filter(fits);
        let lacks = |place: &usize| {
            self.starts[*place].open.as_ref().zip(layer).is_some_and(|(open, layer)| !open.downloaded.contains(&layer))
        };
        match requested {
            // A start downloads a layer once. A second download is that of another node behind the same address.
            Requested::Download { size: Some(_), .. } => fitting.rfind(lacks),
            Requested::Download { .. } if activity.under_way < 0 => fitting.rfind(|&place| {
                self.starts[place].open.as_ref().is_some_and(|open| open.under_way.contains_key(&began.0))
            }),
            Requested::Download { .. } => fitting.rfind(|place| !lacks(place)),
            _ => fitting.max_by_key(|&place| (self.starts[place].began <= began, place)),
        }
    }

    /// Makes the beginning of a start from a sighting that has waited in vain for one.
    fn unasked(
        &self,
        node: &Node,
        requested: Requested,
        activity: &Activity,
        merge: &Merge<'_>,
    ) -> Option<IndexAnswer> {
        let LikelyImage { image, is_sure, is_stopped } =
            activity.likely_image.filter(|own| merge.layers.contains_key(&own.image))?;
        let patience = if merge.is_shared { PATIENCE } else { 0 };
        let (at, is_lazy, patience) = match requested {
            Requested::Mount { began, .. } => (began, true, patience),
            Requested::Download { began, by_snapshotter: false, .. } if is_sure => (began, false, patience),
            // A lazy start downloads its small layers, so its mounts get a head start.
            Requested::Download { began, .. } => (began, false, patience + PATIENCE / 2),
            Requested::Index => return None,
        };
        if self.images.get(&image).is_some_and(|image| image.has_untimed(node, at)) {
            return None;
        }
        // A snapshotter remembers that an image has no index, and does not ask again.
        let told = self.starts.iter().rfind(|start| start.image == image && start.node.may_be(node));
        let outcome = match told.map(|start| start.outcome).filter(|told| !told.is_lazy()) {
            _ if is_lazy => StartMode::Lazy,
            _ if is_stopped => StartMode::Stopped,
            told => told.unwrap_or(StartMode::NotAsked),
        };
        (merge.now.since(at) >= patience).then(|| IndexAnswer { node: node.clone(), image, outcome, at, waited: 0 })
    }

    /// Ends the starts that are over, returns them, and drops the oldest.
    fn close(&mut self, now: Timestamp) -> Vec<TimedStart> {
        let mut ended = Vec::new();
        for start in self.starts.iter_mut().filter(|start| start.over_at().is_some_and(|at| at <= now)) {
            let quiet_at = start.quiet_at();
            (start.open, start.pulled_at, start.busy) = (None, quiet_at, Busy::default());
            if let Some(time) = start.duration().filter(|_| !start.outcome.is_lazy() && start.sent >= SMALLEST_SAMPLE) {
                self.pulled = (self.pulled.0 + start.sent, self.pulled.1 + time.saturating_sub(start.index_wait));
            }
            ended.push(start.clone());
        }
        self.starts.sort_by_key(|start| start.began);
        self.starts.reverse();
        let (mut kept, mut all, mut open) = (HashMap::<_, usize>::new(), 0, BTreeSet::new());
        self.starts.retain(|start| {
            // Full pulls have room of their own, so that lazy starts can be compared with them.
            let own = kept.entry((start.image, start.outcome.is_lazy())).or_default();
            let is_kept = start.open.is_none() && *own < KEPT_AN_IMAGE && all < KEPT;
            (*own, all) = (*own + usize::from(is_kept), all + usize::from(is_kept));
            open.extend(start.open.as_ref().map(|_| start.image));
            is_kept || start.open.is_some()
        });
        self.starts.reverse();
        self.images
            .iter_mut()
            .filter(|(digest, _)| !open.contains(*digest))
            .for_each(|(_, image)| image.layers.clear());
        self.images.values_mut().for_each(|image| image.untimed.retain(|_, until| now.since(*until) < 3 * PATIENCE));
        while self.images.len() > MAX_IMAGES
            && let Some(oldest) =
                self.images.iter().min_by_key(|(_, image)| image.started_at).map(|(digest, _)| *digest)
        {
            self.images.remove(&oldest);
        }
        ended
    }
}

#[cfg(test)]
mod tests;
