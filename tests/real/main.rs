//! The proxy, judged by real programs. These tests need root and `tests/rig/install.sh`.
#![allow(clippy::unwrap_used)]

mod access;
mod awkward;
mod clients;
mod doctor;
mod ecr;
mod node;
mod reference;
mod site;
mod transparent;
mod variant;

use rig::{Network, Proxy};

const BINARY: &str = env!("CARGO_BIN_EXE_soci-proxy");

/// At `proxy.test:5000`, in front of one upstream named `origin.test`.
fn proxy(_: &Network, upstream: &str, more: &[&str]) -> Proxy {
    let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test={upstream}"));
    Proxy::start(BINARY, &[&["--listen", &listen, "--upstream", &upstream], more].concat())
}
