//! Bounds the requests in flight to one upstream. The pools are separate, so that a read which a
//! client waits for never queues behind read-ahead or indexing, nor a manifest behind a layer, nor
//! anything behind the checks of clients' credentials. No repository may fill the pool for manifests or
//! for checks, so one that hangs does not make the others seem down.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::{base::lru::Lru, oci::Repository};

/// Half of the connections are for urgent reads. At the 90 MB/s that S3 gives each, they carry 45 Gbit/s.
const DEFAULT_CONNECTIONS: u16 = 128;
/// A repository whose share is forgotten gets a new one, and the pool itself still holds.
const MAX_SHARES: u64 = 4096;

/// Tracks how much a fetch is wanted. While the fetch is queued, a client may start to wait for it, which makes it
/// urgent, or everyone who wanted it may go away.
#[derive(Clone)]
pub struct Urgency(Arc<UrgencyState>);

struct UrgencyState {
    urgent: watch::Sender<bool>,
    interest: watch::Sender<()>,
    has_started: AtomicBool,
}

/// While this is held, a queued fetch is not cancelled.
pub struct Interest(#[expect(dead_code, reason = "it acts by being dropped")] watch::Receiver<()>);

impl Urgency {
    pub fn new(urgent: bool) -> Self {
        Self(Arc::new(UrgencyState {
            urgent: watch::Sender::new(urgent),
            interest: watch::Sender::new(()),
            has_started: AtomicBool::new(false),
        }))
    }

    pub fn raise(&self) {
        self.0.urgent.send_if_modified(|urgent| !std::mem::replace(urgent, true));
    }

    async fn raised(&self) {
        let _ = self.0.urgent.subscribe().wait_for(|&urgent| urgent).await;
    }

    pub fn interest(&self) -> Interest {
        Interest(self.0.interest.subscribe())
    }

    /// Completes if every [`Interest`] is dropped while the fetch is still queued. An urgent fetch is never cancelled,
    /// because its client will retry.
    pub async fn called_off(&self) {
        self.0.interest.closed().await;
        if self.0.has_started.load(Relaxed) || *self.0.urgent.borrow() {
            std::future::pending().await
        }
    }
}

pub struct Permits {
    urgent: Arc<Semaphore>,
    background: Arc<Semaphore>,
    metadata: Divided,
    checks: Divided,
}

/// A pool of which one repository may hold three quarters.
struct Divided {
    pool: Arc<Semaphore>,
    share: usize,
    shares: Lru<Repository, Arc<Semaphore>>,
}

impl Divided {
    fn new(size: usize) -> Self {
        Self { pool: Arc::new(Semaphore::new(size)), share: (size * 3 / 4).max(1), shares: Lru::new(MAX_SHARES) }
    }

    async fn acquire(&self, repository: &Repository) -> [OwnedSemaphorePermit; 2] {
        let share = self.shares.get_with(repository.clone(), || Arc::new(Semaphore::new(self.share)));
        [acquire(&share).await, acquire(&self.pool).await]
    }
}

impl Permits {
    pub fn new(connections: Option<u16>) -> Self {
        let all = usize::from(connections.unwrap_or(DEFAULT_CONNECTIONS));
        let (quarter, eighth) = (all / 4, (all / 8).max(1));
        let [urgent, background] = [all - 2 * quarter, quarter].map(|size| Arc::new(Semaphore::new(size)));
        Self { urgent, background, metadata: Divided::new(eighth), checks: Divided::new(eighth) }
    }

    pub async fn for_blob(&self, urgency: &Urgency) -> OwnedSemaphorePermit {
        let permit = tokio::select! {
            biased;
            permit = async { urgency.raised().await; acquire(&self.urgent).await } => permit,
            permit = acquire(&self.background) => permit,
        };
        urgency.0.has_started.store(true, Relaxed);
        permit
    }

    pub async fn for_metadata(&self, repository: &Repository) -> [OwnedSemaphorePermit; 2] {
        self.metadata.acquire(repository).await
    }

    pub async fn for_check(&self, repository: &Repository) -> [OwnedSemaphorePermit; 2] {
        self.checks.acquire(repository).await
    }
}

async fn acquire(pool: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    pool.clone().acquire_owned().await.expect("the pools are never closed")
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::{future::join_all, poll};

    use super::*;

    #[tokio::test]
    async fn a_queued_background_fetch_starts_once_a_client_waits_for_it() {
        let (permits, background) = (Permits::new(Some(8)), Urgency::new(false));
        let _busy = join_all((0..2).map(|_| permits.for_blob(&background))).await;
        let urgency = Urgency::new(false);
        let mut queued = pin!(permits.for_blob(&urgency));
        assert!(poll!(&mut queued).is_pending());
        urgency.raise();
        assert!(poll!(&mut queued).is_ready());
    }
}
