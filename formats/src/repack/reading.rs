//! Reads a layer's archive, checks it, and surveys its entries.

use bytes::Bytes;

use super::{LayerSurvey, PiecePlan, layout, ties::Ties};
use crate::{
    oci::Digest,
    soci::{
        ANY_EXPANSION, MAX_EXPANSION, Unindexable, archive_in,
        tar::{Entry, Parser, printable},
    },
};

/// Why a layer cannot be repacked.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Damage {
    #[error("it is damaged, since it does not unpack to the diff ID in the image's config")]
    WrongDiffId,
    #[error("{0}")]
    Archive(Unindexable),
    #[error("it expands over 200 times")]
    Expands,
}

/// A layer's blob as it arrives.
pub struct LayerStream<I> {
    pub bytes: I,
    pub size: u64,
    pub diff_id: Digest,
    /// The cores that the work on it may use.
    pub cores: usize,
}

/// What [`LayerStream::read`] finds in an archive.
pub(super) enum ArchivePart<'a> {
    Bytes(&'a [u8]),
    /// The bytes so far end with this entry's header.
    Entry(Entry),
    /// The parser cannot go on, for this reason, although containerd may. No further entry follows.
    Strange(String),
}

impl<I: Iterator<Item = Bytes> + Send + 'static> LayerStream<I> {
    /// One thread inflates about as fast as three compress, and inflating on several costs more in all.
    pub(super) fn archive(self) -> impl Iterator<Item = Option<Bytes>> {
        archive_in(self.bytes, self.cores / 3)
    }

    /// Hands the whole archive to `visit`, and checks it. Returns `None` if `visit` has done so.
    pub(super) fn read(self, mut visit: impl FnMut(ArchivePart<'_>) -> Option<()>) -> Result<Option<()>, Damage> {
        let (diff_id, most) = (self.diff_id, ANY_EXPANSION.saturating_add(MAX_EXPANSION.saturating_mul(self.size)));
        let (mut hasher, mut size, mut parser, mut invalid) = (diff_id.hasher(), 0, Some(Parser::default()), None);
        for bytes in self.archive() {
            let bytes = bytes.ok_or(Damage::WrongDiffId)?;
            hasher.update(&bytes);
            size += bytes.len() as u64;
            if size > most {
                return Err(Damage::Expands);
            }
            let mut rest = &bytes[..];
            while !rest.is_empty() {
                let (before, parsed) = (rest, parser.as_mut().map_or(Ok(None), |parser| parser.next(&mut rest)));
                let found = match parsed {
                    Ok(Some(entry)) => Some(ArchivePart::Entry(entry)),
                    Ok(None) => {
                        rest = &[];
                        None
                    }
                    Err(Unindexable::Entry { name, cause }) => {
                        parser = None;
                        Some(ArchivePart::Strange(about(&name, cause)))
                    }
                    Err(error) => {
                        (parser, invalid) = (None, Some(error));
                        None
                    }
                };
                let consumed = ArchivePart::Bytes(&before[..before.len() - rest.len()]);
                if [consumed].into_iter().chain(found).try_for_each(&mut visit).is_none() {
                    return Ok(None);
                }
            }
        }
        if hasher.finish() != diff_id {
            return Err(Damage::WrongDiffId);
        }
        invalid.or_else(|| parser?.finish().err()).map_or(Ok(Some(())), |error| Err(Damage::Archive(error)))
    }
}

pub(super) fn about(name: &[u8], cause: &str) -> String {
    format!("at the entry \"{}\", {cause}", printable(name))
}

/// Plans pieces of about `piece_size` bytes of the archive. There are none if the layer is to stay whole.
pub fn survey(
    layer: LayerStream<impl Iterator<Item = Bytes> + Send + 'static>,
    piece_size: u64,
) -> Result<(LayerSurvey, Vec<PiecePlan>), Damage> {
    // `headers` gathers what lies between the end of one entry and the data of the next.
    let (mut ties, mut headers, mut size) = (Ok(Ties::new()), Vec::new(), 0);
    layer.read(|reading| {
        let outcome = match (reading, &mut ties) {
            (ArchivePart::Bytes(bytes), ties) => {
                if let Ok(ties) = ties
                    && headers.len() <= Ties::LONGEST_HEADERS
                {
                    headers.extend_from_slice(&bytes[ties.end.saturating_sub(size).min(bytes.len() as u64) as usize..]);
                }
                size += bytes.len() as u64;
                Ok(())
            }
            (ArchivePart::Entry(entry), Ok(ties)) => {
                let added = ties.add(&entry, &headers).map_err(|cause| about(&entry.name, cause));
                headers.clear();
                added
            }
            (ArchivePart::Strange(why), Ok(_)) => Err(why),
            (_, Err(_)) => Ok(()),
        };
        if let Err(why) = outcome {
            ties = Err(why);
        }
        Some(())
    })?;
    let (mut found, mut pieces) = (LayerSurvey { size, ..LayerSurvey::default() }, Vec::new());
    ties.iter().for_each(|ties| ties.describe(&mut found));
    if size > piece_size + piece_size / layout::SMALLEST {
        match ties.and_then(|ties| layout::plan(ties, size, piece_size)) {
            Ok(planned) => pieces = planned,
            Err(why) => found.whole_because = Some(why),
        }
    }
    found.pieces = pieces.len();
    Ok((found, pieces))
}
