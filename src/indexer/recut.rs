//! Builds the further zTOCs that a profile calls for, behind all other builds, and hands out probes.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tracing::warn;

use super::{
    Indexer,
    layer::Verdict,
    profile::{Profile, Recut},
};
use crate::{cache::Error, clock::Timestamp, oci::Digest, soci::IndexedLayer, store::Key, upstream::Remote};

impl Indexer {
    /// Starts the build that is due, if any, and says so.
    pub(super) async fn recut(self: &Arc<Self>, remote: &Remote, layer: Digest) -> Result<bool, Error> {
        let (profile, rule) =
            (self.profile(remote, layer).await?, self.rules.of(remote.registry(), remote.repository()));
        let uniform =
            if profile.hot.is_empty() || !rule.index { None } else { self.uniform_layout(remote, layer).await? };
        let Some((cuts, uniform)) =
            uniform.and_then(|uniform| Some((profile.cuts_due(&uniform, rule.span_size)?, uniform)))
        else {
            return Ok(false);
        };
        let (indexer, remote) = (self.clone(), remote.clone());
        tokio::spawn(async move {
            let work = async {
                let built = match indexer.verdict(&remote, layer, cuts.clone()).await? {
                    Verdict::Indexed(built) => {
                        indexer.store.share(&Key::layout(remote.registry(), &built.ztoc)).await?;
                        Some(Recut { ztoc: built.ztoc, size: built.ztoc_size, cuts: cuts.clone() })
                    }
                    Verdict::Refused(_) => None,
                };
                let take = |profile: &mut Profile| {
                    if profile.cuts_due(&uniform, rule.span_size).as_ref() == Some(&cuts) {
                        profile.take_shape(built.clone());
                    }
                };
                indexer.change_profile(&remote, layer, take).await
            };
            if let Err(error) = work.await {
                warn!(repository = %remote, %layer, %error, "the layer keeps its spans for now");
            }
        });
        Ok(true)
    }

    /// Swaps in the probes that are due, once all are built, and says whether there are any.
    pub async fn add_probes(self: &Arc<Self>, remote: &Remote, layers: &mut [IndexedLayer]) -> Result<bool, Error> {
        if try_join_all(layers.iter().map(|layer| self.recut(remote, layer.layer.digest))).await?.contains(&true) {
            return Ok(false);
        }
        let swapped = try_join_all(layers.iter_mut().map(async |layer| {
            let profile = self.profile(remote, layer.layer.digest).await?;
            let Some(probe) = profile.probe_due(Timestamp::now()) else { return Ok(false) };
            let is_usable = self.layout(remote, probe.ztoc).await?.is_some();
            if is_usable {
                (layer.ztoc, layer.ztoc_size, layer.prefetch) = (probe.ztoc, probe.size, None);
            }
            Ok::<_, Error>(is_usable)
        }));
        Ok(swapped.await?.contains(&true))
    }

    /// Notes that a node is given the probes among these layers. False if other nodes have taken them all.
    pub async fn claim_probes(&self, remote: &Remote, layers: &[IndexedLayer]) -> Result<bool, Error> {
        let claimed = try_join_all(layers.iter().map(async |layer| {
            let (digest, now, mut is_ours) = (layer.layer.digest, Timestamp::now(), false);
            let is_due = |profile: &Profile| profile.probe_due(now).is_some_and(|probe| probe.ztoc == layer.ztoc);
            if is_due(&*self.profile(remote, digest).await?)
                && let Some(layout) = self.layout(remote, layer.ztoc).await?
            {
                let claim = |profile: &mut Profile| {
                    is_ours = is_due(profile);
                    if is_ours {
                        profile.probe_given(now, &layout);
                    }
                };
                self.change_profile(remote, digest, claim).await?;
            }
            Ok::<_, Error>(is_ours)
        }));
        Ok(claimed.await?.contains(&true))
    }
}
