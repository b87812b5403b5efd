//! The formats that soci-proxy reads and writes, with no I/O and no async code.
//!
//! This crate exists so that the fuzz targets can reach the parsers without building the server. It is internal to
//! soci-proxy, which depends on exactly one version of it, and its API may change in any release.

pub mod ecr;
pub mod oci;
pub mod record;
pub mod repack;
pub mod soci;
