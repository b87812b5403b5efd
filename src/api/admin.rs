//! The admin listener, which serves the JSON API, the status pages, health checks and metrics.

mod advice;
mod api;
mod extract;
mod guard;
mod page;
mod problem;
mod scrape;

use std::sync::Arc;

use axum::{Router, extract::State, http::StatusCode, middleware, routing::get};
use tokio::sync::watch;

pub use self::{
    api::{Inspection, NodeListing, Status},
    extract::{ImageRequest, RegistryLogin},
};
use crate::{
    base::{clock::Timestamp, tasks::TaskHealth},
    cache::Cache,
    config::Secret,
    manifests::Images,
    ops::Nodes,
    ops::{Actions, Listings, Reports, Warmer},
    policy::Policy,
    starts::{LazyReads, timing::Timing},
    store::Store,
    upstream::Upstreams,
    ztoc::Builds,
};

/// What a newcomer needs for the first pull.
#[derive(Clone)]
pub struct FirstSteps {
    pub pull_url: String,
    /// An image's full name in a registry that the proxy serves.
    pub image: String,
    /// The commands that set a node up, and that pull the image there.
    pub node_commands: [String; 2],
}

pub struct Admin {
    pub actions: Actions,
    pub builds: Builds,
    pub cache: Arc<Cache>,
    pub images: Arc<Images>,
    pub listings: Listings,
    pub nodes: Arc<Nodes>,
    pub policy: Arc<Policy>,
    pub reports: Reports,
    pub timing: Arc<Timing>,
    pub store: Arc<Store>,
    pub lazy_reads: Arc<LazyReads>,
    pub upstreams: Arc<Upstreams>,
    pub warmer: Arc<Warmer>,
    pub prometheus: prometheus::Registry,
    pub first_steps: FirstSteps,
    pub started: Timestamp,
    pub token: Option<Secret>,
    pub is_on_loopback: bool,
    pub health: TaskHealth,
    pub draining: watch::Receiver<bool>,
}

/// Builds the admin routes. Neither health check contacts an upstream or the bucket, because the proxy can still serve
/// its cache without them.
pub fn router(admin: Admin) -> Router {
    let admin = Arc::new(admin);
    scrape::observe(&admin);
    Router::new()
        .nest("/api/v1", api::routes())
        .merge(page::routes())
        .route_layer(middleware::from_fn_with_state(admin.clone(), guard::guard))
        .route("/healthz", get(alive))
        .route("/readyz", get(ready))
        .route("/metrics", get(scrape::metrics))
        .with_state(admin)
}

type HealthCheck = Result<&'static str, (StatusCode, String)>;

async fn alive(State(admin): State<Arc<Admin>>) -> HealthCheck {
    match admin.health.failed_task() {
        Some(task) => Err((StatusCode::SERVICE_UNAVAILABLE, format!("{task} has panicked\n"))),
        None => Ok("ok\n"),
    }
}

async fn ready(admin: State<Arc<Admin>>) -> HealthCheck {
    if *admin.draining.borrow() {
        return Err((StatusCode::SERVICE_UNAVAILABLE, "draining\n".into()));
    }
    admin.policy.known_decisions().map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")))?;
    alive(admin).await.and(Ok("ready\n"))
}
