//! Whether this replica is sending blobs faster than `saturated_at`, and whether redirects can relieve it.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::telemetry::metrics::SENT;

/// The rate is measured over periods of at least this length.
const PERIOD: Duration = Duration::from_millis(500);
/// A redirect that has failed or could not be made counts for this long, and one that was made cancels this much of it.
const FAILURE_LASTS: Duration = Duration::from_secs(6);
const CANCELLED_BY_A_REDIRECT: Duration = Duration::from_millis(300);
/// Redirects are taken not to work once the failures that still count add up to this, and those add up to at most twice
/// as much.
const MOST_FAILURES: Duration = Duration::from_secs(60);

pub struct Saturation {
    bytes_a_second: f64,
    period: Mutex<Interval>,
    failures_count_until: Mutex<Instant>,
}

struct Interval {
    began: Instant,
    sent_before: u64,
    last_was_saturated: bool,
}

impl Saturation {
    pub fn new(bytes_a_second: u64) -> Self {
        let period = Interval { began: Instant::now(), sent_before: 0, last_was_saturated: false };
        Self {
            bytes_a_second: bytes_a_second as f64,
            period: Mutex::new(period),
            failures_count_until: Instant::now().into(),
        }
    }

    /// Notes that a read was redirected, or that it should have been and the replica has to send it all the same.
    pub fn note_redirect(&self, has_worked: bool) {
        let (mut until, now) = (self.failures_count_until.lock(), Instant::now());
        let left = until.saturating_duration_since(now);
        *until = now
            + if has_worked {
                left.saturating_sub(CANCELLED_BY_A_REDIRECT)
            } else {
                (2 * MOST_FAILURES).min(left + FAILURE_LASTS)
            };
    }

    /// False if more than about one redirect in twenty has failed lately.
    pub fn redirects_work(&self) -> bool {
        self.failures_count_until.lock().saturating_duration_since(Instant::now()) < MOST_FAILURES
    }

    /// True if the rate is too high in this period, or was in the last.
    pub fn is_saturated(&self) -> bool {
        let period = &mut *self.period.lock();
        let (sent, length) = (SENT.iter().map(|tier| tier.load(Relaxed)).sum::<u64>(), period.began.elapsed());
        let is_over = (sent - period.sent_before) as f64 > self.bytes_a_second * length.max(PERIOD).as_secs_f64();
        if length > PERIOD {
            *period = Interval { began: Instant::now(), sent_before: sent, last_was_saturated: is_over };
        }
        period.last_was_saturated || is_over
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_few_failures_among_many_redirects_do_not_count_and_old_ones_are_forgotten() {
        let saturation = Saturation::new(1);
        (0..10_000).for_each(|nth| saturation.note_redirect(nth % 50 > 0));
        assert!(saturation.redirects_work());
        (0..10_000).for_each(|nth| saturation.note_redirect(nth % 2 > 0));
        assert!(!saturation.redirects_work());
        tokio::time::advance(MOST_FAILURES).await;
        assert!(saturation.redirects_work());
    }
}
