//! Validated names of registries, repositories and tags, and the objects that a client can request by them.

use std::{fmt, str::FromStr, sync::Arc};

use super::Digest;

/// Clients limit a name, including its host, to 255 bytes. File systems have the same limit for each path component.
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

#[derive(Debug, thiserror::Error)]
pub enum InvalidName {
    #[error("a registry name is a host name or a word, with an optional port, such as ghcr.io")]
    Registry,
    #[error("a repository name is at most {MAX_NAME} lower-case letters, digits and separators (/ . _ __ -)")]
    Repository,
    #[error("a tag is at most {MAX_TAG} letters, digits and . _ -, and does not start with . or -")]
    Tag,
}

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.serialize_str(self.as_str())
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(self.as_str())
            }
        }
    };
}

checked_text! {
    /// A registry's canonical name: lower case, and `docker.io` for each of Docker Hub's hosts.
    RegistryName
}
checked_text!(Repository);
checked_text!(Tag);

/// Identifies a repository within a registry. It carries nothing about the requesting client, so it is safe to use as a
/// key in any cache.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RepositoryId {
    pub registry: RegistryName,
    pub name: Repository,
}

impl RepositoryId {
    pub fn new(registry: &RegistryName, name: &Repository) -> Self {
        Self { registry: registry.clone(), name: name.clone() }
    }
}

impl fmt::Display for RepositoryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.name)
    }
}

impl RegistryName {
    pub fn is_docker_hub(&self) -> bool {
        self.as_str() == "docker.io"
    }

    /// The host that serves the registry's API.
    pub fn host(&self) -> &str {
        if self.is_docker_hub() { "registry-1.docker.io" } else { self.as_str() }
    }

    /// Returns the name under which this registry knows the repository. Docker Hub keeps names without a slash under
    /// `library/`.
    pub fn canonical(&self, repository: Repository) -> Repository {
        if self.is_docker_hub() && !repository.0.contains('/') {
            return Repository(format!("library/{repository}").into());
        }
        repository
    }
}

impl FromStr for RegistryName {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let text = text.to_ascii_lowercase();
        let (host, port) = text.split_once(':').map_or((&*text, None), |(host, port)| (host, Some(port)));
        let port_is_valid = port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok());
        if text.len() > MAX_NAME || !is_component(host) || !is_host(host) || !port_is_valid {
            return Err(InvalidName::Registry);
        }
        Ok(Self(match text.strip_suffix(":443").unwrap_or(&text) {
            "registry-1.docker.io" | "index.docker.io" | "registry.hub.docker.com" => "docker.io".into(),
            name => name.into(),
        }))
    }
}

impl FromStr for Repository {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let valid = text.len() <= MAX_NAME && text.split('/').all(is_component);
        valid.then(|| Self(text.into())).ok_or(InvalidName::Repository)
    }
}

/// Whether `text`, which has already passed `is_component`, is a valid host. This runs for every request, so the slower
/// URL parser is used only for numeric and Punycode names.
fn is_host(text: &str) -> bool {
    let is_plain =
        !text.contains("xn--") && !text.rsplit('.').next().unwrap_or(text).starts_with(|c: char| c.is_ascii_digit());
    is_plain || text.parse::<std::net::Ipv4Addr>().is_ok() || url::Host::parse(text).is_ok()
}

/// Whether `text` matches the distribution spec's pattern for a name component: `[a-z0-9]+((\.|_|__|-+)[a-z0-9]+)*`.
fn is_component(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric) && text.split(alphanumeric).all(separator)
}

impl FromStr for Tag {
    type Err = InvalidName;

    fn from_str(text: &str) -> Result<Self, InvalidName> {
        let valid = (1..=MAX_TAG).contains(&text.len())
            && !text.starts_with(['.', '-'])
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        valid.then(|| Self(text.into())).ok_or(InvalidName::Tag)
    }
}

impl Tag {
    /// Returns the tag under which a registry without the referrers API lists the referrers of `subject`. The spec
    /// truncates the digest to 64 hex digits.
    pub fn for_referrers_of(subject: &Digest) -> Self {
        Self(subject.dashed()[.."sha256-".len() + 64].into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reference {
    Tag(Tag),
    Digest(Digest),
}

/// An object that a client can request from a repository.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Object {
    Manifest(Reference),
    Blob(Digest),
    Tags,
    Referrers(Digest),
}

impl Object {
    pub fn digest(&self) -> Option<Digest> {
        match *self {
            Self::Manifest(Reference::Digest(digest)) | Self::Blob(digest) | Self::Referrers(digest) => Some(digest),
            Self::Manifest(Reference::Tag(_)) | Self::Tags => None,
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repositories_follow_the_spec() {
        for name in ["a", "a/b/c", "a.b", "a__b", "a---b", "0/1"] {
            assert!(name.parse::<Repository>().is_ok(), "{name}");
        }
        for name in ["", "A", "a//b", "/a", "a/", "a/../b", "a..b", "a___b", "_a", "a-", "a.-b", "é", &"a".repeat(256)]
        {
            assert!(name.parse::<Repository>().is_err(), "{name}");
        }
    }

    #[test]
    fn tags_follow_the_spec() {
        for tag in ["v1.2-RC_3", "_x", &"a".repeat(128)] {
            assert!(tag.parse::<Tag>().is_ok(), "{tag}");
        }
        for tag in ["", "..", "-a", "a/b", "a b", &"a".repeat(129)] {
            assert!(tag.parse::<Tag>().is_err(), "{tag}");
        }
    }

    #[test]
    fn a_registry_has_one_name() {
        for (typed, name) in
            [("GHCR.io", "ghcr.io"), ("Index.Docker.io", "docker.io"), ("quay.io:443", "quay.io"), ("a:50", "a:50")]
        {
            assert_eq!(typed.parse::<RegistryName>().unwrap().as_str(), name);
        }
        for name in ["", "..", "a/b", "a:", "a:+1", "a:65536", "https://a"] {
            assert!(name.parse::<RegistryName>().is_err(), "{name}");
        }
    }
}
