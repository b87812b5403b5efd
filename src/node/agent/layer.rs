//! One lazy layer: its files, how far its pull has come, and the reads from it.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    ops::Range,
    os::unix::{ffi::OsStrExt, fs::FileExt},
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, fstat, openat2};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::warn;

use super::{
    metrics::AGENT_METRICS,
    pace::StartPace,
    pack::{PACK, PACK_TABLE, PackStore},
    pack_map::PackMap,
    snapshots::FILES,
    sources::{Sources, is_barred, is_refusal},
    spans::{LazySource, SPAN_FILES, SpanStore, read_at_once},
    start::{Record, Start},
    windows::WINDOWS,
};
use crate::{
    base::{lru::Lru, tasks::unblock},
    node::{Doing, Error},
    soci::{BlobRef, FileTree, SpanMap, StoredZtoc},
    telemetry::Throttle,
};

/// The folder, in a snapshot's own, of all that is kept only while the layer is lazy or mounted.
pub const LAZY: &str = "lazy";
pub const SOURCE: &str = "source.json";
pub const OUTLINE: &str = "outline";
/// The file, in a snapshot's folder, that says how the lazy layer differed from the verified one.
pub const WRONG: &str = "wrong";

/// A read fails once every source has refused it, and the whole layer too, for this long. An outage never fails it.
const REFUSED_FOR: Duration = Duration::from_secs(60);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A read waits this long for a frame of the pack, and then fetches its span.
const PACK_PATIENCE: Duration = Duration::from_secs(2);
/// This many of a finished layer's files are kept open for the containers that began lazily.
const FILES_OPEN: u64 = 16;

#[derive(Clone)]
pub enum LayerStage {
    /// This has the cause for which the last attempt to finish the layer failed.
    Unfinished(Option<Error>),
    /// This has the folder of the verified files, and the time at which they took the mount's place.
    Finished(Arc<File>, Instant),
    /// The layer's blob does not have the diff ID under which it was mounted.
    Forged,
}

pub struct Layer {
    pub id: u64,
    pub folder: PathBuf,
    pub source: Arc<LazySource>,
    pub began: Instant,
    pub stage: watch::Sender<LayerStage>,
    pub is_removed: watch::Sender<bool>,
    /// The bytes of the disk that finishing the layer will still take.
    pub room_needed: AtomicU64,
    pub stalled_reads: AtomicU64,
    pub start: Arc<Start>,
    /// It is `None` unless the start is being recorded.
    pub reads: Mutex<Option<Record>>,
    /// Where the pull has mounted the layer.
    pub mounted_at: watch::Sender<Option<PathBuf>>,
    /// This stays when the pack itself is deleted, since the page cache still has the pack's pages.
    pub pack_map: OnceLock<Arc<PackMap>>,
    pub pace: Arc<StartPace>,
    sources: Arc<Sources>,
    tree: OnceLock<FileTree>,
    /// This is locked while the outline is being read.
    spans: Mutex<Option<Arc<SpanStore>>>,
    pack: Mutex<Option<Arc<PackStore>>>,
    opened: Lru<u32, Arc<File>>,
    complaints: Throttle,
}

impl Layer {
    /// `folder` is that of the layer's snapshot.
    pub fn new(
        id: u64,
        folder: PathBuf,
        source: LazySource,
        sources: Arc<Sources>,
        pace: Arc<StartPace>,
        start: Arc<Start>,
    ) -> Arc<Self> {
        let files = folder.join(FILES);
        // The link must not be followed, since it may lead to a mount that nobody serves yet.
        let stage = match fs::symlink_metadata(&files).is_ok_and(|own| own.is_dir()).then(|| File::open(&files)) {
            Some(Ok(files)) => LayerStage::Finished(files.into(), Instant::now()),
            _ if folder.join(WRONG).exists() => LayerStage::Forged,
            _ => LayerStage::Unfinished(None),
        };
        let (is_removed, room_needed, mounted_at, pack_map, tree, spans, pack, complaints) = Default::default();
        let (source, began, stage) = (source.into(), Instant::now(), watch::Sender::new(stage));
        Arc::new(Self {
            id,
            folder,
            source,
            began,
            stage,
            is_removed,
            room_needed,
            stalled_reads: AtomicU64::new(0),
            reads: start.is_reported.then(Record::default).into(),
            start,
            mounted_at,
            pack_map,
            pace,
            sources,
            tree,
            spans,
            pack,
            opened: Lru::new(FILES_OPEN),
            complaints,
        })
    }

    pub fn is_finished(&self) -> bool {
        matches!(*self.stage.borrow(), LayerStage::Finished(..))
    }

    pub fn is_unfinished(&self) -> bool {
        matches!(*self.stage.borrow(), LayerStage::Unfinished(_))
    }

    /// Fails unless a new container can be started on the lazy layer. This blocks.
    pub fn check_usable(&self) -> Result<(), Error> {
        let image = &self.source.image;
        if matches!(*self.stage.borrow(), LayerStage::Forged) {
            return Err(format!(
                "a layer of {image} does not have the diff ID that it was mounted with: remove the image"
            )
            .into());
        }
        self.tree()
            .map(drop)
            .inspect_err(|_| self.pace.hurry())
            .doing(format_args!("{image} can be used once its pull is finished"))
    }

    pub fn loaded_tree(&self) -> Option<&FileTree> {
        self.tree.get()
    }

    /// Whether the spans are still there, and so have yet to be compared with the verified files.
    pub fn has_spans(&self) -> bool {
        self.folder.join(LAZY).join(SPAN_FILES[0]).exists()
    }

    /// Returns the layer's files, for which the first call reads the stored outline. This blocks.
    pub fn tree(&self) -> Result<&FileTree, Error> {
        if let Some(tree) = self.tree.get() {
            return Ok(tree);
        }
        let read = |name, blob: BlobRef| {
            fs::read(self.folder.join(LAZY).join(name)).ok().filter(|own| blob.digest.matches(own))
        };
        let offer = &self.source.offer;
        let tree =
            self.load(|| Ok(read(OUTLINE, offer.outline).ok_or("its stored index is lost or damaged")?.into()))?;
        if self.has_spans() {
            offer.pack.and_then(|table| read(PACK_TABLE, table)).map(|table| self.take_pack(&table));
        }
        Ok(tree)
    }

    /// As [`Layer::tree`], with an outline that has matched its digest.
    pub fn load(&self, outline: impl FnOnce() -> Result<Bytes, Error>) -> Result<&FileTree, Error> {
        let spans = &mut *self.spans.lock();
        if let Some(tree) = self.tree.get() {
            return Ok(tree);
        }
        let (decoded, source) =
            (StoredZtoc::from_outline(&outline()?).ok_or("its zTOC cannot be decoded")?, &self.source);
        let map = SpanMap::new(&decoded, source.offer.span_size).filter(|map| map.layer_size() == source.spanned().1);
        let map = map.ok_or("its zTOC's spans do not cover it, or one is over 256 MiB")?;
        let tree = FileTree::new(&decoded, source.is_lowest).doing("its zTOC cannot be mounted")?;
        if !self.is_finished() || self.has_spans() {
            *spans = Some(SpanStore::open(&self.folder.join(LAZY), map, source.clone(), self.sources.clone())?);
        }
        Ok(self.tree.get_or_init(|| tree))
    }

    pub fn spans(&self) -> Option<Arc<SpanStore>> {
        self.spans.lock().clone()
    }

    pub fn pack(&self) -> Option<Arc<PackStore>> {
        self.pack.lock().clone()
    }

    /// Takes the table of the layer's pack, which has matched its digest, once the outline has been loaded. This blocks.
    pub fn take_pack(&self, table: &[u8]) -> Result<(), Error> {
        let map = self.loaded_tree().and_then(|tree| PackMap::new(table, tree)).ok_or("its table is malformed")?;
        let (pack, folder) = (&mut *self.pack.lock(), self.folder.join(LAZY));
        if self.pack_map.set(map.clone()).is_ok() {
            *pack = Some(PackStore::open((self.id, &folder), map, self.source.clone(), self.sources.clone())?);
        }
        Ok(())
    }

    /// Deletes the spans and the pack. A read that is under way still has them.
    pub fn drop_spans(&self) {
        let _held = (self.spans.lock().take(), self.pack.lock().take());
        for name in [PACK_TABLE, PACK, WINDOWS].iter().chain(&SPAN_FILES) {
            let _ = fs::remove_file(self.folder.join(LAZY).join(name));
        }
    }

    /// The path of a file in the mount at `place`.
    pub fn path_at(&self, place: &Path, file: u32) -> Option<PathBuf> {
        Some(place.join(OsStr::from_bytes(&self.loaded_tree()?.path(file))))
    }

    pub fn is_recording(&self) -> bool {
        self.reads.lock().is_some()
    }

    /// As [`Start::note`].
    pub fn record(&self, bytes: Range<u64>, is_news: bool) {
        if let Some(record) = &mut *self.reads.lock() {
            self.start.note(record, bytes, is_news);
        }
    }

    /// The bytes of the archive that cost no further fetch once this one has been read.
    pub fn at_hand(&self, offset: u64) -> Range<u64> {
        let Some(spans) = self.spans().filter(|_| self.is_unfinished()) else { return 0..u64::MAX };
        let own = spans.map.spans_of(&(offset..offset + 1));
        own.map_or(offset..offset, |own| spans.map.spans()[own.start].uncompressed.clone())
    }

    /// Returns a range of a file, which begins at `start` in the archive, if that needs no waiting.
    pub fn read_at_once(&self, (file, start): (u32, u64), bytes: &Range<u64>) -> Option<Bytes> {
        let in_archive = start + bytes.start..start + bytes.end;
        match self.is_unfinished() {
            true => self
                .pack()
                .and_then(|pack| pack.read_at_once(&in_archive))
                .or_else(|| self.spans()?.read_at_once(&in_archive)),
            false => read_at_once(&*self.opened.get(&file)?, bytes),
        }
    }

    /// Reads a range of a file, which must lie within it. It keeps trying for as long as any source may yet deliver.
    pub async fn read(self: &Arc<Self>, file: u32, bytes: Range<u64>) -> Result<Vec<u8>, Error> {
        let outcome = self.keep_reading(file, bytes).await;
        if let Err(error) = &outcome {
            AGENT_METRICS.failed_reads.inc();
            self.complain("a container gets an I/O error", error);
        }
        outcome
    }

    fn complain(&self, event: &str, error: &Error) {
        if self.complaints.allows() {
            warn!(image = self.source.image, layer = %self.source.blob.digest, %error, "{event}");
        }
    }

    async fn keep_reading(self: &Arc<Self>, file: u32, bytes: Range<u64>) -> Result<Vec<u8>, Error> {
        let (start, mut stages, mut stall) =
            (self.tree()?.files()[file as usize].data().start, self.stage.subscribe(), None);
        if bytes.is_empty() {
            return Ok(Vec::new());
        }
        for round in 0.. {
            let (stage, spans) = (stages.borrow().clone(), self.spans());
            let trouble = match stage {
                LayerStage::Unfinished(trouble) => trouble,
                LayerStage::Forged => return Err("the layer does not have the diff ID that it was mounted with".into()),
                LayerStage::Finished(folder, _) => {
                    let (path, opened) = (self.tree()?.path(file), self.opened.clone());
                    let fill = move || {
                        let own = opened.get(&file).map_or_else(|| open_beneath(&folder, &path).map(Arc::new), Ok)?;
                        let mut read = vec![0; (bytes.end - bytes.start) as usize];
                        opened.get_with(file, || own).read_exact_at(&mut read, bytes.start).map(|()| read)
                    };
                    return unblock(fill).await.doing("cannot read an unpacked file");
                }
            };
            // There are none only if the layer has just been finished.
            let Some(spans) = spans else { continue };
            let attempt = async {
                let wanted = start + bytes.start..start + bytes.end;
                if round > 0 {
                    sleep(LONGEST_PAUSE.min(Duration::from_millis(100) * round)).await;
                } else if let Some(pack) = self.pack()
                    && let Ok(Some(read)) = timeout(PACK_PATIENCE, pack.read(wanted.clone())).await
                {
                    return Ok(read);
                }
                spans.read(wanted, round).await
            };
            let is_over = stages.wait_for(|stage| !matches!(stage, LayerStage::Unfinished(_)));
            let error = tokio::select! {
                read = Box::pin(attempt) => match read { Err(error) if !is_barred(&error) => error, read => return read },
                true = async { is_over.await.is_ok() } => continue,
            };
            // The whole layer may be had where the span may not: a gzip copy is only at the proxy, and a zTOC may be wrong.
            self.pace.hurry();
            let since = stall.get_or_insert_with(|| Stall::begin(self)).0;
            if since.elapsed() > REFUSED_FOR && is_refusal(&error) && trouble.as_ref().is_some_and(is_refusal) {
                return Err(error);
            }
            self.complain("a read has found no source, and waits for one", &error);
        }
        unreachable!("a round takes a second")
    }
}

/// A read that is counted as stalled, and since when.
struct Stall<'a>(Instant, &'a Layer);

impl<'a> Stall<'a> {
    fn begin(layer: &'a Layer) -> Self {
        AGENT_METRICS.stalled_reads.inc();
        layer.stalled_reads.fetch_add(1, Relaxed);
        Self(Instant::now(), layer)
    }
}

impl Drop for Stall<'_> {
    fn drop(&mut self) {
        AGENT_METRICS.stalled_reads.dec();
        self.1.stalled_reads.fetch_sub(1, Relaxed);
    }
}

/// Opens a regular file of a layer. The path comes from an index, so it can lead neither out of the layer, nor through a
/// link, nor to a device.
pub fn open_beneath(root: &File, path: &[u8]) -> io::Result<File> {
    let open = |flags| {
        let within = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
        openat2(root, Path::new(OsStr::from_bytes(path)), flags | OFlags::CLOEXEC, Mode::empty(), within)
    };
    match FileType::from_raw_mode(fstat(open(OFlags::PATH)?)?.st_mode) {
        FileType::RegularFile => Ok(open(OFlags::RDONLY | OFlags::NOATIME)?.into()),
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn only_a_regular_file_within_the_layer_is_opened() {
        let folder = rig::scratch();
        let (root, outside) = (folder.path().join("layer"), folder.path().join("secret"));
        fs::create_dir(&root).unwrap();
        [&root.join("file"), &outside].iter().for_each(|path| fs::write(path, "text").unwrap());
        symlink("../secret", root.join("link")).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, root.join("fifo"), FileType::Fifo, Mode::RWXU, 0).unwrap();
        let paths = ["../secret", outside.to_str().unwrap(), "link", "fifo", "absent", "file"];
        let opened = paths.map(|path| open_beneath(&File::open(&root).unwrap(), path.as_bytes()).is_ok());
        assert_eq!(opened, [false, false, false, false, false, true]);
    }
}
