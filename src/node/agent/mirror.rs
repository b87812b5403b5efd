//! Stands as containerd's first mirror, on loopback, and passes its pulls on to the proxy.
//!
//! containerd hands a pod's pull secret to a mirror that challenges it, which is how the agent comes by the credential for
//! its own reads. The agent also passes over a dead proxy at once, and keeps a denied pull from turning to the registry.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::{Query, State},
    http::{
        HeaderMap, HeaderName, Method, StatusCode, Uri,
        header::{ACCEPT, AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, HOST, RANGE, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
    routing::{any, get},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::stream;
use hyper::ext::ReasonPhrase;
use serde_json::json;
use tracing::warn;

use super::{
    snapshotter::Snapshotter,
    sources::{Sources, is_barred, is_refusal},
};
use crate::{
    base::{net::needs_no_dns, tasks::unblock},
    node::Error,
    oci::{Object, RepositoryId, parse_path},
    upstream::{self, Credential},
};

const CONTENT_DIGEST: HeaderName = HeaderName::from_static("docker-content-digest");

type MirrorState = State<(Arc<Snapshotter>, Arc<Sources>)>;

pub fn router(snapshotter: Arc<Snapshotter>, sources: Arc<Sources>) -> Router {
    Router::new().route("/token", any(token)).route("/v2/{*rest}", get(relay)).with_state((snapshotter, sources))
}

fn credential_in(headers: &HeaderMap) -> Option<Credential> {
    Credential::from_base64(headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?.1)
}

/// The token is the credential itself. containerd posts a password or a refresh token, as OAuth has it.
async fn token(headers: HeaderMap, form: Bytes) -> Json<serde_json::Value> {
    let form = HashMap::<_, _>::from_iter(form_urlencoded::parse(&form));
    let password =
        form.get("username").zip(form.get("password")).map(|(user, password)| Credential::new(user, password));
    let given = password
        .or(form.get("refresh_token").map(|token| Credential::identity_token(token)))
        .or(credential_in(&headers));
    let token = given.map_or("anonymous".into(), |given| BASE64_STANDARD.encode(given.pair()));
    Json(json!({ "token": token, "access_token": token }))
}

async fn relay(
    State((snapshotter, sources)): MirrorState,
    method: Method,
    uri: Uri,
    Query(query): Query<HashMap<String, String>>,
    headers: HeaderMap,
) -> Response {
    let find = || {
        // A web page could reach this port by pointing its own name at the host.
        headers.get(HOST)?.to_str().ok().filter(|host| needs_no_dns(host))?;
        let (registry, (name, object)) = (query.get("ns")?.parse().ok()?, parse_path(uri.path()).ok()??);
        let object = match object {
            Object::Manifest(reference) => ("manifests", reference.to_string()),
            Object::Blob(digest) => ("blobs", digest.to_string()),
            _ => return None,
        };
        sources.settings.serves(&registry).then_some((RepositoryId::new(&registry, &name.parse().ok()?), object))
    };
    let Some((id, (kind, name))) = find() else { return StatusCode::NOT_FOUND.into_response() };
    if !headers.contains_key(AUTHORIZATION) {
        let challenge = format!(r#"Bearer realm="{}/token",service="soci-proxy""#, sources.settings.mirror_url());
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, challenge)]).into_response();
    }
    let (login, is_resolve) = (credential_in(&headers), method == Method::HEAD);
    let asked = async {
        let remote = sources.at_proxy(&id, login.as_ref(), None, None).await?;
        Ok(remote.relay(&method, (kind, &name), &only(&headers, [ACCEPT, RANGE])).await?)
    };
    let answer = Box::pin(sources.while_proxy_lives(asked)).await;
    let status = answer.as_ref().ok().map(reqwest::Response::status);
    if is_resolve {
        snapshotter.pulls.begin_pull(&id);
    }
    if let Some(login) = login.filter(|_| kind == "manifests") {
        let (snapshotter, sources, id) = (snapshotter.clone(), sources.clone(), id.clone());
        unblock(move || {
            // While the proxy is down, a layer that has lost its credential in a reboot needs this one for the registry.
            let is_needed = || {
                snapshotter.mounts.layers().iter().any(|layer| layer.is_unfinished() && layer.source.from.id() == id)
            };
            if status.map_or_else(is_needed, |status| status.is_success()) {
                sources.logins.note(&id, &login);
            }
        })
        .await;
    }
    match answer {
        Ok(answer) => pass_on(answer, snapshotter, sources),
        Err(error) if is_barred(&error) => {
            warn!(repository = %id, name, "a pull fails, because the proxy's operator has denied it");
            deny(is_resolve)
        }
        Err(error) if is_refusal(&error) => StatusCode::FORBIDDEN.into_response(),
        Err(_) => StatusCode::SERVICE_UNAVAILABLE.into_response(),
    }
}

fn only<const N: usize>(headers: &HeaderMap, names: [HeaderName; N]) -> HeaderMap {
    headers.iter().filter(|(name, _)| names.contains(name)).map(|(name, value)| (name.clone(), value.clone())).collect()
}

fn pass_on(answer: reqwest::Response, snapshotter: Arc<Snapshotter>, sources: Arc<Sources>) -> Response {
    let (status, headers) =
        (answer.status(), only(answer.headers(), [CONTENT_TYPE, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_DIGEST]));
    let pieces = stream::try_unfold(answer, move |mut answer| {
        let (snapshotter, sources) = (snapshotter.clone(), sources.clone());
        async move {
            snapshotter.pace.note_activity();
            let piece =
                sources.while_proxy_lives(async { Ok(answer.chunk().await.map_err(upstream::Error::from)?) }).await?;
            Ok::<_, Error>(piece.map(|piece| (piece, answer)))
        }
    });
    (status, headers, Body::from_stream(pieces)).into_response()
}

/// containerd turns to the next host after every status from 400 on. It gives up after a 300 as it resolves a name, and shows
/// that status's phrase. After that, only a body that fails its check stops it.
fn deny(is_resolve: bool) -> Response {
    let mut response = if is_resolve { StatusCode::MULTIPLE_CHOICES } else { StatusCode::OK }.into_response();
    response.extensions_mut().insert(ReasonPhrase::from_static(b"soci-proxy's operator has denied this image"));
    response
}
