//! What a node's agent and the proxy say to each other, beyond the distribution API.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::GzipCopy;
use crate::oci::{Descriptor, Digest};

/// The request header that marks a request as an agent's. It holds a random key, which stands for the node.
pub const NODE_HEADER: &str = "soci-proxy-node";
/// The request header that holds an [`Intent`].
pub const INTENT_HEADER: &str = "soci-proxy-intent";
/// The request header that holds a ticket from an [`Offer`].
pub const TICKET_HEADER: &str = "soci-proxy-ticket";
/// The header of a 403 that an operator's denial has caused. A node must not turn to the registry after it.
pub const DENIED_HEADER: &str = "soci-proxy-denied";
/// The field of an empty list of referrers in which the proxy tells an [`Intent::Check`] why the image has no index.
pub const OBSTACLE_FIELD: &str = "soci-proxy.obstacle";

/// What an agent's request is for. A request without an intent is part of an ordinary pull.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent<'a> {
    /// A container waits for the bytes. The label is the one that the [`Offer`] gave for the layer.
    Read(&'a str),
    /// A container will soon need the bytes, which are a frame of a start pack or a span.
    Ahead { label: &'a str, may_redirect: bool },
    /// The agent is finishing the pull. It asks for no redirect once it has found that it cannot follow them.
    Background { may_redirect: bool },
    /// The client asks whether there is an index, and will start nothing with it.
    Check,
}

impl<'a> Intent<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let (text, may_redirect) = text.strip_suffix(" direct").map_or((text, true), |text| (text, false));
        match text.split_once(' ') {
            Some(("read", label)) => Some(Self::Read(label)),
            Some(("ahead", label)) => Some(Self::Ahead { label, may_redirect }),
            None if text == "background" => Some(Self::Background { may_redirect }),
            _ => (text == "check").then_some(Self::Check),
        }
    }

    /// Returns `None` for an intent that has no say in redirects.
    pub fn may_redirect(&mut self) -> Option<&mut bool> {
        match self {
            Self::Ahead { may_redirect, .. } | Self::Background { may_redirect } => Some(may_redirect),
            Self::Read(_) | Self::Check => None,
        }
    }
}

impl fmt::Display for Intent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direct = |may_redirect| if may_redirect { "" } else { " direct" };
        match *self {
            Self::Read(label) => write!(f, "read {label}"),
            Self::Ahead { label, may_redirect } => write!(f, "ahead {label}{}", direct(may_redirect)),
            Self::Background { may_redirect } => write!(f, "background{}", direct(may_redirect)),
            Self::Check => f.write_str("check"),
        }
    }
}

/// What the proxy adds to an agent's list of referrers, under [`Offer::FIELD`], when it has an index for the image.
///
/// Whoever can push to a registry can have it list any index, but cannot add a field to the list. So this field is also
/// what tells the agent that the index is one that the proxy has checked.
#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub index: Digest,
    /// All of the image's layers, lowest first.
    pub layers: Vec<OfferedLayer>,
    /// Whether the proxy would like a report of the [`Pages`](super::Pages) that this start reads.
    pub wants_pages: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OfferedLayer {
    pub blob: Descriptor,
    pub diff_id: Digest,
    /// This is `None` if the index has no zTOC for the layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lazy: Option<LazyOffer>,
    /// The tickets that open the layer's blob, and those that are made from it, without a credential.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tickets: BTreeMap<Digest, String>,
}

/// What an agent needs in order to mount a layer lazily. It stores this with the layer.
#[derive(Clone, Serialize, Deserialize)]
pub struct LazyOffer {
    /// What tells the proxy that a read belongs to this mount.
    pub label: String,
    pub span_size: u64,
    pub outline: BlobRef,
    /// A plain archive has no windows.
    pub windows: Option<BlobRef>,
    /// The table of the layer's start pack.
    pub pack: Option<BlobRef>,
    pub copy: Option<GzipCopy>,
}

/// A blob that the proxy has generated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlobRef {
    pub digest: Digest,
    pub size: u64,
}

impl BlobRef {
    pub fn of(bytes: &[u8]) -> Self {
        Self { digest: Digest::of(bytes), size: bytes.len() as u64 }
    }
}

impl Offer {
    pub const FIELD: &str = "soci-proxy.offer";

    /// The chain ID of each layer, which is the name that containerd gives to its snapshot.
    pub fn chains(&self) -> impl Iterator<Item = Digest> {
        self.layers.iter().scan(None, |below: &mut Option<Digest>, OfferedLayer { diff_id, .. }| {
            Some(*below.insert(below.map_or(*diff_id, |below| diff_id.chained_on(below))))
        })
    }
}

/// What an agent says of its node, for operators to read. Any client can send it, so it is only text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub name: String,
    pub version: String,
    /// This is `ok`, `agent-stopped`, or the code of `doctor`'s worst finding.
    pub health: String,
    /// The codes of all of `doctor`'s findings, warnings included.
    pub findings: Vec<String>,
    /// The layers that the agent holds, finished or not.
    pub layers: usize,
    /// The images that still need the proxy or their registry. A node with more than [`Self::MOST`] names only that many.
    pub unfinished: Vec<String>,
}

impl NodeStatus {
    /// The path at which the pull listener accepts reports. It cannot clash with a repository, because no repository
    /// name starts with `_`.
    pub const PATH: &str = "/v2/_node";

    /// The most findings, and the most images.
    pub const MOST: usize = 32;
    /// The most bytes of a text.
    pub const LONGEST: usize = 253;

    pub fn texts(&self) -> impl Iterator<Item = &String> {
        [&self.name, &self.version, &self.health].into_iter().chain(&self.findings).chain(&self.unfinished)
    }

    pub fn is_within_limits(&self) -> bool {
        self.findings.len().max(self.unfinished.len()) <= Self::MOST
            && self.texts().all(|text| text.len() <= Self::LONGEST)
    }

    /// The same status with these unfinished images, as far as they fit. An image's name is ASCII.
    pub fn with_unfinished<'a>(self, images: impl IntoIterator<Item = &'a String>) -> Self {
        let cut = |name: &String| name.chars().take(Self::LONGEST).collect();
        Self { unfinished: images.into_iter().take(Self::MOST).map(cut).collect(), ..self }
    }
}

/// The path under which the pull listener serves its own program, for user data. An architecture's name follows it.
pub const PROGRAM_PATH: &str = "/v2/_agent/";
