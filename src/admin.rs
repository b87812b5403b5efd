//! The operator's listener.

use axum::{Router, extract::State, http::StatusCode, routing::get};
use tokio::sync::watch;

/// Neither check asks an upstream: a proxy whose upstream is down still serves its cache.
pub fn router(draining: watch::Receiver<bool>) -> Router {
    Router::new().route("/healthz", get(async || "ok\n")).route("/readyz", get(ready)).with_state(draining)
}

async fn ready(State(draining): State<watch::Receiver<bool>>) -> (StatusCode, &'static str) {
    if *draining.borrow() { (StatusCode::SERVICE_UNAVAILABLE, "draining\n") } else { (StatusCode::OK, "ready\n") }
}
