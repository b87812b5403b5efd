//! All that the pull listener does only for our agent, which names its node and says what each read is for.

mod offer;
mod program;
mod reports;

use std::sync::Arc;

use axum::{
    http::{Method, request::Parts},
    response::Response,
};

use super::{Pull, PullApi, blob::BlobRead, label};
use crate::{
    api::{listener::Call, refusal::Refusal},
    cache::Cache,
    manifests::Manifests,
    ops::{Nodes, Reports},
    services::Services,
    soci::{INTENT_HEADER, Intent, NODE_HEADER, NodeStatus, PROGRAM_PATH, Pages},
    starts::{Client, Node, NodeId, Purpose, learning::Learning},
    ztoc::Indexer,
};

pub struct Agents {
    cache: Arc<Cache>,
    indexer: Arc<Indexer>,
    learning: Arc<Learning>,
    manifests: Arc<Manifests>,
    nodes: Arc<Nodes>,
    pub(super) reports: Reports,
}

pub fn recognise(request: &Parts) -> Option<Client> {
    request.headers.get(NODE_HEADER).map(|key| Client::Agent(NodeId::of(key.as_bytes())))
}

pub fn intent_of(request: &Parts) -> Option<Intent<'_>> {
    Intent::parse(request.headers.get(INTENT_HEADER)?.to_str().ok()?)
}

/// Whether the request is for one of the routes that [`Agents::answer`] serves.
pub fn is_own_route(request: &Parts) -> bool {
    match (&request.method, request.uri.path()) {
        (&Method::PUT, NodeStatus::PATH | Pages::PATH) => true,
        (method, path) => method == Method::GET && path.starts_with(PROGRAM_PATH),
    }
}

impl Agents {
    pub fn new(services: &Services) -> Self {
        let Services { cache, indexer, learning, manifests, nodes, .. } = services;
        let (cache, indexer, learning) = (cache.clone(), indexer.clone(), learning.clone());
        Self {
            cache,
            indexer,
            learning,
            manifests: manifests.clone(),
            nodes: nodes.clone(),
            reports: services.reports(),
        }
    }

    pub async fn answer(&self, api: &PullApi, call: Call) -> Result<Response, Refusal> {
        if let Some(architecture) = call.request.uri.path().strip_prefix(PROGRAM_PATH) {
            return program::send(architecture).await;
        }
        let node = recognise(&call.request).and_then(Client::key);
        let node = node.ok_or_else(|| reports::invalid("this route needs the node's key in Soci-Proxy-Node"))?;
        match call.request.uri.path() {
            Pages::PATH => self.hear_pages(api, call).await,
            _ => self.hear_status(node, call).await,
        }
    }

    /// The node that has sent a request, with the name that its agent has reported.
    pub fn named_node(&self, pull: &Pull) -> Node {
        Node { name: pull.client.key().and_then(|key| self.nodes.name_of(key)), ..pull.node() }
    }
}

/// Answers an agent's request for a blob.
pub async fn blob(read: &BlobRead<'_>) -> Result<Response, Refusal> {
    let (pull, blob) = (read.pull, read.find(read.ranges.start()).await?);
    let extent = read.extent_of(&blob)?;
    let Some(range) = extent.only().filter(|range| !range.is_empty()) else {
        return read.send(blob, extent, None).await;
    };
    let (id, redirects, intent) = (pull.pass.remote.id(), &read.api.redirects, intent_of(&pull.request));
    let purpose = match intent {
        _ if blob.is_generated() => Some(Purpose::Index),
        Some(Intent::Read(label) | Intent::Ahead { label, .. }) => {
            let mount = label::mount_of(&read.api.access, id, label, blob.layer());
            Some(Purpose::LazyRead { mount, is_background: false })
        }
        Some(Intent::Background { .. }) => Some(Purpose::LazyRead { mount: None, is_background: true }),
        Some(Intent::Check) | None => Purpose::if_download(pull.client, &blob, range),
    };
    let tally = purpose.and_then(|purpose| read.note(&blob, range, purpose));
    let is_redirected = match intent {
        Some(Intent::Background { may_redirect }) => {
            may_redirect && (redirects.are_for_background(id, &blob) || redirects.are_wanted(id, &blob))
        }
        Some(Intent::Ahead { may_redirect, .. }) => may_redirect && redirects.are_for_reading_ahead(id, &blob),
        _ => !blob.is_generated() && redirects.are_wanted(id, &blob),
    };
    if is_redirected && let Some(url) = Box::pin(read.signed_url(&blob, false)).await {
        return Ok(read.redirect_to(&url, &blob, range));
    }
    read.send(blob, extent, tally).await
}
