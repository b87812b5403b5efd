//! The wall clock, for times that are stored or handed out. Waits use tokio's clock instead.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn after(self, period: Duration) -> Self {
        Self(self.0.saturating_add(period.as_millis() as u64))
    }

    /// Returns the time that has passed since. It is zero for a timestamp in the future, which a faster clock may
    /// write.
    pub fn age(self) -> Duration {
        Duration::from_millis(Self::now().0.saturating_sub(self.0))
    }

    /// The milliseconds from `earlier` to this time, or zero if that is later.
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    pub fn has_come(self) -> bool {
        self.left().is_none()
    }

    /// Returns the time that is left until this timestamp, or `None` once it has come.
    pub fn left(self) -> Option<Duration> {
        self.0.checked_sub(Self::now().0).filter(|&left| left > 0).map(Duration::from_millis)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self(0).after(time.duration_since(UNIX_EPOCH).unwrap_or_default())
    }
}

impl std::fmt::Display for Timestamp {
    /// Formats the time as RFC 3339.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        jiff::Timestamp::from_second((self.0 / 1000) as i64).unwrap_or_default().fmt(f)
    }
}
