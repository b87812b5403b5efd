//! The `inspect` command, which shows how much of an image a running proxy has cached and indexed.

use std::{
    fmt::Write as _,
    io::{self, Write},
};

use anyhow::Result;
use bytesize::ByteSize;

use super::api::AdminClient;
use crate::ops::LayerReport;

const STARTS_SHOWN: usize = 5;

#[derive(clap::Args)]
pub struct Arguments {
    /// The image, named as a pod would name it
    image: String,
    /// Print the admin API's answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    api: AdminClient,
}

pub fn run(Arguments { image, json, api }: &Arguments) -> Result<()> {
    let inspection = super::block_on(api.inspect(image, *json))??;
    let mut text = String::new();
    for report in &inspection.images {
        let marks: String = [(report.pinned, ", pinned"), (report.denied, ", denied")]
            .iter()
            .filter_map(|(is, mark)| is.then_some(*mark))
            .collect();
        writeln!(text, "{} {}{marks}", report.platform, report.digest)?;
        let index = report
            .index
            .map(|index| index.to_string())
            .or_else(|| report.refusal.as_ref().map(|why| format!("none: {why}")));
        writeln!(
            text,
            "  Index: {}\n  Last asked for: {}",
            index.as_deref().unwrap_or("none"),
            report.asked_at.as_deref().unwrap_or("never")
        )?;
        if let Some(failure) = &report.failure {
            writeln!(text, "  Its last build failed: {failure}")?;
        }
        writeln!(text, "  Starts: {} lazy, {} in full", report.starts.lazy, report.starts.full)?;
        for start in report.timeline.latest.iter().take(STARTS_SHOWN) {
            let time = start.duration_ms.map_or("not timed".into(), |time| format!("{:.1} s", time as f64 / 1000.0));
            writeln!(
                text,
                "    {} {}: {time}, {}",
                start.began_at,
                super::printable(&start.node),
                start.outcome.describe()
            )?;
        }
        for layer in &report.layers {
            let bucket = layer
                .in_bucket
                .map(|held| format!(", {:>3}% in the bucket", percent(held, layer.size)))
                .unwrap_or_default();
            writeln!(
                text,
                "  {}  {:>3}% on disk{bucket}  {}",
                label(layer),
                percent(layer.on_disk, layer.size),
                layer.state.describe(layer.size)
            )?;
            if let Some(copy) = &layer.gzip_copy {
                let bucket =
                    copy.in_bucket.map(|held| format!(", {} in the bucket", ByteSize(held))).unwrap_or_default();
                let (size, share, on_disk) =
                    (ByteSize(copy.size), percent(copy.size, layer.size), ByteSize(copy.on_disk));
                writeln!(text, "    Its gzip copy takes {size}, {share}% of its own size ({on_disk} on disk{bucket})")?;
            }
            if let Some(learnt) = &layer.profile {
                let (size, starts, generation) = (ByteSize(learnt.bytes()), learnt.starts, learnt.generation);
                let cut = if learnt.cut { "; its spans are cut to that" } else { "" };
                let stage = match (learnt.starts, learnt.settled) {
                    (0, _) => "borrowed from a layer with the same files",
                    (_, true) => "settled",
                    (_, false) => "still learning",
                };
                writeln!(
                    text,
                    "    A start reads {size} (starts seen: {starts}; generation {generation}, {stage}{cut})"
                )?;
                if let Some(pack) = learnt.pack {
                    writeln!(text, "    Its start pack takes {}", ByteSize(pack))?;
                }
            }
        }
    }
    Ok(write!(io::stdout(), "{}", if *json { serde_json::to_string_pretty(&inspection)? + "\n" } else { text })?)
}

fn percent(some: u64, whole: u64) -> u64 {
    some.saturating_mul(100).checked_div(whole).unwrap_or(100)
}

pub fn label(layer: &LayerReport) -> String {
    format!("{} {:>10}", layer.digest.short(), ByteSize(layer.size).to_string())
}
