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

use super::sources::{Provenance, RangeWanted, SourceOrder, Sources};
use crate::{
    base::{
        clock::Timestamp,
        lru::Lru,
        tasks::{start_job, unblock},
    },
    node::{Doing, Error},
    oci::{Descriptor, Digest},
    soci::{DamagedSpan, GzipCopy, Intent, MappedSpan, SpanMap},
};

pub const ZTOC: &str = "ztoc";
/// The files that hold the spans and their marks.
pub const SPAN_FILES: [&str; 2] = ["spans", "marks"];
const MARK: usize = size_of::<u64>();

/// The compressed spans that are in memory take at most this many KiB, which is the size of the largest.
static IN_MEMORY: Semaphore = Semaphore::const_new(256 << 10);
/// While the disk is full, reads are served from a few windows of this size in memory.
const WINDOW: u64 = 4 << 20;
/// A window is known by the digest of its zTOC, and by its offset in the archive.
static WINDOWS: LazyLock<Lru<(Digest, u64), Bytes>> = LazyLock::new(|| Lru::new(8));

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
    pub ztoc: Digest,
    pub span_size: u64,
    pub copy: Option<GzipCopy>,
    /// What tells the proxy that a read belongs to this mount.
    pub label: String,
    /// The time of the files for which the layer gives none.
    pub pulled_at: Timestamp,
}

impl LazySource {
    /// The digest and the size of the blob that the spans are in.
    pub fn spanned(&self) -> (Digest, u64) {
        self.copy.map_or((self.blob.digest, self.blob.size), |copy| (copy.digest, copy.size))
    }

    pub fn wanted(&self, range: Range<u64>, digest: Option<Digest>, round: u32) -> RangeWanted<'_> {
        let ((blob, size), intent) = (self.spanned(), Some(Intent::Read(&self.label)));
        let route = if self.copy.is_some() { SourceOrder::ProxyOnly } else { SourceOrder::ProxyFirst };
        RangeWanted { from: &self.from, blob, size, range, digest, intent, route, round }
    }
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
    ztoc: File,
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
            io::Result::Ok((
                open(ZTOC)?,
                open(SPAN_FILES[0])?,
                open(SPAN_FILES[1])?,
                std::fs::read(folder.join(SPAN_FILES[1]))?,
            ))
        })();
        let (ztoc, archive, marks, marked) =
            files.doing(format_args!("cannot open the files in {}", folder.display()))?;
        let slot = |span: usize| match marked.as_chunks().0.get(span).copied().map(u64::from_le_bytes) {
            None | Some(0) => SpanSlot::Absent,
            Some(mark) => SpanSlot::Marked(mark),
        };
        let slots = Mutex::new((0..map.spans().len()).map(slot).collect());
        Ok(Arc::new(Self { map, source, sources, ztoc, archive, marks, slots }))
    }

    /// The spans that hold these bytes of the archive, which must not be empty.
    fn spans_of(&self, bytes: &Range<u64>) -> Result<Range<usize>, Error> {
        let ends = self.map.span_at(bytes.start).zip(self.map.span_at(bytes.end - 1));
        ends.map(|(first, last)| first..last + 1).ok_or_else(|| "a file lies beyond its layer's spans".into())
    }

    /// Fills `buffer` with the archive's bytes from `start` on, if that needs neither the network nor the disk.
    pub fn read_at_once(&self, start: u64, buffer: &mut [u8]) -> bool {
        let is_stored =
            |spans: Range<usize>| self.slots.lock()[spans].iter().all(|slot| matches!(slot, SpanSlot::Stored));
        self.spans_of(&(start..start + buffer.len() as u64)).is_ok_and(is_stored)
            && preadv2(&self.archive, &mut [IoSliceMut::new(buffer)], start, ReadWriteFlags::NOWAIT) == Ok(buffer.len())
    }

    /// Reads bytes of the archive, and tries each source once for those that are missing.
    pub async fn read(self: &Arc<Self>, bytes: Range<u64>, round: u32) -> Result<Vec<u8>, Error> {
        let (spans, mut read) = (self.spans_of(&bytes)?, Vec::with_capacity((bytes.end - bytes.start) as usize));
        spans.clone().skip(1).for_each(|span| drop(self.fill(span, round)));
        for span in spans {
            let own = &self.map.spans()[span].uncompressed;
            let end = own.end.min(bytes.end);
            while let at = bytes.start + read.len() as u64
                && at < end
            {
                let start = own.start + (at - own.start) / WINDOW * WINDOW;
                let window = match WINDOWS.get(&(self.source.ztoc, start)) {
                    Some(window) => window,
                    None if self.store(span, end, round).await? => {
                        let (this, length) = (self.clone(), read.len());
                        read.resize((end - bytes.start) as usize, 0);
                        let fill = move || this.archive.read_exact_at(&mut read[length..], at).map(|()| read);
                        read = unblock(fill).await.doing("cannot read a stored span")?;
                        break;
                    }
                    None => self.window(span, start..own.end.min(start + WINDOW), round).await?,
                };
                read.extend_from_slice(&window[(at - start) as usize..window.len().min((end - start) as usize)]);
            }
        }
        Ok(read)
    }

    /// Returns true once the span is in the file up to the offset `until`, and false if the disk does not take it.
    pub async fn store(self: &Arc<Self>, span: usize, until: u64, round: u32) -> Result<bool, Error> {
        let Some(mut progress) = self.fill(span, round) else { return Ok(true) };
        let filled = progress.wait_for(|filled| !matches!(filled, Ok(Some(at)) if *at < until)).await;
        filled.doing("the fetch of a span has ended early")?.clone().map(|at| at.is_some())
    }

    /// Starts to store a span unless that is under way. Returns `None` if it is stored already.
    fn fill(self: &Arc<Self>, span: usize, round: u32) -> Option<watch::Receiver<Filled>> {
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
                let (input, _room) = store.fetch(span, round).await?;
                unblock(move || store.inflate(span, input, &own)).await
            };
            let is_stored = is_stored.await;
            this.slots.lock()[span] = if matches!(is_stored, Ok(true)) { SpanSlot::Stored } else { SpanSlot::Absent };
            drop(report.send_replace(is_stored.map(|is_stored| is_stored.then_some(u64::MAX))));
        });
        Some(progress)
    }

    async fn fetch(&self, span: usize, round: u32) -> Result<(Bytes, SemaphorePermit<'static>), Error> {
        let MappedSpan { compressed, digest, .. } = &self.map.spans()[span];
        let room = IN_MEMORY.acquire_many(((compressed.end - compressed.start) >> 10) as u32).await;
        let bytes = self.sources.fetch(&self.source.wanted(compressed.clone(), Some(*digest), round)).await?;
        Ok((bytes, room.expect("it is never closed")))
    }

    fn pieces(
        &self,
        span: usize,
        input: Bytes,
    ) -> Result<impl Iterator<Item = Result<Bytes, DamagedSpan>> + use<>, Error> {
        let span = &self.map.spans()[span];
        let mut checkpoint = vec![0; (span.checkpoint.end - span.checkpoint.start) as usize];
        self.ztoc.read_exact_at(&mut checkpoint, span.checkpoint.start).doing("cannot read a stored zTOC")?;
        Ok(span.inflate(checkpoint.into(), input))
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
    async fn window(self: &Arc<Self>, span: usize, wanted: Range<u64>, round: u32) -> Result<Bytes, Error> {
        let (this, name, (input, _room)) =
            (self.clone(), (self.source.ztoc, wanted.start), self.fetch(span, round).await?);
        let cut = move || {
            let (mut at, mut window) = (this.map.spans()[span].uncompressed.start, Vec::new());
            let mut pieces = this.pieces(span, input)?;
            while at < wanted.end {
                let piece = pieces.next().unwrap_or(Err(DamagedSpan)).doing("cannot read a lazy layer")?;
                let [from, to] =
                    [wanted.start, wanted.end].map(|edge| edge.saturating_sub(at).min(piece.len() as u64) as usize);
                window.extend_from_slice(&piece[from..to]);
                at += piece.len() as u64;
            }
            Ok(Bytes::from(window))
        };
        unblock(cut).await.inspect(|window| WINDOWS.insert(name, window.clone()))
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
