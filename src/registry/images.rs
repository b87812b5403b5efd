//! What manifests lead to.

use std::{collections::HashSet, sync::Arc};

use super::Registry;
use crate::{
    cache::Error,
    oci::{Digest, Image, Manifest, Platform, Reference},
    soci, store,
    upstream::Remote,
};

const LATEST: usize = 16;

pub type ForPlatform = (Manifest, Image, Platform);

impl Registry {
    /// The upstream's manifest for a reference. For a variant, that is the one that it is made from.
    pub async fn original(self: &Arc<Self>, remote: &Remote, reference: &Reference) -> Result<Manifest, Error> {
        let fetch = async |reference: &Reference| match reference {
            Reference::Tag(tag) => Ok(self.resolve(remote, tag).await?.manifest),
            Reference::Digest(digest) => self.manifest_by_digest(remote, *digest).await,
        };
        match (fetch(reference).await, self.source_of(remote, reference).await, reference) {
            (Err(Error::Upstream(crate::upstream::Error::NotFound)), Some(source), _) => fetch(&source).await,
            (Ok(variant), Some(source), Reference::Digest(_)) => Ok(fetch(&source).await.unwrap_or(variant)),
            (manifest, ..) => manifest,
        }
    }

    /// The runnable images that `source` is or lists, for `platforms`, or else for those of its rule.
    pub(super) async fn images_of(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<Vec<ForPlatform>, Error> {
        let platforms = Some(platforms.to_vec()).filter(|named| !named.is_empty()).or(self.rule(remote).platforms);
        let mut listed = source.images_for(platforms.as_deref().unwrap_or(&[Platform::linux("amd64")]));
        if let Some(image) = source.image().filter(Image::is_runnable) {
            let own = self.indexer.config(remote, &image).await?.map(|config| config.platform);
            let is_wanted =
                |own: &Platform| platforms.as_ref().is_none_or(|named| named.iter().any(|named| named.includes(own)));
            listed.extend(own.filter(is_wanted).map(|own| (source.digest, own)));
        }
        let mut images = Vec::new();
        for (digest, platform) in listed {
            let manifest = self.manifest_by_digest(remote, digest).await?;
            images.extend(manifest.image().filter(Image::is_runnable).map(|image| (manifest, image, platform)));
        }
        Ok(images)
    }

    /// All that these manifests lead to, as far as we hold it: platforms, configs, layers, SOCI indexes and zTOCs.
    pub(super) async fn parts_of(
        &self,
        remote: &Remote,
        manifests: Vec<Digest>,
    ) -> Result<HashSet<Digest>, store::Error> {
        let (parts, failure) = self.known_parts(remote, manifests).await;
        failure.map_or(Ok(parts), Err)
    }

    /// With indexes that another replica has just announced for the last of them; and why any part is missing.
    pub async fn current_parts(
        &self,
        remote: &Remote,
        manifests: Vec<Digest>,
    ) -> (HashSet<Digest>, Option<store::Error>) {
        manifests.iter().rev().take(LATEST).for_each(|&image| self.announcements.forget(remote, image));
        self.known_parts(remote, manifests).await
    }

    async fn known_parts(
        &self,
        remote: &Remote,
        mut manifests: Vec<Digest>,
    ) -> (HashSet<Digest>, Option<store::Error>) {
        let (mut parts, mut seen, mut failure) = (HashSet::new(), HashSet::new(), None);
        let mut note =
            |error| failure = Some(error).filter(|error| !matches!(error, store::Error::Damaged)).or(failure.take());
        while let Some(digest) = manifests.pop() {
            let manifest = if seen.insert(digest) { self.stored_manifest(remote, digest).await } else { Ok(None) };
            let Ok(Some(manifest)) = manifest.map_err(&mut note) else { continue };
            manifests.extend(manifest.child_digests());
            let Some(image) = manifest.image() else { continue };
            parts.extend(image.blobs().map(|blob| blob.digest));
            manifests
                .extend(image.annotations.get(soci::INDEX_ANNOTATION).and_then(|index| index.parse::<Digest>().ok()));
            if image.is_runnable() {
                let history = self.history(remote, digest).await.map_err(&mut note).unwrap_or_default();
                manifests.extend(history.iter().filter_map(|announced| announced.referrer.digest()));
            }
        }
        parts.extend(seen);
        (parts, failure)
    }
}
