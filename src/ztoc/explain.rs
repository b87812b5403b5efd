//! Tells operators the indexing state of a layer. Nothing here starts a build.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    Error, Indexer, Zstd,
    fit::LayerFit,
    layer::Verdict,
    progress::BuildProgress,
    unindexed::{Unindexed, UnindexedCode},
};
use crate::{
    config::Rule,
    oci::{Descriptor, Digest, RegistryName},
    soci,
    store::{Key, Prefix},
    upstream::Remote,
};

const CHANGE_SETTING: &str = "Change that setting, if the image is worth indexing.";
const SET_INDEX: &str = "Set index = true in a rule, if the image is worth indexing.";
const USE_GZIP: &str = "Push the image with gzip layers.";
const SET_LAZY_ZSTD: &str = "The agent needs no setting. For the stock snapshotter, set lazy_zstd = true if all nodes pull through CRI, or use the image's -soci tag.";
const ZSTD_IS_OFF: &str = "it is compressed with zstd, no agent has asked for it, and lazy_zstd is off";
const REBUILD: &str = "Build that layer without it, or move it to a small layer of its own.";

const USUAL_MIN_LAYER_SIZE: u64 = 10 << 20;
const MANY_LAYERS: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum LayerState {
    NotAsked,
    Queued,
    /// Another replica is building it.
    Elsewhere,
    Building {
        done: u64,
    },
    Indexed {
        /// If its zTOC had to be corrected to give the files of a full pull, the first entry that called for that.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        corrected_at: Option<String>,
    },
    /// Nodes download it whole.
    Unindexed {
        reason: String,
        /// What an operator can do about it.
        remedy: String,
    },
}

impl LayerState {
    pub fn is_under_way(&self) -> bool {
        matches!(self, Self::Queued | Self::Elsewhere | Self::Building { .. })
    }

    pub fn describe(&self, size: u64) -> String {
        match self {
            Self::NotAsked => "not indexed yet".into(),
            Self::Queued => "waiting for its turn".into(),
            Self::Elsewhere => "being indexed by another replica".into(),
            Self::Building { done } => format!("being indexed, {}%", done.saturating_mul(10) / size.max(1) * 10),
            Self::Indexed { corrected_at: None } => "indexed".into(),
            Self::Indexed { corrected_at: Some(entry) } => format!("indexed, and corrected for the entry \"{entry}\""),
            Self::Unindexed { reason, .. } => format!("not lazy: {reason}"),
        }
    }
}

/// Returns the size below which this image's layers are not indexed. A node downloads and unpacks those one after
/// another, which takes a tenth of a second even for a tiny one. That matters only if there are many.
pub(super) fn min_layer_size(rule: &Rule, layers: &[Descriptor]) -> u64 {
    let are_many = layers.iter().filter(|layer| layer.size < USUAL_MIN_LAYER_SIZE).count() >= MANY_LAYERS;
    rule.min_layer_size.unwrap_or(if are_many { 100 << 10 } else { USUAL_MIN_LAYER_SIZE })
}

/// Why a layer gets no zTOC, as far as its descriptor tells, and the remedy.
pub(super) fn passed_over(
    rule: &Rule,
    smallest: u64,
    zstd: Zstd,
    layer: &Descriptor,
) -> Option<(String, &'static str)> {
    if !rule.index {
        Some(("a rule turns indexing off, or nodes need this image to reach the proxy".into(), SET_INDEX))
    } else if layer.size < smallest {
        Some((format!("it is smaller than min_layer_size, {}", bytesize::ByteSize(smallest)), CHANGE_SETTING))
    } else {
        unreadable(zstd, layer)
    }
}

/// Why a layer of this media type gets no zTOC, and the remedy.
pub(super) fn unreadable(zstd: Zstd, layer: &Descriptor) -> Option<(String, &'static str)> {
    if zstd.admits(layer) {
        None
    } else if soci::is_zstd(&layer.media_type) {
        Some((ZSTD_IS_OFF.into(), SET_LAZY_ZSTD))
    } else {
        Some((format!("SOCI cannot load {:?} lazily", layer.media_type), USE_GZIP))
    }
}

impl Indexer {
    /// Lists the span sizes at which the layer has been indexed, under any settings.
    pub async fn span_sizes(&self, registry: &RegistryName, layer: Digest) -> Result<Vec<u64>, Error> {
        let size = |key: Key| match key {
            Key::Verdict(_, _, recipe) => recipe.strip_prefix(&format!("r{}-", soci::REVISION))?.parse().ok(),
            _ => None,
        };
        let listed = self.store.list(&Prefix::VerdictsOf(registry.clone(), layer)).await?;
        Ok(BTreeSet::from_iter(listed.into_iter().filter_map(|(key, _)| size(key))).into_iter().collect())
    }

    /// Returns the state of the layer at `at` among an image's `layers`. `zstd` is set if the image has an index for agents.
    pub async fn state_of(
        &self,
        remote: &Remote,
        layers: &[Descriptor],
        at: usize,
        zstd: Option<Zstd>,
    ) -> Result<LayerState, Error> {
        let (rule, layer) = (self.rules.of(remote.id()), &layers[at]);
        let zstd = zstd.or(self.progress.of(&layer.digest).map(|_| Zstd::Copied)).unwrap_or((&rule).into());
        let passed_over = passed_over(&rule, min_layer_size(&rule, layers), zstd, layer);
        Ok(match (passed_over, self.progress.of(&layer.digest)) {
            (Some((reason, remedy)), _) => LayerState::Unindexed { reason, remedy: remedy.into() },
            (_, Some(BuildProgress::Queued)) => LayerState::Queued,
            (_, Some(BuildProgress::Elsewhere)) => LayerState::Elsewhere,
            (_, Some(BuildProgress::Building(done))) => LayerState::Building { done },
            (None, None) => match self.stored_verdict(remote, layer.digest, &rule.span_size.into()).await? {
                Some(Verdict::Indexed(built)) if built.copy.is_some() && zstd == Zstd::LeftOut => {
                    LayerState::Unindexed { reason: ZSTD_IS_OFF.into(), remedy: SET_LAZY_ZSTD.into() }
                }
                Some(Verdict::Indexed(_)) => match self.stored_fit(remote, layers, at, zstd).await {
                    Some(LayerFit::Refused(reason)) => LayerState::Unindexed { reason, remedy: REBUILD.into() },
                    Some(LayerFit::Corrected { because, .. }) => LayerState::Indexed { corrected_at: Some(because) },
                    Some(LayerFit::Exact { .. }) | None => LayerState::Indexed { corrected_at: None },
                },
                Some(Verdict::Refused(Unindexed { code, reason })) => {
                    let remedy = if code == UnindexedCode::Uncopyable { USE_GZIP } else { REBUILD };
                    LayerState::Unindexed { reason, remedy: remedy.into() }
                }
                None => LayerState::NotAsked,
            },
        })
    }
}
