//! The pull API's error responses, each with its status and its code from the distribution spec. An outage is never
//! reported as a 404, because a client stops trying when it gets one.

use std::fmt::Display;

use axum::{
    http::{
        HeaderName, HeaderValue, StatusCode,
        header::{ALLOW, CONTENT_RANGE, CONTENT_TYPE, RETRY_AFTER, SERVER, X_CONTENT_TYPE_OPTIONS},
    },
    response::{IntoResponse, Response},
};
use oci_spec::distribution::ErrorCode;
use serde_json::json;
use tracing::warn;

use super::text;
use crate::{
    base::fault::{Classify, Fault},
    oci::{Object, RegistryName},
    soci::DENIED_HEADER,
    telemetry::trace,
    upstream::{self, Remote},
};

pub struct Refusal {
    pub status: StatusCode,
    /// `None` is written as `UNAVAILABLE`, which is Docker's code: the spec has none for a failure of the server.
    code: Option<ErrorCode>,
    message: String,
    header: Option<Box<(HeaderName, HeaderValue)>>,
    upstream: Option<RegistryName>,
    /// This is false for refusals under overload, because a log line for each would add to the load.
    is_logged: bool,
    /// Whether a repair may help: if the proxy generated the requested object, it has been lost or damaged.
    pub may_be_repaired: bool,
    /// Whether the upstream refused the credentials that the proxy had for this request.
    pub lacks_access: bool,
}

impl Refusal {
    pub fn new(status: StatusCode, code: ErrorCode, message: impl Display) -> Self {
        Self { code: Some(code), ..Self::server_error(status, message) }
    }

    fn server_error(status: StatusCode, message: impl Display) -> Self {
        Self {
            status,
            code: None,
            message: message.to_string(),
            header: None,
            upstream: None,
            is_logged: true,
            may_be_repaired: false,
            lacks_access: false,
        }
    }

    pub fn with(self, name: HeaderName, value: impl Display) -> Self {
        Self { header: Some(Box::new((name, text(value)))), ..self }
    }

    pub fn about(self, remote: &Remote) -> Self {
        Self { upstream: Some(remote.registry().clone()), ..self }
    }

    pub fn read_only() -> Self {
        let message = "this proxy only serves pulls: push to the registry itself";
        Self::new(StatusCode::METHOD_NOT_ALLOWED, ErrorCode::Unsupported, message).with(ALLOW, "GET, HEAD")
    }

    pub fn headers_too_large(limit: usize) -> Self {
        let message = format!("the request's headers are larger than {} KiB", limit >> 10);
        Self::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, ErrorCode::Unsupported, message)
    }

    pub fn no_such_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, ErrorCode::Unsupported, "this path is not part of the registry pull API")
    }

    pub fn invalid_name(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorCode::NameInvalid, cause)
    }

    pub fn invalid_digest(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, ErrorCode::DigestInvalid, cause)
    }

    /// The spec has no code for an invalid tag, and its conformance suite expects a 404.
    pub fn invalid_tag(cause: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, ErrorCode::ManifestUnknown, cause)
    }

    pub fn invalid_parameter(name: &str) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            ErrorCode::Unsupported,
            format_args!("the parameter {name} must be a whole number"),
        )
    }

    pub fn invalid_range(cause: impl Display, size: u64) -> Self {
        Self::new(
            StatusCode::RANGE_NOT_SATISFIABLE,
            ErrorCode::SizeInvalid,
            format_args!("{cause}; the blob has {size} bytes"),
        )
        .with(CONTENT_RANGE, format_args!("bytes */{size}"))
    }

    pub fn unknown_upstream(name: &str) -> Self {
        let message = format!("{name:?} is not an upstream of this proxy: add it with --upstream");
        Self::new(StatusCode::NOT_FOUND, ErrorCode::NameUnknown, message)
    }

    pub fn not_forwarded(host: &str) -> Self {
        Self::new(
            StatusCode::FORBIDDEN,
            ErrorCode::Denied,
            format_args!("{host:?} is not an upstream of this proxy, which forwards nothing else"),
        )
    }

    pub fn foreign_host() -> Self {
        Self::new(
            StatusCode::FORBIDDEN,
            ErrorCode::Denied,
            "this proxy listens on loopback, so the Host header must be localhost, an IP address, an upstream's name or one of host_names",
        )
    }

    pub fn no_tunnels() -> Self {
        let message = "this proxy opens no tunnels: name it in HTTP_PROXY, not in HTTPS_PROXY";
        Self::new(StatusCode::METHOD_NOT_ALLOWED, ErrorCode::Unsupported, message).with(ALLOW, "GET, HEAD")
    }

    pub fn looped() -> Self {
        let message =
            "the upstream's name leads back to this proxy: change this host's DNS, or give the upstream a url";
        Self::server_error(StatusCode::LOOP_DETECTED, message)
    }

    pub fn overloaded(cause: &str) -> Self {
        Self { is_logged: false, ..Self::unavailable(cause) }
    }

    pub fn over_quota() -> Self {
        Self::overloaded("too many requests are under way, in all or from this address")
    }

    pub fn late() -> Self {
        Self::unavailable("the upstream has not answered yet")
    }

    /// Answers 503 and never 429, which containerd retries without a pause. `Retry-After: 0` would crash the
    /// snapshotter.
    fn unavailable(cause: impl Display) -> Self {
        Self::server_error(StatusCode::SERVICE_UNAVAILABLE, cause).with(RETRY_AFTER, 1)
    }

    /// The answer to a request for `object` that a service could not fulfil.
    pub fn failed(error: &impl Classify, object: &Object) -> Self {
        let unknown = match object {
            Object::Manifest(_) => ErrorCode::ManifestUnknown,
            Object::Blob(_) => ErrorCode::BlobUnknown,
            Object::Tags | Object::Referrers(_) => ErrorCode::NameUnknown,
        };
        let refusal = match error.fault() {
            Fault::NotFound => Self::new(StatusCode::NOT_FOUND, unknown, error),
            Fault::Denied => Self::new(StatusCode::FORBIDDEN, ErrorCode::Denied, error)
                .with(HeaderName::from_static(DENIED_HEADER), "true"),
            Fault::NoAccess | Fault::Impossible => Self::new(StatusCode::FORBIDDEN, ErrorCode::Denied, error),
            Fault::BadAnswer | Fault::WrongContent => Self::server_error(StatusCode::BAD_GATEWAY, error),
            Fault::Damaged | Fault::Unavailable => Self::unavailable(error),
        };
        Self {
            may_be_repaired: matches!(error.fault(), Fault::NotFound | Fault::WrongContent | Fault::Damaged),
            lacks_access: error.fault() == Fault::NoAccess,
            ..refusal
        }
    }

    pub fn into_response(self, path: &str) -> Response {
        if self.is_logged && (self.status.is_server_error() || self.status == StatusCode::FORBIDDEN) {
            warn!(
                upstream = self.upstream.as_ref().map(display),
                ?path,
                status = self.status.as_u16(),
                "{}",
                self.message
            );
        }
        if self.status.is_server_error() {
            trace::fail(&self.message);
        }
        let code = self.code.map_or(json!("UNAVAILABLE"), |code| json!(code));
        let body = json!({ "errors": [{ "code": code, "message": self.message }] }).to_string();
        let headers =
            [(CONTENT_TYPE, "application/json"), (X_CONTENT_TYPE_OPTIONS, "nosniff"), (SERVER, upstream::PRODUCT)];
        let mut response = (self.status, headers, body).into_response();
        response.headers_mut().extend(self.header.map(|header| *header));
        response
    }
}
