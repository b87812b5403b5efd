//! Serves the pull half of the OCI distribution API.
//!
//! A request passes through the tower layers that [`Api::into_service`] stacks. There is no axum router, because a
//! repository's name holds slashes, which no route pattern can match in the middle of a path.

mod batched;
mod blob;
mod copy;
mod delivery;
mod documents;
mod error;
mod layers;
mod login;
mod nodes;
mod pages;
mod pieces;
mod proxy_protocol;
mod quota;
mod range;
mod redirect;
mod route;
pub mod server;
pub mod tls;
mod unread;

use std::{
    fmt::{Display, Write},
    sync::Arc,
};

use axum::{
    body::Body,
    http::{
        HeaderName, HeaderValue, Method,
        header::{AUTHORIZATION, USER_AGENT, VIA},
        request::Parts,
    },
    response::Response,
};
use tokio::time::Instant;
use tower::{ServiceBuilder, service_fn};

use self::{
    error::Refusal,
    layers::{Quotas, around},
    pieces::Budget,
    quota::{Permit, Quota},
    route::Route,
    server::{Answers, Call},
};
use crate::{
    access::{Access, Pass, Peer},
    config::Limits,
    indexes::{Asker, Nodes, Repair},
    oci::{Object, RegistryName},
    registry::{Redirects, Registry},
    soci::{Holdings, Pages},
    upstream::{self, Upstreams},
};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

pub struct Api {
    pub access: Access,
    /// The DNS names that a request's `Host` may have, besides the upstreams'. It is `None` if any will do, because no web
    /// page in a browser on this host could speak to the listener.
    pub host_names: Option<Vec<RegistryName>>,
    pub nodes: Arc<Nodes>,
    pub redirects: Arc<Redirects>,
    pub registry: Registry,
    pub repair: Arc<Repair>,
    pub upstreams: Arc<Upstreams>,
}

/// A request that has passed the access check.
enum Admitted {
    Pull(Arc<Pull>),
    /// An agent's report, or its question whether one is wanted.
    Report(Call),
}

struct Pull {
    peer: Arc<Peer>,
    request: Arc<Parts>,
    route: Route,
    pass: Pass,
    arrived: Instant,
}

impl Api {
    pub fn into_service(self, limits: &Limits) -> impl Answers + use<> {
        let (api, quotas, budget) = (Arc::new(self), Arc::new(Quotas::new(limits)), Budget::new(limits.answer_memory));
        // This quota is for requests whose access is being checked. It is not that of the requests which wait for an
        // index, because those must not keep the reads of running containers out.
        let logins = Quota::new(limits.max_connections.div_ceil(2));
        ServiceBuilder::new()
            .layer(around((), layers::observe))
            .layer(around(limits.blob_timeout, layers::time_out))
            .layer(around((api.clone(), logins), |(api, logins), call, next| api.admit(logins, call, next)))
            .layer(around(api.repair.clone(), layers::try_again))
            .layer(around(quotas, layers::take_permit))
            .service(service_fn(move |(admitted, permit)| api.clone().answer(admitted, permit, budget.clone())))
    }

    /// Parses a request, and checks that its client may have what it asks for. Logins are answered here directly.
    async fn admit(
        self: Arc<Self>,
        logins: Arc<Quota>,
        call: Call,
        next: impl Answers<Admitted, Refusal>,
    ) -> Result<Response, Refusal> {
        let Call { peer, request, body, arrived } = call;
        if request.method == Method::CONNECT {
            return Err(Refusal::no_tunnels());
        }
        if request.headers.get_all(VIA).iter().any(|via| via == *upstream::VIA) {
            return Err(Refusal::looped());
        }
        route::check_target(&request, &self.upstreams)?;
        if let Some(names) = &self.host_names {
            route::check_host(&request, names, &self.upstreams)?;
        }
        let login = self
            .access
            .takes_logins()
            .then(|| logins.take(peer.address).ok_or_else(Refusal::over_quota))
            .transpose()?;
        if request.uri.path() == login::PATH {
            return Box::pin(login::token(&self.access, &peer, &request, Body::new(body))).await;
        }
        if matches!(
            (&request.method, request.uri.path()),
            (&Method::PUT, Holdings::PATH) | (&Method::GET | &Method::PUT, Pages::PATH)
        ) {
            nodes::admit(&self.access, &peer)?;
            drop(login);
            return Box::pin(next.answer(Admitted::Report(Call { peer, request, body, arrived }))).await;
        }
        if request.method != Method::GET && request.method != Method::HEAD {
            return Err(Refusal::read_only());
        }
        let authorization = request.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let Some(route) = Route::parse(&request, &self.upstreams)? else {
            self.access
                .greet(&peer, authorization)
                .await
                .map_err(|error| login::refusal(error, &peer, &request, None))?;
            return Ok(documents::ping());
        };
        let pass = self.access.admit(&peer, authorization, &route.remote, &route.object).await;
        let pass = pass.map_err(|error| login::refusal(error, &peer, &request, Some(&route)).about(&route.remote))?;
        drop(login);
        let pull = Arc::new(Pull { peer, request, route, pass, arrived });
        next.answer(Admitted::Pull(pull.clone())).await.map_err(|refusal| login::ask_again_if_stale(refusal, &pull))
    }

    async fn answer(
        self: Arc<Self>,
        admitted: Admitted,
        permit: Arc<Permit>,
        budget: Budget,
    ) -> Result<Response, Refusal> {
        let pull = match admitted {
            Admitted::Report(call) if call.request.uri.path() == Pages::PATH => {
                return Box::pin(pages::answer(&self, &call.peer, &call.request, Body::new(call.body))).await;
            }
            Admitted::Report(call) => {
                return Box::pin(nodes::report(&self.nodes, &call.peer, &call.request, Body::new(call.body))).await;
            }
            Admitted::Pull(pull) => pull,
        };
        let mut response =
            self.serve(&pull, &permit, &budget).await.map_err(|refusal| refusal.about(&pull.route.remote))?;
        if let Some(namespace) = pull.route.parameter("ns").filter(|_| pull.route.by_namespace) {
            response.headers_mut().insert("oci-namespace", text(namespace));
        }
        Ok(response)
    }

    async fn serve(&self, pull: &Pull, permit: &Arc<Permit>, budget: &Budget) -> Result<Response, Refusal> {
        let Pull { peer, request, route, pass, .. } = pull;
        let (registry, remote) = (&self.registry, &pass.remote);
        if let Object::Blob(digest) = route.object {
            return blob::answer(self, pull, digest, permit, budget).await;
        }
        // This future is large. Without the box, every blob request would carry it too.
        Box::pin(async {
            let (response, pulled) = match &route.object {
                Object::Manifest(reference) => {
                    let resolved = registry.manifest(remote, reference).await;
                    let resolved = resolved.map_err(|error| Refusal::failed(&error, &route.object))?;
                    let response = if is_snapshotter(request) {
                        documents::manifest_for_snapshotter(self, pull, &resolved).await?
                    } else {
                        registry.indexes.lookups.note_pull(remote.id());
                        registry.pulls.asked(peer.address, resolved.manifest.digest);
                        documents::manifest(&resolved)
                    };
                    (response, resolved.manifest.digest)
                }
                Object::Referrers(subject) => {
                    let asker =
                        if is_snapshotter(request) { Asker::Snapshotter(nodes::sender(request)) } else { Asker::Other };
                    (documents::referrers(self, pull, *subject, asker).await?, *subject)
                }
                _ => return documents::tags(&registry.tags, remote, route).await,
            };
            self.access.pulled(peer, pass, &route.object, pulled).await;
            Ok(response)
        })
        .await
    }
}

/// Makes a header value from a validated name, digest or number, all of which are visible ASCII.
fn text(value: impl Display) -> HeaderValue {
    // This capacity fits a digest or a range without a second allocation.
    let mut text = String::with_capacity(80);
    let _ = write!(text, "{value}");
    HeaderValue::try_from(text).expect("checked text is a valid header value")
}

fn is_snapshotter(request: &Parts) -> bool {
    request.headers.get(USER_AGENT).is_some_and(|agent| agent.as_bytes().starts_with(b"soci-snapshotter"))
}
