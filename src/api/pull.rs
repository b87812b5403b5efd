//! Serves the pull half of the OCI distribution API.
//!
//! A request passes through the tower layers that [`PullApi::into_service`] stacks. There is no axum router, because a
//! repository's name holds slashes, which no route pattern can match in the middle of a path.
//!
//! The first layers work out which [`Client`] asks. All that is done only for our agent is in `agent`, and all that
//! is done only for the stock SOCI snapshotter is in `stock`.

mod agent;
mod blob;
mod documents;
mod label;
mod layers;
mod login;
mod pieces;
mod range;
mod redirect;
mod route;
mod stock;

use std::sync::Arc;

use axum::{
    body::Body,
    http::{
        HeaderName, HeaderValue, Method, StatusCode,
        header::{AUTHORIZATION, VIA},
        request::Parts,
    },
    response::Response,
};
use oci_spec::distribution::ErrorCode;
use tokio::time::Instant;
use tower::{ServiceBuilder, service_fn};

use self::{
    agent::Agents,
    blob::BlobRead,
    layers::{Quotas, around},
    pieces::Budget,
    route::Route,
    stock::Stock,
};
use super::{
    access::{self, Access, Pass, Peer},
    listener::{Answers, Call},
    quota::{Permit, Quota},
    refusal::Refusal,
    text,
};
use crate::{
    config::{Config, Limits, Network, PlainHttp},
    oci::{Object, RegistryName},
    pull::{Pulls, Redirects},
    services::Services,
    soci::TICKET_HEADER,
    starts::{Client, Node, NodeId, Starts},
    upstream::{self, Upstreams},
};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

pub struct PullApi {
    access: Access,
    agents: Agents,
    budget: Budget,
    /// The DNS names that a request's `Host` may have, besides the upstreams'. It is `None` if any will do, because no web
    /// page in a browser on this host could speak to the listener.
    host_names: Option<Vec<RegistryName>>,
    /// Whether a client that speaks plain HTTP must not be asked for credentials.
    logins_need_tls: bool,
    pulls: Arc<Pulls>,
    redirects: Arc<Redirects>,
    starts: Arc<Starts>,
    stock: Stock,
    upstreams: Arc<Upstreams>,
}

/// A request that has passed the access check.
enum Admitted {
    Pull(Arc<Pull>),
    /// An agent's report, or a node's request for the agent's program.
    Report(Call),
}

struct Pull {
    client: Client,
    peer: Arc<Peer>,
    request: Arc<Parts>,
    route: Route,
    pass: Pass,
    arrived: Instant,
}

impl Pull {
    /// The node that has sent the request, without its name.
    fn node(&self) -> Node {
        let key = self.client.key().map(NodeId::short);
        Node { address: self.peer.address, endpoint: self.peer.endpoint.clone(), key, name: None }
    }
}

impl PullApi {
    pub fn new(config: &Config, services: &Services, access: Access) -> Self {
        // A browser would refuse the certificate for a page's own name, and it cannot send a PROXY header.
        let is_open_to_pages = config.listen.ip().to_canonical().is_loopback()
            && config.tls.as_ref().is_none_or(|tls| tls.is_optional)
            && !Network::any_holds(&config.proxy_protocol_from, config.listen.ip());
        Self {
            access,
            agents: Agents::new(services),
            budget: Budget::new(config.limits.answer_memory),
            host_names: is_open_to_pages.then(|| config.host_names.clone()),
            logins_need_tls: config.plain_http == Some(PlainHttp::Anonymous),
            pulls: services.pulls(config),
            redirects: services.redirects.clone(),
            starts: services.starts.clone(),
            stock: Stock::new(config, services),
            upstreams: services.upstreams.clone(),
        }
    }

    pub fn into_service(self, limits: &Limits) -> impl Answers + use<> {
        let (api, quotas) = (Arc::new(self), Arc::new(Quotas::new(limits)));
        // This quota is for requests whose access is being checked. It is not that of the requests which wait for an
        // index, because those must not keep the reads of running containers out.
        let logins = Quota::new(limits.max_connections.div_ceil(2));
        ServiceBuilder::new()
            .layer(around((), layers::observe))
            .map_request(|call: Call| {
                let known = agent::recognise(&call.request).or_else(|| stock::recognise(&call.request));
                (known.unwrap_or(Client::Ordinary), call)
            })
            .layer(around(limits.blob_timeout, layers::time_out))
            .layer(around((api.clone(), logins), |(api, logins), call, next| api.admit(logins, call, next)))
            .layer(around(api.pulls.clone(), layers::try_again))
            .layer(around(quotas, layers::take_permit))
            .service(service_fn(move |(admitted, permit)| api.clone().answer(admitted, permit)))
    }

    /// Parses a request, and checks that its client may have what it asks for. Logins are answered here directly.
    async fn admit(
        self: Arc<Self>,
        logins: Arc<Quota>,
        (client, call): (Client, Call),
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
        let may_log_in = !self.logins_need_tls || login::is_encrypted(&peer, &request);
        let muted = |refusal: Refusal| if may_log_in { refusal } else { login::without_challenge(refusal) };
        if request.uri.path() == login::PATH {
            may_log_in.then_some(()).ok_or_else(login::needs_tls)?;
            return Box::pin(login::token(&self.access, &peer, &request, Body::new(body))).await;
        }
        if agent::is_own_route(&request) {
            // These need no login, so any address that may pull may use them.
            if !self.access.admits_address(&peer) {
                return Err(Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, access::Error::Address));
            }
            drop(login);
            return Box::pin(next.answer(Admitted::Report(Call { peer, request, body, arrived }))).await;
        }
        if request.method != Method::GET && request.method != Method::HEAD {
            return Err(Refusal::read_only());
        }
        let authorization = request.headers.get(AUTHORIZATION).map(HeaderValue::as_bytes);
        let authorization = if may_log_in { authorization } else { Some(login::NOBODY) };
        let Some(route) = Route::parse(&request, &self.upstreams)? else {
            self.access
                .greet(&peer, authorization)
                .await
                .map_err(|error| login::refusal(error, &peer, &request, None))?;
            return Ok(documents::ping());
        };
        let pass = match self.access.admit_by_ticket(
            &peer,
            request.headers.get(TICKET_HEADER),
            &route.remote,
            &route.object,
        ) {
            Some(pass) => Ok(pass),
            None => self.access.admit(&peer, authorization, &route.remote, &route.object).await,
        };
        let refusal = |error| muted(login::refusal(error, &peer, &request, Some(&route))).about(&route.remote);
        let pass = pass.map_err(refusal)?;
        drop(login);
        let pull = Arc::new(Pull { client, peer, request, route, pass, arrived });
        let answer = next.answer(Admitted::Pull(pull.clone())).await;
        answer.map_err(|refusal| muted(login::ask_again_if_stale(refusal, &pull)))
    }

    async fn answer(self: Arc<Self>, admitted: Admitted, permit: Arc<Permit>) -> Result<Response, Refusal> {
        let pull = match admitted {
            Admitted::Report(call) => return Box::pin(self.agents.answer(&self, call)).await,
            Admitted::Pull(pull) => pull,
        };
        let mut response = self.serve(&pull, &permit).await.map_err(|refusal| refusal.about(&pull.route.remote))?;
        if let Some(namespace) = pull.route.parameter("ns").filter(|_| pull.route.by_namespace) {
            response.headers_mut().insert("oci-namespace", text(namespace));
        }
        Ok(response)
    }

    async fn serve(&self, pull: &Pull, permit: &Arc<Permit>) -> Result<Response, Refusal> {
        let Pull { client, peer, route, pass, .. } = pull;
        if let Object::Blob(digest) = route.object {
            let read = BlobRead::new(self, pull, digest, permit)?;
            return match client {
                Client::Ordinary => read.answer().await,
                Client::Agent(_) => agent::blob(&read).await,
                Client::Stock => self.stock.blob(&read).await,
            };
        }
        // This future is large. Without the box, every blob request would carry it too.
        Box::pin(async {
            let (response, pulled) = match &route.object {
                Object::Manifest(reference) => {
                    let resolved = self.pulls.manifest(&pass.remote, reference, *client, peer.address).await;
                    let resolved = resolved.map_err(|error| Refusal::failed(&error, &route.object))?;
                    let response = match client {
                        Client::Ordinary | Client::Agent(_) => documents::manifest(&resolved),
                        Client::Stock => self.stock.manifest(pull, &resolved).await?,
                    };
                    (response, resolved.manifest.digest)
                }
                Object::Referrers(subject) => (documents::referrers(self, pull, *subject).await?, *subject),
                _ => return documents::tags(&self.pulls, pull).await,
            };
            self.access.pulled(peer, pass, &route.object, pulled).await;
            Ok(response)
        })
        .await
    }
}
