//! Pushes an image's index to a registry, for nodes that cannot use the proxy.
//!
//! Tags are checked before any work, and moved last.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};
use serde_json::json;

use super::{Failure, Registry};
use crate::{
    cache::{Error, Priority, Wanted},
    config::SociVersion,
    oci::{Descriptor, Digest, Manifest, Platform, Reference, Tag, media_type},
    soci::{self, Converted},
    upstream::{self, Pusher, Remote},
};

const UPLOADS_AT_ONCE: usize = 4;
const TRIES: usize = 3;
/// An index may list indexes.
const MAX_MANIFESTS: usize = 1000;

pub struct Publication {
    pub version: SociVersion,
    /// Another repository, to which the image is copied too.
    pub to: Option<Remote>,
    /// For v2, in place of `<tag>-soci`.
    pub tag: Option<Tag>,
    pub platforms: Vec<Platform>,
    /// Includes what the profiles call for.
    pub prefetch: bool,
    pub force: bool,
    pub dry_run: bool,
}

struct Push<'a> {
    registry: &'a Arc<Registry>,
    from: &'a Remote,
    to: Pusher,
    dry_run: bool,
    report: &'a (dyn Fn(String) + Sync),
}

impl Registry {
    /// Gives what to sign, as `repository@digest`. `report` is told of each step.
    pub async fn publish(
        self: &Arc<Self>,
        from: &Remote,
        reference: &Reference,
        options: &Publication,
        report: &(dyn Fn(String) + Sync),
    ) -> Result<Vec<String>, Failure> {
        let (target, source) = (options.to.as_ref().unwrap_or(from), self.original(from, reference).await?);
        let push = Push { registry: self, from, to: Pusher::new(target)?, dry_run: options.dry_run, report };
        let own_tag = if let Reference::Tag(tag) = reference { Some(tag) } else { None };
        let v2_tag = options.tag.clone().or_else(|| soci::variant_tag(own_tag?));
        let refused = |cause: &str| Err(Failure::Refused(cause.into()));
        let earlier = match &v2_tag {
            None if options.version == SociVersion::V2 => {
                return refused("a v2 image needs a tag: give one with --tag");
            }
            Some(tag) => push.current(tag).await?,
            None => None,
        };
        let made_from = earlier.as_ref().and_then(soci::source_of);
        let copied_tag = own_tag.filter(|_| target != from);
        let mut taken =
            v2_tag.as_ref().filter(|_| options.version == SociVersion::V2 && earlier.is_some() && made_from.is_none());
        if let Some(tag) = copied_tag
            && push
                .current(tag)
                .await?
                .is_some_and(|other| other.digest != source.digest && Some(other.digest) != made_from)
        {
            taken = Some(tag);
        }
        if let Some(tag) = taken.filter(|_| !options.force) {
            return refused(&format!("{target}:{tag} exists, and soci-proxy did not make it: --force moves it"));
        }

        let images = self.runnable(from, &source, &options.platforms).await?;
        if images.iter().any(|(_, image, _)| image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            return refused("it is a SOCI v2 image already");
        }
        let indexing = try_join_all(images.iter().map(async |(manifest, image, platform)| {
            self.refuse_denied(from, manifest.digest).await?;
            let mut layers = self.indexer.index(from, manifest.digest, image).await?;
            if layers.is_empty() {
                let why = self
                    .indexer
                    .refusal_of(&manifest.digest)
                    .unwrap_or("no layer is both large enough and gzip or plain tar".into());
                return Err(Failure::Refused(format!("its image for {platform} gets no index: {why}")));
            }
            if options.prefetch {
                self.indexer.add_prefetch(from, &mut layers).await?;
            }
            self.link_parts(from, &layers).await?;
            Ok((manifest, platform, layers))
        }));
        // Together, so that a layer is often fetched only once for both.
        let (indexed, ()) =
            tokio::try_join!(indexing, async { if target == from { Ok(()) } else { push.image(&source).await } })?;

        let mut published = Vec::new();
        match v2_tag.filter(|_| options.version == SociVersion::V2) {
            Some(tag) => {
                let converted: Vec<_> = indexed
                    .iter()
                    .map(|(manifest, platform, layers)| Converted::new(manifest, (*platform).clone(), layers))
                    .collect();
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
        if let Some(tag) = copied_tag {
            push.manifest(Some(tag), &source).await?;
        }
        Ok(published.iter().map(|digest| format!("{target}@{digest}")).collect())
    }
}

impl Push<'_> {
    /// Says so, and whether to do it.
    fn step(&self, what: String) -> bool {
        (self.report)(format!("{} {what}", if self.dry_run { "Would push" } else { "Pushing" }));
        !self.dry_run
    }

    async fn current(&self, tag: &Tag) -> Result<Option<Manifest>, upstream::Error> {
        match self.to.remote().manifest(&Reference::Tag(tag.clone())).await {
            Err(upstream::Error::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn manifest(&self, tag: Option<&Tag>, manifest: &Manifest) -> Result<(), Failure> {
        let reference = tag.cloned().map_or(Reference::Digest(manifest.digest), Reference::Tag);
        if self.step(format!("the manifest {reference} to {}", self.to)) {
            self.to.put_manifest(&reference, manifest).await?;
        }
        Ok(())
    }

    /// Every platform, each manifest after what it lists.
    async fn image(&self, source: &Manifest) -> Result<(), Failure> {
        let (mut manifests, mut next) = (vec![source.clone()], 0);
        while let Some(list) = manifests.get(next) {
            for digest in list.child_digests() {
                if manifests.len() == MAX_MANIFESTS {
                    return Err(Failure::Refused(format!("it has over {MAX_MANIFESTS} manifests")));
                }
                manifests.push(self.registry.manifest_by_digest(self.from, digest).await?);
            }
            next += 1;
        }
        for manifest in manifests.iter().rev() {
            self.with_blobs(manifest).await?;
        }
        Ok(())
    }

    async fn with_blobs(&self, manifest: &Manifest) -> Result<(), Failure> {
        let is_ours =
            |blob: &&Descriptor| !blob.media_type.contains("foreign") && !blob.media_type.contains("nondistributable");
        let blobs: Vec<_> =
            manifest.image().iter().flat_map(|image| image.blobs().filter(is_ours)).map(|blob| blob.digest).collect();
        stream::iter(blobs)
            .map(|digest| self.blob(digest))
            .buffer_unordered(UPLOADS_AT_ONCE)
            .try_collect::<()>()
            .await?;
        self.manifest(None, manifest).await
    }

    async fn blob(&self, digest: Digest) -> Result<(), Error> {
        if self.to.has_blob(&digest).await? {
            return Ok(());
        }
        let blob = self.registry.cache.find(self.from, digest, Wanted::Size).await?;
        if !self.step(format!("the blob {digest} ({})", bytesize::ByteSize(blob.size()))) {
            return Ok(());
        }
        let body = || reqwest::Body::wrap_stream(blob.clone().read(0..blob.size(), Priority::Background).into_stream());
        let mut outcome = self.to.put_blob(&digest, blob.size(), &body).await;
        for _ in 1..TRIES {
            if outcome.as_ref().is_err_and(upstream::Error::is_retryable) {
                tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                outcome = self.to.put_blob(&digest, blob.size(), &body).await;
            }
        }
        Ok(outcome?)
    }

    /// Where the registry has no referrers API. The snapshotter takes the first entry.
    async fn list_as_referrer(&self, index: &Manifest, subject: Digest) -> Result<(), Failure> {
        if self.to.remote().referrers(&subject).await?.is_some() {
            return Ok(());
        }
        let tag = Tag::for_referrers_of(&subject);
        let earlier = self.current(&tag).await?;
        if earlier.as_ref().is_some_and(|earlier| earlier.media_type != media_type::OCI_INDEX) {
            return Err(Failure::Refused(format!("{}:{tag} is not a list of referrers", self.to)));
        }
        let mut listed = earlier.as_ref().map(Manifest::children).unwrap_or_default();
        if listed.iter().any(|other| other.digest() == Some(index.digest)) {
            return Ok(());
        }
        listed.insert(0, soci::referrer(index));
        let list = json!({ "schemaVersion": 2, "mediaType": media_type::OCI_INDEX, "manifests": listed });
        self.manifest(Some(&tag), &Manifest::encode(media_type::OCI_INDEX, &list)).await
    }
}
