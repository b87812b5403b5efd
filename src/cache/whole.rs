//! Keeps the bare copies of blobs in the bucket, to which nodes are redirected.
//!
//! A node whose signed URL has expired asks for another, but a 404 fails its container's read. So a copy must outlast
//! every URL that was signed for it. A purge therefore only marks the copy as retired. No replica signs for it from then
//! on, and it is deleted once the last URL has expired. Nor is a URL signed for a copy so old that retention or a
//! lifecycle rule could delete it first.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;

use super::{Cache, Error, Priority, RepoBlob};
use crate::{
    config::Config,
    oci::{Digest, RegistryName},
    store::{BlobId, Key, ListedPiece, Parts, Piece, Work},
};

/// The clocks of a replica and of the bucket may differ by this much.
const SKEW: Duration = Duration::from_secs(300);

pub struct Lifetimes {
    /// Only a purge deletes a copy before it has this age. It is made again at half of it.
    copy: Duration,
    pub url: Duration,
}

impl From<&Config> for Lifetimes {
    fn from(config: &Config) -> Self {
        let copy = config.retention.min(config.bucket_renew_after.saturating_mul(2));
        Self { copy, url: config.redirect_ttl.min(copy / 4) }
    }
}

/// What the bucket has of a blob's bare copy.
enum BareCopy {
    Absent,
    /// The copy has this age.
    Kept(Duration),
    /// The copy was retired this long ago.
    Retired(Duration),
}

async fn state_of(bucket: &Parts, id: &BlobId) -> Result<BareCopy, Error> {
    let listed = bucket.list_whole(id).await?;
    let age = |object: &ListedPiece| object.modified.age();
    let retired = listed.iter().find(|object| object.piece == Piece::Retired).map(age).map(BareCopy::Retired);
    let kept = listed.iter().find(|object| object.piece == Piece::Whole && object.size == id.size).map(age);
    Ok(retired.or(kept.map(BareCopy::Kept)).unwrap_or(BareCopy::Absent))
}

impl Cache {
    /// How long a retired copy is kept.
    pub fn retirement(&self) -> Duration {
        self.lifetimes.url + self.lifetimes.url.min(SKEW)
    }

    /// Stops the signing of URLs for a blob's bare copy, on every replica.
    pub async fn retire_whole(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<(), Error> {
        if let Some((bucket, id)) = self.bucket.as_ref().zip(BlobId::new(upstream, digest, size))
            && let BareCopy::Kept(_) = state_of(bucket, &id).await?
        {
            bucket.retire_whole(&id).await?;
        }
        Ok(())
    }

    /// Deletes a blob's bare copy if it is retired. Returns false if it must be kept for longer.
    pub async fn delete_retired(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<bool, Error> {
        let Some((bucket, id)) = self.bucket.as_ref().zip(BlobId::new(upstream, digest, size)) else { return Ok(true) };
        let BareCopy::Retired(since) = state_of(bucket, &id).await? else { return Ok(true) };
        if since < self.retirement() {
            return Ok(false);
        }
        // Another replica may have deleted the copy and made a new one since the listing.
        let _lease = self.store.contend(Work::WholeCopy(&id)).wait_to_hold().await;
        if matches!(state_of(bucket, &id).await?, BareCopy::Retired(since) if since >= self.retirement()) {
            bucket.delete(&id, Piece::Whole).await?;
            bucket.delete(&id, Piece::Retired).await?;
        }
        Ok(true)
    }

    fn is_due_for_copy(&self, state: &BareCopy) -> bool {
        match *state {
            BareCopy::Absent => true,
            BareCopy::Kept(age) => age > self.lifetimes.copy / 2,
            BareCopy::Retired(since) => since >= self.retirement(),
        }
    }
}

impl RepoBlob {
    /// Returns a signed URL for the blob's bare copy in the bucket. If there is no copy yet, it starts to make one for
    /// later requests.
    pub async fn bucket_url(&self) -> Option<String> {
        // A generated blob is bare in the bucket already. An agent that misses it there asks the proxy again.
        if self.generated {
            let key = Key::Generated(self.blob.id.upstream.clone(), self.digest());
            return self.cache.store.sign_object(&key, self.cache.lifetimes.url).await;
        }
        let (bucket, id, Lifetimes { copy, url }) = (self.bucket()?, &self.blob.id, &self.cache.lifetimes);
        let state = state_of(bucket, id).await.ok()?;
        if self.cache.is_due_for_copy(&state) {
            drop(self.cache.whole_uploads.join(id.clone(), self.clone().copy_whole(bucket.clone())));
        }
        match state {
            BareCopy::Kept(age) if age + *url < *copy => bucket.sign_whole(id, *url).await.ok(),
            _ => None,
        }
    }

    async fn copy_whole(self, bucket: Parts) -> Result<(), Error> {
        let (id, size) = (&self.blob.id, self.size());
        self.cache.delete_retired(&id.upstream, id.digest, size).await?;
        let _lease = self.cache.store.contend(Work::WholeCopy(id)).wait_to_hold().await;
        if !self.cache.is_due_for_copy(&state_of(&bucket, id).await?) {
            return Ok(());
        }
        // S3 takes an object in at most 10,000 pieces.
        let length = (size / 9000).max(16 << 20) as usize;
        let pieces = stream::try_unfold(self.clone().read(0..size, Priority::Background), |mut reader| async move {
            let mut piece = Vec::new();
            while piece.len() < length
                && let Some(bytes) = reader.next().await?
            {
                piece.extend_from_slice(&bytes);
            }
            Ok::<_, Error>((!piece.is_empty()).then(|| (Bytes::from(piece), reader)))
        });
        Box::pin(bucket.put_whole(id, pieces)).await
    }
}
