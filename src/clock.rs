//! The wall clock, for times that are stored or handed out. Waits use tokio's clock instead.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn now() -> Self {
        Self(0).after(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default())
    }

    pub fn after(self, period: Duration) -> Self {
        Self(self.0.saturating_add(period.as_millis() as u64))
    }

    /// Zero for one that a faster clock wrote.
    pub fn age(self) -> Duration {
        Duration::from_millis(Self::now().0.saturating_sub(self.0))
    }

    /// `None` once it has come.
    pub fn left(self) -> Option<Duration> {
        self.0.checked_sub(Self::now().0).filter(|&left| left > 0).map(Duration::from_millis)
    }
}
