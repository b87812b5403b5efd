//! Who asks, and what for. The pull listener works both out once for each request, and the services act on the result.

use std::{net::IpAddr, ops::Range};

use serde::{Deserialize, Serialize};

use super::Mount;
use crate::cache::{RepoBlob, SMALLEST_FULL_PULL_RANGE};

/// The program that has sent a request.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// containerd, Docker, or any other client that downloads what it needs.
    Ordinary,
    /// The stock SOCI snapshotter.
    Stock,
    /// Our agent, which names its node and says what each read is for.
    Agent(NodeId),
}

impl Client {
    pub fn key(self) -> Option<NodeId> {
        if let Self::Agent(key) = self { Some(key) } else { None }
    }
}

/// What a request for one range of a blob is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// A snapshotter fetches a part of an index, such as a zTOC.
    Index,
    /// A node downloads a layer whole, in one request or in several.
    Download { by: Client, is_first: bool },
    /// A snapshotter reads from a lazy layer. `mount` is known if the request has a valid label. No container
    /// waits for a read of the background fetch.
    LazyRead { mount: Option<Mount>, is_background: bool },
}

impl Purpose {
    /// Tells a download by its range, since no stock client says what it is doing.
    pub fn if_download(by: Client, blob: &RepoBlob, range: &Range<u64>) -> Option<Self> {
        let is_large = range.end >= blob.size().min(range.start + SMALLEST_FULL_PULL_RANGE);
        let is_round = [1 << 20, 1_000_000].iter().any(|unit| range.start.is_multiple_of(*unit));
        let is_first = range.start == 0;
        let is_placed = is_first || (is_round && range.start >= SMALLEST_FULL_PULL_RANGE);
        (is_large && is_placed && !blob.is_generated() && !range.is_empty()).then_some(Self::Download { by, is_first })
    }
}

/// The hash of an agent's key.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub [u8; blake3::OUT_LEN]);

impl NodeId {
    pub fn of(key: &[u8]) -> Self {
        Self(blake3::hash(key).into())
    }

    /// The first 64 bits, which is how a mount's label names the node.
    pub fn short(self) -> u64 {
        self.0.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Node {
    pub address: IpAddr,
    /// The PrivateLink endpoint, which tells apart nodes that have one address in different VPCs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// A hash of the agent's key. No other client sends one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<u64>,
    /// The host name that the node's agent has reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
}

impl Node {
    pub fn may_be(&self, other: &Self) -> bool {
        (self.address, &self.endpoint) == (other.address, &other.endpoint)
            && self.key.zip(other.key).is_none_or(|(own, other)| own == other)
    }
}
