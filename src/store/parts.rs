//! The objects in which the bucket holds blobs. The cache decides what is in them; this module only names them.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::Stream;

use super::{Bucket, Condition, Download, Error, Store, Version, bucket::joined};
use crate::{
    base::clock::Timestamp,
    oci::{Digest, RegistryName},
};

const ROOT: &str = "chunks/v1/";

/// Names a blob in every tier. The size is included so that a wrong size, which only the seal reveals, cannot spoil
/// the chunks that were stored under the right one.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlobId {
    pub upstream: RegistryName,
    pub digest: Digest,
    pub size: u64,
}

/// One of a blob's objects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Piece {
    Part(usize),
    /// A bare copy of the whole blob, to which nodes can be redirected.
    Whole,
    /// The mark that no more URLs may be signed for the bare copy. Its name begins as the copy's does, so one listing
    /// finds both.
    Retired,
}

pub struct ListedPiece {
    pub blob: BlobId,
    pub piece: Piece,
    pub size: u64,
    pub modified: Timestamp,
}

impl BlobId {
    /// Reads the two components of the `Display` form, as found in a listing of the folder or the bucket.
    pub fn from_names(upstream: &str, name: &str) -> Option<Self> {
        let (digest, size) = name.rsplit_once('-')?;
        Some(Self { upstream: upstream.parse().ok()?, digest: Digest::from_dashed(digest)?, size: size.parse().ok()? })
    }

    /// The digest comes early in the path, which spreads the load over S3's partitions.
    pub(super) fn path(&self, piece: Piece) -> String {
        match piece {
            Piece::Part(part) => format!("{ROOT}{self}/{part}"),
            Piece::Whole => format!("{ROOT}{self}/whole"),
            Piece::Retired => format!("{ROOT}{self}/whole-retired"),
        }
    }
}

impl fmt::Display for BlobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}-{}", self.upstream, self.digest.dashed(), self.size)
    }
}

#[derive(Clone)]
pub struct Parts(Arc<Bucket>);

impl Store {
    /// Returns `None` if there is no bucket.
    pub fn parts(&self) -> Option<Parts> {
        self.bucket.clone().map(Parts)
    }
}

impl Parts {
    /// False while writes are paused after failures.
    pub fn takes_writes(&self) -> bool {
        self.0.takes_writes()
    }

    pub fn is_slow(&self) -> bool {
        self.0.latency.is_slow()
    }

    pub async fn open(&self, blob: &BlobId, part: usize, range: Range<u64>) -> Result<Option<Download>, Error> {
        self.0.open(&blob.path(Piece::Part(part)), Some(range)).await
    }

    pub async fn head(&self, blob: &BlobId, part: usize) -> Result<Option<Version>, Error> {
        self.0.head(&blob.path(Piece::Part(part))).await
    }

    /// Returns whether the condition held.
    pub async fn put(&self, blob: &BlobId, part: usize, body: Vec<Bytes>, when: Condition<'_>) -> Result<bool, Error> {
        Ok(self.0.put(&blob.path(Piece::Part(part)), joined(body), when).await?.is_some())
    }

    /// Makes an object new again, so that a lifecycle rule does not expire it.
    pub async fn renew(&self, object: &ListedPiece) -> Result<(), Error> {
        self.0.renew(&object.blob.path(object.piece), object.size).await
    }

    pub async fn delete(&self, blob: &BlobId, piece: Piece) -> Result<(), Error> {
        self.0.delete(&blob.path(piece)).await
    }

    pub async fn put_whole<E: From<Error>>(
        &self,
        blob: &BlobId,
        pieces: impl Stream<Item = Result<Bytes, E>>,
    ) -> Result<(), E> {
        self.0.put_multipart(&blob.path(Piece::Whole), pieces).await
    }

    /// Lists the bare copy, and the mark that it is retired.
    pub async fn list_whole(&self, blob: &BlobId) -> Result<Vec<ListedPiece>, Error> {
        self.list_under(&blob.path(Piece::Whole)).await
    }

    pub async fn retire_whole(&self, blob: &BlobId) -> Result<(), Error> {
        self.0.put(&blob.path(Piece::Retired), Bytes::from_static(b"retired"), Condition::Always).await.map(drop)
    }

    pub async fn sign_whole(&self, blob: &BlobId, lasts: Duration) -> Result<String, Error> {
        self.0.signed_url(&blob.path(Piece::Whole), lasts).await
    }

    pub async fn list(&self, blob: &BlobId) -> Result<Vec<ListedPiece>, Error> {
        self.list_under(&format!("{ROOT}{blob}/")).await
    }

    pub async fn list_all(&self) -> Result<Vec<ListedPiece>, Error> {
        self.list_under(ROOT).await
    }

    async fn list_under(&self, prefix: &str) -> Result<Vec<ListedPiece>, Error> {
        let listed = self.0.list(prefix).await?.into_iter().filter_map(|entry| {
            let [upstream, name, piece] = entry.path.strip_prefix(ROOT)?.split('/').collect::<Vec<_>>()[..] else {
                return None;
            };
            let piece = match piece {
                "whole" => Piece::Whole,
                "whole-retired" => Piece::Retired,
                part => Piece::Part(part.parse().ok()?),
            };
            Some(ListedPiece {
                blob: BlobId::from_names(upstream, name)?,
                piece,
                size: entry.size,
                modified: entry.modified,
            })
        });
        Ok(listed.collect())
    }
}
