//! The operator's listener.

mod api;
mod guard;

use std::sync::Arc;

use axum::{Router, extract::State, http::StatusCode, middleware, routing::get};
use tokio::sync::watch;

pub use self::api::{ImageRequest, Inspection};
use crate::{config::Secret, registry::Registry, upstream::Upstreams};

pub struct Admin {
    pub registry: Arc<Registry>,
    pub upstreams: Arc<Upstreams>,
    pub token: Option<Secret>,
    pub is_on_loopback: bool,
    pub draining: watch::Receiver<bool>,
}

/// Neither health check asks an upstream or the bucket: without them the proxy still serves its cache.
pub fn router(admin: Admin) -> Router {
    let admin = Arc::new(admin);
    let guarded = api::routes().layer(middleware::from_fn_with_state(admin.clone(), guard::guard));
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .nest("/api/v1", guarded)
        .with_state(admin)
}

async fn ready(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if *admin.draining.borrow() { (StatusCode::SERVICE_UNAVAILABLE, "draining\n") } else { (StatusCode::OK, "ready\n") }
}
