//! One stage of a build's pipeline: a thread that processes the items from a bounded queue in order.

use std::{
    ops::ControlFlow,
    panic,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread::{self, JoinHandle},
};

use super::usage::Counter;

/// The capacity of the queue. An item is up to 1.75 MiB of inflated output, or one piece of an uncompressed layer.
const QUEUED: usize = 2;

pub struct Stage<T, R> {
    feed: SyncSender<T>,
    thread: JoinHandle<R>,
}

impl<T: Send + 'static, R: Send + 'static> Stage<T, R> {
    pub fn start(time: Counter, work: impl FnOnce(Receiver<T>) -> R + Send + 'static) -> Self {
        let (feed, items) = sync_channel(QUEUED);
        let thread = thread::spawn(move || {
            let result = work(items);
            time.add_thread_time();
            result
        });
        Self { feed, thread }
    }

    /// Queues an item. Returns `Break` if the stage's thread has stopped early.
    pub fn push(&self, item: T) -> ControlFlow<()> {
        self.feed.send(item).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    }

    pub fn finish(self) -> R {
        drop(self.feed);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}
