//! Answers a snapshotter's requests for manifests.

use std::time::Duration;

use axum::{
    body::Body,
    http::{Method, header::CONTENT_LENGTH},
    response::Response,
};
use futures_util::stream;
use tokio::time::{timeout, timeout_at};

use super::Stock;
use crate::{
    api::{
        pull::{Pull, documents},
        refusal::Refusal,
    },
    index::{self, Query},
    manifests::Resolved,
    soci,
    starts::timing::StartMode,
};

/// The snapshotter gives a whole request 300 s.
const LONGEST_HOLD: Duration = Duration::from_secs(280);

impl Stock {
    /// Answers once the manifest has passed the gate. If that takes too long for the headers, the body is held back. A
    /// body that never comes has the same effect as a refusal.
    pub async fn manifest(&self, pull: &Pull, resolved: &Resolved) -> Result<Response, Refusal> {
        let (remote, is_get) = (pull.pass.remote.clone(), pull.request.method == Method::GET);
        let (gate, timing, node) = (self.gate.clone(), self.timing.clone(), pull.node());
        let (own, arrived) = (resolved.manifest.clone(), pull.arrived);
        let longest = self.rules.of(remote.id()).index_wait.min(LONGEST_HOLD);
        let mut admitted = Box::pin(async move {
            let admitted = gate.admit(remote.clone(), own.clone()).await;
            // A snapshotter fetches an image's manifest to look for a v2 index, so its start begins here.
            if is_get && own.image().is_some_and(|image| image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
                let mode = if admitted.is_ok() { StartMode::Lazy } else { StartMode::NoIndex };
                let image = soci::source_of(&own).unwrap_or(own.digest);
                timing.answered(remote.id(), node, image, mode, arrived.elapsed());
            }
            admitted.map(|()| own.bytes)
        });
        let mut response = documents::manifest(resolved);
        match timeout_at(arrived + Query::PAGE_WAIT, &mut admitted).await {
            Ok(admitted) => drop(admitted.map_err(|error| Refusal::failed(&error, &pull.route.object))?),
            Err(_) if !is_get => return Err(Refusal::late()),
            Err(_) => {
                let late = || Err(index::Error::Withheld("its index is still being checked".into()));
                let body = async move {
                    timeout(longest.saturating_sub(arrived.elapsed()), admitted).await.unwrap_or_else(|_| late())
                };
                response.headers_mut().insert(CONTENT_LENGTH, resolved.manifest.bytes.len().into());
                *response.body_mut() = Body::from_stream(stream::once(body));
            }
        }
        Ok(response)
    }
}
