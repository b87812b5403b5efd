//! Starts the builds of the further zTOCs that a profile calls for, and hands out probes. These builds rank behind all
//! others.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tracing::warn;

use super::{
    Error, Learning,
    profile::{Profile, Recut, Shape},
};
use crate::{clock::Timestamp, indexer::Verdict, oci::Digest, soci::IndexedLayer, store::Key, tasks, upstream::Remote};

impl Learning {
    /// Builds again those of the layer's zTOCs that have been lost, and points `layer` at the uniform one.
    pub async fn restore(&self, remote: &Remote, layer: &mut IndexedLayer) -> Result<(), Error> {
        let digest = layer.layer.digest;
        if let Shape::Cut(recut) | Shape::Probing(recut, _) = &self.profile(remote.id(), digest).await?.shape {
            self.indexer.verdict(remote, digest, recut.cuts.clone()).await?;
        }
        if let Verdict::Indexed(built) = self.indexer.verdict(remote, digest, layer.span_size.into()).await? {
            self.indexer.use_spans(remote.registry(), layer, (built.ztoc, built.ztoc_size)).await?;
        }
        Ok(())
    }

    /// Starts the build that the profile calls for, and returns whether there is one.
    pub(super) async fn recut(self: &Arc<Self>, remote: &Remote, layer: Digest) -> Result<bool, Error> {
        let (profile, rule) = (self.profile(remote.id(), layer).await?, self.rules.of(remote.id()));
        let uniform =
            if profile.hot.is_empty() || !rule.index { None } else { self.uniform_layout(remote.id(), layer).await? };
        let Some((cuts, uniform)) =
            uniform.and_then(|uniform| Some((profile.cuts_due(&uniform, rule.span_size)?, uniform)))
        else {
            return Ok(false);
        };
        let (learning, remote) = (self.clone(), remote.clone());
        tasks::start_job("the cutting of a layer", async move {
            let work = async {
                let built = match learning.indexer.verdict(&remote, layer, cuts.clone()).await? {
                    Verdict::Indexed(built) => {
                        learning.store.copy_to_bucket(&Key::Layout(remote.registry().clone(), built.ztoc)).await?;
                        Some(Recut { ztoc: built.ztoc, size: built.ztoc_size, cuts: cuts.clone() })
                    }
                    Verdict::Refused(_) => None,
                };
                let take = |profile: &mut Profile| {
                    if profile.cuts_due(&uniform, rule.span_size).as_ref() == Some(&cuts) {
                        profile.take_shape(built.clone());
                    }
                };
                learning.change_profile(remote.id(), layer, take).await
            };
            if let Err(error) = work.await {
                warn!(repository = %remote, %layer, %error, "the layer keeps its spans for now");
            }
        });
        Ok(true)
    }

    /// Replaces layers' zTOCs with the probes that are due, and returns whether there are any. It replaces none while
    /// one of the image's layers is still being cut.
    pub async fn add_probes(self: &Arc<Self>, remote: &Remote, layers: &mut [IndexedLayer]) -> Result<bool, Error> {
        if try_join_all(layers.iter().map(|layer| self.recut(remote, layer.layer.digest))).await?.contains(&true) {
            return Ok(false);
        }
        let swapped = try_join_all(layers.iter_mut().map(async |layer| {
            let profile = self.profile(remote.id(), layer.layer.digest).await?;
            let Some(probe) = profile.probe_due(Timestamp::now()) else { return Ok(false) };
            let is_usable = self.layout(remote.id(), probe.ztoc).await?.is_some();
            if is_usable {
                self.indexer.use_spans(remote.registry(), layer, (probe.ztoc, probe.size)).await?;
                layer.prefetch = None;
            }
            Ok::<_, Error>(is_usable)
        }));
        Ok(swapped.await?.contains(&true))
    }

    /// Records that one node gets the probes among these layers. Returns false if other nodes have taken them all.
    pub async fn claim_probes(&self, remote: &Remote, layers: &[IndexedLayer]) -> Result<bool, Error> {
        let claimed = try_join_all(layers.iter().map(async |layer| {
            let (digest, now, mut is_ours) = (layer.layer.digest, Timestamp::now(), false);
            let is_due = |profile: &Profile| profile.probe_due(now).is_some_and(|probe| probe.ztoc == layer.spans());
            if is_due(&*self.profile(remote.id(), digest).await?)
                && let Some(layout) = self.layout(remote.id(), layer.spans()).await?
            {
                let claim = |profile: &mut Profile| {
                    is_ours = is_due(profile);
                    if is_ours {
                        profile.probe_given(now, &layout);
                    }
                };
                self.change_profile(remote.id(), digest, claim).await?;
            }
            Ok::<_, Error>(is_ours)
        }));
        Ok(claimed.await?.contains(&true))
    }
}
