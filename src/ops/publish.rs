//! Pushes an image's index to a registry, for nodes that cannot use the proxy.
//!
//! The tags that would be moved are checked before any work begins, and are moved last.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures_util::future::{OptionFuture, try_join_all};

use super::{Destination, Error, push::Push, required_images};
use crate::{
    cache::Cache,
    config::SociVersion,
    index::Announcements,
    manifests::{Images, Manifests, PlatformImage},
    oci::{Descriptor, Digest, Reference, media_type},
    policy::Policy,
    soci::{self, Converted},
    starts::learning::{Audience, Learning, Learnt},
    upstream::Remote,
    ztoc::{AMBIGUOUS, Indexer, Zstd},
};

pub struct Publication {
    pub version: SociVersion,
    /// If it is another repository, the image is copied there too.
    pub destination: Destination,
    /// Whether the index includes the prefetch that has been learnt.
    pub prefetch: bool,
    /// What another process has learnt, of these layers or of earlier ones. It replaces what this one knows.
    pub profiles: Option<HashMap<Digest, Learnt>>,
}

pub struct Publisher {
    pub announcements: Arc<Announcements>,
    pub cache: Arc<Cache>,
    pub images: Arc<Images>,
    pub indexer: Arc<Indexer>,
    pub learning: Arc<Learning>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
}

impl Publisher {
    /// Returns the names of what was published, as `repository@digest`, for signing. `report` is told of each step.
    pub async fn publish(
        &self,
        from: &Remote,
        reference: &Reference,
        options: &Publication,
        report: &(dyn Fn(String) + Sync),
    ) -> Result<Vec<String>, Error> {
        let (destination, source) = (&options.destination, self.images.original(from, reference).await?);
        let push = Push::new((&self.cache, &self.manifests), from, destination, report);
        let (target, is_copy, own_tag) = (&push.to, push.is_to_another_repository(), destination.tag_of(reference));
        let v2_tag = destination.tag.clone().or_else(|| soci::variant_tag(own_tag?));
        let refused = |cause: &str| Err(Error::Refused(cause.into()));
        let earlier = match &v2_tag {
            None if options.version == SociVersion::V2 => {
                return refused("a v2 image needs a tag: give one with --tag");
            }
            Some(tag) => push.current(tag).await?,
            None => None,
        };
        let made_from = earlier.as_ref().and_then(soci::source_of);
        let copied_tag = own_tag.filter(|_| is_copy);
        let mut taken =
            v2_tag.as_ref().filter(|_| options.version == SociVersion::V2 && earlier.is_some() && made_from.is_none());
        let copied = OptionFuture::from(copied_tag.map(|tag| push.current(tag))).await.transpose()?.flatten();
        let copied = copied.map(|manifest| manifest.digest);
        if copied.is_some_and(|other| other != source.digest && Some(other) != made_from) {
            taken = copied_tag;
        }
        if let Some(tag) = taken.filter(|_| !destination.force) {
            return refused(&format!("{target}:{tag} exists, and soci-proxy did not make it: --force moves it"));
        }

        if source.is_ambiguous() {
            return refused(AMBIGUOUS);
        }
        let images = required_images(&self.images, from, &source, &destination.platforms).await?;
        if images.iter().any(|one| one.image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            return refused("it is a SOCI v2 image already");
        }
        let indexing = try_join_all(images.iter().map(async |PlatformImage { manifest, platform, .. }| {
            self.policy.check_manifest(from.id(), manifest.digest).await?;
            // Only the proxy can lead a mount from a zstd layer to its copy, so a published v1 index has no copies.
            let zstd = if options.version == SociVersion::V2 { Zstd::Copied } else { Zstd::LeftOut };
            let mut layers = self.indexer.index(from, manifest, zstd, BTreeSet::new()).await?;
            if layers.is_empty() {
                return Ok::<_, Error>(None);
            }
            match &options.profiles {
                Some(profiles) => {
                    let digests = Vec::from_iter(layers.iter().map(|layer| layer.layer.digest));
                    Box::pin(self.learning.adopt(from, &digests, profiles)).await?;
                }
                None if options.prefetch => Box::pin(self.learning.borrow(from, &layers, Some(manifest.digest))).await,
                None => {}
            }
            if options.prefetch {
                self.learning.add_prefetch(from.id(), &mut layers, Audience::Lasting).await?;
            }
            self.announcements.link_blobs(from, &layers).await?;
            Ok(Some((manifest, platform, layers)))
        }));
        let indexing = async {
            let indexed = Vec::from_iter(indexing.await?.into_iter().flatten());
            let done = indexed.iter().map(|(manifest, ..)| manifest.digest);
            let Some(PlatformImage { manifest, platform, .. }) = PlatformImage::first_without(&images, done) else {
                return Ok(indexed);
            };
            let why = self.indexer.refusal_of(&manifest.digest);
            let why = why.unwrap_or("none of its layers is both large enough and fit for a lazy mount".into());
            Err(Error::Refused(format!("its image for {platform} gets no index: {why}")))
        };
        // Indexing and copying run together, so that a layer is often fetched only once for both.
        let (indexed, ()) =
            tokio::try_join!(indexing, async { if is_copy { push.image(&source).await } else { Ok(()) } })?;

        let has_prefetch = indexed.iter().flat_map(|(.., layers)| layers).any(|layer| layer.prefetch.is_some());
        if options.profiles.is_some() && !has_prefetch {
            return refused("--profile has no profile for any layer of it, or for any of its files");
        }

        let mut published = Vec::new();
        match v2_tag.filter(|_| options.version == SociVersion::V2) {
            Some(tag) => {
                let converted: Vec<_> = indexed
                    .iter()
                    .map(|(manifest, platform, layers)| Converted::new(manifest, (*platform).clone(), layers))
                    .collect();
                let copies = indexed.iter().flat_map(|(.., layers)| layers).filter_map(|own| own.copy);
                push.blobs(copies.map(|copy| Descriptor::new(media_type::OCI_GZIP, copy.digest, copy.size)).collect())
                    .await?;
                for Converted { index, image, .. } in &converted {
                    push.with_blobs(index).await?;
                    push.manifest(None, image).await?;
                }
                let variant = soci::variant(&source, &converted, true);
                if earlier.is_none_or(|earlier| earlier.digest != variant.digest) {
                    push.manifest(Some(&tag), &variant).await?;
                }
                published.push(variant.digest);
            }
            None => {
                for (manifest, _, layers) in &indexed {
                    let index = soci::index(Some(manifest), layers);
                    push.with_blobs(&index).await?;
                    push.list_as_referrer(&index, manifest.digest).await?;
                    published.push(index.digest);
                }
            }
        }
        // A registry with immutable tags refuses a second push, even of the same manifest.
        if let Some(tag) = copied_tag.filter(|_| copied != Some(source.digest)) {
            push.manifest(Some(tag), &source).await?;
        }
        Ok(published.iter().map(|digest| format!("{target}@{digest}")).collect())
    }
}
