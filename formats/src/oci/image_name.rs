//! Parses and formats full image names, with the same defaults as Docker.

use std::{fmt, str::FromStr};

use super::{Reference, RegistryName, Repository, Tag};

/// An image as people write it: `[registry/]repository[:tag][@digest]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ImageName {
    pub registry: RegistryName,
    pub repository: Repository,
    pub reference: Reference,
}

impl ImageName {
    /// Returns the tag that a valid name has beside its digest. Pulls ignore that tag.
    pub fn tag_beside_digest(text: &str) -> Option<Tag> {
        text.split_once('@')?.0.rsplit_once(':')?.1.parse().ok()
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let wrong = |cause: &dyn fmt::Display| {
            format!("{:?} is not an image's name: {cause}", text.chars().take(300).collect::<String>())
        };
        let name = ["docker://", "https://", "http://"]
            .iter()
            .fold(text.trim(), |name, scheme| name.trim_start_matches(scheme));
        let (name, digest) = name.split_once('@').map_or((name, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let (registry, repository) =
            name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or(("docker.io", name));
        let registry: RegistryName = registry.parse().map_err(|cause| wrong(&cause))?;
        let repository = registry.canonical(repository.parse().map_err(|cause| wrong(&cause))?);
        // Validate the name again, because the `library/` prefix may have made it too long.
        let repository = repository.as_str().parse().map_err(|cause| wrong(&cause))?;
        let tag = Reference::Tag(tag.parse().map_err(|cause| wrong(&cause))?);
        let digest = digest.map(str::parse).transpose().map_err(|cause| wrong(&cause))?;
        Ok(Self { registry, repository, reference: digest.map_or(tag, Reference::Digest) })
    }
}

fn is_host(first: &str) -> bool {
    first.contains(['.', ':']) || first == "localhost"
}

impl fmt::Display for ImageName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.reference, Reference::Tag(_)) { ':' } else { '@' };
        // A one-word host needs an explicit port, or it would be parsed back as a Docker Hub user name.
        let port = if is_host(self.registry.as_str()) { "" } else { ":443" };
        write!(f, "{}{port}/{}{separator}{}", self.registry, self.repository, self.reference)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_reads_back_as_itself() {
        assert_eq!("host:443/a/b:v1".parse::<ImageName>().unwrap().to_string(), "host:443/a/b:v1");
        assert!("a".repeat(250).parse::<ImageName>().is_err());
    }

    #[test]
    fn names_read_as_docker_reads_them() {
        let digest = crate::oci::Digest::of(b"");
        for (typed, name) in [
            ("python", "docker.io/library/python:latest".into()),
            (" team/app:v1 ", "docker.io/team/app:v1".into()),
            ("docker://GHCR.io/team/app:V1", "ghcr.io/team/app:V1".into()),
            ("localhost:5000/app", "localhost:5000/app:latest".into()),
            (&*format!("a.b/app:v1@{digest}"), format!("a.b/app@{digest}")),
        ] {
            assert_eq!(typed.parse::<ImageName>().unwrap().to_string(), name);
        }
        assert!(
            ["", "a.b/App", "a.b/app:", "a.b/app@sha256:1", "a b"]
                .iter()
                .all(|text| text.parse::<ImageName>().is_err())
        );
    }
}
