//! Keeps the region's copy of a blob complete: its parts, its link and its seal.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{
    Error, Priority, RepoBlob, Wanted,
    parts::{StoredPart, stored_parts},
};
use crate::{
    base::{flight::Flight, tasks},
    store::Condition,
};

/// The number of parts that are uploaded at once, which is about what a reader has in flight.
const AT_ONCE: usize = 4;
const SEEK_SEAL_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Effort {
    /// Upload only the parts that this replica holds.
    Local,
    /// Upload every part, and fetch those that this replica lacks.
    Complete,
}

impl RepoBlob {
    /// Uploads, in the background, the parts that this replica holds and the bucket lacks.
    pub(super) fn upload_later(&self) {
        let source = self.clone();
        tasks::start_job("the upload of a blob", async move { source.update_bucket(Effort::Local).await });
    }

    /// Stores the seal that has just been made, and uploads in the background what the bucket may still lack.
    pub(super) async fn share_sealed(&self, seal: Bytes) {
        let (store, key, blob) = (&self.cache.store, self.blob.id.seal_key(), &self.blob);
        match self.shares_seal() {
            true => store.put_best_effort(&key, seal).await,
            false => store.put_own_best_effort(&key, seal).await,
        }
        let Some(bucket) = self.bucket().cloned().filter(|_| blob.seems_new.load(Relaxed)) else {
            return self.upload_later();
        };
        // No listing is needed, because the bucket has only the parts that this replica has uploaded or claimed.
        let is_lacking = |part: &usize| !self.has_claimed(*part) && !blob.uploaded.lock().contains(part);
        match Vec::from_iter((0..blob.id.parts()).filter(is_lacking))[..] {
            [] => {}
            [only] => {
                let source = self.clone();
                tasks::start_job("the upload of a part", async move {
                    source.upload(&bucket, only, Condition::Absent).await
                });
            }
            _ => self.upload_later(),
        }
    }

    /// Uploads the parts that the bucket lacks, and renews those that are old.
    async fn update_bucket(&self, effort: Effort) -> Result<(), Error> {
        let Some(bucket) = self.bucket() else { return Ok(()) };
        let (id, stored) = (&self.blob.id, &stored_parts(bucket, &self.blob.id).await?);
        let one = |part: usize| async move {
            let is_here = id
                .chunks_of(part)
                .all(|index| self.blob.file.contains(index) || self.cache.memory.contains(&self.blob, index));
            match stored.get(&part) {
                Some(StoredPart { object, is_complete: true }) if object.modified.age() > self.cache.renew_after => {
                    Ok(bucket.renew(object).await?)
                }
                Some(StoredPart { is_complete: true, .. }) => Ok(()),
                _ if effort == Effort::Local && self.has_claimed(part) => Ok(()),
                Some(marker) if effort == Effort::Local && marker.object.modified.age().as_secs() < 60 => Ok(()),
                _ if is_here || effort == Effort::Complete => self.upload(bucket, part, Condition::Always).await,
                _ => Ok(()),
            }
        };
        stream::iter(0..id.parts()).map(one).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Returns once the blob is checked and any replica can serve it without the upstream. That includes its gzip copy,
    /// if it has one.
    pub async fn warm(&self) -> Result<(), Error> {
        self.warm_alone().await?;
        match self.known_copy(Wanted::Size).await? {
            Some(copy) => copy.warm_alone().await,
            None => Ok(()),
        }
    }

    pub(super) async fn warm_alone(&self) -> Result<(), Error> {
        let is_placed = async || match self.bucket() {
            Some(bucket) => Ok::<_, Error>(
                stored_parts(bucket, &self.blob.id).await?.values().filter(|part| part.is_complete).count()
                    == self.blob.id.parts(),
            ),
            None => Ok(self.blob.file.is_complete()),
        };
        if !self.blob.seal.is_set() && self.shares_seal() {
            self.seek_seal().await;
        }
        if self.size() > 0 && (!self.blob.seal.is_set() || !is_placed().await?) {
            let mut reader = self.clone().read(0..self.size(), Priority::Background);
            while reader.next().await?.is_some() {}
            self.cache.disk.flush().await;
        }
        self.update_bucket(Effort::Complete).await?;
        self.copy_records_to_bucket().await
    }

    /// Copies the blob's link and its seal to the bucket.
    pub async fn copy_records_to_bucket(&self) -> Result<(), Error> {
        if self.bucket().is_some() {
            self.put_link().await?;
            let (store, key) = (&self.cache.store, self.blob.id.seal_key());
            // The folder may have failed to take the seal, or may be about to.
            if self.shares_seal()
                && !store.copy_to_bucket(&key).await?
                && let Some(seal) = self.blob.seal.record()
            {
                store.put(&key, seal).await?;
            }
        }
        Ok(())
    }

    /// Whether the seal is kept in the bucket. A blob of one chunk is hashed in less time than its seal could be fetched,
    /// and so is a generated one, which clients read whole.
    pub(super) fn shares_seal(&self) -> bool {
        self.bucket().is_some() && self.blob.id.chunks() > 1
    }

    /// Returns whether to look in the bucket for a missing seal now. It is true at most once in `SEEK_SEAL_EVERY`.
    pub(super) fn is_due_to_seek_seal(&self) -> bool {
        if self.blob.seal.is_set() || !self.shares_seal() {
            return false;
        }
        let mut sought_at = self.blob.seal_sought_at.lock();
        // A blob that is new to the bucket is looked at only once another replica could have sealed it.
        if self.blob.seems_new.load(Relaxed) {
            sought_at.get_or_insert_with(Instant::now);
        }
        let is_due = sought_at.is_none_or(|at| at.elapsed() > SEEK_SEAL_EVERY);
        if is_due {
            *sought_at = Some(Instant::now());
        }
        is_due
    }

    /// Starts to look for the seal that another replica may have made, or joins that search.
    pub(super) fn seek_seal(&self) -> Flight<()> {
        let (store, blob) = (self.cache.store.clone(), self.blob.clone());
        self.blob.seal_search.join((), async move {
            let stored = store.get_or_miss(&blob.id.seal_key()).await;
            stored.inspect(|stored| blob.seal.adopt(stored));
            blob.has_sought_seal.store(true, Relaxed);
        })
    }
}
