//! Makes and records an image's v2 variant. A variant is recorded once everything that it names is stored, and then
//! stays that image's variant until the revision of the checks changes. Variants with prefetch, which a rule can ask for,
//! are made beside it.

use std::{collections::BTreeSet, sync::Arc};

use futures_util::future::try_join_all;
use tracing::info;

use crate::{
    catalog::Catalog,
    config::Rules,
    index::{Announcements, Error, gate},
    manifests::{Images, Manifests, PlatformImage},
    oci::{Digest, Manifest, RepositoryId},
    soci::{self, Converted},
    starts::learning::{Audience, Learning},
    store::{Key, Store},
    upstream::Remote,
    ztoc::{Indexer, Zstd},
};

pub struct Converter {
    pub announcements: Arc<Announcements>,
    pub catalog: Arc<Catalog>,
    pub images: Arc<Images>,
    pub indexer: Arc<Indexer>,
    pub learning: Arc<Learning>,
    pub manifests: Arc<Manifests>,
    pub rules: Rules,
    pub store: Arc<Store>,
}

impl Converter {
    pub(super) async fn recorded(&self, repository: &RepositoryId, source: Digest) -> Result<Option<Manifest>, Error> {
        let key = self.key(repository, source, soci::FIT_REVISION);
        let Some(digest) = self.store.get_json_unless_damaged(&key).await? else { return Ok(None) };
        Ok(self.manifests.stored(repository, digest).await?)
    }

    /// Whether a variant of `source` has been recorded, under any revision of the checks.
    pub(super) async fn was_ever_recorded(&self, repository: &RepositoryId, source: Digest) -> bool {
        for fit in (0..=soci::FIT_REVISION).rev() {
            if self.store.get_or_miss(&self.key(repository, source, fit)).await.is_some() {
                return true;
            }
        }
        false
    }

    /// Returns a variant to the catalog if retention has left only its manifests, so that repair can make the rest.
    pub(super) async fn revive(&self, remote: &Remote, variant: &Manifest) -> Result<(), Error> {
        if self.store.get_unless_damaged(&Key::Kept(remote.id().clone(), variant.digest)).await?.is_none() {
            return Ok(());
        }
        for digest in variant.family() {
            let held = self.manifests.stored(remote.id(), digest).await?.filter(|held| held.image().is_some());
            let Some(source) = held.as_ref().and_then(soci::source_of) else { continue };
            self.manifests.get(remote, source).await?;
            self.catalog.update(remote, source, Some(variant.digest)).await?;
        }
        Ok(())
    }

    /// Returns the recorded variant, which is made first if there is none. `None` means that the image can have none.
    pub(super) async fn plain_variant(&self, remote: &Remote, source: &Manifest) -> Result<Option<Manifest>, Error> {
        if let Some(variant) = self.recorded(remote.id(), source.digest).await? {
            return Ok(Some(variant));
        }
        let variant = match self.convert(remote, source, false).await? {
            Some(variant) if variant.digest != source.digest => variant,
            unconverted => return Ok(unconverted),
        };
        // A replica with other settings may have recorded its variant first.
        let key = self.key(remote.id(), source.digest, soci::FIT_REVISION);
        let unless_recorded = |recorded: &mut Option<Digest>| *recorded = recorded.or(Some(variant.digest));
        if self.store.update(&key, unless_recorded).await? != Some(variant.digest) {
            match self.recorded(remote.id(), source.digest).await? {
                Some(theirs) => return Ok(Some(theirs)),
                None => self.store.put_json(&key, &variant.digest).await?,
            }
        }
        info!(repository = %remote, manifest = %source.digest, variant = %variant.digest, "the image has a SOCI v2 variant");
        Ok(Some(variant))
    }

    /// Stores a variant and everything that it names. An image that is v2 already is its own variant.
    pub(super) async fn convert(
        &self,
        remote: &Remote,
        source: &Manifest,
        prefetches: bool,
    ) -> Result<Option<Manifest>, Error> {
        if source.is_ambiguous() {
            return Ok(None);
        }
        let (images, id) = (self.images.of(remote, source, &[]).await?, remote.id());
        if !images.is_empty() && images.iter().all(|one| one.image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            return Ok(Some(source.clone()));
        }
        let converted = try_join_all(images.iter().map(async |PlatformImage { manifest, platform, .. }| {
            let mut layers = self.indexer.index(remote, manifest, Zstd::Copied, BTreeSet::new()).await?;
            if layers.is_empty() {
                return Ok::<_, Error>(None);
            }
            if prefetches {
                Box::pin(self.learning.borrow(remote, &layers, Some(manifest.digest))).await;
                self.learning.add_prefetch(remote.id(), &mut layers, Audience::Lasting).await?;
            }
            let converted = Converted::new(manifest, platform.clone(), &layers);
            self.announcements.link_blobs(remote, &layers).await?;
            tokio::try_join!(self.manifests.keep(id, &converted.index), self.manifests.keep(id, &converted.image))?;
            gate::let_pass(&self.store, id, [converted.image.digest, converted.index.digest]).await?;
            Ok(Some(converted))
        }));
        let converted = Vec::from_iter(converted.await?.into_iter().flatten());
        if converted.is_empty()
            || PlatformImage::first_without(&images, converted.iter().map(|one| one.source)).is_some()
        {
            return Ok(None);
        }
        let variant = soci::variant(source, &converted, false);
        tokio::try_join!(self.manifests.keep(id, &variant), self.manifests.keep(id, source))?;
        try_join_all(converted.iter().map(|one| self.catalog.update(remote, one.source, Some(variant.digest)))).await?;
        Ok(Some(variant))
    }

    fn key(&self, repository: &RepositoryId, source: Digest, fit: u32) -> Key {
        let mut platforms = self.rules.of(repository).platforms.unwrap_or_default();
        platforms.sort();
        Key::variant(repository, source, &platforms, fit)
    }
}
