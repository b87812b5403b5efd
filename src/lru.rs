//! The in-memory caches that services keep beside the store.

use std::hash::Hash;

use moka::{
    policy::EvictionPolicy,
    sync::{Cache, CacheBuilder},
};

pub type Lru<K, V> = Cache<K, V>;

/// Starts a cache that drops what was used longest ago. moka's default policy may refuse a new entry, even one that a
/// whole fleet is about to ask for.
pub fn lru<K, V>(capacity: u64) -> CacheBuilder<K, V, Lru<K, V>>
where
    K: Eq + Hash + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    Cache::builder().max_capacity(capacity).eviction_policy(EvictionPolicy::lru())
}
