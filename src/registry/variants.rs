//! `<tag>-soci`: the SOCI v2 variant of `<tag>`, unless the upstream has such a tag itself. A variant is
//! recorded once all its parts are stored, and from then on is that image's variant for good,
//! unless a rule lets the tag move on to variants with prefetch.

use std::{sync::Arc, time::Duration};

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{Registry, Resolved, recent, tags::STALE};
use crate::{
    cache::Error,
    flight::Flights,
    oci::{Digest, Manifest, Reference, Tag},
    soci::{self, Converted},
    store::Key,
    telemetry::metrics::Waiting,
    upstream::{self, Remote},
};

/// containerd waits 30 s for headers.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
const HURRY_EVERY: Duration = Duration::from_secs(2);
/// After a failure, or a verdict that is not stored.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: u64 = 10_000;

const BUILDING: &str = "the SOCI index is not ready yet, so this is the original image";
const FAILED: &str = "the SOCI index could not be built just now, so this is the original image";
const STOPPED: &str = "an operator has stopped lazy starts, so this is the original image";
const UNINDEXABLE: &str = "this image gets no SOCI index for the configured platforms, so this is the original";

type Name = (Remote, Digest);

pub struct Variants {
    outcomes: moka::sync::Cache<Name, Result<Manifest, &'static str>>,
    builds: Flights<Name, Result<Manifest, &'static str>>,
    /// Tags that the upstream does not have itself.
    absent: moka::sync::Cache<(Remote, Tag), ()>,
}

impl Variants {
    pub fn new(tag_ttl: Duration) -> Self {
        let (outcomes, absent) =
            (recent(MAX_REMEMBERED).time_to_live(TRY_AGAIN_AFTER), recent(MAX_REMEMBERED).time_to_live(tag_ttl));
        Self { outcomes: outcomes.build(), builds: Flights::default(), absent: absent.build() }
    }
}

impl Registry {
    /// What the upstream knows a variant's tag or manifest by.
    pub async fn source_of(&self, remote: &Remote, reference: &Reference) -> Option<Reference> {
        match reference {
            Reference::Tag(tag) => soci::tag_behind(tag).map(Reference::Tag),
            Reference::Digest(digest) => {
                soci::source_of(&self.held_manifest(remote, *digest).await?).map(Reference::Digest)
            }
        }
    }

    pub(super) async fn resolve_variant(
        self: &Arc<Self>,
        remote: &Remote,
        tag: &Tag,
        behind: &Tag,
    ) -> Result<Resolved, Error> {
        let deadline = Instant::now() + self.rule(remote).index_wait.min(LONGEST_WAIT);
        let name = (remote.key(), tag.clone());
        let known_before = match self.last_checked(&(remote.key(), behind.clone())).await {
            Some(last) => matches!(self.recorded_variant(remote, last.digest).await, Ok(Some(_))),
            None => false,
        };
        let theirs = async {
            if self.variants.absent.contains_key(&name) {
                return Err(upstream::Error::NotFound.into());
            }
            let (theirs, has_own_fallback) = (self.resolve(remote, tag), self.last_checked(&name).await.is_some());
            let theirs = if known_before && !has_own_fallback { remote.briefly(theirs).await } else { theirs.await };
            if matches!(theirs, Err(Error::Upstream(upstream::Error::NotFound))) {
                self.variants.absent.insert(name.clone(), ());
            }
            theirs
        };
        let source = match tokio::join!(theirs, self.resolve(remote, behind)) {
            (Err(Error::Upstream(upstream::Error::NotFound)), source) => source?,
            (Err(Error::Upstream(error)), Ok(source)) if error.is_outage() && known_before => {
                Resolved { warning: Some(STALE), ..source }
            }
            (theirs, _) => return theirs,
        };
        Ok(match self.wait_for_variant(remote, &source.manifest, deadline).await {
            Ok(manifest) => Resolved { manifest, ..source },
            Err(warning) => Resolved { warning: Some(warning), ..source },
        })
    }

    async fn wait_for_variant(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        deadline: Instant,
    ) -> Result<Manifest, &'static str> {
        if self.policy().lazy_stopped {
            return Err(STOPPED);
        }
        let name = (remote.key(), source.digest);
        if let Some(outcome) = self.variants.outcomes.get(&name) {
            return outcome;
        }
        let (recorded, prefetches) =
            (self.recorded_variant(remote, source.digest).await.ok().flatten(), self.rule(remote).prefetch_variants);
        if let Some(variant) = recorded.clone().filter(|_| !prefetches) {
            return self.variants.outcomes.get_with(name, || Ok(variant));
        }
        let (registry, from, original) = (self.clone(), remote.clone(), source.clone());
        let mut build = self.variants.builds.join(name.clone(), async move {
            let mut outcome = registry.make_variant(&from, &original).await.unwrap_or_else(|error| {
                warn!(repository = %from, manifest = %original.digest, %error, "the variant's build failed");
                Err(FAILED)
            });
            if prefetches && outcome.is_ok() {
                outcome = registry.convert(&from, &original, true).await.unwrap_or(outcome);
            }
            registry.variants.outcomes.insert(name, outcome.clone());
            outcome
        });
        let _waiting = Waiting::begin();
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            source.family().for_each(|image| self.indexer.hurry(image));
            tokio::select! {
                outcome = &mut build => return outcome,
                () = sleep(left.min(HURRY_EVERY)) => {}
            }
        }
        recorded.ok_or(BUILDING)
    }

    async fn recorded_variant(&self, remote: &Remote, source: Digest) -> Result<Option<Manifest>, Error> {
        let Some(digest) = self.store.find_json(&self.variant_key(remote, source)).await? else { return Ok(None) };
        Ok(self.stored_manifest(remote, digest).await?)
    }

    fn variant_key(&self, remote: &Remote, source: Digest) -> Key {
        let mut platforms = self.rule(remote).platforms.unwrap_or_default();
        platforms.sort();
        Key::variant(remote.registry(), remote.repository(), &source, &platforms)
    }

    /// The inner error is a verdict on the image.
    async fn make_variant(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
    ) -> Result<Result<Manifest, &'static str>, Error> {
        if let Some(variant) = self.recorded_variant(remote, source.digest).await? {
            return Ok(Ok(variant));
        }
        let variant = match self.convert(remote, source, false).await? {
            Ok(variant) if variant.digest != source.digest => variant,
            unconverted => return Ok(unconverted),
        };
        // A replica with other settings may have been first.
        let (key, first) = (self.variant_key(remote, source.digest), |recorded: &mut Option<Digest>| {
            *recorded = recorded.or(Some(variant.digest))
        });
        if self.store.update(&key, first).await? != Some(variant.digest) {
            match self.recorded_variant(remote, source.digest).await? {
                Some(theirs) => return Ok(Ok(theirs)),
                None => self.store.put_json(&key, &variant.digest).await?,
            }
        }
        info!(repository = %remote, manifest = %source.digest, variant = %variant.digest, "the image has a SOCI v2 variant");
        Ok(Ok(variant))
    }

    /// Stores a variant and all its parts. A v2 image is its own variant.
    async fn convert(
        self: &Arc<Self>,
        remote: &Remote,
        source: &Manifest,
        prefetches: bool,
    ) -> Result<Result<Manifest, &'static str>, Error> {
        let images = self.images_of(remote, source, &[]).await?;
        if !images.is_empty()
            && images.iter().all(|(_, image, _)| image.annotations.contains_key(soci::INDEX_ANNOTATION))
        {
            return Ok(Ok(source.clone()));
        }
        let converted = try_join_all(images.into_iter().map(async |(manifest, image, platform)| {
            let mut layers = self.indexer.index(remote, manifest.digest, &image).await?;
            if layers.is_empty() {
                return Ok::<_, Error>(None);
            }
            if prefetches {
                self.indexer.add_prefetch(remote, &mut layers).await?;
            }
            let converted = Converted::new(&manifest, platform, &layers);
            self.link_parts(remote, &layers).await?;
            tokio::try_join!(
                self.keep_manifest(remote, &converted.index),
                self.keep_manifest(remote, &converted.image)
            )?;
            Ok(Some(converted))
        }));
        let converted: Option<Vec<_>> = converted.await?.into_iter().collect();
        let Some(converted) = converted.filter(|all| !all.is_empty()) else { return Ok(Err(UNINDEXABLE)) };
        let variant = soci::variant(source, &converted, false);
        tokio::try_join!(self.keep_manifest(remote, &variant), self.keep_manifest(remote, source))?;
        try_join_all(converted.iter().map(|one| self.update_entry(remote, one.source, Some(variant.digest)))).await?;
        Ok(Ok(variant))
    }
}
