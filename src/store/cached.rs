//! Keeps parsed records of one type in memory for a while.

use std::sync::Arc;

use serde::{Serialize, de::DeserializeOwned};

use super::{Error, Key, Store};
use crate::base::{flight::Flights, lru::Lru};

/// A value that was read never replaces one in memory, which a change may have put there while it was being read.
pub struct Cached<T> {
    store: Arc<Store>,
    held: Lru<Key, Arc<T>>,
    /// Callers share a read, and it goes on when they have left, so that the next one finds its result.
    reads: Flights<Key, Result<Option<Arc<T>>, Error>>,
}

impl<T: DeserializeOwned + Send + Sync + 'static> Cached<T> {
    /// If other replicas may change these records, `held` needs a time to live.
    pub fn new(store: Arc<Store>, held: Lru<Key, Arc<T>>) -> Self {
        Self { store, held, reads: Flights::default() }
    }

    /// The absence of a record is not remembered.
    pub async fn get(&self, key: Key) -> Result<Option<Arc<T>>, Error> {
        if let Some(value) = self.held.get(&key) {
            return Ok(Some(value));
        }
        let (store, held) = (self.store.clone(), self.held.clone());
        let read = self.reads.join(key.clone(), async move {
            Ok(match store.get_json(&key).await? {
                Some(value) => Some(held.get_with(key, || Arc::new(value))),
                None => held.get(&key),
            })
        });
        read.await
    }

    pub async fn get_unless_damaged(&self, key: Key) -> Result<Option<Arc<T>>, Error> {
        super::absent_if_damaged(self.get(key).await)
    }

    /// Makes the next call read the store.
    pub fn reread(&self, key: &Key) {
        self.held.remove(key);
    }
}

impl<T: Default + Serialize + DeserializeOwned + Send + Sync + 'static> Cached<T> {
    /// Takes an absent or damaged record for the default value, and remembers that too.
    pub async fn get_or_default(&self, key: Key) -> Result<Arc<T>, Error> {
        let stored = self.get_unless_damaged(key.clone()).await?;
        Ok(stored.unwrap_or_else(|| self.held.get_with(key, Arc::default)))
    }

    /// As [`Store::update`].
    pub async fn update(&self, key: Key, change: impl FnMut(&mut T)) -> Result<Arc<T>, Error> {
        let changed = Arc::new(self.store.update(&key, change).await?);
        self.held.insert(key, changed.clone());
        Ok(changed)
    }
}
