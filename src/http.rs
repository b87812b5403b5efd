//! The pull half of the OCI distribution API: a connection becomes a typed request, and a result an answer.

mod blob;
mod documents;
mod error;
mod range;
mod route;
pub mod server;

use std::{sync::Arc, time::Duration};

use axum::{
    Router,
    extract::{Request, State},
    http::{HeaderName, HeaderValue, Method, header::USER_AGENT, request::Parts},
    response::Response,
};
use tracing::debug;

use self::{
    error::Refusal,
    route::{Route, Want},
};
use crate::{registry::Registry, upstream::Upstreams};

/// The snapshotter gives up on headers after 3 s, but asks again after a 503, by when the fill has gone on.
const SNAPSHOTTER_PATIENCE: Duration = Duration::from_millis(2500);
/// containerd waits 30 s, and hardly ever asks again.
const OTHERS_PATIENCE: Duration = Duration::from_secs(28);

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

struct Api {
    registry: Arc<Registry>,
    upstreams: Upstreams,
}

pub fn router(registry: Arc<Registry>, upstreams: Upstreams) -> Router {
    // Repository names hold slashes, which no route pattern can match in the middle of a path.
    Router::new().fallback(handle).with_state(Arc::new(Api { registry, upstreams }))
}

async fn handle(State(api): State<Arc<Api>>, request: Request) -> Response {
    let (request, _) = request.into_parts();
    let agent = request.headers.get(USER_AGENT).map_or(&b""[..], HeaderValue::as_bytes);
    let patience = if agent.starts_with(b"soci-snapshotter") { SNAPSHOTTER_PATIENCE } else { OTHERS_PATIENCE };
    let answer = tokio::time::timeout(patience, answer(&api, &request)).await.unwrap_or_else(|_| Err(Refusal::late()));
    let response = answer.unwrap_or_else(|refusal| refusal.into_response(request.uri.path()));
    let range = request.headers.get(axum::http::header::RANGE);
    debug!(method = %request.method, path = ?request.uri.path(), ?range, status = response.status().as_u16());
    response
}

async fn answer(api: &Api, request: &Parts) -> Result<Response, Refusal> {
    if request.method != Method::GET && request.method != Method::HEAD {
        return Err(Refusal::read_only());
    }
    let Some(route) = Route::parse(&request.uri, &api.upstreams)? else { return Ok(documents::ping()) };
    let mut response = match &route.want {
        Want::Blob(digest) => blob::answer(&api.registry, &route.remote, *digest, request).await?,
        // Boxed, so that the future of every blob request is not as large as theirs.
        Want::Manifest(reference) => Box::pin(documents::manifest(&api.registry, &route, reference)).await?,
        Want::Tags => Box::pin(documents::tags(&api.registry, &route)).await?,
        Want::Referrers(subject) => Box::pin(documents::referrers(&api.registry, &route, *subject)).await?,
    };
    if let Some(namespace) = route.parameter("ns").filter(|_| route.by_namespace) {
        response.headers_mut().insert("oci-namespace", text(namespace));
    }
    Ok(response)
}

/// For checked names, digests and numbers, all of which are visible ASCII.
fn text(value: impl ToString) -> HeaderValue {
    HeaderValue::try_from(value.to_string()).expect("checked text is a valid header value")
}
