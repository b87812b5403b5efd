//! Checks an index that the proxy did not make, so that a node which mounts it gets the files of a full pull.
//!
//! The proxy indexes the same layers itself, which checks their diff IDs and their files, and compares the zTOCs.

use std::sync::Arc;

use bytes::Bytes;
use serde::de::IgnoredAny;

use super::{Error, Indexer, Verdict, Zstd, image::Recipe};
use crate::{
    base::tasks::{in_background, unblock},
    cache::{Priority, RepoBlob, Wanted},
    config::SpanSize,
    oci::{Descriptor, Digest, Image, Manifest},
    soci::{self, Audit, IndexedLayer, Replay, StoredZtoc},
    upstream::Remote,
};

/// A prefetch artifact that lists the pages of 100,000 files takes about 15 MiB.
const MAX_ARTIFACT: u64 = 32 << 20;

impl Indexer {
    /// Returns the reason why nodes must not mount `image` with `index`, if there is one.
    pub async fn audit(
        self: &Arc<Self>,
        remote: &Remote,
        image: &Manifest,
        index: &Image,
    ) -> Result<Option<String>, Error> {
        let (artifacts, ztocs): (Vec<_>, Vec<_>) = index.layers.iter().partition(|entry| soci::is_prefetch(entry));
        let span_size =
            ztocs.first().and_then(|ztoc| soci::span_size_of(ztoc)).filter(|own| SpanSize::RANGE.contains(own));
        let recipe = Recipe {
            smallest: u64::MAX,
            also: ztocs.iter().filter_map(|ztoc| soci::layer_of(ztoc)).collect(),
            zstd: Zstd::Copied,
            span_size: span_size.unwrap_or(self.rules.of(remote.id()).span_size),
        };
        let ours = match Box::pin(self.choose(remote, image, recipe)).await? {
            Ok(layers) => layers,
            Err(reason) => return Ok(Some(reason)),
        };
        for theirs in ztocs {
            let layer = soci::layer_of(theirs);
            let Some(ours) = ours.iter().find(|own| Some(own.layer.digest) == layer && own.copy.is_none()) else {
                return Ok(Some(format!(
                    "the zTOC {} is not for a layer of this image that can be lazy",
                    theirs.digest
                )));
            };
            if !Box::pin(self.gives_the_same(remote, theirs, ours)).await? {
                return Ok(Some(format!("its zTOC of layer {} does not give that layer's files", ours.layer.digest)));
            }
        }
        // Before version 0.13, the snapshotter would take an artifact for a zTOC. No zTOC is valid JSON.
        for artifact in artifacts {
            let bytes = self.read_up_to(remote, artifact, MAX_ARTIFACT).await?;
            if bytes.is_none_or(|bytes| serde_json::from_slice::<IgnoredAny>(&bytes).is_err()) {
                return Ok(Some(format!("{} is not a prefetch artifact", artifact.digest)));
            }
        }
        Ok(None)
    }

    async fn gives_the_same(
        self: &Arc<Self>,
        remote: &Remote,
        theirs: &Descriptor,
        ours: &IndexedLayer,
    ) -> Result<bool, Error> {
        if soci::xattrs_are_disabled(theirs) && ours.uses_xattrs {
            return Ok(false);
        }
        if theirs.digest == ours.ztoc {
            return Ok(true);
        }
        let turn = self.decoded.acquire().await;
        let most = (soci::MAX_ZTOC as u64).min(2 * ours.ztoc_size + ours.layer.size);
        let Some(bytes) = self.read_up_to(remote, theirs, most).await? else { return Ok(false) };
        let expected = self.decode(remote.registry(), ours.ztoc, ours.ztoc_size).await?;
        let audit = unblock(move || StoredZtoc::decode(&bytes).map(|found| Audit::of(&found, &expected))).await;
        drop(turn);
        let replay = match audit {
            Some(Audit::OtherSpans(replay)) => replay,
            audit => return Ok(matches!(audit, Some(Audit::Same))),
        };
        let Verdict::Indexed(built) = self.verdict(remote, ours.layer.digest, ours.span_size.into()).await? else {
            return Ok(false);
        };
        let _turn = self.queue.turn(ours.layer.digest, ours.layer.size).await;
        let layer = self.cache.find(remote, ours.layer.digest, Wanted::Size).await?;
        Ok(inflate(*replay, layer).await? == Some(built.diff_id))
    }

    async fn read_up_to(&self, remote: &Remote, entry: &Descriptor, most: u64) -> Result<Option<Bytes>, Error> {
        let blob = self.cache.find(remote, entry.digest, Wanted::From(0)).await?;
        Ok(if blob.size() <= most { Some(blob.read_all().await?.into()) } else { None })
    }
}

/// Returns the digest of what the spans inflate to, or `None` if one of them is wrong by itself.
async fn inflate(mut replay: Replay, layer: RepoBlob) -> Result<Option<Digest>, Error> {
    while let Some(mut span) = replay.begin() {
        let mut reader = layer.clone().read(span.compressed(), Priority::Background);
        while let Some(piece) = reader.next().await? {
            let push = move || {
                span.push(piece);
                span
            };
            span = in_background(push).await.ok_or(Error::Thread)?;
        }
        if !replay.end(span) {
            return Ok(None);
        }
    }
    Ok(Some(replay.finish()))
}
