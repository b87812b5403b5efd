//! The axum extractors that turn the admin listener's requests into checked values.

use std::str::FromStr;

use axum::{
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Query, Request},
    http::{HeaderValue, request::Parts},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};

use super::problem::Problem;
use crate::{
    config::Period,
    oci::{Digest, Platform, Reference},
    ops::Filter,
    upstream::{Credential, Remote, Upstreams},
};

const LISTED_BY_DEFAULT: usize = 1000;

/// The JSON body that names an image.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ImageRequest {
    pub image: String,
    pub platforms: Vec<String>,
    /// `deny` and `allow` take this in place of `image`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<Digest>,
}

impl ImageRequest {
    pub fn locate(&self, upstreams: &Upstreams) -> Result<(Remote, Reference, Vec<Platform>), Problem> {
        let (remote, reference) = upstreams.locate(&self.image).map_err(Problem::invalid)?;
        let platforms = self.platforms.iter().map(|platform| platform.parse()).collect::<Result<_, _>>();
        Ok((remote, reference, platforms.map_err(Problem::invalid)?))
    }
}

/// axum's `Json` would insist on a content type, which `curl -d` and the released commands do not send.
impl<S: Send + Sync> FromRequest<S> for ImageRequest {
    type Rejection = Response;

    async fn from_request(request: Request, state: &S) -> Result<Self, Response> {
        let body = Bytes::from_request(request, state).await.map_err(IntoResponse::into_response)?;
        serde_json::from_slice(&body)
            .map_err(|error| Problem::invalid(format_args!("the request body is invalid: {error}")).into_response())
    }
}

/// A query's parameters. They are kept as pairs because a name may repeat, which a derived struct would refuse.
struct Parameters(Vec<(String, String)>);

impl Parameters {
    fn of(request: &Parts) -> Result<Self, Problem> {
        Query::try_from_uri(&request.uri).map(|Query(pairs)| Self(pairs)).map_err(Problem::invalid)
    }

    fn all(&self, name: &str) -> Vec<String> {
        self.0.iter().filter(|(key, _)| key == name).map(|(_, value)| value.clone()).collect()
    }

    fn last<T: FromStr>(&self, name: &str) -> Result<Option<T>, T::Err> {
        self.all(name).pop().map(|value| value.parse()).transpose()
    }
}

/// The image that the parameters `name` and `platform` name.
pub struct ImageQuery {
    pub request: ImageRequest,
    /// Whether the profiles are to name their files.
    pub files: bool,
}

impl<S: Sync> FromRequestParts<S> for ImageQuery {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = Parameters::of(request)?;
        let (image, platforms) = (query.all("name").pop().unwrap_or_default(), query.all("platform"));
        let files = query.last("files").map_err(|_| Problem::invalid("files must be true or false"))?;
        Ok(Self { request: ImageRequest { image, platforms, digest: None }, files: files.unwrap_or(false) })
    }
}

/// The registry login that a request brings, in a header that is written like HTTP's `Authorization: Basic`.
pub struct RegistryLogin(Option<Credential>);

impl RegistryLogin {
    pub const HEADER: &str = "soci-proxy-registry-authorization";

    pub fn lend_to(&self, remote: Remote) -> Result<Remote, Problem> {
        match &self.0 {
            Some(login) if remote.takes_logins() => Ok(remote.on_behalf_of(login)),
            Some(_) => Err(Problem::invalid(format_args!(
                "a login needs access = \"passthrough\" for {}: otherwise clients could pull the image without one",
                remote.registry()
            ))),
            None => Ok(remote),
        }
    }
}

impl<S: Sync> FromRequestParts<S> for RegistryLogin {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        let parse = |header: &HeaderValue| Credential::from_base64(header.to_str().ok()?.strip_prefix("Basic ")?);
        let login = request
            .headers
            .get(Self::HEADER)
            .map(|header| parse(header).ok_or("the login is not `Basic <base64 of USER:PASSWORD>`"));
        login.transpose().map(Self).map_err(Problem::invalid)
    }
}

impl<S: Sync> FromRequestParts<S> for Filter {
    type Rejection = Problem;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Problem> {
        let query = Parameters::of(request)?;
        let number =
            |name| query.last(name).map_err(|_| Problem::invalid(format_args!("{name} must be a whole number")));
        let (limit, offset) = (number("limit")?.unwrap_or(LISTED_BY_DEFAULT), number("offset")?.unwrap_or(0));
        let lazy_within = query.last::<Period>("lazy_within").map_err(Problem::invalid)?.map(|period| period.0);
        Ok(Self { search: query.all("search").pop().unwrap_or_default(), lazy_within, offset, limit })
    }
}
