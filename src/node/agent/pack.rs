//! Holds one layer's start pack.
//!
//! A frame is checked each time that it is decoded, and stays in memory only while it is being pushed. The kernel may drop
//! pushed pages, so a compressed frame is also written to the disk, unsynced. One that does not compress holds weights or the
//! like, of which a second copy would take as much memory again, and is fetched anew if it is needed.

use std::{
    collections::HashMap,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tracing::warn;

use super::{
    pack_map::PackMap,
    sources::{RangeWanted, Sources},
    spans::LazySource,
};
use crate::{
    base::{flight::Flights, lru::Lru, tasks::unblock},
    node::{Doing, Error},
    soci::{Frame, Intent},
};

/// The files, in a lazy layer's folder, that hold the pack's table and its frames.
pub const PACK_TABLE: &str = "pack-table";
pub const PACK: &str = "pack";

/// The decoded frames of all layers, by the number of the layer's snapshot and their own.
static DECODED: LazyLock<Lru<(u64, usize), Bytes>> =
    LazyLock::new(|| Lru::new(32 << 20).weigher(|frame: &Bytes| frame.len() as u32));

#[derive(Default)]
struct FrameState {
    /// Whether it has ever been decoded, by this agent or perhaps by an earlier one.
    was_opened: AtomicBool,
    /// This is notified when bytes of it are read.
    read: Notify,
}

pub struct PackStore {
    pub map: Arc<PackMap>,
    snapshot: u64,
    source: Arc<LazySource>,
    sources: Arc<Sources>,
    /// Each frame has room of the largest size in this sparse file.
    file: File,
    frames: Vec<FrameState>,
    /// The pages that have not been pushed, by their offsets in the archive. Each is kept until it is read.
    withheld: Mutex<HashMap<u64, Vec<u8>>>,
    openings: Flights<usize, Option<Bytes>>,
    /// It is set once a frame has failed. No other is fetched then, and reads go to the spans.
    is_lost: AtomicBool,
}

impl PackStore {
    pub fn open(
        (snapshot, folder): (u64, &Path),
        map: Arc<PackMap>,
        source: Arc<LazySource>,
        sources: Arc<Sources>,
    ) -> Result<Arc<Self>, Error> {
        let (path, (withheld, openings, is_lost)) = (folder.join(PACK), Default::default());
        let is_inherited = path.exists();
        let frame = |_| FrameState { was_opened: is_inherited.into(), read: Notify::new() };
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        let (file, frames) = (file.doing("cannot open its file")?, map.pack.frames.iter().map(frame).collect());
        Ok(Arc::new(Self { map, snapshot, source, sources, file, frames, withheld, openings, is_lost }))
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Relaxed)
    }

    /// Whether containers may have read from the frame.
    pub fn was_opened(&self, frame: usize) -> bool {
        self.frames[frame].was_opened.load(Relaxed) && self.map.frame(frame).stored.is_some()
    }

    /// Returns these bytes of the archive, if they are in memory.
    pub fn read_at_once(&self, bytes: &Range<u64>) -> Option<Bytes> {
        if let Some(page) =
            self.withheld.lock().remove(&bytes.start).filter(|page| page.len() as u64 == bytes.end - bytes.start)
        {
            return Some(page.into());
        }
        let [(frame, place)] = &self.map.locate(bytes)?[..] else { return None };
        self.frames[*frame].read.notify_one();
        Some(DECODED.get(&(self.snapshot, *frame))?.slice(place.clone()))
    }

    /// Returns `None` unless the pack can give all of these bytes of the archive.
    pub async fn read(self: &Arc<Self>, bytes: Range<u64>) -> Option<Vec<u8>> {
        let piece = async |(frame, place): (usize, Range<usize>)| Some(self.decode(frame).await?.slice(place));
        let pieces: Option<Vec<_>> =
            join_all(self.map.locate(&bytes)?.into_iter().map(piece)).await.into_iter().collect();
        pieces.map(|pieces| pieces.concat())
    }

    /// Keeps a frame in memory for its push, and the `withheld` pages of it for longer.
    pub fn hold(&self, frame: usize, content: Bytes, withheld: &[Range<u64>]) {
        let page = |page: &Range<u64>| Some((page.start, content[self.map.locate(page)?.pop()?.1].to_vec()));
        self.withheld.lock().extend(withheld.iter().filter_map(page));
        DECODED.insert((self.snapshot, frame), content);
    }

    /// Returns once some of the frame has been read.
    pub async fn until_read(&self, frame: usize) {
        self.frames[frame].read.notified().await;
    }

    /// Returns a frame's own bytes: from memory, from the disk, or from the proxy.
    pub async fn decode(self: &Arc<Self>, frame: usize) -> Option<Bytes> {
        if let Some(content) = DECODED.get(&(self.snapshot, frame)) {
            return Some(content);
        }
        let this = self.clone();
        let opening = self.openings.join(frame, async move {
            let content = Box::pin(this.load(frame)).await.inspect_err(|error| {
                if !this.is_lost.swap(true, Relaxed) {
                    let (image, layer) = (&this.source.image, this.source.blob.digest);
                    warn!(image, %layer, %error, "a start goes on without its pack");
                }
            });
            this.frames[frame].was_opened.fetch_or(content.is_ok(), Relaxed);
            content.ok().inspect(|content| DECODED.insert((this.snapshot, frame), content.clone()))
        });
        opening.await
    }

    async fn load(self: &Arc<Self>, nth: usize) -> Result<Bytes, Error> {
        let stored = self.map.frame(nth).stored.as_ref().ok_or("the frame is in no part")?;
        let (length, place) = (stored.bytes.end - stored.bytes.start, nth as u64 * Frame::LARGEST);
        let (is_kept, this, own) = (length < self.map.frame(nth).size(), self.clone(), self.clone());
        let from_disk = move || {
            let mut bytes = vec![0; length as usize];
            own.file.read_exact_at(&mut bytes, place).ok().and_then(|()| own.map.frame(nth).open(bytes.into()))
        };
        if is_kept
            && self.was_opened(nth)
            && let Some(content) = unblock(from_disk).await
        {
            return Ok(content);
        } else if self.is_lost() {
            return Err("another frame has failed".into());
        }
        let wanted = RangeWanted {
            range: stored.bytes.clone(),
            digest: None,
            intent: Some(Intent::Ahead { label: &self.source.offer.label, may_redirect: true }),
            ..RangeWanted::whole(&self.source.from, self.map.pack.parts[stored.part])
        };
        let bytes = self.sources.fetch(&wanted).await?;
        unblock(move || {
            let _ = is_kept.then(|| this.file.write_all_at(&bytes, place));
            this.map.frame(nth).open(bytes).ok_or_else(|| "a frame does not match its hash".into())
        })
        .await
    }
}

impl Drop for PackStore {
    fn drop(&mut self) {
        (0..self.frames.len()).for_each(|frame| drop(DECODED.remove(&(self.snapshot, frame))));
    }
}
