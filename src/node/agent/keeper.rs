//! Has systemd hold the agent's sockets and FUSE connections, and takes them back when the agent starts again.
//!
//! Calls and reads then wait in the kernel while no agent runs. systemd lets go of a connection once its mount has ended.

use std::{
    collections::HashMap,
    os::fd::{AsFd, FromRawFd, OwnedFd},
};

use sd_notify::NotifyState::{FdName, FdStore, FdStoreRemove};
use tracing::warn;

use crate::node::{Doing, Error};

/// The descriptors that systemd has handed over, by name. It is told to forget those that are not taken.
pub struct Inherited(HashMap<String, OwnedFd>);

impl Inherited {
    /// Call this only once.
    #[expect(unsafe_code, reason = "a descriptor that is passed by its number has no other way to an owner")]
    pub fn take() -> Result<Self, Error> {
        let listed = sd_notify::listen_fds_with_names().doing("systemd's descriptors cannot be taken")?;
        // SAFETY: systemd has opened these for this process, and nothing else in it knows their numbers.
        Ok(Self(listed.map(|(number, name)| (name, unsafe { OwnedFd::from_raw_fd(number) })).collect()))
    }

    pub fn remove(&mut self, name: &str) -> Option<OwnedFd> {
        self.0.remove(name)
    }

    /// Returns the last agent's socket of this name, or else binds a new one.
    pub fn listener<L: From<OwnedFd> + AsFd>(
        &mut self,
        name: &str,
        bind: impl FnOnce() -> Result<L, Error>,
    ) -> Result<L, Error> {
        self.remove(name).map_or_else(|| bind().inspect(|socket| keep(name, socket)), |socket| Ok(socket.into()))
    }
}

impl Drop for Inherited {
    fn drop(&mut self) {
        self.0.keys().for_each(|name| forget(name));
    }
}

/// This does nothing unless systemd runs the agent.
pub fn keep(name: &str, descriptor: impl AsFd) {
    if let Err(error) = sd_notify::notify_with_fds(&[FdStore, FdName(name)], &[descriptor.as_fd()]) {
        warn!(name, %error, "systemd has not taken a descriptor, which a restart of the agent will therefore close");
    }
}

pub fn forget(name: &str) {
    let _ = sd_notify::notify(&[FdStoreRemove, FdName(name)]);
}
