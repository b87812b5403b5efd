//! All that the pull listener does only for the stock SOCI snapshotter.
//!
//! That snapshotter never says what a request is for, and gives up on headers after 3 s. But it sends every read of a
//! mount to wherever the mount's first request ended up, so the proxy gives each mount a URL of its own.
//!
//! - `url` makes and reads those URLs, and `blob` works out from them what a request is for.
//! - `copy` leads the mount of a zstd layer to its gzip copy.
//! - `background` redirects the reads that no start waits for, as `offload` decides.
//! - `documents` holds a manifest back until its index is checked.

mod background;
mod blob;
mod copy;
mod documents;
mod offload;

mod url;

use std::{sync::Arc, time::Duration};

use axum::http::{header::USER_AGENT, request::Parts};

use self::background::Background;
use super::route::parameter;
use crate::{
    config::{Config, Rules},
    index::Gate,
    policy::Policy,
    services::Services,
    starts::{Client, timing::Timing},
    ztoc::Indexer,
};

const PRODUCT: &str = "soci-snapshotter";

/// The snapshotter retries after a 503, and the cache fill continues meanwhile.
pub const PATIENCE: Duration = Duration::from_millis(2500);

pub struct Stock {
    background: Background,
    gate: Arc<Gate>,
    indexer: Arc<Indexer>,
    policy: Arc<Policy>,
    rules: Rules,
    timing: Arc<Timing>,
}

impl Stock {
    pub fn new(config: &Config, services: &Services) -> Self {
        Self {
            background: Background::new(services.redirects.clone(), services.saturation.clone()),
            gate: services.gate.clone(),
            indexer: services.indexer.clone(),
            policy: services.policy.clone(),
            rules: config.rules.clone(),
            timing: services.timing.clone(),
        }
    }
}

/// Knows the snapshotter by its `User-Agent`, or by a mount URL, which no other client is given.
pub fn recognise(request: &Parts) -> Option<Client> {
    let is_named =
        request.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(PRODUCT.as_bytes()));
    (is_named || parameter(&request.uri, url::LABEL).is_some()).then_some(Client::Stock)
}
