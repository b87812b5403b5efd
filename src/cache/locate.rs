//! Decides whether a run of chunks comes from the bucket or from the upstream.
//!
//! The bucket has a head start. If it has not answered by then, the upstream is asked too, and the first answer is
//! used. A bucket that is slow or frozen therefore delays a client's read by no more than that head start.

use std::{ops::Range, pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::{OptionFuture, maybe_done};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::{
    RepoBlob,
    blob::Claim,
    parts::{HOLDER_WAIT, PART, Run, note_bypass},
};
use crate::{
    store::{self, HEAD_START, Parts},
    upstream::{self, BlobBody, Urgency},
};

/// A healthy bucket's head start for a read-ahead, which no client is waiting for yet.
const LONG_HEAD_START: Duration = Duration::from_secs(2);
/// A client's read waits this long for a part that another replica is fetching.
const URGENT_HOLDER_WAIT: Duration = Duration::from_millis(1500);

pub enum Source {
    Bucket(Run),
    /// The upstream's answer is here if it has been asked already. The bucket's error is here if it has failed.
    Upstream(Option<Result<BlobBody, upstream::Error>>, Option<store::Error>),
}

/// What a fill asks for. Its chunks lie in one part, and `bytes` are those of them that have not arrived.
pub struct Request<'a> {
    pub chunks: Range<usize>,
    pub bytes: Range<u64>,
    pub urgency: &'a Urgency,
    pub is_urgent: bool,
    /// Whether the part in the bucket has turned out to be damaged.
    pub is_bad: bool,
}

impl RepoBlob {
    pub(super) async fn locate(&self, bucket: &Parts, request: Request<'_>) -> Source {
        // A gzip copy has no upstream, and one that ignores ranges is read in a single pass.
        let is_raced = self.copy_of.is_none() && !self.blob.ignores_ranges.load(Relaxed);
        let (has_asked, id) = (Notify::new(), &self.blob.id);
        let mut theirs = pin!(maybe_done(async {
            self.head_start(bucket, &request).await;
            has_asked.notify_one();
            self.remote.blob(&id.digest, request.bytes.clone(), Some(id.size), request.urgency).await
        }));
        let has_bytes = async {
            theirs.as_mut().await;
            theirs.as_mut().output_mut().is_some_and(|body| body.is_ok())
        };
        let failure = tokio::select! {
            biased;
            found = Box::pin(self.open_or_claim(bucket, &request)) => match found {
                Ok(Some(run)) => return Source::Bucket(run),
                missed => missed.err(),
            },
            true = has_bytes, if is_raced => {
                let cause = if self.is_held_elsewhere(&request) { "holder" } else { "late" };
                note_bypass(request.bytes.end - request.bytes.start, if bucket.is_slow() { "slow" } else { cause });
                None
            }
        };
        if futures_util::poll!(pin!(has_asked.notified())).is_ready() {
            theirs.as_mut().await;
        }
        Source::Upstream(theirs.take_output(), failure)
    }

    fn is_held_elsewhere(&self, request: &Request<'_>) -> bool {
        self.blob.held_elsewhere.lock().contains(&(request.chunks.start / PART))
    }

    async fn head_start(&self, bucket: &Parts, request: &Request<'_>) {
        let began = Instant::now();
        sleep(HEAD_START).await;
        // Once the bucket has said that another replica has the part, it is that replica which is waited for.
        let longest = || match (self.is_held_elsewhere(request), request.is_urgent) {
            _ if bucket.is_slow() => Duration::ZERO,
            (true, true) => URGENT_HOLDER_WAIT,
            (true, false) => 2 * HOLDER_WAIT,
            (false, true) => Duration::ZERO,
            (false, false) => LONG_HEAD_START,
        };
        while began.elapsed() < longest() {
            sleep_until((began + longest()).min(Instant::now() + HEAD_START)).await;
        }
    }

    /// Returns `None` if the chunks must be fetched from the upstream.
    async fn open_or_claim(&self, bucket: &Parts, request: &Request<'_>) -> Result<Option<Run>, store::Error> {
        let (part, blob) = (request.chunks.start / PART, &self.blob);
        if self.has_claimed(part) {
            return Ok(None);
        }
        // The claim on a part that is likely to be missing also shows whether it is, which saves a read.
        let seems_missing = blob.seems_new.load(Relaxed) && !blob.uploaded.lock().contains(&part);
        if !request.is_bad && !seems_missing {
            match self.open(bucket, request).await {
                Ok(None) => {}
                opened => return opened,
            }
        }
        // A blob of one chunk costs less to fetch twice than to claim. It is uploaded once it is sealed.
        let is_claimed = request.is_bad || blob.id.chunks() > 1 || blob.seal.is_set();
        match is_claimed && self.claim(part, request.is_bad).await == Claim::Arrived {
            true => self.open(bucket, request).await,
            false => Ok(None),
        }
    }

    /// Opens the run, once it is known whether the blob has a seal to check it against.
    async fn open(&self, bucket: &Parts, request: &Request<'_>) -> Result<Option<Run>, store::Error> {
        let is_unsought = self.shares_seal() && !self.blob.seal.is_set() && !self.blob.has_sought_seal.load(Relaxed);
        let seal = OptionFuture::from((self.is_due_to_seek_seal() || is_unsought).then(|| self.seek_seal()));
        let run = Run::open(bucket, self, request.chunks.clone()).await?;
        if run.is_some() {
            seal.await;
        }
        Ok(run)
    }
}
