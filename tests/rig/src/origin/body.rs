//! Sends a blob, at the origin's rate and with its faults.

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use axum::{
    body::Body,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use futures_util::stream;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Fault, Quirk, answer::Exchange};

const PIECE: usize = 256 << 10;

pub(super) fn blob(exchange: &Exchange, blob: Arc<[Bytes]>) -> Response {
    let missing = if let Some(Fault::Shorten(by)) = exchange.fault { by } else { 0 };
    let size = blob.iter().map(Bytes::len).sum::<usize>().saturating_sub(missing);
    let asked =
        exchange.seen.header("range").filter(|_| !exchange.behaviour.ignore_range).and_then(|text| parse(text, size));
    if asked.as_ref().is_some_and(Range::is_empty) {
        return (StatusCode::RANGE_NOT_SATISFIABLE, [("content-range", format!("bytes */{size}"))]).into_response();
    }
    let range = asked.clone().unwrap_or(0..size);
    let (mut stop, mut rate, mut flipped) = (range.end, exchange.behaviour.rate, None);
    match exchange.fault {
        Some(Fault::Flip(at)) => flipped = Some(at),
        Some(Fault::CutAfter(length)) => stop = stop.min(range.start + length),
        Some(Fault::Trickle(slow)) => rate = Some(slow),
        _ => {}
    }

    let (state, started, Range { start, end }) = (exchange.state.clone(), Instant::now(), range);
    let pieces = stream::try_unfold(start, move |at| {
        let (state, blob) = (state.clone(), blob.clone());
        async move {
            if at == end {
                return Ok(None);
            }
            if at == stop {
                // hyper drops what it has not yet written when a body fails.
                sleep(Duration::from_millis(20)).await;
                return Err(io::Error::other("cut"));
            }
            let gate = *state.gate.subscribe().wait_for(|&gate| gate > at).await.expect("the state holds the sender");
            let mut piece = piece_at(&blob, at);
            piece.truncate(PIECE.min(stop.min(gate) - at));
            let next = at + piece.len();
            if let Some(wrong) = flipped.filter(|wrong| (at..next).contains(wrong)) {
                piece = [&piece[..wrong - at], &[!piece[wrong - at]], &piece[wrong - at + 1..]].concat().into();
            }
            if let Some(rate) = rate {
                sleep_until(started + Duration::from_secs_f64((next - start) as f64 / rate)).await;
            }
            state.blob_bytes.fetch_add((next - at) as u64, Relaxed);
            Ok(Some((piece, next)))
        }
    });
    let has = |quirk| exchange.behaviour.has(quirk);
    let status = if asked.is_some() && !has(Quirk::RangesAs200) { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let total = if has(Quirk::UnknownTotal) { "*".into() } else { size.to_string() };
    let partial = asked.filter(|_| !has(Quirk::NoContentRange));
    let partial = partial.map(|_| [("content-range", format!("bytes {start}-{}/{total}", end - 1))]);
    let label = [(
        "content-type",
        if has(Quirk::BlobsAreHtml) { "text/html; charset=utf-8" } else { "application/octet-stream" },
    )];
    let length = (!has(Quirk::NoBlobLength)).then(|| [("content-length", end - start)]);
    (status, partial, length, label, [("accept-ranges", "bytes")], Body::from_stream(pieces)).into_response()
}

fn piece_at(blob: &[Bytes], mut at: usize) -> Bytes {
    let holder = blob.iter().find(|piece| at.checked_sub(piece.len()).map(|rest| at = rest).is_none());
    holder.expect("an offset in the blob").slice(at..)
}

fn parse(header: &str, size: usize) -> Option<Range<usize>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    Some(first.parse().ok()?..last.parse().map_or(size, |last: usize| size.min(last + 1)))
}
