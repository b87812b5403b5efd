//! The operator's listener.

mod advice;
mod api;
mod guard;
mod page;
mod scrape;

use std::sync::Arc;

use axum::{Router, extract::State, http::StatusCode, middleware, routing::get};
use tokio::sync::watch;

pub use self::api::{ImageRequest, Inspection};
use crate::{cache::Cache, clock::Timestamp, config::Secret, registry::Registry, store::Store, upstream::Upstreams};

pub struct Admin {
    pub registry: Arc<Registry>,
    pub upstreams: Arc<Upstreams>,
    pub cache: Arc<Cache>,
    pub store: Arc<Store>,
    pub prometheus: prometheus::Registry,
    pub started: Timestamp,
    pub token: Option<Secret>,
    pub is_on_loopback: bool,
    pub draining: watch::Receiver<bool>,
}

/// Neither health check asks an upstream or the bucket: without them the proxy still serves its cache.
pub fn router(admin: Admin) -> Router {
    let admin = Arc::new(admin);
    scrape::observe(&admin);
    Router::new()
        .nest("/api/v1", api::routes())
        .merge(page::routes())
        .route_layer(middleware::from_fn_with_state(admin.clone(), guard::guard))
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape::metrics))
        .with_state(admin)
}

async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if *admin.draining.borrow() { (StatusCode::SERVICE_UNAVAILABLE, "draining\n") } else { (StatusCode::OK, "ready\n") }
}
