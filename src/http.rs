//! The pull half of the OCI distribution API: a connection becomes a typed request, and a result an answer.

mod blob;
mod delivery;
mod documents;
mod error;
mod login;
mod nodes;
mod proxy_protocol;
mod range;
mod route;
pub mod server;
mod shares;
pub mod tls;
mod unread;

use std::{
    fmt::{Display, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, HttpBody},
    http::{
        HeaderName, HeaderValue, Method, Request, StatusCode,
        header::{AUTHORIZATION, CONTENT_LENGTH, RANGE, USER_AGENT, VIA},
        request::Parts,
    },
    response::Response,
};
use hyper::body::Incoming;
use opentelemetry::KeyValue;
use tracing::debug;

use self::{error::Refusal, route::Route, shares::Shares};
use crate::{
    access::{Access, Pass, Peer},
    config::Limits,
    oci::Object,
    registry::{Asker, Registry},
    soci::Holdings,
    telemetry::{
        metrics::{METRICS, label},
        trace,
    },
    upstream::{self, Upstreams},
};

/// The snapshotter gives up on headers after 3 s, but asks again after a 503, by when the fill has gone on.
const SNAPSHOTTER_PATIENCE: Duration = Duration::from_millis(2500);
/// containerd waits 30 s, and hardly ever asks again.
const OTHERS_PATIENCE: Duration = Duration::from_secs(28);

const TOO_MANY: &str = "too many requests are under way, in all or from this address";

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

pub struct Api {
    access: Access,
    registry: Arc<Registry>,
    upstreams: Arc<Upstreams>,
    blob_answers: Arc<Shares>,
    /// Mostly nodes that wait for an index. They leave half of the connections to running containers.
    other_requests: Arc<Shares>,
}

/// Without a router: repository names hold slashes, which no route pattern can match in the middle of a path.
impl server::Handler for Api {
    async fn handle(self: Arc<Self>, peer: Arc<Peer>, request: Request<Incoming>) -> Response {
        let (request, body) = request.into_parts();
        let (began, kind) = (Instant::now(), route::kind(request.uri.path()));
        let mut response = trace::request(kind, &request.headers, self.answer_in_time(&peer, &request, body)).await;
        let status = KeyValue::new("status", i64::from(response.status().as_u16()));
        METRICS.first_byte.record(began.elapsed().as_secs_f64(), &[label("kind", kind), status]);
        if request.method == Method::HEAD {
            let length = std::mem::take(response.body_mut()).size_hint().lower();
            response.headers_mut().entry(CONTENT_LENGTH).or_insert(length.into());
        }
        response
    }
}

impl Api {
    pub fn new(access: Access, registry: Arc<Registry>, upstreams: Arc<Upstreams>, limits: &Limits) -> Self {
        let (blob_answers, other_requests) =
            (Shares::new(limits.max_answers), Shares::new(limits.max_connections.div_ceil(2)));
        Self { access, registry, upstreams, blob_answers, other_requests }
    }

    async fn answer_in_time(&self, peer: &Peer, request: &Parts, body: Incoming) -> Response {
        let patience = if is_snapshotter(request) { SNAPSHOTTER_PATIENCE } else { OTHERS_PATIENCE };
        let answer = tokio::time::timeout(patience, self.answer(peer, request, body)).await;
        let (method, path) = (&request.method, request.uri.path());
        let response =
            answer.unwrap_or_else(|_| Err(Refusal::late())).unwrap_or_else(|refusal| refusal.into_response(path));
        let status = response.status().as_u16();
        debug!(%method, ?path, range = ?request.headers.get(RANGE), status);
        trace::describe(|| {
            [
                ("http.request.method", method.to_string()),
                ("url.path", path.into()),
                ("http.response.status_code", status.to_string()),
            ]
        });
        response
    }

    async fn answer(&self, peer: &Peer, request: &Parts, body: Incoming) -> Result<Response, Refusal> {
        if request.method == Method::CONNECT {
            return Err(Refusal::no_tunnels());
        }
        if request.headers.get_all(VIA).iter().any(|via| via == *upstream::VIA) {
            return Err(Refusal::looped());
        }
        route::check_target(request, &self.upstreams)?;
        if request.uri.path() == login::PATH {
            return Box::pin(login::token(&self.access, peer, request, Body::new(body))).await;
        }
        if request.method == Method::PUT && request.uri.path() == Holdings::PATH {
            return Box::pin(nodes::report(self, peer, request, Body::new(body))).await;
        }
        if request.method != Method::GET && request.method != Method::HEAD {
            return Err(Refusal::read_only());
        }
        let authorization = request.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let Some(route) = Route::parse(request, &self.upstreams)? else {
            self.access.greet(peer, authorization).await.map_err(|error| login::refusal(error, peer, request, None))?;
            return Ok(documents::ping());
        };
        let pass = self.access.admit(peer, authorization, &route.remote, &route.object).await;
        let pass = pass.map_err(|error| login::refusal(error, peer, request, Some(&route)).about(&route.remote))?;
        let mut response = self.serve(peer, &pass, &route, request).await;
        // The fetch that was refused may have been shared, and made with another client's credentials.
        if pass.remote.is_lent() && response.as_ref().is_err_and(|refusal| refusal.status == StatusCode::FORBIDDEN) {
            response = Box::pin(self.serve(peer, &pass, &route, request)).await;
        }
        if let Some(digest) =
            route.object.digest().filter(|_| response.as_ref().is_err_and(|refusal| refusal.may_be_mended))
            && Box::pin(self.registry.mend(&pass.remote, digest))
                .await
                .map_err(|error| Refusal::failed(error, &route.object))?
        {
            response = Box::pin(self.serve(peer, &pass, &route, request)).await;
        }
        let mut response = response.map_err(|refusal| refusal.about(&route.remote))?;
        if let Some(namespace) = route.parameter("ns").filter(|_| route.by_namespace) {
            response.headers_mut().insert("oci-namespace", text(namespace));
        }
        Ok(response)
    }

    async fn serve(&self, peer: &Peer, pass: &Pass, route: &Route<'_>, request: &Parts) -> Result<Response, Refusal> {
        let (registry, remote) = (&self.registry, &pass.remote);
        let failed = |error| Refusal::failed(error, &route.object);
        if let Object::Blob(digest) = route.object {
            return blob::answer(self, remote, digest, peer, request).await;
        }
        let _share = self.other_requests.take(peer.address).ok_or_else(|| Refusal::overloaded(TOO_MANY))?;
        // Boxed, so that the future of every blob request is not as large as this.
        Box::pin(async {
            let (response, pulled) = match &route.object {
                Object::Manifest(reference) => {
                    let resolved = registry.manifest(remote, reference).await.map_err(failed)?;
                    if is_snapshotter(request) && request.method == Method::GET {
                        registry.snapshotter_fetched(remote, &resolved.manifest);
                    }
                    (documents::manifest(&resolved), resolved.manifest.digest)
                }
                Object::Referrers(subject) => {
                    let asker =
                        if is_snapshotter(request) { Asker::Snapshotter(nodes::sender(request)) } else { Asker::Other };
                    (documents::referrers(registry, remote, route, *subject, asker).await?, *subject)
                }
                _ => return documents::tags(registry, remote, route).await,
            };
            self.access.pulled(peer, pass, &route.object, pulled).await;
            Ok(response)
        })
        .await
    }
}

/// For checked names, digests and numbers, all of which are visible ASCII.
fn text(value: impl Display) -> HeaderValue {
    // One allocation for a digest or a range.
    let mut text = String::with_capacity(80);
    let _ = write!(text, "{value}");
    HeaderValue::try_from(text).expect("checked text is a valid header value")
}

fn is_snapshotter(request: &Parts) -> bool {
    request.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"soci-snapshotter"))
}
