//! The tower layers that every pull passes through: tracing and metrics, the time-out, second tries, and the quotas.

use std::{
    convert::Infallible,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::HttpBody,
    http::{
        Method, StatusCode,
        header::{CONTENT_LENGTH, RANGE},
    },
    response::Response,
};
use opentelemetry::KeyValue;
use tower::{Layer, service_fn};
use tracing::debug;

use super::{Admitted, route, stock};
use crate::{
    api::{
        listener::{Answers, Call},
        quota::{Permit, Quota},
        refusal::Refusal,
    },
    config::Limits,
    oci::Object,
    pull::Pulls,
    starts::Client,
    telemetry::{
        metrics::{METRICS, label},
        trace,
    },
};

/// From version 2.3, containerd waits 30 s for headers, and hardly ever asks again.
const PATIENCE: Duration = Duration::from_secs(28);

/// Makes a layer of an async function that takes its state, the request and the next service. axum's `from_fn` does the
/// same, but it boxes every future and takes only HTTP requests.
pub fn around<T, S, R, E, F, A>(state: T, middleware: F) -> impl Layer<S, Service: Answers<R, E>>
where
    T: Clone + Send + Sync + 'static,
    S: Clone + Send + Sync + 'static,
    R: Send + 'static,
    F: Fn(T, R, S) -> A + Copy + Send + Sync + 'static,
    A: Future<Output = Result<Response, E>> + Send + 'static,
{
    tower::layer::layer_fn(move |next: S| {
        // One `Arc` around both makes the service cheap to clone for each request.
        let shared = Arc::new((state.clone(), next));
        service_fn(move |request| middleware(shared.0.clone(), request, shared.1.clone()))
    })
}

/// Opens the request's span, turns a refusal into its answer, and records the time to the first byte.
pub async fn observe((): (), call: Call, next: impl Answers<Call, Refusal>) -> Result<Response, Infallible> {
    let (began, request) = (Instant::now(), call.request.clone());
    let (method, path) = (&request.method, request.uri.path());
    let kind = route::kind(path);
    let answer = async {
        let response = next.answer(call).await.unwrap_or_else(|refusal| refusal.into_response(path));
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
    };
    let mut response = trace::request(kind, &request.headers, answer).await;
    let status = KeyValue::new("status", i64::from(response.status().as_u16()));
    METRICS.first_byte.record(began.elapsed().as_secs_f64(), &[label("kind", kind), status]);
    if method == Method::HEAD {
        let length = std::mem::take(response.body_mut()).size_hint().lower();
        response.headers_mut().entry(CONTENT_LENGTH).or_insert(length.into());
    }
    Ok(response)
}

/// Answers 503 shortly before the client would give up. tower's own `Timeout` has one limit for all clients.
pub async fn time_out(
    for_blobs: Duration,
    (client, call): (Client, Call),
    next: impl Answers<(Client, Call), Refusal>,
) -> Result<Response, Refusal> {
    let patience = match client {
        Client::Stock => stock::PATIENCE,
        // A client that would wait for a slow upstream itself must not get less from us.
        _ if route::kind(call.request.uri.path()) == "blobs" => PATIENCE.max(for_blobs),
        _ => PATIENCE,
    };
    tokio::time::timeout_at(call.arrived + patience, next.answer((client, call)))
        .await
        .unwrap_or_else(|_| Err(Refusal::late()))
}

/// Tries a failed pull again where that can help. It lies outside the quotas, so that requests which wait for a repair
/// hold no permit, and cannot crowd out the reads of running containers.
pub async fn try_again(
    pulls: Arc<Pulls>,
    admitted: Admitted,
    next: impl Answers<Admitted, Refusal>,
) -> Result<Response, Refusal> {
    let Admitted::Pull(pull) = admitted else { return Box::pin(next.answer(admitted)).await };
    let (remote, object) = (&pull.pass.remote, &pull.route.object);
    let attempt = || next.clone().answer(Admitted::Pull(pull.clone()));
    let mut response = attempt().await;
    // The fetch that the upstream refused may have been one that another client had started, with its credentials.
    if remote.is_lent() && response.as_ref().is_err_and(|refusal| refusal.status == StatusCode::FORBIDDEN) {
        response = Box::pin(attempt()).await;
    }
    if let Some(digest) = object.digest()
        && response.as_ref().is_err_and(|refusal| refusal.may_be_repaired)
        && Box::pin(pulls.repair(remote, digest)).await.map_err(|error| Refusal::failed(&error, object))?
    {
        response = Box::pin(attempt()).await;
    }
    response
}

pub struct Quotas {
    blob_answers: Arc<Quota>,
    /// These requests mostly come from nodes that wait for an index. Their quota is half of the connections, which
    /// leaves the rest for running containers.
    other_requests: Arc<Quota>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self {
            blob_answers: Quota::new(limits.max_answers),
            other_requests: Quota::new(limits.max_connections.div_ceil(2)),
        }
    }
}

/// Refuses a request whose address has used up its quota. The permit is passed on, since a blob's body must hold it.
pub async fn take_permit(
    quotas: Arc<Quotas>,
    admitted: Admitted,
    next: impl Answers<(Admitted, Arc<Permit>), Refusal>,
) -> Result<Response, Refusal> {
    let (quota, peer) = match &admitted {
        Admitted::Pull(pull) if matches!(pull.route.object, Object::Blob(_)) => (&quotas.blob_answers, &pull.peer),
        Admitted::Pull(pull) => (&quotas.other_requests, &pull.peer),
        Admitted::Report(call) => (&quotas.other_requests, &call.peer),
    };
    match quota.take(peer.address) {
        Some(permit) => next.answer((admitted, permit.into())).await,
        None => Err(Refusal::over_quota()),
    }
}
