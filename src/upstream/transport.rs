//! One request to a registry, through its challenges and redirects. Redirects are followed by hand, so
//! that each host gets only the token that it asked for.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use reqwest::{
    Client, Method, Response, StatusCode,
    header::{AUTHORIZATION, AsHeaderName, CONTENT_TYPE, HeaderMap, HeaderValue, LOCATION},
    redirect,
};
use url::{Host, Url};

use super::{Error, Remote, token::Challenge};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// For headers, and then between bytes. containerd waits 30 s for our headers, which leaves one retry.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(12);
/// For a whole manifest, list or token, which could otherwise trickle for ever.
pub const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(25);
const MAX_REDIRECTS: usize = 10;
/// Twice what the spec asks a registry to take, and what containerd reads.
const MAX_DOCUMENT: usize = 8 << 20;

pub fn client(api: &Url) -> Result<Client, Error> {
    let builder = Client::builder()
        .user_agent(concat!("soci-proxy/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        // Parallel ranges are for getting several connections' worth of bandwidth.
        .http1_only()
        .connect_timeout(CONNECT_TIMEOUT)
        .read_timeout(SILENCE_TIMEOUT);
    Ok(if is_loopback(api) { builder.no_proxy() } else { builder }.build()?)
}

fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

/// A successful answer that was read whole.
pub struct Document {
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Document {
    pub async fn read(mut response: Response) -> Result<Self, Error> {
        if !response.status().is_success() {
            return Err(Error::from_status(response.status()));
        }
        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await? {
            if body.len() + piece.len() > MAX_DOCUMENT {
                return Err(Error::unusable(format!("a manifest or list is over {} MiB", MAX_DOCUMENT >> 20)));
            }
            body.extend_from_slice(&piece);
        }
        body.shrink_to_fit();
        Ok(Self { url: response.url().clone(), headers: response.headers().clone(), body: body.into() })
    }
}

pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok()
}

/// Without its parameters.
pub fn content_type(headers: &HeaderMap) -> &str {
    header(headers, CONTENT_TYPE).and_then(|value| value.split(';').next()).unwrap_or_default().trim()
}

pub async fn within<T>(limit: Duration, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::Unavailable(format!("no whole answer in {} s", limit.as_secs()));
    tokio::time::timeout(limit, work).await.map_err(late)?
}

impl Remote {
    pub(super) async fn document(&self, method: Method, url: Url, headers: HeaderMap) -> Result<Document, Error> {
        let attempt = || async {
            let _permit = self.upstream.permits.for_metadata().await;
            Document::read(self.send(&method, url.clone(), &headers).await?).await
        };
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_times(2).with_jitter();
        within(DOCUMENT_TIMEOUT, attempt.retry(pauses).when(Error::is_retryable)).await
    }

    /// The last answer, whatever its status.
    pub(super) async fn send(&self, method: &Method, mut url: Url, headers: &HeaderMap) -> Result<Response, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send_authorized(method, &url, headers).await?;
            if !response.status().is_redirection() {
                return Ok(response);
            }
            let target = header(response.headers(), LOCATION).and_then(|location| url.join(location).ok());
            url = target.ok_or_else(|| Error::unusable("a redirect has no valid target"))?;
        }
        Err(Error::unusable(format!("more than {MAX_REDIRECTS} redirects")))
    }

    async fn send_authorized(&self, method: &Method, url: &Url, headers: &HeaderMap) -> Result<Response, Error> {
        let send = |authorization: Option<HeaderValue>| {
            let mut headers = headers.clone();
            headers.extend(authorization.map(|value| (AUTHORIZATION, value)));
            self.upstream.client.request(method.clone(), url.clone()).headers(headers).send()
        };
        let token = self.token(url).await?;
        let response = send(token.clone()).await?;
        match Challenge::find(&response) {
            Some(challenge) if response.status() == StatusCode::UNAUTHORIZED => {
                Ok(send(Some(self.answer(url, challenge, token).await?)).await?)
            }
            _ => Ok(response),
        }
    }
}
