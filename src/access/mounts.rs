//! Makes and checks the labels in mount URLs.
//!
//! A label says which mount a read belongs to, and grants nothing: the read is checked like any other. It is signed
//! for one layer of one repository, so that nobody can invent a trace or add to another node's.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::{Access, Peer, keys::random};
use crate::{
    clock::Timestamp,
    indexes::NodeId,
    learning::Mount,
    oci::{Digest, RepositoryId},
};

/// A label is four numbers of eight bytes, and their signature.
const FIELDS: usize = 32;
const SIGNATURE: usize = 16;

impl Access {
    /// A number that stands for a node: for its snapshotter's key if it has one, and otherwise for its address.
    pub fn name_node(&self, peer: &Peer, node: Option<NodeId>) -> u64 {
        node.map(NodeId::short).unwrap_or_else(|| {
            let place = format!("address {} {}", peer.address, peer.endpoint.as_deref().unwrap_or_default());
            self.keys().sign(place.as_bytes()).first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
        })
    }

    pub fn label_mount(&self, peer: &Peer, node: Option<NodeId>, repository: &RepositoryId, layer: Digest) -> String {
        let fields =
            [u64::from_le_bytes(random()), Timestamp::now().0, self.name_node(peer, node), self.name_node(peer, None)];
        let fields = fields.map(u64::to_le_bytes).concat();
        BASE64_URL_SAFE_NO_PAD.encode([&fields[..], &self.signature(&fields, repository, layer)[..SIGNATURE]].concat())
    }

    /// Returns `None` for a label that is forged, is for another layer, or is too old to teach anything.
    pub fn mount_of(&self, label: &str, repository: &RepositoryId, layer: Digest) -> Option<Mount> {
        let mut bytes = [0; FIELDS + SIGNATURE];
        BASE64_URL_SAFE_NO_PAD.decode_slice(label, &mut bytes).ok()?;
        let (fields, signature) = bytes.split_at(FIELDS);
        let [id, began, node, address] = std::array::from_fn(|nth| u64::from_le_bytes(fields.as_chunks().0[nth]));
        let mount =
            Some(Mount { id, began: Timestamp(began), node, address }).filter(|own| !own.is_stale(Timestamp::now()))?;
        let expected = self.signature(fields, repository, layer);
        aws_lc_rs::constant_time::verify_slices_are_equal(&expected[..SIGNATURE], signature).is_ok().then_some(mount)
    }

    fn signature(&self, fields: &[u8], repository: &RepositoryId, layer: Digest) -> [u8; 32] {
        self.keys().sign(&[format!("mount {repository}@{layer} ").as_bytes(), fields].concat())
    }
}
