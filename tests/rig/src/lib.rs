//! Everything that the tests and `loadtest` start. Each value owns its processes, sockets and folders,
//! and ends them when it is dropped. Any failure panics, with the logs that explain it.

mod authority;
mod balancer;
mod client;
mod collector;
mod image;
mod moto;
mod network;
mod node;
mod origin;
mod process;
mod proxy;
mod registry;
mod s3;

use std::path::PathBuf;

pub use authority::{Authority, Issued};
pub use balancer::Balancer;
pub use client::{Answer, Client};
pub use collector::Collector;
pub use image::{Image, Layer, Manifest, archive, digest, digest_of, gzip, media_type, noise};
pub use moto::{Moto, aws_variables};
pub use network::Network;
pub use node::{Container, Node, Snapshotter};
pub use origin::{Behaviour, Fault, Origin, Quirk, Seen};
pub use process::{Daemon, eventually, output};
pub use proxy::{Launch, Proxy};
pub use registry::Registry;
pub use s3::{Object, S3};

/// A program or layer that `install.sh` made.
pub fn installed(path: &str) -> PathBuf {
    let path = dirs::cache_dir().expect("a cache folder").join("soci-proxy-rig").join(path);
    assert!(path.exists(), "{} is missing: run tests/rig/install.sh as root", path.display());
    path
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::Builder::new().prefix("soci-proxy-rig-").tempdir().expect("a scratch folder")
}
