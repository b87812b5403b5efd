//! The binary over HTTP, in front of the fake origin. These tests need no root and no other program.
#![allow(clippy::unwrap_used)]

mod admin;
mod cache;
mod check_config;
mod command;
mod faults;
mod index;
mod layers;
mod learning;
mod limits;
mod listener;
mod node_config;
mod observe;
mod outage;
mod passthrough;
mod pull;
mod referrers;
mod stored;
mod upstreams;
mod variants;
mod ways;

use rig::{Origin, Proxy, files};

const BINARY: &str = env!("CARGO_BIN_EXE_soci-proxy");
const MIB: usize = 1 << 20;

/// In front of `origin`, which is named `origin.test`. It indexes layers of 1 MiB and more.
fn proxy(origin: &Origin, more: &[&str]) -> Proxy {
    let upstream = format!("origin.test={}", origin.url());
    Proxy::start(BINARY, &[&["--upstream", &upstream, "--min-layer-size", "1MiB"], more].concat())
}

fn start(more: &[&str]) -> (Origin, Proxy) {
    let origin = Origin::start();
    let proxy = proxy(&origin, more);
    (origin, proxy)
}
