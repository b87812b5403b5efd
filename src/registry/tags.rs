//! Tags, which can move at any time, and lists of them. While an upstream cannot say where a tag points,
//! its last word stands.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Registry, recent};
use crate::{
    cache::Error,
    clock::Timestamp,
    config::Config,
    flight::Flights,
    oci::{Digest, Manifest, Reference, Tag},
    store::{self, Key},
    upstream::{self, Remote},
};

const MAX_TAGS: u64 = 20_000;
/// The later pages of a list come from the copy that its first page made, if they follow within this.
const LIST_LASTS: Duration = Duration::from_secs(30);
const MAX_LISTED_TAGS: u64 = 500_000;

pub const STALE: &str = "the upstream is unavailable, so this tag may be out of date";

type TagList = Arc<[String]>;
type Name = (Remote, Tag);

pub struct Resolved {
    pub manifest: Manifest,
    /// What the client should know about it.
    pub warning: Option<&'static str>,
}

impl From<Manifest> for Resolved {
    fn from(manifest: Manifest) -> Self {
        Self { manifest, warning: None }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Checked {
    pub digest: Digest,
    at: Timestamp,
}

pub struct Tags {
    ttl: Duration,
    stale_ttl: Duration,
    /// The last check, and the last that was stored.
    checked: moka::sync::Cache<Name, (Checked, Timestamp)>,
    heads: Flights<Name, Result<Option<Manifest>, Error>>,
    gets: Flights<Name, Result<Manifest, Error>>,
    lists: moka::sync::Cache<Remote, TagList>,
    listings: Flights<Remote, Result<TagList, Error>>,
}

impl Tags {
    pub fn new(config: &Config) -> Self {
        let lists = recent(MAX_LISTED_TAGS).time_to_live(LIST_LASTS).weigher(|_, list: &TagList| 1 + list.len() as u32);
        let (ttl, stale_ttl, (heads, gets, listings)) = (config.tag_ttl, config.stale_ttl, Default::default());
        Self { ttl, stale_ttl, checked: recent(MAX_TAGS).build(), heads, gets, lists: lists.build(), listings }
    }
}

impl Registry {
    /// One HEAD, and a GET only if the tag points to a manifest that we do not hold.
    pub(super) async fn resolve(self: &Arc<Self>, remote: &Remote, tag: &Tag) -> Result<Resolved, Error> {
        let name = (remote.clone(), tag.clone());
        let stale = match self.last_checked(&name).await {
            Some(last) if last.at.age() < self.tags.ttl => {
                return Ok(self.manifest_by_digest(remote, last.digest).await?.into());
            }
            Some(last) if last.at.age() < self.tags.stale_ttl => self.held_manifest(remote, last.digest).await,
            _ => None,
        };
        let head = self.tags.heads.join(name.clone(), self.clone().head_tag(name.clone()));
        let current = match if stale.is_some() { remote.briefly(head).await } else { head.await } {
            Ok(Some(manifest)) => Ok(manifest),
            Ok(None) => self.tags.gets.join(name.clone(), self.clone().get_tag(name)).await,
            Err(error) => Err(error),
        };
        match (current, stale) {
            (Err(Error::Upstream(error)), Some(manifest)) if error.is_outage() => {
                Ok(Resolved { manifest, warning: Some(STALE) })
            }
            (current, _) => Ok(current?.into()),
        }
    }

    pub(super) async fn last_checked(&self, name: &Name) -> Option<Checked> {
        if let Some((last, _)) = self.tags.checked.get(name) {
            return Some(last);
        }
        let stored: Checked = self.store.recall_json(&key(name)).await?;
        Some(self.tags.checked.get_with((name.0.key(), name.1.clone()), || (stored, stored.at)).0)
    }

    async fn head_tag(self: Arc<Self>, name: Name) -> Result<Option<Manifest>, Error> {
        let at = Timestamp::now();
        let digest = name.0.tag_digest(&name.1).await;
        if matches!(digest, Err(upstream::Error::NotFound)) && self.tags.checked.remove(&name).is_some() {
            self.store.forget(&key(&name)).await;
        }
        let Some(digest) = digest? else { return Ok(None) };
        let held = self.held_manifest(&name.0, digest).await;
        if held.is_some() {
            self.note_tag(name, Checked { digest, at }).await;
        }
        Ok(held)
    }

    async fn get_tag(self: Arc<Self>, name: Name) -> Result<Manifest, Error> {
        let at = Timestamp::now();
        let manifest = self.fetch_manifest(&name.0, &Reference::Tag(name.1.clone())).await?;
        self.note_tag(name, Checked { digest: manifest.digest, at }).await;
        Ok(manifest)
    }

    /// An unchanged tag is seldom stored again, so after a restart it may go stale a twentieth early.
    async fn note_tag(&self, name: Name, checked: Checked) {
        let unchanged = self.tags.checked.get(&name).filter(|(last, _)| last.digest == checked.digest);
        let stored_at = unchanged.map(|(_, stored_at)| stored_at).filter(|at| at.age() < self.tags.stale_ttl / 20);
        self.tags.checked.insert((name.0.key(), name.1.clone()), (checked, stored_at.unwrap_or(checked.at)));
        if let Some(manifest) = self.held_manifest(&name.0, checked.digest).await {
            self.catalog.tagged(&name.0, &name.1, &manifest);
        }
        if stored_at.is_none() {
            self.store.remember(&key(&name), store::json(&checked)).await;
        }
    }

    /// Up to `count` tags that sort after `last`, and whether there are more.
    pub async fn tags(&self, remote: &Remote, last: Option<&str>, count: usize) -> Result<(Vec<String>, bool), Error> {
        let all = match last.and_then(|_| self.tags.lists.get(remote)) {
            Some(all) => all,
            None => {
                let from = remote.clone();
                let all = self.tags.listings.join(remote.clone(), async move { Ok(from.tags().await?.into()) }).await?;
                self.tags.lists.insert(remote.key(), all.clone());
                all
            }
        };
        let rest = &all[all.partition_point(|tag| Some(tag.as_str()) <= last)..];
        Ok((rest.iter().take(count).cloned().collect(), rest.len() > count))
    }
}

fn key((remote, tag): &Name) -> Key {
    Key::tag(remote.registry(), remote.repository(), tag)
}
