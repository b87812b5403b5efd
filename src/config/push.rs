//! The `[[on_push]]` rules, which say what the proxy does when an image is pushed.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};

use super::{
    pattern::{RepositoryPattern, TagPattern},
    value::{Size, text_or_number},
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

/// How much of a layer's archive goes into one piece.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(into = "Size")]
pub struct PieceSize(pub u64);

impl From<PieceSize> for Size {
    fn from(piece: PieceSize) -> Self {
        Self(piece.0)
    }
}

impl<'de> Deserialize<'de> for PieceSize {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        text_or_number(from)
    }
}

impl FromStr for PieceSize {
    type Err = String;

    /// A smaller size is most likely one whose unit has been forgotten.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            Size(size @ 1024..=0x100_0000_0000) => Ok(Self(size)),
            _ => Err(format!("{text:?} is not a size from 1KiB to 1TiB, such as 512MiB")),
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
    repack: Option<bool>,
    pub split: Option<PieceSize>,
}

impl PushRule {
    pub fn repacks(&self) -> bool {
        self.repack.unwrap_or(self.split.is_some())
    }

    pub fn matches(&self, upstream: &RegistryName, repository: &Repository, tag: &Tag) -> bool {
        self.repositories.iter().any(|pattern| pattern.matches(upstream, repository))
            && self.tags.as_ref().is_none_or(|tags| tags.iter().any(|pattern| pattern.matches(tag)))
    }
}
