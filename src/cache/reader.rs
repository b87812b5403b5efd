//! Walks through a range of a blob, a piece at a time. It holds no connection and no permit, so a slow
//! consumer delays nobody; fills run ahead of it by a bounded window.

use std::{
    collections::VecDeque,
    mem,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep};

use super::{
    CHUNK, Chunk, Error, RepoBlob, Tier,
    chunk::chunk_at,
    doubt::Demand,
    fill::{Fill, Slots},
    parts::PART,
    seal::Absorbed,
    slot::{Ending, FillProgress, Slot},
};
use crate::{
    base::tasks,
    telemetry::metrics::{SENT, SENT_OF_INDEXES},
    upstream::Interest,
};

/// The read-ahead at the start. A client that hangs up early, as containerd's parallel fetch does, wastes no more than
/// this.
const FIRST_WINDOW: u64 = 8 << 20;
/// The largest read-ahead is six requests of 8 MiB. That gives about 380 MB/s from a source that is 40 ms away and
/// sends 90 MB/s on each request.
const LARGEST_WINDOW: u64 = 48 << 20;
/// With a bucket, each request first claims its part there. Two more requests make up for that time.
const LARGEST_WINDOW_WITH_BUCKET: u64 = 64 << 20;
/// How long a read keeps retrying. The snapshotter cannot retry a response that has begun, so we retry for it.
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(250);
/// A full pull asks for the whole layer, or for ranges of about 16 MB at round offsets. A span is smaller than this.
pub const SMALLEST_FULL_PULL_RANGE: u64 = 8 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Client,
    Background,
}

pub struct Reader {
    source: RepoBlob,
    /// What is still to be delivered.
    range: Range<u64>,
    priority: Priority,
    /// Whether this reader can seal the blob. It can if it reads to the end, starting at the first byte or at the first
    /// chunk that has not been hashed.
    seals: bool,
    /// The pieces of the current chunk that were delivered before the chunk was complete.
    unchecked: Vec<Bytes>,
    ahead: FillWindow,
    first_tier: Option<Tier>,
    is_counted: bool,
    is_full_pull: bool,
}

struct FillWindow {
    window: u64,
    /// Chunks before this one have been asked for.
    planned: usize,
    /// Set once a chunk that was read ahead has been evicted before its use: the tiers are too small for the window.
    overran: bool,
    /// This reader's interest in the fills ahead of it, each with its chunk's index.
    interests: VecDeque<(usize, Interest)>,
}

enum Found {
    Whole(Chunk, Tier),
    Unchecked(Bytes),
    /// The wanted range of a chunk on disk, verified.
    Slice(Bytes),
}

impl RepoBlob {
    /// Returns these chunks, and fetches the missing ones with as few requests as possible.
    pub(super) async fn whole_chunks(&self, indexes: Range<usize>) -> Result<Vec<Chunk>, Error> {
        let bytes = self.blob.id.bytes_of(indexes.start).start..self.blob.id.bytes_of(indexes.end - 1).end;
        let mut reader = Reader::new(self.clone(), bytes, Priority::Background);
        reader.plan_runs(&mut self.blob.slots.lock(), indexes.start, PART);
        let mut chunks = Vec::new();
        for index in indexes {
            if let Found::Whole(chunk, _) = reader.find(index, 0..0, false).await? {
                chunks.push(chunk);
            }
        }
        Ok(chunks)
    }

    /// Hashes the next chunk. After the last one it stores the seal, or drops the blob.
    async fn absorb(self, index: usize, chunk: Chunk) -> Result<(), Error> {
        match self.blob.seal.absorb(index, &chunk).await? {
            Absorbed::Consistent => {}
            Absorbed::Sealed(seal) => {
                self.blob.doubts.clear();
                self.share_sealed(seal).await;
            }
            Absorbed::Wrong => {
                self.discard().await;
                return Err(Error::WrongDigest);
            }
        }
        Ok(())
    }
}

impl Reader {
    pub(super) fn new(source: RepoBlob, range: Range<u64>, priority: Priority) -> Self {
        let ahead = FillWindow { window: FIRST_WINDOW, planned: 0, overran: false, interests: VecDeque::new() };
        let (seals, is_full_pull) = (range == (0..source.size()), range.end - range.start >= SMALLEST_FULL_PULL_RANGE);
        let (unchecked, first_tier, is_counted) = Default::default();
        Self { source, range, priority, seals, unchecked, ahead, first_tier, is_counted, is_full_pull }
    }

    /// Seals a blob whose chunks came in ranges, by reading what has not been hashed yet.
    pub(super) async fn seal(source: RepoBlob) -> Result<(), Error> {
        let (from, size) = (source.blob.seal.frontier().await as u64 * CHUNK, source.size());
        let mut reader = Self { seals: true, ..Self::new(source, from.min(size)..size, Priority::Background) };
        while !reader.source.blob.seal.is_set() && reader.next().await?.is_some() {}
        if reader.source.blob.seal.is_set() { Ok(()) } else { Err(Error::WrongDigest) }
    }

    /// Makes the metrics count this reader's bytes as sent to a client.
    pub fn counted(self) -> Self {
        Self { is_counted: true, ..self }
    }

    /// Where the first piece came from.
    pub fn tier(&self) -> Option<Tier> {
        self.first_tier
    }

    pub fn into_stream(self) -> impl futures_util::Stream<Item = Result<Bytes, Error>> + Send + 'static {
        futures_util::stream::try_unfold(self, async |mut reader| Ok(reader.next().await?.map(|piece| (piece, reader))))
    }

    pub fn is_done(&self) -> bool {
        self.range.is_empty()
    }

    /// Returns the next piece, which may keep its whole chunk in memory.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        self.next_up_to(CHUNK as usize).await
    }

    /// Returns a copy of the next `most` bytes or fewer. Neither that copy nor this reader then holds a chunk.
    pub async fn next_copy(&mut self, most: usize) -> Result<Option<Bytes>, Error> {
        Ok(self.next_up_to(most).await?.as_deref().map(Bytes::copy_from_slice))
    }

    async fn next_up_to(&mut self, most: usize) -> Result<Option<Bytes>, Error> {
        if self.is_done() {
            return Ok(None);
        }
        // The bytes for which a blob was dropped may be those of a fault that is over.
        let mut may_go_on = !self.source.generated && (!self.seals || self.is_before_whole_answer());
        loop {
            match self.next_piece(most).await {
                Err(Error::WrongDigest) if mem::take(&mut may_go_on) => {
                    self.source = Box::pin(self.source.find_again()).await?;
                    self.ahead.planned = 0;
                }
                piece => return piece.map(Some),
            }
        }
    }

    fn is_before_whole_answer(&self) -> bool {
        self.seals && self.priority == Priority::Client && self.first_tier.is_none()
    }

    async fn next_piece(&mut self, most: usize) -> Result<Bytes, Error> {
        let index = chunk_at(self.range.start);
        let bytes = self.source.blob.id.bytes_of(index);
        let end = self.range.end.min(bytes.end).min(self.range.start + most as u64);
        let wanted = (self.range.start - bytes.start) as usize..(end - bytes.start) as usize;
        let (piece, tier) = match self.find_settled(index, wanted.clone(), most == CHUNK as usize).await? {
            Found::Unchecked(piece) => {
                self.unchecked.push(piece.clone());
                (piece, Tier::Upstream)
            }
            Found::Slice(piece) => (piece, Tier::Disk),
            Found::Whole(chunk, tier) => {
                self.check(index, &chunk, wanted.start).await?;
                (chunk.bytes.slice(wanted), tier)
            }
        };
        self.first_tier.get_or_insert(tier);
        if self.is_counted {
            SENT[tier as usize].fetch_add(piece.len() as u64, Relaxed);
            self.source.generated.then(|| SENT_OF_INDEXES.fetch_add(piece.len() as u64, Relaxed));
        }
        self.range.start += piece.len() as u64;
        let growth = piece.len() as u64 / if self.ahead.overran { 16 } else { 1 };
        let largest = if self.source.bucket().is_some() { LARGEST_WINDOW_WITH_BUCKET } else { LARGEST_WINDOW };
        self.ahead.window = largest.min(self.ahead.window + growth);
        Ok(piece)
    }

    /// As [`Reader::find`], but it settles any doubt about what it finds.
    async fn find_settled(&mut self, index: usize, wanted: Range<usize>, is_eager: bool) -> Result<Found, Error> {
        if self.is_before_whole_answer() {
            Box::pin(self.source.settle_leftovers()).await;
        }
        loop {
            match self.find(index, wanted.clone(), is_eager).await? {
                Found::Whole(chunk, tier) if !self.seals && self.source.is_in_doubt(index, &chunk) => {
                    let demand = Demand { is_full_pull: self.is_full_pull, has_begun: self.has_begun() };
                    if let Some(chunk) = Box::pin(self.source.settle(index, chunk, demand)).await? {
                        return Ok(Found::Whole(chunk, tier));
                    }
                }
                found => return Ok(found),
            }
        }
    }

    /// The answer for a gzip copy may begin before its first piece has been read.
    fn has_begun(&self) -> bool {
        self.first_tier.is_some() || self.priority == Priority::Background || self.source.copy_of.is_some()
    }

    /// Unless `is_eager`, it waits for the whole chunk, because pieces that are delivered earlier must be kept.
    async fn find(&mut self, index: usize, wanted: Range<usize>, is_eager: bool) -> Result<Found, Error> {
        let mut failing_since = None;
        loop {
            let RepoBlob { cache, blob, .. } = &self.source;
            if blob.is_discarded() {
                return Err(Error::WrongDigest);
            }
            let may_slice = self.priority == Priority::Client && self.unchecked.is_empty();
            let at_hand = cache.memory.get(blob, index).map(|chunk| Found::Whole(chunk, Tier::Memory));
            let at_hand =
                at_hand.or_else(|| may_slice.then(|| cache.slices.read(blob, index, &wanted))?.map(Found::Slice));
            if let Some(found) = at_hand {
                blob.file.touch(index);
                if self.ahead.planned > 0 {
                    self.plan(&mut self.source.blob.clone().slots.lock(), index);
                }
                return Ok(found);
            }
            let Some(slot) = self.slot(index) else { continue };
            let ending = match is_eager && self.may_stream(index) {
                true => match slot.progress(wanted.start, wanted.end).await {
                    FillProgress::Partial(piece) => return Ok(Found::Unchecked(piece)),
                    FillProgress::Ended(ending) => ending,
                },
                false => slot.ended().await,
            };
            let (error, is_own) = match ending {
                Ending::Done(chunk, tier) if self.source.blob.seal.admits(index, &chunk) => {
                    return Ok(Found::Whole(chunk, tier));
                }
                Ending::Done(..) => (Error::WrongChunk, false),
                Ending::Failed(error, remote) => (error, remote.asks_like(&self.source.remote)),
                Ending::Missed => continue,
            };
            self.ahead.planned = 0;
            // Retrying cannot help a damaged blob that we generated. It stays damaged until it is generated again.
            let is_lasting = self.source.generated && matches!(error, Error::WrongChunk);
            let may_recover = !is_lasting && (!is_own || (self.has_begun() && error.is_retryable()));
            if !may_recover || failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                return Err(error);
            }
            sleep(PAUSE).await;
        }
    }

    fn may_stream(&self, index: usize) -> bool {
        let blob = &self.source.blob;
        let held_back = self.seals && index + 1 == blob.id.chunks();
        self.priority == Priority::Client && !blob.seal.is_set() && !held_back
    }

    /// Returns the slot that will deliver the chunk, or `None` if the chunk has just reached memory.
    fn slot(&mut self, index: usize) -> Option<Arc<Slot>> {
        let blob = self.source.blob.clone();
        let mut slots = blob.slots.lock();
        if self.source.is_missing(&slots, index) {
            if index < self.ahead.planned {
                (self.ahead.window, self.ahead.planned, self.ahead.overran) = (self.ahead.window / 2, index, true);
            }
        } else if !slots.contains_key(&index) {
            if !blob.file.contains(index) {
                return None;
            }
            self.source.load(&mut slots, index);
        }
        self.plan(&mut slots, index);
        let slot = slots.get(&index)?.clone();
        if self.priority == Priority::Client {
            slot.mark_for_client();
            slot.urgency.raise();
        }
        Some(slot)
    }

    /// Starts fills for the missing chunks of the window. Each request fetches up to a quarter of the window.
    fn plan(&mut self, slots: &mut Slots, index: usize) {
        let reach = self.horizon(index) - index;
        self.plan_runs(slots, index, 1 << (reach / 4).clamp(1, PART).ilog2());
    }

    fn horizon(&self, index: usize) -> usize {
        (chunk_at(self.range.end - 1) + 1).min(index + chunk_at(self.ahead.window).max(1))
    }

    fn plan_runs(&mut self, slots: &mut Slots, index: usize, run: usize) {
        let (end, horizon) = (chunk_at(self.range.end - 1) + 1, self.horizon(index));
        let for_client = self.priority == Priority::Client;
        // If the range fits in the first window, the client is waiting for all of it, so every fill is urgent.
        let urgent = for_client && self.ahead.planned == 0 && horizon == end;
        let first_of_answer = (for_client && self.first_tier.is_none()).then_some(index);
        let mut next = self.ahead.planned.max(index);
        // Runs are aligned, so that none spans two of the bucket's parts.
        let end_of_run = |from: usize| end.min((from / run + 1) * run);
        while next < end && end_of_run(next) <= horizon {
            let missing = (next..end_of_run(next)).take_while(|&at| self.source.is_missing(slots, at)).count();
            let is_urgent = urgent || first_of_answer == Some(next);
            let _started = (missing > 0).then(|| Fill::start(&self.source, slots, next..next + missing, is_urgent));
            let covered = next..next + missing.max(1);
            next = covered.end;
            for (at, slot) in covered.filter_map(|at| Some((at, slots.get(&at)?))) {
                self.ahead.interests.push_back((at, slot.urgency.interest()));
                if for_client {
                    slot.mark_for_client();
                }
            }
        }
        self.ahead.interests.retain(|(at, _)| *at >= index);
        self.ahead.planned = next;
    }

    /// Makes sure that what has been delivered belongs to the blob, as far as that can be known yet.
    async fn check(&mut self, index: usize, chunk: &Chunk, delivered: usize) -> Result<(), Error> {
        // The pieces that were sent early may have come from a fill that failed, or from before the blob was sealed.
        let mut rest = &chunk.bytes[..delivered];
        for piece in mem::take(&mut self.unchecked).iter().rev() {
            rest = rest.strip_suffix(&piece[..]).ok_or(Error::WrongChunk)?;
        }
        let blob = &self.source.blob;
        if !self.seals || blob.seal.is_set() {
            return if blob.seal.admits(index, chunk) { Ok(()) } else { Err(Error::WrongChunk) };
        }
        // The outcome is known only once, so acting on it must not depend on this reader staying.
        let absorb = tasks::start_job("the sealing of a blob", self.source.clone().absorb(index, chunk.clone()));
        absorb.await.ok().flatten().unwrap_or(Err(Error::Abandoned))
    }
}
