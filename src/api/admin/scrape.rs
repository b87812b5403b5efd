//! Serves `/metrics`, and registers the gauges that are read when metrics are collected.

use std::sync::Arc;

use axum::{
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
};
use prometheus::{TEXT_FORMAT, TextEncoder};

use super::Admin;
use crate::{telemetry::metrics, ztoc::BuildProgress};

pub fn observe(admin: &Arc<Admin>) {
    let [used, limit] = [(); 2].map(|()| admin.cache.clone());
    metrics::observe(("soci_proxy.cache.size", "By", "What a tier holds"), "tier", move || {
        used.use_of_tiers().map(|(tier, used, _)| (tier, used))
    });
    metrics::observe(("soci_proxy.cache.limit", "By", "What a tier may hold"), "tier", move || {
        limit.use_of_tiers().map(|(tier, _, limit)| (tier, limit))
    });
    let builds = admin.builds.clone();
    metrics::observe(("soci_proxy.builds", "", "Layers that are being built, or wait to be"), "state", move || {
        let mut counts = [("queued", 0), ("elsewhere", 0), ("building", 0)];
        for build in builds.all().values() {
            let state = match build.progress {
                BuildProgress::Queued => 0,
                BuildProgress::Elsewhere => 1,
                BuildProgress::Building(_) => 2,
            };
            counts[state].1 += 1;
        }
        counts
    });
    let runtime = tokio::runtime::Handle::current().metrics();
    metrics::observe(("soci_proxy.tasks", "", "Connections, fills and other work"), "state", move || {
        [("alive", runtime.num_alive_tasks() as u64)]
    });
    let policy = admin.policy.clone();
    metrics::observe(("soci_proxy.switch", "", "1 while an operator's switch is on"), "switch", move || {
        [("lazy_stopped", policy.decisions().lazy_stopped.into())]
    });
}

/// The text is encoded in full before any is sent, so a slow scraper ties up nothing but its own copy.
pub async fn metrics(State(admin): State<Arc<Admin>>) -> Result<impl IntoResponse, StatusCode> {
    let text = tokio::task::spawn_blocking(move || TextEncoder.encode_to_string(&admin.prometheus.gather()).ok()).await;
    Ok(([(CONTENT_TYPE, TEXT_FORMAT)], text.ok().flatten().ok_or(StatusCode::INTERNAL_SERVER_ERROR)?))
}
