//! Hears the agents: how their nodes are, and which pages their starts have read.
//!
//! A report needs no login. An agent gets an answer only about a start that was made with its key, whose reads were
//! checked as usual.

use std::sync::LazyLock;

use axum::{
    Json,
    body::{Body, to_bytes},
    http::{Method, StatusCode},
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::Agents;
use crate::{
    api::{listener::Call, pull::route::parameter, refusal::Refusal},
    base::turns::Turns,
    soci::{NodeStatus, Pages, PagesWanted},
    starts::NodeId,
    upstream::Upstreams,
};

/// This is room for a status whose every text has the greatest length, and is escaped.
const MAX_STATUS: usize = 64 << 10;
/// A report of pages takes up to 16 MiB, so only this many are read at once.
static PAGES_AT_ONCE: Semaphore = Semaphore::const_new(4);
/// One address that sends its reports slowly takes only half of those turns.
static OF_AN_ADDRESS: LazyLock<Turns> = LazyLock::new(|| Turns::new(2));

pub fn invalid(cause: &str) -> Refusal {
    Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::Unsupported, cause)
}

async fn read<T: DeserializeOwned>(body: Body, most: usize) -> Option<T> {
    serde_json::from_slice(&to_bytes(body, most).await.ok()?).ok()
}

impl Agents {
    pub(super) async fn hear_status(&self, node: NodeId, Call { peer, body, .. }: Call) -> Result<Response, Refusal> {
        let status = read(Body::new(body), MAX_STATUS).await.filter(NodeStatus::is_within_limits);
        let status = status.ok_or_else(|| {
            invalid("a status is a JSON object with at most 32 findings, and no text of over 253 bytes")
        })?;
        match self.nodes.receive(node, peer.address, status).await {
            true => Ok(StatusCode::NO_CONTENT.into_response()),
            false => Err(Refusal::overloaded("the bucket cannot take the report just now")),
        }
    }

    /// Tells an agent when its node's pages are wanted, and receives them.
    pub(super) async fn hear_pages(
        &self,
        upstreams: &Upstreams,
        node: NodeId,
        call: Call,
    ) -> Result<Response, Refusal> {
        let (Call { peer, request, body, .. }, node) = (call, node.short());
        let unavailable = |_| Refusal::overloaded("the store cannot be used just now");
        let image = parameter(&request.uri, "image").ok_or_else(|| invalid("this route needs the parameter image"))?;
        let unknown =
            || Refusal::new(StatusCode::NOT_FOUND, ErrorCode::NameUnknown, "no start of this node is being followed");
        let (remote, _) = upstreams.locate(&image).map_err(|_| unknown())?;
        let layers = self.learning.pages_wanted(remote.id(), node).await.map_err(unavailable)?.ok_or_else(unknown)?;
        if request.method != Method::PUT {
            return Ok(Json(PagesWanted { layers }).into_response());
        }
        if !layers.is_empty() {
            let _turns = (OF_AN_ADDRESS.wait(peer.address).await, PAGES_AT_ONCE.acquire().await);
            let pages = read(Body::new(body), Pages::MAX_BYTES).await;
            let pages = pages
                .ok_or_else(|| invalid("a report is a JSON object of layers and their files, of at most 16 MiB"))?;
            self.learning.take_pages(&remote, node, pages).await.map_err(unavailable)?;
        }
        Ok(StatusCode::NO_CONTENT.into_response())
    }
}
