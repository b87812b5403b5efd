//! Identifies the node that sent a request, and receives the reports of nodes' agents.

use axum::{
    body::{Body, to_bytes},
    http::{StatusCode, header::PROXY_AUTHORIZATION, request::Parts},
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;

use super::{Pull, error::Refusal};
use crate::{
    access::{self, Access, Peer},
    indexes::{NodeId, Nodes},
    soci::Holdings,
    starts::Node,
};

/// A chain takes at most 21 bytes of JSON.
const MAX_REPORT: usize = 32 * Holdings::MAX_CHAINS;

/// The snapshotter's key is the user name in its `HTTP_PROXY`, which Go sends in this header.
pub fn sender(request: &Parts) -> Option<NodeId> {
    request.headers.get(PROXY_AUTHORIZATION).map(|key| NodeId::of(key.as_bytes()))
}

/// The node that has sent a request, without its name.
pub fn node(Pull { peer, request, .. }: &Pull) -> Node {
    Node { address: peer.address, endpoint: peer.endpoint.clone(), key: sender(request).map(NodeId::short), name: None }
}

pub fn named(nodes: &Nodes, pull: &Pull) -> Node {
    Node { name: sender(&pull.request).and_then(|key| nodes.name_of(key)), ..node(pull) }
}

/// A report needs no login, so any address that may pull may send one.
pub fn admit(access: &Access, peer: &Peer) -> Result<(), Refusal> {
    let refusal = || Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, access::Error::Address);
    access.admits_address(peer).then_some(()).ok_or_else(refusal)
}

pub async fn report(nodes: &Nodes, peer: &Peer, request: &Parts, body: Body) -> Result<Response, Refusal> {
    let invalid = |cause: &str| Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::Unsupported, cause);
    let node = sender(request).ok_or_else(|| invalid("a report needs the node's key in Proxy-Authorization"))?;
    let holdings =
        to_bytes(body, MAX_REPORT).await.ok().and_then(|json| serde_json::from_slice::<Holdings>(&json).ok());
    let holdings = holdings.filter(|holdings| holdings.chains.len() <= Holdings::MAX_CHAINS);
    let holdings =
        holdings.ok_or_else(|| invalid("a report is a JSON object with a revision and at most 4,096 chains"))?;
    if holdings.status.as_ref().is_some_and(|status| !status.is_within_limits()) {
        return Err(invalid("a report's status has at most 32 findings, and no text in it is over 253 bytes"));
    }
    match nodes.receive(node, peer.address, holdings).await {
        true => Ok(StatusCode::NO_CONTENT.into_response()),
        false => Err(Refusal::overloaded("the bucket cannot take the report just now")),
    }
}
