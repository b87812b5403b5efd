//! Resolves and lists tags. A tag can move at any time, so the upstream is asked again after `tag_ttl`. While the
//! upstream cannot answer, its last answer is served, for up to `stale_ttl`.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Error, Manifests};
use crate::{
    clock::Timestamp,
    config::Config,
    flight::Flights,
    lru::{Lru, lru},
    oci::{Digest, Manifest, Reference, RepositoryId, Tag},
    soci,
    store::{self, Key, Store},
    upstream::{self, Remote},
};

const MAX_TAGS: u64 = 20_000;
const MAX_TAGGED_IMAGES: u64 = 50_000;
/// The later pages of a list come from the copy that its first page made, if they are asked for within this time.
const LIST_LASTS: Duration = Duration::from_secs(30);
const MAX_LISTED_TAGS: u64 = 500_000;

pub const STALE: &str = "the upstream is unavailable, so this tag may be out of date";

type TagList = Arc<[String]>;
type Name = (RepositoryId, Tag);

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

/// Where the upstream said that a tag points, and when it said so.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Checked {
    pub digest: Digest,
    at: Timestamp,
}

pub struct Tags {
    manifests: Arc<Manifests>,
    store: Arc<Store>,
    ttl: Duration,
    stale_ttl: Duration,
    /// Each tag's last check, and the time of the last check that was stored.
    checked: Lru<Name, (Checked, Timestamp)>,
    /// The tag by which each manifest was last reached, and the manifest that the tag itself named.
    last_tags: Lru<(RepositoryId, Digest), (Tag, Digest)>,
    heads: Flights<Name, Result<Option<Manifest>, Error>>,
    gets: Flights<Name, Result<Manifest, Error>>,
    lists: Lru<RepositoryId, TagList>,
    listings: Flights<RepositoryId, Result<TagList, Error>>,
}

impl Tags {
    pub fn new(config: &Config, manifests: Arc<Manifests>, store: Arc<Store>) -> Arc<Self> {
        let lists = lru(MAX_LISTED_TAGS).time_to_live(LIST_LASTS).weigher(|_, list: &TagList| 1 + list.len() as u32);
        Arc::new(Self {
            manifests,
            store,
            ttl: config.tag_ttl,
            stale_ttl: config.stale_ttl,
            checked: lru(MAX_TAGS).build(),
            last_tags: lru(MAX_TAGGED_IMAGES).build(),
            heads: Flights::default(),
            gets: Flights::default(),
            lists: lists.build(),
            listings: Flights::default(),
        })
    }

    /// Sends one HEAD, and a GET only if the tag points to a manifest that we do not hold.
    pub async fn resolve(self: &Arc<Self>, remote: &Remote, tag: &Tag) -> Result<Resolved, Error> {
        let stale = match self.last_checked(remote.id(), tag).await {
            Some(last) if last.at.age() < self.ttl => return Ok(self.manifests.get(remote, last.digest).await?.into()),
            Some(last) if last.at.age() < self.stale_ttl => {
                self.manifests.stored_or_miss(remote.id(), last.digest).await
            }
            _ => None,
        };
        let name = (remote.id().clone(), tag.clone());
        let head = self.heads.join(name.clone(), self.clone().head(remote.clone(), tag.clone()));
        let current = match if stale.is_some() { remote.briefly(head).await } else { head.await } {
            Ok(Some(manifest)) => Ok(manifest),
            Ok(None) => self.gets.join(name, self.clone().get(remote.clone(), tag.clone())).await,
            Err(error) => Err(error),
        };
        match (current, stale) {
            (Err(Error::Upstream(error)), Some(manifest)) if error.is_outage() => {
                Ok(Resolved { manifest, warning: Some(STALE) })
            }
            (current, _) => Ok(current?.into()),
        }
    }

    pub async fn last_checked(&self, repository: &RepositoryId, tag: &Tag) -> Option<Checked> {
        let name = (repository.clone(), tag.clone());
        if let Some((last, _)) = self.checked.get(&name) {
            return Some(last);
        }
        let stored: Checked = self.store.get_json_or_miss(&key(&name)).await?;
        Some(self.checked.get_with(name, || (stored, stored.at)).0)
    }

    /// Where the tag pointed when any replica last checked it. This does not ask the upstream.
    pub async fn last_known(&self, repository: &RepositoryId, tag: &Tag) -> Option<Digest> {
        let name = (repository.clone(), tag.clone());
        let stored: Option<Checked> = self.store.get_json_or_miss(&key(&name)).await;
        let checks = stored.into_iter().chain(self.checked.get(&name).map(|(last, _)| last));
        checks.max_by_key(|checked| checked.at).map(|checked| checked.digest)
    }

    /// Stores the tag's last check durably, so that any replica can resolve the tag while the upstream is down.
    pub async fn keep(&self, repository: &RepositoryId, tag: &Tag) -> Result<(), store::Error> {
        match self.last_checked(repository, tag).await {
            Some(last) => self.store.put_json(&Key::Tag(repository.clone(), tag.clone()), &last).await,
            None => Ok(()),
        }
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

    /// Returns `None` if a GET is needed, because the HEAD names no digest or one that we do not hold.
    async fn head(self: Arc<Self>, remote: Remote, tag: Tag) -> Result<Option<Manifest>, Error> {
        let at = Timestamp::now();
        let (digest, name) = (remote.tag_digest(&tag).await, (remote.id().clone(), tag));
        // Some registries answer only a GET. But a tag that we ask for on our own is rarely there, and gets no second try.
        let is_guess = soci::tag_behind(&name.1).is_some() || name.1.as_str().starts_with("sha256-");
        let digest = match digest {
            Err(error) if !is_guess && (matches!(error, upstream::Error::NotFound) || error.may_mean_absent()) => None,
            Err(upstream::Error::NotFound) => return Err(self.forget(&name).await),
            digest => digest?,
        };
        let Some(digest) = digest else { return Ok(None) };
        let held = self.manifests.stored_or_miss(remote.id(), digest).await;
        if let Some(manifest) = &held {
            self.record(name, manifest, at).await;
        }
        Ok(held)
    }

    async fn get(self: Arc<Self>, remote: Remote, tag: Tag) -> Result<Manifest, Error> {
        let at = Timestamp::now();
        let (fetched, name) =
            (self.manifests.fetch(&remote, &Reference::Tag(tag.clone())).await, (remote.id().clone(), tag));
        if matches!(fetched, Err(Error::Upstream(upstream::Error::NotFound))) {
            return Err(self.forget(&name).await);
        }
        let manifest = fetched?;
        self.record(name, &manifest, at).await;
        Ok(manifest)
    }

    /// Drops a tag that the upstream no longer has, and returns the error for that.
    async fn forget(&self, name: &Name) -> Error {
        if self.checked.remove(name).is_some() {
            self.store.delete_best_effort(&key(name)).await;
        }
        upstream::Error::NotFound.into()
    }

    /// A tag that has not moved is stored again only every twentieth of `stale_ttl`. After a restart it can therefore
    /// expire that much early.
    async fn record(&self, name: Name, manifest: &Manifest, at: Timestamp) {
        let checked = Checked { digest: manifest.digest, at };
        let unchanged = self.checked.get(&name).filter(|(last, _)| last.digest == checked.digest);
        let stored_at = unchanged.map(|(_, stored_at)| stored_at).filter(|at| at.age() < self.stale_ttl / 20);
        self.checked.insert(name.clone(), (checked, stored_at.unwrap_or(at)));
        manifest
            .family()
            .for_each(|image| self.last_tags.insert((name.0.clone(), image), (name.1.clone(), manifest.digest)));
        if stored_at.is_none() {
            self.store.put_best_effort(&key(&name), store::json(&checked)).await;
        }
    }
}

fn key((repository, tag): &Name) -> Key {
    Key::Tag(repository.clone(), tag.clone())
}
