//! What a node's agent and the proxy say to each other, beyond the distribution API.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use crate::oci::{Descriptor, Digest};

/// The request header that marks a request as an agent's. It holds a random key, which stands for the node.
pub const NODE_HEADER: &str = "soci-proxy-node";
/// The request header that holds an [`Intent`].
pub const INTENT_HEADER: &str = "soci-proxy-intent";
/// The request header that holds a ticket from an [`Offer`].
pub const TICKET_HEADER: &str = "soci-proxy-ticket";
/// The header of a 403 that an operator's denial has caused. A node must not turn to the registry after it.
pub const DENIED_HEADER: &str = "soci-proxy-denied";

/// What an agent's request is for. A request without an intent is part of an ordinary pull.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent<'a> {
    /// A container waits for the bytes, or soon will. The label is the one that the [`Offer`] gave for the layer.
    Read(&'a str),
    /// The agent is finishing the pull. It asks for no redirect once it has found that it cannot follow them.
    Background { may_redirect: bool },
    /// `doctor` asks for an index, and will start nothing with it.
    Check,
}

impl<'a> Intent<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        match text {
            "background" => Some(Self::Background { may_redirect: true }),
            "background direct" => Some(Self::Background { may_redirect: false }),
            "check" => Some(Self::Check),
            _ => text.strip_prefix("read ").map(Self::Read),
        }
    }
}

impl fmt::Display for Intent<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Read(label) => write!(f, "read {label}"),
            Self::Background { may_redirect: true } => f.write_str("background"),
            Self::Background { may_redirect: false } => f.write_str("background direct"),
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
}

#[derive(Clone, Serialize, Deserialize)]
pub struct OfferedLayer {
    pub blob: Descriptor,
    pub diff_id: Digest,
    /// The label for the reads of this mount. It is empty if the index has no zTOC for the layer.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub label: String,
    /// For the layer's blob and its gzip copy, the tickets that open them without a credential.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub tickets: BTreeMap<Digest, String>,
}

impl Offer {
    pub const FIELD: &str = "soci-proxy.offer";

    /// The chain ID of each layer, which is the name that containerd gives to its snapshot.
    pub fn chains(&self) -> impl Iterator<Item = Digest> {
        self.layers.iter().scan(None, |below: &mut Option<Digest>, OfferedLayer { diff_id, .. }| {
            Some(*below.insert(below.map_or(*diff_id, |below| Digest::of(format!("{below} {diff_id}").as_bytes()))))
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
}

impl NodeStatus {
    /// The path at which the pull listener accepts reports. It cannot clash with a repository, because no repository
    /// name starts with `_`.
    pub const PATH: &str = "/v2/_node";

    pub fn is_within_limits(&self) -> bool {
        let mut texts = [&self.name, &self.version, &self.health].into_iter().chain(&self.findings);
        self.findings.len() <= 32 && texts.all(|text| text.len() <= 253)
    }
}

/// The path under which the pull listener serves its own program, for user data. An architecture's name follows it.
pub const PROGRAM_PATH: &str = "/v2/_agent/";
