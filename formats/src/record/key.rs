//! The names of the store's records. Their paths are a released format: add to them, but rename none.

use std::fmt;

use crate::oci::{Digest, Platform, RegistryName, RepositoryId, Tag};

/// Names one record or object. Its `Display` form is its path, in the cache folder and in the bucket alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// The secret from which tokens and credentials' fingerprints are made.
    Secret,
    /// What operators have decided for the region.
    Policy,
    /// This replica's copy of the last policy that it has read.
    LastPolicy,
    /// The bucket to which this folder's records have been copied.
    Joined,
    /// The last purge that this replica has carried out.
    Purged,
    /// A malformed event, named by the hash of its body.
    Event(blake3::Hash),
    /// The last report of a node's agent.
    Node(blake3::Hash),
    /// An image's entry in the catalog.
    Image(RepositoryId, Digest),
    /// A note that a node is reading this layer lazily.
    Reading(RepositoryId, Digest),
    /// The proof that a repository holds this blob, with the blob's size.
    Link(RepositoryId, Digest),
    Manifest(RepositoryId, Digest),
    /// The SOCI indexes that have been announced for this image.
    Announcements(RepositoryId, Digest),
    /// What starts read of this layer.
    Profile(RepositoryId, Digest),
    /// The starts in this repository that are being followed.
    Followed(RepositoryId),
    /// The timed starts of this repository's images.
    Timeline(RepositoryId),
    /// The region's totals for one day, which is counted from 1970.
    Day(u64),
    /// Why this image's last index build failed.
    Failure(RepositoryId, Digest),
    /// The layers with a profile that a new layer may borrow from. The hash stands for the repositories that share.
    Lenders(RegistryName, blake3::Hash),
    Tag(RepositoryId, Tag),
    /// The v2 variant of this manifest. The text stands for the platforms that were converted, and the rules.
    Variant(RepositoryId, Digest, String),
    /// A note that this manifest belongs to a variant, which retention must therefore keep.
    Kept(RepositoryId, Digest),
    /// The table of files with which nodes mount this layer in this repository.
    FileTable(RepositoryId, Digest),
    /// A note that this image is new, or in use again, for a round of retention that may be under way.
    Arrival(RepositoryId, Digest),
    /// What the credential with this fingerprint has pulled.
    Grant(RepositoryId, blake3::Hash),
    /// The seal of the blob with this digest and size.
    Seal(RegistryName, Digest, u64),
    /// What was made of a layer, or the reason that nothing was. The text stands for the builder's revision and for the
    /// recipe, such as the cuts.
    Verdict(RegistryName, Digest, String),
    /// Where the spans of this zTOC lie.
    Layout(RegistryName, Digest),
    /// Names the generated blob that is another form of this zTOC, such as its outline. The text says which form.
    Form(RegistryName, Digest, String),
    /// A blob that the proxy has made, such as a zTOC.
    Generated(RegistryName, Digest),
    /// A path that was found in a listing and that this version does not know. A later version may have written it.
    Unknown(UnknownPath),
}

/// A relative path that cannot lead out of its folder.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct UnknownPath(String);

/// Decides where a record is read from first, and when retention may delete it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecordKind {
    /// It is named by a digest and never changes, whoever writes it.
    Fact,
    /// It names facts that nodes are told of: a list of indexes, a variant, or a profile.
    Announcement,
    /// It is an entry of the catalog.
    Image,
    /// It expires by its age alone.
    Expiring,
    /// It is never deleted.
    Permanent,
    /// It belongs to this replica, and is never in the bucket.
    Local,
    /// A later version wrote it, so this version leaves it alone.
    Unknown,
}

/// A group of keys that can be listed. Its `Display` form is what all their paths start with.
#[derive(Clone)]
pub enum Prefix {
    All,
    Images,
    ImagesOf(RepositoryId),
    Readings,
    Nodes,
    Arrivals,
    VerdictsOf(RegistryName, Digest),
}

impl Key {
    pub fn event(body: &str) -> Self {
        Self::Event(blake3::hash(body.as_bytes()))
    }

    /// `fit` is the revision of the checks that the variant was made under.
    pub fn variant(repository: &RepositoryId, source: Digest, platforms: &[Platform], fit: u32) -> Self {
        let revision = (fit > 0).then(|| format!("fit{fit}"));
        let platforms: String = platforms.iter().map(|platform| format!("{platform},")).chain(revision).collect();
        Self::Variant(repository.clone(), source, blake3::hash(platforms.as_bytes()).to_hex()[..16].into())
    }

    pub fn verdict(registry: &RegistryName, layer: Digest, revision: u32, cuts: &str) -> Self {
        Self::Verdict(registry.clone(), layer, format!("r{revision}-{cuts}"))
    }

    /// What a survey for pieces of this size has found in a layer.
    pub fn survey(registry: &RegistryName, layer: Digest, revision: u32, piece_size: u64) -> Self {
        Self::Verdict(registry.clone(), layer, format!("split{revision}-{piece_size}"))
    }

    /// The digest and size of a zstd layer's gzip copy. The number is that of the copy's recipe.
    pub fn gzip_copy(registry: &RegistryName, layer: Digest) -> Self {
        Self::Verdict(registry.clone(), layer, "gzip1".into())
    }

    pub fn kind(&self) -> RecordKind {
        match self {
            Self::Secret | Self::Policy | Self::Kept(..) | Self::FileTable(..) => RecordKind::Permanent,
            Self::Joined | Self::LastPolicy | Self::Purged => RecordKind::Local,
            Self::Image(..) => RecordKind::Image,
            Self::Event(_)
            | Self::Node(_)
            | Self::Reading(..)
            | Self::Arrival(..)
            | Self::Followed(_)
            | Self::Timeline(_)
            | Self::Day(_)
            | Self::Failure(..)
            | Self::Lenders(..)
            | Self::Tag(..)
            | Self::Grant(..) => RecordKind::Expiring,
            Self::Announcements(..) | Self::Variant(..) | Self::Profile(..) => RecordKind::Announcement,
            Self::Link(..)
            | Self::Manifest(..)
            | Self::Seal(..)
            | Self::Verdict(..)
            | Self::Layout(..)
            | Self::Form(..)
            | Self::Generated(..) => RecordKind::Fact,
            Self::Unknown(path) if path.0.starts_with("_local/") => RecordKind::Local,
            Self::Unknown(_) => RecordKind::Unknown,
        }
    }

    pub fn may_change(&self) -> bool {
        self.kind() != RecordKind::Fact
    }

    /// Whether retention may ever delete the record.
    pub fn is_collectable(&self) -> bool {
        matches!(self.kind(), RecordKind::Fact | RecordKind::Announcement | RecordKind::Image | RecordKind::Expiring)
    }

    /// The registry and the digest that the record is about, if it lives as long as they are in use.
    pub fn subject(&self) -> Option<(RegistryName, Digest)> {
        match self {
            Self::Image(repository, digest)
            | Self::Link(repository, digest)
            | Self::Manifest(repository, digest)
            | Self::Announcements(repository, digest)
            | Self::Profile(repository, digest)
            | Self::Variant(repository, digest, _) => Some((repository.registry.clone(), *digest)),
            Self::Seal(registry, digest, _)
            | Self::Verdict(registry, digest, _)
            | Self::Layout(registry, digest)
            | Self::Form(registry, digest, _)
            | Self::Generated(registry, digest) => Some((registry.clone(), *digest)),
            _ => None,
        }
    }

    /// Reads a path from a listing. Anyone may have put an object in the bucket, and its name becomes a file's path,
    /// so this returns `None` for a name that is not safe as one.
    pub fn from_path(path: &str) -> Option<Self> {
        let is_safe = |name: &str| !matches!(name, "" | "." | "..") && name.bytes().all(|byte| byte.is_ascii_graphic());
        let names: Vec<_> = path.split('/').collect();
        names.iter().copied().all(is_safe).then(|| {
            let known = Self::recognise(&names).filter(|key| key.to_string() == path);
            known.unwrap_or_else(|| Self::Unknown(UnknownPath(path.into())))
        })
    }

    fn recognise(names: &[&str]) -> Option<Self> {
        let id = |registry: &str, name: &[&str]| {
            Some(RepositoryId { registry: registry.parse().ok()?, name: name.join("/").parse().ok()? })
        };
        let digest = Digest::from_dashed;
        Some(match *names {
            ["_secret"] => Self::Secret,
            ["_policy"] => Self::Policy,
            ["_local", "bucket"] => Self::Joined,
            ["_local", "policy"] => Self::LastPolicy,
            ["_local", "purged"] => Self::Purged,
            ["_events", hash] => Self::Event(hash.parse().ok()?),
            ["_nodes", hash] => Self::Node(hash.parse().ok()?),
            ["_images", registry, ref name @ .., "_", image] => Self::Image(id(registry, name)?, digest(image)?),
            ["_reading", registry, ref name @ .., "_", layer] => Self::Reading(id(registry, name)?, digest(layer)?),
            ["_arrivals", registry, ref name @ .., "_", image] => Self::Arrival(id(registry, name)?, digest(image)?),
            ["_starts", registry, ref name @ .., "_"] => Self::Followed(id(registry, name)?),
            ["_timelines", registry, ref name @ .., "_"] => Self::Timeline(id(registry, name)?),
            ["_days", day] => Self::Day(day.parse().ok()?),
            ["_failures", registry, ref name @ .., "_", image] => Self::Failure(id(registry, name)?, digest(image)?),
            ["_lenders", registry, group] => Self::Lenders(registry.parse().ok()?, group.parse().ok()?),
            [registry, "repositories", ref name @ .., folder, last] => {
                let repository = id(registry, name)?;
                match folder {
                    "_blobs" => Self::Link(repository, digest(last)?),
                    "_manifests" => Self::Manifest(repository, digest(last)?),
                    "_indexes" => Self::Announcements(repository, digest(last)?),
                    "_profiles" => Self::Profile(repository, digest(last)?),
                    "_kept" => Self::Kept(repository, digest(last)?),
                    "_files" => Self::FileTable(repository, digest(last)?),
                    "_tags" => Self::Tag(repository, last.parse().ok()?),
                    "_grants" => Self::Grant(repository, last.parse().ok()?),
                    "_variants" => {
                        let (source, platforms) = last.rsplit_once('-')?;
                        Self::Variant(repository, digest(source)?, platforms.into())
                    }
                    _ => return None,
                }
            }
            [registry, "seals", last] => {
                let (blob, size) = last.rsplit_once('-')?;
                Self::Seal(registry.parse().ok()?, digest(blob)?, size.parse().ok()?)
            }
            [registry, "layers", layer, recipe] => Self::Verdict(registry.parse().ok()?, digest(layer)?, recipe.into()),
            [registry, "layouts", ztoc] => Self::Layout(registry.parse().ok()?, digest(ztoc)?),
            [registry, "forms", ztoc, form] => Self::Form(registry.parse().ok()?, digest(ztoc)?, form.into()),
            [registry, "generated", blob] => Self::Generated(registry.parse().ok()?, digest(blob)?),
            _ => return None,
        })
    }
}

/// No registry's name and no component of a repository's name starts with `_`, so these folders clash with neither.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let under = |id: &RepositoryId| format!("{}/repositories/{}", id.registry, id.name);
        match self {
            Self::Secret => f.write_str("_secret"),
            Self::Policy => f.write_str("_policy"),
            Self::Joined => f.write_str("_local/bucket"),
            Self::LastPolicy => f.write_str("_local/policy"),
            Self::Purged => f.write_str("_local/purged"),
            Self::Event(hash) => write!(f, "_events/{hash}"),
            Self::Node(hash) => write!(f, "_nodes/{hash}"),
            Self::Image(id, image) => write!(f, "_images/{id}/_/{}", image.dashed()),
            Self::Reading(id, layer) => write!(f, "_reading/{id}/_/{}", layer.dashed()),
            Self::Arrival(id, image) => write!(f, "_arrivals/{id}/_/{}", image.dashed()),
            Self::Followed(id) => write!(f, "_starts/{id}/_"),
            Self::Timeline(id) => write!(f, "_timelines/{id}/_"),
            Self::Day(day) => write!(f, "_days/{day}"),
            Self::Failure(id, image) => write!(f, "_failures/{id}/_/{}", image.dashed()),
            Self::Lenders(registry, group) => write!(f, "_lenders/{registry}/{group}"),
            Self::Link(id, blob) => write!(f, "{}/_blobs/{}", under(id), blob.dashed()),
            Self::Manifest(id, manifest) => write!(f, "{}/_manifests/{}", under(id), manifest.dashed()),
            Self::Announcements(id, image) => write!(f, "{}/_indexes/{}", under(id), image.dashed()),
            Self::Profile(id, layer) => write!(f, "{}/_profiles/{}", under(id), layer.dashed()),
            Self::Kept(id, manifest) => write!(f, "{}/_kept/{}", under(id), manifest.dashed()),
            Self::FileTable(id, layer) => write!(f, "{}/_files/{}", under(id), layer.dashed()),
            Self::Tag(id, tag) => write!(f, "{}/_tags/{tag}", under(id)),
            Self::Variant(id, source, platforms) => {
                write!(f, "{}/_variants/{}-{platforms}", under(id), source.dashed())
            }
            Self::Grant(id, fingerprint) => write!(f, "{}/_grants/{fingerprint}", under(id)),
            Self::Seal(registry, blob, size) => write!(f, "{registry}/seals/{}-{size}", blob.dashed()),
            Self::Verdict(registry, layer, recipe) => write!(f, "{registry}/layers/{}/{recipe}", layer.dashed()),
            Self::Layout(registry, ztoc) => write!(f, "{registry}/layouts/{}", ztoc.dashed()),
            Self::Form(registry, ztoc, form) => write!(f, "{registry}/forms/{}/{form}", ztoc.dashed()),
            Self::Generated(registry, blob) => write!(f, "{registry}/generated/{}", blob.dashed()),
            Self::Unknown(path) => f.write_str(&path.0),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => Ok(()),
            Self::Images => f.write_str("_images/"),
            Self::ImagesOf(id) => write!(f, "_images/{id}/_/"),
            Self::Readings => f.write_str("_reading/"),
            Self::Nodes => f.write_str("_nodes/"),
            Self::Arrivals => f.write_str("_arrivals/"),
            Self::VerdictsOf(registry, layer) => write!(f, "{registry}/layers/{}/", layer.dashed()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_has_its_released_path_and_is_found_again_in_a_listing() {
        let registry: RegistryName = "host:5000".parse().unwrap();
        let id = || RepositoryId::new(&registry, &"team/seals".parse().unwrap());
        let (digest, hash) = (Digest::of(b""), blake3::hash(b""));
        for (key, path) in [
            (Key::Secret, "_secret"),
            (Key::Policy, "_policy"),
            (Key::Joined, "_local/bucket"),
            (Key::LastPolicy, "_local/policy"),
            (Key::Purged, "_local/purged"),
            (Key::event(""), "_events/HASH"),
            (Key::Node(hash), "_nodes/HASH"),
            (Key::Image(id(), digest), "_images/host:5000/team/seals/_/DIGEST"),
            (Key::Reading(id(), digest), "_reading/host:5000/team/seals/_/DIGEST"),
            (Key::Arrival(id(), digest), "_arrivals/host:5000/team/seals/_/DIGEST"),
            (Key::Kept(id(), digest), "REPOSITORY/_kept/DIGEST"),
            (Key::FileTable(id(), digest), "REPOSITORY/_files/DIGEST"),
            (Key::Followed(id()), "_starts/host:5000/team/seals/_"),
            (Key::Timeline(id()), "_timelines/host:5000/team/seals/_"),
            (Key::Day(20_816), "_days/20816"),
            (Key::Failure(id(), digest), "_failures/host:5000/team/seals/_/DIGEST"),
            (Key::Lenders(registry.clone(), hash), "_lenders/host:5000/HASH"),
            (Key::Link(id(), digest), "REPOSITORY/_blobs/DIGEST"),
            (Key::Manifest(id(), digest), "REPOSITORY/_manifests/DIGEST"),
            (Key::Announcements(id(), digest), "REPOSITORY/_indexes/DIGEST"),
            (Key::Profile(id(), digest), "REPOSITORY/_profiles/DIGEST"),
            (Key::Tag(id(), "v1".parse().unwrap()), "REPOSITORY/_tags/v1"),
            (Key::variant(&id(), digest, &[], 0), "REPOSITORY/_variants/DIGEST-af1349b9f5f9a1a6"),
            (Key::Grant(id(), hash), "REPOSITORY/_grants/HASH"),
            (Key::Seal(registry.clone(), digest, 7), "host:5000/seals/DIGEST-7"),
            (Key::verdict(&registry, digest, 1, "4096"), "host:5000/layers/DIGEST/r1-4096"),
            (Key::gzip_copy(&registry, digest), "host:5000/layers/DIGEST/gzip1"),
            (Key::Layout(registry.clone(), digest), "host:5000/layouts/DIGEST"),
            (Key::Form(registry.clone(), digest, "outline1".into()), "host:5000/forms/DIGEST/outline1"),
            (Key::Generated(registry.clone(), digest), "host:5000/generated/DIGEST"),
        ] {
            let path = path.replace("REPOSITORY", "host:5000/repositories/team/seals");
            let path = path.replace("DIGEST", &digest.dashed()).replace("HASH", &hash.to_hex());
            assert_eq!(key.to_string(), path);
            assert_eq!(Key::from_path(&path), Some(key));
        }
    }

    #[test]
    fn an_unknown_path_is_left_alone_and_an_unsafe_one_is_refused() {
        let kind = |path| Key::from_path(path).map(|key| key.kind());
        assert_eq!(kind("host/repositories/app/_later/x"), Some(RecordKind::Unknown));
        assert_eq!(kind("_local/later"), Some(RecordKind::Local));
        assert_eq!(["../x", "/x", "a//b", "a b"].map(kind), [None; 4]);
    }
}
