//! The layout of the store. It is a released format: add to it, but do not rename.

use std::fmt;

use crate::oci::{Digest, Platform, RegistryName, Repository, Tag};

/// A relative path made only of checked names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key(String);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Named by a digest, and the same whoever writes it.
    Fact,
    /// A list of indexes, a variant, or a profile.
    Announcement,
    /// Of the catalog.
    Image,
    /// A tag, a grant, an event, a node's report, or a note that a layer is being read.
    Passing,
    /// The secret and the policy.
    Lasting,
    /// This replica's own, never in the bucket.
    Local,
    /// Of a later version.
    Unknown,
}

const RECORDS: &str = "records/";

impl Key {
    pub fn kind(&self) -> Kind {
        let parts: Vec<_> = self.0.split('/').collect();
        match parts[..] {
            ["_secret" | "_policy"] => Kind::Lasting,
            ["_local", ..] => Kind::Local,
            ["_images", ..] => Kind::Image,
            ["_events" | "_nodes" | "_reading", ..] | [_, "repositories", .., "_tags" | "_grants", _] => Kind::Passing,
            [_, "repositories", .., "_indexes" | "_variants" | "_profiles", _] => Kind::Announcement,
            [_, "repositories", .., "_blobs" | "_manifests", _]
            | [_, "seals" | "layers" | "layouts" | "generated", ..] => Kind::Fact,
            _ => Kind::Unknown,
        }
    }

    pub fn may_change(&self) -> bool {
        self.kind() != Kind::Fact
    }

    pub fn is_collectable(&self) -> bool {
        matches!(self.kind(), Kind::Fact | Kind::Announcement | Kind::Image | Kind::Passing)
    }

    /// The upstream and the digest that it is about.
    pub fn subject(&self) -> Option<(RegistryName, Digest)> {
        let mut parts = self.0.trim_start_matches("_images/").split('/');
        let upstream = parts.next()?.parse().ok()?;
        let digest = |part: &str| part.split('-').take(2).collect::<Vec<_>>().join(":").parse().ok();
        Some((upstream, parts.rev().take(2).find_map(digest)?))
    }

    pub fn is_link(&self) -> bool {
        self.0.contains("/_blobs/")
    }

    pub fn in_bucket(&self) -> String {
        format!("{RECORDS}{self}")
    }

    pub fn from_bucket(path: &str) -> Option<Self> {
        Self::from_path(path.strip_prefix(RECORDS)?)
    }

    /// Anyone may have put an object in the bucket, and its name becomes a path.
    pub fn from_path(path: &str) -> Option<Self> {
        let is_plain =
            |part: &str| !matches!(part, "" | "." | "..") && part.bytes().all(|byte| byte.is_ascii_graphic());
        path.split('/').all(is_plain).then(|| Self(path.into()))
    }

    pub fn root() -> Self {
        Self(String::new())
    }

    pub fn images() -> Self {
        Self("_images/".into())
    }

    pub fn images_of(upstream: &RegistryName, repository: &Repository) -> Self {
        Self(format!("_images/{upstream}/{repository}/_/"))
    }

    pub fn image(upstream: &RegistryName, repository: &Repository, image: &Digest) -> Self {
        Self(format!("_images/{upstream}/{repository}/_/{}", image.dashed()))
    }

    pub fn readings() -> Self {
        Self("_reading/".into())
    }

    pub fn reading(upstream: &RegistryName, repository: &Repository, layer: &Digest) -> Self {
        Self(format!("_reading/{upstream}/{repository}/_/{}", layer.dashed()))
    }

    pub fn node(id: &blake3::Hash) -> Self {
        Self(format!("_nodes/{id}"))
    }

    pub fn policy() -> Self {
        Self("_policy".into())
    }

    pub fn event(body: &str) -> Self {
        Self(format!("_events/{}", blake3::hash(body.as_bytes())))
    }

    /// The bucket that has this folder's records.
    pub fn joined() -> Self {
        Self("_local/bucket".into())
    }

    /// The last purge that this replica has carried out.
    pub fn purged() -> Self {
        Self("_local/purged".into())
    }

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

    pub fn profile(upstream: &RegistryName, repository: &Repository, layer: &Digest) -> Self {
        Self::in_repository(upstream, repository, "profiles", &layer.dashed())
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

    pub fn verdict(upstream: &RegistryName, layer: &Digest, revision: u32, cuts: &str) -> Self {
        Self(format!("{upstream}/layers/{}/r{revision}-{cuts}", layer.dashed()))
    }

    pub fn layout(upstream: &RegistryName, ztoc: &Digest) -> Self {
        Self(format!("{upstream}/layouts/{}", ztoc.dashed()))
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
