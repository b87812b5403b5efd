use std::sync::Arc;

use axum::{
    extract::{self, Request},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{Behaviour, Fault, Quirk, Repository, Seen, State, body};
use crate::media_type;

const TAGS_A_PAGE: usize = 3;

pub(super) async fn answer(extract::State(state): extract::State<Arc<State>>, request: Request) -> Response {
    let (request, form) = request.into_parts();
    let form = axum::body::to_bytes(form, 1 << 20).await.unwrap_or_default();
    let seen = Seen {
        method: request.method.to_string(),
        path: request.uri.path().into(),
        query: request.uri.query().map_or_else(|| String::from_utf8_lossy(&form).into(), String::from),
        target: request.uri.host().map(String::from),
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
        Some(Fault::Throttle(seconds)) => {
            ([("retry-after", seconds), ("ratelimit-remaining", 7)], refuse(429, "TOOMANYREQUESTS")).into_response()
        }
        Some(Fault::Page(content_type, body)) => ([("content-type", content_type)], body).into_response(),
        fault => Exchange { state, behaviour, seen, fault }.route(),
    }
}

pub(super) fn refuse(status: u16, code: &str) -> Response {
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
        let elsewhere = |location: String| (StatusCode::TEMPORARY_REDIRECT, [("location", location)]).into_response();
        if seen.path == self.realm() && behaviour.has(Quirk::TokenMoved) {
            return elsewhere(format!("/moved?{}", seen.query));
        }
        if seen.path == self.realm() || seen.path == "/moved" {
            return self.token();
        }
        let Some((area, path)) = seen.path[1..].split_once('/') else { return refuse(404, "UNSUPPORTED") };
        let [last, kind, name] = path.rsplitn(3, '/').collect::<Vec<_>>()[..] else {
            return self.guard("", behaviour.bearer).unwrap_or_else(|| "{}".into_response());
        };
        let refusal = match area {
            "storage" => self.check_signature(),
            "v2" if behaviour.has(Quirk::RedirectsToAnotherRegistry) => {
                Some(elsewhere(format!("http://{}/other/{path}", state.storage_address)))
            }
            _ => self.guard(name, behaviour.bearer || area == "other"),
        };
        let odd = behaviour.quirks.iter().find_map(|quirk| match (quirk, kind) {
            (&Quirk::BlobHead(status), "blobs") if seen.method == "HEAD" => Some(status),
            (&Quirk::ManifestHead(status), "manifests") if seen.method == "HEAD" => Some(status),
            (Quirk::RangesFail, "blobs") if seen.headers.contains_key("range") => Some(400),
            (&Quirk::NoReferrers(status), "referrers") => Some(status),
            _ => None,
        });
        if let Some(refusal) = refusal.or(odd.map(|status| refuse(status, "UNSUPPORTED"))) {
            return refusal;
        }
        let repositories = state.repositories.lock();
        let Some(repository) = repositories.get(name) else { return refuse(404, "NAME_UNKNOWN") };
        let reference = if behaviour.has(Quirk::DigestTags) { last.replace("sha256-", "sha256:") } else { last.into() };
        match (kind, repository.manifests.get(&reference), repository.blobs.get(last)) {
            // As distribution does: `*/*` does not count.
            ("manifests", Some(manifest), _) if self.accepts(&manifest.media_type) => {
                let digest = (seen.method == "HEAD" || !behaviour.has(Quirk::NoDigestOnGet))
                    .then_some([("docker-content-digest", &*manifest.digest)]);
                ([("content-type", &*manifest.media_type)], digest, manifest.bytes.clone()).into_response()
            }
            ("blobs", _, Some(_)) if behaviour.redirect && area == "v2" => {
                let host = if behaviour.has(Quirk::RelativeRedirects) {
                    String::new()
                } else {
                    behaviour.storage_url.clone().unwrap_or_else(|| format!("http://{}", state.storage_address))
                };
                elsewhere(format!("{host}/storage/{path}?signature={}", self.issue("signature", behaviour.url_life)))
            }
            ("blobs", _, Some(blob)) => body::blob(self, blob.clone()),
            ("tags", ..) => self.tags(name, repository),
            ("referrers", ..) if behaviour.has(Quirk::FilterEmptiesReferrers) && !seen.query.is_empty() => {
                referrers(repository, "")
            }
            ("referrers", ..) if behaviour.referrers_api => referrers(repository, last),
            ("blobs", ..) => refuse(404, "BLOB_UNKNOWN"),
            ("manifests", ..) if behaviour.has(Quirk::MissingTagIs403) => refuse(403, "DENIED"),
            _ => refuse(404, "MANIFEST_UNKNOWN"),
        }
    }

    fn accepts(&self, media_type: &str) -> bool {
        let listed = self
            .seen
            .headers
            .get_all("accept")
            .iter()
            .any(|accept| accept.to_str().is_ok_and(|accept| accept.contains(media_type)));
        listed || ![media_type::MANIFEST, media_type::INDEX].contains(&media_type)
    }

    /// As S3 does: a second credential is an error.
    fn check_signature(&self) -> Option<Response> {
        let has_second =
            self.seen.headers.contains_key("authorization") && !self.behaviour.has(Quirk::RelativeRedirects);
        let is_signed = self.is_live("signature", &self.seen.parameter("signature").unwrap_or_default());
        let status =
            if self.behaviour.has(Quirk::StaleUrlIs400) { StatusCode::BAD_REQUEST } else { StatusCode::FORBIDDEN };
        (has_second || !is_signed).then(|| (status, [("content-type", "application/xml")], "<Error/>").into_response())
    }

    /// In reverse order, and in pages with links of its own.
    fn tags(&self, name: &str, repository: &Repository) -> Response {
        let skipped = self.seen.parameter("page").map_or(0, |page| page.parse().expect("our own link"));
        let tags: Vec<_> = repository
            .manifests
            .keys()
            .rev()
            .filter(|tag| !tag.contains(':') || self.behaviour.has(Quirk::DigestsAmongTags))
            .skip(skipped)
            .collect();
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
