//! The JSON API under `/api/v1`.

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    routing::{get, post},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tracing::info;

use super::{
    Admin,
    extract::{ImageFilter, ImageQuery, ImageRequest, Login},
    problem::Problem,
};
use crate::{
    clock::Timestamp,
    oci::Digest,
    ops::{Action, ImageReport, Target},
    telemetry::AUDIT,
};

/// A request to warm an image is answered after this time, with the progress so far.
const WARM_WAIT: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Inspection {
    pub digest: Digest,
    /// This is true when warming has finished.
    pub ready: bool,
    pub images: Vec<ImageReport>,
}

type Shared = State<Arc<Admin>>;

pub fn routes() -> Router<Arc<Admin>> {
    let routes = Router::new()
        .route("/images", get(images))
        .route("/image", get(image))
        .route("/policy", get(policy))
        .route("/warm", post(warm));
    Action::iter().fold(routes, |routes, action| {
        let handler = match action.is_regional() {
            true => post(move |admin| act_on_region(admin, action)),
            false => post(move |admin, request| act_on_image(admin, action, request)),
        };
        routes.route(&format!("/{action}"), handler)
    })
}

async fn images(State(admin): Shared, filter: ImageFilter) -> Result<Json<Value>, Problem> {
    let (entries, decisions) = (admin.catalog.latest(filter.limit).await?, admin.policy.decisions());
    let read_at = admin.traffic.read_lazily_at(&entries).await?;
    let is_wanted =
        |at: &Option<Timestamp>| filter.lazy_within.is_none_or(|within| at.is_some_and(|at| at.age() <= within));
    let listed = entries.iter().zip(read_at).filter(|(_, at)| is_wanted(at)).map(|(entry, read_at)| {
        json!({
            "image": format!("{}@{}", entry.repository_id(), entry.digest),
            "tags": entry.tags,
            "size": entry.size,
            "asked_at": entry.asked_at.to_string(),
            "read_lazily_at": read_at.map(|at| at.to_string()),
            "pinned": decisions.is_pinned(&entry.repository_id(), &entry.digest),
        })
    });
    Ok(Json(json!({ "images": listed.collect::<Vec<_>>() })))
}

async fn image(State(admin): Shared, login: Login, query: ImageQuery) -> Result<Json<Inspection>, Problem> {
    let (remote, reference, platforms) = query.request.locate(&admin.upstreams)?;
    let remote = login.lend_to(remote)?;
    let source = admin.images.original(&remote, &reference).await?;
    let mut images = admin.reports.inspect(&remote, &source, &platforms).await?;
    if query.files {
        admin.reports.name_files(&remote, &mut images).await?;
    }
    Ok(Json(Inspection { digest: source.digest, ready: false, images }))
}

async fn warm(
    State(admin): Shared,
    login: Login,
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
