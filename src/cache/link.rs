//! Records which repository holds which blob. Such a record is a link. It is made only when the upstream has served
//! that blob from that repository, or when we announce a blob of our own there. Knowing a digest is not enough.

use std::{
    ops::Range,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::future::maybe_done;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{CHUNK, Cache, Error, Priority, Reader, blob::Blob, fill::Fill};
use crate::{
    base::{clock::Timestamp, flight::Flights, lru::Lru, tasks},
    oci::{Digest, RepositoryId},
    soci::{BlobRef, GzipCopy},
    store::{self, BlobId, Key, unless_unknown},
    upstream::{self, Remote, Urgency},
};

/// A link keeps its blob's seal and disk table in memory: this is 30,000 small blobs, or 1 TB of large ones.
const MEMORY_FOR_LINKS: u64 = 96 << 20;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct LinkRecord {
    size: u64,
    /// Whether we generated the blob. If so, it is read from the store.
    #[serde(default)]
    generated: bool,
    /// The zstd layer of which the blob is the gzip copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    copy_of: Option<Digest>,
    /// The layer to whose start pack the blob belongs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    made_from: Option<Digest>,
}

#[derive(Clone)]
struct Link {
    blob: Arc<Blob>,
    generated: bool,
    copy_of: Option<Digest>,
    made_from: Option<Digest>,
    /// When the blob's use was last recorded in the store.
    noted_at: Arc<AtomicU64>,
}

pub struct Links {
    known: Lru<(RepositoryId, Digest), Link>,
    lookups: Flights<(RepositoryId, Digest), Result<Link, Error>>,
}

impl Default for Links {
    fn default() -> Self {
        let known = Lru::new(MEMORY_FOR_LINKS).weigher(|link: &Link| 768 + link.blob.weight());
        Self { known, lookups: Flights::default() }
    }
}

/// What the caller wants of a blob. If the lookup must ask the upstream, the same request fetches that.
#[derive(Clone, Copy)]
pub enum Wanted {
    Size,
    From(u64),
}

/// A blob, as one repository holds it.
#[derive(Clone)]
pub struct RepoBlob {
    pub(super) cache: Arc<Cache>,
    pub(super) blob: Arc<Blob>,
    pub(super) remote: Remote,
    pub(super) generated: bool,
    pub(super) copy_of: Option<Digest>,
    made_from: Option<Digest>,
    /// When the request that wants the blob began to look for it.
    pub(super) found_at: Instant,
}

impl RepoBlob {
    pub fn size(&self) -> u64 {
        self.blob.id.size
    }

    /// `range` lies within the blob.
    pub fn read(self, range: Range<u64>, priority: Priority) -> Reader {
        Reader::new(self, range, priority)
    }

    pub async fn read_all(self) -> Result<Vec<u8>, Error> {
        let (size, mut bytes) = (self.size(), Vec::new());
        let mut reader = self.read(0..size, Priority::Client);
        while let Some(piece) = reader.next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub fn is_generated(&self) -> bool {
        self.generated
    }

    pub fn digest(&self) -> Digest {
        self.blob.id.digest
    }

    /// If this is a gzip copy, returns the zstd layer that it is made from.
    pub fn copy_of(&self) -> Option<Digest> {
        self.copy_of
    }

    /// If the blob belongs to a layer's start pack, returns that layer.
    pub fn made_from(&self) -> Option<Digest> {
        self.made_from
    }

    /// Returns another form of this generated blob. Whoever may read the one may read the other, so it needs no link.
    pub(super) async fn sibling(&self, BlobRef { digest, size }: BlobRef) -> Result<Self, Error> {
        let link = self.cache.link(&self.remote, digest, LinkRecord { size, generated: true, ..Default::default() });
        Ok(self.cache.repo_blob(self.remote.clone(), link.await?))
    }

    /// Hashes the blob unless that has been done. From then on each of its chunks is checked when it is read.
    pub async fn ensure_sealed(self) -> Result<(), Error> {
        if self.blob.seal.is_set() { Ok(()) } else { Reader::seal(self).await }
    }

    /// The digest by which the original image knows this blob.
    pub fn layer(&self) -> Digest {
        self.copy_of.unwrap_or(self.digest())
    }

    /// Returns this layer's gzip copy. A repository that holds a layer holds its copy too, so no link is looked up.
    pub async fn copy(&self, GzipCopy { digest, size }: GzipCopy, wanted: Wanted) -> Result<Self, Error> {
        let (cache, name, copy_of) = (&self.cache, (self.remote.id().clone(), digest), Some(self.digest()));
        let link = match cache.links.known.get(&name) {
            Some(link) if link.copy_of.is_some() && !link.blob.is_discarded() => Link { copy_of, ..link },
            _ => {
                let link = cache.link(&self.remote, digest, LinkRecord { size, copy_of, ..Default::default() }).await?;
                cache.links.known.insert(name, link.clone());
                link
            }
        };
        Ok(Self { found_at: self.found_at, ..cache.follow(&self.remote, link, wanted) })
    }

    fn record(&self) -> (Key, Bytes) {
        let Self { generated, copy_of, made_from, .. } = *self;
        let record = LinkRecord { size: self.size(), generated, copy_of, made_from };
        (key(&self.remote, &self.blob.id.digest), store::json(&record))
    }

    pub async fn put_link(&self) -> Result<(), Error> {
        let (key, record) = self.record();
        Ok(self.cache.store.put(&key, record).await?)
    }

    /// Stores the link again, because retention tells from a link's age when its blob was last read.
    async fn note_use(self) {
        let (key, record) = self.record();
        self.cache.store.put_best_effort(&key, record).await;
        self.upload_later();
    }

    /// Finds a discarded blob again, once its chunks are gone.
    pub(super) async fn find_again(&self) -> Result<Self, Error> {
        self.cache.discard(&self.blob).await;
        let again = match self.copy_of {
            Some(layer) => {
                let layer = self.cache.find(&self.remote, layer, Wanted::Size).await?;
                layer.copy(GzipCopy { digest: self.digest(), size: self.size() }, Wanted::Size).await?
            }
            None => self.cache.find(&self.remote, self.digest(), Wanted::Size).await?,
        };
        if again.size() == self.size() { Ok(again) } else { Err(Error::WrongDigest) }
    }

    /// Forgets a blob that does not match its digest. Its size may be what was wrong, so the link goes too.
    pub(super) async fn discard(&self) {
        if !self.blob.is_discarded() {
            warn!(repository = %self.remote, blob = %self.blob.id.digest, "dropping a blob that does not match its digest");
        }
        if !self.generated && self.copy_of.is_none() {
            self.cache.store.delete_best_effort(&key(&self.remote, &self.blob.id.digest)).await;
        }
        self.cache.discard(&self.blob).await;
    }
}

impl Cache {
    pub async fn find(self: &Arc<Self>, remote: &Remote, digest: Digest, wanted: Wanted) -> Result<RepoBlob, Error> {
        let (name, found_at) = ((remote.id().clone(), digest), Instant::now());
        let link = match self.links.known.get(&name) {
            Some(link) if !link.blob.is_discarded() => link,
            _ => self.links.lookups.join(name, Box::pin(self.clone().look_up(remote.clone(), digest, wanted))).await?,
        };
        Ok(RepoBlob { found_at, ..self.follow(remote, link, wanted) })
    }

    /// Returns the link's blob, and starts the upkeep that is due for it.
    fn follow(self: &Arc<Self>, remote: &Remote, link: Link, wanted: Wanted) -> RepoBlob {
        let noted_at = link.noted_at.load(Relaxed);
        let is_due =
            !link.generated && Timestamp(noted_at).age() > self.note_use_every && matches!(wanted, Wanted::From(_));
        if is_due && link.noted_at.compare_exchange(noted_at, Timestamp::now().0, Relaxed, Relaxed).is_ok() {
            tasks::start_job("the note of a blob's use", self.repo_blob(remote.as_proxy(), link.clone()).note_use());
        }
        let source = self.repo_blob(remote.clone(), link);
        // Chunks that were copied before another replica sealed the blob may be wrong ones.
        if source.is_due_to_seek_seal() {
            drop(source.seek_seal());
        }
        source
    }

    /// Stores a blob of our own. No repository holds it until [`Cache::link_generated`].
    pub async fn put_generated(&self, remote: &Remote, digest: &Digest, pieces: Vec<Bytes>) -> Result<(), Error> {
        Ok(self.store.put_object(&Key::Generated(remote.registry().clone(), *digest), pieces).await?)
    }

    /// Removes the damaged copies of a blob of our own, which can then be made again.
    pub async fn drop_damaged(&self, remote: &Remote, digest: Digest) -> Result<(), Error> {
        Ok(self.store.drop_damaged(&Key::Generated(remote.registry().clone(), digest), digest).await?)
    }

    pub async fn has_generated(&self, remote: &Remote, digest: &Digest, size: u64) -> Result<bool, Error> {
        Ok(self.store.has_object(&Key::Generated(remote.registry().clone(), *digest), size).await?)
    }

    pub async fn copy_generated_to_bucket(&self, remote: &Remote, digest: &Digest) -> Result<(), Error> {
        let is_there = self.store.copy_to_bucket(&Key::Generated(remote.registry().clone(), *digest)).await?;
        if is_there { Ok(()) } else { Err(store::Error::Damaged.into()) }
    }

    pub async fn link_generated(&self, remote: &Remote, digest: Digest, size: u64) -> Result<(), Error> {
        self.put_generated_link(remote, digest, LinkRecord { size, generated: true, ..Default::default() }).await
    }

    /// As [`Cache::link_generated`], for a blob of a layer's start pack.
    pub async fn link_made_from(&self, remote: &Remote, blob: BlobRef, layer: Digest) -> Result<(), Error> {
        let record = LinkRecord { size: blob.size, generated: true, copy_of: None, made_from: Some(layer) };
        self.put_generated_link(remote, blob.digest, record).await
    }

    /// If the repository holds this blob of our own, returns what [`RepoBlob::made_from`] would. It never asks the upstream.
    pub async fn generated_link(&self, remote: &Remote, digest: Digest) -> Option<Option<Digest>> {
        let record = self.store.get_json_or_miss::<LinkRecord>(&key(remote, &digest)).await;
        record.filter(|record| record.generated).map(|record| record.made_from)
    }

    async fn put_generated_link(&self, remote: &Remote, digest: Digest, record: LinkRecord) -> Result<(), Error> {
        self.copy_generated_to_bucket(remote, &digest).await?;
        self.store.put_json(&key(remote, &digest), &record).await?;
        self.links.known.remove(&(remote.id().clone(), digest));
        Ok(())
    }

    /// Deletes a blob of our own that no other repository holds. Retention deletes whatever a failure leaves.
    pub async fn delete_generated(&self, remote: &Remote, BlobRef { digest, size }: BlobRef) {
        let (registry, blob) = (remote.registry(), digest);
        for record in
            [key(remote, &blob), Key::Generated(registry.clone(), blob), Key::Seal(registry.clone(), blob, size)]
        {
            self.store.delete_best_effort(&record).await;
        }
        self.links.known.remove(&(remote.id().clone(), digest));
        let _ = self.drop_chunks(registry, digest, size).await;
    }

    fn repo_blob(self: &Arc<Self>, remote: Remote, Link { blob, generated, copy_of, made_from, .. }: Link) -> RepoBlob {
        RepoBlob { cache: self.clone(), blob, remote, generated, copy_of, made_from, found_at: Instant::now() }
    }

    async fn link(
        &self,
        remote: &Remote,
        digest: Digest,
        LinkRecord { size, generated, copy_of, made_from }: LinkRecord,
    ) -> Result<Link, Error> {
        let blob = self.blob(BlobId { upstream: remote.registry().clone(), digest, size }).await?;
        copy_of.inspect(|&layer| _ = blob.file.copy_of.set(layer));
        Ok(Link { blob, generated, copy_of, made_from, noted_at: Arc::default() })
    }

    /// Reads the link, or else asks the upstream. The upstream is also asked if the bucket is slow to answer.
    async fn look_up(self: Arc<Self>, remote: Remote, digest: Digest, wanted: Wanted) -> Result<Link, Error> {
        let key = key(&remote, &digest);
        let (mut stored, has_missed) = (pin!(self.store.get_json::<LinkRecord>(&key)), Notify::new());
        let mut theirs = pin!(maybe_done(async {
            let is_raced = self.bucket.is_some();
            tokio::select! { () = sleep(store::HEAD_START), if is_raced => {}, () = has_missed.notified() => {} }
            fetch_first_bytes(&remote, &digest, wanted).await
        }));
        let has_bytes = async {
            theirs.as_mut().await;
            theirs.as_mut().output_mut().is_some_and(|body| body.is_ok())
        };
        let stored = tokio::select! { biased; stored = &mut stored => Some(stored), true = has_bytes => None };
        let (is_absent, failure) = (matches!(stored, Some(Ok(None))), stored.clone().and_then(Result::err));
        let (record, body) = match stored {
            Some(Ok(Some(record))) => (record, None),
            _ => {
                has_missed.notify_one();
                theirs.as_mut().await;
                // If the store failed, a 404 from the upstream is not final: the blob may be one that we generated.
                let body = theirs.take_output().unwrap_or(Err(Error::Abandoned));
                let body = body.map_err(|theirs| unless_unknown(theirs, failure))?;
                let record = LinkRecord { size: body.size, ..Default::default() };
                self.store.put_best_effort(&key, store::json(&record)).await;
                (record, Some(body))
            }
        };
        let link = self.link(&remote, digest, record).await?;
        if body.is_some() {
            link.noted_at.store(Timestamp::now().0, Relaxed);
            link.blob.seems_new.store(is_absent && !link.blob.seal.is_set(), Relaxed);
        }
        if let (Some(body), Wanted::From(_)) = (body, wanted) {
            Fill::adopt(self.repo_blob(remote.clone(), link.clone()), body);
        }
        self.links.known.insert((remote.id().clone(), digest), link.clone());
        Ok(link)
    }
}

fn key(remote: &Remote, digest: &Digest) -> Key {
    Key::Link(remote.id().clone(), *digest)
}

/// Asks the upstream for a little of the blob, which shows that it is there and tells its size.
async fn fetch_first_bytes(remote: &Remote, digest: &Digest, wanted: Wanted) -> Result<upstream::BlobBody, Error> {
    let mut range = match wanted {
        Wanted::Size => 0..1,
        Wanted::From(offset) => offset / CHUNK * CHUNK..(offset / CHUNK * CHUNK).saturating_add(CHUNK),
    };
    let mut pauses = super::fill::pauses();
    loop {
        match remote.blob(digest, range.clone(), None, &Urgency::new(true)).await {
            Ok(body) if body.size == 0 && !digest.matches(b"") => return Err(Error::WrongDigest),
            Ok(body) => return Ok(body),
            Err(upstream::Error::Rejected(_) | upstream::Error::Unusable(_)) if range.start > 0 => range = 0..CHUNK,
            Err(error) => match pauses.next() {
                Some(pause) if error.is_retryable() => tokio::time::sleep(pause).await,
                _ => return Err(error.into()),
            },
        }
    }
}
