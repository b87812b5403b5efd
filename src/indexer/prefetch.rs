//! Stored profiles, and the prefetch that an image's layers get from them.

use std::{ops::Range, sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::{
    Indexer,
    layer::Verdict,
    profile::{Profile, Shape},
};
use crate::{
    cache::Error,
    oci::Digest,
    soci::{IndexedLayer, Layout, Prefetch},
    store::Key,
    upstream::Remote,
};

/// Then the store is asked again: another replica may have learnt more.
pub const PROFILE_HELD_FOR: Duration = Duration::from_secs(5);

/// A layer's profile, for operators.
#[derive(Clone, Serialize, Deserialize)]
pub struct Learnt {
    /// Uncompressed offsets, in the order of their first read.
    pub hot: Vec<Range<u64>>,
    pub starts: u32,
    pub generation: u32,
    pub settled: bool,
    /// Whether its spans have been cut to it.
    pub cut: bool,
}

impl Learnt {
    pub fn bytes(&self) -> u64 {
        self.hot.iter().map(length).fold(0, u64::saturating_add)
    }
}

fn length(bytes: &Range<u64>) -> u64 {
    bytes.end.saturating_sub(bytes.start)
}

/// The first of `spans` that fit in `budget`, uncompressed.
pub fn within(mut budget: u64, spans: Vec<usize>, layout: &Layout) -> Vec<usize> {
    let mut fits = |span: &usize| budget.checked_sub(length(&layout.uncompressed(*span))).map(|left| budget = left);
    spans.into_iter().take_while(|span| fits(span).is_some()).collect()
}

fn key(remote: &Remote, layer: &Digest) -> Key {
    Key::profile(remote.registry(), remote.repository(), layer)
}

impl Indexer {
    pub(super) async fn profile(&self, remote: &Remote, layer: Digest) -> Result<Arc<Profile>, Error> {
        let name = (remote.key(), layer);
        if let Some(profile) = self.profiles.get(&name) {
            return Ok(profile);
        }
        let profile = self.store.find_json(&key(remote, &layer)).await?;
        Ok(self.profiles.get_with(name, || profile.unwrap_or_default()))
    }

    pub(super) async fn change_profile(
        &self,
        remote: &Remote,
        layer: Digest,
        change: impl FnMut(&mut Profile),
    ) -> Result<Arc<Profile>, Error> {
        let changed = Arc::new(self.store.update(&key(remote, &layer), change).await?);
        self.profiles.insert((remote.key(), layer), changed.clone());
        self.watches.resume(&(remote.key(), layer));
        Ok(changed)
    }

    /// That of its first zTOC under today's settings.
    pub(super) async fn uniform_layout(&self, remote: &Remote, layer: Digest) -> Result<Option<Arc<Layout>>, Error> {
        let cuts = self.rules.of(remote.registry(), remote.repository()).span_size.into();
        match self.store.recall_json(&super::layer::key(remote, &layer, &cuts)).await {
            Some(Verdict::Indexed(built)) => self.layout(remote, built.ztoc).await,
            _ => Ok(None),
        }
    }

    pub(super) async fn layout(&self, remote: &Remote, ztoc: Digest) -> Result<Option<Arc<Layout>>, Error> {
        if let Some(layout) = self.layouts.get(&ztoc) {
            return Ok(Some(layout));
        }
        let stored = self.store.find_json(&Key::layout(remote.registry(), &ztoc)).await?;
        Ok(stored.map(|layout| self.layouts.get_with(ztoc, || layout)))
    }

    /// `None` until a start has been seen.
    pub async fn learnt(&self, remote: &Remote, layer: Digest) -> Result<Option<Learnt>, Error> {
        let profile = self.profile(remote, layer).await?;
        let (starts, generation, settled) = (profile.starts(), profile.generation, profile.is_settled());
        Ok((starts > 0).then(|| Learnt {
            hot: profile.hot.clone(),
            starts,
            generation,
            settled,
            cut: matches!(profile.shape, Shape::Cut(_)),
        }))
    }

    /// Replaces all that is known of the layer's starts.
    pub async fn set_profile(&self, remote: &Remote, layer: Digest, hot: Vec<Range<u64>>) -> Result<(), Error> {
        self.change_profile(remote, layer, |profile| *profile = Profile::given(hot.clone())).await.map(drop)
    }

    /// Gives each layer its share of the image's `prefetch_size`, for what it read first, and the zTOC that
    /// is cut to that.
    pub async fn add_prefetch(&self, remote: &Remote, layers: &mut [IndexedLayer]) -> Result<(), Error> {
        let hot = try_join_all(layers.iter().map(async |layer| {
            let profile = self.profile(remote, layer.layer.digest).await?;
            let ztoc =
                if let Shape::Cut(cut) = &profile.shape { (cut.ztoc, cut.size) } else { (layer.ztoc, layer.ztoc_size) };
            let layout = if profile.hot.is_empty() { None } else { self.layout(remote, ztoc.0).await? };
            let layout = layout.unwrap_or_default();
            let spans = profile.spans(&layout);
            let bytes: u64 = spans.iter().map(|&span| length(&layout.uncompressed(span))).sum();
            Ok::<_, Error>((spans, bytes, layout, ztoc))
        }))
        .await?;
        let budget = self.rules.of(remote.registry(), remote.repository()).prefetch_size;
        let share = budget as f64 / hot.iter().map(|(_, bytes, ..)| *bytes as f64).sum::<f64>().max(1.0);
        for (layer, (spans, bytes, layout, ztoc)) in layers.iter_mut().zip(hot) {
            layer.prefetch = Prefetch::of(within((bytes as f64 * share) as u64, spans, &layout), &layout);
            if layer.prefetch.is_some() {
                (layer.ztoc, layer.ztoc_size) = ztoc;
            }
        }
        Ok(())
    }
}
