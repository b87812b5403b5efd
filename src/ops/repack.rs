//! Pushes a copy of an image that is quick to pull in full, for nodes that cannot be lazy.
//!
//! The copy's tag is checked before any work begins, and is moved last.

mod earlier;
mod layer;
mod passes;

use std::{collections::HashMap, sync::Arc};

use futures_util::future::try_join_all;
use parking_lot::Mutex;

pub use self::passes::{PassProgress, PassWatcher};
use self::{
    layer::LayerWork,
    passes::{Passes, SourceLayer},
};
use super::{Destination, Error, push::Push, required_images};
use crate::{
    base::turns::Turns,
    cache::{Cache, Wanted},
    config::PieceSize,
    manifests::{Images, Manifests, PlatformImage, config_of},
    oci::{Descriptor, Digest, Manifest, Reference, Tag},
    policy::Policy,
    repack::{self, PackedLayer},
    soci,
    store::Store,
    upstream::Remote,
    ztoc::AMBIGUOUS,
};

pub struct Repacker {
    pub cache: Arc<Cache>,
    pub images: Arc<Images>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    /// Where the surveys of layers are remembered.
    pub store: Arc<Store>,
}

fn refused<T>(cause: impl Into<String>) -> Result<T, Error> {
    Err(Error::Refused(cause.into()))
}

impl Repacker {
    /// Returns the copy's tag and its manifest. `report` is told of each step, and `watch` of each pass over a layer.
    pub async fn repack(
        &self,
        (from, reference): (&Remote, &Reference),
        (destination, split): (&Destination, Option<PieceSize>),
        report: &(dyn Fn(String) + Sync),
        watch: PassWatcher<'_>,
    ) -> Result<(Tag, Manifest), Error> {
        let source = self.images.original(from, reference).await?;
        let push = Push::new((&self.cache, &self.manifests), from, destination, report);
        let Some(tag) = destination.tag.clone().or_else(|| repack::copy_tag(destination.tag_of(reference)?)) else {
            return refused("the copy needs a tag: give one with --tag");
        };
        let (target, current) = (&push.to, push.current(&tag).await?);
        if current.as_ref().is_some_and(|current| repack::source_of(current).is_none()) && !destination.force {
            return refused(format!("{target}:{tag} exists, and is not a copy that soci-proxy made: --force moves it"));
        }
        let images = required_images(&self.images, from, &source, &destination.platforms).await?;
        if source.is_ambiguous() {
            return refused(AMBIGUOUS);
        }
        let sources = try_join_all(images.iter().map(|image| self.layers_of(from, image))).await?;
        let mut distinct = HashMap::new();
        distinct.extend(sources.iter().flatten().flatten().map(|layer| (layer.diff_id, layer)));

        let platforms = Vec::from_iter(images.iter().map(|image| image.platform.clone()));
        let earlier = earlier::layers(&push, (&tag, current.as_ref()), &platforms, &distinct, split).await;
        let (passes, known) = (Passes { push: &push, watch }, Mutex::new(earlier));
        let work = LayerWork { store: &self.store, split, passes, known, turns: Turns::new(1) };
        // The manifests are pushed only once every layer of every platform has proved sound.
        let mut copies = Vec::new();
        for (image, layers) in images.iter().zip(&sources) {
            copies.push(Box::pin(self.copy(&work, image, layers)).await?);
        }
        let listed = Vec::from_iter(copies.iter().map(|copy| (copy.source, copy.manifest.clone())));
        let copy = if source.image().is_some() { listed[0].1.clone() } else { repack::copy_of_list(&source, &listed) };
        if current.is_some_and(|current| current.digest == copy.digest) {
            report(format!("{target}:{tag} is up to date"));
            return Ok((tag, copy));
        }
        for ImageCopy { manifest, config, carried, .. } in copies {
            push.blobs(carried).await?;
            try_join_all(config.map(|config| push.bytes(config))).await?;
            if manifest.digest != copy.digest {
                push.manifest(None, &manifest).await?;
            }
        }
        let is_carried = |child: &Digest| push.is_to_another_repository() && listed.iter().all(|(own, _)| own != child);
        for child in source.child_digests().filter(is_carried) {
            push.image(&self.manifests.get(from, child).await?).await?;
        }
        push.manifest(Some(&tag), &copy).await?;
        Ok((tag, copy))
    }

    /// Returns the image's layers, with `None` for each that is carried over unread, as a foreign or encrypted one is.
    async fn layers_of(&self, from: &Remote, image: &PlatformImage) -> Result<Vec<Option<SourceLayer>>, Error> {
        let PlatformImage { manifest, image, platform } = image;
        self.policy.check_manifest(from.id(), manifest.digest).await?;
        if platform.is_windows() {
            return refused("it is an image for Windows, whose layers are not unpacked for overlayfs");
        } else if image.annotations.contains_key(soci::INDEX_ANNOTATION) {
            return refused("it is a SOCI v2 image: repack the image that it was made from");
        } else if manifest.is_ambiguous() {
            return refused(AMBIGUOUS);
        }
        let diff_ids = config_of(&self.cache, from, image).await?.map(|config| config.diff_ids);
        let Some(diff_ids) = diff_ids.filter(|ids| ids.len() == image.layers.len()) else {
            return refused(format!("the config of its image for {platform} does not have one diff ID for each layer"));
        };
        let layer = |(at, (blob, diff_id)): (usize, (&Descriptor, Digest))| {
            let name = format!("layer {} ({})", at + 1, blob.digest.short());
            (soci::is_archive(&blob.media_type) && !blob.is_foreign()).then(|| SourceLayer {
                blob: blob.clone(),
                diff_id,
                name,
            })
        };
        Ok(image.layers.iter().zip(diff_ids).enumerate().map(layer).collect())
    }

    async fn copy(
        &self,
        work: &LayerWork<'_>,
        PlatformImage { manifest, image, .. }: &PlatformImage,
        layers: &[Option<SourceLayer>],
    ) -> Result<ImageCopy, Error> {
        let packed = work.image(layers).await?;
        let mut config = None;
        if packed.iter().any(|pieces| pieces.len() > 1) {
            let old =
                self.cache.find(work.passes.push.from, image.config.digest, Wanted::From(0)).await?.read_all().await?;
            config = Some(repack::config_with(&old, &packed).map_or_else(|| refused("its config is malformed"), Ok)?);
        }
        let is_kept = |blob: &Descriptor, own: &[PackedLayer]| own.iter().all(|own| own.blob.digest == blob.digest);
        let kept = image.layers.iter().zip(&packed).filter(|(blob, own)| is_kept(blob, own));
        let carried = kept.map(|(blob, _)| blob).chain(config.is_none().then_some(&image.config)).cloned();
        let copy = repack::copy_of_image(manifest, config.as_deref(), &packed, work.split.map(|size| size.0));
        Ok(ImageCopy { source: manifest.digest, manifest: copy, carried: carried.collect(), config })
    }
}

/// One platform's image, once its new layers have been pushed.
struct ImageCopy {
    source: Digest,
    manifest: Manifest,
    /// The config, unless it is the source's.
    config: Option<bytes::Bytes>,
    /// The source's blobs that the copy has too.
    carried: Vec<Descriptor>,
}
