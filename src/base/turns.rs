//! Queues work by a key, such as a client's address or a record's name, so that much work under one key delays only
//! itself.
//!
//! A caller waits for its turn in its own future. If it is dropped, it leaves the queue, and its work never starts.

use std::{
    collections::HashMap,
    hash::Hash,
    net::IpAddr,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub struct Turns<K = IpAddr> {
    at_once: usize,
    queues: Mutex<HashMap<K, Weak<Semaphore>>>,
}

pub type Turn = OwnedSemaphorePermit;

impl<K: Eq + Hash> Turns<K> {
    /// Each key may hold `at_once` turns.
    pub fn new(at_once: usize) -> Self {
        Self { at_once, queues: Mutex::default() }
    }

    pub async fn wait(&self, key: K) -> Turn {
        self.queue_of(key).acquire_owned().await.expect("a queue is never closed")
    }

    fn queue_of(&self, key: K) -> Arc<Semaphore> {
        let mut queues = self.queues.lock();
        if queues.len() == queues.capacity() {
            queues.retain(|_, queue| queue.strong_count() > 0);
        }
        let queue = queues.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| Semaphore::new(self.at_once).into());
        queues.insert(key, Arc::downgrade(&queue));
        queue
    }
}
