//! Who may use the API. On loopback no token is needed, so there a web page must be kept from using the
//! operator's browser: by a request from another site, or by pointing its own name at this host.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    http::{
        HeaderMap, StatusCode,
        header::{AUTHORIZATION, HOST, ORIGIN},
        uri::Authority,
    },
    middleware::Next,
    response::Response,
};

use super::{Admin, api::Problem};

pub async fn guard(State(admin): State<Arc<Admin>>, request: Request, next: Next) -> Result<Response, Problem> {
    let (headers, refuse) =
        (&request.headers().clone(), |cause: &str| Err(Problem(StatusCode::FORBIDDEN, cause.into())));
    let text = |name: &str| headers.get(name).and_then(|value| value.to_str().ok());
    if headers.contains_key(ORIGIN)
        || text("sec-fetch-site").is_some_and(|site| !matches!(site, "none" | "same-origin"))
    {
        return refuse("another site may not use this API");
    }
    match &admin.token {
        Some(token) => {
            let given = text(AUTHORIZATION.as_str())
                .and_then(|header| header.strip_prefix("Bearer "))
                .map(|given| blake3::hash(given.trim().as_bytes()));
            if !token.read().await.is_ok_and(|own| given == Some(blake3::hash(own.as_bytes()))) {
                return Err(Problem(
                    StatusCode::UNAUTHORIZED,
                    "this API needs the admin token, as a Bearer token".into(),
                ));
            }
        }
        None if !admin.is_on_loopback => {
            return refuse("the admin listener is beyond loopback, so its API needs admin_token to be set");
        }
        None if !names_loopback(headers, request.uri().authority()) => {
            return refuse("without admin_token, the API answers only as localhost or by address");
        }
        None => {}
    }
    Ok(next.run(request).await)
}

fn names_loopback(headers: &HeaderMap, in_url: Option<&Authority>) -> bool {
    let host = in_url.cloned().or_else(|| Authority::try_from(headers.get(HOST)?.as_bytes()).ok());
    host.is_some_and(|host| {
        host.host() == "localhost" || host.host().trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    })
}
