//! Remembers the facts that this replica has just written. Several steps of a build each make sure that the bucket has
//! the same record, and only the first of them needs a request.

use std::time::Duration;

use futures_util::FutureExt;

use super::{Key, RecordKind};
use crate::base::{flight::Flight, lru::Lru};

const LONGEST: Duration = Duration::from_secs(300);

#[derive(Clone)]
enum Sharing {
    /// The object has just been made, and is only in the folder.
    Unshared,
    /// The hash of a record's payload, and whether its upload has succeeded.
    Sent(Option<blake3::Hash>, Flight<bool>),
}

pub struct Fresh(Lru<Key, Sharing>);

impl Fresh {
    /// Records that are in use are written again after `rewritten_after`, and none of those writes may be left out.
    pub fn new(rewritten_after: Duration) -> Self {
        Self(Lru::new(20_000).time_to_live(LONGEST.min(rewritten_after / 2)))
    }

    pub fn note_made(&self, key: &Key) {
        self.0.insert(key.clone(), Sharing::Unshared);
    }

    pub fn note_upload(&self, key: &Key, payload: Option<&[u8]>, upload: impl Future<Output = bool> + Send + 'static) {
        if key.kind() == RecordKind::Fact {
            self.0.insert(key.clone(), Sharing::Sent(payload.map(blake3::hash), upload.boxed().shared()));
        }
    }

    pub fn forget(&self, key: &Key) {
        self.0.remove(key);
    }

    pub fn is_unshared(&self, key: &Key) -> bool {
        matches!(self.0.get(key), Some(Sharing::Unshared))
    }

    /// Whether the bucket has just taken this key, with `payload` if that is given. It waits for an upload under way.
    pub async fn is_shared(&self, key: &Key, payload: Option<&[u8]>) -> bool {
        match self.0.get(key) {
            Some(Sharing::Sent(hash, upload)) if payload.is_none_or(|own| Some(blake3::hash(own)) == hash) => {
                upload.await
            }
            _ => false,
        }
    }
}
