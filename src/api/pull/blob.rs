//! Serves blobs and ranges of them. The status is sent only once the first piece has been read. A later failure cuts
//! the body short, which every client notices.

use std::{
    fmt::{self, Display},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use axum::{
    body::Body,
    http::{
        HeaderName, HeaderValue, Method, StatusCode,
        header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE},
    },
    response::Response,
};
use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use oci_spec::distribution::ErrorCode;
use tokio::time::timeout;
use tracing::warn;

use super::{
    CONTENT_DIGEST, Pull, PullApi,
    pieces::Pieces,
    range::{Extent, RangeHeader},
};
use crate::{
    api::{listener::Guarded, quota::Permit, refusal::Refusal, text},
    base::{fault::Classify, tasks},
    cache::{self, Priority, RepoBlob, Wanted},
    oci::Digest,
    starts::{Purpose, timing::Tally},
    telemetry::metrics::METRICS,
};

const TIER: HeaderName = HeaderName::from_static("soci-proxy-tier");
const OCTETS: &str = "application/octet-stream";
/// A lost gzip copy takes long to make again. So its answer waits only this long for each step before it begins.
pub const COPY_PATIENCE: Duration = Duration::from_secs(1);

/// A request for a blob, and the steps of which its answer is made.
pub struct BlobRead<'a> {
    pub api: &'a PullApi,
    pub pull: &'a Pull,
    pub ranges: RangeHeader,
    digest: Digest,
    permit: &'a Arc<Permit>,
}

impl<'a> BlobRead<'a> {
    pub fn new(api: &'a PullApi, pull: &'a Pull, digest: Digest, permit: &'a Arc<Permit>) -> Result<Self, Refusal> {
        match RangeHeader::parse(pull.request.headers.get(RANGE).filter(|_| pull.request.method != Method::HEAD)) {
            // podman retries with fewer ranges after a 400, but after no other status.
            RangeHeader::TooMany => {
                Err(Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::SizeInvalid, "at most 1,024 ranges are allowed"))
            }
            ranges => Ok(Self { api, pull, ranges, digest, permit }),
        }
    }

    /// Answers an ordinary client.
    pub async fn answer(&self) -> Result<Response, Refusal> {
        let blob = self.find(self.ranges.start()).await?;
        let extent = self.extent_of(&blob)?;
        let Some(range) = extent.only() else { return self.send(blob, extent, None).await };
        let purpose = Purpose::if_download(self.pull.client, &blob, range);
        let tally = purpose.and_then(|purpose| self.note(&blob, range, purpose));
        match self.redirect(&blob, range, false).await {
            Some(redirect) => Ok(redirect),
            None => self.send(blob, extent, tally).await,
        }
    }

    pub fn is_head(&self) -> bool {
        self.pull.request.method == Method::HEAD
    }

    pub fn failed(&self, error: &impl Classify) -> Refusal {
        Refusal::failed(error, &self.pull.route.object)
    }

    /// Looks the blob up. `start` is the first byte that will be read, if that is known.
    pub async fn find(&self, start: Option<u64>) -> Result<RepoBlob, Refusal> {
        let (pulls, remote, start) = (&self.api.pulls, &self.pull.pass.remote, start.filter(|_| !self.is_head()));
        let blob = pulls.blob(remote, self.digest, start.map_or(Wanted::Size, Wanted::From)).await;
        if blob.is_ok() && start.is_some() && !self.permit.is_under_load() {
            pulls.index_what_is_pulled(remote, self.digest);
        }
        blob.map_err(|error| self.failed(&error))
    }

    pub fn extent_of(&self, blob: &RepoBlob) -> Result<Extent, Refusal> {
        match self.is_head() {
            true => Ok(Extent::Headers),
            false => self.ranges.within(blob.size()).map_err(|cause| Refusal::invalid_range(cause, blob.size())),
        }
    }

    /// Tells the starts of this read. The tally is boxed, to keep each request's future small.
    pub fn note(&self, blob: &RepoBlob, range: &Range<u64>, purpose: Purpose) -> Option<Box<Tally>> {
        self.api.starts.note_read(&self.pull.pass.remote, blob, range, self.pull.node(), purpose).map(Box::new)
    }

    pub async fn send(
        &self,
        blob: RepoBlob,
        extent: Extent,
        mut tally: Option<Box<Tally>>,
    ) -> Result<Response, Refusal> {
        let (size, address) = (blob.size(), self.pull.peer.address);
        let Some(first) = extent.first() else { return Ok(headers(size, Some(blob.digest()))) };
        let read = |range| self.api.budget.pieces(blob.clone().read(range, Priority::Client).counted(), address);
        let mut pieces = read(first.clone());
        let piece = match blob.copy_of() {
            Some(_) => Box::pin(timeout(COPY_PATIENCE, pieces.next())).await.unwrap_or(Ok(None)),
            None => pieces.next().await,
        };
        let piece = piece.map_err(|error| self.failed(&error))?.unwrap_or_default();
        let mut response = headers(first.end - first.start, Some(blob.digest()));
        response.headers_mut().extend(pieces.reader.tier().map(|tier| (TIER, HeaderValue::from_static(tier.name()))));
        if let Extent::One(range) = &extent {
            set_range(&mut response, range, size);
        }
        let mut count = move |piece: &Bytes| tally.iter_mut().for_each(|tally| tally.add(piece.len()));
        *response.body_mut() = if let Extent::Several(ranges) = &extent {
            // A blob cannot contain its own digest, so this boundary occurs in none of its ranges.
            let boundary = blob.digest().dashed()["sha256-".len()..][..64].to_owned();
            let (length, sections) = multipart(&boundary, size, ranges, after(piece, pieces), read);
            *response.status_mut() = StatusCode::PARTIAL_CONTENT;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, text(format_args!("multipart/byteranges; boundary={boundary}")));
            response.headers_mut().insert(CONTENT_LENGTH, length.into());
            self.body(sections, blob.is_generated())
        } else if pieces.reader.is_done() {
            count(&piece);
            Guarded::piece(piece, self.permit.clone()).into()
        } else {
            self.body(after(piece, pieces).inspect_ok(count), blob.is_generated())
        };
        Ok(response)
    }

    /// Begins the answer for a range at once, and sends its bytes when a blob of this `size` has come.
    pub fn send_later(
        &self,
        coming: impl Future<Output = Result<RepoBlob, cache::Error>> + Send + 'static,
        range: Range<u64>,
        size: u64,
    ) -> Response {
        let mut response = headers(range.end - range.start, None);
        set_range(&mut response, &range, size);
        let (budget, address) = (self.api.budget.clone(), self.pull.peer.address);
        let read =
            move |blob: RepoBlob| budget.pieces(blob.read(range, Priority::Client).counted(), address).into_stream();
        *response.body_mut() = self.body(coming.map_ok(read).try_flatten_stream(), false);
        response
    }

    /// Streams a body. If reading a blob that the proxy has generated fails, a repair is started, so that the client's
    /// next try can succeed.
    fn body(&self, pieces: impl BlobStream, is_generated: bool) -> Body {
        let (blob, permit) = (self.digest, self.permit.clone());
        let ours = is_generated.then(|| (self.api.pulls.clone(), self.pull.pass.remote.clone()));
        // Each piece holds the permit, because the last piece is still being written when the body has ended.
        let pieces = pieces.map_ok(move |piece| Guarded::piece(piece, permit.clone()));
        Body::from_stream(tasks::in_this_trace(pieces.inspect_err(move |error| {
            METRICS.cut_answers.add(1, &[]);
            warn!(%blob, %error, "cutting an answer short");
            if let Some((pulls, remote)) = ours.clone() {
                tasks::start_job("the repair of an index", async move { pulls.repair(&remote, blob).await });
            }
        })))
    }
}

/// Makes an answer that has the headers for `length` bytes of a blob, and no body yet.
pub fn headers(length: u64, digest: Option<Digest>) -> Response {
    let mut response = Response::new(Body::empty());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(OCTETS));
    headers.insert(CONTENT_LENGTH, length.into());
    headers.extend(digest.map(|digest| (CONTENT_DIGEST, text(digest))));
    // The snapshotter's parallel pull refuses a 206 without this header.
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    response
}

pub fn set_range(response: &mut Response, range: &Range<u64>, size: impl Display) {
    *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    response.headers_mut().insert(CONTENT_RANGE, text(content_range(range, size)));
}

trait BlobStream: Stream<Item = Result<Bytes, cache::Error>> + Send + 'static {}
impl<S: Stream<Item = Result<Bytes, cache::Error>> + Send + 'static> BlobStream for S {}

fn after(first: Bytes, rest: Pieces) -> impl BlobStream {
    stream::iter([Ok(first)]).chain(rest.into_stream())
}

fn content_range(range: &Range<u64>, size: impl Display) -> impl Display {
    fmt::from_fn(move |f| write!(f, "bytes {}-{}/{size}", range.start, range.end - 1))
}

/// Returns the length and content of a `multipart/byteranges` body. `first` is the content of the first range.
fn multipart(
    boundary: &str,
    size: u64,
    ranges: &[Range<u64>],
    first: impl BlobStream,
    read: impl Fn(Range<u64>) -> Pieces,
) -> (u64, BoxStream<'static, Result<Bytes, cache::Error>>) {
    let literal = |text: String| (text.len() as u64, stream::iter([Ok(text.into())]).boxed());
    let (mut first, mut sections) = (Some(first.boxed()), Vec::new());
    for range in ranges {
        let (gap, place) = (if first.is_some() { "" } else { "\r\n" }, content_range(range, size));
        sections
            .push(literal(format!("{gap}--{boundary}\r\nContent-Type: {OCTETS}\r\nContent-Range: {place}\r\n\r\n")));
        let later = || read(range.clone()).into_stream().boxed();
        sections.push((range.end - range.start, first.take().unwrap_or_else(later)));
    }
    sections.push(literal(format!("\r\n--{boundary}--\r\n")));
    let (lengths, sections): (Vec<_>, Vec<_>) = sections.into_iter().unzip();
    (lengths.iter().sum(), stream::iter(sections).flatten().boxed())
}
