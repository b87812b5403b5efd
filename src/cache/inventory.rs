//! Lets operators count, drop and pin what the tiers hold of a blob.

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Cache, Error, blocking, chunk::chunk_at, parts::stored_parts};
use crate::{
    oci::{Digest, RegistryName},
    store::{BlobId, Piece},
};

const DELETIONS_AT_ONCE: usize = 16;

/// How many bytes of a blob each tier holds.
pub struct BytesHeld {
    pub on_disk: u64,
    /// `None` if there is no bucket.
    pub in_bucket: Option<u64>,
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

    pub async fn held(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<BytesHeld, Error> {
        let mut held = BytesHeld { on_disk: self.on_disk(upstream, digest, size).await, in_bucket: None };
        if let Some((bucket, id)) = self.bucket.as_ref().zip(BlobId::new(upstream, digest, size)) {
            let whole = stored_parts(bucket, &id).await?.into_iter().filter(|(_, stored)| stored.is_complete);
            held.in_bucket =
                Some(whole.flat_map(|(part, _)| id.chunks_of(part)).map(|index| id.length_of(index) as u64).sum());
        }
        Ok(held)
    }

    /// Drops a blob's chunks from this replica's memory and disk. Readers fetch again what they need.
    pub async fn drop_chunks(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<(), Error> {
        let Some(id) = BlobId::new(upstream, digest, size) else { return Ok(()) };
        self.empty(&self.blob(id).await?).await
    }

    /// Deletes a blob's parts from the bucket. Its bare copy stays, because nodes may hold signed URLs for that.
    pub async fn drop_parts(&self, upstream: &RegistryName, digest: Digest, size: u64) -> Result<(), Error> {
        let Some((bucket, id)) = self.bucket.as_ref().zip(BlobId::new(upstream, digest, size)) else {
            return Ok(());
        };
        self.blob(id.clone()).await?.uploaded.lock().clear();
        let mut parts = bucket.list(&id).await?;
        parts.retain(|object| matches!(object.piece, Piece::Part(_)));
        let deletions = stream::iter(parts).map(|part| async move { bucket.delete(&part.blob, part.piece).await });
        Ok(deletions.buffer_unordered(DELETIONS_AT_ONCE).try_collect().await?)
    }

    /// Replaces the set of pinned blobs, whose chunks are evicted from the disk last.
    pub fn pin(&self, blobs: impl IntoIterator<Item = (RegistryName, Digest)>) {
        *self.disk.pinned.lock() = blobs.into_iter().collect();
    }
}
