//! Decides whether a node should wait for gzip copies, and makes a copy for a mount whose records have been lost.

use std::sync::Arc;

use super::{BuildProgress, Error, Indexer, Verdict, Zstd, explain};
use crate::{
    cache::{RepoBlob, Wanted},
    oci::{Descriptor, Image},
    soci,
    upstream::Remote,
};

/// These rates are in bytes of zstd layers a second. The ratios between them are those that `loadtest zstd` measures.
///
/// A node pulls in full at this rate. A first lazy start takes this share of that time, after its wait for the index.
const PULLED: f64 = 42e6;
const LAZY_SHARE: f64 = 0.3;
/// A replica copies at this rate on each core.
const COPIED_BY_A_CORE: f64 = 0.46 * PULLED;
/// A layer is decoded and hashed serially. We assume that this keeps at most eight cores busy.
const COPIED_OF_A_LAYER: f64 = 8.0 * COPIED_BY_A_CORE;
/// A wait of this many seconds is always worth it, since the first lazy start also teaches the later ones.
const NEGLIGIBLE: f64 = 5.0;

/// Whether a node starts sooner by waiting for copies, of layers that have these bytes `left`, than by a full pull.
fn pays_to_wait(left: &[u64], image_size: f64, cores: usize) -> bool {
    let all = left.iter().map(|&bytes| bytes as f64).sum::<f64>() / (cores as f64 * COPIED_BY_A_CORE);
    let wait = all.max(left.iter().max().map_or(0.0, |&bytes| bytes as f64 / COPIED_OF_A_LAYER));
    wait <= NEGLIGIBLE.max((1.0 - LAZY_SHARE) * image_size / PULLED)
}

impl Indexer {
    /// Whether a node would pull the image in full before it could start lazily, because of copies that are yet to be made.
    pub async fn copies_take_too_long(&self, remote: &Remote, image: &Image) -> bool {
        let (rule, mut left) = (self.rules.of(remote.id()), Vec::new());
        let smallest = explain::min_layer_size(&rule, &image.layers);
        let is_copied = |layer: &&Descriptor| {
            soci::is_zstd(&layer.media_type) && explain::passed_over(&rule, smallest, Zstd::Copied, layer).is_none()
        };
        for layer in image.layers.iter().filter(is_copied) {
            match self.progress.of(&layer.digest) {
                Some(BuildProgress::Building(done)) => left.push(layer.size.saturating_sub(done)),
                _ if self.built(remote.registry(), layer.digest, &rule.span_size.into()).await.is_some() => {}
                _ => left.push(layer.size),
            }
        }
        !pays_to_wait(&left, image.layers.iter().map(|layer| layer.size as f64).sum(), self.queue.cores)
    }

    /// Returns a zstd layer's copy for a node that has mounted it. If no record of it is left, it is made first.
    pub async fn copy_for_mount(self: Arc<Self>, remote: Remote, layer: RepoBlob) -> Result<RepoBlob, Error> {
        let (digest, wanted) = (layer.digest(), Wanted::From(0));
        if !layer.is_zstd().await? {
            return Err(Error::NoCopy);
        }
        let _listed = self.queue.list(digest, &[&Descriptor::new("", digest, layer.size())]);
        let verdict = Box::pin(self.verdict(&remote, digest, self.rules.of(remote.id()).span_size.into()));
        let verdict = self.hurrying(&[digest], verdict).await?;
        let Verdict::Indexed(super::Built { copy: Some(copy), .. }) = verdict else { return Err(Error::NoCopy) };
        layer.record_copy(copy).await;
        Ok(layer.copy(copy, wanted).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_waits_for_few_bytes_or_for_many_cores() {
        let (pytorch, size) = ([100_000_000, 1_700_000_000, 1_000_000_000], 2.8e9);
        assert_eq!([2, 3, 4].map(|cores| pays_to_wait(&pytorch, size, cores)), [false, false, true]);
        assert!(pays_to_wait(&[500_000_000], size, 2), "most of the image has its copies");
        assert!(pays_to_wait(&[50_000_000], 5e7, 1) && pays_to_wait(&[], 0.0, 1));
    }
}
