//! The start pack, which holds the pages that starts read of one layer, in the order in which they first read them.
//!
//! A pack is a table and some parts, each a blob. The parts hold frames, which are compressed and checked one by one.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{BlobRef, compress, decompress};

/// A table of this size lists about three million runs.
const LARGEST_TABLE: usize = 64 << 20;

#[derive(Default, Serialize, Deserialize)]
pub struct Pack {
    pub parts: Vec<BlobRef>,
    pub frames: Vec<Frame>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Frame {
    /// When its first page is read, in milliseconds since the start's first read. It orders the frames of all layers.
    pub at: u32,
    /// Its bytes, as the first offset in the layer's archive and the offset after the end, in ascending order.
    pub runs: Vec<(u64, u64)>,
    /// A frame that is in no part is fetched from the layer's own spans.
    pub stored: Option<StoredFrame>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct StoredFrame {
    pub part: usize,
    /// If these are as many as the frame's own, they are not compressed.
    pub bytes: Range<u64>,
    /// The BLAKE3 hash of the frame's own bytes, in hex.
    hash: String,
}

impl Pack {
    pub fn encode(&self) -> Bytes {
        compress(&serde_json::to_vec(self).expect("it has only text as keys"))
    }

    /// Returns `None` unless every frame is well formed, and no two hold the same byte.
    pub fn decode(table: &[u8]) -> Option<Self> {
        let pack: Self = serde_json::from_slice(&decompress(table, LARGEST_TABLE)?).ok()?;
        let mut runs = Vec::from_iter(pack.frames.iter().flat_map(|frame| &frame.runs));
        runs.sort_unstable();
        let are_apart = runs.iter().all(|(start, end)| start < end) && runs.is_sorted_by(|one, next| one.1 <= next.0);
        let is_sound = |frame: &Frame| {
            let is_in_part = |StoredFrame { part, bytes, .. }: &StoredFrame| {
                let is_within = pack.parts.get(*part).is_some_and(|part| bytes.end <= part.size);
                is_within && !bytes.is_empty() && bytes.end - bytes.start <= frame.size()
            };
            frame.size() <= Frame::LARGEST && frame.stored.as_ref().is_none_or(is_in_part)
        };
        (are_apart && pack.frames.iter().all(is_sound)).then_some(pack)
    }
}

impl Frame {
    pub const LARGEST: u64 = 2 << 20;

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|&(start, end)| start..end)
    }

    pub fn size(&self) -> u64 {
        self.runs.iter().map(|(start, end)| end - start).sum()
    }

    /// Takes the frame's own bytes, and returns what a part holds of them. The caller then sets its place.
    pub fn store(content: Vec<u8>) -> (Bytes, StoredFrame) {
        let (hash, compressed) = (blake3::hash(&content).to_string(), compress(&content));
        // Decoding weights would take longer than receiving the few bytes that it saves.
        let stored = if compressed.len() < content.len() - content.len() / 8 { compressed } else { content.into() };
        (stored, StoredFrame { hash, ..StoredFrame::default() })
    }

    /// Returns the frame's own bytes, unless what a part has given is damaged.
    pub fn open(&self, stored: Bytes) -> Option<Bytes> {
        let size = self.size() as usize;
        let content = if stored.len() == size { stored } else { decompress(&stored, size)? };
        self.matches(&content).then_some(content)
    }

    pub fn matches(&self, content: &[u8]) -> bool {
        content.len() as u64 == self.size()
            && self.stored.as_ref().is_some_and(|stored| *blake3::hash(content).to_hex() == stored.hash)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::Digest;

    fn pack_of(content: &[u8]) -> (Pack, Bytes) {
        let (stored, place) = Frame::store(content.into());
        let place = StoredFrame { bytes: 0..stored.len() as u64, ..place };
        let frame = Frame { at: 0, runs: vec![(512, 1512), (2048, 1048 + content.len() as u64)], stored: Some(place) };
        let part = BlobRef { digest: Digest::of(&stored), size: stored.len() as u64 };
        (Pack { parts: vec![part], frames: vec![frame] }, stored)
    }

    #[test]
    fn a_frame_gives_its_bytes_or_none() {
        for (content, is_compressed) in [(Bytes::from(vec![7; 9000]), true), (rig::noise(1, 9000), false)] {
            let (pack, stored) = pack_of(&content);
            let frame = &Pack::decode(&pack.encode()).unwrap().frames[0];
            assert_eq!((frame.open(stored.clone()).unwrap(), stored.len() < 9000), (content, is_compressed));
            for at in 0..stored.len().min(100) {
                let mut damaged = stored.to_vec();
                damaged[at] ^= 1;
                assert!(frame.open(damaged.into()).is_none_or(|own| Some(own) == frame.open(stored.clone())));
            }
        }
    }

    #[test]
    fn a_malformed_table_is_refused() {
        let faults: [fn(&mut Pack); 5] = [
            |pack| pack.frames[0].runs[0] = (9, 3),
            |pack| pack.frames[0].runs[1].1 = u64::MAX,
            |pack| pack.frames.push(pack.frames[0].clone()),
            |pack| pack.parts.clear(),
            |pack| pack.parts[0].size = 1,
        ];
        for fault in faults {
            let mut pack = pack_of(&[7; 9000]).0;
            fault(&mut pack);
            assert!(Pack::decode(&pack.encode()).is_none());
        }
    }
}
