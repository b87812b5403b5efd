//! Streams the start packs of an image's layers into the page cache, in the order in which earlier starts read them.
//!
//! A pushed page hides whether the container reads it. So one page of a piece is withheld, and a read of that page stands for
//! the piece. It earns the stream more credit, and keeps the piece in the profile.

use std::{
    hash::{BuildHasher, RandomState},
    ops::Range,
    path::PathBuf,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::{sync::mpsc, time::timeout};

use super::{
    ahead::{CORES, pages_in},
    layer::Layer,
    pack::PackMap,
    pusher,
    start::Start,
};
use crate::{
    base::tasks::{start_job, unblock},
    soci::FileTree,
};

/// The stream ends when it has waited this long for credit, or for a layer's mount.
const PATIENCE: Duration = Duration::from_secs(300);
/// In a start that is not reported, only pieces of this size have a page withheld. They hold most of the bytes.
const SMALLEST_WATCHED: u64 = 128 << 10;

struct PackedLayer {
    layer: Weak<Layer>,
    map: Arc<PackMap>,
    /// The regular files in the order of the archive. They are listed when the first frame is pushed.
    files: Option<Vec<u32>>,
}

pub async fn stream_packs(start: Arc<Start>, layers: Vec<Arc<Layer>>) {
    let packed = layers.into_iter().filter_map(|layer| {
        Some(PackedLayer { map: layer.pack()?.map.clone(), layer: Arc::downgrade(&layer), files: None })
    });
    let mut packed = Vec::from_iter(packed);
    let of_layer = |(own, PackedLayer { layer, map, .. }): (usize, &PackedLayer)| {
        let frames = map.pack.frames.iter().enumerate();
        Vec::from_iter(frames.map(|(nth, frame)| ((frame.at, own, nth), frame.size(), layer.clone())))
    };
    let mut frames = Vec::from_iter(packed.iter().enumerate().flat_map(of_layer));
    frames.sort_by_key(|(place, ..)| *place);
    let last = frames.iter().map(|((at, ..), ..)| *at).rfind(|&at| at < u32::MAX);
    start.expect(Duration::from_millis(last.unwrap_or(0).into()));

    // Frames are fetched while their layers are still being mounted.
    let (fetched, mut to_push) = mpsc::unbounded_channel();
    let paid = stream::iter(frames).then({
        let start = start.clone();
        move |(place, size, layer)| {
            let start = start.clone();
            Box::pin(async move { timeout(PATIENCE, start.spend(size)).await.ok().map(|()| (place, layer)) })
        }
    });
    let fetches = paid.take_while(|paid| std::future::ready(paid.is_some())).flat_map(stream::iter).map(
        |((_, own, nth), layer)| {
            start_job("the fetch of a frame", async move { fetch(layer.upgrade()?, nth).await.map(|()| (own, nth)) })
        },
    );
    let fetch_all = fetches.buffered((4 * *CORES).clamp(8, 64)).for_each(move |frame| {
        frame.ok().flatten().flatten().map(|frame| fetched.send(frame));
        std::future::ready(())
    });
    let push_all = async {
        while let Some((own, nth)) = to_push.recv().await {
            push(&start, &mut packed[own], nth).await;
        }
    };
    tokio::join!(fetch_all, push_all);
}

/// Returns `Some` if the frame is to be pushed. One that is in no part only has its spans fetched. Its file is a large one,
/// and is pushed just ahead of its reader, so that it takes no more memory than on a local disk.
async fn fetch(layer: Arc<Layer>, nth: usize) -> Option<()> {
    let pack = layer.pack().filter(|_| layer.is_unfinished())?;
    layer.pace.note_activity();
    let frame = &pack.map.pack.frames[nth];
    if frame.stored.is_some() {
        return pack.store(nth).await.then_some(());
    }
    let spans = layer.spans()?;
    join_all(frame.ranges().map(|run| spans.fetch_ahead(run))).await;
    None
}

async fn push(start: &Start, PackedLayer { layer, map, files }: &mut PackedLayer, frame: usize) -> Option<()> {
    let mut mounted = layer.upgrade()?.mounted_at.subscribe();
    let place: PathBuf = timeout(PATIENCE, mounted.wait_for(Option::is_some)).await.ok()?.ok()?.clone()?;
    let layer = layer.upgrade()?;
    let (tree, own) = (layer.loaded_tree()?, layer.clone());
    if files.is_none() {
        *files = unblock(move || own.loaded_tree().map(in_archive_order)).await;
    }
    let (files, data) = (files.as_ref()?, |file: &u32| tree.files()[*file as usize].data());
    let overlapping = |run: Range<u64>| {
        files[files.partition_point(|file| data(file).end <= run.start)..]
            .iter()
            .take_while(move |file| data(file).start < run.end)
    };
    let mut own = Vec::from_iter(map.pack.frames[frame].ranges().flat_map(overlapping).copied());
    own.dedup();
    for file in own {
        let mut pages = pages_in(&map.piece(frame, &data(&file)), &data(&file));
        let size: u64 = pages.iter().map(|run| run.end - run.start).sum();
        if size > 0 && (start.is_reported || size >= SMALLEST_WATCHED) && !map.hit.lock().contains(&(frame, file)) {
            withhold(&mut pages, RandomState::new().hash_one(file) % size);
        }
        // Even with no pages, this has the kernel look the file up before the container does.
        pusher::push(&layer.path_at(&place, file)?, &pages).await;
    }
    map.pushed[frame].store(true, Relaxed);
    Some(())
}

fn in_archive_order(tree: &FileTree) -> Vec<u32> {
    let mut files =
        Vec::from_iter((0..).zip(tree.files()).filter(|(_, file)| !file.data().is_empty()).map(|own| own.0));
    files.sort_unstable_by_key(|&file| tree.files()[file as usize].data().start);
    files
}

/// Takes out the page that holds the `nth` of these bytes. Each start picks another, so that a piece of which much is no
/// longer read leaves the profile in the end, and is then learnt afresh.
fn withhold(pages: &mut Vec<Range<u64>>, mut nth: u64) {
    let page = rustix::param::page_size() as u64;
    let is_it = |run: &Range<u64>| nth.checked_sub(run.end - run.start).map(|left| nth = left).is_none();
    if let Some(at) = pages.iter().position(is_it) {
        let (run, start) = (pages[at].clone(), pages[at].start + nth / page * page);
        pages.splice(at..=at, [run.start..start, start + page..run.end].into_iter().filter(|own| !own.is_empty()));
    }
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
