//! The bucket tier, which stores a blob as parts. A part is one object of eight chunks. Each chunk has an envelope with
//! its checksum, so any run of chunks can be read with one range request and verified.
//!
//! A part's object is also its lease. The first replica to write a short marker there fetches the part from the
//! upstream and uploads it. The other replicas wait for that, for a bounded time.

use std::{collections::HashMap, ops::Range, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{Instant, sleep, timeout},
};

use super::{CHUNK, Chunk, Error, RepoBlob, blob::Claim};
use crate::{
    base::tasks,
    record::envelope,
    store::{self, BlobId, Condition, Download, Parts, Piece},
    telemetry::metrics::{METRICS, label},
};

/// The number of chunks in a part, which the stored format fixes. That makes 8 MiB, the size that S3 serves best.
pub const PART: usize = 8;
/// The most downloads from the bucket at once. At the 90 MB/s that S3 gives a connection, they carry 90 Gbit/s.
pub const DOWNLOADS: usize = 128;
/// The most parts that are uploaded at once. Each is held in memory meanwhile.
pub const UPLOADS: usize = 12;
/// The most parts that can be claimed at once, and so how far uploads may fall behind the readers. A longer queue would
/// outlast the patience of the replicas that wait for it.
pub const CLAIMS: usize = 32;
/// The longest wait for a turn to claim a part. After it, the bucket is taken to be slower than the upstream, and the part
/// is uploaded later.
const UPLOAD_WAIT: Duration = Duration::from_secs(2);
/// How long to wait for another replica to upload a part that it has claimed. It normally needs well under a second.
pub const HOLDER_WAIT: Duration = Duration::from_secs(5);
const POLL: Range<Duration> = Duration::from_millis(40)..Duration::from_millis(250);

impl BlobId {
    pub fn parts(&self) -> usize {
        self.chunks().div_ceil(PART)
    }

    pub fn chunks_of(&self, part: usize) -> Range<usize> {
        part * PART..self.chunks().min((part + 1) * PART)
    }

    /// Returns the size of these chunks with their envelopes. A marker is shorter than any part, so size tells them
    /// apart.
    pub fn stored_size(&self, chunks: Range<usize>) -> u64 {
        chunks.map(|index| (envelope::HEADER + self.length_of(index)) as u64).sum()
    }
}

pub fn note_bypass(bytes: u64, cause: &'static str) {
    METRICS.bucket_bypassed.add(bytes, &[label("cause", cause)]);
}

/// What the bucket has for one part.
pub struct StoredPart {
    pub object: store::ListedPiece,
    /// False for a marker, which only claims the part.
    pub is_complete: bool,
}

/// Lists the parts of a blob for which the bucket has an object.
pub async fn stored_parts(bucket: &Parts, id: &BlobId) -> Result<HashMap<usize, StoredPart>, Error> {
    let describe = |object: store::ListedPiece| match object.piece {
        Piece::Part(part) if part < id.parts() => {
            Some((part, StoredPart { is_complete: object.size == id.stored_size(id.chunks_of(part)), object }))
        }
        _ => None,
    };
    Ok(bucket.list(id).await?.into_iter().filter_map(describe).collect())
}

/// Chunks on their way from the bucket.
pub struct Run {
    id: BlobId,
    chunks: Range<usize>,
    download: Download,
    _turn: Option<OwnedSemaphorePermit>,
}

impl Run {
    /// Starts to download `chunks`, which must lie in one part. Returns `None` if the bucket lacks that part.
    pub async fn open(bucket: &Parts, source: &RepoBlob, chunks: Range<usize>) -> Result<Option<Self>, store::Error> {
        let (id, turn) = (&source.blob.id, source.cache.downloads.clone().acquire_owned().await.ok());
        let (part, start) = (chunks.start / PART, (chunks.start % PART) as u64 * (CHUNK + envelope::HEADER as u64));
        let download = bucket.open(id, part, start..start + id.stored_size(chunks.clone())).await?;
        if download.is_some() {
            source.blob.held_elsewhere.lock().insert(part);
        }
        let download = download.filter(|download| download.version.size == id.stored_size(id.chunks_of(part)));
        Ok(download.map(|download| Self { id: id.clone(), chunks, download, _turn: turn }))
    }

    pub async fn next(&mut self) -> Result<Option<(usize, Chunk)>, store::Error> {
        let Some(index) = self.chunks.next() else {
            // Reading the body to its end lets the connection be reused.
            let _ = self.download.take(1).await;
            return Ok(None);
        };
        let checksum = envelope::checksum(&self.download.take(envelope::HEADER).await?)?;
        let chunk = Chunk::new(self.download.take(self.id.length_of(index)).await?);
        if chunk.checksum == checksum { Ok(Some((index, chunk))) } else { Err(store::Error::Damaged) }
    }
}

impl RepoBlob {
    pub(super) fn bucket(&self) -> Option<&Parts> {
        self.cache.bucket.as_ref().filter(|_| !self.generated)
    }

    pub(super) fn has_claimed(&self, part: usize) -> bool {
        self.blob.claimed.lock().contains(&part)
    }

    /// Decides which replica fetches a part that the bucket lacks, or that is damaged there if `is_bad` is set.
    pub(super) async fn claim(&self, part: usize, is_bad: bool) -> Claim {
        if self.has_claimed(part) {
            return Claim::Ours;
        }
        self.blob.claims.join(part, self.clone().contend(part, is_bad)).await
    }

    async fn contend(self, part: usize, is_bad: bool) -> Claim {
        let Some(bucket) = self.bucket().cloned() else { return Claim::Ours };
        let (id, started) = (&self.blob.id, Instant::now());
        let (mut holder, mut pause) = (None::<String>, POLL.start);
        loop {
            let is_overdue = started.elapsed() > HOLDER_WAIT;
            if holder.is_none() || is_overdue {
                let size = id.stored_size(id.chunks_of(part));
                let Some(turn) = self.cache.turn_to_claim(&bucket).await else {
                    note_bypass(size, "uploads");
                    return Claim::Ours;
                };
                let condition = holder
                    .as_deref()
                    .map_or(if is_bad { Condition::Always } else { Condition::Absent }, Condition::Unchanged);
                match bucket.put(id, part, vec![store::nonce().into()], condition).await {
                    Ok(true) => {
                        holder.inspect(|_| note_bypass(size, "holder"));
                        tasks::start_job("the upload of a part", Claimed::new(self, part, turn).upload(bucket));
                        return Claim::Ours;
                    }
                    Ok(false) if started.elapsed() < HOLDER_WAIT * 3 / 2 => {
                        self.blob.seems_new.store(false, Relaxed);
                        self.blob.held_elsewhere.lock().insert(part);
                    }
                    _ => return Claim::Ours,
                }
            }
            let seen = match bucket.head(id, part).await {
                Ok(Some(found)) if found.size == id.stored_size(id.chunks_of(part)) => return Claim::Arrived,
                Ok(found) => found.map(|marker| marker.etag),
                Err(_) => return Claim::Ours,
            };
            // If another replica has just taken the claim over, it gets the rest of the waiting time.
            holder = if is_overdue && seen.is_some() { holder.or(seen) } else { seen };
            sleep(pause).await;
            pause = POLL.end.min(pause * 3 / 2);
        }
    }

    /// Uploads a part. This replica must have claimed it, or must already hold its chunks.
    pub(super) async fn upload(&self, bucket: &Parts, part: usize, when: Condition<'_>) -> Result<(), Error> {
        let chunks = self.whole_chunks(self.blob.id.chunks_of(part)).await?;
        let framed: Vec<Bytes> =
            chunks.into_iter().flat_map(|chunk| [envelope::header(&chunk.checksum), chunk.bytes]).collect();
        if bucket.put(&self.blob.id, part, framed, when).await? {
            self.blob.uploaded.lock().insert(part);
        }
        if self.blob.is_discarded() { Err(Error::WrongDigest) } else { Ok(()) }
    }
}

/// A part that this replica is fetching for the region. Dropping it ends the claim.
struct Claimed {
    source: RepoBlob,
    part: usize,
    _turn: OwnedSemaphorePermit,
}

impl Claimed {
    fn new(source: RepoBlob, part: usize, turn: OwnedSemaphorePermit) -> Self {
        source.blob.claimed.lock().insert(part);
        source.blob.held_elsewhere.lock().remove(&part);
        Self { source, part, _turn: turn }
    }

    async fn upload(self, bucket: Parts) {
        let _turn = self.source.cache.uploads.acquire().await;
        if self.source.upload(&bucket, self.part, Condition::Always).await.is_err() {
            let _ = bucket.delete(&self.source.blob.id, Piece::Part(self.part)).await;
        }
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        self.source.blob.claimed.lock().remove(&self.part);
    }
}

impl super::Cache {
    async fn turn_to_claim(&self, bucket: &Parts) -> Option<OwnedSemaphorePermit> {
        let is_lagging = self.lagged_at.lock().is_some_and(|at| at.elapsed() < HOLDER_WAIT);
        if !bucket.takes_writes() || is_lagging {
            return self.claims.clone().try_acquire_owned().ok().filter(|_| bucket.takes_writes());
        }
        let turn = timeout(UPLOAD_WAIT, self.claims.clone().acquire_owned()).await;
        turn.inspect_err(|_| *self.lagged_at.lock() = Some(Instant::now())).ok()?.ok()
    }
}
