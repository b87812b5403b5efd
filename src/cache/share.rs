//! A blob as a whole, across the tiers: what they hold of it, filling them, keeping it young, and dropping it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use super::{
    Cache, Error, Linked, Priority,
    blob::{BlobId, chunk_at},
    blocking,
    parts::PART,
};
use crate::{
    oci::{Digest, RegistryName},
    store::{Bucket, Entry},
};

/// About what a reader has in flight.
const AT_ONCE: usize = 4;
const SEEK_SEAL_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
enum Effort {
    /// Only what this replica holds.
    Local,
    /// Whatever is missing is fetched.
    Complete,
}

/// Bytes of a blob.
pub struct Held {
    pub on_disk: u64,
    pub in_bucket: Option<u64>,
}

/// The parts that the bucket has an object for, and whether that is the whole part and not a marker.
async fn listed(bucket: &Bucket, id: &BlobId) -> Result<HashMap<usize, (Entry, bool)>, Error> {
    let described = |entry: Entry| {
        let part = entry.path.rsplit('/').next()?.parse().ok().filter(|&part| part < id.chunks().div_ceil(PART))?;
        let is_whole = entry.size == id.stored_size(id.chunks_of(part));
        Some((part, (entry, is_whole)))
    };
    Ok(bucket.list(&id.parts_folder()).await?.into_iter().filter_map(described).collect())
}

impl Linked {
    /// In the background, from what this replica holds.
    pub(super) fn share_later(&self) {
        let linked = self.clone();
        tokio::spawn(async move { linked.share(Effort::Local).await });
    }

    /// Brings the bucket's copy up to date: missing parts are uploaded, and old ones renewed.
    async fn share(&self, effort: Effort) -> Result<(), Error> {
        let Some(bucket) = self.bucket() else { return Ok(()) };
        let (id, listed) = (&self.blob.id, &listed(bucket, &self.blob.id).await?);
        let one = |part: usize| async move {
            let is_here = id
                .chunks_of(part)
                .all(|index| self.blob.file.contains(index) || self.cache.memory.contains(&self.blob, index));
            match listed.get(&part) {
                Some((entry, true)) if entry.modified.age() > self.cache.renew_after => {
                    Ok(bucket.renew(&entry.path, entry.size).await?)
                }
                Some((_, true)) => Ok(()),
                Some((marker, _)) if effort == Effort::Local && marker.modified.age().as_secs() < 60 => Ok(()),
                _ if is_here || effort == Effort::Complete => self.upload(bucket, part).await,
                _ => Ok(()),
            }
        };
        stream::iter(0..id.chunks().div_ceil(PART)).map(one).buffer_unordered(AT_ONCE).try_collect().await
    }

    /// Returns once the blob is checked and any replica can serve it without the upstream.
    pub async fn warm(&self) -> Result<(), Error> {
        let is_placed = async || match self.bucket() {
            Some(bucket) => Ok::<_, Error>(
                listed(bucket, &self.blob.id).await?.values().filter(|(_, is_whole)| *is_whole).count()
                    == self.blob.id.chunks().div_ceil(PART),
            ),
            None => Ok(self.blob.file.is_complete()),
        };
        self.learn_seal().await;
        if self.size() > 0 && (!self.blob.seal.is_set() || !is_placed().await?) {
            let mut reader = self.clone().read(0..self.size(), Priority::Background);
            while reader.next().await?.is_some() {}
            self.cache.disk.flush().await;
        }
        self.share(Effort::Complete).await?;
        self.share_records().await
    }

    /// Its link and its seal.
    pub async fn share_records(&self) -> Result<(), Error> {
        if self.bucket().is_some() {
            self.put_link().await?;
            self.cache.store.share(&self.blob.id.seal_key()).await?;
        }
        Ok(())
    }

    /// True at most once in a while.
    pub(super) fn is_due_to_seek_seal(&self) -> bool {
        if self.blob.seal.is_set() || self.bucket().is_none() {
            return false;
        }
        let mut sought_at = self.blob.seal_sought_at.lock();
        let is_due = sought_at.elapsed() > SEEK_SEAL_EVERY;
        if is_due {
            *sought_at = Instant::now();
        }
        is_due
    }

    /// Takes the seal that another replica may have made.
    pub(super) async fn learn_seal(&self) {
        if !self.blob.seal.is_set()
            && self.bucket().is_some()
            && let Some(stored) = self.cache.store.recall(&self.blob.id.seal_key()).await
        {
            self.blob.seal.adopt(&self.blob.id, &stored);
        }
    }

    /// A signed URL of a bare copy in the bucket. If there is none yet, it is made for the next time.
    pub async fn bucket_url(&self, lasts: Duration) -> Option<String> {
        let (bucket, path) = (self.bucket()?.clone(), whole_path(&self.blob.id));
        let found =
            bucket.list(&path).await.ok()?.into_iter().find(|entry| entry.path == path && entry.size == self.size());
        if found.as_ref().is_none_or(|entry| entry.modified.age() > self.cache.renew_after) {
            drop(self.cache.copies.join(self.blob.id.clone(), self.clone().copy_whole(bucket.clone())));
        }
        bucket.signed_url(&found?.path, lasts).await.ok()
    }

    async fn copy_whole(self, bucket: Arc<Bucket>) {
        let (path, size) = (whole_path(&self.blob.id), self.size());
        let Some(_lease) = self.cache.store.contend(&path).try_to_hold().await else { return };
        let length = (size / 9000).max(16 << 20) as usize;
        let parts = stream::try_unfold(self.clone().read(0..size, Priority::Background), |mut reader| async move {
            let mut part = Vec::new();
            while part.len() < length
                && let Some(piece) = reader.next().await?
            {
                part.extend_from_slice(&piece);
            }
            Ok::<_, Error>((!part.is_empty()).then(|| (Bytes::from(part), reader)))
        });
        let _ = bucket.put_in_parts(&path, parts).await;
    }
}

fn whole_path(id: &BlobId) -> String {
    format!("{}whole", id.parts_folder())
}

impl Cache {
    pub async fn on_disk(&self, upstream: &RegistryName, digest: Digest, size: u64) -> u64 {
        let Some(id) = BlobId::new(upstream, digest, size) else { return 0 };
        let disk = self.disk.clone();
        blocking(move || disk.file(&id).chunks().map(|(index, _)| id.length_of(index) as u64).sum()).await.unwrap_or(0)
    }

    /// For each of `cells` equal stretches of a blob, whether the disk has all of it.
    pub async fn map_of(&self, upstream: &RegistryName, digest: Digest, size: u64, cells: u64) -> Vec<bool> {
        let Some(id) = BlobId::new(upstream, digest, size).filter(|_| size > 0) else { return Vec::new() };
        let disk = self.disk.clone();
        let chunks = move |cell| chunk_at(cell * size / cells)..=chunk_at(((cell + 1) * size - 1) / cells);
        let map = move || {
            let file = disk.file(&id);
            (0..cells).map(|cell| chunks(cell).all(|index| file.contains(index))).collect()
        };
        blocking(map).await.unwrap_or_default()
    }

    pub async fn held(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<Held, Error> {
        let mut held = Held { on_disk: self.on_disk(upstream, digest, size).await, in_bucket: None };
        if let Some((bucket, id)) = self.store.bucket.as_ref().zip(BlobId::new(upstream, digest, size)) {
            let whole = listed(bucket, &id).await?.into_iter().filter(|(_, (_, is_whole))| *is_whole);
            held.in_bucket =
                Some(whole.flat_map(|(part, _)| id.chunks_of(part)).map(|index| id.length_of(index) as u64).sum());
        }
        Ok(held)
    }

    /// From this replica's tiers. Readers fetch what they need again.
    pub async fn drop_chunks(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<(), Error> {
        let Some(id) = BlobId::new(upstream, digest, size) else { return Ok(()) };
        self.empty(&self.blob(id).await?).await
    }

    pub async fn drop_parts(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<(), Error> {
        let Some((bucket, id)) = self.store.bucket.as_ref().zip(BlobId::new(upstream, digest, size)) else {
            return Ok(());
        };
        let deletions = stream::iter(bucket.list(&id.parts_folder()).await?)
            .map(|entry| async move { bucket.delete(&entry.path).await });
        Ok(deletions.buffer_unordered(4 * AT_ONCE).try_collect().await?)
    }

    /// The chunks of these blobs leave the disk last.
    pub fn pin(&self, blobs: impl IntoIterator<Item = (RegistryName, Digest)>) {
        *self.disk.pinned.lock() = blobs.into_iter().collect();
    }
}
