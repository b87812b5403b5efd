//! Holds what has been read of one lazy layer: a sparse copy of its archive, filled a span at a time.
//!
//! A span's digest is checked before it is inflated, and a reader is served as soon as its own bytes are out. Nothing is
//! synced. Each whole span leaves a mark with its CRC instead, by which a later agent tells whether it has survived.

use std::{
    fs::File,
    io::{self, IoSliceMut},
    mem,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{Arc, LazyLock},
};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm::Crc64Nvme, Digest as Crc};
use parking_lot::Mutex;
use rustix::io::{ReadWriteFlags, preadv2};
use serde::{Deserialize, Serialize};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use super::{
    sources::{Provenance, RangeWanted, SourceOrder, Sources},
    windows::{WINDOWS, WindowList},
};
use crate::{
    base::{
        clock::Timestamp,
        lru::Lru,
        tasks::{in_background, start_job, unblock},
    },
    node::{Doing, Error},
    oci::{Descriptor, Digest},
    soci::{DamagedSpan, Intent, LazyOffer, MappedSpan, SpanMap},
};

/// The files that hold the spans and their marks.
pub const SPAN_FILES: [&str; 2] = ["spans", "marks"];
const MARK: usize = size_of::<u64>();

/// The compressed spans that are in memory take at most this many KiB, which is the size of the largest.
static IN_MEMORY: Semaphore = Semaphore::const_new(256 << 10);
/// While the disk is full, reads are served from a few excerpts of this size in memory.
const EXCERPT: u64 = 4 << 20;
/// An excerpt is known by the digest of its outline, and by its offset in the archive.
static EXCERPTS: LazyLock<Lru<(Digest, u64), Bytes>> = LazyLock::new(|| Lru::new(8));

/// All that is needed to read a lazy layer and to finish it. It is stored with the layer, as a released format.
#[derive(Serialize, Deserialize)]
pub struct LazySource {
    /// The name under which the image was pulled, for messages. The layer is only ever asked for by its digest.
    pub image: String,
    /// containerd's namespace.
    pub namespace: String,
    pub from: Provenance,
    pub blob: Descriptor,
    pub diff_id: Digest,
    pub is_lowest: bool,
    pub offer: LazyOffer,
    /// The time of the files for which the layer gives none.
    pub pulled_at: Timestamp,
}

impl LazySource {
    /// The digest and the size of the blob that the spans are in.
    pub fn spanned(&self) -> (Digest, u64) {
        self.offer.copy.map_or((self.blob.digest, self.blob.size), |copy| (copy.digest, copy.size))
    }

    /// `is_ahead` says that no container waits for the bytes yet.
    pub fn wanted(&self, range: Range<u64>, digest: Option<Digest>, round: u32, is_ahead: bool) -> RangeWanted<'_> {
        let ((blob, size), label) = (self.spanned(), &self.offer.label);
        let intent = Some(if is_ahead { Intent::Ahead { label, may_redirect: true } } else { Intent::Read(label) });
        let route = if self.offer.copy.is_some() { SourceOrder::ProxyOnly } else { SourceOrder::ProxyFirst };
        RangeWanted { from: &self.from, blob, size, range, digest, intent, route, round }
    }
}

/// Returns a range of a file, if that does not need the disk.
pub fn read_at_once(file: &File, bytes: &Range<u64>) -> Option<Bytes> {
    let mut read = vec![0; (bytes.end - bytes.start) as usize];
    let length = preadv2(file, &mut [IoSliceMut::new(&mut read)], bytes.start, ReadWriteFlags::NOWAIT);
    (length == Ok(read.len())).then(|| read.into())
}

/// The offset in the archive up to which a span is in the file. `Ok(None)` means that the disk does not take it.
type Filled = Result<Option<u64>, Error>;

enum SpanSlot {
    Absent,
    /// An earlier agent has stored the span, with this mark.
    Marked(u64),
    Coming(watch::Receiver<Filled>),
    Stored,
}

pub struct SpanStore {
    pub map: SpanMap,
    source: Arc<LazySource>,
    sources: Arc<Sources>,
    windows: WindowList,
    pub archive: File,
    marks: File,
    slots: Mutex<Vec<SpanSlot>>,
}

impl SpanStore {
    pub fn open(
        folder: &Path,
        map: SpanMap,
        source: Arc<LazySource>,
        sources: Arc<Sources>,
    ) -> Result<Arc<Self>, Error> {
        let open = |name| File::options().read(true).write(true).create(true).truncate(false).open(folder.join(name));
        let files = (|| {
            io::Result::Ok((open(SPAN_FILES[0])?, open(SPAN_FILES[1])?, std::fs::read(folder.join(SPAN_FILES[1]))?))
        })();
        let (archive, marks, marked) = files.doing(format_args!("cannot open the files in {}", folder.display()))?;
        let slot = |span: usize| match marked.as_chunks().0.get(span).copied().map(u64::from_le_bytes) {
            None | Some(0) => SpanSlot::Absent,
            Some(mark) => SpanSlot::Marked(mark),
        };
        let slots = Mutex::new((0..map.spans().len()).map(slot).collect());
        let windows = WindowList::new(folder.join(WINDOWS), source.offer.windows);
        Ok(Arc::new(Self { map, source, sources, windows, archive, marks, slots }))
    }

    /// The spans that hold these bytes of the archive, which must not be empty.
    fn spans_of(&self, bytes: &Range<u64>) -> Result<Range<usize>, Error> {
        self.map.spans_of(bytes).ok_or_else(|| "a file lies beyond its layer's spans".into())
    }

    /// Whether nobody has asked yet for the span that holds this byte.
    pub fn lacks(&self, offset: u64) -> bool {
        self.spans_of(&(offset..offset + 1)).is_ok_and(|own| matches!(self.slots.lock()[own.start], SpanSlot::Absent))
    }

    pub async fn load_windows(&self) -> Result<(), Error> {
        self.windows.load(&self.sources, &self.source.from).await
    }

    /// Fetches the spans that hold these bytes, all at once. A failure is left to the read that needs them.
    pub async fn fetch_ahead(self: &Arc<Self>, bytes: Range<u64>) {
        let coming =
            Vec::from_iter(self.spans_of(&bytes).into_iter().flatten().filter_map(|span| self.fill(span, 0, true)));
        for mut progress in coming {
            let _ = progress.wait_for(|filled| !matches!(filled, Ok(Some(at)) if *at < u64::MAX)).await;
        }
    }

    /// Returns these bytes of the archive, if that needs neither the network nor the disk.
    pub fn read_at_once(&self, bytes: &Range<u64>) -> Option<Bytes> {
        let is_stored = |slot: &SpanSlot| match slot {
            SpanSlot::Coming(progress) => matches!(*progress.borrow(), Ok(Some(at)) if at >= bytes.end),
            slot => matches!(slot, SpanSlot::Stored),
        };
        let is_stored = self.slots.lock()[self.map.spans_of(bytes)?].iter().all(is_stored);
        read_at_once(is_stored.then_some(&self.archive)?, bytes)
    }

    /// Reads bytes of the archive, and tries each source once for those that are missing.
    pub async fn read(self: &Arc<Self>, bytes: Range<u64>, round: u32) -> Result<Vec<u8>, Error> {
        let (spans, mut read) = (self.spans_of(&bytes)?, Vec::with_capacity((bytes.end - bytes.start) as usize));
        spans.clone().skip(1).for_each(|span| drop(self.fill(span, round, false)));
        for span in spans {
            let own = &self.map.spans()[span].uncompressed;
            let end = own.end.min(bytes.end);
            while let at = bytes.start + read.len() as u64
                && at < end
            {
                let start = own.start + (at - own.start) / EXCERPT * EXCERPT;
                let excerpt = match EXCERPTS.get(&(self.source.offer.outline.digest, start)) {
                    Some(excerpt) => excerpt,
                    None if self.store(span, end, round).await? => {
                        let (this, length) = (self.clone(), read.len());
                        read.resize((end - bytes.start) as usize, 0);
                        let fill = move || this.archive.read_exact_at(&mut read[length..], at).map(|()| read);
                        read = unblock(fill).await.doing("cannot read a stored span")?;
                        break;
                    }
                    None => self.excerpt(span, start..own.end.min(start + EXCERPT), round).await?,
                };
                read.extend_from_slice(&excerpt[(at - start) as usize..excerpt.len().min((end - start) as usize)]);
            }
        }
        Ok(read)
    }

    /// Returns true once the span is in the file up to the offset `until`, and false if the disk does not take it.
    async fn store(self: &Arc<Self>, span: usize, until: u64, round: u32) -> Result<bool, Error> {
        let Some(mut progress) = self.fill(span, round, false) else { return Ok(true) };
        let filled = progress.wait_for(|filled| !matches!(filled, Ok(Some(at)) if *at < until)).await;
        filled.doing("the fetch of a span has ended early")?.clone().map(|at| at.is_some())
    }

    /// Starts to store a span unless that is under way. Returns `None` if it is stored already.
    fn fill(self: &Arc<Self>, span: usize, round: u32, is_ahead: bool) -> Option<watch::Receiver<Filled>> {
        let slot = &mut self.slots.lock()[span];
        match slot {
            SpanSlot::Stored => return None,
            SpanSlot::Coming(progress) if progress.has_changed().is_ok() => return Some(progress.clone()),
            _ => {}
        }
        let (this, (report, progress)) = (self.clone(), watch::channel(Ok(Some(0))));
        let before = mem::replace(slot, SpanSlot::Coming(progress.clone()));
        start_job("the fetch of a span", async move {
            let (store, own) = (this.clone(), report.clone());
            let is_stored = async move {
                let checked = store.clone();
                if matches!(before, SpanSlot::Marked(mark) if unblock(move || checked.has_survived(span, mark)).await) {
                    return Ok(true);
                }
                let (input, _room) = store.fetch(span, round, is_ahead).await?;
                let inflate = move || store.inflate(span, input, &own);
                // What no container waits for yet must not take a core from one.
                if is_ahead {
                    in_background(inflate).await.ok_or("a thread cannot be started")?
                } else {
                    unblock(inflate).await
                }
            };
            let is_stored = is_stored.await;
            this.slots.lock()[span] = if matches!(is_stored, Ok(true)) { SpanSlot::Stored } else { SpanSlot::Absent };
            drop(report.send_replace(is_stored.map(|is_stored| is_stored.then_some(u64::MAX))));
        });
        Some(progress)
    }

    async fn fetch(&self, span: usize, round: u32, is_ahead: bool) -> Result<(Bytes, SemaphorePermit<'static>), Error> {
        let MappedSpan { compressed, digest, .. } = &self.map.spans()[span];
        let room = IN_MEMORY.acquire_many(((compressed.end - compressed.start) >> 10) as u32).await;
        let wanted = self.source.wanted(compressed.clone(), Some(*digest), round, is_ahead);
        let (bytes, ()) = tokio::try_join!(self.sources.fetch(&wanted), self.load_windows())?;
        Ok((bytes, room.expect("it is never closed")))
    }

    fn pieces(
        &self,
        span: usize,
        input: Bytes,
    ) -> Result<impl Iterator<Item = Result<Bytes, DamagedSpan>> + use<>, Error> {
        Ok(self.map.spans()[span].inflate(&self.windows.of(span)?, input))
    }

    fn inflate(&self, span: usize, input: Bytes, report: &watch::Sender<Filled>) -> Result<bool, Error> {
        let (mut at, mut crc) = (self.map.spans()[span].uncompressed.start, Crc::new(Crc64Nvme));
        for piece in self.pieces(span, input)? {
            let piece = piece.doing("cannot read a lazy layer")?;
            if self.archive.write_all_at(&piece, at).is_err() {
                return Ok(false);
            }
            at += piece.len() as u64;
            drop(report.send_replace(Ok(Some(at))));
            crc.update(&piece);
        }
        // A span without its mark is only fetched again by the next agent.
        let _ = self.marks.write_all_at(&(crc.finalize() | 1).to_le_bytes(), (span * MARK) as u64);
        Ok(true)
    }

    fn has_survived(&self, span: usize, mark: u64) -> bool {
        const STEP: usize = 256 << 10;
        let (bytes, mut crc, mut buffer) = (&self.map.spans()[span].uncompressed, Crc::new(Crc64Nvme), vec![0; STEP]);
        let is_whole = bytes.clone().step_by(STEP).all(|at| {
            let piece = &mut buffer[..(bytes.end - at).min(STEP as u64) as usize];
            self.archive.read_exact_at(piece, at).map(|()| crc.update(piece)).is_ok()
        });
        is_whole && crc.finalize() | 1 == mark
    }

    /// Fetches a span, and keeps only these bytes of it, in memory.
    async fn excerpt(self: &Arc<Self>, span: usize, wanted: Range<u64>, round: u32) -> Result<Bytes, Error> {
        let (this, name, (input, _room)) =
            (self.clone(), (self.source.offer.outline.digest, wanted.start), self.fetch(span, round, false).await?);
        let cut = move || {
            let (mut at, mut excerpt) = (this.map.spans()[span].uncompressed.start, Vec::new());
            let mut pieces = this.pieces(span, input)?;
            while at < wanted.end {
                let piece = pieces.next().unwrap_or(Err(DamagedSpan)).doing("cannot read a lazy layer")?;
                let [from, to] =
                    [wanted.start, wanted.end].map(|edge| edge.saturating_sub(at).min(piece.len() as u64) as usize);
                excerpt.extend_from_slice(&piece[from..to]);
                at += piece.len() as u64;
            }
            Ok(Bytes::from(excerpt))
        };
        unblock(cut).await.inspect(|excerpt| EXCERPTS.insert(name, excerpt.clone()))
    }

    /// The ranges of the archive that are in the file, in order. Containers may have read any of them. This blocks.
    pub fn stored(&self) -> Vec<Range<u64>> {
        let stored = self.map.spans().iter().enumerate().filter_map(|(nth, span)| {
            let (mark, end) = match &self.slots.lock()[nth] {
                SpanSlot::Absent => return None,
                SpanSlot::Marked(mark) => (Some(*mark), u64::MAX),
                SpanSlot::Coming(progress) => (None, progress.borrow().clone().ok()??),
                SpanSlot::Stored => (None, u64::MAX),
            };
            let bytes = span.uncompressed.start..span.uncompressed.end.min(end);
            (!bytes.is_empty() && mark.is_none_or(|mark| self.has_survived(nth, mark))).then_some(bytes)
        });
        stored.collect()
    }
}
