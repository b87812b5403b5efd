//! The layout of the store. It is a released format: add to it, but do not rename.

use std::fmt;

use crate::oci::{Digest, Platform, RegistryName, Repository, Tag};

/// A relative path that starts with the upstream's name, and is made only of checked names.
#[derive(Clone, Debug)]
pub struct Key(String);

impl Key {
    /// No part of a repository's name starts with `_`, so these folders cannot clash with one.
    fn in_repository(upstream: &RegistryName, repository: &Repository, kind: &str, name: &str) -> Self {
        Self(format!("{upstream}/repositories/{repository}/_{kind}/{name}"))
    }

    pub fn link(upstream: &RegistryName, repository: &Repository, blob: &Digest) -> Self {
        Self::in_repository(upstream, repository, "blobs", &blob.dashed())
    }

    pub fn manifest(upstream: &RegistryName, repository: &Repository, manifest: &Digest) -> Self {
        Self::in_repository(upstream, repository, "manifests", &manifest.dashed())
    }

    pub fn announcements(upstream: &RegistryName, repository: &Repository, image: &Digest) -> Self {
        Self::in_repository(upstream, repository, "indexes", &image.dashed())
    }

    pub fn tag(upstream: &RegistryName, repository: &Repository, tag: &Tag) -> Self {
        Self::in_repository(upstream, repository, "tags", tag.as_str())
    }

    pub fn variant(upstream: &RegistryName, repository: &Repository, source: &Digest, platforms: &[Platform]) -> Self {
        let platforms =
            blake3::hash(platforms.iter().map(|platform| format!("{platform},")).collect::<String>().as_bytes());
        Self::in_repository(
            upstream,
            repository,
            "variants",
            &format!("{}-{}", source.dashed(), &platforms.to_hex()[..16]),
        )
    }

    pub fn grant(upstream: &RegistryName, repository: &Repository, fingerprint: &blake3::Hash) -> Self {
        Self::in_repository(upstream, repository, "grants", &fingerprint.to_hex())
    }

    /// No upstream's name starts with `_`.
    pub fn secret() -> Self {
        Self("_secret".into())
    }

    pub fn seal(upstream: &RegistryName, blob: &Digest, size: u64) -> Self {
        Self(format!("{upstream}/seals/{}-{size}", blob.dashed()))
    }

    pub fn verdict(upstream: &RegistryName, layer: &Digest, revision: u32, span_size: u64) -> Self {
        Self(format!("{upstream}/layers/{}/r{revision}-{span_size}", layer.dashed()))
    }

    pub fn generated(upstream: &RegistryName, object: &Digest) -> Self {
        Self(format!("{upstream}/generated/{}", object.dashed()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
