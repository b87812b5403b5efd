//! Makes a zTOC with other spans from a gzip layer's uniform zTOC. Only the spans that get a new checkpoint are
//! inflated, and only the spans that have changed are hashed, so this takes a fraction of a whole pass.

use std::ops::Range;

use bytes::Bytes;

use super::{
    Cuts, Encoded, Layout, StoredZtoc, Unindexable,
    checkpoint::{self, Checkpoint, Checkpoints},
    decoder::Landmark,
    window::WINDOW,
    windows::{self, window_places},
};
use crate::oci::Digest;

/// A span is inflated in memory, so one that is larger than this stays whole.
const LARGEST_SPLIT: u64 = 64 << 20;

/// A span of the new zTOC.
pub struct RefinedSpan {
    checkpoint: Checkpoint,
    pub compressed: Range<u64>,
    /// The caller hashes `compressed` if this is `None`.
    pub digest: Option<Digest>,
}

pub struct Refinement {
    ztoc: StoredZtoc,
    uniform: Checkpoints,
    cuts: Cuts,
}

impl Refinement {
    /// Returns `None` unless the layer is gzip-compressed. `thinned` is its list of thinned checkpoints, if the cuts need it.
    pub fn new(ztoc: StoredZtoc, thinned: &[u8], cuts: Cuts) -> Option<Self> {
        let mut uniform = Checkpoints::of(&ztoc)?;
        if cuts.is_thin {
            let read = |place: Range<u64>| windows::read(&thinned[place.start as usize..place.end as usize]);
            let list: Option<Vec<_>> = window_places(thinned).into_iter().map(read).collect();
            uniform.list = list.filter(|list| list.len() == uniform.list.len())?;
        }
        Some(Self { uniform, ztoc, cuts })
    }

    /// Lists the uniform spans that may get new checkpoints, each with the bytes that [`Refinement::split`] needs.
    pub fn to_split(&self) -> Vec<(usize, Range<u64>)> {
        let is_wanted = |&(span, ref bytes): &(usize, Range<u64>)| {
            let own = self.uniform.uncompressed(span);
            self.cuts.divides(&own) && (own.end - own.start).max(bytes.end - bytes.start) <= LARGEST_SPLIT
        };
        (0..self.uniform.list.len()).map(|span| (span, self.uniform.compressed(span))).filter(is_wanted).collect()
    }

    /// Returns the new checkpoints inside one uniform span. They lie around the deflate blocks that hold a run's bytes.
    pub fn split(&self, span: usize, mut input: Bytes) -> Vec<Checkpoint> {
        let (first, own) = (&self.uniform.list[span], self.uniform.uncompressed(span));
        let (whole, offset) = (input.clone(), self.uniform.compressed(span).start);
        let (mut output, mut decoder) = (first.window().to_vec(), first.resume(&mut input));
        // Each boundary is its two offsets and its bits. Of those with the same output before them, one is kept.
        let (mut boundaries, mut consumed) = (vec![(first.compressed(), own.start, first.bits())], first.compressed());
        let last = |boundaries: &[(u64, u64, u8)]| boundaries[boundaries.len() - 1].1;
        while self.cuts.touches(&(last(&boundaries)..own.end))
            && let Some(stretch) = decoder.next(&mut input, u64::MAX)
        {
            for mark in &stretch.marks {
                let at = own.start + (output.len() - WINDOW + mark.output) as u64;
                if let Landmark::Block { bits } = mark.landmark
                    && (last(&boundaries) + 1..own.end).contains(&at)
                {
                    boundaries.push((consumed + mark.input as u64, at, bits));
                }
            }
            consumed += stretch.input.len() as u64;
            output.extend_from_slice(&stretch.output);
            if output.len() as u64 > LARGEST_SPLIT {
                break;
            }
        }

        let is_hot = |nth: usize| {
            self.cuts.touches(&(boundaries[nth].1..boundaries.get(nth + 1).map_or(own.end, |next| next.1)))
        };
        let (mut checkpoints, mut start) = (Vec::new(), own.start);
        for (nth, &(compressed, at, bits)) in boundaries.iter().enumerate().skip(1) {
            if is_hot(nth) != is_hot(nth - 1) || (is_hot(nth) && self.cuts.is_full(at - start)) {
                let full = Checkpoint::new(compressed, at, bits, &output[(at - own.start) as usize..][..WINDOW]);
                let following = &whole[(compressed - offset) as usize - usize::from(bits != 0)..];
                checkpoints.push(if self.cuts.is_thin { windows::thin(&full, following) } else { full });
                start = at;
            }
        }
        checkpoints
    }

    /// Returns the new zTOC's spans. Neighbours that hold no run's bytes are joined, as far as the cuts allow.
    pub fn spans(&self, added: Vec<Checkpoint>) -> Vec<RefinedSpan> {
        let mut all = Checkpoints { list: [added, self.uniform.list.clone()].concat(), ..self.uniform };
        all.list.sort_by_key(Checkpoint::compressed);
        let mut kept = Checkpoints { list: Vec::new(), ..all };
        for (span, checkpoint) in all.list.iter().enumerate() {
            let end = all.uncompressed(span).end;
            if kept.list.last().is_none_or(|last| !self.cuts.may_join(&(last.uncompressed()..end))) {
                kept.list.push(checkpoint.clone());
            }
        }
        let span = |(span, checkpoint): (usize, &Checkpoint)| {
            let compressed = kept.compressed(span);
            let same = self.uniform.list.binary_search_by_key(&checkpoint.compressed(), Checkpoint::compressed).ok();
            let same = same.filter(|&same| self.uniform.compressed(same) == compressed);
            RefinedSpan {
                checkpoint: checkpoint.clone(),
                compressed,
                digest: same.map(|same| self.ztoc.spans.digests[same]),
            }
        };
        kept.list.iter().enumerate().map(span).collect()
    }

    /// `spans` are those of [`Refinement::spans`], each with its digest.
    pub fn finish(mut self, spans: Vec<(RefinedSpan, Digest)>) -> Result<(Encoded, Layout), Unindexable> {
        let (header, mut layout) = (checkpoint::header(spans.len(), self.cuts.span_size), Layout::default());
        spans.iter().for_each(|(span, _)| layout.push(span.compressed.start, span.checkpoint.uncompressed()));
        layout.push(self.ztoc.spans.layer_size, self.ztoc.archive_size);
        let (checkpoints, digests): (Vec<_>, _) =
            spans.into_iter().map(|(span, digest)| (span.checkpoint.0, digest)).unzip();
        self.ztoc.spans.checkpoints = [header].into_iter().chain(checkpoints).collect();
        self.ztoc.spans.digests = digests;
        Ok((self.ztoc.encode()?, layout))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::soci::{
        Builder,
        builder::streams::{mixed, text},
    };

    const SPAN: u64 = 64 << 10;

    fn built(layer: &Bytes, span_size: u64) -> (StoredZtoc, Bytes) {
        let mut builder = Builder::new(span_size, 1);
        let _ = builder.push(layer.clone());
        let built = builder.finish().unwrap();
        (StoredZtoc::decode(&built.pieces.concat().into()).unwrap(), built.windows)
    }

    #[test]
    fn every_checkpoint_inflates_as_one_of_a_whole_pass_does_and_the_runs_get_spans_of_their_own() {
        let archive = rig::archive(&[("file", &text(1, 1 << 20))]);
        let layer = Bytes::from_iter(archive.chunks(300_000).flat_map(mixed));
        let runs = vec![0..10, 100_000..101_000, 290_000..450_000, 1_040_000..2_000_000];
        let every = Checkpoints::of(&built(&layer, 1).0).unwrap().list;
        let every = HashMap::<_, _>::from_iter(every.into_iter().map(|own| (own.uncompressed(), own.0)));

        let shapes = [(SPAN, SPAN, 18..30), (SPAN, 4 * SPAN, 10..18), (SPAN / 8, SPAN, 36..56)];
        for ((fine, widest, spans), is_thin) in
            shapes.iter().flat_map(|own| [(own.clone(), false), (own.clone(), true)])
        {
            let (mut cuts, (uniform, thinned)) =
                (Cuts::refining(SPAN, runs.clone(), fine, widest), built(&layer, SPAN));
            cuts.is_thin = is_thin;
            let refinement = Refinement::new(uniform, &thinned, cuts).unwrap();
            let bytes = |range: &Range<u64>| layer.slice(range.start as usize..range.end as usize);
            let added =
                refinement.to_split().into_iter().flat_map(|(span, range)| refinement.split(span, bytes(&range)));
            let hashed = refinement.spans(added.collect()).into_iter().map(|span| {
                let digest = Digest::of(&bytes(&span.compressed));
                assert!(span.digest.is_none_or(|known| known == digest));
                (span, digest)
            });
            let hashed = hashed.collect();
            let (encoded, layout) = refinement.finish(hashed).unwrap();

            let read = Checkpoints::of(&StoredZtoc::decode(&encoded.pieces.concat().into()).unwrap()).unwrap();
            assert_eq!(read.list.iter().all(|own| every.get(&own.uncompressed()) == Some(&own.0)), !is_thin);
            assert!(spans.contains(&layout.spans()) && read.list.len() == layout.spans(), "{}", layout.spans());
            for (span, checkpoint) in read.list.iter().enumerate() {
                let mut input = layer.slice(read.compressed(span).start as usize..);
                let mut decoder = checkpoint.resume(&mut input);
                let output = decoder.next(&mut input, u64::MAX).unwrap().output;
                assert!(archive[checkpoint.uncompressed() as usize..].starts_with(&output));
            }
            for run in &runs {
                let own = layout.spans_of(run);
                let covered = layout.uncompressed(own.start).start..layout.uncompressed(own.end - 1).end;
                assert!(covered.start + 3000 >= run.start && covered.end <= run.end + 3000, "{covered:?} for {run:?}");
            }
        }
    }
}
