//! Keeps what the upstream last said about each tag, for the whole region. The latest answer wins, whichever replica got
//! it, and that a tag is gone is an answer too.

use std::{sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use crate::{
    base::{clock::Timestamp, flight::Flights, lru::Lru, tasks},
    oci::{Digest, RepositoryId, Tag},
    store::{self, Key, Store},
};

const MAX_TAGS: u64 = 20_000;
/// A bucket that takes longer than this is failing, and what this replica knows must do.
const BUCKET_WAIT: Duration = Duration::from_secs(2);
const SHARE_AGAIN_AFTER: Duration = Duration::from_secs(5);

pub type TagKey = (RepositoryId, Tag);

/// Where the upstream said that a tag points, and when it was asked.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TagCheck {
    /// `None` if the tag is gone.
    pub digest: Option<Digest>,
    pub at: Timestamp,
    /// The digest that a HEAD gave for this manifest, if that was wrong.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub misnamed: Option<Digest>,
}

impl TagCheck {
    pub fn new(digest: Option<Digest>, at: Timestamp) -> Self {
        Self { digest, at, misnamed: None }
    }

    /// A time in the future comes from a wrong clock, and must not keep later answers out.
    fn supersedes(&self, other: &Self) -> bool {
        self.at >= other.at || other.at.left().is_some()
    }
}

pub struct TagChecks {
    store: Arc<Store>,
    /// A tag that has not moved is stored again once in this time, so its record can expire that much early.
    refresh: Duration,
    latest: Lru<TagKey, TagCheck>,
    reads: Flights<TagKey, ()>,
    retries: Flights<TagKey, ()>,
}

impl TagChecks {
    pub fn new(store: Arc<Store>, refresh: Duration) -> Arc<Self> {
        let (reads, retries) = Default::default();
        Arc::new(Self { store, refresh, latest: Lru::new(MAX_TAGS), reads, retries })
    }

    pub fn in_memory(&self, name: &TagKey) -> Option<TagCheck> {
        self.latest.get(name)
    }

    /// The latest that this replica knows of. It reads the store only for a tag that is not in memory.
    pub async fn own(self: &Arc<Self>, name: &TagKey) -> Option<TagCheck> {
        match self.in_memory(name) {
            None => self.in_region(name).await,
            known => known,
        }
    }

    /// The latest that any replica has stored, or that this one knows of.
    pub async fn in_region(self: &Arc<Self>, name: &TagKey) -> Option<TagCheck> {
        let _ = timeout(BUCKET_WAIT, self.reads.join(name.clone(), self.clone().read(name.clone()))).await;
        self.in_memory(name)
    }

    async fn read(self: Arc<Self>, name: TagKey) {
        // The folder is read first, because the bucket's record replaces it even if it is older.
        let own = self.store.get_own_or_miss(&key(&name)).await.and_then(|own| serde_json::from_slice(&own).ok());
        own.into_iter().for_each(|own| self.learn(&name, own));
        if self.store.has_bucket()
            && let Some(stored) = self.store.get_json_or_miss::<TagCheck>(&key(&name)).await
        {
            self.learn(&name, stored);
            if self.in_memory(&name).is_some_and(|latest| latest.digest != stored.digest) {
                tasks::start_job("the sharing of a tag", self.share(name));
            }
        }
    }

    fn learn(&self, name: &TagKey, seen: TagCheck) {
        let _ = self.latest.insert_unless(name.clone(), seen, |last| !seen.supersedes(last));
    }

    /// Records an answer of the upstream. If the tag has moved, this waits until that is stored, unless the bucket is slow.
    pub async fn record(self: &Arc<Self>, name: &TagKey, seen: TagCheck) {
        let last = self.in_memory(name);
        // Clients can invent any number of tags, so only the end of a known one is recorded.
        if last.map_or(seen.digest.is_none(), |last| !seen.supersedes(&last)) {
            return;
        }
        self.learn(name, seen);
        if last.is_none_or(|last| self.is_news(&seen, &last)) {
            self.store.put_own_best_effort(&key(name), store::json(&seen)).await;
        }
        let share = self.clone().share(name.clone());
        if last.is_some_and(|last| last.digest != seen.digest) {
            self.store.unless_slow("the sharing of a tag", share).await;
        } else if self.store.has_bucket() {
            // The tag may have moved away and back, and another replica may have stored the first move.
            tasks::start_job("the sharing of a tag", share);
        }
    }

    fn is_news(&self, seen: &TagCheck, last: &TagCheck) -> bool {
        let period = |own: &TagCheck| u128::from(own.at.0) / self.refresh.as_millis().max(1);
        seen.digest != last.digest || period(seen) != period(last)
    }

    /// Stores the latest check durably, unless the bucket has a later one.
    pub async fn keep(&self, name: &TagKey) -> Result<(), store::Error> {
        let Some(seen) = self.in_memory(name) else { return Ok(()) };
        if !self.store.has_bucket() {
            return self.store.put_json(&key(name), &seen).await;
        }
        let change = |stored: &mut TagCheck| {
            if seen.supersedes(stored) && self.is_news(&seen, stored) {
                *stored = seen;
            }
        };
        let kept = self.store.update(&key(name), change).await;
        match &kept {
            Ok(stored) => self.learn(name, *stored),
            // The update may have copied the bucket's older record to the folder.
            Err(_) => self.store.put_own_best_effort(&key(name), store::json(&seen)).await,
        }
        kept.map(drop)
    }

    /// Like [`TagChecks::keep`], but goes on trying in the background while the bucket fails.
    async fn share(self: Arc<Self>, name: TagKey) {
        if self.bucket_fails(&name).await {
            let this = self.clone();
            drop(self.retries.join(name.clone(), async move {
                sleep(SHARE_AGAIN_AFTER).await;
                while this.bucket_fails(&name).await {
                    sleep(SHARE_AGAIN_AFTER).await;
                }
            }));
        }
    }

    async fn bucket_fails(&self, name: &TagKey) -> bool {
        matches!(Box::pin(self.keep(name)).await, Err(store::Error::Bucket(_)))
    }
}

fn key((repository, tag): &TagKey) -> Key {
    Key::Tag(repository.clone(), tag.clone())
}
