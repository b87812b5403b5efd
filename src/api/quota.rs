//! Limits how many of something are held at once, in all and by each address.
//!
//! An address gets a permit only while it holds fewer than are still free. One address alone can therefore take half of
//! them, and some are always left for the next.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
    sync::Arc,
};

use parking_lot::Mutex;

pub struct Quota {
    limit: usize,
    /// The permits that are held in all, and those that each address holds.
    held: Mutex<(usize, HashMap<IpAddr, usize>)>,
}

pub struct Permit(Arc<Quota>, IpAddr);

impl Quota {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, address: IpAddr) -> Option<Permit> {
        let (all, each) = &mut *self.held.lock();
        (each.get(&address).copied().unwrap_or(0) < self.limit - *all).then(|| {
            *all += 1;
            *each.entry(address).or_default() += 1;
            Permit(self.clone(), address)
        })
    }
}

impl Permit {
    /// Whether over a quarter of all permits are held. Work that nobody waits for is then not started.
    pub fn is_under_load(&self) -> bool {
        self.0.held.lock().0 > self.0.limit / 4
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let (all, each) = &mut *self.0.held.lock();
        *all -= 1;
        if let Entry::Occupied(mut own) = each.entry(self.1) {
            *own.get_mut() -= 1;
            if *own.get() == 0 {
                own.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_address_leaves_half_of_the_rest() {
        let quota = Quota::new(16);
        let take_all = |last| Vec::from_iter(std::iter::from_fn(|| quota.take([10, 0, 0, last].into())));
        let held = [1, 2, 3, 4, 5, 6].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [8, 4, 2, 1, 1, 0]);
        drop(held);
        assert!(quota.held.lock().1.is_empty());
        assert_eq!(take_all(1).len(), 8);
    }
}
