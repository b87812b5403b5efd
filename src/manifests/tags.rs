//! Resolves and lists tags. A tag can move at any time, so the upstream is asked again after `tag_ttl`. While the
//! upstream cannot answer, the last answer that any replica got is served, for up to `stale_ttl`.

use std::{future::ready, sync::Arc, time::Duration};

use futures_util::FutureExt;

use super::{
    Error, Manifests,
    tag_checks::{TagCheck, TagChecks, TagKey},
};
use crate::{
    base::{
        clock::Timestamp,
        flight::{Flight, Flights},
        lru::Lru,
    },
    config::Config,
    oci::{Digest, Manifest, Reference, RepositoryId, Tag},
    soci,
    store::{self, Store},
    upstream::{self, Remote},
};

const MAX_TAGGED_IMAGES: u64 = 50_000;
/// The later pages of a list come from the copy that its first page made, if they are asked for within this time.
const LIST_LASTS: Duration = Duration::from_secs(30);
const MAX_LISTED_TAGS: u64 = 500_000;

pub const STALE: &str = "the upstream is unavailable, so this tag may be out of date";

type TagList = Arc<[String]>;
type Resolution = Result<Manifest, Error>;

pub struct Resolved {
    pub manifest: Manifest,
    /// A text for the answer's `Warning` header.
    pub warning: Option<&'static str>,
}

impl From<Manifest> for Resolved {
    fn from(manifest: Manifest) -> Self {
        Self { manifest, warning: None }
    }
}

pub struct Tags {
    manifests: Arc<Manifests>,
    checks: Arc<TagChecks>,
    ttl: Duration,
    stale_ttl: Duration,
    /// The tag by which each manifest was last reached, and the manifest that the tag itself named.
    last_tags: Lru<(RepositoryId, Digest), (Tag, Digest)>,
    heads: Flights<TagKey, Result<Flight<Resolution>, Error>>,
    /// By the digest that the HEAD named too, so that nobody joins a GET which began before the tag moved.
    gets: Flights<(TagKey, Option<Digest>), Resolution>,
    lists: Lru<RepositoryId, TagList>,
    listings: Flights<RepositoryId, Result<TagList, Error>>,
}

impl Tags {
    pub fn new(config: &Config, manifests: Arc<Manifests>, store: Arc<Store>) -> Arc<Self> {
        let lists = Lru::new(MAX_LISTED_TAGS).time_to_live(LIST_LASTS).weigher(|list: &TagList| 1 + list.len() as u32);
        Arc::new(Self {
            manifests,
            checks: TagChecks::new(store, config.stale_ttl / 20),
            ttl: config.tag_ttl,
            stale_ttl: config.stale_ttl,
            last_tags: Lru::new(MAX_TAGGED_IMAGES),
            heads: Flights::default(),
            gets: Flights::default(),
            lists,
            listings: Flights::default(),
        })
    }

    /// Sends one HEAD, and a GET only if the tag points to a manifest that we do not hold.
    pub async fn resolve(self: &Arc<Self>, remote: &Remote, tag: &Tag) -> Result<Resolved, Error> {
        let name = (remote.id().clone(), tag.clone());
        let last = self.checks.own(&name).await;
        if let Some(manifest) = self.held(&name, last, self.ttl).await {
            return Ok(manifest.into());
        }
        let head = self.heads.join(name.clone(), self.clone().head(remote.clone(), name.clone()));
        let answer = match Remote::within(Remote::LONG_PATIENCE, head.clone()).await {
            Ok(found) => found.await,
            Err(error) => Err(error),
        };
        if !matches!(&answer, Err(Error::Upstream(error)) if error.is_outage()) {
            return Ok(answer?.into());
        }
        match self.held(&name, self.checks.in_region(&name).await, self.stale_ttl).await {
            Some(manifest) => Ok(Resolved { manifest, warning: Some(STALE) }),
            // With nothing to fall back to, a HEAD that is only late is waited for.
            None => Ok(head.await?.await?.into()),
        }
    }

    /// The manifest that the check found, if that was within `ttl` and the store has it.
    async fn held(&self, name: &TagKey, seen: Option<TagCheck>, ttl: Duration) -> Option<Manifest> {
        self.manifests.stored_or_miss(&name.0, seen.filter(|seen| seen.at.age() < ttl)?.digest?).await
    }

    /// Where the tag pointed at the last check that this replica knows of.
    pub async fn last_checked(&self, repository: &RepositoryId, tag: &Tag) -> Option<Digest> {
        self.checks.own(&(repository.clone(), tag.clone())).await?.digest
    }

    /// Where the tag pointed when any replica last checked it. This does not ask the upstream.
    pub async fn last_known(&self, repository: &RepositoryId, tag: &Tag) -> Option<Digest> {
        self.checks.in_region(&(repository.clone(), tag.clone())).await?.digest
    }

    /// Stores the tag's last check durably, so that any replica can resolve the tag while the upstream is down.
    pub async fn keep(&self, repository: &RepositoryId, tag: &Tag) -> Result<(), store::Error> {
        let name = (repository.clone(), tag.clone());
        self.checks.own(&name).await;
        self.checks.keep(&name).await
    }

    /// The tag that last led this replica to the manifest, directly or through a list of platforms, and its own digest.
    pub fn last_tag_of(&self, repository: &RepositoryId, manifest: Digest) -> Option<(Tag, Digest)> {
        self.last_tags.get(&(repository.clone(), manifest))
    }

    /// Returns up to `count` tags that sort after `last`, and whether there are more.
    pub async fn list(&self, remote: &Remote, last: Option<&str>, count: usize) -> Result<(Vec<String>, bool), Error> {
        let all = match last.and_then(|_| self.lists.get(remote.id())) {
            Some(all) => all,
            None => {
                let from = remote.clone();
                let all = self.listings.join(remote.id().clone(), async move { Ok(from.tags().await?.into()) }).await?;
                self.lists.insert(remote.id().clone(), all.clone());
                all
            }
        };
        let rest = &all[all.partition_point(|tag| Some(tag.as_str()) <= last)..];
        Ok((rest.iter().take(count).cloned().collect(), rest.len() > count))
    }

    /// Starts the GET too if one is needed, so that a late answer is followed up after its askers have left.
    async fn head(self: Arc<Self>, remote: Remote, name: TagKey) -> Result<Flight<Resolution>, Error> {
        let at = Timestamp::now();
        // Some registries answer only a GET. But a tag that we ask for on our own is rarely there, and gets no second try.
        let is_guess = soci::tag_behind(&name.1).is_some() || name.1.as_str().starts_with("sha256-");
        let (named, seems_gone) = match remote.tag_digest(&name.1).await {
            Err(error) if means_gone(&error) && is_guess => {
                self.checks.record(&name, TagCheck::new(None, at)).await;
                return Err(error.into());
            }
            Err(error) if means_gone(&error) => (None, true),
            named => (named?, false),
        };
        if let Some(digest) = named {
            // A move is recorded first, so that the old image is not served however the rest ends.
            if self.checks.in_memory(&name).is_some_and(|last| last.digest != named && last.misnamed != named) {
                self.checks.record(&name, TagCheck::new(named, at)).await;
            }
            if let Some(manifest) = self.manifests.stored_or_miss(remote.id(), digest).await {
                self.found(&name, &manifest, TagCheck::new(named, at)).await;
                return Ok(ready(Ok(manifest)).boxed().shared());
            }
        }
        Ok(self.gets.join((name.clone(), named), self.clone().get(remote, name, named, seems_gone)))
    }

    /// `named` and `seems_gone` are what the HEAD said.
    async fn get(self: Arc<Self>, remote: Remote, name: TagKey, named: Option<Digest>, seems_gone: bool) -> Resolution {
        let at = Timestamp::now();
        let fetched = self.manifests.fetch(&remote, &Reference::Tag(name.1.clone())).await;
        match &fetched {
            Ok(manifest) => {
                let misnamed = named.filter(|&named| named != manifest.digest);
                self.found(&name, manifest, TagCheck { digest: Some(manifest.digest), at, misnamed }).await;
            }
            Err(Error::Upstream(error)) if seems_gone || means_gone(error) => {
                self.checks.record(&name, TagCheck::new(None, at)).await;
            }
            Err(_) => {}
        }
        fetched
    }

    async fn found(&self, name: &TagKey, manifest: &Manifest, seen: TagCheck) {
        for image in manifest.family() {
            self.last_tags.insert((name.0.clone(), image), (name.1.clone(), manifest.digest));
        }
        self.checks.record(name, seen).await;
    }
}

fn means_gone(error: &upstream::Error) -> bool {
    matches!(error, upstream::Error::NotFound) || error.may_mean_absent()
}
