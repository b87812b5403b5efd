//! Sends authentication challenges, and runs the token service that they point to. They are Bearer challenges, because
//! containerd and Docker treat a Basic one as an error when they have no credentials, as for a public image.

use axum::{
    body::{Body, to_bytes},
    http::{
        Method, StatusCode,
        header::{AUTHORIZATION, CACHE_CONTROL, CONTENT_TYPE, WWW_AUTHENTICATE},
        request::Parts,
        uri::Authority,
    },
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;
use serde_json::json;

use super::{
    Pull,
    route::{self, Route},
};
use crate::{
    api::{
        access::{Access, Error, Peer},
        refusal::Refusal,
    },
    oci::Object,
    upstream::{self, Credential},
};

pub const PATH: &str = "/v2/token";
/// The largest login form. Google's passwords, which are whole key files, take 2.4 KiB.
const MAX_FORM: usize = 64 << 10;
/// The `Authorization` header of a client that has answered a challenge with an empty name and an empty password.
pub const NOBODY: &[u8] = b"Basic Og==";

/// Whether the request has crossed the network in TLS, which a load balancer may have ended.
pub fn is_encrypted(peer: &Peer, request: &Parts) -> bool {
    peer.is_tls || request.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https")
}

pub fn needs_tls() -> Refusal {
    Refusal::new(
        StatusCode::FORBIDDEN,
        ErrorCode::Denied,
        "this needs credentials, which the proxy takes only over TLS",
    )
}

/// A challenge would have the client send its credentials.
pub fn without_challenge(refusal: Refusal) -> Refusal {
    if refusal.status == StatusCode::UNAUTHORIZED { needs_tls() } else { refusal }
}

pub async fn token(access: &Access, peer: &Peer, request: &Parts, body: Body) -> Result<Response, Refusal> {
    let credential = match request.method {
        Method::GET => {
            let header = request.headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()?.split_once(' '));
            header
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
                .and_then(|(_, pair)| Credential::from_base64(pair))
        }
        Method::POST => {
            let too_long =
                |_| Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, ErrorCode::Unsupported, "the form is over 64 KiB");
            let form = to_bytes(body, MAX_FORM).await.map_err(too_long)?;
            let field = |name| form_urlencoded::parse(&form).find(|(key, _)| key == name).map(|(_, value)| value);
            match (field("refresh_token"), field("password")) {
                (Some(token), _) => Some(Credential::identity_token(&token)),
                (_, password) => {
                    password.map(|password| Credential::new(&field("username").unwrap_or_default(), &password))
                }
            }
        }
        _ => return Err(Refusal::read_only()),
    };
    let token = access.token(peer, credential).await.map_err(|error| refusal(error, peer, request, None))?;
    // `expires_in` is left out on purpose. With it, the snapshotter might ask for a new token during an outage, and it
    // caches that failure permanently. Without it, the snapshotter asks only after a 401 from us.
    let body = json!({ "token": token, "access_token": token }).to_string();
    Ok(([(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")], body).into_response())
}

/// In `passthrough`, a credential may pass by its grant and then be refused by the upstream, for a blob that we lack.
/// That needs a challenge too, because the snapshotter takes a 403 as final.
pub fn ask_again_if_stale(failure: Refusal, Pull { peer, request, route, .. }: &Pull) -> Refusal {
    if !(failure.lacks_access && route.remote.takes_logins() && matches!(route.object, Object::Blob(_))) {
        return failure;
    }
    refusal(upstream::Error::Denied(StatusCode::UNAUTHORIZED).into(), peer, request, Some(route)).about(&route.remote)
}

/// Turns an access error into a response. Credentials that the upstream refuses get a 401 too, which makes the
/// snapshotter look for newer ones.
pub fn refusal(error: Error, peer: &Peer, request: &Parts, route: Option<&Route>) -> Refusal {
    // containerd drops a token only if the challenge names an error.
    let problem = match (&error, route) {
        (Error::Unidentified, _) => "",
        (Error::BadToken, _) => r#",error="invalid_token""#,
        (Error::UnknownClient | Error::Upstream(upstream::Error::Denied(_)), _) => r#",error="insufficient_scope""#,
        (Error::Upstream(error), Some(route)) => return Refusal::failed(error, &route.object),
        _ => return Refusal::new(StatusCode::FORBIDDEN, ErrorCode::Denied, error),
    };
    let is_tls = match request.uri.scheme_str() {
        Some(scheme) if request.version < axum::http::Version::HTTP_2 => scheme == "https",
        _ => is_encrypted(peer, request),
    };
    let host = route::host(request).and_then(|host| Authority::try_from(host).ok());
    let Some(host) = host else {
        return Refusal::new(
            StatusCode::BAD_REQUEST,
            ErrorCode::Unsupported,
            "the Host header is missing or malformed",
        );
    };
    let (scheme, scope) = (
        if is_tls { "https" } else { "http" },
        route.map(|route| format!(r#",scope="repository:{}:pull""#, route.name())),
    );
    let challenge =
        format!(r#"Bearer realm="{scheme}://{host}{PATH}",service="soci-proxy"{}{problem}"#, scope.unwrap_or_default());
    Refusal::new(StatusCode::UNAUTHORIZED, ErrorCode::Unauthorized, error).with(WWW_AUTHENTICATE, challenge)
}
