//! Streams layers from the cache, through the threads that repack them, into the registry.

use std::{num::NonZero, sync::Arc, thread};

use backon::Retryable;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::{Semaphore, mpsc};

use crate::{
    base::tasks::in_background,
    cache::{self, Priority, Wanted},
    oci::{Descriptor, Digest, Hasher, media_type},
    ops::{
        Error,
        push::{Push, RETRIES},
    },
    repack::{self, Damage, LayerStream, Packing, PiecePlan},
};

/// The most passes over layers that a process makes at once. Each takes up to 200 MiB, with what the cache reads ahead for it.
static PASSES: Semaphore = Semaphore::const_new(4);
/// This many chunks wait for a pass's threads, and this many of their writes, of 128 KiB at most, wait for the upload.
const CHUNKS_QUEUED: usize = 4;
const WRITES_QUEUED: usize = 64;

pub struct SourceLayer {
    pub blob: Descriptor,
    pub diff_id: Digest,
    /// What messages call it.
    pub name: String,
}

/// How far one pass over a layer has come. The pass has ended once `done` is `size`.
pub struct PassProgress<'a> {
    pub title: &'a str,
    pub done: u64,
    pub size: u64,
}

pub type PassWatcher<'a> = &'a (dyn Fn(PassProgress<'_>) + Sync);
type Chunks = Box<dyn Iterator<Item = Bytes> + Send>;

pub struct Passes<'a> {
    pub push: &'a Push<'a>,
    pub watch: PassWatcher<'a>,
}

impl Passes<'_> {
    /// Returns the diff ID of each piece, or of the whole layer if there are no `pieces`, and uploads the `wanted` ones.
    pub async fn pack(
        &self,
        layer: &SourceLayer,
        pieces: Arc<[PiecePlan]>,
        wanted: &[bool],
    ) -> Result<Vec<(Digest, Option<Descriptor>)>, Error> {
        let doing = if wanted.contains(&true) { "Repacking" } else { "Checking" };
        let attempt = || async {
            let (emit, mut packed) = mpsc::channel(WRITES_QUEUED);
            let (pieces, own) = (pieces.clone(), wanted.to_vec());
            let work = move |stream| repack::pack(stream, &pieces, &own, |packing| emit.blocking_send(packing).ok());
            let upload = async {
                let mut made = Vec::new();
                while let Some(first) = packed.recv().await
                    && let Some(blob) = self.upload(first, &mut packed).await?
                {
                    made.push(blob);
                }
                packed.close();
                Ok(made)
            };
            let ((), made) = tokio::try_join!(Box::pin(self.pass(layer, doing, work)), Box::pin(upload))?;
            if made.len() == wanted.len() { Ok(made) } else { Err(Error::Thread) }
        };
        attempt.retry(RETRIES).when(|error| matches!(error, Error::Upstream(error) if error.is_retryable())).await
    }

    /// Uploads the blob that begins with `first`. Returns `None` if it has no end, and the registry then keeps nothing.
    async fn upload(
        &self,
        first: Packing,
        packed: &mut mpsc::Receiver<Packing>,
    ) -> Result<Option<(Digest, Option<Descriptor>)>, Error> {
        let first = match first {
            Packing::End(diff_id) => return Ok(Some((diff_id, None))),
            first => first,
        };
        let (mut hasher, mut size, mut end) = (Hasher::sha256(), 0, None);
        let all = stream::iter([first]).chain(stream::poll_fn(|context| packed.poll_recv(context)));
        let body = all.scan((), |(), packing| {
            std::future::ready(match packing {
                Packing::Bytes(bytes) => {
                    hasher.update(&bytes);
                    size += bytes.len() as u64;
                    Some(bytes)
                }
                Packing::End(diff_id) => {
                    end = Some(diff_id);
                    None
                }
            })
        });
        let upload = match self.push.dry_run {
            true => body.for_each(async |_| ()).map(|()| None).await,
            false => Some(self.push.to.stream_blob(body).await?),
        };
        let (Some(diff_id), digest) = (end, hasher.finish()) else { return Ok(None) };
        self.push.blob_step(digest, size);
        if let Some(upload) = upload {
            self.push.to.end_upload(upload, &digest, size).await?;
        }
        Ok(Some((diff_id, Some(Descriptor::new(media_type::OCI_ZSTD, digest, size)))))
    }

    /// Feeds the layer to `work`, which runs on a thread of its own.
    pub async fn pass<T: Send + 'static>(
        &self,
        layer: &SourceLayer,
        doing: &str,
        work: impl FnOnce(LayerStream<Chunks>) -> Result<T, Damage> + Send + 'static,
    ) -> Result<T, Error> {
        let (_turn, title) = (PASSES.acquire().await, format!("{doing} {}", layer.name));
        let in_layer = |error: cache::Error| match error {
            cache::Error::WrongDigest => Error::Refused(format!("{} is damaged: {error}", layer.name)),
            error => error.into(),
        };
        let blob = self.push.cache.find(self.push.from, layer.blob.digest, Wanted::Size).await.map_err(in_layer)?;
        let ((feed, mut chunks), size, mut done) = (mpsc::channel(CHUNKS_QUEUED), blob.size(), 0);
        let bytes: Chunks = Box::new(std::iter::from_fn(move || chunks.blocking_recv()));
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let stream = LayerStream { bytes, size, diff_id: layer.diff_id, cores };
        let outcome = in_background(move || work(stream));

        // The blob is read to its end even if the work has ended, because only then is its digest checked.
        let mut reader = blob.read(0..size, Priority::Background);
        (self.watch)(PassProgress { title: &title, done, size });
        while let Some(chunk) = reader.next().await.map_err(in_layer)? {
            done += chunk.len() as u64;
            let _ = feed.send(chunk).await;
            (self.watch)(PassProgress { title: &title, done, size });
        }
        drop(feed);
        outcome.await.ok_or(Error::Thread)?.map_err(|damage| Error::Refused(format!("{}: {damage}", layer.name)))
    }
}
