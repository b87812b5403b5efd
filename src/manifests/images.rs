//! Chooses, among the images that a manifest is or lists, those for the wanted platforms.

use std::sync::Arc;

use super::{Error, Manifests, Tags};
use crate::{
    cache::{self, Cache, Wanted},
    config::Rules,
    oci::{Digest, Image, ImageConfig, Manifest, Platform, Reference},
    upstream::{self, Remote},
};

/// A config with a long build history reaches a few hundred KiB.
const MAX_CONFIG: u64 = 16 << 20;

/// An image that can be run on one platform.
pub struct PlatformImage {
    pub manifest: Manifest,
    pub image: Image,
    pub platform: Platform,
}

impl PlatformImage {
    /// Returns an image whose platform has none among the `indexed` images. A list can have several images for one
    /// platform, in other formats, and one of them is enough.
    pub fn first_without(images: &[Self], indexed: impl Iterator<Item = Digest> + Clone) -> Option<&Self> {
        let is_indexed = |one: &Self| indexed.clone().any(|digest| digest == one.manifest.digest);
        images.iter().find(|one| !images.iter().any(|twin| twin.platform == one.platform && is_indexed(twin)))
    }
}

pub struct Images {
    manifests: Arc<Manifests>,
    tags: Arc<Tags>,
    cache: Arc<Cache>,
    rules: Rules,
}

impl Images {
    pub fn new(manifests: Arc<Manifests>, tags: Arc<Tags>, cache: Arc<Cache>, rules: Rules) -> Arc<Self> {
        Arc::new(Self { manifests, tags, cache, rules })
    }

    /// Returns the upstream's manifest for a reference. For a v2 variant, that is the manifest that it is made from.
    pub async fn original(&self, remote: &Remote, reference: &Reference) -> Result<Manifest, Error> {
        let fetch = async |reference: &Reference| match reference {
            Reference::Tag(tag) => Ok(self.tags.resolve(remote, tag).await?.manifest),
            Reference::Digest(digest) => self.manifests.get(remote, *digest).await,
        };
        match (fetch(reference).await, self.manifests.source_of(remote.id(), reference).await, reference) {
            (Err(Error::Upstream(upstream::Error::NotFound)), Some(source), _) => fetch(&source).await,
            (Err(Error::Upstream(error)), Some(source), _) if error.may_mean_absent() => fetch(&source).await,
            (Ok(variant), Some(source), Reference::Digest(_)) => Ok(fetch(&source).await.unwrap_or(variant)),
            (manifest, ..) => manifest,
        }
    }

    /// Returns the images of `source` for `platforms`. If that is empty, the repository's rule names the platforms.
    pub async fn of(
        &self,
        remote: &Remote,
        source: &Manifest,
        platforms: &[Platform],
    ) -> Result<Vec<PlatformImage>, Error> {
        let platforms = Some(platforms.to_vec()).filter(|named| !named.is_empty());
        let platforms = platforms.or(self.rules.of(remote.id()).platforms);
        let mut listed = source.images_for(platforms.as_deref().unwrap_or(&[Platform::linux("amd64")]));
        if platforms.is_none() && listed.is_empty() {
            listed.extend(source.only_image());
        }
        if let Some(image) = source.image().filter(Image::is_runnable) {
            let own = config_of(&self.cache, remote, &image).await?.map(|config| config.platform);
            let is_wanted =
                |own: &Platform| platforms.as_ref().is_none_or(|named| named.iter().any(|named| named.includes(own)));
            listed.extend(own.filter(is_wanted).map(|own| (source.digest, own)));
        }
        let mut images = Vec::new();
        for (digest, platform) in listed {
            let manifest = self.manifests.get(remote, digest).await?;
            let image = manifest.image().filter(Image::is_runnable);
            images.extend(image.map(|image| PlatformImage { manifest, image, platform }));
        }
        Ok(images)
    }
}

/// Reads an image's config. Returns `None` if the config is malformed or too large.
pub async fn config_of(
    cache: &Arc<Cache>,
    remote: &Remote,
    image: &Image,
) -> Result<Option<ImageConfig>, cache::Error> {
    let config = cache.find(remote, image.config.digest, Wanted::From(0)).await?;
    if config.size() > MAX_CONFIG {
        return Ok(None);
    }
    Ok(ImageConfig::parse(&config.read_all().await?))
}
