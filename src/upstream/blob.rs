//! Fetches ranges of blobs. A blob's size comes from a ranged GET, since HEAD is unreliable on many registries.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use reqwest::{
    Method, Response, StatusCode,
    header::{CONTENT_LENGTH, CONTENT_RANGE, HeaderMap, HeaderValue, RANGE},
};
use tokio::sync::OwnedSemaphorePermit;
use url::Url;

use super::{
    Error, Remote, Urgency,
    document::{content_type, header},
    remote::Asker,
};
use crate::oci::{Digest, Repository};

/// The largest blob that is accepted: twenty times ECR's largest layer. It bounds the tables that are allocated from
/// the size that an upstream reports.
pub const MAX_BLOB: u64 = 1 << 40;

/// Caches the URLs that blob requests were redirected to, so that a layer counts as one request against the registry's
/// rate limit, and not as one for each range. A URL is used until it fails.
pub struct Locations(moka::sync::Cache<(Repository, Digest), Url>);

impl Default for Locations {
    fn default() -> Self {
        Self(moka::sync::Cache::builder().max_capacity(4096).time_to_idle(Duration::from_secs(3600)).build())
    }
}

/// An answer whose headers have arrived.
pub struct BlobBody {
    /// The size of the whole blob.
    pub size: u64,
    /// The bytes that are still to come. At first this is the requested range, or the whole blob.
    pub range: Range<u64>,
    pub ignored_range: bool,
    response: Response,
    _permit: OwnedSemaphorePermit,
}

impl BlobBody {
    /// Returns the next piece of the body, and its offset in the blob.
    pub async fn next(&mut self) -> Result<Option<(u64, Bytes)>, Error> {
        let offset = self.range.start;
        match self.response.chunk().await? {
            Some(piece) if piece.len() as u64 <= self.range.end - offset => {
                self.range.start += piece.len() as u64;
                Ok(Some((offset, piece)))
            }
            Some(_) => Err(Error::unusable("a blob is longer than its headers said")),
            None if self.range.is_empty() => Ok(None),
            None => Err(Error::Unavailable("a blob ended early".into())),
        }
    }
}

impl Remote {
    /// Requests a range of a blob. `range` must not be empty. It may reach past the blob's end only if `size` is
    /// unknown.
    pub async fn blob(
        &self,
        digest: &Digest,
        range: Range<u64>,
        size: Option<u64>,
        urgency: &Urgency,
    ) -> Result<BlobBody, Error> {
        let permit = self.upstream.permits.for_blob(urgency).await;
        let wanted = HeaderValue::try_from(format!("bytes={}-{}", range.start, range.end - 1)).expect("it is ASCII");
        let mut response = self.ask_for_blob(digest, &HeaderMap::from_iter([(RANGE, wanted)])).await?;
        let is_satisfiable = range.start == 0 || size.is_some();
        // Some Artifactory versions fail any ranged request. So does every registry, for an empty blob.
        if matches!(response.status().as_u16(), 400 | 405 | 501) || (response.status() == 416 && is_satisfiable) {
            response = self.ask_for_blob(digest, &HeaderMap::new()).await?;
        }
        let ignored_range = response.status() == StatusCode::OK;
        let (range, size) = match response.status() {
            StatusCode::PARTIAL_CONTENT => header(response.headers(), CONTENT_RANGE)
                .and_then(content_range)
                .filter(|(sent, size)| {
                    sent.start == range.start && sent.end <= range.end.min(*size) && !sent.is_empty()
                })
                .ok_or_else(|| Error::unusable("it sent a different range than was asked for"))?,
            StatusCode::OK if content_type(response.headers()) == "text/html" => {
                return Err(Error::unusable("it sent a web page for a blob"));
            }
            StatusCode::OK => {
                let size = match response.content_length().or(size) {
                    Some(size) => size,
                    None => self.measure(digest).await?,
                };
                (0..size, size)
            }
            status => return Err(Error::from_status(status)),
        };
        if size > MAX_BLOB {
            return Err(Error::unusable("the blob is over 1 TiB"));
        }
        Ok(BlobBody { size, range, ignored_range, response, _permit: permit })
    }

    /// Returns the URL that the upstream redirects this blob to, after checking that it serves a range without
    /// credentials.
    pub async fn signed_url(&self, digest: &Digest) -> Result<Option<String>, Error> {
        let headers = HeaderMap::from_iter([(RANGE, HeaderValue::from_static("bytes=0-0"))]);
        self.ask_for_blob(digest, &headers).await?;
        let Some(location) = self.upstream.locations.0.get(&(self.repository().clone(), *digest)) else {
            return Ok(None);
        };
        let tried = self.dispatch(self.upstream.client.get(location.clone()).headers(headers), None).await?;
        Ok((tried.status() == StatusCode::PARTIAL_CONTENT).then(|| location.into()))
    }

    /// Finds a blob's size when the upstream streams it without a length, as a cache does on a miss.
    async fn measure(&self, digest: &Digest) -> Result<u64, Error> {
        let head = self.send(&Method::HEAD, self.url("blobs", digest), &HeaderMap::new()).await?;
        let stated = header(head.headers(), CONTENT_LENGTH).and_then(|length| length.parse().ok());
        if let Some(size) = stated.filter(|&size| size > 0 && head.status().is_success()) {
            return Ok(size);
        }
        let (mut response, mut size) = (self.ask_for_blob(digest, &HeaderMap::new()).await?, 0);
        if response.status() != StatusCode::OK {
            return Err(Error::from_status(response.status()));
        }
        while let Some(piece) = response.chunk().await?.filter(|_| size <= MAX_BLOB) {
            size += piece.len() as u64;
        }
        Ok(size)
    }

    async fn ask_for_blob(&self, digest: &Digest, headers: &HeaderMap) -> Result<Response, Error> {
        let (locations, key) = (&self.upstream.locations.0, (self.repository().clone(), *digest));
        // An access check skips the cached URL, because a signed URL proves nothing about what a client may read.
        if let Some(location) = locations.get(&key).filter(|_| !matches!(self.asker, Asker::Only(_))) {
            match self.send(&Method::GET, location, headers).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                _ => locations.invalidate(&key),
            }
        }
        let url = self.url("blobs", digest);
        let response = self.send(&Method::GET, url.clone(), headers).await?;
        let (status, redirected) = (response.status(), *response.url() != url);
        if redirected && status.is_success() {
            locations.insert(key, response.url().clone());
        }
        // By redirecting, the registry said that it has the blob. An error from its storage is therefore an outage.
        // Only another registry, recognised by its JSON response, can say that the blob is missing or forbidden.
        let from_storage = redirected && !content_type(response.headers()).ends_with("json");
        if from_storage && matches!(status.as_u16(), 400 | 401 | 403 | 404) {
            return Err(Error::Unavailable(format!("its blob storage gave status {status}")));
        }
        Ok(response)
    }
}

/// Reads `bytes <first>-<last>/<size>`.
fn content_range(text: &str) -> Option<(Range<u64>, u64)> {
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, size.parse().ok()?))
}
