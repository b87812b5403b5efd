//! What must outlive the chunks: manifests, links, seals, verdicts, announcements and zTOCs.
//!
//! A record is small, and carries a format version and a checksum. An object is named by its own
//! digest and stored bare, so that ranges of it can be read. Both appear atomically.

mod envelope;
mod folder;
mod key;

use std::{io, ops::Range, path::Path, sync::Arc};

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};
use tracing::warn;

use self::folder::Folder;
pub use self::key::Key;
use crate::telemetry::Throttle;

/// Records that can be amended at one time.
const AMENDING: usize = 32;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("the cache folder failed: {0}")]
    Io(Arc<io::Error>),
    #[error("a stored record is damaged")]
    Damaged,
    #[error("a stored record has format {0}, from a later version of soci-proxy")]
    Newer(u8),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

pub struct Store {
    folder: Arc<Folder>,
    complaints: Throttle,
    amending: [tokio::sync::Mutex<()>; AMENDING],
}

impl Store {
    pub fn open(cache_dir: &Path) -> io::Result<Self> {
        Ok(Self { folder: Folder::open(cache_dir)?, complaints: Throttle::default(), amending: Default::default() })
    }

    /// Bytes on disk.
    pub fn size(&self) -> u64 {
        self.folder.size()
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Bytes>, Error> {
        self.in_folder(key, |folder, key| folder.read(key)).await?.map(envelope::open).transpose()
    }

    pub async fn get_json<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>, Error> {
        self.get(key).await?.map(|json| serde_json::from_slice(&json).map_err(|_| Error::Damaged)).transpose()
    }

    /// Survives a power cut once it returns.
    pub async fn put(&self, key: &Key, payload: Bytes) -> Result<(), Error> {
        self.put_object(key, envelope::wrap(payload)).await
    }

    pub async fn put_json(&self, key: &Key, value: &impl Serialize) -> Result<(), Error> {
        self.put(key, json(value)).await
    }

    pub async fn put_object(&self, key: &Key, pieces: Vec<Bytes>) -> Result<(), Error> {
        self.in_folder(key, move |folder, key| folder.write(key, &pieces, true)).await
    }

    pub async fn object_size(&self, key: &Key) -> Result<Option<u64>, Error> {
        self.in_folder(key, |folder, key| folder.size_of(key)).await
    }

    pub async fn read_object(&self, key: &Key, range: Range<u64>) -> Result<Bytes, Error> {
        self.in_folder(key, |folder, key| folder.read_range(key, range)).await
    }

    /// For a record that can be had again from the upstream: any failure is a logged miss.
    pub async fn recall(&self, key: &Key) -> Option<Bytes> {
        self.tolerate(key, self.get(key).await).flatten()
    }

    pub async fn recall_json<T: DeserializeOwned>(&self, key: &Key) -> Option<T> {
        self.tolerate(key, self.get_json(key).await).flatten()
    }

    /// The record's payload, which is `payload` unless it had a whole one already.
    pub async fn get_or_put(&self, key: &Key, payload: Bytes) -> Result<Bytes, Error> {
        match self.get(key).await {
            Ok(None) | Err(Error::Damaged) => self.put(key, payload.clone()).await.map(|()| payload),
            earlier => Ok(earlier?.unwrap_or_default()),
        }
    }

    /// Changes a record without losing another writer's change, and gives the result. A failure is only logged.
    pub async fn amend<T: Default + Serialize + DeserializeOwned>(
        &self,
        key: &Key,
        change: impl Fn(&mut T),
    ) -> Option<T> {
        let _turn = self.amending[blake3::hash(key.as_str().as_bytes()).as_bytes()[0] as usize % AMENDING].lock().await;
        let mut value = match self.get_json(key).await {
            Err(Error::Damaged) => T::default(),
            earlier => self.tolerate(key, earlier)?.unwrap_or_default(),
        };
        change(&mut value);
        self.remember(key, json(&value)).await;
        Some(value)
    }

    /// For a record that can be had again from the upstream: it is not synced, and a failure is only logged.
    pub async fn remember(&self, key: &Key, payload: Bytes) {
        let pieces = envelope::wrap(payload);
        self.tolerate(key, self.in_folder(key, move |folder, key| folder.write(key, &pieces, false)).await);
    }

    pub async fn forget(&self, key: &Key) {
        self.tolerate(key, self.in_folder(key, |folder, key| folder.remove(key)).await);
    }

    fn tolerate<T>(&self, key: &Key, result: Result<T, Error>) -> Option<T> {
        if let Err(error) = &result
            && self.complaints.allows()
        {
            warn!(%key, %error, "carrying on without a record");
        }
        result.ok()
    }

    async fn in_folder<T: Send + 'static>(
        &self,
        key: &Key,
        call: impl FnOnce(&Folder, &Key) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Error> {
        let (folder, key) = (self.folder.clone(), key.clone());
        Ok(tokio::task::spawn_blocking(move || call(&folder, &key)).await.map_err(io::Error::from)??)
    }
}

pub fn json(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("records have only text as keys").into()
}
