//! The JSON API under `/api/v1`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    routing::{MethodRouter, get, post},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tracing::info;

use super::{
    Admin,
    extract::{ImageQuery, ImageRequest, RegistryLogin},
    problem::Problem,
};
use crate::{
    oci::Digest,
    ops::NodeReport,
    ops::{Action, Filter, ImageListing, ImageReport, Target},
    starts::timing::Day,
    store,
    telemetry::AUDIT,
    upstream::UpstreamReport,
};

/// A request to warm an image is answered after this time, with the progress so far.
const WARM_WAIT: Duration = Duration::from_secs(1);
/// The totals are for this many days, today included.
pub const DAYS: u64 = 30;
/// An agent reports every 30 s, and may first wait for a check of its node.
const ALL_REPORT_WITHIN: Duration = Duration::from_secs(45);
const DESCRIPTION: &str = include_str!("openapi.json");

#[derive(Serialize, Deserialize)]
pub struct Inspection {
    pub digest: Digest,
    /// This is true when warming has finished.
    pub ready: bool,
    pub images: Vec<ImageReport>,
}

type Shared = State<Arc<Admin>>;

/// What the status page shows above its images. The upstreams are as this replica sees them.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub lazy_stopped: bool,
    pub upstreams: Vec<UpstreamReport>,
    pub days: Vec<Day>,
}

#[derive(Serialize, Deserialize)]
pub struct NodeListing {
    pub nodes: Vec<NodeReport>,
    pub total: usize,
    /// How many of the `total` have unfinished images.
    pub unfinished: usize,
    /// This is false while the replica is so new that some agents may have yet to report to it.
    pub complete: bool,
}

type AdminRoute = (String, MethodRouter<Arc<Admin>>);

fn table() -> impl Iterator<Item = AdminRoute> {
    let fixed = [
        ("images", get(images)),
        ("image", get(image)),
        ("nodes", get(nodes)),
        ("status", get(status)),
        ("policy", get(policy)),
        ("warm", post(warm)),
        ("openapi.json", get(async || ([(CONTENT_TYPE, "application/json")], DESCRIPTION))),
    ];
    let action = |action: Action| match action.is_regional() {
        true => (action.to_string(), post(move |admin| act_on_region(admin, action))),
        false => (action.to_string(), post(move |admin, request| act_on_image(admin, action, request))),
    };
    fixed.into_iter().map(|(name, handler)| (name.into(), handler)).chain(Action::iter().map(action))
}

pub fn routes() -> Router<Arc<Admin>> {
    table().fold(Router::new(), |routes, (name, handler)| routes.route(&format!("/{name}"), handler))
}

async fn images(State(admin): Shared, filter: Filter) -> Result<Json<ImageListing>, Problem> {
    admin.timing.catch_up().await;
    Ok(Json(admin.listings.list(&filter).await?))
}

async fn nodes(State(admin): Shared, filter: Filter) -> Result<Json<NodeListing>, Problem> {
    Ok(Json(admin.list_nodes(&filter).await?))
}

async fn status(State(admin): Shared) -> Result<Json<Status>, Problem> {
    admin.timing.catch_up().await;
    let (lazy_stopped, days) = (admin.policy.known_decisions()?.lazy_stopped, admin.timing.days(DAYS).await?);
    Ok(Json(Status { lazy_stopped, upstreams: admin.upstreams.health(), days }))
}

impl Admin {
    pub(super) async fn list_nodes(&self, filter: &Filter) -> Result<NodeListing, store::Error> {
        let (mut nodes, search) = (self.nodes.list().await?, filter.search.to_lowercase());
        nodes.retain(|NodeReport { status, address, .. }| {
            let address = address.map(|address| address.to_string()).unwrap_or_default();
            let text = Vec::from_iter(status.texts().chain([&address]).map(|own| own.to_lowercase())).join(" ");
            search.split_whitespace().all(|word| text.contains(word))
        });
        Ok(NodeListing {
            total: nodes.len(),
            unfinished: nodes.iter().filter(|node| !node.status.unfinished.is_empty()).count(),
            complete: self.store.has_bucket() || self.started.age() > ALL_REPORT_WITHIN,
            nodes: nodes.into_iter().skip(filter.offset).take(filter.limit).collect(),
        })
    }
}

async fn image(State(admin): Shared, login: RegistryLogin, query: ImageQuery) -> Result<Json<Inspection>, Problem> {
    let (remote, reference, platforms) = query.request.locate(&admin.upstreams)?;
    let remote = login.lend_to(remote)?;
    let source = admin.images.original(&remote, &reference).await?;
    admin.timing.catch_up().await;
    let mut images = admin.reports.inspect(&remote, &source, &platforms).await?;
    if query.files {
        admin.reports.name_files(&remote, &mut images).await?;
    }
    Ok(Json(Inspection { digest: source.digest, ready: false, images }))
}

async fn warm(
    State(admin): Shared,
    login: RegistryLogin,
    request: ImageRequest,
) -> Result<(StatusCode, Json<Inspection>), Problem> {
    let (remote, reference, platforms) = request.locate(&admin.upstreams)?;
    let remote = login.lend_to(remote)?;
    let source = admin.images.original(&remote, &reference).await?;
    let ready = admin.warmer.poll(&remote, &reference, &source, &platforms, WARM_WAIT).await.transpose()?.is_some();
    let images = admin.reports.inspect(&remote, &source, &platforms).await?;
    Ok((
        if ready { StatusCode::OK } else { StatusCode::ACCEPTED },
        Json(Inspection { digest: source.digest, ready, images }),
    ))
}

async fn policy(State(admin): Shared) -> Result<Json<Value>, Problem> {
    let decisions = admin.policy.known_decisions()?;
    Ok(Json(json!({ "pins": decisions.pins, "denied": decisions.denied, "lazy_stopped": decisions.lazy_stopped })))
}

async fn act_on_region(admin: Shared, action: Action) -> Result<Json<Value>, Problem> {
    admin.actions.perform(action, &Target::Region).await?;
    info!(target: AUDIT, %action, "audit of the admin API");
    policy(admin).await
}

async fn act_on_image(admin: Shared, action: Action, request: ImageRequest) -> Result<Json<Value>, Problem> {
    let target = match request.digest.filter(|_| action.takes_digest()) {
        Some(digest) => Target::Digest(digest),
        None => request.locate(&admin.upstreams).map(|(remote, reference, _)| Target::Image(remote, reference))?,
    };
    admin.actions.perform(action, &target).await?;
    info!(target: AUDIT, %action, image = request.image, digest = request.digest.map(display), "audit of the admin API");
    policy(admin).await
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_description_has_every_route_and_no_other() {
        let description: Value = serde_json::from_str(DESCRIPTION).unwrap();
        let described = BTreeSet::from_iter(description["paths"].as_object().unwrap().keys().cloned());
        assert_eq!(described, table().map(|(name, _)| format!("/{name}")).collect());
    }
}
