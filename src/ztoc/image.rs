//! Chooses the zTOCs that make up an image's index, or decides that the image is better off without one.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use bytesize::ByteSize;
use futures_util::future::try_join_all;
use tracing::{info, warn};

use super::{
    Error, Indexer, Verdict, explain,
    fit::{LayerFit, Stack},
};
use crate::{
    config::Rule,
    manifests::config_of,
    oci::{Descriptor, Digest, Image, Manifest},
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

pub const AMBIGUOUS: &str = "its manifest has a key twice or in another case, so containerd could read it differently";

/// The zTOCs for an image, or the reason that it gets none.
type Selection = Result<Vec<IndexedLayer>, String>;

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

pub(super) struct Recipe {
    /// Layers of at least this size are indexed, and so are those in `also`.
    pub smallest: u64,
    pub also: BTreeSet<Digest>,
    pub zstd: Zstd,
    pub span_size: u64,
}

impl Indexer {
    /// Returns the image's zTOCs in layer order. They are stored, but not yet announced. An empty list is final,
    /// while an error may be retried.
    ///
    /// Nodes may have mounted the layers in `earlier`, so those are indexed whatever their size.
    pub async fn index(
        self: &Arc<Self>,
        remote: &Remote,
        manifest: &Manifest,
        zstd: Zstd,
        earlier: BTreeSet<Digest>,
    ) -> Result<Vec<IndexedLayer>, Error> {
        let (rule, layers) =
            (self.rules.of(remote.id()), manifest.image().map(|image| image.layers).unwrap_or_default());
        let smallest = if rule.index { explain::min_layer_size(&rule, &layers) } else { u64::MAX };
        self.follow(remote, manifest, Recipe { smallest, also: earlier, zstd, span_size: rule.span_size }).await
    }

    /// Like [`Indexer::index`], but with the layers and the span size of an earlier index, whatever the settings are now.
    pub async fn index_again(
        self: &Arc<Self>,
        remote: &Remote,
        manifest: &Manifest,
        earlier: &[IndexedLayer],
    ) -> Result<Vec<IndexedLayer>, Error> {
        let recipe = Recipe {
            smallest: u64::MAX,
            also: earlier.iter().map(|own| own.layer.digest).collect(),
            zstd: if earlier.iter().any(|layer| layer.copy.is_some()) { Zstd::Copied } else { Zstd::LeftOut },
            span_size: earlier.first().map_or(self.rules.of(remote.id()).span_size, |layer| layer.span_size),
        };
        self.follow(remote, manifest, recipe).await
    }

    async fn follow(
        self: &Arc<Self>,
        remote: &Remote,
        manifest: &Manifest,
        recipe: Recipe,
    ) -> Result<Vec<IndexedLayer>, Error> {
        Ok(Box::pin(self.choose(remote, manifest, recipe)).await?.unwrap_or_else(|reason| {
            warn!(repository = %remote, manifest = %manifest.digest, "the image gets no index: {reason}");
            self.refusals.insert(manifest.digest, reason);
            Vec::new()
        }))
    }

    fn is_chosen(&self, remote: &Remote, recipe: &Recipe, layer: &Descriptor) -> bool {
        let is_wanted = layer.size >= recipe.smallest || recipe.also.contains(&layer.digest);
        let unreadable = explain::unreadable(recipe.zstd, layer).filter(|_| is_wanted);
        if let Some((reason, _)) = unreadable.as_ref().filter(|_| self.logged.add(layer.digest)) {
            info!(repository = %remote, layer = %layer.digest, "the layer is served without an index: {reason}");
        }
        is_wanted && unreadable.is_none()
    }

    pub(super) async fn choose(
        self: &Arc<Self>,
        remote: &Remote,
        manifest: &Manifest,
        recipe: Recipe,
    ) -> Result<Selection, Error> {
        if manifest.is_ambiguous() {
            return Ok(Err(AMBIGUOUS.into()));
        }
        let Some(image) = &manifest.image().filter(Image::is_runnable) else { return Ok(Ok(Vec::new())) };
        if image.layers.len() > MAX_LAYERS {
            return Ok(Err("it has over 1,000 layers".into()));
        }
        let chosen = Vec::from_iter(distinct(image).filter(|layer| self.is_chosen(remote, &recipe, layer)));
        if chosen.is_empty() {
            return Ok(Ok(Vec::new()));
        }
        if let Err(reason) = covers_enough(image, chosen.iter().copied()) {
            return Ok(Err(reason));
        }
        let diff_ids = config_of(&self.cache, remote, image).await?.map(|config| config.diff_ids).unwrap_or_default();
        if let Err(reason) = check_claims(&image.layers, &diff_ids) {
            return Ok(Err(reason));
        }

        let Recipe { zstd, span_size, .. } = recipe;
        let listed = self.queue.list(manifest.digest, &chosen).ok_or(Error::QueueFull)?;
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
                uses_xattrs: built.uses_xattrs,

                prefetch: None,
                copy: built.copy,
            });
        }
        let stack =
            Stack { remote, image: manifest.digest, layers: &image.layers, diff_ids: &diff_ids, span_size, zstd };
        let fitting = self.keep_fitting(&stack, indexed).await?;
        // An image that gets no index must not settle the files of its layers for other images.
        if let Some(reason) = self.objection(&stack, image, &Vec::from_iter(fitting.iter().map(|(own, _)| own))).await?
        {
            return Ok(Err(reason));
        }
        let settled = fitting.into_iter().map(async |(own, table)| {
            Ok::<_, Error>(self.settle_table(remote, own.layer.digest, table).await?.then_some(own))
        });
        let settled = Vec::from_iter(try_join_all(settled).await?.into_iter().flatten());
        Ok(self.objection(&stack, image, &Vec::from_iter(&settled)).await?.map_or(Ok(settled), Err))
    }

    /// Says why an index with only these layers would be worse than none.
    async fn objection(
        self: &Arc<Self>,
        stack: &Stack<'_>,
        image: &Image,
        lazy: &[&IndexedLayer],
    ) -> Result<Option<String>, Error> {
        let Some(first) = lazy.first() else { return Ok(None) };
        Ok(match covers_enough(image, lazy.iter().map(|own| &own.layer)) {
            Err(reason) => Some(reason),
            Ok(()) if first.layer.digest == image.layers[0].digest => None,
            Ok(()) => self.objection_to_lowest(stack).await?.map(String::from),
        })
    }

    /// Corrects the zTOCs that need it, and leaves out those that cannot give the files of a full pull. Each layer
    /// comes with the digest of its table of files, if that depends on the layers below.
    async fn keep_fitting(
        self: &Arc<Self>,
        stack: &Stack<'_>,
        indexed: Vec<IndexedLayer>,
    ) -> Result<Vec<(IndexedLayer, Option<Digest>)>, Error> {
        let is_at = |layer: &IndexedLayer, at: usize| stack.layers[at].digest == layer.layer.digest;
        let places = Vec::from_iter((0..stack.layers.len()).filter(|&at| indexed.iter().any(|layer| is_at(layer, at))));
        let fits = self.fits(stack, &places).await?;
        let fitting = indexed.into_iter().filter_map(|layer| {
            let own = places.iter().zip(&fits).filter(|&(&at, _)| is_at(&layer, at));
            match LayerFit::for_all(own.map(|(_, fit)| fit.clone()))? {
                LayerFit::Exact { table } => Some((layer, table)),
                LayerFit::Corrected { ztoc, table, .. } => {
                    let (spans_from, uses_xattrs) = (Some(layer.ztoc), layer.uses_xattrs || ztoc.uses_xattrs);
                    Some((
                        IndexedLayer { ztoc: ztoc.digest, ztoc_size: ztoc.size, spans_from, uses_xattrs, ..layer },
                        table,
                    ))
                }
                LayerFit::Refused(_) => None,
            }
        });
        Ok(fitting.collect())
    }
}

fn distinct(image: &Image) -> impl Iterator<Item = &Descriptor> {
    let mut seen = HashSet::new();
    image.layers.iter().filter(move |layer| seen.insert(layer.digest))
}

/// Checks that a node pairs each layer with the diff ID that we do, and mounts it as our index says.
fn check_claims(layers: &[Descriptor], diff_ids: &[Digest]) -> Result<(), String> {
    if diff_ids.len() != layers.len() {
        return Err("its config does not give one diff ID for each layer".into());
    }
    let mut claimed = HashMap::new();
    for (layer, diff_id) in layers.iter().zip(diff_ids) {
        // containerd passes such annotations to the snapshotter, where they choose the index and the layer's size.
        let is_label = |key: &String| key.starts_with("containerd.io/snapshot/") && key.contains("soci");
        let fault = match () {
            // containerd would unpack the image once more, with a config that stands among the layers.
            () if !layer.is_layer() => "is not a layer to containerd",
            // When the snapshotter unpacks a layer itself, it checks only the last diff ID that is named for it.
            () if *claimed.entry(layer.digest).or_insert(diff_id) != diff_id => "has two diff IDs",
            () if layer.annotations.keys().any(is_label) => "has an annotation that gives orders to the snapshotter",
            () => continue,
        };
        return Err(format!("its entry {} {fault}", layer.digest));
    }
    Ok(())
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
