//! Manifests by digest, kept for each repository that gave them. Stored, one is its media type, a
//! newline, and its bytes.

use std::sync::Arc;

use bytes::Bytes;

use super::{Registry, recent};
use crate::{
    cache::{Error, unless_unknown},
    flight::Flights,
    oci::{Digest, Manifest, Reference},
    store::{self, Key},
    upstream::Remote,
};

/// Several thousand manifests.
const MEMORY_FOR_MANIFESTS: u64 = 16 << 20;

pub struct Manifests {
    held: moka::sync::Cache<(Remote, Digest), Manifest>,
    fetches: Flights<(Remote, Digest), Result<Manifest, Error>>,
}

impl Default for Manifests {
    fn default() -> Self {
        let held = recent(MEMORY_FOR_MANIFESTS).weigher(|_, manifest: &Manifest| 512 + manifest.bytes.len() as u32);
        Self { held: held.build(), fetches: Flights::default() }
    }
}

impl Registry {
    pub(super) async fn manifest_by_digest(
        self: &Arc<Self>,
        remote: &Remote,
        digest: Digest,
    ) -> Result<Manifest, Error> {
        let stored = self.stored_manifest(remote, digest).await;
        if let Ok(Some(manifest)) = stored {
            return Ok(manifest);
        }
        let (registry, from) = (self.clone(), remote.clone());
        let fetch = async move {
            // Another fetch may have ended while the store was being read.
            match registry.manifests.held.get(&(from.clone(), digest)) {
                Some(manifest) => Ok(manifest),
                None => registry.fetch_manifest(&from, &Reference::Digest(digest)).await,
            }
        };
        self.manifests
            .fetches
            .join((remote.clone(), digest), fetch)
            .await
            .map_err(|theirs| unless_unknown(theirs, stored.err()))
    }

    pub(super) async fn held_manifest(&self, remote: &Remote, digest: Digest) -> Option<Manifest> {
        self.stored_manifest(remote, digest).await.ok()?
    }

    pub(super) async fn stored_manifest(
        &self,
        remote: &Remote,
        digest: Digest,
    ) -> Result<Option<Manifest>, store::Error> {
        let name = (remote.key(), digest);
        if let Some(manifest) = self.manifests.held.get(&name) {
            return Ok(Some(manifest));
        }
        let parse = |record: Bytes| {
            let newline = record.iter().position(|&byte| byte == b'\n')?;
            let media_type = str::from_utf8(&record[..newline]).ok()?.to_owned();
            Some(Manifest { digest, media_type, bytes: record.slice(newline + 1..) })
        };
        let manifest = self.store.find(&key(remote, &digest)).await?.and_then(parse);
        Ok(manifest.inspect(|manifest| self.manifests.held.insert(name, manifest.clone())))
    }

    pub(super) async fn fetch_manifest(&self, remote: &Remote, reference: &Reference) -> Result<Manifest, Error> {
        let manifest = remote.manifest(reference).await?;
        self.manifests.held.insert((remote.key(), manifest.digest), manifest.clone());
        self.store.remember(&key(remote, &manifest.digest), record(&manifest)).await;
        Ok(manifest)
    }

    /// For a manifest that is about to be announced, and must not be lost.
    pub(super) async fn keep_manifest(&self, remote: &Remote, manifest: &Manifest) -> Result<(), Error> {
        Ok(self.store.put(&key(remote, &manifest.digest), record(manifest)).await?)
    }
}

fn key(remote: &Remote, digest: &Digest) -> Key {
    Key::manifest(remote.registry(), remote.repository(), digest)
}

fn record(manifest: &Manifest) -> Bytes {
    [manifest.media_type.as_bytes(), b"\n", &manifest.bytes].concat().into()
}
