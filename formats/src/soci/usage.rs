//! Records where a build's CPU time went. The busiest single-threaded stage limits the speed-up from more cores.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use rustix::time::{ClockId, clock_gettime};

/// Counters for the threads that a builder starts. They are complete once the builder has finished.
#[derive(Clone, Default)]
pub struct CpuUsage {
    /// Nanoseconds on all helpers together.
    pub helpers: Counter,
    /// Nanoseconds to hash the spans, check the CRC, parse the archive and write the zTOC.
    pub spans: Counter,
    /// Nanoseconds to hash the uncompressed layer.
    pub diff_id: Counter,
    /// Bytes of the layer that helpers were given.
    pub guessed: Counter,
    /// Bytes of the layer that helpers inflated from a boundary that proved true.
    pub confirmed: Counter,
}

#[derive(Clone, Default)]
pub struct Counter(Arc<AtomicU64>);

impl Counter {
    pub fn total(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(super) fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub(super) fn add_thread_time(&self) {
        self.add(thread_time().as_nanos() as u64);
    }
}

/// The CPU time of the calling thread so far.
pub fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}
