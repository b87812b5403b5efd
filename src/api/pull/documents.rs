//! Builds the JSON responses: the API's root, manifests, tag lists and referrers.

use std::time::Duration;

use axum::{
    http::header::{CONTENT_SECURITY_POLICY, CONTENT_TYPE, LINK, WARNING},
    response::{IntoResponse, Response},
};
use serde_json::{Map, json};

use super::{CONTENT_DIGEST, Pull, PullApi, agent::intent_of};
use crate::{
    api::{refusal::Refusal, text},
    index::{Query, Referrers},
    manifests::Resolved,
    oci::{Digest, Manifest, Referrer, media_type},
    pull::Pulls,
    soci::{self, Intent, OBSTACLE_FIELD, Offer},
    starts::Client,
    store,
    upstream::PRODUCT,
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
        // Whoever pushed the manifest chose its media type, so a browser must not run it as a page.
        (CONTENT_SECURITY_POLICY, text("sandbox")),
    ];
    let warning = warning.map(|warning| [(WARNING, text(format_args!("299 - \"{warning}\"")))]);
    (headers, warning, manifest.bytes.clone()).into_response()
}

pub async fn tags(pulls: &Pulls, Pull { route, pass, .. }: &Pull) -> Result<Response, Refusal> {
    let count = route.number("n")?.map_or(usize::MAX, |count| count as usize);
    let page = pulls.tags(&pass.remote, route.parameter("last").as_deref(), count).await;
    let (tags, more) = page.map_err(|error| Refusal::failed(&error, &route.object))?;
    let link = tags.last().filter(|_| more).map(|last| [(LINK, route.next_page("last", last))]);
    let body = json!({ "name": route.name(), "tags": tags }).to_string();
    Ok(([(CONTENT_TYPE, "application/json")], link, body).into_response())
}

pub async fn referrers(api: &PullApi, pull: &Pull, subject: Digest) -> Result<Response, Refusal> {
    let Pull { route, pass, client, .. } = pull;
    // A media type has no spaces, so a space here is a `+` that the client did not encode.
    let artifact_type = route.parameter("artifactType").map(|wanted| wanted.replace(' ', "+"));
    // The time waited so far travels in the URL, so that a client's wait is bounded across restarts and replicas.
    let waited = Duration::from_millis(route.number("waited")?.unwrap_or(0));
    let deadline = pull.arrived + Query::PAGE_WAIT;
    let query = Query { subject, artifact_type: artifact_type.as_deref(), waited, deadline, client: *client };
    let found = api.pulls.referrers(&pass.remote, query).await;
    let mut extra = None;
    let (manifests, link) = match found.map_err(|error| Refusal::failed(&error, &route.object))? {
        Referrers::Complete(manifests) => {
            if intent_of(&pull.request) == Some(Intent::Check) {
                if manifests.is_empty() {
                    let obstacle = Box::pin(api.agents.reports.obstacle(&pass.remote, subject)).await;
                    extra = obstacle.map(|obstacle| (OBSTACLE_FIELD, json!(obstacle)));
                }
            } else if query.wants_index() && *client != Client::Ordinary {
                if let Some(index) = manifests.first().and_then(Referrer::digest).filter(|_| client.key().is_some()) {
                    extra = Some((Offer::FIELD, json!(Box::pin(api.agents.offer(api, pull, subject, index)).await?)));
                }
                let has_index = manifests.iter().any(|referrer| referrer.is_of_type(soci::INDEX_V1));
                let waited = (!query.waited.is_zero(), query.waited_until_now());
                api.starts.note_answer(pass.remote.id(), api.agents.named_node(pull), subject, has_index, waited);
            }
            (manifests, None)
        }
        Referrers::Building { waited } => {
            (Vec::new(), Some([(LINK, route.next_page("waited", &waited.as_millis().to_string()))]))
        }
    };
    let filtered = artifact_type.map(|_| [("oci-filters-applied", "artifactType")]);
    let list = Manifest::list_of(&manifests);
    let body = match extra {
        Some((name, value)) => store::json(&Map::from_iter(list.fields().into_iter().chain([(name.into(), value)]))),
        None => list.bytes,
    };
    Ok(([(CONTENT_TYPE, media_type::OCI_INDEX)], filtered, link, body).into_response())
}
