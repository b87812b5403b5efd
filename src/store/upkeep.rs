//! Works on the store as a whole: lists records, trims the folder, and copies the folder to a new bucket.

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use tracing::info;

use super::{Error, Key, Prefix, RECORDS, RecordKind, Store, in_bucket};
use crate::base::{clock::Timestamp, tasks::unblock};

const AT_ONCE: usize = 8;
const JOIN_AGAIN_AFTER: Duration = Duration::from_secs(30);

impl Store {
    /// Lists the records and objects under a prefix, with the time each was written. It lists the bucket if there is
    /// one, and otherwise the folder.
    pub async fn list(&self, under: &Prefix) -> Result<Vec<(Key, Timestamp)>, Error> {
        let Some(bucket) = &self.bucket else { return self.list_own(under).await };
        let entries = bucket.list(&in_bucket(under)).await?;
        Ok(entries
            .iter()
            .filter_map(|entry| Some((Key::from_path(entry.path.strip_prefix(RECORDS)?)?, entry.modified)))
            .collect())
    }

    /// Like [`Store::list`], but includes what the bucket has lost and the folder still has. A folder that
    /// cannot be read adds nothing, and is no failure.
    pub async fn list_with_folder_best_effort(&self, under: &Prefix) -> Result<Vec<(Key, Timestamp)>, Error> {
        let own = self.list_own(under).await.unwrap_or_default();
        Ok(HashMap::<_, _>::from_iter(own.into_iter().chain(self.list(under).await?)).into_iter().collect())
    }

    async fn list_own(&self, under: &Prefix) -> Result<Vec<(Key, Timestamp)>, Error> {
        let (folder, under) = (self.folder.clone(), under.clone());
        Ok(unblock(move || folder.list(&under)).await?)
    }

    /// Deletes the folder's old copies of records, once the folder has been copied to the bucket.
    pub async fn trim_copies(&self, older_than: Duration) -> Result<(), Error> {
        if self.has_joined().await? {
            let copies = self.list_own(&Prefix::All).await?;
            for (key, _) in copies.iter().filter(|(key, at)| key.is_collectable() && at.age() > older_than) {
                self.tolerate(key, self.change_own(key, |folder, key| folder.remove(key)).await);
            }
        }
        Ok(())
    }

    async fn has_joined(&self) -> Result<bool, Error> {
        let joined = self.get_json_or_miss::<String>(&Key::Joined).await;
        Ok(self.bucket.as_ref().is_some_and(|bucket| joined == Some(bucket.url.to_string())))
    }

    /// Checks that the bucket works, and then copies the folder's records to it, trying until that succeeds.
    pub async fn prepare_bucket(&self) {
        let Some(bucket) = &self.bucket else { return };
        bucket.check().await;
        while self.join_bucket().await.is_err() {
            tokio::time::sleep(JOIN_AGAIN_AFTER).await;
        }
    }

    /// Copies to the bucket what the folder held before this bucket was configured. Announcements are copied last,
    /// after everything that they name.
    async fn join_bucket(&self) -> Result<(), Error> {
        let Some(bucket) = self.bucket.as_ref() else { return Ok(()) };
        if self.has_joined().await? {
            return Ok(());
        }
        let keys = self
            .list_own(&Prefix::All)
            .await?
            .into_iter()
            .map(|(key, _)| key)
            .filter(|key| key.kind() != RecordKind::Local);
        let (last, first): (Vec<_>, Vec<_>) = keys.partition(|key| key.kind() == RecordKind::Announcement);
        for keys in [first, last].into_iter().filter(|keys| !keys.is_empty()) {
            info!(records = keys.len(), "copying the cache folder's records to the bucket");
            let copy = |key: Key| async move {
                if bucket.head(&in_bucket(&key)).await?.is_none() {
                    self.copy_to_bucket(&key).await.map(drop)
                } else {
                    Ok(())
                }
            };
            stream::iter(keys).map(copy).buffer_unordered(AT_ONCE).try_collect::<()>().await?;
        }
        self.put_json(&Key::Joined, &bucket.url.to_string()).await
    }
}
