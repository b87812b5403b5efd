//! Builds a layer's zTOC: detects the layer's compression and runs the threads that inflate, parse and hash it.

use std::{ops::ControlFlow, sync::mpsc::Receiver};

use bytes::Bytes;

use super::{
    Cuts, Unindexable, Usage,
    decoder::Inflated,
    gzip::GzipSpans,
    parallel::{Parallel, Sizes},
    plain::PlainSpans,
    pool::Promise,
    stage::Stage,
    ztoc::{Table, Ztoc},
};
use crate::oci::{Digest, Hasher};

const MAGIC: usize = 4;

type Outcome = Result<Ztoc, Unindexable>;

/// Builds one layer's zTOC in a single pass. The caller's thread inflates the layer, or hands that work to helper
/// threads. A second thread cuts spans and parses the archive, and a third hashes the archive. All threads are started
/// from within [`Builder::push`]. Like containerd, the builder detects the compression from the layer's first bytes and
/// ignores its media type.
pub struct Builder {
    cuts: Cuts,
    threads: usize,
    sizes: Sizes,
    usage: Usage,
    format: Format,
}

enum Format {
    Unknown(Vec<u8>),
    Gzip(Box<Parallel>, Stage<Promise<Inflated>, Outcome>),
    Plain(Stage<Bytes, Outcome>),
    Zstd,
}

impl Builder {
    /// Up to `threads` threads inflate at once. With one thread, only the serial pass runs.
    pub fn new(cuts: impl Into<Cuts>, threads: usize) -> Self {
        Self {
            cuts: cuts.into(),
            threads,
            sizes: Sizes::DEFAULT,
            usage: Usage::default(),
            format: Format::Unknown(Vec::new()),
        }
    }

    /// Changes the number of inflating threads, starting with the next push. The call itself does no work.
    pub fn set_threads(&mut self, threads: usize) {
        self.threads = threads;
    }

    pub fn usage(&self) -> Usage {
        self.usage.clone()
    }

    /// Feeds in the next piece of the layer. Returns `Break` once the layer is known to be unindexable, and
    /// [`Builder::finish`] then returns the reason.
    pub fn push(&mut self, mut input: Bytes) -> ControlFlow<()> {
        match &mut self.format {
            Format::Gzip(inflater, stage) => inflater.push(input, self.threads, &|stretch| stage.push(stretch)),
            Format::Plain(stage) => stage.push(input),
            Format::Zstd => ControlFlow::Break(()),
            Format::Unknown(head) => {
                head.extend(input.split_to(input.len().min(MAGIC - head.len())));
                let Ok(magic) = <[u8; MAGIC]>::try_from(&head[..]) else { return ControlFlow::Continue(()) };
                self.format = self.start(magic);
                self.push(Bytes::copy_from_slice(&magic))?;
                self.push(input)
            }
        }
    }

    pub fn finish(self) -> Outcome {
        match self.format {
            Format::Gzip(inflater, stage) => {
                inflater.finish(&|stretch| stage.push(stretch));
                stage.finish()
            }
            Format::Plain(stage) => stage.finish(),
            Format::Zstd => Err(Unindexable::Zstd),
            Format::Unknown(head) if head.is_empty() => Err(Unindexable::Empty),
            Format::Unknown(_) => Err(Unindexable::Tar { offset: 0, cause: "it ends inside a header" }),
        }
    }

    fn start(&self, magic: [u8; MAGIC]) -> Format {
        let (cuts, usage, time) = (self.cuts.clone(), self.usage(), self.usage.spans.clone());
        match magic {
            [0x1f, 0x8b, 8, _] => Format::Gzip(
                Box::new(Parallel::new(self.sizes, self.usage())),
                Stage::start(time, move |stretches| index_gzip(stretches, cuts, &usage)),
            ),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Format::Zstd,
            _ => Format::Plain(Stage::start(time, move |pieces| index_plain(pieces, cuts.span_size, &usage))),
        }
    }
}

fn index_gzip(stretches: Receiver<Promise<Inflated>>, cuts: Cuts, usage: &Usage) -> Outcome {
    let (mut spans, mut table, diff_id) = (GzipSpans::new(cuts), Table::new(), start_diff_id(usage));
    for stretch in stretches.into_iter().map(Promise::wait) {
        let _ = diff_id.push(stretch.output.clone());
        spans.push(&stretch, &mut table)?;
    }
    table.finish(spans.finish()?, diff_id.finish())
}

fn index_plain(pieces: Receiver<Bytes>, span_size: u64, usage: &Usage) -> Outcome {
    let (mut spans, mut table, diff_id) = (PlainSpans::new(span_size), Table::new(), start_diff_id(usage));
    for piece in pieces {
        let _ = diff_id.push(piece.clone());
        spans.push(&piece, &mut table)?;
    }
    let spans = spans.finish(&table)?;
    table.finish(spans, diff_id.finish())
}

/// Starts the thread that computes the diff ID. The hash cannot be parallelised, so this thread does nothing else.
fn start_diff_id(usage: &Usage) -> Stage<Bytes, Digest> {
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
