//! Tells the proxy exactly which parts of which files a start has read, if the proxy asks. It sees only whole spans itself.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use bytes::Bytes;
use rangemap::RangeSet;
use reqwest::Method;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{layer::Layer, sources::Sources};
use crate::{
    node::{Doing, Error},
    soci::{FileParts, Pages, PagesWanted},
    store, upstream,
};

const ASK_EVERY: Duration = Duration::from_secs(1);
/// The proxy decides within this time whether it follows a start.
const UNDECIDED: Duration = Duration::from_secs(20);
/// The proxy follows no start for this long.
const LONGEST: Duration = Duration::from_secs(3600);
const MAX_FAILURES: u32 = 5;

/// Returns when the proxy no longer follows the start of these layers, which note their reads until then.
pub async fn follow(sources: Arc<Sources>, image: String, layers: Vec<Weak<Layer>>) {
    let (began, mut failures) = (Instant::now(), 0);
    let path =
        format!("{}?image={}", Pages::PATH, String::from_iter(form_urlencoded::byte_serialize(image.as_bytes())));
    while began.elapsed() < LONGEST {
        sleep(ASK_EVERY).await;
        match attend(&sources, &path, &layers).await {
            Ok(None) => {}
            Ok(Some(files)) => info!(image, files, "reported the pages that a start has read"),
            Err(Error::Upstream(upstream::Error::NotFound)) if began.elapsed() < UNDECIDED => {
                sleep(2 * ASK_EVERY).await
            }
            Err(Error::Upstream(upstream::Error::NotFound)) => break,
            Err(error) if failures == MAX_FAILURES => {
                warn!(image, "the agent cannot report a start's pages: {error}");
                break;
            }
            Err(_) => {
                failures += 1;
                sleep(4 * ASK_EVERY).await;
            }
        }
    }
    layers.iter().filter_map(Weak::upgrade).for_each(|layer| *layer.reads.lock() = None);
}

/// Sends the pages if they are wanted now, and then returns the number of their files.
async fn attend(sources: &Sources, path: &str, layers: &[Weak<Layer>]) -> Result<Option<usize>, Error> {
    let proxy = sources.proxy().await?;
    let wanted: PagesWanted = serde_json::from_slice(&proxy.exchange(Method::GET, path, Bytes::new()).await?)
        .doing("the proxy's answer cannot be read")?;
    if wanted.layers.is_empty() {
        return Ok(None);
    }
    let wanted =
        layers.iter().filter_map(Weak::upgrade).filter(|layer| wanted.layers.contains(&layer.source.blob.digest));
    let pages =
        Pages { layers: wanted.filter_map(|layer| Some((layer.source.blob.digest, parts_read(&layer)?))).collect() };
    proxy.exchange(Method::PUT, path, store::json(&pages)).await?;
    Ok(Some(pages.layers.values().map(Vec::len).sum()))
}

/// The files are in the order of their first reading.
fn parts_read(layer: &Layer) -> Option<Vec<FileParts>> {
    let (tree, reads) = (layer.loaded_tree()?, layer.reads.lock().clone()?);
    let (mut order, mut parts) = (Vec::new(), HashMap::<_, RangeSet<u64>>::new());
    for (file, bytes) in reads {
        order.extend((!parts.contains_key(&file)).then_some(file));
        parts.entry(file).or_default().insert(bytes);
    }
    let describe = |file: u32| {
        let (path, size) = (String::from_utf8(tree.path(file)).ok()?, tree.files()[file as usize].size);
        Some(FileParts { path, size, parts: parts[&file].iter().map(|part| (part.start, part.end)).collect() })
    };
    Some(order.into_iter().filter_map(describe).take(Pages::MAX_FILES).collect())
}
