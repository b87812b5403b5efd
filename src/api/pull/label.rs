//! Makes and reads the labels that say which mount a read belongs to.
//!
//! A label grants nothing: the read is checked like any other. It is signed for one layer of one repository, so that
//! nobody can invent a trace or add to another node's.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::Pull;
use crate::{
    api::access::{Access, Peer, random},
    base::clock::Timestamp,
    oci::{Digest, RepositoryId},
    starts::Mount,
};

/// A label is three numbers of eight bytes, and their signature.
const FIELDS: usize = 24;
const SIGNATURE: usize = 16;

pub fn of_new_mount(access: &Access, pull: &Pull, layer: Digest) -> String {
    let fields = [u64::from_le_bytes(random()), Timestamp::now().0, address_number(access, &pull.peer)];
    let fields = fields.map(u64::to_le_bytes).concat();
    BASE64_URL_SAFE_NO_PAD
        .encode([&fields[..], &signature(access, pull.pass.remote.id(), &fields, layer)[..SIGNATURE]].concat())
}

/// Returns `None` for a label that is forged, is for another layer, or is too old to teach anything.
pub fn mount_of(access: &Access, repository: &RepositoryId, label: &str, layer: Digest) -> Option<Mount> {
    let mut bytes = [0; FIELDS + SIGNATURE];
    BASE64_URL_SAFE_NO_PAD.decode_slice(label, &mut bytes).ok()?;
    let (fields, given) = bytes.split_at(FIELDS);
    let [id, began, address] = std::array::from_fn(|nth| u64::from_le_bytes(fields.as_chunks().0[nth]));
    let mount = Some(Mount { id, began: Timestamp(began), address }).filter(|own| !own.is_stale(Timestamp::now()))?;
    let expected = signature(access, repository, fields, layer);
    aws_lc_rs::constant_time::verify_slices_are_equal(&expected[..SIGNATURE], given).is_ok().then_some(mount)
}

fn signature(access: &Access, repository: &RepositoryId, fields: &[u8], layer: Digest) -> [u8; 32] {
    access.sign(&[format!("mount {repository}@{layer} ").as_bytes(), fields].concat())
}

/// A number that stands for the place from which a node asks.
pub fn address_number(access: &Access, peer: &Peer) -> u64 {
    let place = format!("address {} {}", peer.address, peer.endpoint.as_deref().unwrap_or_default());
    access.sign(place.as_bytes()).first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}
