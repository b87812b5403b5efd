//! Tells an agent when its node's pages are wanted, and receives them.
//!
//! An agent has no login. It sends its snapshotter's key, and gets an answer only about a start that the snapshotter
//! has made with that key, whose reads were checked as usual.

use std::sync::LazyLock;

use axum::{
    Json,
    body::{Body, to_bytes},
    http::{Method, StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;
use tokio::sync::Semaphore;

use super::{Api, error::Refusal, nodes::sender, route::parameter};
use crate::{
    access::Peer,
    soci::{Pages, PagesWanted},
    turns::Turns,
};

/// A report takes up to 16 MiB, so only this many are read at once.
static REPORTS: Semaphore = Semaphore::const_new(4);
/// One address that sends its reports slowly takes only half of those turns.
static OF_AN_ADDRESS: LazyLock<Turns> = LazyLock::new(|| Turns::new(2));

pub async fn answer(api: &Api, peer: &Peer, request: &Parts, body: Body) -> Result<Response, Refusal> {
    let invalid = |cause: &str| Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::Unsupported, cause);
    let unavailable = |_| Refusal::overloaded("the store cannot be used just now");
    let node =
        sender(request).ok_or_else(|| invalid("this route needs the node's key in Proxy-Authorization"))?.short();
    let image = parameter(&request.uri, "image").ok_or_else(|| invalid("this route needs the parameter image"))?;
    let unknown =
        || Refusal::new(StatusCode::NOT_FOUND, ErrorCode::NameUnknown, "no start of this node is being followed");
    let ((remote, _), learning) = (api.upstreams.locate(&image).map_err(|_| unknown())?, &api.registry.learning);
    let layers = learning.pages_wanted(remote.id(), node).await.map_err(unavailable)?.ok_or_else(unknown)?;
    if request.method != Method::PUT {
        return Ok(Json(PagesWanted { layers }).into_response());
    }
    if !layers.is_empty() {
        let _turns = (OF_AN_ADDRESS.wait(peer.address).await, REPORTS.acquire().await);
        let pages = to_bytes(body, Pages::MAX_BYTES).await.ok().and_then(|json| serde_json::from_slice(&json).ok());
        let pages =
            pages.ok_or_else(|| invalid("a report is a JSON object of layers and their files, of at most 16 MiB"))?;
        learning.take_pages(&remote, node, pages).await.map_err(unavailable)?;
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}
