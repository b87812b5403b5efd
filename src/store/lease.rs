//! Leases keep replicas from repeating each other's work. Correctness never depends on there being only one holder. A
//! holder keeps rewriting its lease object, so it is taken for dead if the ETag stops changing. No two clocks are ever
//! compared.

use std::{
    hash::{BuildHasher, RandomState},
    mem,
    sync::Arc,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{BlobId, Bucket, Condition, Key, Piece, Store};
use crate::base::tasks;

const RENEW_EVERY: Duration = Duration::from_secs(3);
const DEAD_AFTER: Duration = Duration::from_secs(10);

/// Content that gives an object a new ETag.
pub fn nonce() -> String {
    format!("{:016x}", RandomState::new().hash_one(()))
}

/// A lease that this replica holds. Dropping it releases the lease.
pub struct Lease(#[expect(dead_code, reason = "it acts by being dropped")] Option<oneshot::Sender<()>>);

/// Tracks this replica's attempts to take one lease.
pub struct Contender {
    bucket: Option<Arc<Bucket>>,
    path: String,
    /// The holder's ETag, and when it was first seen.
    seen: Option<(String, Instant)>,
    has_tried: bool,
}

/// Work that one replica should do for the whole region.
pub enum Work<'a> {
    /// A round of retention.
    Retention,
    /// The build that will write this verdict.
    Build(&'a Key),
    /// The upload or the deletion of a blob as one object.
    WholeCopy(&'a BlobId),
}

impl Store {
    pub fn contend(&self, work: Work<'_>) -> Contender {
        let name = match work {
            Work::Retention => "_retention".into(),
            Work::Build(verdict) => verdict.to_string(),
            Work::WholeCopy(blob) => blob.path(Piece::Whole),
        };
        Contender { bucket: self.bucket.clone(), path: format!("leases/{name}"), seen: None, has_tried: false }
    }
}

impl Contender {
    /// Waits until the lease is released or its holder is dead.
    pub async fn wait_to_hold(mut self) -> Lease {
        loop {
            match self.try_to_hold().await {
                Some(lease) => return lease,
                None => sleep(RENEW_EVERY / 3).await,
            }
        }
    }

    /// Returns `None` while another replica holds the lease. If there is no working bucket, every replica gets it.
    pub async fn try_to_hold(&mut self) -> Option<Lease> {
        let Some(bucket) = self.bucket.clone() else { return Some(Lease(None)) };
        // A lease is usually free, so the first try only writes.
        let holder = if mem::replace(&mut self.has_tried, true) { bucket.head(&self.path).await } else { Ok(None) };
        let Ok(holder) = holder else { return Some(Lease(None)) };
        let condition = match (&holder, &self.seen) {
            (None, _) => Condition::Absent,
            (Some(holder), Some((seen, since))) if holder.etag == *seen => {
                (since.elapsed() > DEAD_AFTER).then_some(Condition::Unchanged(seen))?
            }
            (Some(holder), _) => {
                self.seen = Some((holder.etag.clone(), Instant::now()));
                return None;
            }
        };
        let Ok(won) = bucket.put(&self.path, nonce().into_bytes(), condition).await else { return Some(Lease(None)) };
        let (held, dropped) = oneshot::channel();
        tasks::start_job("the renewal of a lease", keep(bucket, self.path.clone(), won?, dropped));
        Some(Lease(Some(held)))
    }
}

async fn keep(bucket: Arc<Bucket>, path: String, mut etag: String, mut dropped: oneshot::Receiver<()>) {
    while timeout(RENEW_EVERY, &mut dropped).await.is_err() {
        match bucket.put(&path, nonce().into_bytes(), Condition::Unchanged(&etag)).await {
            Ok(Some(renewed)) => etag = renewed,
            Ok(None) => return,
            Err(_) => {}
        }
    }
    let _ = bucket.delete(&path).await;
}
