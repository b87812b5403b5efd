//! Tells whether the bucket is slow at the moment, from how long its reads have taken to begin.
//!
//! A busy replica sees many slow reads from a healthy bucket, but quick ones among them. So the bucket counts as slow only
//! while no read is quick.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A healthy S3 gives a first byte in tens of milliseconds, and in 200 ms at worst.
const SLOW: Duration = Duration::from_millis(300);
const SLOW_READS: u32 = 3;
const WITHOUT_QUICK_READ: Duration = Duration::from_secs(2);

/// When the last quick read was answered, and how many slow ones have been since.
#[derive(Default)]
pub struct Latency(Mutex<(Option<Instant>, u32)>);

impl Latency {
    pub fn note(&self, took: Duration) {
        let mut latency = self.0.lock();
        *latency = if took < SLOW { (Some(Instant::now()), 0) } else { (latency.0, latency.1.saturating_add(1)) };
    }

    pub fn is_slow(&self) -> bool {
        let (quick, slow) = *self.0.lock();
        slow >= SLOW_READS && quick.is_none_or(|at| at.elapsed() > WITHOUT_QUICK_READ)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_of_slow_reads_does_not_make_a_slow_bucket_but_two_seconds_of_them_do() {
        let (latency, mut seen) = (Latency::default(), Vec::new());
        for (pause, took) in [(0, 30), (5000, 3000), (0, 30), (0, 500), (0, 500), (0, 500), (2100, 500), (0, 30)] {
            tokio::time::advance(Duration::from_millis(pause)).await;
            latency.note(Duration::from_millis(took));
            seen.push(latency.is_slow());
        }
        assert_eq!(seen, [false, false, false, false, false, false, true, false]);
    }
}
