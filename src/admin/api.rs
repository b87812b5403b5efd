//! The JSON API under `/api/v1`.

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    body::Bytes,
    extract::{RawQuery, State},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::info;

use super::Admin;
use crate::{
    cache::Error,
    clock::Timestamp,
    config::Period,
    oci::{Digest, Platform, Reference},
    registry::{Failure, ImageReport},
    telemetry::AUDIT,
    upstream::{self, Remote},
};

/// A request to warm is answered after this, with the progress so far.
const WARM_WAIT: Duration = Duration::from_secs(1);
const LISTED_BY_DEFAULT: usize = 1000;

pub struct Problem(pub StatusCode, pub String);

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.0, reply(&json!({ "error": self.1 }))).into_response()
    }
}

impl<E: Into<Failure>> From<E> for Problem {
    fn from(error: E) -> Self {
        let error = error.into();
        let status = match &error {
            Failure::Refused(_) | Failure::Cache(Error::Blocked(_)) => StatusCode::UNPROCESSABLE_ENTITY,
            Failure::Cache(Error::Upstream(upstream::Error::NotFound)) => StatusCode::NOT_FOUND,
            Failure::Cache(
                Error::Upstream(upstream::Error::Unavailable(_)) | Error::Store(_) | Error::Abandoned | Error::Busy,
            ) => StatusCode::SERVICE_UNAVAILABLE,
            Failure::Cache(_) => StatusCode::BAD_GATEWAY,
        };
        Self(status, error.to_string())
    }
}

fn invalid(cause: impl ToString) -> Problem {
    Problem(StatusCode::BAD_REQUEST, cause.to_string())
}

fn reply(body: &impl Serialize) -> Response {
    ([(CONTENT_TYPE, "application/json")], crate::store::json(body)).into_response()
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageRequest {
    pub image: String,
    pub platforms: Vec<String>,
    /// For a denial, in place of `image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

#[derive(Serialize, Deserialize)]
pub struct Inspection {
    pub digest: Digest,
    /// Set when warming has finished.
    pub ready: bool,
    pub images: Vec<ImageReport>,
}

type Shared = State<Arc<Admin>>;
type Answer = Result<Response, Problem>;

pub fn routes() -> Router<Arc<Admin>> {
    let action = |name: &'static str| {
        post(move |State(admin): Shared, body: Bytes| async move { admin.act(name, parse(&body)?).await })
    };
    let routes = Router::new()
        .route("/images", get(images))
        .route("/image", get(image))
        .route("/policy", get(policy))
        .route("/warm", post(warm))
        .route("/stop-lazy", post(async |admin| switch(admin, true).await))
        .route("/resume-lazy", post(async |admin| switch(admin, false).await));
    ["pin", "unpin", "purge", "reset", "deny", "allow"]
        .into_iter()
        .fold(routes, |routes, name| routes.route(&format!("/{name}"), action(name)))
}

fn parse(body: &[u8]) -> Result<ImageRequest, Problem> {
    serde_json::from_slice(body).map_err(|error| invalid(format_args!("the body is not a request: {error}")))
}

pub fn values(query: &Option<String>, wanted: &str) -> Vec<String> {
    let pairs = form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes());
    pairs.filter(|(key, _)| key == wanted).map(|(_, value)| value.into()).collect()
}

async fn images(State(admin): Shared, RawQuery(query): RawQuery) -> Answer {
    let limit = values(&query, "limit")
        .pop()
        .map(|limit| limit.parse())
        .transpose()
        .map_err(|_| invalid("limit must be a whole number"))?;
    let (entries, policy) = (
        admin.registry.entries(limit.unwrap_or(LISTED_BY_DEFAULT)).await.map_err(Error::from)?,
        admin.registry.policy(),
    );
    let within =
        values(&query, "lazy_within").pop().map(|period| period.parse::<Period>()).transpose().map_err(invalid)?;
    let read_at = admin.registry.read_lazily_at(&entries).await.map_err(Error::from)?;
    let is_wanted = |at: &Option<Timestamp>| within.is_none_or(|within| at.is_some_and(|at| at.age() <= within.0));
    let listed = entries.iter().zip(read_at).filter(|(_, at)| is_wanted(at)).map(|(entry, read_at)| {
        json!({
            "image": format!("{}/{}@{}", entry.upstream, entry.repository, entry.digest),
            "tags": entry.tags,
            "size": entry.size,
            "asked_at": entry.asked_at.to_string(),
            "read_lazily_at": read_at.map(|at| at.to_string()),
            "pinned": policy.is_pinned(&entry.upstream, &entry.repository, &entry.digest),
        })
    });
    Ok(reply(&json!({ "images": listed.collect::<Vec<_>>() })))
}

async fn policy(State(admin): Shared) -> Response {
    let policy = admin.registry.policy();
    reply(&json!({ "pins": policy.pins, "denied": policy.denied, "lazy_stopped": policy.lazy_stopped }))
}

async fn switch(admin: Shared, is_stopped: bool) -> Answer {
    admin.registry.set_lazy_stopped(is_stopped).await?;
    info!(target: AUDIT, action = %if is_stopped { "stop-lazy" } else { "resume-lazy" }, "audit of the admin API");
    Ok(policy(admin).await)
}

async fn image(State(admin): Shared, RawQuery(query): RawQuery) -> Answer {
    let request = ImageRequest {
        image: values(&query, "name").pop().unwrap_or_default(),
        platforms: values(&query, "platform"),
        digest: None,
    };
    let (remote, reference, platforms) = admin.locate(&request)?;
    let source = admin.registry.original(&remote, &reference).await?;
    Ok(reply(&Inspection {
        digest: source.digest,
        ready: false,
        images: admin.registry.inspect(&remote, &source, &platforms).await?,
    }))
}

async fn warm(State(admin): Shared, body: Bytes) -> Answer {
    let (remote, reference, platforms) = admin.locate(&parse(&body)?)?;
    let source = admin.registry.original(&remote, &reference).await?;
    let ready = admin.registry.poll_warming(&remote, &source, &platforms, WARM_WAIT).await.transpose()?.is_some();
    let inspection = Inspection {
        digest: source.digest,
        ready,
        images: admin.registry.inspect(&remote, &source, &platforms).await?,
    };
    Ok((if ready { StatusCode::OK } else { StatusCode::ACCEPTED }, reply(&inspection)).into_response())
}

impl Admin {
    fn locate(&self, request: &ImageRequest) -> Result<(Remote, Reference, Vec<Platform>), Problem> {
        let (remote, reference) = self.upstreams.locate(&request.image).map_err(invalid)?;
        Ok((
            remote,
            reference,
            request.platforms.iter().map(|platform| platform.parse()).collect::<Result<_, _>>().map_err(invalid)?,
        ))
    }

    async fn act(self: Arc<Self>, action: &str, request: ImageRequest) -> Answer {
        let registry = &self.registry;
        if let (Some(digest), "deny" | "allow") = (request.digest, action) {
            registry.set_denied(&[digest], action == "deny").await?;
        } else {
            let (remote, reference, _) = self.locate(&request)?;
            match action {
                "pin" => registry.pin(&remote, &reference).await?,
                "unpin" => registry.unpin(&remote, &reference).await?,
                "purge" => registry.purge(&remote, &reference).await?,
                "reset" => registry.reset_profiles(&remote, &reference).await?,
                _ => registry.set_denied(&registry.manifests_of(&remote, &reference).await?, action == "deny").await?,
            }
        }
        info!(target: AUDIT, %action, image = request.image, digest = request.digest.map(display), "audit of the admin API");
        Ok(policy(State(self)).await)
    }
}
