//! A pull-through registry proxy that builds SOCI indexes on first request.
//!
//! The product is the `soci-proxy` command, and [`run`] is the whole Rust API. `docs/architecture.md` describes the
//! modules. They are listed here in groups, and a module imports only from the groups after its own.

mod cli;

mod node;

mod admin;
mod events;
mod http;
mod upcoming;

mod access;
mod services;

mod ops;

mod registry;

mod indexes;
mod starts;

mod learning;

mod catalog;
mod indexer;
mod policy;

mod manifests;

mod cache;

mod store;
mod upstream;

mod config;
mod flight;

mod aws;
mod clock;
mod fault;
mod lru;
mod tasks;
mod telemetry;
mod turns;

mod net;

use soci_proxy_formats::{ecr, oci, record, soci};

pub use self::cli::run;

#[cfg(test)]
mod testing;
