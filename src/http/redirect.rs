//! Answers with redirects: a snapshotter's first request for a layer with its mount's own URL, and other requests with
//! signed URLs.
//!
//! The snapshotter sends every read of a mount to wherever its first request ends up. That location is relative, so it
//! holds under whatever scheme, host and path the client knows us by.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use axum::{
    http::{
        StatusCode,
        header::{ACCEPT_ENCODING, CACHE_CONTROL, LOCATION, RANGE, REFERER, USER_AGENT},
        request::Parts,
    },
    response::{IntoResponse, Response},
};

use super::{Api, CONTENT_DIGEST, Pull, copy, nodes, range::Ranges, text};
use crate::{
    cache::{self, RepoBlob, Wanted},
    learning::Mount,
    registry::MountRead,
    telemetry::metrics::{METRICS, REDIRECTED},
};

/// The parameter that makes a URL a mount URL.
pub const LABEL: &str = "mount";
/// The parameter of a mount URL whose reads are never redirected, on any replica.
const DIRECT: &str = "direct";
/// The parameter of a mount URL whose client asked for the gzip copy by its own digest.
pub const NAMED: &str = "named";

/// Whether a request to a mount URL belongs to the snapshotter's parallel pull.
///
/// That pull begins each layer as a mount does, remembers the redirect, and checks the digest of what it then receives.
/// From version 0.15 its requests have a `Referer`. Before that, they differ from a mount's only in `Accept-Encoding`,
/// which a load balancer may remove.
pub fn is_parallel_pull(request: &Parts, ranges: &Ranges) -> bool {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let version = header(USER_AGENT).and_then(|agent| agent.strip_prefix("soci-snapshotter/"));
    let is_old = version.is_some_and(|version| ("0.10".."0.15").contains(&version.trim_start_matches('v')));
    ranges.only() != Some(Mount::FIRST_RANGE)
        && (header(RANGE).is_none()
            || header(REFERER).is_some()
            || (is_old && header(ACCEPT_ENCODING) != Some("identity")))
}

/// Redirects the request with which a snapshotter begins a mount.
pub async fn begin(api: &Api, pull: &Pull, blob: &RepoBlob) -> Result<Response, cache::Error> {
    let (Api { access, redirects, .. }, Pull { peer, request, route, pass, .. }) = (api, pull);
    // No other server can be trusted to keep a gzip copy, so its mount always comes through us.
    if redirects.are_wanted(pass.remote.id(), blob)
        && blob.copy_of().is_none()
        && !blob.is_zstd().await?
        && let Some(response) = elsewhere(api, pull, blob, Mount::FIRST_RANGE).await
    {
        return Ok(response);
    }
    let (layer, node) = (blob.copy_of().unwrap_or(blob.digest()), nodes::sender(request));
    let mut query = route.query_with(LABEL, &access.label_mount(peer, node, pass.remote.id(), layer));
    if redirects.has_been_refused(&pass.remote, access.name_node(peer, node), layer) {
        query += &format!("&{DIRECT}=1");
    }
    let location = match blob.copy_of() {
        // A variant names the copy itself. Its mount reads under the layer's digest too, which is all that is needed to
        // make the copy again.
        Some(layer) => format!("./{layer}?{query}&{NAMED}=1&{}={}", copy::SIZE, blob.size()),
        None if blob.is_zstd().await? => {
            let size = blob.known_copy(Wanted::Size).await?.map_or(0, |copy| copy.size());
            format!("?{query}&{}={size}", copy::SIZE)
        }
        None => format!("?{query}"),
    };
    Ok((StatusCode::TEMPORARY_REDIRECT, [(LOCATION, text(location)), (CACHE_CONTROL, text("no-store"))])
        .into_response())
}

/// Redirects any client's request to a signed URL, if there is one.
pub async fn elsewhere(api: &Api, pull: &Pull, blob: &RepoBlob, range: Range<u64>) -> Option<Response> {
    let url = api.redirects.signed_url(&pull.pass.remote, blob, range == Mount::FIRST_RANGE).await;
    url.filter(|url| can_follow(pull, url)).map(|url| signed(&url, blob, &range))
}

/// Redirects one read of a mount to a signed URL, if no start waits for it.
pub async fn offload(
    api: &Api,
    pull: &Pull,
    blob: &RepoBlob,
    mount: Option<Mount>,
    range: Range<u64>,
) -> Option<Response> {
    let label = pull.route.parameter(LABEL).filter(|_| pull.route.parameter(DIRECT).is_none())?;
    let node = api.access.name_node(&pull.peer, nodes::sender(&pull.request));
    let read = MountRead { label: &label, mount, node, range: range.clone() };
    let url = api.redirects.for_read(&pull.pass.remote, blob, read, |url| can_follow(pull, url)).await?;
    Some(signed(&url, blob, &range))
}

/// A redirect to plain HTTP would downgrade a TLS client. A client that uses us as its forward proxy would send the
/// redirected request back here.
fn can_follow(Pull { peer, request, .. }: &Pull, url: &str) -> bool {
    url.starts_with("https:") || (!peer.is_tls && request.uri.scheme().is_none())
}

fn signed(url: &str, blob: &RepoBlob, range: &Range<u64>) -> Response {
    METRICS.redirected.add(range.end - range.start, &[]);
    REDIRECTED.fetch_add(range.end - range.start, Relaxed);
    (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, text(url)), (CONTENT_DIGEST, text(blob.digest()))]).into_response()
}
