//! Decides which reads of one lazy mount are redirected under `redirect = "background"`. This module does no I/O.
//!
//! The proxy never sees whether a redirect has worked. But the snapshotter asks again for a read whose URL it cannot
//! reach, and its background fetch goes on to the next span only after it has got the last. So a mount's first
//! redirect is for a read that looks like the background fetch, and what the mount asks for next shows whether the node
//! has a route.

use std::{collections::VecDeque, ops::Range, time::Duration};

use tokio::time::Instant;

use crate::{base::clock::Timestamp, starts::SweepStep};

/// A node asks again within this time if it cannot connect. If another replica gets its next read, a new probe is made.
const PROBE_LASTS: Duration = Duration::from_secs(10);
/// A node also asks again if S3 is throttling it. So after a failure the route is probed again: after this time, and after
/// twice as long for each further failure.
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const REMEMBERED: usize = 16;

pub struct JudgedRead {
    pub range: Range<u64>,
    /// Whether the layer's profile has these bytes.
    pub is_hot: bool,
    pub is_starting: bool,
    /// It is set if the read seems to be the background fetch's.
    pub step: Option<SweepStep>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handling {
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
    /// Where the last redirected step has ended, and when it came.
    probe: Option<(u64, Instant)>,
    /// The first bytes of the latest redirected reads, and when their URLs expire.
    redirected: VecDeque<(u64, Option<Timestamp>)>,
}

impl Offload {
    /// `is_saturated` says whether this replica is to spare itself the prefetch too.
    pub fn choose(&mut self, read: &JudgedRead, is_saturated: bool) -> Handling {
        if self.pause.is_some_and(|(since, length)| since.elapsed() < length) {
            return Handling::Serve;
        }
        if let Some(&(_, expiry)) = self.redirected.iter().find(|(start, _)| *start == read.range.start) {
            // A URL that has expired shows neither that the node has a route nor that it has none.
            if expiry.is_some_and(Timestamp::has_come) {
                self.probe = None;
                return Handling::Serve;
            }
            let length = self.pause.map_or(FIRST_PAUSE, |(_, last)| 2 * last);
            *self = Self { pause: Some((Instant::now(), length)), ..Self::default() };
            return Handling::NoRoute;
        }
        let is_redirected = match read.is_hot {
            true => is_saturated && self.pause.is_none(),
            false => !read.is_starting && self.may_redirect_cold(read.step),
        };
        if is_redirected { Handling::Redirect } else { Handling::Serve }
    }

    fn may_redirect_cold(&mut self, step: Option<SweepStep>) -> bool {
        if let Some(SweepStep { follows: Some(end), is_paced }) = step {
            self.has_route |= self.probe.is_some_and(|(probed, _)| probed == end);
            return self.has_route || (is_paced && self.probe.is_none_or(|(_, at)| at.elapsed() > PROBE_LASTS));
        }
        self.has_route
    }

    /// Call this once a read has really been answered with a redirect.
    pub fn note_redirect(&mut self, JudgedRead { range, step, .. }: &JudgedRead, expiry: Option<Timestamp>) {
        if step.is_some() {
            self.probe = Some((range.end, Instant::now()));
        }
        self.redirected.truncate(REMEMBERED - 1);
        self.redirected.push_front((range.start, expiry));
    }
}

#[cfg(test)]
mod tests {
    use super::{Handling::*, *};
    use crate::starts::Sweep;

    /// Span 5 is hot. Each read is its span, and the milliseconds since the read before.
    async fn play(is_starting: bool, is_saturated: bool, reads: &[(u64, u64)]) -> Vec<Handling> {
        let (mut mount, mut sweep, mut now, mut choices) = (Offload::default(), Sweep::default(), 0, Vec::new());
        for &(span, pause) in reads {
            tokio::time::advance(Duration::from_millis(pause)).await;
            let (range, is_hot) = (span * 100..span * 100 + 101, span == 5);
            now += pause;
            let step = || sweep.step(&range, Timestamp(now), |from, to| from >= to || (from, to) == (501, 600));
            let read = JudgedRead { step: (!is_hot && !is_starting).then(step).flatten(), range, is_hot, is_starting };
            choices.push(mount.choose(&read, is_saturated));
            if choices.ends_with(&[Redirect]) {
                mount.note_redirect(&read, None);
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
        let read = |start| JudgedRead { range: start..start + 100, is_hot: false, is_starting: false, step: None };
        for (expiry, choices) in [(Timestamp(1), [Serve, Redirect]), (Timestamp(u64::MAX), [NoRoute, Serve])] {
            let mut mount = Offload { has_route: true, ..Offload::default() };
            mount.note_redirect(&read(100), Some(expiry));
            assert_eq!([100, 200].map(|start| mount.choose(&read(start), false)), choices);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_read_that_is_asked_for_again_pauses_the_mounts_redirects() {
        let reads = [(1, 100), (2, 100), (30, 100), (31, 100), (2, 3000), (3, 100), (4, 20_000)];
        assert_eq!(play(false, false, &reads).await, [Serve, Redirect, Serve, Serve, NoRoute, Serve, Serve]);
        let again = [(1, 100), (2, 100), (2, 30), (3, 31_000), (3, 30), (4, 31_000), (6, 100)];
        assert_eq!(play(false, false, &again).await, [Serve, Redirect, NoRoute, Redirect, NoRoute, Serve, Serve]);
    }
}
