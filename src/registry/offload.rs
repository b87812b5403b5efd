//! Decides which reads of one lazy mount are redirected under `redirect = "background"`. This module does no I/O.
//!
//! The proxy never sees whether a redirect has worked. But the snapshotter asks again for a read whose URL it cannot
//! reach, and its background fetch goes on to the next span only after it has got the last. So a mount's first
//! redirect is for a read that looks like the background fetch, and what the mount asks for next shows whether the node
//! has a route.

use std::{collections::VecDeque, ops::Range, time::Duration};

use tokio::time::Instant;

use super::expiry;
use crate::clock::Timestamp;

/// The background fetch leaves at least this time between two reads. A container that reads a file in order does not.
const SWEEP_PACE: Duration = Duration::from_millis(70);
/// A node asks again within this time if it cannot connect. If another replica gets its next read, a new probe is made.
const PROBE_LASTS: Duration = Duration::from_secs(10);
/// A node also asks again if S3 is throttling it. So after a failure the route is probed again: after this time, and after
/// twice as long for each further failure.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const REMEMBERED: usize = 16;

pub struct Read {
    pub range: Range<u64>,
    /// Whether the layer's profile has these bytes.
    pub is_hot: bool,
    pub is_starting: bool,
    pub is_saturated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Choice {
    Serve,
    Redirect,
    /// The read is the first to show that the node has no route, and is served.
    NoRoute,
}

#[derive(Default)]
pub struct Offload {
    has_route: bool,
    /// When a redirect last failed, and for how long none is tried.
    pause: Option<(Instant, Duration)>,
    /// Where the last read that no start makes has ended, when it came, and whether it was redirected.
    last_cold: Option<(u64, Instant, bool)>,
    probed_at: Option<Instant>,
    /// The first bytes of the latest redirected reads, and when their URLs expire.
    redirected: VecDeque<(u64, Option<Timestamp>)>,
}

impl Offload {
    /// `is_skipped` tells whether the background fetch would pass over the bytes between two offsets, having them already.
    pub fn choose(&mut self, read: &Read, is_skipped: impl FnOnce(u64, u64) -> bool) -> Choice {
        if self.pause.is_some_and(|(since, length)| since.elapsed() < length) {
            return Choice::Serve;
        }
        if let Some(&(_, expiry)) = self.redirected.iter().find(|(start, _)| *start == read.range.start) {
            // A URL that has expired shows neither that the node has a route nor that it has none.
            if expiry::has_come(expiry) {
                self.last_cold = None;
                return Choice::Serve;
            }
            let length = self.pause.map_or(FIRST_PAUSE, |(_, last)| 2 * last);
            *self = Self { pause: Some((Instant::now(), length)), ..Self::default() };
            return Choice::NoRoute;
        }
        let is_redirected = match read.is_hot {
            true => read.is_saturated && self.pause.is_none(),
            false => !read.is_starting && self.may_redirect_cold(&read.range, is_skipped),
        };
        if is_redirected { Choice::Redirect } else { Choice::Serve }
    }

    fn may_redirect_cold(&mut self, range: &Range<u64>, is_skipped: impl FnOnce(u64, u64) -> bool) -> bool {
        let last = self.last_cold.replace((range.end, Instant::now(), false));
        // Two spans may share a byte.
        match last.filter(|&(end, ..)| range.start + 1 >= end && is_skipped(end, range.start)) {
            _ if self.has_route => true,
            Some((.., true)) => {
                self.has_route = true;
                true
            }
            Some((_, at, false)) => {
                at.elapsed() >= SWEEP_PACE && self.probed_at.is_none_or(|at| at.elapsed() > PROBE_LASTS)
            }
            None => false,
        }
    }

    /// Call this once a read has really been answered with a redirect.
    pub fn note_redirect(&mut self, range: &Range<u64>, expiry: Option<Timestamp>) {
        if let Some((_, at, is_redirected)) = self.last_cold.as_mut().filter(|(end, ..)| *end == range.end) {
            (self.probed_at, *is_redirected) = (Some(*at), true);
        }
        self.redirected.truncate(REMEMBERED - 1);
        self.redirected.push_front((range.start, expiry));
    }
}

#[cfg(test)]
mod tests {
    use super::{Choice::*, *};

    /// Span 5 is hot. Each read is its span, and the milliseconds since the read before.
    async fn play(is_starting: bool, is_saturated: bool, reads: &[(u64, u64)]) -> Vec<Choice> {
        let (mut mount, mut choices) = (Offload::default(), Vec::new());
        for &(span, pause) in reads {
            tokio::time::advance(Duration::from_millis(pause)).await;
            let read = Read { range: span * 100..span * 100 + 101, is_hot: span == 5, is_starting, is_saturated };
            choices.push(mount.choose(&read, |from, to| from >= to || (from, to) == (501, 600)));
            if choices.ends_with(&[Redirect]) {
                mount.note_redirect(&read.range, None);
            }
        }
        choices
    }

    #[tokio::test(start_paused = true)]
    async fn a_start_is_served_and_only_a_saturated_replica_redirects_its_prefetch() {
        let reads = [(1, 100), (2, 100), (5, 100), (3, 100)];
        assert_eq!(play(true, false, &reads).await, [Serve; 4]);
        assert_eq!(play(true, true, &reads).await, [Serve, Serve, Redirect, Serve]);
        assert_eq!(play(true, true, &[(5, 0), (5, 30), (5, 30)]).await, [Redirect, NoRoute, Serve]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_containers_reads_are_redirected_only_after_the_background_fetch_has_shown_a_route() {
        let container = [(40, 900), (20, 900), (21, 5), (22, 5)];
        assert_eq!(play(false, false, &container).await, [Serve; 4]);
        let sweep = [(3, 100), (4, 100), (6, 100), (40, 1), (5, 1)];
        assert_eq!(play(false, false, &sweep).await, [Serve, Redirect, Redirect, Redirect, Serve]);
    }

    #[test]
    fn a_read_whose_url_has_expired_is_served_and_the_mount_keeps_its_route() {
        let read = |start| Read { range: start..start + 100, is_hot: false, is_starting: false, is_saturated: false };
        for (expiry, choices) in [(Timestamp(1), [Serve, Redirect]), (Timestamp(u64::MAX), [NoRoute, Serve])] {
            let mut mount = Offload { has_route: true, ..Offload::default() };
            mount.note_redirect(&read(100).range, Some(expiry));
            assert_eq!([100, 200].map(|start| mount.choose(&read(start), |from, to| from >= to)), choices);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_that_is_asked_for_again_pauses_the_mounts_redirects() {
        let reads = [(1, 100), (2, 100), (30, 100), (31, 100), (2, 3000), (3, 100), (4, 20_000)];
        assert_eq!(play(false, false, &reads).await, [Serve, Redirect, Serve, Serve, NoRoute, Serve, Serve]);
        let again = [(1, 100), (2, 100), (2, 30), (3, 31_000), (4, 100), (4, 30), (6, 31_000), (7, 100)];
        assert_eq!(
            play(false, false, &again).await,
            [Serve, Redirect, NoRoute, Serve, Redirect, NoRoute, Serve, Serve]
        );
    }
}
