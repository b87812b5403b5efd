//! Limits the average rate of some work, while allowing bursts.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Tracks the admitted work as the time by which all of it would be done at the allowed rate.
pub struct Backlog {
    units_a_second: f64,
    done_by: Mutex<Instant>,
}

impl Backlog {
    pub fn new(units_a_second: f64) -> Self {
        Self { units_a_second, done_by: Mutex::new(Instant::now()) }
    }

    /// Adds the work and returns true, unless that would make the backlog longer than `longest`.
    pub fn admits(&self, units: u64, longest: Duration) -> bool {
        let (mut done_by, now) = (self.done_by.lock(), Instant::now());
        let backlog = done_by.saturating_duration_since(now).as_secs_f64() + units as f64 / self.units_a_second;
        let backlog = Duration::try_from_secs_f64(backlog).ok().filter(|&backlog| backlog <= longest);
        backlog.map(|backlog| *done_by = now + backlog).is_some()
    }

    /// Whether the work would be admitted once there is no backlog.
    pub fn could_admit(&self, units: u64, longest: Duration) -> bool {
        units as f64 / self.units_a_second <= longest.as_secs_f64()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_admitted_and_refused_work_costs_nothing() {
        let backlog = Backlog::new(10.0);
        let admits = |units| backlog.admits(units, Duration::from_secs(5));
        assert_eq!([40, 20, u64::MAX, 10, 1].map(admits), [true, false, false, true, false]);
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!([21, 20].map(admits), [false, true]);
    }
}
