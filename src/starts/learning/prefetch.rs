//! Chooses the spans that a node fetches before its container reads them.

use std::sync::Arc;

use futures_util::future::try_join_all;

use super::{Error, Learning, profile::Profile, ranges::length};
use crate::{
    oci::RepositoryId,
    soci::{IndexedLayer, Layout, Prefetch},
};

/// Unless `prefetch_size` is set, the stock snapshotter is given this many bytes, uncompressed. It gives up on a mount
/// after 30 s by default, and two cores fetch and inflate that much in under 10 s.
const STOCK_PREFETCH: u64 = 3 << 29;

/// Who an index is made for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Audience {
    /// A variant or a published index lasts, so it has no trial.
    Lasting,
    /// A v1 index is for the next nodes, which run the stock snapshotter.
    Stock,
}

/// Returns as many of the first `spans` as fit in `budget`, which counts uncompressed bytes.
pub fn within(mut budget: u64, spans: Vec<usize>, layout: &Layout) -> Vec<usize> {
    let mut fits = |span: &usize| budget.checked_sub(length(&layout.uncompressed(*span))).map(|left| budget = left);
    spans.into_iter().take_while(|span| fits(span).is_some()).collect()
}

/// Returns the most that any one layer may have, if layers that want these sizes share `budget`.
fn fair_share(mut budget: u64, mut wanted: Vec<u64>) -> u64 {
    wanted.sort_unstable();
    for (nth, &size) in wanted.iter().enumerate() {
        let share = budget / (wanted.len() - nth) as u64;
        if size > share {
            return share;
        }
        budget -= size;
    }
    u64::MAX
}

struct Hot {
    profile: Arc<Profile>,
    layout: Arc<Layout>,
    spans: Vec<usize>,
}

impl Learning {
    /// If this is zero, nothing is learnt.
    pub(super) fn budget(&self, repository: &RepositoryId) -> u64 {
        self.rules.of(repository).prefetch_size.unwrap_or(STOCK_PREFETCH)
    }

    /// Gives each layer a prefetch of its hot spans, and the zTOC that is cut to fit them if there is one. If the
    /// image's hot spans exceed the budget, the layers with the most of them keep only those that are read first.
    pub async fn add_prefetch(
        &self,
        repository: &RepositoryId,
        layers: &mut [IndexedLayer],
        audience: Audience,
    ) -> Result<(), Error> {
        let hot = try_join_all(layers.iter().map(|layer| self.hot(repository, layer, audience))).await?;
        let size = |hot: &Hot| hot.spans.iter().map(|&span| length(&hot.layout.uncompressed(span))).sum();
        let share = fair_share(self.budget(repository), hot.iter().map(size).collect());
        for (layer, Hot { layout, spans, .. }) in layers.iter_mut().zip(&hot) {
            layer.prefetch = Prefetch::of(within(share, spans.clone(), layout), layout);
        }
        // An index with no prefetch at all is the plain one.
        let is_plain = layers.iter().all(|layer| layer.prefetch.is_none());
        for (layer, Hot { profile, .. }) in layers.iter_mut().zip(hot) {
            if let Some(cut) = profile.cut().filter(|_| !is_plain) {
                self.indexer.use_spans(&repository.registry, layer, (cut.ztoc, cut.size)).await?;
            }
        }
        Ok(())
    }

    async fn hot(&self, repository: &RepositoryId, layer: &IndexedLayer, audience: Audience) -> Result<Hot, Error> {
        let profile = self.profile(repository, layer.layer.digest).await?;
        let ztoc = profile.cut().map_or(layer.spans(), |cut| cut.ztoc);
        let layout = if profile.hot.is_empty() { None } else { self.layout(repository, ztoc).await? };
        let layout = layout.unwrap_or_default();
        let trial = if audience == Audience::Lasting { Vec::new() } else { profile.trial(&layout) };
        let mut spans = profile.spans(&layout);
        spans.retain(|span| trial.binary_search(span).is_err());
        Ok(Hot { profile, layout, spans })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weights_cannot_take_the_budget_from_the_libraries() {
        assert_eq!(fair_share(1000, vec![20_000, 100, 0, 300]), 600);
        assert_eq!(fair_share(1000, vec![600, 400]), u64::MAX);
        assert_eq!(fair_share(0, vec![1]), 0);
    }
}
