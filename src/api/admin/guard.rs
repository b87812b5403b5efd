//! Controls access to the admin API and the status pages. It also stops a hostile web page from reaching them through
//! the operator's browser, whether by a cross-site request or by DNS rebinding.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{
        StatusCode,
        header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::{Admin, problem::Problem};
use crate::{base::net, upstream::Credential};

pub async fn guard(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Result<Response, Problem> {
    let (headers, refuse) =
        (&request.headers().clone(), |cause: &str| Err(Problem(StatusCode::FORBIDDEN, cause.into())));
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    // Links from other sites are allowed, because the page is shown to the operator and not to the linking site.
    let is_page = !request.uri().path().starts_with("/api/");
    let is_link = is_page && text("sec-fetch-dest") == Some("document");
    if headers.contains_key(ORIGIN)
        || text("sec-fetch-site").is_some_and(|site| !is_link && !matches!(site, "none" | "same-origin"))
    {
        return refuse("another site may not use this listener");
    }
    let host = request.uri().authority().map(|own| own.as_str()).or(text(HOST.as_str()));
    match &admin.token {
        Some(token) => {
            let given = match text(AUTHORIZATION.as_str()).and_then(|header| header.split_once(' ')) {
                Some(("Bearer", token)) => Some(blake3::hash(token.trim().as_bytes())),
                // A browser sends Basic credentials automatically, so they are accepted only for the read-only pages.
                Some(("Basic", pair)) if is_page => {
                    Credential::from_base64(pair).map(|pair| blake3::hash(pair.secret().as_bytes()))
                }
                _ => None,
            };
            if !token.read().await.is_ok_and(|own| given == Some(blake3::hash(own.as_bytes()))) {
                let way = if is_page { "the password" } else { "a Bearer token" };
                let problem = Problem(StatusCode::UNAUTHORIZED, format!("this needs the admin token, as {way}"));
                return Ok(
                    (is_page.then_some([(WWW_AUTHENTICATE, r#"Basic realm="soci-proxy""#)]), problem).into_response()
                );
            }
        }
        None if !admin.is_on_loopback => {
            return refuse("the admin listener is not on loopback, so its API needs admin_token to be set");
        }
        None if !host.is_some_and(net::needs_no_dns) => {
            return refuse("without admin_token, the Host header must be localhost or an IP address");
        }
        None => {}
    }
    Ok(next.run(request).await)
}
