//! The proxy, judged by real programs. These tests need root and `tests/rig/install.sh`.
#![allow(clippy::unwrap_used)]

mod access;
mod agent;
mod awkward;
mod bucket;
mod clients;
mod deploy;
mod dialects;
mod doctor;
mod ecr;
mod events;
mod files;
mod foreign;
mod full_pulls;
mod learning;
mod monitoring;
mod node;
mod packs;
mod page;
mod publish;
mod redirect;
mod reference;
mod region;
mod repack;
mod site;
mod storm;
mod survival;
mod transparent;
mod variant;
mod zstd;

use rig::{Network, Proxy};

const BINARY: &str = env!("CARGO_BIN_EXE_soci-proxy");

/// At `proxy.test:5000`, in front of one upstream named `origin.test`.
fn proxy(_: &Network, upstream: &str, more: &[&str]) -> Proxy {
    let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test={upstream}"));
    Proxy::start(BINARY, &[&["--listen", &listen, "--upstream", &upstream], more].concat())
}

fn launch(origin: &rig::Origin, more: &[&str]) -> rig::Launch {
    origin.launch(BINARY, more)
}

fn path_of(layer: &rig::Layer) -> String {
    format!("/v2/app/blobs/{}", layer.digest)
}

fn deployed(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(path)
}
