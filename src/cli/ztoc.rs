//! The `ztoc` command, which builds the zTOC of one layer file without a server.

use std::{
    fs::{self, File},
    io::{BufWriter, Read, Write},
    num::NonZeroUsize,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result, ensure};
use bytes::BytesMut;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    config::SpanSize,
    soci::{Builder, CpuUsage, Ztoc, thread_time},
};

/// The size of each read. It is small enough that the bytes stay in the CPU's cache until the builder uses them.
const PIECE: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// A tar archive, plain or compressed with gzip
    layer: PathBuf,
    /// Where to write the zTOC
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// How much of the layer, uncompressed, a node fetches at a time [default: 4MiB]
    #[arg(long, env = "SOCI_PROXY_SPAN_SIZE", value_name = "SIZE")]
    span_size: Option<SpanSize>,
    /// How many threads decompress the layer; the zTOC is the same for any number [default: one per core, up to 8]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Also print each stage's CPU time, and how much of the layer was inflated in parallel
    #[arg(long)]
    stats: bool,
}

pub fn run(Arguments { layer, output, span_size, threads, stats }: &Arguments) -> Result<()> {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ensure!(identity(layer).is_none_or(|layer| Some(layer) != identity(output)), "--output is the layer itself");
    let folder = output.parent().filter(|folder| *folder != Path::new(""));
    ensure!(folder.is_none_or(Path::is_dir), "the folder of {} does not exist", output.display());

    let threads = threads.or_else(|| thread::available_parallelism().ok()).map_or(1, usize::from);
    let builder = Builder::new(span_size.unwrap_or_default().0, threads);
    let usage = builder.usage();
    let ztoc = build(layer, builder).with_context(|| format!("cannot index {}", layer.display()))?;
    write(output, &ztoc).with_context(|| format!("cannot write {}", output.display()))?;
    let Ztoc { digest, size, entries, layout, diff_id, .. } = ztoc;
    let spans = layout.spans();
    eprintln!("{entries} entries in {spans} spans; {size} bytes; the layer's diff ID is {diff_id}");
    writeln!(std::io::stdout(), "{digest}")?;
    if *stats {
        print_stats(&usage)?;
    }
    Ok(())
}

/// Prints each stage's CPU time. Every stage except the helpers runs on one thread. The calling thread is the "reader"
/// stage: it reads the file, runs the serial pass, and hands deflate windows to the other threads.
fn print_stats(usage: &CpuUsage) -> std::io::Result<()> {
    let [helpers, spans, diff_id] =
        [&usage.helpers, &usage.spans, &usage.diff_id].map(|time| time.total() as f64 / 1e9);
    let (reader, mut out) = (thread_time().as_secs_f64(), std::io::stdout());
    let total = reader + helpers + spans + diff_id;
    for (stage, seconds) in
        [("reader", reader), ("helpers", helpers), ("spans", spans), ("diff-id", diff_id), ("total", total)]
    {
        writeln!(out, "{stage:<9} {seconds:>9.3} s of CPU")?;
    }
    for (name, bytes) in [("guessed", &usage.guessed), ("confirmed", &usage.confirmed)] {
        writeln!(out, "{name:<9} {:>9.1} MB of the layer", bytes.total() as f64 / 1e6)?;
    }
    Ok(())
}

fn build(layer: &Path, mut builder: Builder) -> Result<Ztoc> {
    let file = File::open(layer)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let progress = ProgressBar::new(file.metadata()?.len()).with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut input, mut piece) = (progress.wrap_read(file), BytesMut::new());
    loop {
        // This reuses the same allocation, provided that the builder has dropped the previous piece.
        piece.resize(PIECE, 0);
        let length = input.read(&mut piece)?;
        if length == 0 || builder.push(piece.split_to(length).freeze()).is_break() {
            return Ok(builder.finish()?);
        }
    }
}

fn write(output: &Path, ztoc: &Ztoc) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(output)?);
    ztoc.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    file.flush()
}
