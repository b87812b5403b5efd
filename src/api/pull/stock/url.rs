//! Makes and reads mount URLs.
//!
//! A URL's label says which mount a read belongs to, and grants nothing: the read is checked like any other. It is
//! signed for one layer of one repository, so that nobody can invent a trace or add to another node's.

use std::borrow::Cow;

use axum::http::{
    header::{ACCEPT_ENCODING, RANGE, REFERER, USER_AGENT},
    request::Parts,
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};

use super::PRODUCT;
use crate::{
    api::{
        access::{Access, Peer, random},
        pull::{Pull, blob::BlobRead},
        refusal::Refusal,
    },
    base::{
        clock::Timestamp,
        version::{Version, release_in},
    },
    cache::{self, RepoBlob, Wanted},
    oci::Digest,
    starts::{Mount, NodeId},
};

/// The parameter that makes a URL a mount URL.
pub const LABEL: &str = "mount";
/// The parameter of a mount URL whose reads are never redirected, on any replica.
const DIRECT: &str = "direct";
/// The parameter that leads a mount URL to the copy of recipe 1. Its value is the copy's size, or 0 if that was unknown.
const COPY: &str = "gzip1";
/// The parameter of a mount URL whose client asked for the gzip copy by its own digest.
const NAMED: &str = "named";

/// A label is four numbers of eight bytes, and their signature.
const FIELDS: usize = 32;
const SIGNATURE: usize = 16;

/// What a snapshotter is doing with a blob.
pub enum Errand<'a> {
    /// It asks for the first two bytes at the blob's own URL, with which a mount begins.
    NewMount,
    MountRead {
        label: Cow<'a, str>,
        may_redirect: bool,
    },
    /// It fetches a part of an index, or a layer that it unpacks itself.
    Fetch,
}

/// Returns the request's errand and, if it is for the gzip copy of its layer, the copy's size as the URL states it.
pub fn parse<'a>(read: &BlobRead<'a>) -> Result<(Errand<'a>, Option<u64>), Refusal> {
    let Pull { request, route, .. } = read.pull;
    let (is_first, has) = (read.ranges.only() == Some(Mount::FIRST_RANGE), |name| route.parameter(name).is_some());
    Ok(match route.parameter(LABEL) {
        None => (if is_first { Errand::NewMount } else { Errand::Fetch }, None),
        // A parallel pull checks the digest of what it receives, so it gets the blob that it first asked for.
        Some(_) if !is_first && !read.is_head() && is_parallel_pull(request) => {
            (Errand::Fetch, route.number(COPY)?.filter(|_| has(NAMED)))
        }
        Some(label) => (Errand::MountRead { label, may_redirect: !has(DIRECT) }, route.number(COPY)?),
    })
}

/// The snapshotter's parallel pull begins each layer as a mount does, and remembers the redirect. From version 0.15 its
/// requests have a `Referer`. Before that, they differ from a mount's only in `Accept-Encoding`, which a load balancer
/// may remove.
fn is_parallel_pull(request: &Parts) -> bool {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let is_old = || {
        let version = header(USER_AGENT).and_then(|agent| release_in(agent.strip_prefix(PRODUCT)?.strip_prefix('/')?));
        version.is_some_and(|version| (Version::new(0, 10, 0)..Version::new(0, 15, 0)).contains(&version))
    };
    header(RANGE).is_none() || header(REFERER).is_some() || (header(ACCEPT_ENCODING) != Some("identity") && is_old())
}

/// Makes the URL of a new mount. It is relative, so it holds under whatever scheme, host and path the client knows us by.
pub async fn of_new_mount(
    access: &Access,
    pull: &Pull,
    blob: &RepoBlob,
    is_direct: bool,
) -> Result<String, cache::Error> {
    let fields = [
        u64::from_le_bytes(random()),
        Timestamp::now().0,
        node_number(access, pull),
        address_number(access, &pull.peer),
    ];
    let fields = fields.map(u64::to_le_bytes).concat();
    let label = [&fields[..], &signature(access, pull, &fields, blob.layer())[..SIGNATURE]].concat();
    let mut query = pull.route.query_with(LABEL, &BASE64_URL_SAFE_NO_PAD.encode(label));
    if is_direct {
        query += &format!("&{DIRECT}=1");
    }
    Ok(match blob.copy_of() {
        // A variant names the copy itself. Its mount reads under the layer's digest too, which is all that is needed to
        // make the copy again.
        Some(layer) => format!("./{layer}?{query}&{NAMED}=1&{COPY}={}", blob.size()),
        None if blob.is_zstd().await? => {
            format!("?{query}&{COPY}={}", blob.known_copy(Wanted::Size).await?.map_or(0, |copy| copy.size()))
        }
        None => format!("?{query}"),
    })
}

/// Returns `None` for a label that is forged, is for another layer, or is too old to teach anything.
pub fn mount_of(access: &Access, pull: &Pull, label: &str, layer: Digest) -> Option<Mount> {
    let mut bytes = [0; FIELDS + SIGNATURE];
    BASE64_URL_SAFE_NO_PAD.decode_slice(label, &mut bytes).ok()?;
    let (fields, given) = bytes.split_at(FIELDS);
    let [id, began, node, address] = std::array::from_fn(|nth| u64::from_le_bytes(fields.as_chunks().0[nth]));
    let mount =
        Some(Mount { id, began: Timestamp(began), node, address }).filter(|own| !own.is_stale(Timestamp::now()))?;
    let expected = signature(access, pull, fields, layer);
    aws_lc_rs::constant_time::verify_slices_are_equal(&expected[..SIGNATURE], given).is_ok().then_some(mount)
}

fn signature(access: &Access, pull: &Pull, fields: &[u8], layer: Digest) -> [u8; 32] {
    access.sign(&[format!("mount {}@{layer} ", pull.pass.remote.id()).as_bytes(), fields].concat())
}

/// A number that stands for a node: for its snapshotter's key if it has one, and otherwise for its address.
pub fn node_number(access: &Access, pull: &Pull) -> u64 {
    pull.client.key().map_or_else(|| address_number(access, &pull.peer), NodeId::short)
}

fn address_number(access: &Access, peer: &Peer) -> u64 {
    let place = format!("address {} {}", peer.address, peer.endpoint.as_deref().unwrap_or_default());
    access.sign(place.as_bytes()).first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_from_ten_to_fourteen_are_told_by_their_encoding() {
        let is_parallel = |version: &str| {
            let request = axum::http::Request::get("/").header(RANGE, "bytes=9-99");
            is_parallel_pull(
                &request.header(USER_AGENT, format!("{PRODUCT}/{version}")).body(()).unwrap().into_parts().0,
            )
        };
        assert_eq!(["v0.10.0", "0.12.1", "v0.14.1.m"].map(is_parallel), [true; 3]);
        assert_eq!(["v0.9.0", "v0.15.0", "v0.100.0", "v1.12.0"].map(is_parallel), [false; 4]);
    }
}
