//! Glob patterns for registries, repositories and tags. `*` never crosses a separator, so a pattern cannot match more
//! than it seems to.

use std::{fmt, str::FromStr};

use globset::{GlobBuilder, GlobMatcher};
use serde_with::{DeserializeFromStr, SerializeDisplay};

use crate::oci::{RegistryName, Repository, Tag};

#[derive(Clone, Debug)]
struct Glob(GlobMatcher);

impl Glob {
    fn new(text: &str) -> Result<Self, String> {
        let glob = GlobBuilder::new(text).literal_separator(true).build().map_err(|error| error.kind().to_string())?;
        Ok(Self(glob.compile_matcher()))
    }
}

impl PartialEq for Glob {
    fn eq(&self, other: &Self) -> bool {
        self.0.glob() == other.0.glob()
    }
}

/// A registry's name, in which `*` may stand for any characters within one DNS label.
#[derive(Clone, Debug, PartialEq, DeserializeFromStr, SerializeDisplay)]
pub struct NamePattern {
    text: String,
    exact: Option<RegistryName>,
    labels: Glob,
}

impl NamePattern {
    pub fn exact(&self) -> Option<&RegistryName> {
        self.exact.as_ref()
    }

    pub fn matches(&self, name: &RegistryName) -> bool {
        self.exact.as_ref().map_or_else(|| self.labels.0.is_match(name.as_str().replace('.', "/")), |own| own == name)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let sample: RegistryName = text.replace('*', "x").parse().map_err(|cause| format!("{cause}"))?;
        let exact = Some(sample).filter(|_| !text.contains('*'));
        let text = exact.as_ref().map_or_else(|| text.to_ascii_lowercase(), RegistryName::to_string);
        if text.contains("**") {
            return Err("** has no meaning in a registry's name: write one * for each label".into());
        }
        Ok(Self { labels: Glob::new(&text.replace('.', "/"))?, text, exact })
    }
}

impl FromStr for NamePattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.rsplit('.').take(2).any(|label| label.contains('*')) {
            return Err("a pattern must end in a fixed domain, as *.azurecr.io does".into());
        }
        Self::parse(text)
    }
}

impl fmt::Display for NamePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// A pattern of the form `<upstream>/<repository>`. In the repository, `*` stays within one path component, and `**`
/// matches any number of components. An upstream of `*` or `**` matches every upstream, and `**` alone matches
/// everything.
#[derive(Clone, Debug, PartialEq, DeserializeFromStr, SerializeDisplay)]
pub struct RepositoryPattern {
    upstream: Option<NamePattern>,
    repository: Glob,
}

impl RepositoryPattern {
    pub fn matches(&self, upstream: &RegistryName, repository: &Repository) -> bool {
        self.upstream.as_ref().is_none_or(|own| own.matches(upstream))
            && self.repository.0.is_match(repository.as_str())
    }
}

impl fmt::Display for RepositoryPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.upstream.as_ref().map_or("*", |upstream| &upstream.text), self.repository.0.glob())
    }
}

impl FromStr for RepositoryPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let wrong = || format!("{text:?} is not a pattern of <upstream>/<repository>, such as ghcr.io/team/**");
        let (upstream, repository) =
            if text == "**" { (text, text) } else { text.split_once('/').ok_or_else(wrong)? };
        let upstream = if matches!(upstream, "*" | "**") { None } else { Some(NamePattern::parse(upstream)?) };
        repository.replace('*', "x").parse::<Repository>().map_err(|_| wrong())?;
        let on_hub = upstream.as_ref().and_then(NamePattern::exact).is_some_and(RegistryName::is_docker_hub);
        let library = if on_hub && !repository.contains('/') && repository != "**" { "library/" } else { "" };
        Ok(Self { upstream, repository: Glob::new(&format!("{library}{repository}"))? })
    }
}

#[derive(Clone, Debug, PartialEq, DeserializeFromStr, SerializeDisplay)]
pub struct TagPattern(Glob);

impl TagPattern {
    pub fn matches(&self, tag: &Tag) -> bool {
        self.0.0.is_match(tag.as_str())
    }
}

impl fmt::Display for TagPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.0.glob().fmt(f)
    }
}

impl FromStr for TagPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        text.replace('*', "x").parse::<Tag>().map_err(|_| format!("{text:?} is not a pattern of tags, such as v*"))?;
        Glob::new(text).map(Self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stays_within_a_label() {
        let pattern: NamePattern = "*.dkr.ECR.*.amazonaws.com".parse().unwrap();
        let matches = |name: &str| pattern.matches(&name.parse().unwrap());
        assert!(matches("123456789012.dkr.ecr.eu-west-1.amazonaws.com"));
        for name in ["a.b.dkr.ecr.c.amazonaws.com", "a.dkr.ecr.b.amazonaws.com.example", "a.dkr.ecr.b.amazonaws.com:81"]
        {
            assert!(!matches(name), "{name}");
        }
        for too_wide in ["*", "*.com", "*example.com", "**.example.com", "example.*"] {
            assert!(too_wide.parse::<NamePattern>().is_err(), "{too_wide}");
        }
    }

    #[test]
    fn repositories_match_by_parts() {
        for (pattern, name, expected) in [
            ("**", "ghcr.io/a/b", true),
            ("*/team/*", "ghcr.io/team/app", true),
            ("GHCR.io/team/*", "ghcr.io/team/app", true),
            ("ghcr.io/team/*", "ghcr.io/team/sub/app", false),
            ("ghcr.io/team/**", "ghcr.io/team/sub/app", true),
            ("ghcr.io/team/**", "ghcr.io/team-b/app", false),
            ("ghcr.io/team/**", "quay.io/team/app", false),
            ("index.docker.io/python", "docker.io/library/python", true),
        ] {
            let (upstream, repository) = name.split_once('/').unwrap();
            let matches = pattern
                .parse::<RepositoryPattern>()
                .unwrap()
                .matches(&upstream.parse().unwrap(), &repository.parse().unwrap());
            assert_eq!(matches, expected, "{pattern} against {name}");
        }
        assert!(
            ["*", "ghcr.io", "ghcr.io/app:v1", "ghcr.io/App"]
                .iter()
                .all(|text| text.parse::<RepositoryPattern>().is_err())
        );
    }
}
