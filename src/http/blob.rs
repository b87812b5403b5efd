//! Serves blobs and ranges of them. The status is sent only once the first piece has been read. A later failure cuts
//! the body short, which every client notices.

use std::{
    fmt::{self, Display},
    ops::Range,
    sync::Arc,
};

use axum::{
    body::Body,
    http::{
        HeaderName, HeaderValue, Method, StatusCode,
        header::{ACCEPT_RANGES, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, LOCATION, RANGE},
    },
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use oci_spec::distribution::ErrorCode;
use tracing::warn;

use super::{
    Api, CONTENT_DIGEST, Pull,
    error::Refusal,
    is_snapshotter, nodes,
    pieces::{Budget, Pieces},
    quota::Permit,
    range::Ranges,
    text,
    unread::Held,
};
use crate::{
    cache::{self, Priority, Wanted},
    indexes::Repair,
    learning::Mount,
    oci::{Digest, Object},
    tasks,
    telemetry::{metrics::METRICS, trace},
    upstream::Remote,
};

const TIER: HeaderName = HeaderName::from_static("soci-proxy-tier");
/// The parameter that makes a URL a mount URL.
const MOUNT: &str = "mount";
const OCTETS: &str = "application/octet-stream";

pub async fn answer(
    Api { access, registry, redirects, repair, .. }: &Api,
    Pull { peer, request, route, pass }: &Pull,
    digest: Digest,
    permit: &Arc<Permit>,
    budget: &Budget,
) -> Result<Response, Refusal> {
    let (object, remote) = (Object::Blob(digest), &pass.remote);
    let is_head = request.method == Method::HEAD;
    let ranges = Ranges::parse(request.headers.get(RANGE).filter(|_| !is_head));
    if matches!(ranges, Ranges::TooMany) {
        // podman retries with fewer ranges after a 400, but after no other status.
        return Err(Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::SizeInvalid, "at most 1,024 ranges are allowed"));
    }
    let wanted = ranges.start().filter(|_| !is_head).map_or(Wanted::Size, Wanted::From);
    let blob = registry.blob(remote, digest, wanted).await.map_err(|error| Refusal::failed(&error, &object))?;
    if matches!(wanted, Wanted::From(_)) && !permit.is_under_load() {
        registry.index_what_is_pulled(remote, digest);
    }
    let size = blob.size();
    let ranges = ranges.within(size).map_err(|cause| Refusal::invalid_range(cause, size))?;
    let first = ranges.first().cloned().unwrap_or(0..size);
    let (is_snapshotter, label) = (is_snapshotter(request), route.parameter(MOUNT));
    if !is_head && ranges.len() < 2 {
        let mount = label.as_ref().and_then(|label| access.mount_of(label, remote.id(), digest));
        registry.observe(remote, digest, &blob, first.clone(), is_snapshotter, mount);
    }

    if !is_head && ranges.len() < 2 && redirects.are_wanted(remote.id(), &blob) {
        let url = Box::pin(redirects.signed_url(remote, digest, &blob, first == Mount::FIRST_RANGE)).await;
        // A redirect to plain HTTP would downgrade a TLS client. A client that uses us as its forward proxy would send
        // the redirected request back here.
        let takes_plain = !peer.is_tls && request.uri.scheme().is_none();
        if let Some(url) = url.filter(|url| takes_plain || url.starts_with("https:")) {
            return Ok((StatusCode::TEMPORARY_REDIRECT, [(LOCATION, text(url)), (CONTENT_DIGEST, text(digest))])
                .into_response());
        }
    }
    // The snapshotter sends every read of a mount to wherever its first request ends up. The location is only a query,
    // so it holds under whatever scheme, host and path the client knows us by.
    if is_snapshotter && label.is_none() && ranges == [Mount::FIRST_RANGE] && !blob.is_generated() {
        let label = access.label_mount(peer, nodes::sender(request), remote.id(), digest);
        let location = text(format_args!("?{}", route.query_with(MOUNT, &label)));
        return Ok(
            (StatusCode::TEMPORARY_REDIRECT, [(LOCATION, location), (CACHE_CONTROL, text("no-store"))]).into_response()
        );
    }

    let mut response = Response::new(Body::empty());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(OCTETS));
    headers.insert(CONTENT_LENGTH, (first.end - first.start).into());
    headers.insert(CONTENT_DIGEST, text(digest));
    // The snapshotter's parallel pull refuses a 206 without this header.
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    if is_head {
        return Ok(response);
    }

    let read = |range| budget.pieces(blob.clone().read(range, Priority::Client).counted(), peer.address);
    let mut pieces = read(first.clone());
    let piece = pieces.next().await.map_err(|error| Refusal::failed(&error, &object))?.unwrap_or_default();
    headers.extend(pieces.reader.tier().map(|tier| (TIER, HeaderValue::from_static(tier.name()))));
    if ranges.len() == 1 {
        headers.insert(CONTENT_RANGE, text(content_range(&first, size)));
    }
    let ours = blob.is_generated().then(|| (repair.clone(), remote.clone()));
    // Each piece holds the permit, because the last piece is still being written when the body has ended.
    let permit = permit.clone();
    *response.body_mut() = if ranges.len() > 1 {
        // A blob cannot contain its own digest, so this boundary occurs in none of its ranges.
        let boundary = digest.dashed()["sha256-".len()..][..64].to_owned();
        headers.insert(CONTENT_TYPE, text(format_args!("multipart/byteranges; boundary={boundary}")));
        let (length, sections) = multipart(&boundary, size, &ranges, after(piece, pieces), read);
        headers.insert(CONTENT_LENGTH, length.into());
        body(digest, ours, permit, sections)
    } else if pieces.reader.is_done() {
        Held::piece(piece, permit).into()
    } else {
        body(digest, ours, permit, after(piece, pieces))
    };
    if !ranges.is_empty() {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    Ok(response)
}

trait Content: Stream<Item = Result<Bytes, cache::Error>> + Send + 'static {}
impl<S: Stream<Item = Result<Bytes, cache::Error>> + Send + 'static> Content for S {}

fn after(first: Bytes, rest: Pieces) -> impl Content {
    stream::iter([Ok(first)]).chain(rest.into_stream())
}

/// Streams a response body. `ours` is set for a blob that the proxy generated: if reading it fails, a repair is started
/// so that the client's next try can succeed.
fn body(blob: Digest, ours: Option<(Arc<Repair>, Remote)>, permit: Arc<Permit>, pieces: impl Content) -> Body {
    let pieces = pieces.map_ok(move |piece| Held::piece(piece, permit.clone()));
    Body::from_stream(trace::inherit(pieces.inspect_err(move |error| {
        METRICS.cut_answers.add(1, &[]);
        warn!(%blob, %error, "cutting an answer short");
        if let Some((repair, remote)) = ours.clone() {
            tasks::start_job("the repair of an index", async move { repair.repair(&remote, blob).await });
        }
    })))
}

fn content_range(range: &Range<u64>, size: u64) -> impl Display {
    fmt::from_fn(move |f| write!(f, "bytes {}-{}/{size}", range.start, range.end - 1))
}

/// Returns the length and content of a `multipart/byteranges` body. `first` is the content of the first range.
fn multipart(
    boundary: &str,
    size: u64,
    ranges: &[Range<u64>],
    first: impl Content,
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
