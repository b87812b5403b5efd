//! Whether this replica is sending blobs faster than `saturated_at`.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::telemetry::metrics::SENT;

/// The rate is measured over periods of at least this length.
const PERIOD: Duration = Duration::from_millis(500);

pub struct Saturation {
    bytes_a_second: f64,
    period: Mutex<Period>,
}

struct Period {
    began: Instant,
    sent_before: u64,
    last_was_saturated: bool,
}

impl Saturation {
    pub fn new(bytes_a_second: u64) -> Self {
        let period = Period { began: Instant::now(), sent_before: 0, last_was_saturated: false };
        Self { bytes_a_second: bytes_a_second as f64, period: Mutex::new(period) }
    }

    /// True if the rate is too high in this period, or was in the last.
    pub fn is_saturated(&self) -> bool {
        let period = &mut *self.period.lock();
        let (sent, length) = (SENT.iter().map(|tier| tier.load(Relaxed)).sum::<u64>(), period.began.elapsed());
        let is_over = (sent - period.sent_before) as f64 > self.bytes_a_second * length.max(PERIOD).as_secs_f64();
        if length > PERIOD {
            *period = Period { began: Instant::now(), sent_before: sent, last_was_saturated: is_over };
        }
        period.last_was_saturated || is_over
    }
}
