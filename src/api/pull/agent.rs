//! All that the pull listener does only for our agent, which names its node and says what each read is for.

mod program;
mod reports;

use std::sync::Arc;

use axum::{
    http::{Method, request::Parts},
    response::Response,
};

use super::{Pull, blob::BlobRead, label};
use crate::{
    api::{access::Access, listener::Call, refusal::Refusal},
    cache::Cache,
    manifests::{Manifests, config_of},
    oci::{Descriptor, Digest},
    ops::Nodes,
    pull,
    services::Services,
    soci::{self, INTENT_HEADER, Intent, NODE_HEADER, NodeStatus, Offer, OfferedLayer, PROGRAM_PATH, Pages},
    starts::{Client, Node, NodeId, Purpose, learning::Learning},
    upstream::Upstreams,
};

pub struct Agents {
    cache: Arc<Cache>,
    learning: Arc<Learning>,
    manifests: Arc<Manifests>,
    nodes: Arc<Nodes>,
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
        (&Method::PUT, NodeStatus::PATH) | (&Method::GET | &Method::PUT, Pages::PATH) => true,
        (method, path) => method == Method::GET && path.starts_with(PROGRAM_PATH),
    }
}

impl Agents {
    pub fn new(Services { cache, learning, manifests, nodes, .. }: &Services) -> Self {
        Self { cache: cache.clone(), learning: learning.clone(), manifests: manifests.clone(), nodes: nodes.clone() }
    }

    pub async fn answer(&self, upstreams: &Upstreams, call: Call) -> Result<Response, Refusal> {
        if let Some(architecture) = call.request.uri.path().strip_prefix(PROGRAM_PATH) {
            return program::send(architecture).await;
        }
        let node = recognise(&call.request).and_then(Client::key);
        let node = node.ok_or_else(|| reports::invalid("this route needs the node's key in Soci-Proxy-Node"))?;
        match call.request.uri.path() {
            Pages::PATH => self.hear_pages(upstreams, node, call).await,
            _ => self.hear_status(node, call).await,
        }
    }

    /// The node that has sent a request, with the name that its agent has reported.
    pub fn named_node(&self, pull: &Pull) -> Node {
        Node { name: pull.client.key().and_then(|key| self.nodes.name_of(key)), ..pull.node() }
    }

    /// Tells an agent all that it needs, beside the index, to mount the image's layers and to finish them.
    pub async fn offer(&self, access: &Access, pull: &Pull, image: Digest, index: Digest) -> Result<Offer, Refusal> {
        let remote = &pull.pass.remote;
        let read = async {
            let (image, index) =
                tokio::try_join!(self.manifests.get(remote, image), self.manifests.get(remote, index))?;
            let Some((image, index)) = image.image().zip(index.image()) else { return Ok(Default::default()) };
            let diff_ids = config_of(&self.cache, remote, &image).await?.map(|config| config.diff_ids);
            Ok::<_, pull::Error>((image.layers, diff_ids.unwrap_or_default(), soci::indexed_layers(&index)))
        };
        let (layers, diff_ids, indexed) = read.await.map_err(|error| Refusal::failed(&error, &pull.route.object))?;
        let offered = |(Descriptor { media_type, digest, size, .. }, diff_id)| {
            let own = indexed.iter().find(|own| own.layer.digest == digest);
            let blobs = own.into_iter().flat_map(|own| [digest, own.name(true)]);
            OfferedLayer {
                blob: Descriptor { media_type, ..Descriptor::new("", digest, size) },
                diff_id,
                label: own.map(|_| label::of_new_mount(access, pull, digest)).unwrap_or_default(),
                tickets: blobs.filter_map(|blob| Some((blob, access.ticket(&pull.pass, blob)?))).collect(),
            }
        };
        Ok(Offer { index, layers: layers.into_iter().zip(diff_ids).map(offered).collect() })
    }
}

/// Answers an agent's request for a blob.
pub async fn blob(read: &BlobRead<'_>) -> Result<Response, Refusal> {
    let (pull, blob) = (read.pull, read.find(read.ranges.start()).await?);
    let extent = read.extent_of(&blob)?;
    let Some(range) = extent.only().filter(|range| !range.is_empty()) else {
        return read.send(blob, extent, None).await;
    };
    let intent = intent_of(&pull.request);
    let purpose = match intent {
        _ if blob.is_generated() => Some(Purpose::Index),
        Some(Intent::Read(label)) => {
            let mount = label::mount_of(&read.api.access, pull, label, blob.layer());
            Some(Purpose::LazyRead { mount, is_background: false })
        }
        Some(Intent::Background { .. }) => Some(Purpose::LazyRead { mount: None, is_background: true }),
        Some(Intent::Check) | None => Purpose::if_download(pull.client, &blob, range),
    };
    let tally = purpose.and_then(|purpose| read.note(&blob, range, purpose));
    let redirect = match intent {
        Some(Intent::Background { may_redirect: false }) => None,
        Some(Intent::Background { .. }) if read.api.redirects.are_for_background(pull.pass.remote.id(), &blob) => {
            Box::pin(read.signed_url(&blob, false)).await.map(|url| read.redirect_to(&url, &blob, range))
        }
        _ => read.redirect(&blob, range, false).await,
    };
    match redirect {
        Some(redirect) => Ok(redirect),
        None => read.send(blob, extent, tally).await,
    }
}
