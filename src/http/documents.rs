//! The answers that are JSON.

use std::{sync::Arc, time::Duration};

use axum::{
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, LINK, WARNING},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{CONTENT_DIGEST, error::Refusal, route::Route, text};
use crate::{
    oci::{Digest, media_type},
    registry::{Asker, Referrers, Registry, Resolved},
    upstream::{PRODUCT, Remote},
};

pub fn ping() -> Response {
    (
        [
            ("content-type", "application/json"),
            ("docker-distribution-api-version", "registry/2.0"),
            ("server", PRODUCT),
        ],
        "{}",
    )
        .into_response()
}

pub fn manifest(Resolved { manifest, warning }: &Resolved) -> Response {
    let headers = [
        (CONTENT_TYPE, text(&manifest.media_type)),
        (CONTENT_DIGEST, text(manifest.digest)),
        // Whoever pushed it chose the media type.
        (CONTENT_SECURITY_POLICY, text("sandbox")),
    ];
    let warning = warning.map(|warning| [(WARNING, text(format_args!("299 - \"{warning}\"")))]);
    (headers, warning, manifest.bytes.clone()).into_response()
}

pub async fn tags(registry: &Arc<Registry>, remote: &Remote, route: &Route<'_>) -> Result<Response, Refusal> {
    let count = number(route, "n")?.map_or(usize::MAX, |count| count as usize);
    let page = registry.tags(remote, route.parameter("last").as_deref(), count).await;
    let (tags, more) = page.map_err(|error| Refusal::failed(error, &route.object))?;
    let link = tags.last().filter(|_| more).map(|last| [(LINK, route.next_page("last", last))]);
    let body = json!({ "name": route.name, "tags": tags }).to_string();
    Ok(([(CONTENT_TYPE, "application/json")], link, body).into_response())
}

pub async fn referrers(
    registry: &Arc<Registry>,
    remote: &Remote,
    route: &Route<'_>,
    subject: Digest,
    asker: Asker,
) -> Result<Response, Refusal> {
    // A media type has no spaces: one is a `+` that the client did not encode.
    let artifact_type = route.parameter("artifactType").map(|wanted| wanted.replace(' ', "+"));
    // The client carries this, so that its wait is bounded across restarts and replicas.
    let waited = Duration::from_millis(number(route, "waited")?.unwrap_or(0));
    let found = registry.referrers(remote, subject, artifact_type.as_deref(), waited, asker).await;
    let (manifests, link) = match found.map_err(|error| Refusal::failed(error, &route.object))? {
        Referrers::Complete(manifests) => (manifests, None),
        Referrers::Building { waited } => {
            (Vec::new(), Some([(LINK, route.next_page("waited", &waited.as_millis().to_string()))]))
        }
    };
    let filtered = artifact_type.map(|_| [("oci-filters-applied", "artifactType")]);
    let body = json!({ "schemaVersion": 2, "mediaType": media_type::OCI_INDEX, "manifests": manifests }).to_string();
    Ok(([(CONTENT_TYPE, media_type::OCI_INDEX)], filtered, link, body).into_response())
}

fn number(route: &Route<'_>, name: &str) -> Result<Option<u64>, Refusal> {
    route.parameter(name).map(|value| value.parse().map_err(|_| Refusal::invalid_parameter(name))).transpose()
}
