//! Inflates one block's content into symbols. Nearly all of a helper's time is spent here.

use std::{
    hint::{cold_path, select_unpredictable},
    mem,
};

use super::{bits::Bits, header::Codes};
use crate::soci::window::WINDOW;

/// The number of symbols that are copied at once. They fill one AVX2 register.
const STRIDE: usize = 16;
/// The most symbols that one round of `decode` may write: the longest match, plus one stride of overrun.
pub const SLACK: usize = 258 + STRIDE;

/// The distance of the dummy copy in a round that decodes literals. The source is near enough to be in the cache, and
/// far enough to avoid stores that are still in flight.
const IDLE_DISTANCE: usize = 1024;

pub enum Stopped {
    Invalid,
    /// The input ran out, or the output buffer is full.
    Short,
}

/// Copies a stored block to the output. The block's first three bits must already be consumed.
pub fn copy(bits: &mut Bits, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
    let header = bits.take_bytes(4).ok_or(Stopped::Short)?;
    if [header[0], header[1]] != [!header[2], !header[3]] {
        return Err(Stopped::Invalid);
    }
    let length = usize::from(u16::from_le_bytes([header[0], header[1]]));
    let room = symbols.get_mut(*at..*at + length).ok_or(Stopped::Short)?;
    room.iter_mut().zip(bits.take_bytes(length).ok_or(Stopped::Short)?).for_each(|(to, &byte)| *to = byte.into());
    *at += length;
    Ok(())
}

/// Inflates a Huffman-coded block into `symbols`, starting at `at`. At least one window of symbols must precede `at`.
#[allow(unsafe_code)]
pub fn inflate(bits: &mut Bits, codes: &Codes, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi1,bmi2")]
        fn wide(bits: &mut Bits, codes: &Codes, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
            in_registers(bits, codes, symbols, at)
        }
        // SAFETY: the processor has the features that the function is compiled for.
        return unsafe { wide(bits, codes, symbols, at) };
    }
    in_registers(bits, codes, symbols, at)
}

/// Runs `decode` on local copies of the state, so that the compiler need not write it to memory after every symbol.
#[inline(always)]
fn in_registers(bits: &mut Bits, codes: &Codes, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
    let (mut own_bits, end, mut ahead) = (*bits, symbols.len(), &mut symbols[*at - WINDOW..]);
    let outcome = decode(&mut own_bits, codes, &mut ahead);
    (*bits, *at) = (own_bits, end + WINDOW - ahead.len());
    outcome
}

/// The main decoding loop. `ahead` starts one window before the next symbol to write.
///
/// The processor cannot predict whether a literal or a match comes next, so a round of the loop does not branch on
/// that. Each round makes two look-ups: either a length and its distance, or a literal and possibly a second literal.
/// It then always stores two literals and always copies a match. One refill provides enough bits for a match (48) and
/// for the next round's first look-up (11), so that look-up need not wait for the next refill.
#[inline(always)]
fn decode(bits: &mut Bits, codes: &Codes, ahead: &mut &mut [u16]) -> Result<(), Stopped> {
    let (literals, distances, only_literals) = (&codes.literals, &codes.distances, &codes.only_literals);
    bits.refill().ok_or(Stopped::Short)?;
    let mut next = literals.first(bits.peek());
    loop {
        // Because `area` has a fixed size, the code below needs no bounds checks.
        let area = ahead.first_chunk_mut::<{ WINDOW + SLACK }>().ok_or(Stopped::Short)?;
        bits.refill().ok_or(Stopped::Short)?;
        let mut first = next;
        if first.is_unusual() {
            cold_path();
            first = literals.follow(first, bits.peek());
            if first.is_unusual() {
                bits.consume(first.0);
                return if first.is_end_of_block() { Ok(()) } else { Err(Stopped::Invalid) };
            }
        }
        let (is_literal, length) = (first.is_literal(), first.value_with_extra(bits.peek()));
        bits.consume(first.0);
        let mut second = select_unpredictable(is_literal, only_literals, distances).first(bits.peek());
        if second.is_unusual() {
            cold_path();
            second = distances.follow(second, bits.peek());
            if second.is_unusual() {
                return Err(Stopped::Invalid);
            }
        }
        let distance = second.value_with_extra(bits.peek());
        bits.consume(second.0);
        next = literals.first(bits.peek());

        (area[WINDOW], area[WINDOW + 1]) = (first.value(), second.value());
        let length = select_unpredictable(is_literal, 1 + usize::from(second.is_literal()), length);
        let distance = select_unpredictable(is_literal, IDLE_DISTANCE, distance);
        // In a round of literals, the dummy copy lands beyond them and is overwritten later.
        let from = distance.wrapping_neg() % WINDOW;
        area.copy_within(from..from + STRIDE, WINDOW + 2 * usize::from(is_literal));
        if length > STRIDE || length > distance {
            cold_path();
            extend(area, from, WINDOW, length);
        }
        *ahead = &mut mem::take(ahead)[length..];
    }
}

/// Finishes a match that is long or overlaps itself, after its first stride was copied. It may write up to one stride
/// past the end of the match.
#[inline(always)]
fn extend(symbols: &mut [u16], mut from: usize, mut to: usize, length: usize) {
    let end = to + length;
    if to - from == 1 {
        let run = [symbols[from]; STRIDE];
        while to < end {
            symbols[to..to + STRIDE].copy_from_slice(&run);
            to += STRIDE;
        }
        return;
    }
    // Each copy doubles a short pattern, until it is a stride long.
    while to - from < STRIDE {
        to += to - from;
        if to >= end {
            return;
        }
        symbols.copy_within(from..from + STRIDE, to);
    }
    while to + STRIDE < end {
        (from, to) = (from + STRIDE, to + STRIDE);
        symbols.copy_within(from..from + STRIDE, to);
    }
}
