//! A limit on a rate that allows bursts.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The work that has been admitted, as the time at which it will be done.
pub struct Backlog {
    units_a_second: f64,
    longest: Duration,
    done_by: Mutex<Instant>,
}

impl Backlog {
    pub fn new(units_a_second: f64, longest: Duration) -> Self {
        Self { units_a_second, longest, done_by: Mutex::new(Instant::now()) }
    }

    /// Adds the work, unless that would make the backlog too long.
    pub fn admits(&self, units: u64) -> bool {
        let (mut done_by, now) = (self.done_by.lock(), Instant::now());
        let backlog = done_by.saturating_duration_since(now).as_secs_f64() + units as f64 / self.units_a_second;
        let backlog = Duration::try_from_secs_f64(backlog).ok().filter(|&backlog| backlog <= self.longest);
        backlog.map(|backlog| *done_by = now + backlog).is_some()
    }
}
