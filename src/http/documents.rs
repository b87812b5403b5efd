//! Builds the JSON responses: the API's root, manifests, tag lists and referrers.

use std::time::Duration;

use axum::{
    body::Body,
    http::{
        Method,
        header::{CONTENT_LENGTH, CONTENT_SECURITY_POLICY, CONTENT_TYPE, LINK, WARNING},
    },
    response::{IntoResponse, Response},
};
use futures_util::stream;
use serde_json::json;
use tokio::time::{timeout, timeout_at};

use super::{Api, CONTENT_DIGEST, Pull, error::Refusal, nodes, route::Route, text};
use crate::{
    indexes::{self, Asker, Query, Referrers},
    manifests::{Resolved, Tags},
    oci::{Digest, Manifest, media_type},
    soci,
    starts::Outcome,
    upstream::{PRODUCT, Remote},
};

/// The snapshotter gives a whole request 300 s.
const LONGEST_HOLD: Duration = Duration::from_secs(280);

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
        // Whoever pushed the manifest chose its media type, so a browser must not run it as a page.
        (CONTENT_SECURITY_POLICY, text("sandbox")),
    ];
    let warning = warning.map(|warning| [(WARNING, text(format_args!("299 - \"{warning}\"")))]);
    (headers, warning, manifest.bytes.clone()).into_response()
}

/// Answers once the manifest has passed the gate. The snapshotter waits only 3 s for headers, so if that takes longer,
/// the body is held back. A body that never comes has the same effect as a refusal.
pub async fn manifest_for_snapshotter(api: &Api, pull: &Pull, resolved: &Resolved) -> Result<Response, Refusal> {
    let (remote, is_get) = (pull.pass.remote.clone(), pull.request.method == Method::GET);
    let (indexes, starts, node) = (&api.registry.indexes, api.registry.starts.clone(), nodes::named(&api.nodes, pull));
    let (gate, own, arrived) = (indexes.gate.clone(), resolved.manifest.clone(), pull.arrived);
    let longest = indexes.rules.of(remote.id()).index_wait.min(LONGEST_HOLD);
    let mut admitted = Box::pin(async move {
        let admitted = gate.admit(remote.clone(), own.clone()).await;
        // A snapshotter fetches an image's manifest to look for a v2 index, so its start begins here.
        if is_get && own.image().is_some_and(|image| image.annotations.contains_key(soci::INDEX_ANNOTATION)) {
            let outcome = if admitted.is_ok() { Outcome::Lazy } else { Outcome::NoIndex };
            let image = soci::source_of(&own).unwrap_or(own.digest);
            starts.answered(remote.id(), node, image, outcome, arrived.elapsed());
        }
        admitted.map(|()| own.bytes)
    });
    let mut response = manifest(resolved);
    match timeout_at(arrived + Query::PAGE_WAIT, &mut admitted).await {
        Ok(admitted) => drop(admitted.map_err(|error| Refusal::failed(&error, &pull.route.object))?),
        Err(_) if !is_get => return Err(Refusal::late()),
        Err(_) => {
            let late = || Err(indexes::Error::Withheld("its index is still being checked".into()));
            let body = async move {
                timeout(longest.saturating_sub(arrived.elapsed()), admitted).await.unwrap_or_else(|_| late())
            };
            response.headers_mut().insert(CONTENT_LENGTH, resolved.manifest.bytes.len().into());
            *response.body_mut() = Body::from_stream(stream::once(body));
        }
    }
    Ok(response)
}

pub async fn tags(tags: &Tags, remote: &Remote, route: &Route) -> Result<Response, Refusal> {
    let count = number(route, "n")?.map_or(usize::MAX, |count| count as usize);
    let page = tags.list(remote, route.parameter("last").as_deref(), count).await;
    let (tags, more) = page.map_err(|error| Refusal::failed(&error, &route.object))?;
    let link = tags.last().filter(|_| more).map(|last| [(LINK, route.next_page("last", last))]);
    let body = json!({ "name": route.name(), "tags": tags }).to_string();
    Ok(([(CONTENT_TYPE, "application/json")], link, body).into_response())
}

pub async fn referrers(api: &Api, pull: &Pull, subject: Digest, asker: Asker) -> Result<Response, Refusal> {
    let (registry, remote, route) = (&api.registry, &pull.pass.remote, &pull.route);
    // A media type has no spaces, so a space here is a `+` that the client did not encode.
    let artifact_type = route.parameter("artifactType").map(|wanted| wanted.replace(' ', "+"));
    // The time waited so far travels in the URL, so that a client's wait is bounded across restarts and replicas.
    let waited = Duration::from_millis(number(route, "waited")?.unwrap_or(0));
    let deadline = pull.arrived + Query::PAGE_WAIT;
    let query = Query { subject, artifact_type: artifact_type.as_deref(), waited, deadline, asker };
    let found = registry.referrers(remote, query).await;
    let (manifests, link) = match found.map_err(|error| Refusal::failed(&error, &route.object))? {
        Referrers::Complete(manifests) => {
            if query.wants_index() && matches!(asker, Asker::Snapshotter(_)) {
                registry.note_answer(remote, nodes::named(&api.nodes, pull), query, &manifests);
            }
            (manifests, None)
        }
        Referrers::Building { waited } => {
            (Vec::new(), Some([(LINK, route.next_page("waited", &waited.as_millis().to_string()))]))
        }
    };
    let filtered = artifact_type.map(|_| [("oci-filters-applied", "artifactType")]);
    let body = Manifest::list_of(&manifests).bytes;
    Ok(([(CONTENT_TYPE, media_type::OCI_INDEX)], filtered, link, body).into_response())
}

fn number(route: &Route, name: &str) -> Result<Option<u64>, Refusal> {
    route.parameter(name).map(|value| value.parse().map_err(|_| Refusal::invalid_parameter(name))).transpose()
}
