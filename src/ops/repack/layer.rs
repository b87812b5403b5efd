//! Streams layers from the cache, through the threads that repack them, into the registry.

use std::{collections::HashMap, num::NonZero, sync::Arc, thread};

use backon::Retryable;
use bytes::Bytes;
use futures_util::{
    FutureExt, StreamExt,
    future::{OptionFuture, try_join_all},
    stream,
};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc};

use crate::{
    base::{tasks::in_background, turns::Turns},
    cache::{Priority, Wanted},
    config::PieceSize,
    oci::{Descriptor, Digest, Hasher, media_type},
    ops::{
        Error,
        push::{Push, RETRIES},
    },
    repack::{self, Damage, LayerStream, LayerSurvey, PackedLayer, Packing, PiecePlan},
    soci,
    store::{self, Key, Store},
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

/// A layer's survey. It has the plan of the pieces unless it is one that was remembered.
struct Surveyed(LayerSurvey, Option<Arc<[PiecePlan]>>);

pub struct LayerWork<'a> {
    pub push: &'a Push<'a>,
    pub store: &'a Store,
    pub split: Option<PieceSize>,
    pub watch: PassWatcher<'a>,
    /// What earlier runs and this one have pushed, by diff ID.
    pub known: Mutex<HashMap<Digest, PackedLayer>>,
    /// An image may have a layer twice. Its second use waits, and then finds the work done.
    pub turns: Turns<Digest>,
}

impl LayerWork<'_> {
    /// Returns what takes the place of each layer.
    pub async fn image(&self, layers: &[Option<SourceLayer>]) -> Result<Vec<Vec<PackedLayer>>, Error> {
        let survey = async |layer: &Option<SourceLayer>| {
            let work = layer.as_ref().zip(self.split).map(|(layer, size)| self.recall_or_survey(layer, size));
            OptionFuture::from(work).await.transpose()
        };
        let surveys = try_join_all(layers.iter().map(survey)).await?;
        let choices = repack::choose(&Vec::from_iter(surveys.iter().map(|own| own.as_ref().map(|own| &own.0))));
        let packed = layers.iter().zip(surveys).zip(choices).map(async |((layer, surveyed), choice)| {
            let Some(layer) = layer else { return Ok(Vec::new()) };
            if let Err(why) = &choice {
                (self.push.report)(format!("Leaving {} whole: {why}", layer.name));
            }
            let (_turn, is_checked) = (self.turns.wait(layer.diff_id).await, surveyed.is_some());
            match surveyed.zip(self.split).filter(|_| choice == Ok(true)) {
                Some((surveyed, size)) => Box::pin(self.in_pieces(layer, surveyed, size)).await,
                None => Box::pin(self.whole(layer, is_checked)).await.map(|packed| vec![packed]),
            }
        });
        try_join_all(Vec::from_iter(packed)).await
    }

    fn key(&self, layer: &SourceLayer, size: PieceSize) -> Key {
        Key::survey(self.push.from.registry(), layer.blob.digest, repack::REVISION, size.0)
    }

    async fn recall_or_survey(&self, layer: &SourceLayer, size: PieceSize) -> Result<Surveyed, Error> {
        // Even a remembered survey needs this check that the repository holds the layer.
        self.push.cache.find(self.push.from, layer.blob.digest, Wanted::Size).await?;
        let stored = self.store.get_json_or_miss::<(Digest, LayerSurvey)>(&self.key(layer, size)).await;
        if let Some((_, survey)) = stored.filter(|(diff_id, _)| *diff_id == layer.diff_id) {
            return Ok(Surveyed(survey, None));
        }
        let (survey, plan) = self.survey(layer, size).await?;
        self.remember(layer, size, &survey).await;
        Ok(Surveyed(survey, Some(plan)))
    }

    async fn survey(&self, layer: &SourceLayer, size: PieceSize) -> Result<(LayerSurvey, Arc<[PiecePlan]>), Error> {
        let (survey, plan) = self.pass(layer, "Reading", move |stream| repack::survey(stream, size.0)).await?;
        Ok((survey, plan.into()))
    }

    async fn remember(&self, layer: &SourceLayer, size: PieceSize, survey: &LayerSurvey) {
        self.store.put_best_effort(&self.key(layer, size), store::json(&(layer.diff_id, survey))).await;
    }

    /// Returns the blob with this diff ID, if an earlier run has pushed one and the repository still has it.
    async fn pushed(&self, diff_id: Digest) -> Result<Option<Descriptor>, Error> {
        let Some(blob) = self.known.lock().get(&diff_id).map(|known| known.blob.clone()) else { return Ok(None) };
        Ok(self.push.to.has_blob(&blob.digest).await?.then_some(blob))
    }

    /// A layer that is zstd already stays as it is, and is only checked, unless its survey has done that.
    async fn whole(&self, layer: &SourceLayer, is_checked: bool) -> Result<PackedLayer, Error> {
        let (diff_id, is_zstd) = (layer.diff_id, soci::is_zstd(&layer.blob.media_type));
        let blob = match self.pushed(diff_id).await? {
            Some(blob) if !is_zstd || blob.digest == layer.blob.digest => {
                (self.push.report)(format!("Reusing the copy of {}", layer.name));
                Some(blob).filter(|_| !is_zstd)
            }
            _ if is_zstd && is_checked => None,
            _ => self.pack(layer, Arc::new([]), &[!is_zstd]).await?.remove(0).1,
        };
        Ok(self.note(PackedLayer { blob: blob.unwrap_or_else(|| layer.blob.clone()), diff_id, piece_of: None }))
    }

    /// The pieces' diff IDs go into the copy's config, which nodes believe. So they are never taken from an earlier copy.
    async fn in_pieces(
        &self,
        layer: &SourceLayer,
        Surveyed(mut survey, mut plan): Surveyed,
        size: PieceSize,
    ) -> Result<Vec<PackedLayer>, Error> {
        let mut blobs = vec![None; survey.pieces];
        let mut may_exist = self.known.lock().values().any(|known| known.piece_of == Some(layer.diff_id));
        let mut is_reused = true;
        loop {
            for (blob, &diff_id) in blobs.iter_mut().zip(&survey.diff_ids).filter(|(blob, _)| blob.is_none()) {
                *blob = self.pushed(diff_id).await?;
            }
            if blobs.iter().all(Option::is_some) {
                break;
            }
            let pieces = match plan.take() {
                Some(pieces) => pieces,
                None => self.survey(layer, size).await?.1,
            };
            // If the pieces may exist, a first pass only works out their diff IDs.
            let pushes = !(std::mem::take(&mut may_exist) && survey.diff_ids.is_empty());
            let wanted = Vec::from_iter(blobs.iter().map(|blob| pushes && blob.is_none()));
            let made = self.pack(layer, plan.insert(pieces).clone(), &wanted).await?;
            survey.diff_ids = made.iter().map(|(diff_id, _)| *diff_id).collect();
            blobs.iter_mut().zip(made).for_each(|(blob, (_, new))| *blob = new.or(blob.take()));
            self.remember(layer, size, &survey).await;
            is_reused &= !pushes;
        }
        let done = if is_reused { "Reusing the" } else { "Cut into" };
        (self.push.report)(format!("{done} {} pieces: {}", survey.pieces, layer.name));
        let piece = |(blob, diff_id)| self.note(PackedLayer { blob, diff_id, piece_of: Some(layer.diff_id) });
        Ok(blobs.into_iter().flatten().zip(survey.diff_ids).map(piece).collect())
    }

    fn note(&self, layer: PackedLayer) -> PackedLayer {
        let blob = Descriptor::new(media_type::OCI_ZSTD, layer.blob.digest, layer.blob.size);
        self.known.lock().insert(layer.diff_id, PackedLayer { blob, ..layer });
        layer
    }

    /// Returns the diff ID of each piece, or of the whole layer if there are no `pieces`, and uploads the `wanted` ones.
    async fn pack(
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
    async fn pass<T: Send + 'static>(
        &self,
        layer: &SourceLayer,
        doing: &str,
        work: impl FnOnce(LayerStream<Chunks>) -> Result<T, Damage> + Send + 'static,
    ) -> Result<T, Error> {
        let (_turn, title) = (PASSES.acquire().await, format!("{doing} {}", layer.name));
        let in_layer = |error: crate::cache::Error| match error {
            crate::cache::Error::WrongDigest => Error::Refused(format!("{} is damaged: {error}", layer.name)),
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
