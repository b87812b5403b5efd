//! Reads the upstream responses that are held in memory whole: manifests, lists and tokens.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use bytes::Bytes;
use reqwest::{
    Method, Response,
    header::{AsHeaderName, CONTENT_TYPE, HeaderMap},
};
use url::Url;

use super::{Error, Remote, transport::next_piece};

/// The time limit for a whole response. Without it, an upstream could trickle bytes for ever.
const TIMEOUT: Duration = Duration::from_secs(25);
/// This is twice the manifest size that the spec asks a registry to accept, and is also containerd's limit.
const MAX_DOCUMENT: usize = 8 << 20;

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
        while let Some(piece) = next_piece(&mut response).await? {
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

/// Returns the `Content-Type` without its parameters.
pub fn content_type(headers: &HeaderMap) -> &str {
    header(headers, CONTENT_TYPE).and_then(|value| value.split(';').next()).unwrap_or_default().trim()
}

pub async fn in_time<T>(work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::Unavailable(format!("no complete answer in {} s", TIMEOUT.as_secs()));
    tokio::time::timeout(TIMEOUT, work).await.map_err(late)?
}

impl Remote {
    pub(super) async fn document(&self, method: Method, url: Url, headers: HeaderMap) -> Result<Document, Error> {
        let attempt = || async {
            let (permits, name) = (&self.upstream.permits, self.repository());
            let _permit =
                if self.is_checking() { permits.for_check(name).await } else { permits.for_metadata(name).await };
            let response = self.send(&method, url.clone(), &headers).await?;
            let has_begun = response.status().is_success();
            let read = Document::read(response).await;
            read.as_ref()
                .err()
                .filter(|error| has_begun && error.is_retryable())
                .inspect(|cut| self.upstream.note_cut(cut));
            read
        };
        let pauses =
            ExponentialBuilder::new().with_min_delay(Duration::from_millis(100)).with_max_times(2).with_jitter();
        let document = in_time(attempt.retry(pauses).when(Error::is_retryable)).await;
        // A check may have timed out in its own queue, which says nothing about the upstream.
        if !self.is_checking() || document.is_ok() {
            self.note_ailing(document.as_ref().is_err_and(Error::is_retryable));
        }
        document
    }
}
