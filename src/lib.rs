//! A pull-through registry proxy that builds SOCI indexes on first request.
//!
//! The product is the `soci-proxy` command; [`run`] is all of the Rust API. `docs/architecture.md`
//! describes the modules, each of which imports only those listed after it here.

mod cli;

mod node;

mod admin;
mod events;
mod http;

mod access;

mod registry;

mod indexer;

mod cache;

mod soci;
mod store;
mod upstream;

mod config;
mod flight;

mod aws;
mod clock;
mod oci;
mod telemetry;

pub use cli::run;
