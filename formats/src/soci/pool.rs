//! The pool of helper threads for one build. The thread that submits work starts them, so they inherit its niceness.

use std::{
    collections::VecDeque,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc,
        mpsc::{Receiver, sync_channel},
    },
    thread::{self, JoinHandle},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::usage::Counter;

pub enum Promise<T> {
    Kept(T),
    Pending(Receiver<thread::Result<T>>),
}

impl<T> Promise<T> {
    /// Blocks until the value is ready. If the job panicked, the panic resumes on the calling thread.
    pub fn wait(self) -> T {
        match self {
            Self::Kept(value) => value,
            Self::Pending(result) => {
                result.recv().expect("a pool runs every job").unwrap_or_else(|cause| panic::resume_unwind(cause))
            }
        }
    }
}

pub enum PoolTurn {
    Next,
    Last,
}

/// A thread pool. Dropping it blocks until all submitted jobs have finished.
pub struct Pool {
    shared: Arc<(Mutex<PoolState>, Condvar)>,
    helpers: Vec<JoinHandle<()>>,
    time: Counter,
}

#[derive(Default)]
struct PoolState {
    next: VecDeque<Job>,
    last: VecDeque<Job>,
    running: usize,
    most_running: usize,
    closed: bool,
}

type Job = Box<dyn FnOnce() + Send>;

impl Pool {
    pub fn new(time: Counter) -> Self {
        Self { shared: Arc::default(), helpers: Vec::new(), time }
    }

    /// Queues `work`, and limits the pool to `threads` concurrent jobs from now on.
    pub fn run<T: Send + 'static>(
        &mut self,
        threads: usize,
        turn: PoolTurn,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Promise<T> {
        if self.helpers.len() < threads {
            let (shared, time) = (self.shared.clone(), self.time.clone());
            self.helpers.push(thread::spawn(move || {
                help(&shared.0, &shared.1);
                time.add_thread_time();
            }));
        }
        let (report, result) = sync_channel(1);
        let job = Box::new(move || drop(report.send(panic::catch_unwind(AssertUnwindSafe(work)))));
        let mut state = self.shared.0.lock();
        state.most_running = threads;
        match turn {
            PoolTurn::Next => state.next.push_back(job),
            PoolTurn::Last => state.last.push_back(job),
        }
        self.shared.1.notify_one();
        Promise::Pending(result)
    }
}

fn help(state: &Mutex<PoolState>, changed: &Condvar) {
    let mut state = state.lock();
    loop {
        if state.running < state.most_running
            && let Some(job) = state.next.pop_front().or_else(|| state.last.pop_front())
        {
            state.running += 1;
            MutexGuard::unlocked(&mut state, job);
            state.running -= 1;
        } else if state.closed {
            return;
        } else {
            changed.wait(&mut state);
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.0.lock().closed = true;
        self.shared.1.notify_all();
        self.helpers.drain(..).for_each(|helper| drop(helper.join()));
    }
}
