//! The `warm` command, which has a running proxy fetch and index images, and shows the progress.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet},
    io::{self, Write},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use backon::{ExponentialBuilder, Retryable};
use futures_util::{StreamExt, stream};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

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

#[derive(clap::Args)]
pub struct Arguments {
    /// The images, named as pods would name them
    #[arg(required_unless_present = "file")]
    images: Vec<String>,
    /// A file that lists one image a line, with # for comments; - is standard input
    #[arg(long, short, value_name = "FILE")]
    file: Option<PathBuf>,
    #[command(flatten)]
    api: AdminClient,
}

pub fn run(Arguments { images, file, api }: Arguments) -> Result<()> {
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
        Ok(inspection) => {
            let is_lazy = inspection.images.iter().all(|image| image.index.is_some());
            let _ = bars.suspend(|| {
                writeln!(
                    io::stdout(),
                    "{image} {} ready{}",
                    inspection.digest,
                    if is_lazy { "" } else { ", but it has no index" }
                )
            });
            false
        }
        Err(error) => {
            bars.suspend(|| eprintln!("{place}{}: {error:#}", image.escape_debug()));
            true
        }
    };
    let failed = super::block_on(
        stream::iter(listed).map(one).buffer_unordered(AT_ONCE).filter(|&failed| async move { failed }).count(),
    )?;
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

async fn warm(api: &AdminClient, image: &str, bars: &MultiProgress) -> Result<Inspection> {
    image.parse::<ImageName>().map_err(anyhow::Error::msg)?;
    let style = ProgressStyle::with_template("{prefix} {bar:30} {wide_msg}")?;
    let shown = RefCell::new(HashMap::new());
    let may_pass = |failure: &Failure| match failure {
        Failure::Unreachable(_) => !shown.borrow().is_empty(),
        Failure::Passing(_) => true,
        Failure::Lasting(_) => false,
    };
    Ok((|| follow(api, image, bars, &style, &shown)).retry(RETRIES).when(may_pass).await?)
}

/// Asks until the image is ready, and keeps a bar in `shown` for each of its layers.
async fn follow(
    api: &AdminClient,
    image: &str,
    bars: &MultiProgress,
    style: &ProgressStyle,
    shown: &RefCell<HashMap<Digest, ProgressBar>>,
) -> Result<Inspection, Failure> {
    loop {
        let inspection = api.warm(image).await?;
        let mut shown = shown.borrow_mut();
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
    }
}
