//! Chooses the zTOCs that make up an image's index, or decides that the image is better off without one.

use std::{collections::HashSet, sync::Arc};

use bytesize::ByteSize;
use futures_util::future::try_join_all;
use tracing::{info, warn};

use super::{
    Error, Indexer, Verdict,
    exact::{Outcome, Stack},
    explain,
};
use crate::{
    config::Rule,
    manifests::config_of,
    oci::{Descriptor, Digest, Image},
    soci::{self, IndexedLayer},
    upstream::Remote,
};

/// overlayfs stacks at most 500 layers, so no image that can run has more than this.
const MAX_LAYERS: usize = 1000;

/// With an index, a node downloads and unpacks the other layers strictly one after another. With none, containerd
/// downloads while it unpacks. An index that leaves out more than this share of an image's bytes therefore gains
/// little, and soon loses. `loadtest left-out` measures the point.
const MOST_LEFT_OUT: f64 = 2.0 / 3.0;
/// Leaving out this much costs about a second either way.
const NEGLIGIBLE: f64 = (64 << 20) as f64;

const WHITEOUTS: &str =
    "its lowest layer has whiteouts, which the snapshotter leaves behind when it unpacks that layer";

/// The zTOCs for an image, or the reason that it gets none.
type Choice = Result<Vec<IndexedLayer>, String>;

/// What an index does with zstd layers.
#[derive(Clone, Copy, PartialEq)]
pub enum Zstd {
    LeftOut,
    Copied,
}

/// A v1 index that the proxy serves follows `lazy_zstd`.
impl From<&Rule> for Zstd {
    fn from(rule: &Rule) -> Self {
        if rule.lazy_zstd { Self::Copied } else { Self::LeftOut }
    }
}

impl Zstd {
    /// Whether a layer of this media type may get a zTOC.
    pub(super) fn admits(self, layer: &Descriptor) -> bool {
        soci::is_indexable(&layer.media_type) || (self == Self::Copied && soci::is_zstd(&layer.media_type))
    }
}

struct Recipe<'a> {
    layers: Vec<&'a Descriptor>,
    zstd: Zstd,
    span_size: u64,
    disable_xattrs: bool,
    is_checked: bool,
}

impl Indexer {
    /// Returns the image's zTOCs in layer order. They are stored, but not yet announced. An empty list is final,
    /// while an error may be retried.
    pub async fn index(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
        zstd: Zstd,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let smallest = explain::min_layer_size(&self.rules.of(remote.id()), &image.layers);
        self.follow(remote, name, image, self.recipe(remote, image, smallest, zstd)).await
    }

    /// Like [`Indexer::index`], but with the layers and the span size of an earlier index, whatever the settings are now.
    pub async fn index_again(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
        earlier: &[IndexedLayer],
    ) -> Result<Vec<IndexedLayer>, Error> {
        let rule = self.rules.of(remote.id());
        let layers =
            distinct(image).filter(|layer| earlier.iter().any(|own| own.layer.digest == layer.digest)).collect();
        let span_size = earlier.first().map_or(rule.span_size, |layer| layer.span_size);
        let zstd = if earlier.iter().any(|layer| layer.copy.is_some()) { Zstd::Copied } else { Zstd::LeftOut };
        let recipe = Recipe { layers, zstd, span_size, disable_xattrs: rule.disable_xattrs, is_checked: true };
        self.follow(remote, name, image, recipe).await
    }

    /// Returns the zTOCs that an earlier version would have announced, for repairs. Those versions had one default
    /// `min_layer_size` for all images, and version 0.1.0 did not check mounts.
    pub async fn index_as_before(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
        is_checked: bool,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let smallest = self.rules.of(remote.id()).min_layer_size.unwrap_or(explain::USUAL_MIN_LAYER_SIZE);
        let recipe = self.recipe(remote, image, smallest, Zstd::LeftOut);
        let recipe = Recipe { disable_xattrs: recipe.disable_xattrs || !is_checked, is_checked, ..recipe };
        self.follow(remote, name, image, recipe).await
    }

    fn recipe<'a>(&self, remote: &Remote, image: &'a Image, smallest: u64, zstd: Zstd) -> Recipe<'a> {
        let rule = self.rules.of(remote.id());
        let layers = distinct(image)
            .take(MAX_LAYERS + 1)
            .filter(|layer| self.is_chosen(remote, &rule, smallest, zstd, layer))
            .collect();
        Recipe { layers, zstd, span_size: rule.span_size, disable_xattrs: rule.disable_xattrs, is_checked: true }
    }

    fn is_chosen(&self, remote: &Remote, rule: &Rule, smallest: u64, zstd: Zstd, layer: &Descriptor) -> bool {
        let Some((reason, _)) = explain::passed_over(rule, smallest, zstd, layer) else { return true };
        if rule.index && layer.size >= smallest && self.logged.entry(layer.digest).or_default().is_fresh() {
            info!(repository = %remote, layer = %layer.digest, "the layer is served without an index: {reason}");
        }
        false
    }

    async fn follow(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
        recipe: Recipe<'_>,
    ) -> Result<Vec<IndexedLayer>, Error> {
        Ok(Box::pin(self.choose(remote, name, image, recipe)).await?.unwrap_or_else(|reason| {
            warn!(repository = %remote, manifest = %name, "the image gets no index: {reason}");
            self.refusals.insert(name, reason);
            Vec::new()
        }))
    }

    async fn choose(
        self: &Arc<Self>,
        remote: &Remote,
        name: Digest,
        image: &Image,
        recipe: Recipe<'_>,
    ) -> Result<Choice, Error> {
        let Recipe { layers: chosen, zstd, span_size, disable_xattrs, is_checked } = recipe;
        if image.layers.len() > MAX_LAYERS {
            return Ok(Err("it has over 1,000 layers".into()));
        }
        if chosen.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        if is_checked && let Err(reason) = covers_enough(image, chosen.iter().copied()) {
            return Ok(Err(reason));
        }
        let diff_ids = config_of(&self.cache, remote, image).await?.map(|config| config.diff_ids);
        let Some(diff_ids) = diff_ids.filter(|diff_ids| diff_ids.len() == image.layers.len()) else {
            return Ok(Err("its config does not give one diff ID for each layer".into()));
        };

        let listed = self.queue.list(name, &chosen).ok_or(Error::QueueFull)?;
        let verdicts =
            try_join_all(chosen.iter().map(|layer| self.verdict(remote, layer.digest, span_size.into()))).await?;
        drop(listed);
        let mut indexed = Vec::new();
        for (layer, verdict) in chosen.into_iter().zip(verdicts) {
            let Verdict::Indexed(built) = verdict else { continue };
            // The layer's media type has not said that it is compressed with zstd.
            if built.copy.is_some() && zstd == Zstd::LeftOut {
                continue;
            }
            // containerd shares layers between images by diff ID, and cannot verify the diff ID of a lazily loaded
            // layer.
            let mut claims = image.layers.iter().zip(&diff_ids).filter(|(other, _)| other.digest == layer.digest);
            if claims.any(|(claim, &diff_id)| diff_id != built.diff_id || claim.size != built.layer_size) {
                return Ok(Err(format!("layer {} does not have the diff ID and size that it names", layer.digest)));
            }
            indexed.push(IndexedLayer {
                layer: layer.clone(),
                ztoc: built.ztoc,
                ztoc_size: built.ztoc_size,
                span_size,
                spans_from: None,
                serves_xattrs: built.uses_xattrs || !disable_xattrs,
                prefetch: None,
                copy: built.copy,
            });
        }
        if !is_checked {
            return Ok(Ok(indexed));
        }
        let stack = Stack { remote, image: name, layers: &image.layers, diff_ids: &diff_ids, span_size, zstd };
        let exact = self.keep_exact(&stack, indexed).await?;
        let is_lowest_lazy = exact.first().is_none_or(|first| first.layer.digest == image.layers[0].digest);
        Ok(match covers_enough(image, exact.iter().map(|own| &own.layer)) {
            Err(reason) if !exact.is_empty() => Err(reason),
            _ if !is_lowest_lazy && self.lowest_has_whiteouts(&stack).await? => Err(WHITEOUTS.into()),
            _ => Ok(exact),
        })
    }

    /// Corrects the zTOCs that need it, and leaves out those that cannot give the files of a full pull.
    async fn keep_exact(
        self: &Arc<Self>,
        stack: &Stack<'_>,
        indexed: Vec<IndexedLayer>,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let is_at = |layer: &IndexedLayer, at: usize| stack.layers[at].digest == layer.layer.digest;
        let places = Vec::from_iter((0..stack.layers.len()).filter(|&at| indexed.iter().any(|layer| is_at(layer, at))));
        let outcomes = self.outcomes(stack, &places).await?;
        let exact = indexed.into_iter().filter_map(|layer| {
            let own = places.iter().zip(&outcomes).filter(|&(&at, _)| is_at(&layer, at));
            match Outcome::for_all(own.map(|(_, outcome)| outcome.clone()))? {
                Outcome::Exact => Some(layer),
                Outcome::Corrected { ztoc, .. } => Some(IndexedLayer {
                    ztoc: ztoc.digest,
                    ztoc_size: ztoc.size,
                    spans_from: Some(layer.ztoc),
                    serves_xattrs: layer.serves_xattrs || ztoc.uses_xattrs,
                    ..layer
                }),
                Outcome::Refused(_) => None,
            }
        });
        Ok(exact.collect())
    }
}

fn distinct(image: &Image) -> impl Iterator<Item = &Descriptor> {
    let mut seen = HashSet::new();
    image.layers.iter().filter(move |layer| seen.insert(layer.digest))
}

fn covers_enough<'a>(image: &Image, covered: impl Iterator<Item = &'a Descriptor>) -> Result<(), String> {
    let whole: f64 = distinct(image).map(|layer| layer.size as f64).sum();
    let left_out = whole - covered.map(|layer| layer.size as f64).sum::<f64>();
    if left_out <= NEGLIGIBLE.max(MOST_LEFT_OUT * whole) {
        return Ok(());
    }
    let [left_out, whole] = [left_out, whole].map(|size| ByteSize(size as u64));
    Err(format!(
        "an index would leave out {left_out} of its {whole}, and a node pulls what is left out one layer at a time"
    ))
}
