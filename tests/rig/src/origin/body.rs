//! Sends a blob, at the origin's rate and with its faults.

use std::{io, ops::Range, sync::atomic::Ordering::Relaxed, time::Duration};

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

pub(super) fn blob(exchange: &Exchange, mut blob: Bytes) -> Response {
    let size = blob.len();
    let asked =
        exchange.seen.header("range").filter(|_| !exchange.behaviour.ignore_range).and_then(|text| parse(text, size));
    if asked.as_ref().is_some_and(Range::is_empty) {
        return (StatusCode::RANGE_NOT_SATISFIABLE, [("content-range", format!("bytes */{size}"))]).into_response();
    }
    let range = asked.clone().unwrap_or(0..size);
    let mut stop = range.end;
    match exchange.fault {
        Some(Fault::Flip(at)) if at < size => blob = [&blob[..at], &[!blob[at]], &blob[at + 1..]].concat().into(),
        Some(Fault::CutAfter(length)) => stop = stop.min(range.start + length),
        _ => {}
    }

    let (state, rate, started, Range { start, end }) =
        (exchange.state.clone(), exchange.behaviour.rate, Instant::now(), range);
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
            let next = stop.min(gate).min(at + PIECE);
            if let Some(rate) = rate {
                sleep_until(started + Duration::from_secs_f64((next - start) as f64 / rate)).await;
            }
            state.blob_bytes.fetch_add((next - at) as u64, Relaxed);
            Ok(Some((blob.slice(at..next), next)))
        }
    });
    let partial = asked.map(|_| [("content-range", format!("bytes {start}-{}/{size}", end - 1))]);
    let status = if partial.is_some() { StatusCode::PARTIAL_CONTENT } else { StatusCode::OK };
    let length = (!exchange.behaviour.has(Quirk::NoBlobLength)).then(|| [("content-length", end - start)]);
    (status, partial, length, [("accept-ranges", "bytes")], Body::from_stream(pieces)).into_response()
}

fn parse(header: &str, size: usize) -> Option<Range<usize>> {
    let (first, last) = header.strip_prefix("bytes=")?.split_once('-')?;
    Some(first.parse().ok()?..last.parse().map_or(size, |last: usize| size.min(last + 1)))
}
