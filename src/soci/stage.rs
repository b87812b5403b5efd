//! A thread of a build that takes its items in order.

use std::{
    ops::ControlFlow,
    panic,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread::{self, JoinHandle},
};

use super::usage::Tally;

/// An item is up to 1.75 MiB of output, or one piece of a plain layer.
const QUEUED: usize = 2;

pub struct Stage<T, R> {
    feed: SyncSender<T>,
    thread: JoinHandle<R>,
}

impl<T: Send + 'static, R: Send + 'static> Stage<T, R> {
    pub fn start(time: Tally, work: impl FnOnce(Receiver<T>) -> R + Send + 'static) -> Self {
        let (feed, items) = sync_channel(QUEUED);
        let thread = thread::spawn(move || {
            let result = work(items);
            time.add_thread_time();
            result
        });
        Self { feed, thread }
    }

    /// Breaks if the work has ended early.
    pub fn push(&self, item: T) -> ControlFlow<()> {
        self.feed.send(item).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    }

    pub fn finish(self) -> R {
        drop(self.feed);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}
