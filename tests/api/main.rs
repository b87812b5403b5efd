//! The binary over HTTP, in front of the fake origin. These tests need no root and no other program.
#![allow(clippy::unwrap_used)]

mod admin;
mod background;
mod bounds;
mod bucket;
mod cache;
mod capacity;
mod check_config;
mod command;
mod faults;
mod fit;
mod foreign;
mod guards;
mod index;
mod layers;
mod leaks;
mod learning;
mod limits;
mod listener;
mod logins;
mod node_config;
mod nodes;
mod observe;
mod operate;
mod outage;
mod packs;
mod passthrough;
mod pull;
mod referrers;
mod status;
mod stored;
mod tags;
mod unsealed;
mod upstreams;
mod variants;
mod ways;
mod zstd;

use rig::{Origin, Proxy, files};

const BINARY: &str = env!("CARGO_BIN_EXE_soci-proxy");
const MIB: usize = 1 << 20;

fn proxy(origin: &Origin, more: &[&str]) -> Proxy {
    origin.launch(BINARY, more).start()
}

fn start(more: &[&str]) -> (Origin, Proxy) {
    let origin = Origin::start();
    let proxy = proxy(&origin, more);
    (origin, proxy)
}
