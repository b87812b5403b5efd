//! Finds the bit positions at which a non-final stored or dynamic block might start.

use std::{iter, ops::RangeInclusive};

/// The number of bytes that are searched per 64-bit word. The word holds 48 candidate starts, plus the 13 bits that are
/// needed to test the last one.
const STEP: usize = 6;

/// Maps four packed 3-bit code lengths to the number of 7-bit patterns, out of 128, that their codes use.
static CODE_SPACE: [u16; 4096] = {
    let (mut patterns, mut index) = ([0; 4096], 1);
    while index < patterns.len() {
        patterns[index] = patterns[index >> 3] + (128 >> (index & 7)) % 128;
        index += 1;
    }
    patterns
};

/// Yields the candidate blocks in order, within the first `length` bytes or just after them. Each candidate is the
/// range of all bit positions at which that block could start.
pub fn candidates(input: &[u8], length: usize) -> impl Iterator<Item = RangeInclusive<usize>> {
    let words = input.array_windows::<16>().take(length).enumerate().step_by(STEP);
    words.flat_map(move |(byte, bytes)| {
        let bits = u128::from_le_bytes(*bytes);
        let stored = stored_starts(bits);
        ones(stored | dynamic_starts(bits)).map(move |offset| {
            let last = 8 * byte + offset;
            // Up to seven zero bits of padding may follow the three zero bits of a stored block's header.
            let is_zero = |bit: &usize| input[bit / 8] >> (bit % 8) & 1 == 0;
            let padding =
                if stored >> offset & 1 == 1 { (0..last).rev().take(7).take_while(is_zero).count() } else { 0 };
            last - padding..=last
        })
    })
}

/// Returns a bit mask of the positions that look like a stored block: three zero bits at the end of a byte, then a
/// length and its complement.
fn stored_starts(bits: u128) -> u64 {
    (0..STEP).map(|byte| 8 * byte + 5).fold(0, |found, start| {
        let header = (bits >> start) as u64;
        found | u64::from(header & 7 == 0 && (header >> 3) as u16 == !(header >> 19) as u16) << start
    })
}

/// Returns a bit mask of the positions that look like a dynamic block: the block type matches, the symbol counts are in
/// range, and the code-length code is complete.
fn dynamic_starts(bits: u128) -> u64 {
    let word = bits as u64;
    let four_ones = word & word >> 1 & word >> 2 & word >> 3;
    let likely = !word & !(word >> 1) & word >> 2 & !(four_ones >> 4) & !(four_ones >> 9) & ((1 << (8 * STEP)) - 1);
    ones(likely).fold(0, |found, start| {
        let listed = 4 + (word >> (start + 13) & 15);
        let lengths = (bits >> (start + 17)) as u64 & ((1 << (3 * listed)) - 1);
        let used: u16 = (0..5).map(|four| CODE_SPACE[(lengths >> (12 * four)) as usize % CODE_SPACE.len()]).sum();
        found | u64::from(used == 128) << start
    })
}

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}
