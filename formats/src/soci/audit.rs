//! Checks a zTOC that someone else made against our own zTOC of the same layer.
//!
//! A zTOC decides every byte that a container reads. Its table of files names them, and a checkpoint's window is copied
//! into a span's output, which the span's digest does not cover.

use std::ops::Range;

use bytes::Bytes;

use super::{
    StoredZtoc,
    checkpoint::{Checkpoint, Checkpoints},
    decoder::Decoder,
};
use crate::oci::{Digest, Hasher};

pub enum Audit {
    Same,
    Differs,
    /// The files are the same, but the spans are cut elsewhere. Only inflating them shows whether they are right.
    OtherSpans(Box<Replay>),
}

impl Audit {
    pub fn of(theirs: &StoredZtoc, ours: &StoredZtoc) -> Self {
        let sizes = |ztoc: &StoredZtoc| (ztoc.spans.compression, ztoc.spans.layer_size, ztoc.archive_size);
        if sizes(theirs) != sizes(ours) || theirs.entries != ours.entries {
            return Self::Differs;
        }
        if (&theirs.spans.checkpoints, &theirs.spans.digests) == (&ours.spans.checkpoints, &ours.spans.digests) {
            return Self::Same;
        }
        Replay::of(theirs).map_or(Self::Differs, |replay| Self::OtherSpans(replay.into()))
    }
}

/// Inflates each span from its own checkpoint, as the snapshotter does, and hashes what comes out.
pub struct Replay {
    spans: Vec<ReplayedSpan>,
    archive: Hasher,
}

#[derive(Clone)]
pub struct ReplayedSpan {
    pub compressed: Range<u64>,
    checkpoint: Checkpoint,
    digest: Digest,
    /// The last span has no length, since the diff ID also covers the padding after the archive.
    length: Option<u64>,
}

/// One span that is being inflated.
pub struct Inflating {
    span: ReplayedSpan,
    decoder: Option<Decoder>,
    input: Hasher,
    archive: Hasher,
}

impl Replay {
    fn of(ztoc: &StoredZtoc) -> Option<Self> {
        let all = Checkpoints::of(ztoc).filter(Checkpoints::are_in_order)?;
        let span = |(nth, &digest): (usize, _)| ReplayedSpan {
            compressed: all.compressed(nth),
            checkpoint: all.list[nth].clone(),
            digest,
            length: Some(all.uncompressed(nth)).filter(|_| nth + 1 < all.list.len()).map(|own| own.end - own.start),
        };
        Some(Self { spans: ztoc.spans.digests.iter().enumerate().map(span).rev().collect(), archive: Hasher::sha256() })
    }

    /// Begins the next span. Push its compressed bytes, and hand it to [`Replay::end`].
    pub fn begin(&mut self) -> Option<Inflating> {
        let span = self.spans.pop()?;
        Some(Inflating { decoder: None, input: span.digest.hasher(), archive: self.archive.clone(), span })
    }

    /// Returns whether the span had its digest and its length.
    pub fn end(&mut self, Inflating { span, input, archive, .. }: Inflating) -> bool {
        self.archive = archive;
        input.finish() == span.digest && span.length.is_none_or(|left| left == 0)
    }

    /// The spans are right if this is the layer's diff ID.
    pub fn finish(self) -> Digest {
        self.archive.finish()
    }
}

impl Inflating {
    pub fn compressed(&self) -> Range<u64> {
        self.span.compressed.clone()
    }

    /// `input` is not empty.
    pub fn push(&mut self, mut input: Bytes) {
        self.input.update(&input);
        let decoder = self.decoder.get_or_insert_with(|| self.span.checkpoint.resume(&mut input));
        while self.span.length != Some(0)
            && let Some(stretch) = decoder.next(&mut input, u64::MAX)
        {
            let taken = self.span.length.unwrap_or(u64::MAX).min(stretch.output.len() as u64);
            self.archive.update(&stretch.output[..taken as usize]);
            self.span.length = self.span.length.map(|left| left - taken);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soci::{
        Builder,
        builder::streams::{mixed, text},
        checkpoint::{CHECKPOINT, HEADER},
    };

    #[test]
    fn other_spans_pass_unless_a_checkpoint_a_digest_or_a_file_is_forged() {
        let archive = rig::archive(&[("file", &text(1, 600_000))]);
        let layer = Bytes::from_iter(archive.chunks(250_000).flat_map(mixed));
        let built = |span_size: u64| {
            let mut builder = Builder::new(span_size, 1);
            let _ = builder.push(layer.clone());
            StoredZtoc::decode(&builder.finish().unwrap().pieces.concat().into()).unwrap()
        };
        let passes = |theirs: StoredZtoc| match Audit::of(&theirs, &built(100_000)) {
            Audit::Same => true,
            Audit::Differs => false,
            Audit::OtherSpans(mut replay) => {
                while let Some(mut span) = replay.begin() {
                    let bytes = &layer[span.compressed().start as usize..span.compressed().end as usize];
                    bytes.chunks(7001).for_each(|piece| span.push(Bytes::copy_from_slice(piece)));
                    if !replay.end(span) {
                        return false;
                    }
                }
                replay.finish() == Digest::of(&archive)
            }
        };
        let forged = |bytes: Range<usize>| {
            let mut ztoc = built(100_000);
            let mut all = ztoc.spans.checkpoints[0].to_vec();
            all[bytes].iter_mut().for_each(|byte| *byte ^= 9);
            ztoc.spans.checkpoints = vec![all.into()];
            ztoc
        };
        assert!(passes(built(100_000)) && passes(built(40_000)));
        let second = HEADER + CHECKPOINT;
        for bytes in [0..1, second..second + 1, second + 7..second + 8, second + 8..second + 9] {
            assert!(!passes(forged(bytes.clone())), "{bytes:?}");
        }
        assert!(!passes(forged(second + 16..second + 17)) && !passes(forged(second + 17..second + CHECKPOINT)));
        let (mut renamed, mut misnamed) = (built(100_000), built(40_000));
        renamed.entries[0].name = b"other".into();
        misnamed.spans.digests.swap(0, 1);
        assert!(!passes(renamed) && !passes(misnamed));
    }
}
