//! Chooses the spans that a node fetches before it mounts an image's layers.

use futures_util::future::try_join_all;

use super::{Error, Learning, length, profile::Shape};
use crate::{
    oci::RepositoryId,
    soci::{IndexedLayer, Layout, Prefetch},
};

/// Returns as many of the first `spans` as fit in `budget`, which counts uncompressed bytes.
pub fn within(mut budget: u64, spans: Vec<usize>, layout: &Layout) -> Vec<usize> {
    let mut fits = |span: &usize| budget.checked_sub(length(&layout.uncompressed(*span))).map(|left| budget = left);
    spans.into_iter().take_while(|span| fits(span).is_some()).collect()
}

impl Learning {
    /// Gives each layer a prefetch of its hot spans, and the zTOC that is cut to fit them if there is one. If the
    /// image's hot spans exceed `prefetch_size`, each layer keeps the same fraction of its own: those that are read
    /// first.
    pub async fn add_prefetch(&self, repository: &RepositoryId, layers: &mut [IndexedLayer]) -> Result<(), Error> {
        let hot = try_join_all(layers.iter().map(async |layer| {
            let profile = self.profile(repository, layer.layer.digest).await?;
            let cut = if let Shape::Cut(cut) = &profile.shape { Some((cut.ztoc, cut.size)) } else { None };
            let ztoc = cut.map_or(layer.spans(), |(ztoc, _)| ztoc);
            let layout = if profile.hot.is_empty() { None } else { self.layout(repository, ztoc).await? };
            let layout = layout.unwrap_or_default();
            let spans = profile.spans(&layout);
            let bytes: u64 = spans.iter().map(|&span| length(&layout.uncompressed(span))).sum();
            Ok::<_, Error>((spans, bytes, layout, cut))
        }))
        .await?;
        let budget = self.rules.of(repository).prefetch_size;
        let fraction = budget as f64 / hot.iter().map(|(_, bytes, ..)| *bytes as f64).sum::<f64>().max(1.0);
        for (layer, (spans, bytes, layout, cut)) in layers.iter_mut().zip(hot) {
            layer.prefetch = Prefetch::of(within((bytes as f64 * fraction) as u64, spans, &layout), &layout);
            if let Some(cut) = cut.filter(|_| layer.prefetch.is_some()) {
                self.indexer.use_spans(&repository.registry, layer, cut).await?;
            }
        }
        Ok(())
    }
}
