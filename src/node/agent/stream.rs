//! Streams the start packs of an image's layers into the page cache, in the order in which earlier starts read them.
//!
//! A pushed page hides whether the container reads it. So one page of a piece is withheld, and a read of that page stands for
//! the piece. It earns the stream more credit, and keeps the piece in the profile.

use std::{
    collections::VecDeque,
    future::ready,
    hash::{BuildHasher, RandomState},
    ops::Range,
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use tokio::time::timeout;

use super::{ahead::pages_in, guess::CORES, layer::Layer, pack::PackStore, pusher, start::Start};
use crate::base::tasks::start_job;

/// The stream ends when it has waited this long for credit, or for a layer's mount.
const PATIENCE: Duration = Duration::from_secs(300);
/// In a start that is not reported, only pieces of this size have a page withheld. They hold most of the bytes.
const SMALLEST_WATCHED: u64 = 128 << 10;

/// The helper is given no more than this many frames that it has not begun. A frame whose pages the kernel has already is
/// never begun, and is waited for only briefly.
const FRAMES_QUEUED: usize = 2;
const BEGINS_WITHIN: Duration = Duration::from_millis(20);

pub async fn stream_packs(start: Arc<Start>, layers: Vec<Arc<Layer>>) {
    let of_layer = |layer: Arc<Layer>| {
        let frames = layer.pack_map.get().into_iter().flat_map(|map| map.pack.frames.iter().enumerate());
        Vec::from_iter(frames.map(|(nth, frame)| (frame.at, frame.size(), Arc::downgrade(&layer), nth)))
    };
    let mut frames = Vec::from_iter(layers.into_iter().flat_map(of_layer));
    frames.sort_by_key(|(at, ..)| *at);
    let last = frames.iter().map(|(at, ..)| *at).rfind(|&at| at < u32::MAX);
    start.expect(Duration::from_millis(last.unwrap_or(0).into()));

    let paid = stream::iter(frames).then(move |(_, size, layer, nth)| {
        let start = start.clone();
        async move { timeout(PATIENCE, start.spend(size)).await.ok().map(|()| (layer, nth)) }
    });
    let paid = paid.take_while(|paid| ready(paid.is_some())).flat_map(stream::iter);
    let fetches = paid.map(|(layer, nth)| start_job("the fetch of a frame", fetch(layer, nth)));
    let (mut fetched, mut queued) = (pin!(fetches.buffered((2 * *CORES).clamp(6, 24))), VecDeque::new());
    while let Some(frame) = fetched.next().await {
        let Some((layer, nth, content)) = frame.ok().flatten().flatten() else { continue };
        queued.extend(push(&layer, nth, content).await.map(|pack| (Arc::downgrade(&pack), nth)));
        if queued.len() > FRAMES_QUEUED
            && let Some((pack, nth)) = queued.pop_front().and_then(|(pack, nth)| Some((pack.upgrade()?, nth)))
        {
            let _ = timeout(BEGINS_WITHIN, pack.until_read(nth)).await;
        }
    }
}

/// Returns the frame if it is to be pushed. One that is in no part only has its spans fetched. Its file is a large one, and
/// is pushed just ahead of its reader, so that it takes no more memory than on a local disk.
async fn fetch(weak: Weak<Layer>, nth: usize) -> Option<(Weak<Layer>, usize, Bytes)> {
    let layer = weak.upgrade().filter(|layer| layer.is_unfinished())?;
    layer.pace.note_activity();
    let (pack, spans) = layer.pack().zip(layer.spans())?;
    if pack.map.frame(nth).stored.is_some() {
        return Some((weak, nth, pack.decode(nth).await?));
    }
    join_all(pack.map.frame(nth).ranges().map(|run| spans.fetch_ahead(run))).await;
    None
}

async fn push(layer: &Weak<Layer>, frame: usize, content: Bytes) -> Option<Arc<PackStore>> {
    let mut mounted = layer.upgrade()?.mounted_at.subscribe();
    let place = timeout(PATIENCE, mounted.wait_for(Option::is_some)).await.ok()?.ok()?.clone()?;
    let layer = layer.upgrade()?;
    let (tree, pack, mut withheld) = (layer.loaded_tree()?, layer.pack()?, Vec::new());
    let pieces = Vec::from_iter(pack.map.files_in(frame).iter().map(|&file| {
        let data = tree.files()[file as usize].data();
        let mut pages = pages_in(&pack.map.piece(frame, &data), &data);
        let size: u64 = pages.iter().map(|run| run.end - run.start).sum();
        if (layer.start.is_reported || size >= SMALLEST_WATCHED) && !pack.map.hit.lock().contains(&(frame, file)) {
            let page = withhold(&mut pages, RandomState::new().hash_one(file) % size.max(1));
            withheld.extend(page.map(|page| data.start + page.start..data.start + page.end));
        }
        (file, pages)
    }));
    pack.hold(frame, content, &withheld);
    pack.map.pushed[frame].store(true, Relaxed);
    for (file, pages) in pieces {
        // Even with no pages, this has the kernel look the file up before the container does.
        pusher::push(&layer.path_at(&place, file)?, &pages).await;
    }
    Some(pack)
}

/// Takes out the page that holds the `nth` of these bytes. Each start picks another, so that a piece of which much is no
/// longer read leaves the profile in the end, and is then learnt afresh.
fn withhold(pages: &mut Vec<Range<u64>>, mut nth: u64) -> Option<Range<u64>> {
    let size = rustix::param::page_size() as u64;
    let at = pages.iter().position(|run| nth.checked_sub(run.end - run.start).map(|left| nth = left).is_none())?;
    let (run, start) = (pages[at].clone(), pages[at].start + nth / size * size);
    pages.splice(at..=at, [run.start..start, start + size..run.end].into_iter().filter(|own| !own.is_empty()));
    Some(start..run.end.min(start + size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_one_page_is_withheld() {
        let page = rustix::param::page_size() as u64;
        let left = [0, page + 9, 3 * page + 1].map(|nth| {
            let mut pages = vec![0..3 * page, 8 * page..8 * page + 5];
            withhold(&mut pages, nth);
            Vec::from_iter(pages.into_iter().flat_map(|run| run.start / page..run.end.div_ceil(page)))
        });
        assert_eq!(left, [[1, 2, 8], [0, 2, 8], [0, 1, 2]]);
    }
}
