//! Stores what must outlive the cached chunks: manifests, links, seals, verdicts, announcements and zTOCs.
//!
//! A record is small, and carries a format version and a checksum. An object is named by its own
//! digest and stored bare, so that ranges of it can be read. Both appear atomically.
//!
//! With a bucket, the folder is this replica's copy. A record that never changes is read from it first;
//! one that may is read from the bucket, and from the folder when the bucket has no answer.
//!
//! A verb's name says what it does about a failure:
//!
//! - A plain verb, such as `put` or `update`, returns every failure.
//! - `get_unless_damaged` treats a damaged record as absent. It is for records that can be made again.
//! - `get_or_miss` logs any failure and reports a miss. It is for records that the upstream can give again.
//! - A verb that ends in `_best_effort` logs any failure and carries on.

mod breaker;
mod bucket;
mod cached;
mod error;
mod folder;
mod fresh;
mod latency;
mod lease;
mod objects;
mod parts;
mod upkeep;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};
use tokio::sync::Semaphore;
use tracing::warn;

use self::{
    bucket::{Bucket, Version},
    folder::Folder,
    fresh::Fresh,
};
pub use self::{
    bucket::{Condition, Download},
    cached::Cached,
    error::{Error, unless_unknown},
    lease::{Work, nonce},
    parts::{BlobId, ListedPiece, Parts, Piece},
};
pub use crate::record::{Key, Prefix, RecordKind};
use crate::{
    base::{tasks, turns::Turns},
    config::Config,
    record::envelope,
    telemetry::Throttle,
};

const RECORDS: &str = "records/";
/// An update gives up after losing this many races with other replicas.
const MAX_TRIES: u64 = 12;
/// The most best-effort uploads that may be under way. Further records are written only to the folder.
const PENDING_UPLOADS: usize = 1024;

/// A read that a client waits for gives the bucket this long, and then asks the upstream too.
pub const HEAD_START: Duration = Duration::from_millis(90);
/// Other work that a client waits for gives a healthy bucket this long.
const BRIEFLY: Duration = Duration::from_millis(400);

/// What the status page shows of the bucket.
pub struct BucketStatus {
    pub url: String,
    /// Why a call failed, if one has in the last minute.
    pub failure: Option<String>,
}

pub struct Store {
    folder: Arc<Folder>,
    bucket: Option<Arc<Bucket>>,
    uploads: Arc<Semaphore>,
    fresh: Fresh,
    updating: Turns<Key>,
    complaints: Throttle,
}

impl Store {
    pub fn open(config: &Config) -> io::Result<Self> {
        let bucket = config.bucket.clone().map(|url| Arc::new(Bucket::new(url, config.bucket_kms_key.clone())));
        Ok(Self {
            folder: Folder::open(&config.cache_dir)?,
            bucket,
            uploads: Arc::new(Semaphore::new(PENDING_UPLOADS)),
            fresh: Fresh::new(config.note_use_every()),
            updating: Turns::new(1),
            complaints: Throttle::default(),
        })
    }

    /// Adds what the folder held at the start to its size. It blocks, and is called once.
    pub fn count(&self) {
        self.folder.count();
    }

    /// Bytes on disk.
    pub fn size(&self) -> u64 {
        self.folder.size()
    }

    /// Whether other replicas use this store too.
    pub fn has_bucket(&self) -> bool {
        self.bucket.is_some()
    }

    /// Starts work on the store that a client is better off with, and waits for it unless the bucket is slow.
    pub async fn unless_slow(&self, job: &'static str, work: impl Future<Output = ()> + Send + 'static) {
        let Some(bucket) = &self.bucket else { return Box::pin(work).await };
        let patience = if bucket.latency.is_slow() { Duration::ZERO } else { BRIEFLY };
        let _ = tokio::time::timeout(patience, tasks::start_job(job, work)).await;
    }

    /// Whether the configured bucket does not exist, and so holds no records.
    pub fn lacks_its_bucket(&self) -> bool {
        self.bucket.as_ref().is_some_and(|bucket| bucket.is_missing())
    }

    pub fn bucket_status(&self) -> Option<BucketStatus> {
        self.bucket
            .as_ref()
            .map(|bucket| BucketStatus { url: bucket.url.to_string(), failure: bucket.recent_failure() })
    }

    fn bucket_for(&self, key: &Key) -> Option<&Arc<Bucket>> {
        self.bucket.as_ref().filter(|_| key.kind() != RecordKind::Local)
    }

    async fn get(&self, key: &Key) -> Result<Option<Bytes>, Error> {
        Ok(self.read(key).await?.0)
    }

    async fn read_own(&self, key: &Key) -> Result<Option<Bytes>, Error> {
        Ok(self.in_folder(key, |folder, key| folder.read(key)).await?.map(envelope::open).transpose()?)
    }

    /// Returns the record, and its ETag if the bucket was asked and has it.
    async fn read(&self, key: &Key) -> Result<(Option<Bytes>, Option<String>), Error> {
        let own = self.read_own(key).await;
        let Some(bucket) = self.bucket_for(key).filter(|_| key.may_change() || !matches!(own, Ok(Some(_)))) else {
            return Ok((own?, None));
        };
        let own = own.ok().flatten();
        match bucket.get(&in_bucket(key)).await {
            Ok(Some((record, Version { etag, .. }))) => match envelope::open(record).map_err(Error::from) {
                Ok(payload) => {
                    if own.as_ref() != Some(&payload) {
                        self.tolerate(key, self.write_own(key, payload.clone(), false).await);
                    }
                    Ok((Some(payload), Some(etag)))
                }
                Err(Error::Damaged) if own.is_some() => Ok((own, Some(etag))),
                Err(error) => Err(error),
            },
            Err(error) if own.is_none() => Err(error),
            _ => Ok((own, None)),
        }
    }

    pub async fn get_json<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Error> {
        self.get(key).await?.as_deref().map(parse).transpose()
    }

    /// Reads a record that can be made again, and treats a damaged one as absent.
    pub async fn get_unless_damaged(&self, key: &Key) -> Result<Option<Bytes>, Error> {
        absent_if_damaged(self.get(key).await)
    }

    pub async fn get_json_unless_damaged<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Error> {
        absent_if_damaged(self.get_json(key).await)
    }

    /// Once it returns, the record survives a power cut, and every replica can read it.
    pub async fn put(&self, key: &Key, payload: Bytes) -> Result<(), Error> {
        self.put_if(key, payload, Condition::Always).await.map(drop)
    }

    async fn put_if(&self, key: &Key, payload: Bytes, condition: Condition<'_>) -> Result<bool, Error> {
        let Some(bucket) = self.bucket_for(key) else { return self.write_own(key, payload, true).await.map(|()| true) };
        let is_written = match condition {
            Condition::Always if self.fresh.is_shared(key, Some(&payload)).await => true,
            Condition::Always => {
                bucket.replace(&in_bucket(key), payload.clone(), self.seems_new(key).await).await?;
                self.fresh.note_upload(key, Some(&payload), async { true });
                true
            }
            _ => bucket.put(&in_bucket(key), envelope::wrap(payload.clone()).concat(), condition).await?.is_some(),
        };
        if is_written {
            self.tolerate(key, self.write_own(key, payload, false).await);
        }
        Ok(is_written)
    }

    async fn seems_new(&self, key: &Key) -> bool {
        self.bucket_for(key).is_some() && self.own_size(key).await.is_ok_and(|size| size.is_none())
    }

    /// Reads this replica's own copy of a record, and never asks the bucket.
    pub async fn get_own_or_miss(&self, key: &Key) -> Option<Bytes> {
        self.tolerate(key, self.read_own(key).await).flatten()
    }

    /// Writes a record that other replicas can make more cheaply than they could read it. A failure is only logged.
    pub async fn put_own_best_effort(&self, key: &Key, payload: Bytes) {
        self.tolerate(key, self.write_own(key, payload, false).await);
    }

    /// Writes a record that only other replicas need. Without a bucket it does nothing.
    pub async fn put_in_bucket(&self, key: &Key, payload: Bytes) -> Result<(), Error> {
        let Some(bucket) = self.bucket_for(key) else { return Ok(()) };
        bucket.put(&in_bucket(key), envelope::wrap(payload).concat(), Condition::Always).await.map(drop)
    }

    pub async fn put_json(&self, key: &Key, value: &impl Serialize) -> Result<(), Error> {
        self.put(key, json(value)).await
    }

    /// Changes a record without losing another writer's change, and gives the result. A damaged one counts as absent.
    /// One that is intact and does not parse is an error, and stays as it is.
    pub async fn update<T: Default + Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        mut change: impl FnMut(&mut T),
    ) -> Result<T, Error> {
        let _turn = self.updating.wait(key.clone()).await;
        for nth in 0..MAX_TRIES {
            let (earlier, etag, is_damaged) = match self.read(key).await {
                Err(Error::Damaged) => (None, None, true),
                read => read.map(|(earlier, etag)| (earlier, etag, false))?,
            };
            let mut value = earlier.as_deref().map(parse).transpose()?.unwrap_or_default();
            change(&mut value);
            let (payload, is_in_place) = (json(&value), etag.is_some() || self.bucket_for(key).is_none());
            let condition = etag
                .as_deref()
                .map_or(if is_damaged { Condition::Always } else { Condition::Absent }, Condition::Unchanged);
            if (is_in_place && earlier.as_ref() == Some(&payload)) || self.put_if(key, payload, condition).await? {
                return Ok(value);
            }
            tokio::time::sleep(Duration::from_millis(u64::from(nonce().as_bytes()[0] % 16) * (nth + 1))).await;
        }
        Err(Error::Bucket("other replicas kept changing a record".into()))
    }

    /// As [`Store::update`], but a failure is only logged, and the folder gets the change all the same.
    pub async fn update_best_effort<T: Default + Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        change: impl Fn(&mut T),
    ) -> Option<T> {
        match self.update(key, &change).await {
            Err(Error::Bucket(_)) => {
                let _turn = self.updating.wait(key.clone()).await;
                let own = self.get_own_or_miss(key).await.as_deref().map(parse).transpose();
                let mut value = self.tolerate(key, own)?.unwrap_or_default();
                change(&mut value);
                self.tolerate(key, self.write_own(key, json(&value), false).await).map(|()| value)
            }
            updated => self.tolerate(key, updated),
        }
    }

    /// Reads a record that the upstream can give again. Any failure is logged and counts as a miss.
    pub async fn get_or_miss(&self, key: &Key) -> Option<Bytes> {
        self.tolerate(key, self.get(key).await).flatten()
    }

    pub async fn get_json_or_miss<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        self.tolerate(key, self.get_json(key).await).flatten()
    }

    /// Writes a record that the upstream can give again. It waits neither for the bucket nor for an fsync, and only
    /// logs a failure.
    pub async fn put_best_effort(&self, key: &Key, payload: Bytes) {
        let seems_new = self.seems_new(key).await;
        self.put_own_best_effort(key, payload.clone()).await;
        if let (Some(bucket), Ok(turn)) = (self.bucket_for(key).cloned(), self.uploads.clone().try_acquire_owned()) {
            let (path, record) = (in_bucket(key), payload.clone());
            let upload = tasks::start_job("the upload of a record", async move {
                let _turn = turn;
                bucket.replace(&path, record, seems_new).await.is_ok()
            });
            self.fresh.note_upload(key, Some(&payload), upload.map(|outcome| matches!(outcome, Ok(Some(true)))));
        }
    }

    pub async fn delete_best_effort(&self, key: &Key) {
        self.tolerate(key, self.delete(key).await);
    }

    pub async fn delete(&self, key: &Key) -> Result<(), Error> {
        self.fresh.forget(key);
        let own = self.change_own(key, |folder, key| folder.remove(key)).await;
        match self.bucket_for(key) {
            Some(bucket) => {
                bucket.refuse_newer(&in_bucket(key)).await?;
                bucket.delete(&in_bucket(key)).await
            }
            None => own,
        }
    }

    /// Waits until no record from [`Store::put_best_effort`] is on its way to the bucket. It takes no permits, because
    /// a record that finds none is not uploaded.
    pub async fn flush(&self) {
        while self.uploads.available_permits() < PENDING_UPLOADS {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// Turns a failure into `None` and logs it, except a failure of the bucket, which was logged where it happened.
    fn tolerate<T>(&self, key: &Key, result: Result<T, Error>) -> Option<T> {
        if let Err(error @ (Error::Io(_) | Error::Damaged | Error::Newer(_) | Error::Unreadable)) = &result
            && self.complaints.allows()
        {
            warn!(%key, %error, "carrying on without a record");
        }
        result.ok()
    }

    async fn write_own(&self, key: &Key, payload: Bytes, sync: bool) -> Result<(), Error> {
        self.change_own(key, move |folder, key| folder.write(key, &envelope::wrap(payload), sync)).await
    }

    async fn change_own(
        &self,
        key: &Key,
        change: impl FnOnce(&Folder, &Key) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        self.in_folder(key, |folder, key| Ok(folder.refuse_newer(key).and_then(|()| Ok(change(folder, key)?)))).await?
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        key: &Key,
        call: impl FnOnce(&Folder, &Key) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (folder, key) = (self.folder.clone(), key.clone());
        Ok(tasks::unblock(move || call(&folder, &key)).await?)
    }
}

/// The path of a record, or of a group of records, in the bucket.
fn in_bucket(key: &impl std::fmt::Display) -> String {
    format!("{RECORDS}{key}")
}

pub fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("records have only text as keys").into()
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(json).map_err(|_| Error::Unreadable)
}

fn absent_if_damaged<T>(read: Result<Option<T>, Error>) -> Result<Option<T>, Error> {
    if matches!(read, Err(Error::Damaged)) { Ok(None) } else { read }
}

#[cfg(test)]
mod tests;
