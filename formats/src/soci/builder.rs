//! Builds a layer's zTOC: detects the layer's compression and runs the threads that inflate, parse and hash it.

use std::{mem, ops::ControlFlow, sync::mpsc::Receiver};

use bytes::Bytes;

use super::{
    Copier, CpuUsage, Cuts, GzipCopy, Unindexable,
    copy::{Halt, has_zstd_magic},
    decoder::Inflated,
    gzip::GzipSpans,
    parallel::{Parallel, Sizes},
    plain::PlainSpans,
    pool::Promise,
    stage::Stage,
    ztoc::{ArchiveTap, Table, Ztoc},
};
use crate::oci::{Digest, Hasher};

const MAGIC: usize = 4;

type BuildResult = Result<Ztoc, Unindexable>;

/// Builds one layer's zTOC in a single pass. The caller's thread inflates the layer, or hands that work to helper
/// threads. A second thread cuts spans and parses the archive, and a third hashes the archive. All threads are started
/// from within [`Builder::push`]. Like containerd, the builder detects the compression from the layer's first bytes and
/// ignores its media type.
pub struct Builder {
    cuts: Cuts,
    threads: usize,
    sizes: Sizes,
    usage: CpuUsage,
    format: Format,
    /// The layer's size, and the receiver of its gzip copy.
    copying: Option<(u64, CopySink)>,
    tap: Option<Box<dyn ArchiveTap>>,
}

type CopySink = Box<dyn FnMut(Bytes) + Send>;

enum Format {
    Unknown(Vec<u8>),
    Gzip(Box<Parallel>, Stage<Promise<Inflated>, BuildResult>),
    Plain(Stage<Bytes, BuildResult>),
    Zstd(Box<Copier>, Stage<Inflated, BuildResult>),
    Ended(Box<BuildResult>),
}

impl Builder {
    /// Up to `threads` threads inflate at once. With one thread, only the serial pass runs.
    pub fn new(cuts: impl Into<Cuts>, threads: usize) -> Self {
        Self {
            cuts: cuts.into(),
            threads,
            sizes: Sizes::DEFAULT,
            usage: CpuUsage::default(),
            format: Format::Unknown(Vec::new()),
            copying: None,
            tap: None,
        }
    }

    /// Lets the builder index a zstd layer, by making its gzip copy. `sink` gets the copy piece by piece, on a thread of
    /// its own.
    pub fn copying(self, layer_size: u64, sink: impl FnMut(Bytes) + Send + 'static) -> Self {
        Self { copying: Some((layer_size, Box::new(sink))), ..self }
    }

    pub fn tapped(self, tap: Option<Box<dyn ArchiveTap>>) -> Self {
        Self { tap, ..self }
    }

    /// Changes the number of inflating threads, starting with the next push. The call itself does no work.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads = threads;
    }

    pub fn usage(&self) -> CpuUsage {
        self.usage.clone()
    }

    /// Feeds in the next piece of the layer. Returns `Break` once the layer is known to be unindexable, and
    /// [`Builder::finish`] then returns the reason.
    pub fn push(&mut self, mut input: Bytes) -> ControlFlow<()> {
        match &mut self.format {
            Format::Gzip(inflater, stage) => inflater.push(input, self.threads, &|stretch| stage.push(stretch)),
            Format::Plain(stage) => stage.push(input),
            Format::Zstd(copier, stage) => {
                let Err(halt) = copier.push(&input, self.threads, &mut |stretch| stage.push(stretch)) else {
                    return ControlFlow::Continue(());
                };
                if let Format::Zstd(_, stage) = mem::replace(&mut self.format, Format::Unknown(Vec::new())) {
                    self.format = Format::Ended(end_copy(Err(halt), stage).into());
                }
                ControlFlow::Break(())
            }
            Format::Ended(_) => ControlFlow::Break(()),
            Format::Unknown(head) => {
                head.extend(input.split_to(input.len().min(MAGIC - head.len())));
                let Ok(magic) = <[u8; MAGIC]>::try_from(&head[..]) else { return ControlFlow::Continue(()) };
                self.format = self.start(magic);
                self.push(Bytes::copy_from_slice(&magic))?;
                self.push(input)
            }
        }
    }

    pub fn finish(self) -> BuildResult {
        match self.format {
            Format::Gzip(inflater, stage) => {
                inflater.finish(&|stretch| stage.push(stretch));
                stage.finish()
            }
            Format::Plain(stage) => stage.finish(),
            Format::Zstd(copier, stage) => end_copy(copier.finish(&mut |stretch| stage.push(stretch)), stage),
            Format::Ended(outcome) => *outcome,
            Format::Unknown(head) if head.is_empty() => Err(Unindexable::Empty),
            Format::Unknown(_) => Err(Unindexable::Tar { offset: 0, cause: "it ends inside a header" }),
        }
    }

    fn start(&mut self, magic: [u8; MAGIC]) -> Format {
        let (cuts, usage, time) = (self.cuts.clone(), self.usage(), self.usage.spans.clone());
        let table = Table::new(self.tap.take());
        match magic {
            [0x1f, 0x8b, 8, _] => Format::Gzip(
                Box::new(Parallel::new(self.sizes, self.usage())),
                Stage::start(time, move |stretches| {
                    index_gzip(stretches.into_iter().map(Promise::wait), GzipSpans::new(cuts), table, &usage)
                }),
            ),
            _ if has_zstd_magic(&magic) => match self.copying.take() {
                Some((layer_size, sink)) => Format::Zstd(
                    Box::new(Copier::timed(layer_size, usage.helpers.clone())),
                    Stage::start(time, move |stretches| index_copy(stretches, cuts, table, sink, &usage)),
                ),
                None => Format::Ended(Err(Unindexable::Zstd).into()),
            },
            _ => Format::Plain(Stage::start(time, move |pieces| index_plain(pieces, cuts.span_size, table, &usage))),
        }
    }
}

fn index_gzip(
    stretches: impl Iterator<Item = Inflated>,
    mut spans: GzipSpans,
    mut table: Table,
    usage: &CpuUsage,
) -> BuildResult {
    let diff_id = start_diff_id(usage);
    for stretch in stretches {
        let _ = diff_id.push(stretch.output.clone());
        spans.push(&stretch, &mut table)?;
    }
    table.finish(spans.finish()?, diff_id.finish())
}

fn index_copy(
    stretches: Receiver<Inflated>,
    cuts: Cuts,
    table: Table,
    mut sink: CopySink,
    usage: &CpuUsage,
) -> BuildResult {
    let writer = Stage::start(usage.spans.clone(), move |pieces: Receiver<Bytes>| {
        let (mut hasher, mut size) = (Hasher::sha256(), 0);
        for piece in pieces {
            hasher.update(&piece);
            size += piece.len() as u64;
            sink(piece);
        }
        GzipCopy { digest: hasher.finish(), size }
    });
    let stretches = stretches.into_iter().inspect(|stretch| _ = writer.push(stretch.input.clone()));
    let (ztoc, copy) = (index_gzip(stretches, GzipSpans::of_copy(cuts), table, usage), writer.finish());
    Ok(Ztoc { copy: Some(copy), ..ztoc? })
}

/// A fault in the zstd stream is reported before what the stage makes of the unfinished copy.
fn end_copy(copied: Result<(), Halt>, stage: Stage<Inflated, BuildResult>) -> BuildResult {
    let outcome = stage.finish();
    copied.err().flatten().map_or(outcome, Err)
}

fn index_plain(pieces: Receiver<Bytes>, span_size: u64, mut table: Table, usage: &CpuUsage) -> BuildResult {
    let (mut spans, diff_id) = (PlainSpans::new(span_size), start_diff_id(usage));
    for piece in pieces {
        let _ = diff_id.push(piece.clone());
        spans.push(&piece, &mut table)?;
    }
    let spans = spans.finish(&table)?;
    table.finish(spans, diff_id.finish())
}

/// Starts the thread that computes the diff ID. The hash cannot be parallelised, so this thread does nothing else.
fn start_diff_id(usage: &CpuUsage) -> Stage<Bytes, Digest> {
    Stage::start(usage.diff_id.clone(), |pieces: Receiver<Bytes>| {
        let mut hasher = Hasher::sha256();
        pieces.into_iter().for_each(|piece| hasher.update(&piece));
        hasher.finish()
    })
}

#[cfg(test)]
mod parallel_tests;
#[cfg(test)]
pub(super) mod streams;
#[cfg(test)]
mod tests;
