//! Has the zTOCs built whose spans are cut to the profiles.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    Error, LayerKey, Learning,
    profile::{Profile, Recut, Shape},
};
use crate::{
    base::{clock::Timestamp, flight::Flights, lru::Lru},
    oci::Digest,
    soci::{Cuts, IndexedLayer},
    store::Key,
    upstream::Remote,
    ztoc::Verdict,
};

/// A cut that no node waits for begins only when no layer has been mounted for this long, or after `LONGEST_YIELD`.
const CALM: Duration = Duration::from_secs(8);
const LONGEST_YIELD: Duration = Duration::from_secs(60);
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(60);

pub struct Recuts {
    running: Flights<LayerKey, ()>,
    failed: Lru<LayerKey, ()>,
    last_mount: AtomicU64,
}

impl Default for Recuts {
    fn default() -> Self {
        let failed = Lru::new(10_000).time_to_live(TRY_AGAIN_AFTER);
        Self { running: Flights::default(), failed, last_mount: AtomicU64::new(0) }
    }
}

impl Recuts {
    pub fn note_mount(&self, began: Timestamp) {
        self.last_mount.fetch_max(began.0, Relaxed);
    }

    /// Notes that an agent's start has begun, or is still reading.
    pub fn note_start(&self) {
        self.note_mount(Timestamp::now());
    }

    async fn yield_to_starts(&self) {
        let deadline = Instant::now() + LONGEST_YIELD;
        while let Some(left) = Timestamp(self.last_mount.load(Relaxed)).after(CALM).left()
            && Instant::now() < deadline
        {
            sleep(left.min(CALM)).await;
        }
    }
}

impl Learning {
    /// Builds again those of the layer's zTOCs that have been lost, and points `layer` at the uniform one.
    pub async fn restore(&self, remote: &Remote, layer: &mut IndexedLayer) -> Result<(), Error> {
        let digest = layer.layer.digest;
        if let Verdict::Indexed(built) = self.indexer.verdict(remote, digest, layer.span_size.into()).await? {
            self.indexer.use_spans(remote.registry(), layer, (built.ztoc, built.ztoc_size)).await?;
        }
        if let Shape::Cut(Recut { cuts, .. }) | Shape::Probing(Recut { cuts, .. }, _) =
            &self.profile(remote.id(), digest).await?.shape
        {
            if cuts.is_refining() {
                self.indexer.verdict(remote, digest, cuts.span_size.into()).await?;
            }
            self.indexer.verdict(remote, digest, cuts.clone()).await?;
        }
        Ok(())
    }

    /// Starts whatever cuts the layer's profile calls for. They rank behind all other builds.
    pub(super) fn recut(self: &Arc<Self>, remote: &Remote, layer: Digest) {
        let (this, remote, name) = (self.clone(), remote.clone(), (remote.id().clone(), layer));
        if self.recuts.failed.contains_key(&name) {
            return;
        }
        drop(self.recuts.running.join(name.clone(), async move {
            let work = async {
                while this.cuts_due(&remote, layer).await?.is_some() {
                    this.recuts.yield_to_starts().await;
                    this.cut_now(&remote, layer).await?;
                }
                Ok::<_, Error>(())
            };
            if let Err(error) = Box::pin(work).await {
                warn!(repository = %remote, %layer, %error, "the layer keeps its spans for now");
                this.recuts.failed.insert(name, ());
            }
        }));
    }

    async fn cuts_due(&self, remote: &Remote, layer: Digest) -> Result<Option<Cuts>, Error> {
        let (profile, rule) = (self.profile(remote.id(), layer).await?, self.rules.of(remote.id()));
        if profile.is_blank() || !rule.index {
            return Ok(None);
        }
        let Some((span_size, uniform)) = self.uniform(remote.id(), layer).await else { return Ok(None) };
        let layout = self.layout(remote.id(), profile.cut().map_or(uniform.ztoc, |cut| cut.ztoc)).await?;
        Ok(layout.and_then(|layout| profile.cuts_due(&layout, span_size)))
    }

    pub async fn cut_now(&self, remote: &Remote, layer: Digest) -> Result<(), Error> {
        let Some(cuts) = self.cuts_due(remote, layer).await? else { return Ok(()) };
        let built = match self.indexer.verdict(remote, layer, cuts.clone()).await? {
            Verdict::Indexed(built) => {
                self.store.copy_to_bucket(&Key::Layout(remote.registry().clone(), built.ztoc)).await?;
                Some(Recut { ztoc: built.ztoc, size: built.ztoc_size, cuts })
            }
            Verdict::Refused(_) => None,
        };
        // A profile that has been reset meanwhile keeps its uniform spans.
        let take = |profile: &mut Profile| {
            if !profile.is_blank() {
                profile.take_shape(built.clone());
            }
        };
        self.change_profile(remote.id(), layer, take).await.map(drop)
    }
}
