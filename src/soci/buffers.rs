//! Large buffers that are used again and again. Freed ones would linger in the allocator, since another thread
//! frees them than made them, and fresh pages cost more than filling them does.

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

/// A buffer as its last user left it, or an empty one. It goes back when it is dropped.
pub struct Lease<T>(Vec<T>, Sender<Vec<T>>);

impl<T> Buffers<T> {
    pub fn new() -> Self {
        let (give_back, spare) = channel();
        Self { give_back, spare, count: 0 }
    }

    pub fn lease(&mut self) -> Lease<T> {
        self.lease_one_of(usize::MAX)
    }

    /// Waits while `most` are out.
    pub fn lease_one_of(&mut self, most: usize) -> Lease<T> {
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
        Lease(buffer, self.give_back.clone())
    }

    /// Frees those that are not in use.
    pub fn shrink(&mut self) {
        self.count -= self.spare.try_iter().count();
    }
}

impl<T> Deref for Lease<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> DerefMut for Lease<T> {
    fn deref_mut(&mut self) -> &mut Vec<T> {
        &mut self.0
    }
}

impl<T> AsRef<[T]> for Lease<T> {
    fn as_ref(&self) -> &[T] {
        &self.0
    }
}

impl<T> Drop for Lease<T> {
    fn drop(&mut self) {
        let _ = self.1.send(mem::take(&mut self.0));
    }
}
