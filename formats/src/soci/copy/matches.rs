//! Finds the repetitions in a segment. The search is greedy and tries one candidate for each position, because a node
//! may be waiting for the copy.

use std::ops::Range;

use crate::soci::window::WINDOW;

const HASH_BITS: u32 = 15;
const SHORTEST: usize = 4;
const LONGEST: usize = 258;
/// The search reads this many bytes at a time.
const WORD: usize = 8;
/// The search lengthens its step by one byte for each this many bytes without a match.
const MISSES_A_STEP: usize = 64;

/// Some literal bytes, and the match that follows them.
#[derive(Clone, Copy)]
pub struct Match {
    pub literals: u32,
    pub length: u16,
    pub distance: u16,
}

pub struct Finder<'a> {
    segment: &'a [u8],
    /// For each hash, the low 16 bits of the last position that had it.
    seen_at: Box<[u16; 1 << HASH_BITS]>,
}

impl<'a> Finder<'a> {
    pub fn new(segment: &'a [u8]) -> Self {
        Self { segment, seen_at: Box::new([0; _]) }
    }

    /// Lists the matches in `block`. They may refer to earlier blocks of the segment, but end within this one.
    pub fn find(&mut self, block: Range<usize>, matches: &mut Vec<Match>) {
        let (bytes, seen_at) = (&self.segment[..block.end], &mut *self.seen_at);
        let (mut at, mut matched_to) = (block.start, block.start);
        matches.clear();
        while at + WORD <= bytes.len() {
            let here = word(bytes, at);
            let distance = usize::from((at as u16).wrapping_sub(seen_at[hash(here)]));
            seen_at[hash(here)] = at as u16;
            // One test covers both conditions, because neither is predictable by itself.
            let difference = (word(bytes, at - distance) ^ here) as u32;
            if difference | (distance.wrapping_sub(1) / WINDOW) as u32 != 0 {
                at += 1 + (at - matched_to) / MISSES_A_STEP;
                continue;
            }
            let mut length = SHORTEST + common_length(bytes, at + SHORTEST, distance, LONGEST - SHORTEST);
            while at > matched_to && at > distance && length < LONGEST && bytes[at - 1] == bytes[at - 1 - distance] {
                (at, length) = (at - 1, length + 1);
            }
            matches.push(Match {
                literals: (at - matched_to) as u32,
                length: length as u16,
                distance: distance as u16,
            });
            matched_to = at + length;
            if matched_to + WORD <= bytes.len() {
                let last = word(bytes, matched_to - 2);
                seen_at[hash(word(bytes, at + 1))] = (at + 1) as u16;
                seen_at[hash(last)] = (matched_to - 2) as u16;
                seen_at[hash(last >> 8)] = (matched_to - 1) as u16;
            }
            at = matched_to;
        }
    }
}

fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + WORD].try_into().expect("the slice has this length"))
}

/// Hashes the first five bytes of a word. A shorter match rarely takes fewer bits than its literals.
fn hash(word: u64) -> usize {
    ((word << 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - HASH_BITS)) as usize
}

/// Counts the bytes from `at` on that equal those `distance` before them, up to `most`. It may stop short by a few bytes
/// at the end of `bytes`.
fn common_length(bytes: &[u8], at: usize, distance: usize, most: usize) -> usize {
    let mut length = 0;
    while length < most && at + length + WORD <= bytes.len() {
        let difference = word(bytes, at + length) ^ word(bytes, at + length - distance);
        if difference != 0 {
            return most.min(length + difference.trailing_zeros() as usize / 8);
        }
        length += WORD;
    }
    length.min(most)
}
