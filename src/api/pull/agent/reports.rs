//! Hears the agents: how their nodes are, and which pages their starts have read.
//!
//! A report needs no login. Each layer in a report of pages has a label instead, which only a client that may read the
//! layer's repository has been given.

use std::sync::LazyLock;

use axum::{
    body::{Body, to_bytes},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;

use super::Agents;
use crate::{
    api::{
        listener::Call,
        pull::{PullApi, label, route::parameter},
        refusal::Refusal,
    },
    base::turns::Turns,
    soci::{NodeStatus, Pages},
    starts::{NodeId, learning::ReportedLayer},
};

/// This is room for a status whose every text has the greatest length, and is escaped.
const MAX_STATUS: usize = 128 << 10;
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
            invalid("a status is a JSON object with at most 32 findings and 32 images, and no text of over 253 bytes")
        })?;
        match self.nodes.receive(node, peer.address, status).await {
            true => Ok(StatusCode::NO_CONTENT.into_response()),
            false => Err(Refusal::overloaded("the bucket cannot take the report just now")),
        }
    }

    pub(super) async fn hear_pages(&self, api: &PullApi, call: Call) -> Result<Response, Refusal> {
        let Call { peer, request, body, .. } = call;
        let image = parameter(&request.uri, "image").ok_or_else(|| invalid("this route needs the parameter image"))?;
        let unknown = || {
            Refusal::new(StatusCode::NOT_FOUND, ErrorCode::NameUnknown, "the report has no valid label for this image")
        };
        let (remote, _) = api.upstreams.locate(&image).map_err(|_| unknown())?;
        let _turns = (OF_AN_ADDRESS.wait(peer.address).await, PAGES_AT_ONCE.acquire().await);
        let Pages { layers, has_ended } = read(Body::new(body), Pages::MAX_BYTES)
            .await
            .ok_or_else(|| invalid("a report is a JSON object of layers and their reads, of at most 16 MiB"))?;
        let reports = Vec::from_iter(layers.into_iter().filter_map(|(layer, own)| {
            let mount = label::mount_of(&api.access, remote.id(), &own.label, layer)?;
            Some(ReportedLayer { layer, mount, runs: own.reads })
        }));
        if reports.is_empty() {
            return Err(unknown());
        }
        let taken = Box::pin(self.learning.take_pages(&remote, reports, has_ended)).await;
        taken.map_err(|_| Refusal::overloaded("the store cannot be used just now"))?;
        Ok(StatusCode::NO_CONTENT.into_response())
    }
}
