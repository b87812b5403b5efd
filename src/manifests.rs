//! Finds the manifest that a digest or a tag names, and the images that a manifest lists.
//!
//! A manifest is kept for each repository that gave it. Its record is its media type, a newline, and its bytes.

mod images;
mod tag_checks;
mod tags;

use std::sync::Arc;

use bytes::Bytes;

pub use self::{
    images::{Images, PlatformImage, config_of},
    tags::{Resolved, STALE, Tags},
};
use crate::{
    base::{
        fault::{Classify, Fault},
        flight::Flights,
        lru::Lru,
    },
    cache,
    oci::{Digest, Manifest, Reference, RepositoryId},
    soci,
    store::{self, Key, Store, unless_unknown},
    upstream::{self, Remote},
};

/// This holds several thousand manifests.
const MEMORY_FOR_MANIFESTS: u64 = 16 << 20;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Upstream(#[from] upstream::Error),
    #[error(transparent)]
    Store(#[from] store::Error),
    /// An image's config could not be read.
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Upstream(error) => error.fault(),
            Self::Store(error) => error.fault(),
            Self::Cache(error) => error.fault(),
        }
    }
}

pub struct Manifests {
    store: Arc<Store>,
    in_memory: Lru<(RepositoryId, Digest), Manifest>,
    fetches: Flights<(RepositoryId, Digest), Result<Manifest, Error>>,
}

impl Manifests {
    pub fn new(store: Arc<Store>) -> Arc<Self> {
        let in_memory = Lru::new(MEMORY_FOR_MANIFESTS).weigher(|manifest: &Manifest| 512 + manifest.bytes.len() as u32);
        Arc::new(Self { store, in_memory, fetches: Flights::default() })
    }

    /// Reads the manifest from the store, or else fetches it from the upstream.
    pub async fn get(self: &Arc<Self>, remote: &Remote, digest: Digest) -> Result<Manifest, Error> {
        let stored = self.stored(remote.id(), digest).await;
        if let Ok(Some(manifest)) = stored {
            return Ok(manifest);
        }
        let (manifests, from) = (self.clone(), remote.clone());
        let fetch = async move {
            // Another fetch may have ended while the store was being read.
            match manifests.in_memory.get(&(from.id().clone(), digest)) {
                Some(manifest) => Ok(manifest),
                None => manifests.fetch(&from, &Reference::Digest(digest)).await,
            }
        };
        let fetched = self.fetches.join((remote.id().clone(), digest), fetch).await;
        fetched.map_err(|theirs| unless_unknown(theirs, stored.err()))
    }

    /// Reads the manifest from the store, and never asks the upstream.
    pub async fn stored(&self, repository: &RepositoryId, digest: Digest) -> Result<Option<Manifest>, store::Error> {
        let name = (repository.clone(), digest);
        if let Some(manifest) = self.in_memory.get(&name) {
            return Ok(Some(manifest));
        }
        let parse = |record: Bytes| {
            let newline = record.iter().position(|&byte| byte == b'\n')?;
            let media_type = str::from_utf8(&record[..newline]).ok()?.to_owned();
            Some(Manifest { digest, media_type, bytes: record.slice(newline + 1..) })
        };
        let manifest = self.store.get_unless_damaged(&Key::Manifest(repository.clone(), digest)).await?.and_then(parse);
        Ok(manifest.inspect(|manifest| self.in_memory.insert(name, manifest.clone())))
    }

    /// Like [`Manifests::stored`], but a failure of the store counts as a miss.
    pub async fn stored_or_miss(&self, repository: &RepositoryId, digest: Digest) -> Option<Manifest> {
        self.stored(repository, digest).await.ok()?
    }

    /// Stores a manifest durably, because it is about to be announced and must not be lost.
    pub async fn keep(&self, repository: &RepositoryId, manifest: &Manifest) -> Result<(), store::Error> {
        self.store.put(&Key::Manifest(repository.clone(), manifest.digest), record(manifest)).await
    }

    /// If `reference` names a v2 variant of ours, returns the upstream's name for what the variant is made from.
    pub async fn source_of(&self, repository: &RepositoryId, reference: &Reference) -> Option<Reference> {
        match reference {
            Reference::Tag(tag) => soci::tag_behind(tag).map(Reference::Tag),
            Reference::Digest(digest) => {
                soci::source_of(&self.stored_or_miss(repository, *digest).await?).map(Reference::Digest)
            }
        }
    }

    async fn fetch(&self, remote: &Remote, reference: &Reference) -> Result<Manifest, Error> {
        let manifest = remote.manifest(reference).await?;
        self.in_memory.insert((remote.id().clone(), manifest.digest), manifest.clone());
        self.store.put_best_effort(&Key::Manifest(remote.id().clone(), manifest.digest), record(&manifest)).await;
        Ok(manifest)
    }
}

fn record(manifest: &Manifest) -> Bytes {
    [manifest.media_type.as_bytes(), b"\n", &manifest.bytes].concat().into()
}

#[cfg(test)]
mod tests;
