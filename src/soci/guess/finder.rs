//! Finds the bits at which a stored or dynamic block that is not final might start.

use std::{iter, ops::RangeInclusive};

/// Bytes that one word covers: 48 starts, and the 13 bits that the last of them is tested by.
const STEP: usize = 6;

/// For four 3-bit code lengths, how many of 128 bit patterns their codes take.
static SHARES: [u16; 4096] = {
    let (mut shares, mut index) = ([0; 4096], 1);
    while index < shares.len() {
        shares[index] = shares[index >> 3] + (128 >> (index & 7)) % 128;
        index += 1;
    }
    shares
};

/// In order, within the first `length` bytes or just after. Each block comes as all the bits it could start at.
pub fn candidates(input: &[u8], length: usize) -> impl Iterator<Item = RangeInclusive<usize>> {
    let words = input.array_windows::<16>().take(length).enumerate().step_by(STEP);
    words.flat_map(move |(byte, bytes)| {
        let bits = u128::from_le_bytes(*bytes);
        let stored = stored_starts(bits);
        ones(stored | dynamic_starts(bits)).map(move |offset| {
            let last = 8 * byte + offset;
            // Up to seven zeros of padding may follow the three of a stored block's header.
            let is_zero = |bit: &usize| input[bit / 8] >> (bit % 8) & 1 == 0;
            let padding =
                if stored >> offset & 1 == 1 { (0..last).rev().take(7).take_while(is_zero).count() } else { 0 };
            last - padding..=last
        })
    })
}

/// Three zeros that end a byte, then a length and its complement.
fn stored_starts(bits: u128) -> u64 {
    (0..STEP).map(|byte| 8 * byte + 5).fold(0, |found, start| {
        let header = (bits >> start) as u64;
        found | u64::from(header & 7 == 0 && (header >> 3) as u16 == !(header >> 19) as u16) << start
    })
}

/// The block's kind, counts of codes that exist, and a complete code for the lengths.
fn dynamic_starts(bits: u128) -> u64 {
    let word = bits as u64;
    let four_ones = word & word >> 1 & word >> 2 & word >> 3;
    let likely = !word & !(word >> 1) & word >> 2 & !(four_ones >> 4) & !(four_ones >> 9) & ((1 << (8 * STEP)) - 1);
    ones(likely).fold(0, |found, start| {
        let listed = 4 + (word >> (start + 13) & 15);
        let lengths = (bits >> (start + 17)) as u64 & ((1 << (3 * listed)) - 1);
        let share: u16 = (0..5).map(|four| SHARES[(lengths >> (12 * four)) as usize % SHARES.len()]).sum();
        found | u64::from(share == 128) << start
    })
}

fn ones(mut word: u64) -> impl Iterator<Item = usize> {
    iter::from_fn(move || {
        let lowest = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        lowest
    })
}
