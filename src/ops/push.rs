//! The uploads of one publication. Each manifest is pushed after everything that it names.

use std::sync::Arc;

use backon::{ConstantBuilder, Retryable};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    cache::{self, Cache, Priority, Wanted},
    manifests::Manifests,
    oci::{Descriptor, Digest, Manifest, Platform, Reference, Tag, media_type},
    ops::Error,
    soci,
    upstream::{self, Pusher, Remote},
};

const UPLOADS_AT_ONCE: usize = 4;
/// An upload is tried three times, a second apart.
pub const RETRIES: ConstantBuilder = ConstantBuilder::new().with_max_times(2);
/// An image index may list further indexes, so their total needs a limit.
const MAX_MANIFESTS: usize = 1000;

/// Where a publication goes, and what it may change there.
#[derive(Default)]
pub struct Destination {
    /// Another repository than the image's own.
    pub to: Option<Remote>,
    /// The tag that the image has beside its digest, if it is named by both.
    pub own_tag: Option<Tag>,
    /// The tag of what is published, in place of the one that is derived from the image's.
    pub tag: Option<Tag>,
    pub platforms: Vec<Platform>,
    pub force: bool,
    pub dry_run: bool,
}

impl Destination {
    /// Returns the tag of the image that is named by `reference`.
    pub fn tag_of<'a>(&'a self, reference: &'a Reference) -> Option<&'a Tag> {
        if let Reference::Tag(tag) = reference { Some(tag) } else { self.own_tag.as_ref() }
    }
}

pub struct Push<'a> {
    pub cache: &'a Arc<Cache>,
    pub manifests: &'a Arc<Manifests>,
    pub from: &'a Remote,
    pub to: Pusher,
    pub dry_run: bool,
    pub report: &'a (dyn Fn(String) + Sync),
}

impl<'a> Push<'a> {
    pub fn new(
        (cache, manifests): (&'a Arc<Cache>, &'a Arc<Manifests>),
        from: &'a Remote,
        destination: &Destination,
        report: &'a (dyn Fn(String) + Sync),
    ) -> Self {
        let to = Pusher::new(destination.to.as_ref().unwrap_or(from));
        Self { cache, manifests, from, to, dry_run: destination.dry_run, report }
    }

    pub fn is_to_another_repository(&self) -> bool {
        self.to.remote().id() != self.from.id()
    }

    /// Reports a step, and returns whether it is really to be done.
    fn step(&self, what: String) -> bool {
        (self.report)(format!("{} {what}", if self.dry_run { "Would push" } else { "Pushing" }));
        !self.dry_run
    }

    /// Returns the manifest that the tag names in the target repository now.
    pub async fn current(&self, tag: &Tag) -> Result<Option<Manifest>, upstream::Error> {
        match self.to.remote().manifest(&Reference::Tag(tag.clone())).await {
            Err(upstream::Error::NotFound) => Ok(None),
            // If the login is at fault, the first upload says so.
            Err(error) if error.may_mean_absent() => Ok(None),
            found => found.map(Some),
        }
    }

    pub async fn manifest(&self, tag: Option<&Tag>, manifest: &Manifest) -> Result<(), Error> {
        let reference = tag.cloned().map_or(Reference::Digest(manifest.digest), Reference::Tag);
        if self.step(format!("the manifest {reference} to {}", self.to)) {
            self.to.put_manifest(&reference, manifest).await?;
        }
        Ok(())
    }

    /// Copies an image with all its platforms.
    pub async fn image(&self, source: &Manifest) -> Result<(), Error> {
        let (mut manifests, mut next) = (vec![source.clone()], 0);
        while let Some(list) = manifests.get(next) {
            for digest in list.child_digests() {
                if manifests.len() == MAX_MANIFESTS {
                    return Err(Error::Refused(format!("it has over {MAX_MANIFESTS} manifests")));
                }
                manifests.push(self.manifests.get(self.from, digest).await?);
            }
            next += 1;
        }
        for manifest in manifests.iter().rev() {
            self.with_blobs(manifest).await?;
        }
        Ok(())
    }

    pub async fn with_blobs(&self, manifest: &Manifest) -> Result<(), Error> {
        let blobs = manifest.image().into_iter().flat_map(|image| image.layers.into_iter().chain([image.config]));
        self.blobs(blobs.collect()).await?;
        self.manifest(None, manifest).await
    }

    /// Copies blobs from the source, except those whose media type forbids that.
    pub async fn blobs(&self, mut blobs: Vec<Descriptor>) -> Result<(), Error> {
        blobs.retain(Descriptor::is_distributable);
        stream::iter(blobs).map(|blob| self.blob(blob)).buffer_unordered(UPLOADS_AT_ONCE).try_collect().await
    }

    /// Pushes a small blob that has been made here.
    pub async fn bytes(&self, bytes: Bytes) -> Result<(), Error> {
        let (digest, size) = (Digest::of(&bytes), bytes.len() as u64);
        if self.to.has_blob(&digest).await? {
            Ok(())
        } else {
            self.upload(digest, size, &|| bytes.clone().into()).await
        }
    }

    async fn blob(&self, Descriptor { digest, urls, .. }: Descriptor) -> Result<(), Error> {
        if self.to.has_blob(&digest).await? {
            return Ok(());
        }
        let blob = match self.cache.find(self.from, digest, Wanted::Size).await {
            // Nodes get such a blob from its URLs.
            Err(cache::Error::Upstream(upstream::Error::NotFound)) if !urls.is_empty() => return Ok(()),
            found => found?,
        };
        let body = || reqwest::Body::wrap_stream(blob.clone().read(0..blob.size(), Priority::Background).into_stream());
        self.upload(digest, blob.size(), &body).await
    }

    /// Reports the upload of a blob, and returns whether it is really to be done.
    pub fn blob_step(&self, digest: Digest, size: u64) -> bool {
        self.step(format!("the blob {digest} ({})", bytesize::ByteSize(size)))
    }

    async fn upload(&self, digest: Digest, size: u64, body: &(dyn Fn() -> reqwest::Body + Sync)) -> Result<(), Error> {
        if self.blob_step(digest, size) {
            (|| self.to.put_blob(&digest, size, body)).retry(RETRIES).when(upstream::Error::is_retryable).await?;
        }
        Ok(())
    }

    /// Adds the index to the `sha256-<hex>` tag, if the registry has no referrers API. It goes first in that list,
    /// because the snapshotter takes the first entry.
    pub async fn list_as_referrer(&self, index: &Manifest, subject: Digest) -> Result<(), Error> {
        if self.to.remote().referrers(&subject).await?.is_some() {
            return Ok(());
        }
        let tag = Tag::for_referrers_of(&subject);
        let earlier = self.current(&tag).await?.filter(|earlier| earlier.digest != subject);
        if earlier.as_ref().is_some_and(|earlier| earlier.media_type != media_type::OCI_INDEX) {
            return Err(Error::Refused(format!("{}:{tag} is not a list of referrers", self.to)));
        }
        let mut listed = earlier.as_ref().map(Manifest::children).unwrap_or_default();
        if listed.iter().any(|other| other.digest() == Some(index.digest)) {
            return Ok(());
        }
        listed.insert(0, soci::referrer(index));
        self.manifest(Some(&tag), &Manifest::list_of(&listed)).await
    }
}
