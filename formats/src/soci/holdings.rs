//! The report in which a node's agent tells the proxy which layers the node already holds.
//!
//! The snapshotter prefetches and background-fetches every layer in an image's index, even one that containerd
//! never asks it to mount because an earlier image brought it. So a node's index must leave those layers out.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::oci::{Descriptor, Digest};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Holdings {
    /// The agent changes this value whenever the proxy should store the report again. A report with an unchanged
    /// revision is only a heartbeat.
    pub revision: u64,
    /// containerd reuses a layer only on top of the same lower layers, so layers are named by their chain IDs.
    pub chains: BTreeSet<ShortChain>,
    /// The seconds after which the node's snapshotter gives up on a mount, and so on its prefetch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mount_timeout: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<NodeStatus>,
}

/// What an agent says of its node, for operators to read. Any client can send it, so it is only text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub name: String,
    pub version: String,
    /// This is `ok`, `agent-stopped`, or the code of `doctor`'s worst finding. It is empty before the first check.
    pub health: String,
    /// The codes of all of `doctor`'s findings, warnings included.
    pub findings: Vec<String>,
}

impl NodeStatus {
    pub fn is_within_limits(&self) -> bool {
        let mut texts = [&self.name, &self.version, &self.health].into_iter().chain(&self.findings);
        self.findings.len() <= 32 && texts.all(|text| text.len() <= 253)
    }
}

/// The first 64 bits of a chain ID. At worst, a collision makes a node download one layer whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShortChain(u64);

impl From<Digest> for ShortChain {
    fn from(chain: Digest) -> Self {
        let text = chain.to_string();
        let first = text.split_once(':').and_then(|(_, hex)| u64::from_str_radix(hex.get(..16)?, 16).ok());
        Self(first.expect("a digest has at least 16 hex digits"))
    }
}

impl Holdings {
    /// The path at which the pull listener accepts reports. It cannot clash with a repository, because no repository
    /// name starts with `_`.
    pub const PATH: &str = "/v2/_node";
    /// The most chains in one report. A node with 100 images of 40 layers each, and no layers in common, has 4,000.
    pub const MAX_CHAINS: usize = 4096;

    /// Returns the layers of an image that the node already holds and so will not mount again.
    pub fn among(&self, layers: &[Descriptor], diff_ids: &[Digest]) -> BTreeSet<Digest> {
        let chains = diff_ids.iter().scan(None, |below: &mut Option<Digest>, &diff_id| {
            Some(*below.insert(below.map_or(diff_id, |below| Digest::of(format!("{below} {diff_id}").as_bytes()))))
        });
        let held = chains.take_while(|&chain| self.chains.contains(&chain.into())).count();
        let (held, needed) = layers.split_at(held.min(layers.len()));
        // An image may use the same layer twice. If the node must mount it higher up, the layer does not count as held.
        held.iter().map(|layer| layer.digest).filter(|&own| needed.iter().all(|layer| layer.digest != own)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_is_held_only_on_top_of_the_same_layers() {
        let [a, b, c] = [b"a", b"b", b"c"].map(|name| Digest::of(name));
        let chains = [a, Digest::of(format!("{a} {b}").as_bytes())].map(ShortChain::from).into();
        let held = |stack: &[Digest]| {
            let layers = Vec::from_iter(stack.iter().map(|&digest| Descriptor::new("", digest, 0)));
            Holdings { chains: BTreeSet::clone(&chains), ..Holdings::default() }.among(&layers, stack)
        };
        assert_eq!(held(&[a, b, c]), [a, b].into());
        assert_eq!(held(&[a, c, b]), [a].into());
        assert_eq!(held(&[c, a, b]), [].into());
        assert_eq!(held(&[a, b, a]), [b].into());
    }
}
