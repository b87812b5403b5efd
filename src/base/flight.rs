//! Runs a piece of work once for all the callers that want it at the same time.

use std::{collections::HashMap, hash::Hash, sync::Arc};

use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;

use crate::base::tasks;

pub type Flight<V> = Shared<BoxFuture<'static, V>>;

/// Each flight is its own task, so it finishes even if every caller leaves. Results are not kept.
pub struct Flights<K, V>(Arc<Mutex<HashMap<K, Flight<V>>>>);

impl<K, V> Default for Flights<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Clone + Eq + Hash + Send + 'static, V: Clone + Send + Sync + 'static> Flights<K, V> {
    /// Joins the flight for `key`, which runs `work` if none was under way.
    pub fn join(&self, key: K, work: impl Future<Output = V> + Send + 'static) -> Flight<V> {
        self.join_boxed(key, work.boxed())
    }

    /// This is compiled once for each type of key and value, and not again for each kind of work.
    fn join_boxed(&self, key: K, work: BoxFuture<'static, V>) -> Flight<V> {
        let (send, receive) = tokio::sync::oneshot::channel();
        let flight = receive.map(|result| result.expect("shared work panicked")).boxed().shared();
        {
            let mut flights = self.0.lock();
            if let Some(running) = flights.get(&key) {
                return running.clone();
            }
            flights.insert(key.clone(), flight.clone());
        }
        let landing = Landing { flights: self.0.clone(), key };
        tasks::start_job(
            "shared work",
            tasks::in_this_trace(async move {
                let result = work.await;
                // The flight is removed before its result is sent, so that a caller who tries again starts a new one.
                drop(landing);
                let _ = send.send(result);
            }),
        );
        flight
    }
}

struct Landing<K: Eq + Hash, V> {
    flights: Arc<Mutex<HashMap<K, Flight<V>>>>,
    key: K,
}

impl<K: Eq + Hash, V> Drop for Landing<K, V> {
    fn drop(&mut self) {
        self.flights.lock().remove(&self.key);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn work_outlives_its_first_caller_and_is_shared_only_while_it_runs() {
        let flights = Flights::default();
        drop(flights.join("key", tokio::time::sleep(Duration::from_secs(1)).map(|()| 1)));
        assert_eq!(flights.join("key", async { 2 }).await, 1);
        assert_eq!(flights.join("key", async { 3 }).await, 3);
    }
}
