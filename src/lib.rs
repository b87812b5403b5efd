//! A pull-through registry proxy that builds SOCI indexes on first request.
//!
//! The product is the `soci-proxy` command, and [`run`] is the whole Rust API. `docs/architecture.md` describes the
//! modules. They are listed here in groups, and a module imports only from the groups after its own.

mod cli;

mod node;

mod api;

mod services;

mod ops;

mod pull;

mod index;

mod starts;

mod ztoc;

mod catalog;
mod policy;

mod manifests;

mod cache;

mod store;
mod upstream;

mod config;
mod telemetry;

mod base;

use soci_proxy_formats::{ecr, oci, record, repack, soci};

pub use self::cli::run;

#[cfg(test)]
mod testing;
