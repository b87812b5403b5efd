//! Everything that the tests and `loadtest` start. Each value owns its processes, sockets and folders,
//! and ends them when it is dropped. Any failure panics, with the logs that explain it.

mod archive;
mod authority;
mod balancer;
mod client;
mod cluster;
mod collector;
mod differential;
mod fixture;
mod foreign;
mod image;
mod job;
mod lazy;
mod moto;
mod names;
mod network;
mod node;
mod origin;
mod process;
mod proxy;
mod registry;
mod s3;
mod stand_in;
mod storm;
mod upheaval;

use std::path::{Path, PathBuf};

pub use archive::{Archive, Header};
pub use authority::{Authority, Issued};
pub use balancer::Balancer;
pub use client::{Answer, Client};
pub use cluster::{Cluster, Machine};
pub use collector::Collector;
pub use differential::{Compared, Differential, RepackDifferential, Stacked, Tally, known_stacks};
pub use fixture::Fixtures;
pub use foreign::ztoc_of;
pub use image::{Image, Layer, Manifest, archive, digest, digest_of, gzip, media_type, noise, zstd};
pub use job::Job;
pub use lazy::{Lazy, Mount};
pub use moto::{Moto, aws_variables};
pub use names::{serve_names, serve_tunnel};
pub use network::Network;
pub use node::{Container, Node, Snapshotter};
pub use origin::{Behaviour, Fault, Origin, Quirk, Seen};
pub use process::{Daemon, eventually, output, within};
pub use proxy::{Launch, Proxy};
pub use registry::Registry;
pub use s3::{Object, S3};
pub use stand_in::StandIn;
pub use storm::{Storm, Survived};
pub use upheaval::{Endured, Upheaval};

/// A program or layer that `install.sh` made.
pub fn installed(path: &str) -> PathBuf {
    let path = dirs::cache_dir().expect("a cache folder").join("soci-proxy-rig").join(path);
    assert!(path.exists(), "{} is missing: run tests/rig/install.sh as root", path.display());
    path
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("soci-proxy-rig-").tempdir().expect("a scratch folder")
}

/// The files under a folder, at any depth, in order.
pub fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut files = Vec::from_iter(entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }));
    files.sort();
    files
}
