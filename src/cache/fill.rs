//! The tasks that complete slots: a fill fetches a run of chunks with one request, a load reads one
//! from the disk. However such a task ends, its slots end too.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::future::join_all;

use super::{
    CHUNK, Chunk, Error, Reader, RepoBlob, Tier,
    blob::Blob,
    blocking,
    chunk::chunk_at,
    locate::{Request, Source},
    parts::{PART, Run},
    slot::{Ending, Slot},
};
use crate::{
    base::tasks,
    oci::Digest,
    store::{self, Key},
    telemetry::{metrics::FETCHED, trace},
    upstream::{self, BlobBody, Interest, Urgency},
};

pub type Slots = HashMap<usize, Arc<Slot>>;

/// The pauses between retries, about a second in all. That is enough to recover from a dropped connection, and ends
/// before a client times out.
pub fn pauses() -> ExponentialBackoff {
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_times(3).with_jitter().build()
}

pub struct Fill {
    source: RepoBlob,
    /// The slots that this fill is responsible for and has not yet completed.
    owed: BTreeMap<usize, Arc<Slot>>,
    urgency: Urgency,
    /// Whether a client has been waiting for this fill from its start.
    is_urgent: bool,
    error: Error,
}

impl RepoBlob {
    pub(super) fn is_missing(&self, slots: &Slots, index: usize) -> bool {
        !slots.contains_key(&index) && !self.blob.file.contains(index) && !self.cache.memory.contains(&self.blob, index)
    }

    /// Reads a chunk from the disk.
    pub(super) fn load(&self, slots: &mut Slots, index: usize) -> Arc<Slot> {
        let slot = Slot::new(self.blob.id.length_of(index), Urgency::new(true));
        slots.insert(index, slot.clone());
        let load = Load { source: self.clone(), index, slot: slot.clone(), ending: None };
        // The buffer is allocated here, because otherwise each of the many blocking threads would hoard freed chunks.
        let buffer = Vec::with_capacity(self.blob.id.length_of(index));
        tokio::task::spawn_blocking(move || load.run(buffer));
        slot
    }
}

/// The read of one chunk from the disk. Dropping it ends the slot, so a panic fails the waiters and leaves none hanging.
struct Load {
    source: RepoBlob,
    index: usize,
    slot: Arc<Slot>,
    ending: Option<Ending>,
}

impl Load {
    fn run(mut self, buffer: Vec<u8>) {
        let (RepoBlob { cache, blob, .. }, index) = (&self.source, self.index);
        let chunk = cache.disk.read(&blob.file, index, buffer, |chunk| blob.seal.admits(index, chunk));
        if let Some(chunk) = chunk.as_ref().filter(|_| blob.is_for_client(&self.slot)) {
            cache.memory.insert(blob, index, chunk.clone());
            cache.slices.learn(blob, index, chunk);
        }
        self.ending = Some(chunk.map_or(Ending::Missed, |chunk| Ending::Done(chunk, Tier::Disk)));
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.source.blob.vacate(self.index, &self.slot);
        self.slot
            .end(self.ending.take().unwrap_or_else(|| Ending::Failed(Error::Abandoned, self.source.remote.clone())));
    }
}

impl Fill {
    /// Every chunk of `run` must be missing.
    pub fn start(source: &RepoBlob, slots: &mut Slots, run: Range<usize>, urgent: bool) -> Interest {
        let fill = Self::new(source.clone(), slots, run, urgent);
        let interest = fill.urgency.interest();
        tasks::start_job("a fill", trace::child("cache.fill", fill.run(None)));
        interest
    }

    /// Starts a fill from a response that was requested before the blob's size was known.
    pub fn adopt(source: RepoBlob, body: BlobBody) {
        let (blob, first) = (source.blob.clone(), chunk_at(body.range.start));
        let mut slots = blob.slots.lock();
        if !body.range.is_empty() && source.is_missing(&slots, first) {
            let fill = Self::new(source, &mut slots, first..first + 1, true);
            // Mark the slot now, because the fill may end before its reader has reached it.
            fill.owed.values().for_each(|slot| slot.mark_for_client());
            tasks::start_job("a fill", trace::child("cache.fill", fill.run(Some(body))));
        }
    }

    fn new(source: RepoBlob, slots: &mut Slots, run: Range<usize>, urgent: bool) -> Self {
        let mut fill = Self {
            source,
            owed: BTreeMap::new(),
            urgency: Urgency::new(urgent),
            is_urgent: urgent,
            error: Error::Abandoned,
        };
        run.for_each(|index| fill.claim(slots, index));
        fill
    }

    fn claim(&mut self, slots: &mut Slots, index: usize) {
        let slot = Slot::new(self.source.blob.id.length_of(index), self.urgency.clone());
        slots.insert(index, slot.clone());
        self.owed.insert(index, slot);
    }

    /// Returns the range still to fetch, from the first missing byte to the end of the last incomplete chunk.
    fn remaining(&mut self) -> Option<Range<u64>> {
        self.owed.retain(|_, slot| slot.arrived().is_some());
        let ((&first, slot), (&last, _)) = self.owed.first_key_value().zip(self.owed.last_key_value())?;
        Some(first as u64 * CHUNK + slot.arrived().unwrap_or(0) as u64..self.source.blob.id.bytes_of(last).end)
    }

    async fn run(mut self, mut opened: Option<BlobBody>) {
        let (mut pauses, owed) = (pauses(), self.remaining().unwrap_or_default());
        trace::describe(|| [("blob", self.source.blob.id.digest.to_string()), ("range", format!("{owed:?}"))]);
        while let Some(range) = self.remaining() {
            let Err(error) = self.fetch(range.clone(), opened.take()).await else { continue };
            if self.remaining().is_some_and(|now| now.start >= range.start + CHUNK / 16) {
                pauses = self::pauses();
            }
            // A bad chunk's slot has failed already. Its reader decides whether to try again.
            match pauses.next() {
                Some(pause) if error.is_retryable() => tokio::time::sleep(pause).await,
                _ => {
                    trace::fail(&error);
                    return self.error = error;
                }
            }
        }
    }

    async fn fetch(&mut self, range: Range<u64>, opened: Option<BlobBody>) -> Result<(), Error> {
        let RepoBlob { cache, blob, generated, .. } = self.source.clone();
        if generated {
            let key = Key::Generated(blob.id.upstream.clone(), blob.id.digest);
            let chunk = range.start..blob.id.bytes_of(chunk_at(range.start)).end;
            return self.deliver(range.start, &cache.store.read_object(&key, chunk).await?, false).await;
        }
        let Some(bucket) = self.source.bucket().cloned().filter(|_| opened.is_none()) else {
            return self.fetch_from_source(range, opened).await;
        };
        let chunks =
            chunk_at(range.start)..(chunk_at(range.end - 1) + 1).min((chunk_at(range.start) / PART + 1) * PART);
        let bytes = range.start..blob.id.bytes_of(chunks.end - 1).end;
        let (mut is_bad, mut failure, mut opened) = (false, None, None);
        for _ in 0..2 {
            let (urgency, is_urgent) = (&self.urgency, self.is_urgent);
            let request = Request { chunks: chunks.clone(), bytes: bytes.clone(), urgency, is_urgent, is_bad };
            match Box::pin(self.source.locate(&bucket, request)).await {
                Source::Bucket(run) => match self.read_run(run).await {
                    Ok(()) => return Ok(()),
                    Err(store::Error::Damaged) if !is_bad => {
                        is_bad = true;
                        continue;
                    }
                    Err(error) => failure = Some(error).filter(|error| matches!(error, store::Error::Bucket(_))),
                },
                Source::Upstream(theirs, ours) => (opened, failure) = (theirs, ours),
            }
            break;
        }
        let fetched = match opened.transpose() {
            Ok(opened) => self.fetch_from_source(bytes, opened).await,
            Err(error) => Err(error.into()),
        };
        fetched.map_err(|theirs| {
            blob.seems_new.store(false, Relaxed);
            // If the upstream fails for good, report the bucket's error, which can be retried. The upstream may have
            // deleted a blob that the bucket will serve again in a moment.
            failure.filter(|_| !theirs.is_retryable()).map_or(theirs, Error::from)
        })
    }

    async fn read_run(&mut self, mut run: Run) -> Result<(), store::Error> {
        while let Some((index, chunk)) = run.next().await? {
            if !self.source.blob.seal.admits(index, &chunk) {
                return Err(store::Error::Damaged);
            }
            if let Some(slot) = self.owed.remove(&index).filter(|slot| slot.take_over()) {
                self.complete(index, slot, chunk, Tier::Bucket).await;
            }
        }
        Ok(())
    }

    /// Gets chunks that no tier has.
    async fn fetch_from_source(&mut self, range: Range<u64>, opened: Option<BlobBody>) -> Result<(), Error> {
        let Some(layer) = self.source.copy_of else { return self.fetch_from_upstream(range, opened).await };
        match Box::pin(self.copy_again(layer)).await {
            // The upstream has the copy itself if it has been published there.
            Err(Error::Upstream(upstream::Error::NotFound)) => self.fetch_from_upstream(range, opened).await,
            copied => copied,
        }
    }

    /// Makes a gzip copy again, from its start to the last chunk that this replica lacks.
    async fn copy_again(&mut self, layer: Digest) -> Result<(), Error> {
        let source = self.source.clone();
        let Some(_pass) = self.wait_for_pass(&source.blob).await else { return Ok(()) };
        let _turn = source.cache.copying.acquire().await;
        let is_lacking =
            |index: &usize| !source.blob.file.contains(*index) && !source.cache.memory.contains(&source.blob, *index);
        let last = (0..source.blob.id.chunks()).rfind(is_lacking).max(self.owed.keys().next_back().copied());
        let (end, mut offset) = (source.blob.id.bytes_of(last.unwrap_or(0)).end, 0);
        let mut pieces = source.make_again(layer).await?;
        while offset < end {
            let piece = pieces.next().await?;
            self.deliver(offset, &piece[..piece.len().min((end - offset) as usize)], true).await?;
            offset += piece.len() as u64;
        }
        pieces.end().await;
        source.cache.disk.flush().await;
        source.upload_later();
        Ok(())
    }

    /// Waits for the turn to pass over the whole blob. Returns `None` if another fill's pass has done this one's work.
    async fn wait_for_pass<'a>(&self, blob: &'a Blob) -> Option<tokio::sync::MutexGuard<'a, ()>> {
        tokio::select! {
            biased;
            _ = join_all(self.owed.values().map(|slot| slot.ended())) => None,
            turn = blob.whole_pass.lock() => Some(turn),
        }
    }

    async fn fetch_from_upstream(&mut self, range: Range<u64>, opened: Option<BlobBody>) -> Result<(), Error> {
        let RepoBlob { blob, remote, .. } = self.source.clone();
        // If the upstream ignores ranges, one pass over the whole blob serves every fill.
        let mut pass = None;
        if opened.is_none() && blob.ignores_ranges.load(Relaxed) {
            let Some(turn) = self.wait_for_pass(&blob).await else { return Ok(()) };
            pass = Some(turn);
        }
        let mut body = match opened {
            Some(body) => body,
            None => tokio::select! {
                biased;
                () = self.urgency.called_off() => {
                    self.end(Ending::Missed);
                    return Ok(());
                }
                body = remote.blob(&blob.id.digest, range, Some(blob.id.size), &self.urgency) => body?,
            },
        };
        if body.size != blob.id.size {
            if body.size > 0 && !body.ignored_range && !blob.seal.is_set() {
                self.source.discard().await;
            }
            return Err(upstream::Error::Unusable("it gave two sizes for one blob".into()).into());
        }
        blob.ignores_ranges.store(body.ignored_range, Relaxed);
        let _pass = match pass {
            None if body.ignored_range => match blob.whole_pass.try_lock() {
                Ok(turn) => Some(turn),
                Err(_) => return Ok(()),
            },
            pass => pass.filter(|_| body.ignored_range),
        };
        while let Some((offset, piece)) = body.next().await? {
            self.deliver(offset, &piece, body.ignored_range).await?;
        }
        Ok(())
    }

    /// Writes received bytes to their slots. A pass over the whole blob also claims the chunks that nobody has asked
    /// for yet.
    async fn deliver(&mut self, mut offset: u64, mut piece: &[u8], is_pass: bool) -> Result<(), Error> {
        let blob = self.source.blob.clone();
        while !piece.is_empty() {
            if blob.is_discarded() {
                return Err(Error::WrongDigest);
            }
            let (index, within) = (chunk_at(offset), (offset % CHUNK) as usize);
            let (own, rest) = piece.split_at(piece.len().min(CHUNK as usize - within));
            let slot = {
                let mut slots = blob.slots.lock();
                if is_pass && within == 0 && self.source.is_missing(&slots, index) {
                    self.claim(&mut slots, index);
                }
                slots.get(&index).filter(|_| !blob.file.contains(index)).or(self.owed.get(&index)).cloned()
            };
            if let Some(slot) = slot
                && let Some(bytes) = slot.write(within, own)
            {
                self.owed.remove(&index);
                let is_ours = self.source.generated || self.source.copy_of.is_some();
                self.complete(index, slot, Chunk::new(bytes), if is_ours { Tier::Disk } else { Tier::Upstream }).await;
            }
            (offset, piece) = (offset + own.len() as u64, rest);
        }
        Ok(())
    }

    /// Hands a chunk to the readers that wait for it, and then writes it to the disk.
    async fn complete(&self, index: usize, slot: Arc<Slot>, chunk: Chunk, tier: Tier) {
        let source = self.source.clone();
        FETCHED[tier as usize].fetch_add(chunk.bytes.len() as u64, Relaxed);
        if !source.blob.seal.admits(index, &chunk) {
            source.blob.vacate(index, &slot);
            return slot.end(Ending::Failed(Error::WrongChunk, source.remote));
        }
        if !source.blob.seal.is_set() {
            source.blob.doubts.note_arrival(index, tier);
        }
        let in_memory = source.blob.is_for_client(&slot) || source.generated;
        if in_memory {
            source.cache.memory.insert(&source.blob, index, chunk.clone());
        }
        slot.end(Ending::Done(chunk.clone(), tier));
        if source.generated {
            return source.blob.vacate(index, &slot);
        }
        let turn = source.cache.disk.turn_to_write().await;
        tasks::start_job("the write of a chunk", async move {
            let (RepoBlob { cache, blob, .. }, written) = (source.clone(), chunk.clone());
            let write = move || turn.is_some() && !blob.is_discarded() && cache.disk.write(&blob.file, index, &written);
            let on_disk = blocking(write).await.unwrap_or(false);
            if !on_disk && !in_memory {
                source.cache.memory.insert(&source.blob, index, chunk);
            }
            source.blob.vacate(index, &slot);
            if on_disk && source.blob.file.is_complete() {
                let _ = Reader::seal(source).await;
            }
        });
    }

    fn end(&self, ending: Ending) {
        for (&index, slot) in self.owed.iter().filter(|(_, slot)| slot.arrived().is_some()) {
            self.source.blob.vacate(index, slot);
            slot.end(ending.clone());
        }
    }
}

impl Drop for Fill {
    fn drop(&mut self) {
        self.end(Ending::Failed(self.error.clone(), self.source.remote.clone()));
    }
}
