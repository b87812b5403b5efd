//! A circuit breaker for calls to the bucket.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const SHORTEST: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(16);

/// After two failures in a row, calls fail at once for a while, so that a failing bucket does not delay every request.
#[derive(Default)]
pub struct Breaker(Mutex<BreakerState>);

#[derive(Default)]
struct BreakerState {
    has_failed: bool,
    /// When the last pause began, and its length.
    pause: Option<(Instant, Duration)>,
}

impl BreakerState {
    fn is_paused(&self) -> bool {
        self.pause.is_some_and(|(since, length)| since.elapsed() < length)
    }
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.0.lock().is_paused()
    }

    pub fn note(&self, succeeded: bool) {
        let mut state = self.0.lock();
        if succeeded {
            *state = BreakerState::default();
        } else if std::mem::replace(&mut state.has_failed, true) && !state.is_paused() {
            state.pause = Some((Instant::now(), state.pause.map_or(SHORTEST, |(_, last)| LONGEST.min(last * 2))));
        }
    }
}
