//! The in-memory caches that services keep beside the store.
//!
//! Each is the `lru` crate's list behind a lock, which is held only to look up, link or unlink an entry. A concurrent
//! cache such as moka would be compiled again for each of the dozens of key and value types, and make up a third of
//! this crate's code.

use std::{
    hash::{Hash, RandomState},
    sync::Arc,
    time::Duration,
};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

/// Drops what was used longest ago, to stay within its capacity. Its clones share their entries.
#[derive(Clone)]
pub struct Lru<K, V> {
    shelf: Arc<Mutex<LruShelf<K, V>>>,
    capacity: u64,
    weigh: fn(&V) -> u32,
    lifetime: Option<Duration>,
    /// Whether an entry's lifetime begins again each time that it is used.
    renews: bool,
}

struct LruShelf<K, V> {
    entries: LruCache<K, LruEntry<V>, RandomState>,
    weight: u64,
}

struct LruEntry<V> {
    value: V,
    weight: u64,
    expires: Option<Instant>,
}

impl<V> LruEntry<V> {
    fn is_live(&self) -> bool {
        self.expires.is_none_or(|at| Instant::now() < at)
    }
}

impl<K: Eq + Hash, V: Clone> Lru<K, V> {
    /// The capacity is a number of entries, unless there is a weigher.
    pub fn new(capacity: u64) -> Self {
        let shelf = LruShelf { entries: LruCache::unbounded_with_hasher(RandomState::new()), weight: 0 };
        Self { shelf: Arc::new(shelf.into()), capacity, weigh: |_| 1, lifetime: None, renews: false }
    }

    pub fn weigher(self, weigh: fn(&V) -> u32) -> Self {
        Self { weigh, ..self }
    }

    pub fn time_to_live(self, lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), ..self }
    }

    pub fn time_to_idle(self, lifetime: Duration) -> Self {
        Self { lifetime: Some(lifetime), renews: true, ..self }
    }

    /// Returns the weight of the entries, and the capacity.
    pub fn size(&self) -> (u64, u64) {
        (self.shelf.lock().weight, self.capacity)
    }

    pub fn get(&self, key: &K) -> Option<V> {
        let mut shelf = self.shelf.lock();
        let entry = shelf.entries.get_mut(key).filter(|entry| entry.is_live())?;
        if self.renews {
            entry.expires = self.expiry();
        }
        Some(entry.value.clone())
    }

    /// This does not count as a use of the entry.
    pub fn contains_key(&self, key: &K) -> bool {
        self.shelf.lock().entries.peek(key).is_some_and(LruEntry::is_live)
    }

    /// Returns the values that were evicted to make room.
    pub fn insert_evicting(&self, key: K, value: V) -> Vec<V> {
        self.insert_unless(key, value, |_| false).unwrap_or_default()
    }

    pub fn insert(&self, key: K, value: V) {
        self.insert_evicting(key, value);
    }

    /// Inserts the value, unless `stays` is true of the one that is there. The error is then that value.
    pub fn insert_unless(&self, key: K, value: V, stays: impl FnOnce(&V) -> bool) -> Result<Vec<V>, V> {
        let entry = LruEntry { weight: (self.weigh)(&value).into(), value, expires: self.expiry() };
        // Whatever leaves the shelf is dropped after the lock has been released.
        let (_replaced, mut evicted, mut shelf);
        (evicted, shelf) = (Vec::new(), self.shelf.lock());
        if let Some(present) = shelf.entries.get(&key).filter(|present| present.is_live() && stays(&present.value)) {
            return Err(present.value.clone());
        }
        _replaced = shelf.take(&key);
        if entry.weight <= self.capacity {
            shelf.weight += entry.weight;
            shelf.entries.put(key, entry);
        }
        while shelf.entries.peek_lru().is_some_and(|(_, oldest)| shelf.weight > self.capacity || !oldest.is_live())
            && let Some((_, oldest)) = shelf.entries.pop_lru()
        {
            shelf.weight -= oldest.weight;
            evicted.push(oldest.value);
        }
        Ok(evicted)
    }

    /// Returns the entry, which `make` gives if there is none. If two callers race, both get the first one's value.
    pub fn get_with(&self, key: K, make: impl FnOnce() -> V) -> V {
        self.get(&key).unwrap_or_else(|| {
            let value = make();
            self.insert_unless(key, value.clone(), |_| true).err().unwrap_or(value)
        })
    }

    pub fn remove(&self, key: &K) -> Option<V> {
        let removed = self.shelf.lock().take(key);
        removed.filter(LruEntry::is_live).map(|entry| entry.value)
    }

    fn expiry(&self) -> Option<Instant> {
        self.lifetime.map(|lifetime| Instant::now() + lifetime)
    }
}

impl<K: Eq + Hash> Lru<K, ()> {
    /// Adds the key, and returns whether it was absent.
    pub fn add(&self, key: K) -> bool {
        self.insert_unless(key, (), |()| true).is_ok()
    }
}

impl<K: Eq + Hash, V> LruShelf<K, V> {
    fn take(&mut self, key: &K) -> Option<LruEntry<V>> {
        self.entries.pop(key).inspect(|entry| self.weight -= entry.weight)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[test]
    fn what_was_used_longest_ago_makes_room_and_what_can_never_fit_evicts_nothing() {
        let cache = Lru::new(10).weigher(|&weight| weight);
        [('a', 4), ('b', 3), ('c', 2), ('c', 3)].into_iter().for_each(|(key, weight)| cache.insert(key, weight));
        assert_eq!((cache.get(&'a'), cache.contains_key(&'b'), cache.size()), (Some(4), true, (10, 10)));
        assert_eq!([('d', 2), ('c', 11)].map(|(key, weight)| cache.insert_evicting(key, weight)), [vec![3], vec![]]);
        assert_eq!(['a', 'b', 'c', 'd'].map(|key| cache.get(&key)), [Some(4), None, None, Some(2)]);
        assert_eq!((cache.remove(&'a'), cache.get_with('d', || 1), cache.size()), (Some(4), 2, (2, 10)));
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_idle_time_is_renewed_by_use_and_expired_entries_give_their_room_back() {
        let second = Duration::from_secs(1);
        for (cache, lives_on) in
            [(Lru::new(9).time_to_live(3 * second), false), (Lru::new(9).time_to_idle(3 * second), true)]
        {
            assert_eq!(['a', 'b', 'a'].map(|key| cache.add(key)), [true, true, false]);
            advance(2 * second).await;
            assert_eq!(cache.get(&'a'), Some(()));
            advance(2 * second).await;
            assert_eq!([cache.contains_key(&'a'), cache.add('b')], [lives_on, true]);
            assert_eq!(cache.size().0, 1 + u64::from(lives_on));
        }
    }
}
