//! The `[[on_push]]` rules, which say what the proxy does when an image is pushed.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use super::{
    pattern::{RepositoryPattern, TagPattern},
    value::text_or_number,
};
use crate::oci::{RegistryName, Repository, Tag};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SociVersion {
    V1,
    V2,
}

impl<'de> Deserialize<'de> for SociVersion {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        text_or_number(from)
    }
}

impl FromStr for SociVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().trim_start_matches(['v', 'V']) {
            "1" => Ok(Self::V1),
            "2" => Ok(Self::V2),
            _ => Err(format!("{text:?} is not v1 or v2")),
        }
    }
}

/// Which pushes are warmed, and what is published for them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PushRule {
    repositories: Vec<RepositoryPattern>,
    tags: Option<Vec<TagPattern>>,
    pub publish: Option<SociVersion>,
}

impl PushRule {
    pub fn matches(&self, upstream: &RegistryName, repository: &Repository, tag: &Tag) -> bool {
        self.repositories.iter().any(|pattern| pattern.matches(upstream, repository))
            && self.tags.as_ref().is_none_or(|tags| tags.iter().any(|pattern| pattern.matches(tag)))
    }
}
