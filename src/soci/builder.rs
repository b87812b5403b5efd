use std::{
    ops::ControlFlow,
    panic,
    sync::mpsc::{Receiver, SyncSender, sync_channel},
    thread::{self, JoinHandle},
};

use bytes::Bytes;

use super::{
    Unindexable,
    decoder::{Decoder, Inflated},
    gzip::GzipSpans,
    plain::PlainSpans,
    ztoc::{Table, Ztoc},
};

const MAGIC: usize = 4;
const QUEUED: usize = 8;

type Outcome = Result<Ztoc, Unindexable>;

/// Builds one layer's zTOC in one pass: the caller's thread inflates, and a second one hashes and
/// parses. Like containerd, it goes by the layer's first bytes and not by its media type.
pub struct Builder {
    span_size: u64,
    format: Format,
}

enum Format {
    Unknown(Vec<u8>),
    Gzip(Decoder, Stage<Inflated>),
    Plain(Stage<Bytes>),
    Zstd,
}

impl Builder {
    pub fn new(span_size: u64) -> Self {
        Self { span_size, format: Format::Unknown(Vec::new()) }
    }

    /// Breaks once the layer is known to be unindexable. [`Builder::finish`] says why.
    pub fn push(&mut self, mut input: Bytes) -> ControlFlow<()> {
        match &mut self.format {
            Format::Gzip(decoder, stage) => {
                while !input.is_empty() {
                    stage.push(decoder.next(&mut input))?;
                }
                ControlFlow::Continue(())
            }
            Format::Plain(stage) => stage.push(input),
            Format::Zstd => ControlFlow::Break(()),
            Format::Unknown(head) => {
                head.extend(input.split_to(input.len().min(MAGIC - head.len())));
                let Ok(magic) = <[u8; MAGIC]>::try_from(&head[..]) else { return ControlFlow::Continue(()) };
                self.format = Format::of(magic, self.span_size);
                self.push(Bytes::copy_from_slice(&magic))?;
                self.push(input)
            }
        }
    }

    pub fn finish(self) -> Outcome {
        match self.format {
            Format::Gzip(_, stage) => stage.finish(),
            Format::Plain(stage) => stage.finish(),
            Format::Zstd => Err(Unindexable::Zstd),
            Format::Unknown(head) if head.is_empty() => Err(Unindexable::Empty),
            Format::Unknown(_) => Err(Unindexable::Tar { offset: 0, cause: "it ends inside a header" }),
        }
    }
}

impl Format {
    fn of(magic: [u8; MAGIC], span_size: u64) -> Self {
        match magic {
            [0x1f, 0x8b, 8, _] => Self::Gzip(
                Decoder::new(),
                Stage::start(move |stretches| {
                    let (mut spans, mut table) = (GzipSpans::new(span_size), Table::new());
                    stretches.into_iter().try_for_each(|stretch| spans.push(&stretch, &mut table))?;
                    table.finish(spans.finish()?)
                }),
            ),
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Self::Zstd,
            _ => Self::Plain(Stage::<Bytes>::start(move |pieces| {
                let (mut spans, mut table) = (PlainSpans::new(span_size), Table::new());
                pieces.into_iter().try_for_each(|piece| spans.push(&piece, &mut table))?;
                let spans = spans.finish(&table)?;
                table.finish(spans)
            })),
        }
    }
}

struct Stage<T> {
    feed: SyncSender<T>,
    thread: JoinHandle<Outcome>,
}

impl<T: Send + 'static> Stage<T> {
    fn start(work: impl FnOnce(Receiver<T>) -> Outcome + Send + 'static) -> Self {
        let (feed, items) = sync_channel(QUEUED);
        Self { feed, thread: thread::spawn(|| work(items)) }
    }

    fn push(&self, item: T) -> ControlFlow<()> {
        self.feed.send(item).map_or(ControlFlow::Break(()), ControlFlow::Continue)
    }

    fn finish(self) -> Outcome {
        drop(self.feed);
        self.thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    }
}

#[cfg(test)]
mod tests;
