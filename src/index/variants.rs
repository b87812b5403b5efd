//! Answers `<tag>-soci` with the SOCI v2 variant of `<tag>`, unless the upstream has such a tag itself.

mod convert;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout_at};
use tracing::warn;

pub use self::convert::Converter;
use super::Error;
use crate::{
    base::{flight::Flights, lru::Lru},
    config::{Config, Rules},
    manifests::{self, Resolved, STALE, Tags},
    oci::{Digest, Manifest, RepositoryId, Tag},
    policy::Policy,
    telemetry::metrics::Waiting,
    upstream::{self, Remote},
};

/// A client waits no longer than this for a variant, because containerd waits 30 s for headers.
const LONGEST_WAIT: Duration = Duration::from_secs(20);
/// An outcome is reused for this long. After that, a build that failed or found nothing to index is tried again.
const TRY_AGAIN_AFTER: Duration = Duration::from_secs(30);
const MAX_REMEMBERED: u64 = 10_000;

const BUILDING: &str = "the SOCI index is not ready yet, so this is the original image";
const FAILED: &str = "the SOCI index could not be built just now, so this is the original image";
const STOPPED: &str = "an operator has stopped lazy starts, so this is the original image";
const UNINDEXABLE: &str = "this image gets no SOCI index for the configured platforms, so this is the original";

/// The variant, or a warning that says why the original image is served in its place.
type VariantOrWarning = Result<Manifest, &'static str>;

pub struct Variants {
    converter: Converter,
    tags: Arc<Tags>,
    policy: Arc<Policy>,
    rules: Rules,
    outcomes: Lru<(RepositoryId, Digest), VariantOrWarning>,
    builds: Flights<(RepositoryId, Digest), VariantOrWarning>,
    /// The `-soci` tags that the upstream is known not to have.
    absent: Lru<(RepositoryId, Tag), ()>,
    /// The variants that are known to be in the catalog, and the work that returns one to it.
    alive: Lru<(RepositoryId, Digest), ()>,
    revivals: Flights<(RepositoryId, Digest), Result<(), Error>>,
}

impl Variants {
    pub fn new(config: &Config, converter: Converter, tags: Arc<Tags>, policy: Arc<Policy>) -> Arc<Self> {
        Arc::new(Self {
            converter,
            tags,
            policy,
            rules: config.rules.clone(),
            outcomes: Lru::new(MAX_REMEMBERED).time_to_live(TRY_AGAIN_AFTER),
            builds: Flights::default(),
            absent: Lru::new(MAX_REMEMBERED).time_to_live(config.tag_ttl),
            alive: Lru::new(MAX_REMEMBERED).time_to_live(config.note_use_every()),
            revivals: Flights::default(),
        })
    }

    /// `tag` ends in `-soci`, and `behind` is the same tag without that ending.
    pub async fn resolve(self: &Arc<Self>, remote: &Remote, tag: &Tag, behind: &Tag) -> Result<Resolved, Error> {
        use manifests::Error::Upstream;
        let deadline = Instant::now() + self.rules.of(remote.id()).index_wait.min(LONGEST_WAIT);
        let name = (remote.id().clone(), tag.clone());
        let known_before = match self.tags.last_checked(remote.id(), behind).await {
            Some(last) => self.converter.was_ever_recorded(remote.id(), last).await,
            None => false,
        };
        let theirs = async {
            if self.absent.contains_key(&name) {
                return Err(upstream::Error::NotFound.into());
            }
            let has_own_fallback = self.tags.last_checked(remote.id(), tag).await.is_some();
            let theirs = self.tags.resolve(remote, tag);
            let theirs = if known_before && !has_own_fallback { remote.briefly(theirs).await } else { theirs.await };
            if matches!(theirs, Err(Upstream(upstream::Error::NotFound))) {
                self.absent.insert(name.clone(), ());
            }
            theirs
        };
        let source = match tokio::join!(theirs, self.tags.resolve(remote, behind)) {
            (Err(Upstream(upstream::Error::NotFound)), source) => source?,
            (Err(Upstream(error)), Ok(source)) if error.may_mean_absent() => source,
            (Err(Upstream(error)), Ok(source)) if error.is_outage() && known_before => {
                Resolved { warning: Some(STALE), ..source }
            }
            (theirs, _) => return Ok(theirs?),
        };
        Ok(match self.wait_for(remote, &source.manifest, deadline).await {
            Ok(manifest) => Resolved { manifest, ..source },
            Err(warning) => Resolved { warning: Some(warning), ..source },
        })
    }

    /// Call this before serving a variant's manifest, since a pod may name its digest long after retention.
    pub async fn revive(self: &Arc<Self>, remote: &Remote, variant: &Manifest) {
        let name = (remote.id().clone(), variant.digest);
        if self.alive.contains_key(&name) {
            return;
        }
        let (this, from, variant) = (self.clone(), remote.clone(), variant.clone());
        match self.revivals.join(name.clone(), async move { this.converter.revive(&from, &variant).await }).await {
            Ok(()) => self.alive.insert(name, ()),
            Err(error) => {
                warn!(repository = %remote, variant = %name.1, %error, "the variant may lack its blobs for now")
            }
        }
    }

    async fn wait_for(self: &Arc<Self>, remote: &Remote, source: &Manifest, deadline: Instant) -> VariantOrWarning {
        if self.policy.decisions().lazy_stopped {
            return Err(STOPPED);
        }
        let name = (remote.id().clone(), source.digest);
        if let Some(outcome) = self.outcomes.get(&name) {
            return outcome;
        }
        let recorded = self.converter.recorded(remote.id(), source.digest).await.ok().flatten();
        let prefetches = self.rules.of(remote.id()).prefetch_variants;
        if let Some(variant) = recorded.clone().filter(|_| !prefetches) {
            return self.outcomes.get_with(name, || Ok(variant));
        }
        let build = self.builds.join(name, self.clone().build(remote.clone(), source.clone(), prefetches));
        let _waiting = Waiting::begin();
        if Instant::now() <= deadline
            && let Ok(outcome) =
                timeout_at(deadline, self.converter.indexer.hurrying(&Vec::from_iter(source.family()), build)).await
        {
            return outcome;
        }
        recorded.ok_or(BUILDING)
    }

    async fn build(self: Arc<Self>, remote: Remote, source: Manifest, prefetches: bool) -> VariantOrWarning {
        let mut outcome = match self.converter.plain_variant(&remote, &source).await {
            Ok(variant) => variant.ok_or(UNINDEXABLE),
            Err(error) => {
                warn!(repository = %remote, manifest = %source.digest, %error, "the variant's build failed");
                Err(FAILED)
            }
        };
        if prefetches
            && outcome.is_ok()
            && let Ok(learnt) = self.converter.convert(&remote, &source, true).await
        {
            outcome = learnt.ok_or(UNINDEXABLE);
        }
        self.outcomes.insert((remote.id().clone(), source.digest), outcome.clone());
        outcome
    }
}
