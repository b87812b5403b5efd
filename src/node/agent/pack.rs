//! Holds one layer's start pack. Each frame is fetched once, checked, and kept decoded in a file, since the kernel may drop
//! the pages that it has been given. Nothing is synced: a later agent checks each frame in the file again.

use std::{
    collections::HashSet,
    fs::File,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tracing::warn;

use super::{
    sources::{RangeWanted, Sources},
    spans::{LazySource, Served, read_at_once},
};
use crate::{
    base::{flight::Flights, tasks::unblock},
    node::{Doing, Error},
    soci::{Intent, Pack},
};

/// The files, in a lazy layer's folder, that hold the pack's table and its frames.
pub const PACK_TABLE: &str = "pack-table";
pub const PACK: &str = "pack";

/// A pack's table. The pages that one frame holds of one file are a *piece*.
pub struct PackMap {
    pub pack: Pack,
    /// Every run in the order of the archive, with its frame and its offset in the file of frames.
    runs: Vec<(Range<u64>, usize, u64)>,
    /// Each frame's offset in that file.
    offsets: Vec<u64>,
    /// The frames that have been pushed, and the pieces that the container has been seen to read.
    pub pushed: Vec<AtomicBool>,
    pub hit: Mutex<HashSet<(usize, u32)>>,
}

impl PackMap {
    pub fn new(table: &[u8]) -> Option<Arc<Self>> {
        let (pack, mut runs, mut offsets, mut end) = (Pack::decode(table)?, Vec::new(), Vec::new(), 0);
        for (nth, frame) in pack.frames.iter().enumerate() {
            offsets.push(end);
            for run in frame.ranges() {
                runs.push((run.clone(), nth, end));
                end += if frame.stored.is_some() { run.end - run.start } else { 0 };
            }
        }
        runs.sort_unstable_by_key(|(run, ..)| run.start);
        let pushed = pack.frames.iter().map(|_| AtomicBool::new(false)).collect();
        Some(Arc::new(Self { pack, runs, offsets, pushed, hit: Mutex::default() }))
    }

    fn runs_from(&self, offset: u64) -> &[(Range<u64>, usize, u64)] {
        &self.runs[self.runs.partition_point(|(run, ..)| run.end <= offset)..]
    }

    /// The frame that lists this byte of the archive.
    pub fn frame_at(&self, offset: u64) -> Option<usize> {
        self.runs_from(offset).first().filter(|(run, ..)| run.contains(&offset)).map(|(_, frame, _)| *frame)
    }

    /// The frame's runs within a file's `data`.
    pub fn piece(&self, frame: usize, data: &Range<u64>) -> Vec<Range<u64>> {
        let runs = &self.pack.frames[frame].runs;
        let own = runs[runs.partition_point(|run| run.1 <= data.start)..].iter().take_while(|run| run.0 < data.end);
        own.map(|run| run.0.max(data.start)..run.1.min(data.end)).collect()
    }

    /// Returns the frames that store these bytes and the places of the bytes in the file, unless the pack lacks some.
    fn locate(&self, bytes: &Range<u64>) -> Option<Vec<(usize, Range<u64>)>> {
        let (mut at, mut runs, mut places) = (bytes.start, self.runs_from(bytes.start).iter(), Vec::new());
        while at < bytes.end {
            let (run, frame, offset) = runs.next().filter(|(run, ..)| run.contains(&at))?;
            self.pack.frames[*frame].stored.as_ref()?;
            let end = run.end.min(bytes.end);
            places.push((*frame, offset + (at - run.start)..offset + (end - run.start)));
            at = end;
        }
        Some(places)
    }
}

pub struct PackStore {
    pub map: Arc<PackMap>,
    source: Arc<LazySource>,
    sources: Arc<Sources>,
    file: File,
    /// Whether an earlier agent has written to the file.
    is_inherited: bool,
    stored: Vec<AtomicBool>,
    fetches: Flights<usize, bool>,
    /// It is set once a frame has failed. The others are then not waited for, and reads go to the spans.
    is_lost: AtomicBool,
}

impl PackStore {
    pub fn open(
        folder: &Path,
        map: Arc<PackMap>,
        source: Arc<LazySource>,
        sources: Arc<Sources>,
    ) -> Result<Arc<Self>, Error> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(folder.join(PACK));
        let file = file.doing("cannot open the file for a start pack")?;
        let is_inherited = file.metadata().is_ok_and(|own| own.len() > 0);
        let (stored, (fetches, is_lost)) = (map.offsets.iter().map(|_| false.into()).collect(), Default::default());
        Ok(Arc::new(Self { map, source, sources, file, is_inherited, stored, fetches, is_lost }))
    }

    /// Fills `buffer` with the archive's bytes from `start` on, if that needs neither the network nor the disk.
    pub fn read_at_once(&self, start: u64, mut buffer: &mut [u8]) -> bool {
        self.map.locate(&(start..start + buffer.len() as u64)).is_some_and(|places| {
            places.into_iter().all(|(frame, place)| {
                let own = buffer.split_off_mut(..(place.end - place.start) as usize).unwrap_or_default();
                self.stored[frame].load(Relaxed) && read_at_once(&self.file, place.start, own)
            })
        })
    }

    /// Returns `None` unless the pack can give all of these bytes of the archive.
    pub async fn read(self: &Arc<Self>, bytes: Range<u64>) -> Option<Vec<u8>> {
        let (places, this) = (self.map.locate(&bytes)?, self.clone());
        join_all(places.iter().map(|(frame, _)| self.store(*frame))).await.into_iter().all(|own| own).then_some(())?;
        let read = move || places.into_iter().map(|(_, place)| this.read_file(place)).collect::<Option<Vec<_>>>();
        unblock(read).await.map(|pieces| pieces.concat())
    }

    fn read_file(&self, place: Range<u64>) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.read_exact_at(&mut bytes, place.start).ok().map(|()| bytes)
    }

    pub fn has_failed(&self, frame: usize) -> bool {
        self.is_lost.load(Relaxed) && !self.stored[frame].load(Relaxed)
    }

    /// Returns whether the frame is in the file. Its fetch goes on when the caller leaves.
    pub async fn store(self: &Arc<Self>, frame: usize) -> bool {
        if self.stored[frame].load(Relaxed) || self.is_lost.load(Relaxed) {
            return self.stored[frame].load(Relaxed);
        }
        let this = self.clone();
        let fetch = self.fetches.join(frame, async move {
            match Box::pin(this.fetch(frame)).await {
                Ok(()) => this.stored[frame].store(true, Relaxed),
                Err(error) if !this.is_lost.swap(true, Relaxed) => {
                    let (image, layer) = (&this.source.image, this.source.blob.digest);
                    warn!(image, %layer, %error, "a start goes on without its pack");
                }
                Err(_) => {}
            }
            this.stored[frame].load(Relaxed)
        });
        fetch.await
    }

    async fn fetch(self: &Arc<Self>, nth: usize) -> Result<(), Error> {
        let (this, checked) = (self.clone(), self.clone());
        if self.stored[nth].load(Relaxed) || (self.is_inherited && unblock(move || checked.has_survived(nth)).await) {
            return Ok(());
        }
        let stored = self.map.pack.frames[nth].stored.as_ref().ok_or("the frame is in no part")?;
        let (part, label) = (self.map.pack.parts[stored.part], &self.source.offer.label);
        let wanted = RangeWanted {
            range: stored.bytes.clone(),
            digest: None,
            intent: Some(Intent::Ahead { label, may_redirect: true }),
            ..RangeWanted::whole(&self.source.from, part)
        };
        let bytes = self.sources.fetch(&wanted).await?;
        unblock(move || {
            let content = this.map.pack.frames[nth].open(bytes).ok_or("a frame does not match its hash")?;
            this.file.write_all_at(&content, this.map.offsets[nth]).doing("cannot store a frame")
        })
        .await
    }

    fn has_survived(&self, nth: usize) -> bool {
        let (frame, offset) = (&self.map.pack.frames[nth], self.map.offsets[nth]);
        frame.stored.is_some() && self.read_file(offset..offset + frame.size()).is_some_and(|own| frame.matches(&own))
    }

    /// What containers may have read from the file. This blocks.
    pub fn served(&self) -> Served<'_> {
        let is_stored = |nth: usize| self.stored[nth].load(Relaxed) || (self.is_inherited && self.has_survived(nth));
        let stored = Vec::from_iter((0..self.stored.len()).map(is_stored));
        let runs = self.map.runs.iter().filter(|(_, frame, _)| stored[*frame]);
        Served { file: &self.file, runs: runs.map(|(run, _, offset)| (run.clone(), *offset)).collect() }
    }
}
