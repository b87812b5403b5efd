//! Bounds the requests in flight to one upstream. The pools are separate, so that a read which a
//! client waits for never queues behind read-ahead or indexing, nor a manifest behind a layer.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

/// Half are for urgent reads: at the 90 MB/s that S3 gives a connection, they carry 35 Gbit/s.
const DEFAULT_CONNECTIONS: u16 = 96;

/// Whether a client is waiting for a fetch. It can become so while the fetch is queued.
#[derive(Clone)]
pub struct Urgency(watch::Sender<bool>);

impl Urgency {
    pub fn new(urgent: bool) -> Self {
        Self(watch::Sender::new(urgent))
    }

    pub fn raise(&self) {
        self.0.send_if_modified(|urgent| !std::mem::replace(urgent, true));
    }

    async fn raised(&self) {
        let _ = self.0.subscribe().wait_for(|&urgent| urgent).await;
    }
}

pub struct Permits {
    urgent: Arc<Semaphore>,
    background: Arc<Semaphore>,
    metadata: Arc<Semaphore>,
}

impl Permits {
    pub fn new(connections: Option<u16>) -> Self {
        let all = usize::from(connections.unwrap_or(DEFAULT_CONNECTIONS));
        let [urgent, background, metadata] =
            [all - all / 4 * 2, all / 4, all / 4].map(|size| Arc::new(Semaphore::new(size)));
        Self { urgent, background, metadata }
    }

    pub async fn for_blob(&self, urgency: &Urgency) -> OwnedSemaphorePermit {
        tokio::select! {
            biased;
            permit = async { urgency.raised().await; acquire(&self.urgent).await } => permit,
            permit = acquire(&self.background) => permit,
        }
    }

    pub async fn for_metadata(&self) -> OwnedSemaphorePermit {
        acquire(&self.metadata).await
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
