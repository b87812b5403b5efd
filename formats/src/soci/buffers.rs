//! A pool of large, reusable buffers. Freed buffers would linger in the allocator, because one thread allocates them
//! and another frees them. Getting fresh pages from the kernel also costs more than filling them.

use std::{
    mem,
    ops::{Deref, DerefMut},
    sync::mpsc::{Receiver, Sender, channel},
};

pub struct Buffers<T> {
    give_back: Sender<Vec<T>>,
    spare: Receiver<Vec<T>>,
    count: usize,
}

/// A buffer on loan from the pool, to which it returns when dropped. It is either empty or still holds what its last
/// user wrote.
pub struct Loan<T>(Vec<T>, Sender<Vec<T>>);

impl<T> Buffers<T> {
    pub fn new() -> Self {
        let (give_back, spare) = channel();
        Self { give_back, spare, count: 0 }
    }

    pub fn lease(&mut self) -> Loan<T> {
        self.lease_one_of(usize::MAX)
    }

    /// Leases a buffer. If `most` buffers are already on loan, this blocks until one is returned.
    pub fn lease_one_of(&mut self, most: usize) -> Loan<T> {
        if self.count > most {
            self.shrink();
        }
        let buffer = match self.spare.try_recv() {
            Ok(buffer) => buffer,
            Err(_) if self.count >= most => self.spare.recv().expect("this holds a sender"),
            Err(_) => {
                self.count += 1;
                Vec::new()
            }
        };
        Loan(buffer, self.give_back.clone())
    }

    /// Frees the buffers that are not on loan.
    pub fn shrink(&mut self) {
        self.count -= self.spare.try_iter().count();
    }
}

impl<T> Deref for Loan<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Loan<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> AsRef<[T]> for Loan<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

impl<T> Drop for Loan<T> {
    fn drop(&mut self) {
        let _ = self.1.send(mem::take(&mut self.0));
    }
}
