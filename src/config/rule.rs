//! Rules, which override settings for some repositories. Each setting is taken from the first rule that matches the
//! repository and sets it.

use std::{str::FromStr, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_with::{DeserializeFromStr, DisplayFromStr, SerializeDisplay, serde_as};

use super::{
    Mistake, is_essential,
    pattern::RepositoryPattern,
    value::{Period, Size, SpanSize, one_of},
};
use crate::oci::{Platform, RepositoryId};

#[serde_as]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RuleConfig {
    repositories: Vec<RepositoryPattern>,
    index: Option<bool>,
    #[serde_as(as = "Option<Vec<DisplayFromStr>>")]
    platforms: Option<Vec<Platform>>,
    span_size: Option<SpanSize>,
    min_layer_size: Option<Size>,
    index_wait: Option<Period>,
    redirect: Option<Redirect>,
    prefetch_size: Option<Size>,
    prefetch_variants: Option<bool>,
    profile_group: Option<String>,
    lazy_zstd: Option<bool>,
    trust_indexes: Option<bool>,
}

impl RuleConfig {
    pub(super) fn check(&self) -> Result<(), Mistake> {
        Mistake::unless(!self.repositories.is_empty(), "repositories", r#"name at least one, or "**" for all"#)?;
        Mistake::unless(
            self.platforms.as_ref().is_none_or(|named| !named.is_empty()),
            "platforms",
            "name at least one, or set index = false",
        )
    }
}

/// When a request for a layer is answered with a signed URL.
#[derive(Clone, Copy, Debug, PartialEq, DeserializeFromStr, SerializeDisplay, strum::Display, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Redirect {
    Never,
    /// The reads of a lazy mount that no start waits for, and its prefetch too while the replica is saturated.
    Background,
    Saturated,
    Always,
}

impl FromStr for Redirect {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        one_of(text)
    }
}

/// The settings that apply to one repository.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub index: bool,
    /// The platforms to index. `None` means linux/amd64 for a multi-platform image, and otherwise the image's only
    /// platform.
    pub platforms: Option<Vec<Platform>>,
    pub span_size: u64,
    /// `None` means that it follows the image's number of small layers.
    pub min_layer_size: Option<u64>,
    pub index_wait: Duration,
    pub redirect: Redirect,
    /// `None` means that it follows each node's mount timeout.
    pub prefetch_size: Option<u64>,
    /// The repositories of an upstream that have the same group borrow each other's profiles.
    pub profile_group: Option<String>,
    pub prefetch_variants: bool,
    pub lazy_zstd: bool,
    /// Whether nodes get the indexes that the upstream has, without any check.
    pub trust_indexes: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rules {
    pub(super) otherwise: Rule,
    pub(super) rules: Arc<[RuleConfig]>,
}

impl Rules {
    pub fn may_redirect(&self) -> bool {
        self.rules
            .iter()
            .filter_map(|rule| rule.redirect)
            .chain([self.otherwise.redirect])
            .any(|when| when != Redirect::Never)
    }

    pub fn of(&self, repository: &RepositoryId) -> Rule {
        let matches = |rule: &&RuleConfig| {
            rule.repositories.iter().any(|pattern| pattern.matches(&repository.registry, &repository.name))
        };
        let otherwise = Rule { index: !is_essential(&repository.name), ..self.otherwise.clone() };
        self.rules.iter().rev().filter(matches).fold(otherwise, |later, rule| Rule {
            index: rule.index.unwrap_or(later.index),
            platforms: rule.platforms.clone().or(later.platforms),
            span_size: rule.span_size.map_or(later.span_size, |size| size.0),
            min_layer_size: rule.min_layer_size.map(|size| size.0).or(later.min_layer_size),
            index_wait: rule.index_wait.map_or(later.index_wait, |wait| wait.0),
            redirect: rule.redirect.unwrap_or(later.redirect),
            prefetch_size: rule.prefetch_size.map(|size| size.0).or(later.prefetch_size),
            profile_group: rule.profile_group.clone().or(later.profile_group),
            prefetch_variants: rule.prefetch_variants.unwrap_or(later.prefetch_variants),
            lazy_zstd: rule.lazy_zstd.unwrap_or(later.lazy_zstd),
            trust_indexes: rule.trust_indexes.unwrap_or(later.trust_indexes),
        })
    }
}
