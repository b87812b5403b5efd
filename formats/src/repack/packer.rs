//! Compresses a layer's archive, or splices and compresses its pieces.

use std::io::{self, Write};

use bytes::Bytes;
use zstd::{Encoder, zstd_safe::CParameter};

use super::{Damage, LayerStream, PiecePlan, reading::ArchivePart};
use crate::oci::{Digest, Hasher};

/// zstd's default, at which a core compresses several hundred megabytes a second.
const LEVEL: i32 = 3;
/// zstd gives each of its threads this much at a time. The output depends on this size, but not on the number of threads.
const JOB_SIZE: u32 = 4 << 20;
/// More threads would wait for the one that hashes the archive. This many take about 100 MiB.
const MAX_THREADS: usize = 12;

/// What [`pack`] has made of the blob that is next.
pub enum Packing {
    Bytes(Bytes),
    /// The blob is complete, and unpacks to this diff ID.
    End(Digest),
}

struct Outlet<'a, F>(&'a mut F);

impl<F: FnMut(Packing) -> Option<()>> Write for Outlet<'_, F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0(Packing::Bytes(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).ok_or(io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Compresses one blob, or drops its bytes if it is not wanted.
struct BlobEncoder<'a, F: FnMut(Packing) -> Option<()>>(Result<Encoder<'static, Outlet<'a, F>>, &'a mut F>);

impl<'a, F: FnMut(Packing) -> Option<()>> BlobEncoder<'a, F> {
    fn new(emit: &'a mut F, is_wanted: bool, cores: usize) -> Option<Self> {
        if !is_wanted {
            return Some(Self(Err(emit)));
        }
        let mut encoder = Encoder::new(Outlet(emit), LEVEL).ok()?;
        encoder.multithread(cores.clamp(1, MAX_THREADS) as u32).ok()?;
        encoder.set_parameter(CParameter::JobSize(JOB_SIZE)).ok()?;
        Some(Self(Ok(encoder)))
    }

    fn write(&mut self, bytes: &[u8]) -> Option<()> {
        self.0.as_mut().map_or(Some(()), |encoder| encoder.write_all(bytes).ok())
    }

    fn end(self, diff_id: Digest) -> Option<()> {
        let emit = self.0.map_or_else(Some, |encoder| encoder.finish().ok().map(|outlet| outlet.0))?;
        emit(Packing::End(diff_id))
    }
}

/// Makes a blob of each of the `pieces`, or of the whole archive if there are none. A blob that is not `wanted` has only its
/// end. The work stops early if `emit` returns `None`.
///
/// A whole archive is checked against its diff ID before its blob ends. For pieces, the survey has done that.
pub fn pack(
    layer: LayerStream<impl Iterator<Item = Bytes> + Send + 'static>,
    pieces: &[PiecePlan],
    wanted: &[bool],
    mut emit: impl FnMut(Packing) -> Option<()>,
) -> Result<(), Damage> {
    let (cores, diff_id) = (layer.cores, layer.diff_id);
    if !pieces.is_empty() {
        let (mut archive, mut position, mut rest) = (layer.archive(), 0, Bytes::new());
        let mut splice = |(piece, &is_wanted): (&PiecePlan, &bool)| {
            let (mut blob, mut hasher) = (BlobEncoder::new(&mut emit, is_wanted, cores)?, Hasher::sha256());
            let mut write = |bytes: &Bytes| {
                hasher.update(bytes);
                blob.write(bytes)
            };
            piece.head.iter().try_for_each(&mut write)?;
            for range in &piece.ranges {
                while position < range.end {
                    while rest.is_empty() {
                        rest = archive.next()??;
                    }
                    let (is_skipped, until) =
                        if position < range.start { (true, range.start) } else { (false, range.end) };
                    let bytes = rest.split_to((until - position).min(rest.len() as u64) as usize);
                    position += bytes.len() as u64;
                    is_skipped.then_some(()).or_else(|| write(&bytes))?;
                }
            }
            piece.tail.iter().try_for_each(write)?;
            blob.end(hasher.finish())
        };
        pieces.iter().zip(wanted).try_for_each(&mut splice);
    } else if let Some(mut blob) = BlobEncoder::new(&mut emit, wanted == [true], cores) {
        let read =
            layer.read(|found| if let ArchivePart::Bytes(bytes) = found { blob.write(bytes) } else { Some(()) })?;
        read.and_then(|()| blob.end(diff_id));
    }
    Ok(())
}
