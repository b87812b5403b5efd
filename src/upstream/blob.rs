//! Fetches ranges of blobs. A blob's size comes from a ranged GET, since HEAD is unreliable on many registries.

use std::{ops::Range, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use reqwest::{
    Method, Response, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_LENGTH, CONTENT_RANGE, HeaderMap, HeaderValue, RANGE},
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};
use url::Url;

use super::{
    Error, Remote, Upstream, Urgency,
    document::{content_type, header, in_time},
    transport::{Message, SILENCE, next_piece},
};
use crate::{
    base::lru::Lru,
    oci::{Digest, Repository},
};

/// The largest blob that is accepted: twenty times ECR's largest layer. It bounds the tables that are allocated from
/// the size that an upstream reports.
pub const MAX_BLOB: u64 = 1 << 40;

/// Caches the URLs that blob requests were redirected to, so that a layer counts as one request against the registry's
/// rate limit, and not as one for each range. A URL is used until it fails.
pub struct Locations(Lru<(Repository, Digest), Url>);

impl Default for Locations {
    fn default() -> Self {
        Self(Lru::new(4096).time_to_idle(Duration::from_secs(3600)))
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
    upstream: Arc<Upstream>,
    _permit: OwnedSemaphorePermit,
}

impl BlobBody {
    /// Returns the next piece of the body, and its offset in the blob.
    pub async fn next(&mut self) -> Result<Option<(u64, Bytes)>, Error> {
        let piece = self.read().await;
        piece.inspect_err(|error| self.upstream.note_cut(error))
    }

    async fn read(&mut self) -> Result<Option<(u64, Bytes)>, Error> {
        let offset = self.range.start;
        match next_piece(&mut self.response).await? {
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
        let mut response = self.ask_for_range(digest, &range, size.is_some()).await?;
        let mut part = part_in(&response, &range);
        // containerd asks for no range, so it works with a registry whose answers to ranges make no sense.
        if part.is_none() && (response.status() == StatusCode::PARTIAL_CONTENT || is_labelled_partial(&response)) {
            (response, part) = (self.ask_for_blob(digest, None).await?, None);
        }
        let ignored_range = part.is_none();
        let (range, size) = match (part, response.status()) {
            (Some((sent, stated)), _) => match stated.or(size) {
                Some(size) if sent.end <= size => (sent, size),
                Some(_) => return Err(Error::unusable("it sent a range beyond the blob's end")),
                None => self.measure(digest).await.map(|size| (sent.start..sent.end.min(size), size))?,
            },
            (None, StatusCode::OK) => {
                let size = match (response.content_length(), size) {
                    (Some(length), Some(size)) if length == size => size,
                    // A sign-in page comes with status 200 too.
                    _ if is_web_page(&response) => self.read_through(digest).await?,
                    (Some(size), _) | (None, Some(size)) => size,
                    (None, None) => self.measure(digest).await?,
                };
                (0..size, size)
            }
            (None, StatusCode::PARTIAL_CONTENT) => {
                return Err(Error::unusable("it sent a range that was not asked for"));
            }
            (None, status) => return Err(Error::from_status(status)),
        };
        if size > MAX_BLOB {
            return Err(Error::unusable("the blob is over 1 TiB"));
        }
        Ok(BlobBody { size, range, ignored_range, response, upstream: self.upstream.clone(), _permit: permit })
    }

    /// Checks that the upstream would serve the blob, and reads none of it.
    pub(super) async fn has_blob(&self, digest: &Digest) -> Result<(), Error> {
        let response = in_time(async {
            let _permit = self.upstream.permits.for_check(self.repository()).await;
            self.ask_for_range(digest, &(0..1), false).await
        });
        match response.await? {
            // This may be a sign-in page, so a manifest must decide.
            page if page.status() == StatusCode::OK && is_web_page(&page) => Err(Error::Rejected(StatusCode::OK)),
            response if response.status().is_success() => Ok(()),
            response => Err(Error::from_status(response.status())),
        }
    }

    /// Returns the URL that the upstream redirects this blob to, after checking that it serves a range without
    /// credentials.
    pub async fn signed_url(&self, digest: &Digest) -> Result<Option<String>, Error> {
        self.ask_for_blob(digest, Some(&(0..1))).await?;
        let Some(location) = self.upstream.locations.0.get(&(self.repository().clone(), *digest)) else {
            return Ok(None);
        };
        let request = self.upstream.client.get(location.clone()).headers(headers_for(Some(&(0..1))));
        let tried = self.dispatch(request, None, SILENCE).await?;
        Ok((tried.status() == StatusCode::PARTIAL_CONTENT).then(|| location.into()))
    }

    /// Finds a blob's size when the upstream does not state it, as a cache does not on a miss.
    async fn measure(&self, digest: &Digest) -> Result<u64, Error> {
        let head = self.send(&Method::HEAD, self.url("blobs", digest), &headers_for(None)).await.ok();
        let head = head.filter(|head| head.status().is_success() && !is_web_page(head));
        match head.and_then(|head| header(head.headers(), CONTENT_LENGTH)?.parse().ok()) {
            Some(size @ 1..) => Ok(size),
            _ => self.read_through(digest).await,
        }
    }

    /// Reads the whole blob, checks its digest, and returns its size.
    async fn read_through(&self, digest: &Digest) -> Result<u64, Error> {
        let (mut response, mut hasher, mut size) = (self.ask_for_blob(digest, None).await?, digest.hasher(), 0);
        if response.status() != StatusCode::OK {
            return Err(Error::from_status(response.status()));
        }
        while let Some(piece) = next_piece(&mut response).await?.filter(|_| size <= MAX_BLOB) {
            hasher.update(&piece);
            size += piece.len() as u64;
        }
        match hasher.finish() == *digest {
            true => Ok(size),
            false if is_web_page(&response) => Err(Error::unusable("it sent a web page for a blob")),
            false => Err(Error::unusable("the blob does not match its digest")),
        }
    }

    /// Asks for the whole blob if the range is refused. Some Artifactory versions fail any ranged request, and so does
    /// every registry for an empty blob.
    async fn ask_for_range(&self, digest: &Digest, range: &Range<u64>, is_within: bool) -> Result<Response, Error> {
        let response = self.ask_for_blob(digest, Some(range)).await?;
        match response.status().as_u16() {
            416 if range.start > 0 && !is_within => Ok(response),
            400 | 405 | 416 | 501 => self.ask_for_blob(digest, None).await,
            _ => Ok(response),
        }
    }

    /// Waits up to `blob_timeout` for the headers. A dead connection looks like a slow cache, so a second request runs
    /// beside the first after a while. That one is replaced at growing intervals, and the first answer is used.
    async fn ask_for_blob(&self, digest: &Digest, range: Option<&Range<u64>>) -> Result<Response, Error> {
        let headers = headers_for(range);
        let ask = || Box::pin(self.ask_once(digest, &headers));
        let others = pin!(async {
            sleep(SILENCE).await;
            let mut patience = SILENCE;
            loop {
                match timeout(patience, ask()).await {
                    Ok(Ok(response)) if response.status().is_success() => return response,
                    Ok(_) => sleep(patience).await,
                    Err(_) => {}
                }
                patience *= 2;
            }
        });
        tokio::select! {
            biased;
            first = ask() => first,
            second = others => Ok(second),
        }
    }

    async fn ask_once(&self, digest: &Digest, headers: &HeaderMap) -> Result<Response, Error> {
        let (locations, key) = (&self.upstream.locations.0, (self.repository().clone(), *digest));
        let message = Message { method: &Method::GET, headers, body: None, patience: self.config().blob_timeout() };
        // An access check skips the cached URL, because a signed URL proves nothing about what a client may read.
        if let Some(location) = locations.get(&key).filter(|_| !self.is_checking()) {
            match self.send_with(Message { patience: SILENCE.min(message.patience), ..message }, location).await {
                Ok(response) if response.status().is_success() => return Ok(response),
                _ => drop(locations.remove(&key)),
            }
        }
        let url = self.url("blobs", digest);
        let response = self.send_with(message, url.clone()).await?;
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

fn headers_for(range: Option<&Range<u64>>) -> HeaderMap {
    let text = |range: &Range<u64>| format!("bytes={}-{}", range.start, range.end - 1);
    let range = range.map(|range| (RANGE, HeaderValue::try_from(text(range)).expect("it is ASCII")));
    range.into_iter().chain([(ACCEPT_ENCODING, HeaderValue::from_static("identity"))]).collect()
}

fn is_web_page(response: &Response) -> bool {
    content_type(response.headers()) == "text/html"
}

fn is_labelled_partial(response: &Response) -> bool {
    response.status().is_success() && response.headers().contains_key(CONTENT_RANGE)
}

/// Returns the range that a response holds, if that is `asked` or its beginning, and the blob's size if it is stated.
/// The header is `bytes <first>-<last>/<size>`, where the size may be `*`.
fn part_in(response: &Response, asked: &Range<u64>) -> Option<(Range<u64>, Option<u64>)> {
    let text = header(response.headers(), CONTENT_RANGE).filter(|_| response.status().is_success())?;
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let sent = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    let size = if size == "*" { None } else { Some(size.parse().ok()?) };
    let fits = sent.start == asked.start && !sent.is_empty() && sent.end <= asked.end.min(size.unwrap_or(u64::MAX));
    fits.then_some((sent, size))
}
