//! Keeps an upstream's wrong answer from outliving the fault, while a blob has no seal to check its chunks against.
//!
//! A range gets an unsealed chunk at once only if the upstream has sent that chunk since the request arrived. Any other
//! chunk is in doubt, whichever tier has it. A doubt starts a check, which reads the rest of the blob and then seals or
//! drops it, so each byte still crosses from the upstream once. If the check takes long, the reader gets a second copy
//! of its chunk from the upstream. A chunk whose two copies agree is served until the check ends.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use backon::Retryable;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{Chunk, Error, Reader, RepoBlob, Tier, fill::pauses};
use crate::{
    base::{
        flight::{Flight, Flights},
        tasks,
    },
    telemetry::metrics::FETCHED,
    upstream::Urgency,
};

/// Readers wait for a check until it is this old. That covers a few hundred megabytes, and leaves a snapshotter's request
/// 1.5 s for a second copy.
const CHECK_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Doubts {
    /// When the upstream sent each chunk to this process.
    fetched_at: Mutex<HashMap<usize, Instant>>,
    latest: Mutex<Option<Arc<Check>>>,
    second_copies: Flights<usize, Result<Option<Chunk>, Error>>,
}

struct Check {
    began: Instant,
    outcome: Flight<Result<(), Error>>,
    /// The chunks whose two copies have agreed.
    agreed: Mutex<HashSet<(usize, blake3::Hash)>>,
}

impl Check {
    /// Returns `None` if the check goes on for longer than readers wait.
    async fn early_outcome(&self) -> Option<Result<(), Error>> {
        timeout_at(self.began + CHECK_WAIT, self.outcome.clone()).await.ok()
    }
}

impl Doubts {
    pub fn note_arrival(&self, index: usize, tier: Tier) {
        let mut fetched_at = self.fetched_at.lock();
        match tier {
            Tier::Bucket => fetched_at.remove(&index),
            _ => fetched_at.insert(index, Instant::now()),
        };
    }

    pub fn clear(&self) {
        (*self.fetched_at.lock(), *self.latest.lock()) = Default::default();
    }
}

/// What a reader knows of its own request.
pub struct Demand {
    /// A part of a full pull is not worth a second copy, because its client checks the blob's digest.
    pub is_full_pull: bool,
    /// An answer that has begun cannot be asked for again.
    pub has_begun: bool,
}

impl RepoBlob {
    fn is_fresh(&self, index: usize) -> bool {
        self.blob.doubts.fetched_at.lock().get(&index).is_some_and(|&at| at >= self.found_at)
    }

    /// Whether a chunk, which was found a moment ago, needs more than its tier's word.
    pub(super) fn is_in_doubt(&self, index: usize, chunk: &Chunk) -> bool {
        match self.blob.seal.is_set() {
            true => !self.blob.seal.admits(index, chunk),
            false => !self.generated && !self.is_fresh(index),
        }
    }

    /// Returns the chunk to serve in place of one in doubt, or `None` if the blob has been sealed or dropped meanwhile.
    pub(super) async fn settle(&self, index: usize, chunk: Chunk, demand: Demand) -> Result<Option<Chunk>, Error> {
        let check = self.check();
        let is_running = check.early_outcome().await.is_none();
        if self.blob.seal.is_set() || self.blob.is_discarded() {
            return Ok(None);
        }
        if is_running && (demand.is_full_pull || check.agreed.lock().contains(&(index, chunk.checksum))) {
            return Ok(Some(chunk));
        }
        let source = self.clone();
        let fetch = async move { (|| source.second_copy(index)).retry(pauses()).when(Error::is_retryable).await };
        match self.blob.doubts.second_copies.join(index, fetch).await {
            Ok(Some(_)) if self.blob.seal.is_set() => Ok(None),
            Ok(Some(second)) => {
                check.agreed.lock().extend((second.checksum == chunk.checksum).then_some((index, chunk.checksum)));
                Ok(Some(second))
            }
            Err(error) if !demand.has_begun || !error.is_retryable() => Err(error),
            _ => check.outcome.clone().await.map(|()| None),
        }
    }

    /// A read of the whole blob cannot end with wrong bytes, but it would fail on those that ranges have left behind. So
    /// it waits for a check, if there may be such bytes and nobody has begun to hash the blob.
    pub(super) async fn settle_leftovers(&self) {
        let blob = &self.blob;
        if self.generated || blob.id.chunks() == 1 || blob.seal.is_set() || blob.seal.frontier().await > 0 {
            return;
        }
        let may_have_leftovers = self.bucket().is_some_and(|bucket| !bucket.is_slow() && !blob.seems_new.load(Relaxed))
            || blob.file.chunks().any(|(index, _)| !self.is_fresh(index))
            || blob.doubts.fetched_at.lock().values().any(|&at| at < self.found_at);
        if may_have_leftovers {
            self.check().early_outcome().await;
        }
    }

    /// Returns the check that is under way, and starts one if there is none.
    fn check(&self) -> Arc<Check> {
        let mut latest = self.blob.doubts.latest.lock();
        if let Some(running) = latest.as_ref().filter(|check| check.outcome.clone().now_or_never().is_none()) {
            return running.clone();
        }
        let source = self.clone();
        let job = tasks::start_job("the check of a blob", async move {
            let is_sealed_elsewhere = async {
                source.seek_seal().await;
                source.blob.seal.is_set()
            };
            tokio::select! {
                biased;
                true = is_sealed_elsewhere, if source.shares_seal() => Ok(()),
                sealed = Box::pin(Reader::seal(source.clone())) => sealed,
            }
        });
        let outcome = job.map(|ended| ended.ok().flatten().unwrap_or(Err(Error::Abandoned))).boxed().shared();
        latest.insert(Arc::new(Check { began: Instant::now(), outcome, agreed: Mutex::default() })).clone()
    }

    /// Returns `None` if the chunk cannot be fetched by itself.
    async fn second_copy(&self, index: usize) -> Result<Option<Chunk>, Error> {
        let (id, urgency) = (&self.blob.id, Urgency::new(true));
        if self.copy_of.is_some() || self.blob.ignores_ranges.load(Relaxed) {
            return Ok(None);
        }
        let mut body = Box::pin(self.remote.blob(&id.digest, id.bytes_of(index), Some(id.size), &urgency)).await?;
        if body.range != id.bytes_of(index) || body.size != id.size {
            return Ok(None);
        }
        let mut bytes = Vec::with_capacity(id.length_of(index));
        while let Some((_, piece)) = body.next().await? {
            bytes.extend_from_slice(&piece);
        }
        FETCHED[Tier::Upstream as usize].fetch_add(bytes.len() as u64, Relaxed);
        Ok(Some(Chunk::new(bytes.into())))
    }
}
