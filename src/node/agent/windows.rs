//! Holds a layer's list of windows, which is needed to inflate its spans. No mount waits for it.

use std::{
    fs::{self, File},
    ops::Range,
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
};

use bytes::Bytes;
use tokio::sync::OnceCell;

use super::sources::{Provenance, Sources};
use crate::{
    base::tasks::unblock,
    node::{Doing, Error},
    soci::{BlobRef, window_places},
};

pub const WINDOWS: &str = "windows";

pub struct WindowList {
    path: PathBuf,
    /// A plain archive has no list.
    blob: Option<BlobRef>,
    held: OnceCell<(Vec<Range<u64>>, HeldList)>,
}

enum HeldList {
    OnDisk(File),
    /// The disk has not taken it.
    InMemory(Bytes),
}

impl WindowList {
    pub fn new(path: PathBuf, blob: Option<BlobRef>) -> Self {
        Self { path, blob, held: OnceCell::new() }
    }

    /// Returns once the list is here: from an earlier agent's file, or else from the proxy.
    pub async fn load(&self, sources: &Arc<Sources>, from: &Provenance) -> Result<(), Error> {
        let Some(blob) = self.blob else { return Ok(()) };
        let load = async || {
            let (path, own) = (self.path.clone(), self.path.clone());
            let stored = unblock(move || fs::read(own).ok().filter(|list| blob.digest.matches(list))).await;
            let (is_stored, list) = match stored {
                Some(list) => (true, list.into()),
                None => (false, Box::pin(sources.fetch_generated(from, blob)).await?),
            };
            let keep = move || {
                let file = if is_stored { Ok(()) } else { fs::write(&path, &list) }.and_then(|()| File::open(&path));
                (window_places(&list), file.map_or(HeldList::InMemory(list), HeldList::OnDisk))
            };
            Ok::<_, Error>(unblock(keep).await)
        };
        self.held.get_or_try_init(load).await.map(drop)
    }

    /// Returns a span's entry in the list, which must have been loaded. This blocks.
    pub fn of(&self, span: usize) -> Result<Bytes, Error> {
        let Some((place, list)) = self.held.get().and_then(|(places, list)| Some((places.get(span)?, list))) else {
            return Ok(Bytes::new());
        };
        match list {
            HeldList::InMemory(list) => Ok(list.slice(place.start as usize..place.end as usize)),
            HeldList::OnDisk(file) => {
                let mut window = vec![0; (place.end - place.start) as usize];
                file.read_exact_at(&mut window, place.start).doing("cannot read a stored window")?;
                Ok(window.into())
            }
        }
    }
}
