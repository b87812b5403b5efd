//! Makes and reads mount URLs.
//!
//! Each holds the `label` of its mount, and may lead on to the gzip copy of its layer.

use std::borrow::Cow;

use axum::http::{
    header::{ACCEPT_ENCODING, RANGE, REFERER, USER_AGENT},
    request::Parts,
};

use super::PRODUCT;
use crate::{
    api::{
        access::Access,
        pull::{Pull, blob::BlobRead, label},
        refusal::Refusal,
    },
    base::version::{Version, release_in},
    cache::{self, RepoBlob, Wanted},
    starts::Mount,
};

/// The parameter that makes a URL a mount URL.
pub const LABEL: &str = "mount";
/// The parameter of a mount URL whose reads are never redirected, on any replica.
const DIRECT: &str = "direct";
/// The parameter that leads a mount URL to the copy of recipe 1. Its value is the copy's size, or 0 if that was unknown.
const COPY: &str = "gzip1";
/// The parameter of a mount URL whose client asked for the gzip copy by its own digest.
const NAMED: &str = "named";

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
    let mut query = pull.route.query_with(LABEL, &label::of_new_mount(access, pull, blob.layer()));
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
