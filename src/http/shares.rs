//! Something of which there is only so much, shared out by address. An address gets more only while it holds
//! less than is still free, so alone it can take half, and there is always some left for the next.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::IpAddr,
    sync::Arc,
};

use parking_lot::Mutex;

pub struct Shares {
    limit: usize,
    /// In all, and by each.
    held: Mutex<(usize, HashMap<IpAddr, usize>)>,
}

pub struct Share(Arc<Shares>, IpAddr);

impl Shares {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, held: Mutex::default() })
    }

    pub fn take(self: &Arc<Self>, address: IpAddr) -> Option<Share> {
        let (all, each) = &mut *self.held.lock();
        (each.get(&address).copied().unwrap_or(0) < self.limit - *all).then(|| {
            *all += 1;
            *each.entry(address).or_default() += 1;
            Share(self.clone(), address)
        })
    }

    /// From here on, work that nobody waits for is not begun.
    pub fn is_pressed(&self) -> bool {
        self.held.lock().0 > self.limit / 4
    }
}

impl Drop for Share {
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
        let shares = Shares::new(16);
        let take_all = |last| Vec::from_iter(std::iter::from_fn(|| shares.take([10, 0, 0, last].into())));
        let held = [1, 2, 3, 4, 5, 6].map(take_all);
        assert_eq!(held.each_ref().map(Vec::len), [8, 4, 2, 1, 1, 0]);
        drop(held);
        assert!(shares.held.lock().1.is_empty());
        assert_eq!(take_all(1).len(), 8);
    }
}
