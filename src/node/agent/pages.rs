//! Tells the proxy exactly which pages a start has read. The node may go at any moment, so a report is sent as soon as the
//! start pauses, and every few seconds while it does not. Each holds all that has been read so far.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use reqwest::Method;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{
    layer::Layer,
    sources::{Sources, is_refusal},
    start::Start,
};
use crate::{
    base::tasks::unblock,
    node::Error,
    soci::{LayerPages, Pages},
    store,
};

const LOOK_EVERY: Duration = Duration::from_millis(20);
const PAUSE: Duration = Duration::from_millis(40);
/// The time between two reports grows with the start's age, within these bounds. After a pause it is a quarter.
const GAPS: (Duration, Duration) = (Duration::from_millis(500), Duration::from_secs(5));
/// A start has ended when it has read nothing for this long, and has lasted as long as earlier ones.
const ENDED: Duration = Duration::from_secs(5);
/// The recording stops when nothing has been read for this long, or when the proxy would no longer take the labels.
const OVER: Duration = Duration::from_secs(60);
const LONGEST: Duration = Duration::from_secs(29 * 60);
const MAX_FAILURES: u32 = 5;
/// A run takes up to 36 bytes in a report.
const MOST_RUNS: usize = Pages::MAX_BYTES / 40;

/// Returns when the start is over. Its layers record their reads until then.
pub async fn report(sources: Arc<Sources>, image: String, start: Arc<Start>, layers: Vec<Weak<Layer>>) {
    let (began, mut failures) = (Instant::now(), 0);
    // How many new reads the proxy has been told of, whether it knows that the start has ended, and when it was last told.
    let (mut told, mut sent_at) = ((0, false), None::<Instant>);
    while began.elapsed() < LONGEST && layers.iter().any(|layer| layer.strong_count() > 0) {
        sleep(LOOK_EVERY).await;
        let progress = start.progress();
        let Some((age, quiet)) = progress.read_at.map(|(first, last)| (first.elapsed(), last.elapsed())) else {
            continue;
        };
        let has_ended = quiet >= OVER || (quiet >= ENDED && age >= progress.expected * 5 / 4 + ENDED);
        let (now, gap) = ((progress.news, has_ended || told.1), (age / 8).clamp(GAPS.0, GAPS.1));
        let is_due = sent_at.map_or(age, |at| at.elapsed()) >= if quiet >= PAUSE { gap / 4 } else { gap };
        if now != told && is_due {
            match send(&sources, &image, &layers, has_ended).await {
                Ok(()) => told = now,
                Err(error) if is_refusal(&error) || failures == MAX_FAILURES => {
                    warn!(image, "the agent cannot report a start's pages: {error}");
                    break;
                }
                Err(_) => (failures, ()) = (failures + 1, sleep(GAPS.1).await),
            }
            sent_at = Some(Instant::now());
        } else if now == told && quiet >= OVER {
            break;
        }
    }
    layers.iter().filter_map(Weak::upgrade).for_each(|layer| *layer.reads.lock() = None);
}

async fn send(sources: &Sources, image: &str, layers: &[Weak<Layer>], has_ended: bool) -> Result<(), Error> {
    let mut room = MOST_RUNS;
    let of_layer = |layer: Arc<Layer>| {
        let reads = Vec::from_iter(layer.reads.lock().as_ref()?.runs.iter().take(room).copied());
        room -= reads.len();
        Some((layer.source.blob.digest, LayerPages { label: layer.source.offer.label.clone(), reads }))
    };
    let pages = Pages { layers: layers.iter().filter_map(Weak::upgrade).filter_map(of_layer).collect(), has_ended };
    let path =
        format!("{}?image={}", Pages::PATH, String::from_iter(form_urlencoded::byte_serialize(image.as_bytes())));
    sources.proxy().await?.exchange(Method::PUT, &path, unblock(move || store::json(&pages)).await).await?;
    if has_ended {
        info!(image, runs = MOST_RUNS - room, "reported the pages that a start has read");
    }
    Ok(())
}
