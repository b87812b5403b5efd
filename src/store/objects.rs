//! Stores objects, which are large and have no envelope. They are written to the folder, and copied to the bucket
//! before they are announced.

use std::{io, ops::Range, time::Duration};

use aws_sdk_s3::primitives::ByteStream;
use bytes::Bytes;

use super::{Condition, Error, Key, Store, in_bucket};
use crate::oci::Digest;

impl Store {
    /// Writes an object to the folder, or straight to the bucket if the folder cannot take it.
    pub async fn put_object(&self, key: &Key, pieces: Vec<Bytes>) -> Result<(), Error> {
        let own = pieces.clone();
        if self.seems_new(key).await {
            self.fresh.note_made(key);
        }
        match (self.in_folder(key, move |folder, key| folder.write(key, &own, true)).await, &self.bucket) {
            (Err(_), Some(bucket)) => bucket.put(&in_bucket(key), pieces.concat(), Condition::Always).await.map(drop),
            (written, _) => written,
        }
    }

    pub(super) async fn own_size(&self, key: &Key) -> Result<Option<u64>, Error> {
        self.in_folder(key, |folder, key| folder.size_of(key)).await
    }

    pub async fn has_object(&self, key: &Key, size: u64) -> Result<bool, Error> {
        match (self.own_size(key).await, &self.bucket) {
            (Ok(Some(own)), _) if own == size => Ok(true),
            (_, Some(bucket)) => Ok(bucket.head(&in_bucket(key)).await?.is_some_and(|found| found.size == size)),
            (own, None) => own.map(|_| false),
        }
    }

    pub async fn read_object(&self, key: &Key, range: Range<u64>) -> Result<Bytes, Error> {
        let (wanted, length) = (range.clone(), (range.end - range.start) as usize);
        let own = self.in_folder(key, |folder, key| folder.read_range(key, wanted)).await;
        // A file that is too short must fail, so that it is repaired.
        let is_short = matches!(&own, Err(Error::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof);
        let (Err(_), Some(bucket), false) = (&own, &self.bucket, is_short) else { return own };
        let missing = || Error::from(io::Error::from(io::ErrorKind::NotFound));
        let bytes = bucket.open(&in_bucket(key), Some(range)).await?.ok_or_else(missing)?.take(length).await?;
        if bytes.len() == length { Ok(bytes) } else { Err(Error::Damaged) }
    }

    /// Returns a signed URL for the bucket's copy of an object.
    pub async fn sign_object(&self, key: &Key, lasts: Duration) -> Option<String> {
        self.bucket.as_ref()?.signed_url(&in_bucket(key), lasts).await.ok()
    }

    /// Removes each copy of an object that does not match its digest.
    pub async fn drop_damaged(&self, key: &Key, digest: Digest) -> Result<(), Error> {
        self.fresh.forget(key);
        self.in_folder(key, move |folder, key| match folder.read(key)? {
            Some(own) if !digest.matches(&own) => folder.remove(key),
            _ => Ok(()),
        })
        .await?;
        let Some(bucket) = &self.bucket else { return Ok(()) };
        let Some(mut download) = bucket.open(&in_bucket(key), None).await? else { return Ok(()) };
        let mut hasher = digest.hasher();
        while let Some(piece) = Some(download.take(1 << 20).await?).filter(|piece| !piece.is_empty()) {
            hasher.update(&piece);
        }
        if hasher.finish() == digest { Ok(()) } else { bucket.delete(&in_bucket(key)).await }
    }

    /// Makes sure that every replica can read a record or an object that never changes. Returns false if neither the
    /// folder nor the bucket has it.
    pub async fn copy_to_bucket(&self, key: &Key) -> Result<bool, Error> {
        let own = self.own_size(key).await.ok().flatten();
        let Some(bucket) = &self.bucket else { return Ok(own.is_some()) };
        if self.fresh.is_shared(key, None).await {
            return Ok(true);
        }
        let file = async || ByteStream::from_path(self.folder.path(key)).await.map_err(io::Error::other);
        if own.is_some()
            && self.fresh.is_unshared(key)
            && bucket.put(&in_bucket(key), file().await?, Condition::Absent).await?.is_some()
        {
            self.fresh.note_upload(key, None, async { true });
            return Ok(true);
        }
        let theirs = bucket.head(&in_bucket(key)).await?.map(|found| found.size);
        // Of two copies that differ in size, the shorter has been cut off.
        if own > theirs {
            if theirs.is_some() {
                bucket.refuse_newer(&in_bucket(key)).await?;
            }
            bucket.put(&in_bucket(key), file().await?, Condition::Always).await?;
        }
        if self.fresh.is_unshared(key) {
            self.fresh.forget(key);
        }
        Ok(own.or(theirs).is_some())
    }
}
