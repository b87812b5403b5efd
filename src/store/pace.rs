//! Tells whether the bucket is slow at the moment, from how long its reads have taken to begin.

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

/// A healthy S3 gives a first byte in tens of milliseconds, and in 200 ms at worst.
const SLOW: Duration = Duration::from_millis(300);

/// A moving average, in milliseconds.
#[derive(Default)]
pub struct Pace(AtomicU32);

impl Pace {
    pub fn note(&self, took: Duration) {
        // One straggler among quick reads must not make the bucket count as slow.
        let took = took.min(2 * SLOW).as_millis() as u32;
        let _ = self.0.fetch_update(Relaxed, Relaxed, |average| Some((2 * average + took) / 3));
    }

    pub fn is_slow(&self) -> bool {
        u128::from(self.0.load(Relaxed)) > SLOW.as_millis()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_read_does_not_make_a_slow_bucket_but_a_few_do() {
        let pace = Pace::default();
        let after = |took| {
            pace.note(Duration::from_millis(took));
            pace.is_slow()
        };
        assert_eq!(
            [30, 3000, 30, 500, 500, 500, 30, 30].map(after),
            [false, false, false, false, true, true, false, false]
        );
    }
}
