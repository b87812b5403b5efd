use std::sync::Arc;

use axum::{
    extract::{self, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Behaviour, Fault, Repository, Seen, State, body};
use crate::media_type;

const TAGS_A_PAGE: usize = 3;

pub(super) async fn answer(extract::State(state): extract::State<Arc<State>>, request: Request) -> Response {
    let (request, _) = request.into_parts();
    let seen = Seen {
        method: request.method.to_string(),
        path: request.uri.path().into(),
        query: request.uri.query().unwrap_or_default().into(),
        headers: request.headers,
    };
    state.requests.lock().push(seen.clone());
    let (behaviour, fault) = (state.behaviour.lock().clone(), state.faults.lock()(&seen));
    let delay = if let Some(Fault::Delay(delay)) = fault { delay } else { behaviour.latency };
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    match fault {
        Some(Fault::Status(status)) => refuse(status, "INJECTED"),
        Some(Fault::Page(content_type, body)) => ([("content-type", content_type)], body).into_response(),
        fault => Exchange { state, behaviour, seen, fault }.route(),
    }
}

fn refuse(status: u16, code: &str) -> Response {
    let body = json!({ "errors": [{ "code": code, "message": "from the fake origin" }] }).to_string();
    (StatusCode::from_u16(status).expect("a status"), [("content-type", "application/json")], body).into_response()
}

pub(super) struct Exchange {
    pub state: Arc<State>,
    pub behaviour: Behaviour,
    pub seen: Seen,
    pub fault: Option<Fault>,
}

impl Exchange {
    fn route(&self) -> Response {
        let Self { state, behaviour, seen, .. } = self;
        if seen.path == "/token" {
            return json!({ "token": self.token(&seen.parameter("scope").unwrap_or_default()) })
                .to_string()
                .into_response();
        }
        let Some((area, path)) = seen.path[1..].split_once('/') else { return refuse(404, "UNSUPPORTED") };
        let [last, kind, name] = path.rsplitn(3, '/').collect::<Vec<_>>()[..] else { return "{}".into_response() };
        if area == "storage" {
            // As S3 does: a second credential is an error.
            if seen.headers.contains_key("authorization") || seen.parameter("signature") != Some(self.signature()) {
                return (StatusCode::FORBIDDEN, [("content-type", "application/xml")], "<Error/>").into_response();
            }
        } else if let Some(challenge) = self.challenge(name) {
            return challenge;
        }
        let repositories = state.repositories.lock();
        let Some(repository) = repositories.get(name) else { return refuse(404, "NAME_UNKNOWN") };
        match (kind, repository.manifests.get(last), repository.blobs.get(last)) {
            ("manifests", Some(manifest), _) => {
                let headers = [("content-type", &*manifest.media_type), ("docker-content-digest", &*manifest.digest)];
                (headers, manifest.bytes.clone()).into_response()
            }
            ("blobs", _, Some(_)) if behaviour.redirect && area == "v2" => {
                let location =
                    format!("http://{}/storage/{path}?signature={}", state.storage_address, self.signature());
                (StatusCode::TEMPORARY_REDIRECT, [("location", location)]).into_response()
            }
            ("blobs", _, Some(blob)) => body::blob(self, blob.clone()),
            ("tags", ..) => self.tags(name, repository),
            ("referrers", ..) if behaviour.referrers_api => referrers(repository, last),
            ("blobs", ..) => refuse(404, "BLOB_UNKNOWN"),
            _ => refuse(404, "MANIFEST_UNKNOWN"),
        }
    }

    fn token(&self, scope: &str) -> String {
        format!("secret-token-{}-{scope}", self.behaviour.generation)
    }

    fn signature(&self) -> String {
        format!("secret-signature-{}", self.behaviour.generation)
    }

    fn challenge(&self, repository: &str) -> Option<Response> {
        let scope = format!("repository:{repository}:pull");
        let admitted = self.seen.header("authorization") == Some(&format!("Bearer {}", self.token(&scope)));
        let challenge =
            format!(r#"Bearer realm="http://{}/token",service="origin",scope="{scope}""#, self.state.address);
        (self.behaviour.bearer && !admitted)
            .then(|| ([("www-authenticate", challenge)], refuse(401, "UNAUTHORIZED")).into_response())
    }

    /// In reverse order, and in pages with links of its own.
    fn tags(&self, name: &str, repository: &Repository) -> Response {
        let skipped = self.seen.parameter("page").map_or(0, |page| page.parse().expect("our own link"));
        let tags: Vec<_> = repository.manifests.keys().rev().filter(|tag| !tag.contains(':')).skip(skipped).collect();
        let link = format!("</v2/{name}/tags/list?page={}>; rel=\"next\"", skipped + TAGS_A_PAGE);
        let body = json!({ "name": name, "tags": tags[..tags.len().min(TAGS_A_PAGE)] }).to_string();
        ((tags.len() > TAGS_A_PAGE).then_some([("link", link)]), body).into_response()
    }
}

fn referrers(repository: &Repository, subject: &str) -> Response {
    let manifests = repository.manifests.iter().filter(|(name, _)| name.contains(':'));
    let listed =
        manifests.filter(|(_, manifest)| manifest.json()["subject"]["digest"] == subject).map(|(_, manifest)| {
            let mut descriptor = manifest.descriptor();
            descriptor["artifactType"] = manifest.json()["config"]["mediaType"].clone();
            descriptor
        });
    let body = json!({ "schemaVersion": 2, "mediaType": media_type::INDEX, "manifests": listed.collect::<Vec<_>>() });
    ([("content-type", media_type::INDEX)], body.to_string()).into_response()
}
