//! Extracts chosen bytes of a layer's archive: from its spans, or while the layer is being indexed.

use std::{
    collections::HashMap,
    fs::File,
    io,
    ops::Range,
    os::unix::fs::FileExt,
    path::Path,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use rangemap::RangeSet;

use super::{Built, Error, Indexer, refine::in_background};
use crate::{
    cache::{Priority, Wanted},
    oci::{Digest, RegistryName},
    soci::{ArchiveTap, SpanMap, StoredZtoc, tar::Entry, window_places},
    store,
    upstream::Remote,
};

/// The most spans that are inflated at once. Each holds about 5 MiB.
const MOST_AT_ONCE: usize = 16;

/// Returns the bytes of the archive that are wanted of an entry.
pub type Chooser = Box<dyn FnMut(&Entry) -> Vec<Range<u64>> + Send>;

/// Some bytes of an archive, at their own offsets in a file that has no name.
pub struct Extract {
    file: File,
    held: Mutex<RangeSet<u64>>,
    /// It is false while `held` comes from a pass whose layer has not matched its digest yet.
    is_verified: AtomicBool,
    chooser: Mutex<Option<Chooser>>,
}

/// The extracts that wait for a layer's pass, or have been filled by it.
#[derive(Default)]
pub struct Harvests(Mutex<HashMap<(RegistryName, Digest), Weak<Extract>>>);

impl Extract {
    fn new(folder: &Path, chooser: Option<Chooser>) -> io::Result<Arc<Self>> {
        let (held, is_verified) = (Mutex::default(), chooser.is_none().into());
        Ok(Arc::new(Self { file: tempfile::tempfile_in(folder)?, held, is_verified, chooser: chooser.into() }))
    }

    /// Keeps the wanted ones among these bytes, which begin at `offset`.
    fn keep(&self, wanted: &RangeSet<u64>, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let own = offset..offset + bytes.len() as u64;
        for run in wanted.overlapping(&own).filter(|_| !own.is_empty()) {
            let run = run.start.max(own.start)..run.end.min(own.end);
            self.file.write_all_at(&bytes[(run.start - offset) as usize..(run.end - offset) as usize], run.start)?;
            self.held.lock().insert(run);
        }
        Ok(())
    }

    /// Appends bytes that have been extracted. This blocks.
    pub fn read(&self, bytes: Range<u64>, to: &mut Vec<u8>) -> Result<(), Error> {
        let length = to.len();
        to.resize(length + (bytes.end - bytes.start) as usize, 0);
        Ok(self.file.read_exact_at(&mut to[length..], bytes.start).map_err(store::Error::from)?)
    }

    pub(super) fn note_verified(&self) {
        self.is_verified.store(true, Relaxed);
    }
}

struct Harvester {
    extract: Arc<Extract>,
    chooser: Chooser,
    wanted: RangeSet<u64>,
}

impl ArchiveTap for Harvester {
    fn entry(&mut self, entry: &Entry) {
        self.wanted.extend((self.chooser)(entry).into_iter().filter(|run| !run.is_empty()));
    }

    fn bytes(&mut self, offset: u64, bytes: &[u8]) {
        // What cannot be kept now is inflated again later.
        let _ = self.extract.keep(&self.wanted, offset, bytes);
    }
}

impl Harvests {
    fn of(&self, registry: &RegistryName, layer: Digest) -> Option<Arc<Extract>> {
        self.0.lock().get(&(registry.clone(), layer))?.upgrade()
    }

    /// Returns the tap for a pass that is about to begin, and the extract that it fills.
    pub fn tap(&self, registry: &RegistryName, layer: Digest) -> Option<(Box<dyn ArchiveTap>, Arc<Extract>)> {
        let extract = self.of(registry, layer)?;
        let chooser = extract.chooser.lock().take()?;
        Some((Box::new(Harvester { extract: extract.clone(), chooser, wanted: RangeSet::new() }), extract))
    }
}

impl Indexer {
    /// Has the layer's pass keep what `chooser` wants. [`Indexer::extract`] finds that for as long as the result is held.
    pub fn harvest(&self, registry: &RegistryName, layer: Digest, chooser: Chooser) -> Option<Arc<Extract>> {
        let (extract, all) = (Extract::new(&self.folder, Some(chooser)).ok()?, &mut *self.harvests.0.lock());
        all.retain(|_, own| own.strong_count() > 0);
        all.entry((registry.clone(), layer)).or_insert(Arc::downgrade(&extract)).upgrade()
    }

    /// Returns an extract that has these bytes of the archive, and the number of spans that were inflated for it. Each of
    /// those has matched its digest.
    pub async fn extract(
        &self,
        remote: &Remote,
        layer: Digest,
        (span_size, uniform): (u64, &Built),
        wanted: &RangeSet<u64>,
    ) -> Result<(Arc<Extract>, usize), Error> {
        let registry = remote.registry();
        let extract = match self.harvests.of(registry, layer).filter(|own| own.is_verified.load(Relaxed)) {
            Some(harvested) => harvested,
            None => Extract::new(&self.folder, None).map_err(store::Error::from)?,
        };
        let held = extract.held.lock().clone();
        let missing = Arc::new(RangeSet::from_iter(wanted.iter().flat_map(|run| held.gaps(run))));
        if missing.is_empty() {
            return Ok((extract, 0));
        }
        let guide = self.find_or_make_guide(remote, (uniform.ztoc, uniform.ztoc_size), uniform.ztoc).await?;
        let outline = self.read_generated(registry, guide.outline).await?;
        let windows = match guide.windows {
            Some(windows) => self.read_generated(registry, windows).await?,
            None => Bytes::new(),
        };
        let map = in_background(move || SpanMap::new(&StoredZtoc::from_outline(&outline)?, span_size)).await?;
        let (map, places) = (Arc::new(map.ok_or(store::Error::Damaged)?), window_places(&windows));
        let blob = self.cache.find(remote, layer, Wanted::Size).await?;
        let blob = match uniform.copy {
            Some(copy) => blob.copy(copy, Wanted::Size).await?,
            None => blob,
        };

        let spans =
            Vec::from_iter((0..map.spans().len()).filter(|&nth| missing.overlaps(&map.spans()[nth].uncompressed)));
        let inflated = stream::iter(spans.clone()).map(|nth| {
            let window = places.get(nth).map(|own| windows.slice(own.start as usize..own.end as usize));
            let (blob, map, missing, extract) = (blob.clone(), map.clone(), missing.clone(), extract.clone());
            async move {
                let reader = blob.read(map.spans()[nth].compressed.clone(), Priority::Background);
                let pieces: Vec<Bytes> = reader.into_stream().try_collect().await?;
                let inflate = move || {
                    let (span, input) = (&map.spans()[nth], Bytes::from(pieces.concat()));
                    let end = missing.overlapping(&span.uncompressed).next_back().map_or(0, |last| last.end);
                    let input = span.digest.matches(&input).then_some(input).ok_or(store::Error::Damaged)?;
                    let (mut at, mut pieces) =
                        (span.uncompressed.start, span.inflate(&window.unwrap_or_default(), input));
                    while at < end.min(span.uncompressed.end) {
                        let piece = pieces.next().and_then(Result::ok).ok_or(store::Error::Damaged)?;
                        extract.keep(&missing, at, &piece)?;
                        at += piece.len() as u64;
                    }
                    Ok::<_, store::Error>(())
                };
                Ok::<_, Error>(in_background(inflate).await??)
            }
        });
        inflated.buffer_unordered((self.queue.cores + 1).min(MOST_AT_ONCE)).try_collect::<()>().await?;
        Ok((extract, spans.len()))
    }
}
