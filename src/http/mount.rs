//! Answers the request with which a snapshotter begins a mount, by a redirect to that mount's own URL.
//!
//! The snapshotter sends every read of a mount to wherever its first request ends up. The location is relative, so it
//! holds under whatever scheme, host and path the client knows us by.

use axum::{
    http::{
        StatusCode,
        header::{CACHE_CONTROL, LOCATION},
    },
    response::{IntoResponse, Response},
};

use super::{Pull, copy, nodes, text};
use crate::{
    access::Access,
    cache::{self, RepoBlob, Wanted},
};

/// The parameter that makes a URL a mount URL.
pub const LABEL: &str = "mount";

/// Whether the mount of this blob reads a gzip copy.
pub async fn reads_copy(blob: &RepoBlob) -> Result<bool, cache::Error> {
    Ok(blob.copy_of().is_some() || blob.is_zstd().await?)
}

pub async fn redirect(
    access: &Access,
    Pull { peer, request, route, pass }: &Pull,
    blob: &RepoBlob,
) -> Result<Response, cache::Error> {
    let layer = blob.copy_of().unwrap_or(blob.digest());
    let label = access.label_mount(peer, nodes::sender(request), pass.remote.id(), layer);
    let query = route.query_with(LABEL, &label);
    let location = match blob.copy_of() {
        // A variant names the copy itself. Its mount reads under the layer's digest too, which is all that is needed to
        // make the copy again.
        Some(layer) => format!("./{layer}?{query}&{}={}", copy::SIZE, blob.size()),
        None if blob.is_zstd().await? => {
            let size = blob.known_copy(Wanted::Size).await?.map_or(0, |copy| copy.size());
            format!("?{query}&{}={size}", copy::SIZE)
        }
        None => format!("?{query}"),
    };
    Ok((StatusCode::TEMPORARY_REDIRECT, [(LOCATION, text(location)), (CACHE_CONTROL, text("no-store"))])
        .into_response())
}
