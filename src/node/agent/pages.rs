//! Tells the proxy exactly which pages a start has read, when the proxy asks. The proxy itself sees only whole spans.
//!
//! Looking at every file takes the snapshotter a few seconds, so only the few nodes whose start the proxy follows do it.

use std::{collections::HashSet, path::Path, time::Duration};

use reqwest::{Client, Method, StatusCode};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};
use url::Url;

use super::{
    Agent, Duty, blocking,
    proxy::{client, keyed_proxy, request, unreachable},
};
use crate::{
    base::{clock::Timestamp, flight::Flights},
    node::{
        Error, SNAPSHOTTER_SOCKET,
        mounts::{Mounts, layer_in},
        page_cache,
        runtime::Runtime,
        snapshots::{IMAGE_LABEL, SOCI},
    },
    oci::Digest,
    soci::{Pages, PagesWanted},
    store,
};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// The proxy decides within this time whether it follows a start. An older snapshot is not asked about.
const UNDECIDED: Duration = Duration::from_secs(20);
/// The proxy follows no start for this long.
const LONGEST: Duration = Duration::from_secs(3600);
const MAX_FAILURES: u32 = 5;

#[derive(Default)]
pub struct Reporter {
    client: Option<Client>,
    seen: HashSet<String>,
    images: Flights<String, ()>,
}

impl Duty for Reporter {
    const NAME: &str = "look for new starts";
    const EVERY: Duration = Duration::from_secs(600);
    const AFTER_CHANGE: Option<Duration> = Some(Duration::from_secs(2));

    async fn round(&mut self, _: &Agent) -> Result<(), Error> {
        let Some(proxy) = keyed_proxy() else { return Ok(()) };
        let mut snapshots = Runtime::connect(SNAPSHOTTER_SOCKET).await?.snapshots(SOCI).await?.unwrap_or_default();
        snapshots.retain(|own| {
            own.is_lazy()
                && own.created_at.as_ref().is_some_and(|at| Timestamp(at.seconds as u64 * 1000).age() < UNDECIDED)
        });
        for image in
            snapshots.iter().filter(|own| !self.seen.contains(&own.name)).filter_map(|own| own.labels.get(IMAGE_LABEL))
        {
            let client = self.client.take().map_or_else(client, Ok)?;
            drop(self.images.join(image.clone(), follow(client.clone(), proxy.clone(), image.clone())));
            self.client = Some(client);
        }
        self.seen = snapshots.into_iter().map(|own| own.name).collect();
        Ok(())
    }
}

async fn follow(client: Client, proxy: Url, image: String) {
    let (began, mut failures) = (Instant::now(), 0);
    while began.elapsed() < LONGEST {
        match attend(&client, &proxy, &image).await {
            Ok(true) => sleep(ASK_EVERY).await,
            Ok(false) if began.elapsed() < UNDECIDED => sleep(5 * ASK_EVERY).await,
            Ok(false) => return,
            Err(error) if failures == MAX_FAILURES => {
                return warn!(image, "the agent cannot report a start's pages: {error}");
            }
            Err(_) => {
                failures += 1;
                sleep(5 * ASK_EVERY).await;
            }
        }
    }
}

/// Sends the pages if they are wanted now, and returns whether the proxy follows this start.
async fn attend(client: &Client, proxy: &Url, image: &str) -> Result<bool, Error> {
    let path =
        format!("{}?image={}", Pages::PATH, String::from_iter(form_urlencoded::byte_serialize(image.as_bytes())));
    let answer = request(client, proxy, Method::GET, &path).send().await.map_err(unreachable)?;
    if answer.status() == StatusCode::NOT_FOUND {
        return Ok(false);
    }
    let body = answer.error_for_status().map_err(unreachable)?.bytes().await.map_err(unreachable)?;
    let wanted: PagesWanted =
        serde_json::from_slice(&body).map_err(|_| "the proxy's answer is not a list of layers")?;
    if !wanted.layers.is_empty() {
        let began = Instant::now();
        let pages = blocking(move || look(&wanted.layers)).await?;
        let sent = request(client, proxy, Method::PUT, &path).body(store::json(&pages)).send().await;
        sent.and_then(|answer| answer.error_for_status()).map_err(unreachable)?;
        let (files, seconds) =
            (pages.layers.values().map(Vec::len).sum::<usize>(), format!("{:.1}", began.elapsed().as_secs_f32()));
        info!(image, files, seconds, "reported the pages that a start has read");
    }
    Ok(true)
}

/// A layer that cannot be looked at is left out. It has probably been unmounted.
fn look(layers: &[Digest]) -> Result<Pages, Error> {
    let mounts = Mounts::read()?;
    let wanted = mounts
        .own_layers()
        .filter_map(|place| Some((layer_in(place).ok().filter(|layer| layers.contains(layer))?, place)));
    Ok(Pages {
        layers: wanted.filter_map(|(layer, place)| Some((layer, page_cache::cached(Path::new(place)).ok()?))).collect(),
    })
}
