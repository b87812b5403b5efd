//! Sends a client to a signed URL for a blob.

use std::{ops::Range, sync::atomic::Ordering::Relaxed};

use axum::{
    http::{StatusCode, header::LOCATION},
    response::{IntoResponse, Response},
};

use super::{CONTENT_DIGEST, Pull, blob::BlobRead};
use crate::{
    api::text,
    cache::RepoBlob,
    pull::SignedUrl,
    telemetry::metrics::{METRICS, REDIRECTED},
};

impl BlobRead<'_> {
    /// Redirects the request, if all requests for the blob are to be redirected now and there is a URL. Set `afresh` for
    /// a client whose last URL may just have expired.
    pub async fn redirect(&self, blob: &RepoBlob, range: &Range<u64>, afresh: bool) -> Option<Response> {
        if !self.api.redirects.are_wanted(self.pull.pass.remote.id(), blob) {
            return None;
        }
        Some(self.redirect_to(&Box::pin(self.signed_url(blob, afresh)).await?, blob, range))
    }

    /// Returns a URL that this client can follow. One with plain HTTP would downgrade a TLS client, and a client that
    /// uses us as its forward proxy would send the request for it back here.
    pub async fn signed_url(&self, blob: &RepoBlob, afresh: bool) -> Option<SignedUrl> {
        let Pull { peer, request, pass, .. } = self.pull;
        let url = self.api.redirects.signed_url(&pass.remote, blob, afresh).await?;
        (url.as_str().starts_with("https:") || (!peer.is_tls && request.uri.scheme().is_none())).then_some(url)
    }

    pub fn redirect_to(&self, url: &SignedUrl, blob: &RepoBlob, range: &Range<u64>) -> Response {
        METRICS.redirected.add(range.end - range.start, &[]);
        REDIRECTED.fetch_add(range.end - range.start, Relaxed);
        let headers = [(LOCATION, text(url.as_str())), (CONTENT_DIGEST, text(blob.digest()))];
        (StatusCode::TEMPORARY_REDIRECT, headers).into_response()
    }
}
