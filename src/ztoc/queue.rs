//! Orders the builds. Images that a node waits for go first, then the smallest image. Within an image the largest layer
//! goes first, since it decides when the image is done.

use std::{cmp::Reverse, collections::HashMap, num::NonZero, sync::Arc, thread, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::oneshot, time::Instant};

use crate::oci::{Descriptor, Digest};

/// An image stays urgent for this long after a node has asked for it. A waiting node asks again every 2 s.
const HURRY_LASTS: Duration = Duration::from_secs(10);
/// The most layers that may be queued. For an image that no node waits for, the limit is a quarter of this.
const MAX_QUEUED: usize = 8000;

pub struct Queue {
    /// The most builds at once: one for each core, from 2 to 8. There is an upper bound because each build holds about
    /// 10 MiB and six upstream connections.
    workers: usize,
    pub cores: usize,
    state: Mutex<QueueState>,
}

#[derive(Default)]
struct QueueState {
    running: usize,
    waiting: Vec<(QueuedLayer, oneshot::Sender<Worker>)>,
    /// For each layer, the images that want it and their sizes.
    wanted_by: HashMap<Digest, Vec<(Digest, u64)>>,
    hurried: HashMap<Digest, Instant>,
}

type QueuedLayer = (Digest, u64);

impl QueueState {
    fn can_wait(&self, image: &Digest) -> bool {
        self.hurried.get(image).is_none_or(|at| at.elapsed() > HURRY_LASTS)
    }

    /// Lower goes first.
    fn rank(&self, (layer, size): QueuedLayer) -> impl Ord + use<> {
        let images = self.wanted_by.get(&layer).into_iter().flatten();
        (images.map(|(image, size)| (self.can_wait(image), *size)).min().unwrap_or((true, u64::MAX)), Reverse(size))
    }
}

impl Queue {
    pub fn new() -> Arc<Self> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        Self::with_workers(cores.clamp(2, 8), cores)
    }

    fn with_workers(workers: usize, cores: usize) -> Arc<Self> {
        Arc::new(Self { workers, cores, state: Mutex::default() })
    }

    pub fn hurry(&self, image: Digest) {
        let hurried = &mut self.state.lock().hurried;
        if hurried.len() == hurried.capacity() {
            hurried.retain(|_, at| at.elapsed() <= HURRY_LASTS);
        }
        hurried.insert(image, Instant::now());
    }

    /// Ranks the layers by this image for as long as the result is held. Returns `None` if they would take more than
    /// half of the room that is left, so that images with many layers cannot shut out those with few.
    pub fn list(self: &Arc<Self>, image: Digest, layers: &[&Descriptor]) -> Option<Ranking> {
        let size = layers.iter().fold(0_u64, |sum, layer| sum.saturating_add(layer.size));
        let mut state = self.state.lock();
        let most = if state.can_wait(&image) { MAX_QUEUED / 4 } else { MAX_QUEUED };
        // Waiting builds count too, because a build goes on after its image has failed.
        let queued = state.wanted_by.len().max(state.waiting.len());
        if queued + 2 * layers.len() > most {
            return None;
        }
        layers.iter().for_each(|layer| state.wanted_by.entry(layer.digest).or_default().push((image, size)));
        Some(Ranking { queue: self.clone(), image, layers: layers.iter().map(|layer| layer.digest).collect() })
    }

    pub async fn turn(self: &Arc<Self>, digest: Digest, size: u64) -> BuildTurn {
        let mut turn = BuildTurn { queue: self.clone(), layer: (digest, size), worker: None };
        turn.make_way().await;
        turn
    }

    fn admit(self: &Arc<Self>) {
        loop {
            let mut state = self.state.lock();
            if state.running == self.workers {
                return;
            }
            let Some(best) = (0..state.waiting.len()).min_by_key(|&at| state.rank(state.waiting[at].0)) else { return };
            let (_, waiter) = state.waiting.remove(best);
            let others = state.running;
            state.running += 1;
            drop(state);
            let _ = waiter.send(Worker(self.clone(), others));
        }
    }
}

pub struct BuildTurn {
    queue: Arc<Queue>,
    layer: QueuedLayer,
    worker: Option<Worker>,
}

impl BuildTurn {
    /// The number of builds that were running when this one got its turn.
    pub fn others_running(&self) -> usize {
        self.worker.as_ref().map_or(0, |worker| worker.1)
    }

    /// The number of cores that this build may use now, with the cores divided evenly among the running builds.
    pub fn cores(&self) -> usize {
        self.queue.cores.div_ceil(self.queue.state.lock().running.max(1))
    }

    /// Lets builds of a better rank go first. Among equals this one stays ahead.
    pub async fn make_way(&mut self) {
        let (send, receive) = oneshot::channel();
        {
            let waiting = &mut self.queue.state.lock().waiting;
            waiting.insert(if self.worker.is_some() { 0 } else { waiting.len() }, (self.layer, send));
        }
        self.worker = None;
        self.queue.admit();
        self.worker = receive.await.ok();
    }
}

struct Worker(Arc<Queue>, usize);

impl Drop for Worker {
    fn drop(&mut self) {
        self.0.state.lock().running -= 1;
        self.0.admit();
    }
}

pub struct Ranking {
    queue: Arc<Queue>,
    image: Digest,
    layers: Vec<Digest>,
}

impl Drop for Ranking {
    fn drop(&mut self) {
        let wanted_by = &mut self.queue.state.lock().wanted_by;
        for layer in &self.layers {
            let Some(images) = wanted_by.get_mut(layer) else { continue };
            if let Some(at) = images.iter().position(|(image, _)| *image == self.image) {
                images.swap_remove(at);
            }
            if images.is_empty() {
                wanted_by.remove(layer);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn waited_for_images_go_first_then_small_images_then_large_layers() {
        let queue = Queue::with_workers(1, 1);
        let layer = |size: u64| Descriptor::new("", Digest::of(&size.to_le_bytes()), size);
        let images = [("huge", [9000, 8000]), ("small", [1, 2]), ("waited for", [30, 500]), ("medium", [100, 200])];
        let _listed = images.map(|(name, [a, b])| queue.list(Digest::of(name.as_bytes()), &[&layer(a), &layer(b)]));
        queue.hurry(Digest::of(b"waited for"));

        let order = Mutex::new(Vec::new());
        let mut running = queue.turn(layer(9000).digest, 9000).await;
        let others = join_all([8000, 1, 2, 30, 500, 100, 200].map(async |size| {
            let _turn = queue.turn(layer(size).digest, size).await;
            order.lock().push(size);
        }));
        tokio::join!(biased; others, async {
            running.make_way().await;
            order.lock().push(9000);
            drop(running);
        });
        assert_eq!(*order.lock(), [500, 30, 2, 1, 200, 100, 9000, 8000]);
    }

    #[test]
    fn images_of_many_layers_leave_room_for_those_of_few_and_for_those_that_nodes_wait_for() {
        let (queue, mut listed) = (Queue::with_workers(1, 1), Vec::new());
        let mut admits = |layers: usize, is_waited_for| {
            let named = |nth: usize| Digest::of(format!("{}/{nth}", listed.len()).as_bytes());
            let layers = Vec::from_iter((0..layers).map(|nth| Descriptor::new("", named(nth), 1)));
            let image = Digest::of(&listed.len().to_le_bytes());
            if is_waited_for {
                queue.hurry(image);
            }
            listed.push(queue.list(image, &Vec::from_iter(&layers)));
            listed[listed.len() - 1].is_some()
        };
        assert_eq!([1000, 1000, 10].map(|layers| admits(layers, false)), [true, false, true]);
        assert_eq!([1000; 6].map(|layers| admits(layers, true)), [true, true, true, true, true, false]);
        assert_eq!([false, true].map(|is_waited_for| admits(10, is_waited_for)), [false, true]);
    }
}
