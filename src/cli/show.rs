//! The commands that show a running proxy's images, nodes, status and policy.

use std::io::{self, Write};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::api::Connection;
use crate::{
    api::admin::{NodeListing, Status},
    config::Period,
    ops::{ImageListing, Row},
    policy::Decisions,
    starts::timing::Day,
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the images that have been pulled or warmed, the latest first
    List {
        #[command(flatten)]
        page: Page,
        /// List only the images that nodes have read lazily within this time, such as 10m
        #[arg(long, value_name = "DURATION")]
        lazy_within: Option<Period>,
    },
    /// List the nodes whose agents report, with their health and their unfinished images
    Nodes(Page),
    /// Show the state of each upstream, and the region's totals by day
    Status(Output),
    /// Show the pins, the denied digests, and whether lazy starts are stopped
    Policy(Output),
}

#[derive(clap::Args)]
pub struct Output {
    /// Print the admin API's answer as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
pub struct Page {
    /// List only what matches all of these words
    search: Vec<String>,
    /// The most rows to list
    #[arg(long, default_value_t = 100)]
    limit: usize,
    /// The rows to skip
    #[arg(long, default_value_t = 0)]
    offset: usize,
    #[command(flatten)]
    output: Output,
}

impl Output {
    /// Sends a request, and prints its answer as it is or as `describe` puts it.
    pub fn show<T: DeserializeOwned>(
        &self,
        request: impl FnOnce(&Connection) -> RequestBuilder,
        describe: impl FnOnce(T) -> String,
    ) -> Result<()> {
        let answer: Value = super::block_on(async { self.connection.send(request(&self.connection)).await })??;
        let text = match self.json {
            true => serde_json::to_string_pretty(&answer)? + "\n",
            false => describe(serde_json::from_value(answer).context("the proxy is of another version: try --json")?),
        };
        match io::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        }
    }
}

impl Page {
    fn query(&self) -> [(&'static str, String); 3] {
        [("search", self.search.join(" ")), ("limit", self.limit.to_string()), ("offset", self.offset.to_string())]
    }

    fn ending(&self, shown: usize, total: usize, things: &str) -> String {
        match self.offset.saturating_add(shown) {
            _ if total == 0 => format!("There are no such {things}.\n"),
            next if next < total => format!("There are {total} {things}. To see more, add --offset {next}.\n"),
            _ => String::new(),
        }
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::List { page, lazy_within } => {
            let query = page.query().into_iter().chain(lazy_within.map(|period| ("lazy_within", period.to_string())));
            page.output.show(|connection| connection.get("images", query), |listing| images(&page, &listing))
        }
        Command::Nodes(page) => {
            page.output.show(|connection| connection.get("nodes", page.query()), |listing| nodes(&page, &listing))
        }
        Command::Status(output) => output.show(|connection| connection.get("status", []), |own| status(&own)),
        Command::Policy(output) => output.show(|connection| connection.get("policy", []), |own| policy(&own)),
    }
}

/// Lines the columns up. Nodes and registries choose some of the text, so control characters are escaped.
fn table<const N: usize>(heads: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let cell = |text: String| if text.is_empty() { "-".into() } else { super::printable(&text) };
    let rows = Vec::from_iter([heads.map(String::from)].into_iter().chain(rows).map(|row| row.map(cell)));
    let widths: [_; N] = std::array::from_fn(|nth| rows.iter().map(|row| row[nth].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = Vec::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")));
        format!("{}\n", cells.join("  ").trim_end())
    };
    if rows.len() > 1 { rows.iter().map(line).collect() } else { String::new() }
}

fn images(page: &Page, ImageListing { images, total, unsearched }: &ImageListing) -> String {
    let row = |row: &Row| {
        let tag = |tag| if row.current_tags.contains(tag) { format!("{tag}") } else { format!("({tag})") };
        [
            row.image.clone(),
            Vec::from_iter(row.tags.iter().rev().map(tag)).join(","),
            row.platform.clone().unwrap_or_default(),
            format!("{}{}", row.state, if row.pinned { ", pinned" } else { "" }),
            ByteSize(row.size).to_string(),
            row.starts.lazy.to_string(),
            row.starts.full.to_string(),
        ]
    };
    let unread = format!("The tags of {unsearched} older images are still being read. Search again in a moment.\n");
    table(["IMAGE", "TAGS (MOVED)", "PLATFORM", "STATE", "SIZE", "LAZY", "FULL"], images.iter().map(row))
        + &page.ending(images.len(), *total, "images")
        + if *unsearched > 0 { &unread } else { "" }
}

fn nodes(page: &Page, NodeListing { nodes, total, unfinished, complete }: &NodeListing) -> String {
    let rows = nodes.iter().cloned().map(|node| {
        let (status, address) = (node.status, node.address.map(|own| own.to_string()).unwrap_or_default());
        let [findings, images] = [status.findings, status.unfinished].map(|list| list.join(","));
        [status.name, address, status.health, findings, status.layers.to_string(), node.reported_at, images]
    });
    let verdict = match (unfinished, complete) {
        (1.., _) => format!("Unfinished images keep {unfinished} of these nodes in need of the proxy.\n"),
        (0, false) => "The proxy has just started, so nodes may be missing. Ask again in a minute.\n".into(),
        (0, true) if *total > 0 => "None of these nodes has an unfinished image.\n".into(),
        (0, true) => String::new(),
    };
    table(["NODE", "ADDRESS", "HEALTH", "FINDINGS", "LAYERS", "REPORTED", "UNFINISHED"], rows)
        + &page.ending(nodes.len(), *total, "nodes")
        + &verdict
}

fn switch(is_stopped: bool) -> &'static str {
    if is_stopped {
        "Lazy starts are stopped. `soci-proxy resume-lazy` resumes them.\n"
    } else {
        "Lazy starts are on.\n"
    }
}

fn status(Status { lazy_stopped, upstreams, days }: &Status) -> String {
    let upstreams =
        upstreams.iter().map(|own| [own.name.clone(), own.state.name().into(), own.cause.clone().unwrap_or_default()]);
    let day = |Day { date, totals }: &Day| {
        let [lazy, full] =
            [(totals.lazy_ms, totals.lazy_timed), (totals.full_ms, totals.full_timed)].map(|(sum, count)| {
                sum.checked_div(count).map(|mean| format!("{:.1} s", mean as f64 / 1000.0)).unwrap_or_default()
            });
        let [sent, fetched, saved] =
            [totals.sent_bytes, totals.upstream_bytes, totals.saved_bytes().max(0).unsigned_abs()]
                .map(|bytes| ByteSize(bytes).to_string());
        [date.clone(), totals.lazy_starts.to_string(), lazy, totals.full_pulls.to_string(), full, sent, fetched, saved]
    };
    let days = table(["DAY", "LAZY", "MEAN", "FULL", "MEAN", "SENT", "FETCHED", "SAVED"], days.iter().map(day));
    format!("{}\n{}\n{days}", switch(*lazy_stopped), table(["UPSTREAM", "STATE", "CAUSE"], upstreams))
}

fn policy(decisions: &Decisions) -> String {
    let pins = decisions.pins.iter().map(|pin| {
        let joint = if pin.reference.contains(':') { '@' } else { ':' };
        format!("Pinned: {}{joint}{}\n", pin.repository_id(), super::printable(&pin.reference))
    });
    let denied = decisions.denied.iter().map(|digest| format!("Denied: {digest}\n"));
    [switch(decisions.lazy_stopped).to_owned()].into_iter().chain(pins).chain(denied).collect()
}
