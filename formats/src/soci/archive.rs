//! Turns a layer into its archive, on threads of its own.

use std::{
    io::{self, Write},
    ops::ControlFlow,
    sync::mpsc::{SyncSender, sync_channel},
    thread,
};

use bytes::Bytes;

use super::{
    CpuUsage,
    decoder::Inflated,
    has_zstd_magic,
    parallel::{Parallel, Sizes},
    pool::Promise,
};

/// This many stretches, of up to 1.75 MiB each, wait for the caller.
const QUEUED: usize = 4;
/// containerd takes a zstd window of up to 512 MiB.
const MAX_WINDOW_LOG: u32 = 29;

/// Returns the archive piece by piece. Like containerd, this tells the compression from the layer's first bytes. Up to
/// `threads` threads inflate a gzip layer.
///
/// An item is `None` where a zstd stream is not valid. At any other damage the archive simply ends, so the caller must check
/// it against the diff ID.
pub fn archive_in(
    mut layer: impl Iterator<Item = Bytes> + Send + 'static,
    threads: usize,
) -> impl Iterator<Item = Option<Bytes>> {
    let (feed, stretches) = sync_channel(QUEUED);
    thread::spawn(move || {
        let mut head = Vec::new();
        while head.len() < 4
            && let Some(piece) = layer.next()
        {
            head.extend_from_slice(&piece);
        }
        let (is_gzip, is_zstd) = (head.starts_with(&[0x1f, 0x8b, 8]), has_zstd_magic(&head));
        let (mut layer, mut output) = ([Bytes::from(head)].into_iter().chain(layer), Stretches(feed));
        if is_gzip {
            let sink = |stretch| output.0.send(Some(stretch)).map_or(ControlFlow::Break(()), ControlFlow::Continue);
            let mut inflater = Parallel::new(Sizes::DEFAULT, CpuUsage::default());
            let _ = layer.try_for_each(|piece| inflater.push(piece, threads, &sink));
            inflater.finish(&sink);
        } else if !is_zstd {
            let _ = layer.try_for_each(|piece| output.write_all(&piece));
        } else if decode(layer, &mut output).is_err() {
            let _ = output.0.send(None);
        }
    });
    stretches.into_iter().map(|stretch| Some(stretch?.wait().output))
}

fn decode(mut layer: impl Iterator<Item = Bytes>, output: &mut Stretches) -> io::Result<()> {
    let mut decoder = zstd::stream::write::Decoder::new(output)?;
    decoder.window_log_max(MAX_WINDOW_LOG)?;
    layer.try_for_each(|piece| decoder.write_all(&piece))?;
    decoder.flush()
}

struct Stretches(SyncSender<Option<Promise<Inflated>>>);

impl Write for Stretches {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let output = Bytes::copy_from_slice(bytes);
        let stretch = Inflated { input: Bytes::new(), output, marks: Vec::new(), ends_in_damage: false };
        self.0.send(Some(Promise::Kept(stretch))).map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
