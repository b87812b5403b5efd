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
        header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, CONTENT_TYPE, RANGE},
    },
    response::Response,
};
use bytes::Bytes;
use futures_util::{
    FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    stream::{self, BoxStream},
};
use oci_spec::distribution::ErrorCode;
use tokio::time::timeout;
use tracing::warn;

use super::{
    Api, CONTENT_DIGEST, Pull,
    copy::{self, Found},
    error::Refusal,
    is_snapshotter, nodes,
    pieces::{Budget, Pieces},
    quota::Permit,
    range::Ranges,
    redirect, text,
    unread::Held,
};
use crate::{
    cache::{self, Priority, Wanted},
    indexer,
    indexes::Repair,
    learning::Mount,
    oci::{Digest, Object},
    registry::Client,
    soci::GZIP_HEADER,
    tasks,
    telemetry::{metrics::METRICS, trace},
    upstream::Remote,
};

const TIER: HeaderName = HeaderName::from_static("soci-proxy-tier");
const OCTETS: &str = "application/octet-stream";

pub async fn answer(
    api @ Api { access, registry, redirects, repair, .. }: &Api,
    pull @ Pull { peer, request, route, pass, .. }: &Pull,
    digest: Digest,
    permit: &Arc<Permit>,
    budget: &Budget,
) -> Result<Response, Refusal> {
    let (object, remote) = (Object::Blob(digest), &pass.remote);
    let failed = |error: cache::Error| Refusal::failed(&error, &object);
    let is_head = request.method == Method::HEAD;
    let ranges = Ranges::parse(request.headers.get(RANGE).filter(|_| !is_head));
    if matches!(ranges, Ranges::TooMany) {
        // podman retries with fewer ranges after a 400, but after no other status.
        return Err(Refusal::new(StatusCode::BAD_REQUEST, ErrorCode::SizeInvalid, "at most 1,024 ranges are allowed"));
    }
    let (is_snapshotter, label) = (is_snapshotter(request), route.parameter(redirect::LABEL));
    let is_for_copy = label.is_some() && route.parameter(copy::SIZE).is_some();
    let (label, is_for_copy) = match label.is_some() && !is_head && redirect::is_parallel_pull(request, &ranges) {
        true => (None, is_for_copy && route.parameter(redirect::NAMED).is_some()),
        false => (label, is_for_copy),
    };
    let is_of_mount = label.is_some();
    let start = if is_for_copy { Some(0) } else { ranges.start() };
    let wanted = start.filter(|_| !is_head).map_or(Wanted::Size, Wanted::From);
    let mut blob = registry.blob(remote, digest, wanted).await.map_err(|error| Refusal::failed(&error, &object))?;
    if is_for_copy {
        blob = match Box::pin(copy::find(registry, pull, blob, ranges.only())).await? {
            Found::Copy(copy) => copy,
            Found::Beginning => return Ok(beginning_of_copy("*")),
            Found::Coming(size, copy) => {
                let range = ranges.only().filter(|range| range.end <= size);
                let range = range.or(is_head.then_some(0..size)).ok_or_else(Refusal::late)?;
                let mut response = begin(range.end - range.start, None);
                if !is_head {
                    set_range(&mut response, &range, size);
                    let (budget, address) = (budget.clone(), peer.address);
                    let pieces = copy.map(move |copy| match copy {
                        Ok(copy) if copy.size() == size => {
                            Ok(budget.pieces(copy.read(range, Priority::Client).counted(), address).into_stream())
                        }
                        Err(indexer::Error::Cache(error)) => Err(error),
                        _ => Err(cache::Error::WrongCopy),
                    });
                    *response.body_mut() = body(digest, None, permit.clone(), pieces.try_flatten_stream());
                }
                return Ok(response);
            }
        };
    }
    if matches!(wanted, Wanted::From(_)) && !permit.is_under_load() {
        registry.index_what_is_pulled(remote, digest);
    }
    let size = blob.size();
    let ranges = ranges.within(size).map_err(|cause| Refusal::invalid_range(cause, size))?;
    let first = ranges.first().cloned().unwrap_or(0..size);
    let mut tally = None;
    if !is_head && ranges.len() < 2 {
        let mount = label.as_ref().and_then(|label| access.mount_of(label, remote.id(), digest));
        let client = match (is_snapshotter, is_of_mount) {
            (true, true) => Client::Mount(mount),
            (true, false) => Client::Snapshotter,
            (false, _) => Client::Other,
        };
        tally = registry.observe(remote, &blob, first.clone(), nodes::node(pull), client).map(Box::new);
        let is_first = ranges == [Mount::FIRST_RANGE];
        let answered = if is_first && is_for_copy {
            Some(beginning_of_copy(size))
        } else if is_first && is_snapshotter && !is_of_mount && !blob.is_generated() {
            Some(Box::pin(redirect::begin(api, pull, &blob)).await.map_err(failed)?)
        } else if redirects.are_wanted(remote.id(), &blob) {
            Box::pin(redirect::elsewhere(api, pull, &blob, first.clone())).await
        } else if is_snapshotter && is_of_mount && redirects.are_for_background(remote.id(), &blob) {
            Box::pin(redirect::offload(api, pull, &blob, mount, first.clone())).await
        } else {
            None
        };
        if let Some(response) = answered {
            return Ok(response);
        }
    }

    let mut response = begin(first.end - first.start, Some(blob.digest()));
    if is_head {
        return Ok(response);
    }
    let read = |range| budget.pieces(blob.clone().read(range, Priority::Client).counted(), peer.address);
    let mut pieces = read(first.clone());
    let piece = match blob.copy_of() {
        Some(_) => Box::pin(timeout(copy::PATIENCE, pieces.next())).await.unwrap_or(Ok(None)),
        None => pieces.next().await,
    };
    let piece = piece.map_err(failed)?.unwrap_or_default();
    response.headers_mut().extend(pieces.reader.tier().map(|tier| (TIER, HeaderValue::from_static(tier.name()))));
    if ranges.len() == 1 {
        set_range(&mut response, &first, size);
    }
    let ours = blob.is_generated().then(|| (repair.clone(), remote.clone()));
    let mut count = move |piece: &Bytes| tally.iter_mut().for_each(|tally| tally.add(piece.len()));
    // Each piece holds the permit, because the last piece is still being written when the body has ended.
    let permit = permit.clone();
    *response.body_mut() = if ranges.len() > 1 {
        // A blob cannot contain its own digest, so this boundary occurs in none of its ranges.
        let boundary = blob.digest().dashed()["sha256-".len()..][..64].to_owned();
        let (length, sections) = multipart(&boundary, size, &ranges, after(piece, pieces), read);
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
        response.headers_mut().insert(CONTENT_TYPE, text(format_args!("multipart/byteranges; boundary={boundary}")));
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
        body(digest, ours, permit, sections)
    } else if pieces.reader.is_done() {
        count(&piece);
        Held::piece(piece, permit).into()
    } else {
        body(digest, ours, permit, after(piece, pieces).inspect_ok(count))
    };
    Ok(response)
}

/// Makes an answer that has the headers for `length` bytes of a blob, and no body yet.
fn begin(length: u64, digest: Option<Digest>) -> Response {
    let mut response = Response::new(Body::empty());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(OCTETS));
    headers.insert(CONTENT_LENGTH, length.into());
    headers.extend(digest.map(|digest| (CONTENT_DIGEST, text(digest))));
    // The snapshotter's parallel pull refuses a 206 without this header.
    headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
    response
}

fn set_range(response: &mut Response, range: &Range<u64>, size: impl Display) {
    *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    response.headers_mut().insert(CONTENT_RANGE, text(content_range(range, size)));
}

/// Answers a request for the first two bytes of a gzip copy, without reading or making it.
fn beginning_of_copy(size: impl Display) -> Response {
    let mut response = begin(Mount::FIRST_RANGE.end, None);
    set_range(&mut response, &Mount::FIRST_RANGE, size);
    *response.body_mut() = Bytes::from_static(&GZIP_HEADER[..Mount::FIRST_RANGE.end as usize]).into();
    response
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

fn content_range(range: &Range<u64>, size: impl Display) -> impl Display {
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
