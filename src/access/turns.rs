//! Queues costly checks of credentials by the client's address, so that a flood from one address delays mainly itself.
//!
//! A request waits for its turn in its own future. If its client hangs up, the request leaves the queue, and its check
//! never starts.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Turns {
    at_once: usize,
    queues: Mutex<HashMap<IpAddr, Weak<Semaphore>>>,
}

pub type Turn = OwnedSemaphorePermit;

impl Turns {
    /// Each address may hold `at_once` turns.
    pub fn new(at_once: usize) -> Self {
        Self { at_once, queues: Mutex::default() }
    }

    pub async fn wait(&self, address: IpAddr) -> Turn {
        self.queue_of(address).acquire_owned().await.expect("a queue is never closed")
    }

    fn queue_of(&self, address: IpAddr) -> Arc<Semaphore> {
        let mut queues = self.queues.lock();
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = queues.get(&address).and_then(Weak::upgrade).unwrap_or_else(|| Semaphore::new(self.at_once).into());
        queues.insert(address, Arc::downgrade(&queue));
        queue
    }
}
