use std::{
    fs::{self, File},
    io::{BufWriter, Read, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    config::SpanSize,
    soci::{Builder, Ztoc},
};

const PIECE: usize = 1 << 20;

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
}

pub fn run(Arguments { layer, output, span_size }: &Arguments) -> Result<()> {
    let identity = |path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    ensure!(identity(layer).is_none_or(|layer| Some(layer) != identity(output)), "--output is the layer itself");
    let folder = output.parent().filter(|folder| *folder != Path::new(""));
    ensure!(folder.is_none_or(Path::is_dir), "the folder of {} does not exist", output.display());

    let ztoc =
        build(layer, span_size.unwrap_or_default().0).with_context(|| format!("cannot index {}", layer.display()))?;
    write(output, &ztoc).with_context(|| format!("cannot write {}", output.display()))?;
    let Ztoc { digest, size, entries, layout, diff_id, .. } = ztoc;
    let spans = layout.spans();
    eprintln!("{entries} entries in {spans} spans; {size} bytes; the layer's diff ID is {diff_id}");
    Ok(writeln!(std::io::stdout(), "{digest}")?)
}

fn build(layer: &Path, span_size: u64) -> Result<Ztoc> {
    let file = File::open(layer)?;
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    let progress = ProgressBar::new(file.metadata()?.len()).with_style(style).with_finish(ProgressFinish::AndClear);
    let (mut input, mut builder) = (progress.wrap_read(file), Builder::new(span_size));
    loop {
        let mut piece = Vec::with_capacity(PIECE);
        if (&mut input).take(PIECE as u64).read_to_end(&mut piece)? == 0 || builder.push(piece.into()).is_break() {
            return Ok(builder.finish()?);
        }
    }
}

fn write(output: &Path, ztoc: &Ztoc) -> std::io::Result<()> {
    let mut file = BufWriter::new(File::create(output)?);
    ztoc.pieces.iter().try_for_each(|piece| file.write_all(piece))?;
    file.flush()
}
