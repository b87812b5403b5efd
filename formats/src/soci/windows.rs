//! Makes a layer's checkpoints small. A span refers to about a tenth of the window before it, so a checkpoint is *thinned*
//! by setting the other bytes to zero. It then inflates the same bytes, and compresses to a few KiB.
//!
//! A list of windows holds each checkpoint as a length and a zstd frame, so that one can be read without the others.

use std::{collections::VecDeque, iter, ops::Range};

use bytes::{BufMut, Bytes};

use super::{
    checkpoint::{CHECKPOINT, Checkpoint},
    compress, decompress,
    guess::window_in_use,
    window::WINDOW,
};

/// This much of the layer is looked at after a checkpoint. It holds a window's worth of output and a stored block.
const REACH: usize = 104 << 10;
const LENGTH: usize = size_of::<u32>();

/// `input` begins with the span's first byte. The checkpoint keeps whatever the stream could refer to after `input`.
pub(super) fn thin(checkpoint: &Checkpoint, input: &[u8]) -> Checkpoint {
    let is_used = window_in_use(&input[..input.len().min(REACH)], usize::from(8 - checkpoint.bits()) % 8);
    let mut bytes = checkpoint.0.to_vec();
    bytes[CHECKPOINT - WINDOW..].iter_mut().zip(is_used).for_each(|(byte, is_used)| *byte *= u8::from(is_used));
    Checkpoint(bytes.into())
}

pub(super) fn append(list: &mut Vec<u8>, checkpoint: &Checkpoint) {
    let frame = compress(&checkpoint.0);
    list.put_u32_le(frame.len() as u32);
    list.extend(frame);
}

/// Where each checkpoint lies in a list of windows. A damaged list ends early.
pub fn window_places(list: &[u8]) -> Vec<Range<u64>> {
    let place = |at: usize| {
        let end = at + LENGTH + u32::from_le_bytes(*list.get(at..)?.first_chunk()?) as usize;
        (end <= list.len()).then_some((at + LENGTH) as u64..end as u64)
    };
    iter::successors(place(0), |last| place(last.end as usize)).collect()
}

/// Reads the bytes at one of the [`window_places`].
pub(super) fn read(frame: &[u8]) -> Option<Checkpoint> {
    let checkpoint = Checkpoint(decompress(frame, CHECKPOINT)?);
    (checkpoint.0.len() == CHECKPOINT && checkpoint.bits() < 8).then_some(checkpoint)
}

/// Makes the list of a layer's thinned checkpoints while the layer streams by.
#[derive(Default)]
pub(super) struct Thinner {
    /// The checkpoints that wait for more of the layer, each with the place of its first byte in `recent`.
    waiting: VecDeque<(Checkpoint, usize)>,
    recent: Vec<u8>,
    list: Vec<u8>,
}

impl Thinner {
    /// `last_byte` is the one before the input that will be pushed next.
    pub fn add(&mut self, checkpoint: Checkpoint, last_byte: u8) {
        if self.waiting.is_empty() {
            self.recent.clear();
            self.recent.push(last_byte);
        }
        let first = self.recent.len() - usize::from(checkpoint.bits() != 0);
        self.waiting.push_back((checkpoint, first));
    }

    pub fn push(&mut self, input: &[u8]) {
        if self.waiting.is_empty() {
            return;
        }
        self.recent.extend_from_slice(&input[..input.len().min(REACH)]);
        self.thin_all_before((self.recent.len() + 1).saturating_sub(REACH));
        if let Some(&(_, passed)) = self.waiting.front().filter(|(_, first)| *first > REACH) {
            self.recent.drain(..passed);
            self.waiting.iter_mut().for_each(|(_, first)| *first -= passed);
        }
    }

    fn thin_all_before(&mut self, end: usize) {
        while let Some((checkpoint, first)) = self.waiting.pop_front_if(|(_, first)| *first < end) {
            append(&mut self.list, &thin(&checkpoint, &self.recent[first..]));
        }
    }

    pub fn finish(mut self) -> Bytes {
        self.thin_all_before(usize::MAX);
        self.list.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::soci::{
        Builder, StoredZtoc,
        builder::streams::{DYNAMIC, mixed, stream, text},
        checkpoint::Checkpoints,
    };

    #[test]
    fn a_thinned_checkpoint_inflates_the_rest_of_the_layer_however_the_layer_was_fed() {
        let archive = rig::archive(&[("file", &text(1, 600_000))]);
        for layer in [Bytes::from_iter(archive.chunks(250_000).flat_map(mixed)), stream(&archive, DYNAMIC, 9000).into()]
        {
            let [built, in_pieces] = [usize::MAX, 777].map(|piece| {
                let mut builder = Builder::new(10_000, 1);
                let _ = layer.chunks(piece).try_for_each(|piece| builder.push(layer.slice_ref(piece)));
                builder.finish().unwrap()
            });
            assert_eq!(built.windows, in_pieces.windows);
            let ztoc = StoredZtoc::decode(&built.pieces.concat().into()).unwrap();
            let (full, places) = (Checkpoints::of(&ztoc).unwrap(), window_places(&built.windows));
            assert!(places.len() == full.list.len() && built.windows.len() * 2 < ztoc.windows().len());
            for (span, place) in places.into_iter().enumerate() {
                let checkpoint = read(&built.windows[place.start as usize..place.end as usize]).unwrap();
                let mut input = layer.slice(full.compressed(span).start as usize..);
                let mut decoder = checkpoint.resume(&mut input);
                let output = Vec::from_iter(iter::from_fn(|| Some(decoder.next(&mut input, u64::MAX)?.output)));
                assert!(output.concat() == archive[checkpoint.uncompressed() as usize..], "span {span}");
            }
        }
    }
}
