//! The `warm` command, which has a running proxy fetch and index images, and shows the progress.

use std::{
    cell::RefCell,
    collections::{BTreeMap, HashMap, HashSet},
    io::{self, Write},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use bytesize::ByteSize;
use futures_util::{FutureExt, StreamExt, stream};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;
use tokio::time::sleep;

use super::{
    api::{AdminClient, Failure},
    inspect::label,
};
use crate::{
    api::admin::Inspection,
    oci::{Digest, ImageName},
    ztoc::LayerState,
};

const AT_ONCE: usize = 4;
/// The pauses after failures for one image are 1, 2, 4, 8 and 16 s. Together they are long enough for a replica to restart.
const RETRIES: ExponentialBuilder = ExponentialBuilder::new().with_max_times(5);
/// The proxy answers within a second of having the manifest, so a longer silence means that it waits for the registry.
const SLOW_ANSWER: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Arguments {
    /// The images, named as pods would name them
    #[arg(required_unless_present = "file")]
    images: Vec<String>,
    /// A file that lists one image a line, with # for comments; - is standard input
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    /// Print the outcome for each image as JSON, once all are ready or have failed
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    api: AdminClient,
}

pub fn run(Arguments { images, file, json, api }: Arguments) -> Result<()> {
    let mut listed: Vec<_> = images.into_iter().map(|image| (String::new(), image)).collect();
    if let Some(path) = file {
        let text = super::read_text(&path)?;
        listed.extend(lines(&text).map(|(number, image)| (format!("{}:{number}: ", path.display()), image.to_owned())));
    }
    ensure!(!listed.is_empty(), "the list names no image");
    let mut seen = HashSet::new();
    listed.retain(|(_, image)| image.parse::<ImageName>().ok().is_none_or(|name| seen.insert(name)));

    let (bars, total) = (MultiProgress::new(), listed.len());
    let one = async |(place, image): (String, String)| match warm(&api, &image, &bars).await {
        Ok(Inspection { digest, images, .. }) => {
            let is_lazy = images.iter().all(|image| image.index.is_some());
            let caveat = if is_lazy { "" } else { ", but it has no index" };
            if !json {
                let _ = bars.suspend(|| writeln!(io::stdout(), "{image} {digest} ready{caveat}"));
            }
            json!({ "image": image, "ready": true, "digest": digest, "lazy": is_lazy, "images": images })
        }
        Err(error) => {
            bars.suspend(|| eprintln!("{place}{}: {error:#}", image.escape_debug()));
            json!({ "image": image, "ready": false, "error": format!("{error:#}") })
        }
    };
    let numbered = stream::iter(listed).enumerate().map(|(nth, image)| one(image).map(move |outcome| (nth, outcome)));
    let outcomes = super::block_on(numbered.buffer_unordered(AT_ONCE).collect::<BTreeMap<_, _>>())?;
    let outcomes = Vec::from_iter(outcomes.into_values());
    if json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&outcomes)?)?;
    }
    let failed = outcomes.iter().filter(|outcome| outcome["ready"] == false).count();
    ensure!(failed == 0, "{failed} of {total} images are not ready");
    Ok(())
}

/// Returns the images in a list, with their line numbers. It strips the dashes, quotes and commas of lines that were
/// pasted from YAML or JSON.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let bare = text.lines().flat_map(|line| line.split('\r')).map(|line| {
        let line = line.split('#').next().unwrap_or_default().trim();
        line.trim_start_matches("- ").trim_end_matches(',').trim().trim_matches(['"', '\''])
    });
    (1..).zip(bare).filter(|(_, line)| !line.is_empty())
}

/// What is shown of one image while it is warmed.
struct WarmDisplay<'a> {
    image: &'a str,
    bars: &'a MultiProgress,
    layers: RefCell<HashMap<Digest, ProgressBar>>,
    awaited: RefCell<String>,
}

impl WarmDisplay<'_> {
    fn waiting_for(&self, what: &str) {
        if self.awaited.replace(what.into()) != what {
            self.bars.suspend(|| eprintln!("{} is waiting for {}", self.image, super::printable(what)));
        }
    }
}

async fn warm(api: &AdminClient, image: &str, bars: &MultiProgress) -> Result<Inspection> {
    image.parse::<ImageName>().map_err(anyhow::Error::msg)?;
    let style = ProgressStyle::with_template("{prefix} {bar:30} {wide_msg}")?;
    let display = WarmDisplay { image, bars, layers: RefCell::default(), awaited: RefCell::default() };
    let may_pass = |failure: &Failure| match failure {
        Failure::Unreachable(_) => !display.layers.borrow().is_empty(),
        Failure::Passing(_) => true,
        Failure::Lasting(_) => false,
    };
    let tell = |failure: &Failure, _| {
        let (Failure::Unreachable(error) | Failure::Passing(error) | Failure::Lasting(error)) = failure;
        display.waiting_for(&format!("another try, because {error:#}"));
    };
    Ok((|| follow(api, &style, &display)).retry(RETRIES).when(may_pass).notify(tell).await?)
}

/// The step that keeps an image from being ready.
fn awaited(inspection: &Inspection) -> String {
    let layers = || inspection.images.iter().flat_map(|image| &image.layers);
    let any = |is_so: fn(&LayerState) -> bool| layers().any(|layer| is_so(&layer.state));
    let has_index = inspection.images.iter().all(|image| image.index.is_some() || image.refusal.is_some());
    let size = ByteSize(layers().fold(0, |sum, layer| layer.size.saturating_add(sum)));
    match () {
        () if any(|state| matches!(state, LayerState::Building { .. } | LayerState::NotAsked)) => {
            "its layers to be fetched and indexed".into()
        }
        () if any(|state| matches!(state, LayerState::Queued)) => "the proxy to finish indexing other layers".into(),
        () if any(|state| matches!(state, LayerState::Elsewhere)) => "another replica to index its layers".into(),
        () if !has_index && any(|state| matches!(state, LayerState::Indexed { .. })) => {
            "its index to be checked against its layers".into()
        }
        () if layers().any(|layer| layer.in_bucket.is_some_and(|held| held < layer.size)) => {
            format!("the bucket to hold all of its {size}")
        }
        () if layers().any(|layer| layer.in_bucket.is_none() && layer.on_disk < layer.size) => {
            format!("the cache folder to hold all of its {size}")
        }
        () => "the proxy to prepare what its first start reads".into(),
    }
}

/// Asks until the image is ready, and keeps a bar for each of its layers.
async fn follow(api: &AdminClient, style: &ProgressStyle, display: &WarmDisplay<'_>) -> Result<Inspection, Failure> {
    let WarmDisplay { image, bars, .. } = *display;
    loop {
        let is_slow = async {
            sleep(SLOW_ANSWER).await;
            if display.layers.borrow().is_empty() {
                display.waiting_for("the proxy to get its manifest from the registry");
            }
            std::future::pending().await
        };
        let inspection = tokio::select! { answer = api.warm(image) => answer?, never = is_slow => never };
        let mut shown = display.layers.borrow_mut();
        for layer in inspection.images.iter().flat_map(|image| &image.layers) {
            let new = || {
                bars.add(
                    ProgressBar::new(layer.size)
                        .with_style(style.clone())
                        .with_prefix(label(layer))
                        .with_finish(ProgressFinish::AndClear),
                )
            };
            let bar = shown.entry(layer.digest).or_insert_with(new);
            let position = if let LayerState::Building { done } = layer.state {
                done
            } else {
                layer.in_bucket.unwrap_or(layer.on_disk)
            };
            bar.set_position(position.max(bar.position()));
            if bar.message() != layer.state.describe(layer.size) && bars.is_hidden() {
                eprintln!("{image} {} {}", label(layer), layer.state.describe(layer.size));
            }
            bar.set_message(layer.state.describe(layer.size));
        }
        if inspection.ready {
            return Ok(inspection);
        }
        display.waiting_for(&awaited(&inspection));
    }
}
