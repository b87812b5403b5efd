#![allow(unsafe_code)]

use std::{
    process::Command,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::output;

/// A network namespace for the calling thread and all that it starts. Nothing outside can be reached
/// from it, and every port is free.
pub struct Network {
    links: AtomicU8,
}

impl Network {
    /// Where the test's servers listen. Nodes know it by each of [`Network::NAMES`].
    pub const HOST: &str = "10.77.0.1";
    /// For a server that needs another's port.
    pub const SECOND_HOST: &str = "10.77.0.2";
    pub const NAMES: [&str; 2] = ["proxy.test:5000", "origin.test:5002"];

    pub fn enter() -> Self {
        assert!(rustix::process::geteuid().is_root(), "this test needs root, to make namespaces and mounts");
        // SAFETY: only unsharing the table of file descriptors is unsound, and that is not asked for.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("a network namespace");
        ip(Command::new("ip"), "link set lo up");
        for host in [Self::HOST, Self::SECOND_HOST] {
            ip(Command::new("ip"), &format!("address add {host}/32 dev lo"));
        }
        Self { links: AtomicU8::new(0) }
    }

    /// Gives the calling thread a mount namespace too, so that what it mounts goes with it however it ends.
    pub(crate) fn own_mounts(&self) {
        // SAFETY: as in `enter`.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("a mount namespace");
        output(Command::new("mount").args(["--make-rprivate", "/"]));
    }

    /// Gives the network namespace of process `pid` an `eth0` that leads here.
    pub(crate) fn connect(&self, pid: u32, ip_inside: impl Fn() -> Command) {
        let link = self.links.fetch_add(1, Relaxed) + 1;
        ip(Command::new("ip"), &format!("link add node{link} type veth peer name eth0 netns {pid}"));
        ip(Command::new("ip"), &format!("address add 10.77.{link}.1/30 dev node{link}"));
        ip(Command::new("ip"), &format!("link set node{link} up"));
        ip(ip_inside(), "link set lo up");
        ip(ip_inside(), &format!("address add 10.77.{link}.2/30 dev eth0"));
        ip(ip_inside(), "link set eth0 up");
        ip(ip_inside(), &format!("route add 10.77.0.0/24 via 10.77.{link}.1"));
    }
}

pub(crate) fn ip(mut ip: Command, arguments: &str) {
    output(ip.args(arguments.split(' ')));
}
