//! Tags, which can move at any time, and lists of them.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Registry, recent};
use crate::{
    cache::Error,
    flight::Flights,
    oci::{Digest, Manifest, Reference, Tag},
    upstream::Remote,
};

const MAX_TAGS: u64 = 20_000;
/// The later pages of a list come from the copy that its first page made, if they follow within this.
const LIST_LASTS: Duration = Duration::from_secs(30);
const MAX_LISTED_TAGS: u64 = 500_000;

type TagList = Arc<[String]>;

pub struct Tags {
    ttl: Duration,
    checked: moka::sync::Cache<(Remote, Tag), (Digest, Instant)>,
    checks: Flights<(Remote, Tag), Result<Manifest, Error>>,
    lists: moka::sync::Cache<Remote, TagList>,
    listings: Flights<Remote, Result<TagList, Error>>,
}

impl Tags {
    pub fn new(ttl: Duration) -> Self {
        let lists = recent(MAX_LISTED_TAGS).time_to_live(LIST_LASTS).weigher(|_, list: &TagList| 1 + list.len() as u32);
        let (checks, listings) = Default::default();
        Self { ttl, checked: recent(MAX_TAGS).build(), checks, lists: lists.build(), listings }
    }
}

impl Registry {
    pub(super) async fn resolve(self: &Arc<Self>, remote: &Remote, tag: &Tag) -> Result<Manifest, Error> {
        let name = (remote.clone(), tag.clone());
        if let Some((digest, checked_at)) = self.tags.checked.get(&name)
            && checked_at.elapsed() < self.tags.ttl
        {
            return self.manifest_by_digest(remote, digest).await;
        }
        self.tags.checks.join(name, self.clone().check_tag(remote.clone(), tag.clone())).await
    }

    /// One HEAD, and a GET only if the tag points to a manifest that we do not hold.
    async fn check_tag(self: Arc<Self>, remote: Remote, tag: Tag) -> Result<Manifest, Error> {
        let checked_at = Instant::now();
        let held = match remote.tag_digest(&tag).await? {
            Some(digest) => self.held_manifest(&remote, digest).await,
            None => None,
        };
        let manifest = match held {
            Some(manifest) => manifest,
            None => self.fetch_manifest(&remote, &Reference::Tag(tag.clone())).await?,
        };
        self.tags.checked.insert((remote, tag), (manifest.digest, checked_at));
        Ok(manifest)
    }

    /// Up to `count` tags that sort after `last`, and whether there are more.
    pub async fn tags(&self, remote: &Remote, last: Option<&str>, count: usize) -> Result<(Vec<String>, bool), Error> {
        let all = match last.and_then(|_| self.tags.lists.get(remote)) {
            Some(all) => all,
            None => {
                let from = remote.clone();
                let all = self.tags.listings.join(remote.clone(), async move { Ok(from.tags().await?.into()) }).await?;
                self.tags.lists.insert(remote.clone(), all.clone());
                all
            }
        };
        let rest = &all[all.partition_point(|tag| Some(tag.as_str()) <= last)..];
        Ok((rest.iter().take(count).cloned().collect(), rest.len() > count))
    }
}
