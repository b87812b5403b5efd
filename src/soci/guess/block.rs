//! Inflates one block's content into symbols. Nearly all of a helper's time is spent here.

use std::{
    hint::{cold_path, select_unpredictable},
    mem,
};

use super::{bits::Bits, header::Codes};
use crate::soci::window::WINDOW;

/// Symbols that are copied at once: one AVX2 register.
const STRIDE: usize = 16;
/// What one round may write: the longest match, and the stride that passes its end.
pub const SLACK: usize = 258 + STRIDE;

/// Where a round of literals copies from: in the cache, but not among the stores that are under way.
const IDLE_DISTANCE: usize = 1024;

pub enum Stopped {
    Invalid,
    /// Of input, or of room.
    Short,
}

/// A stored block, after its first three bits.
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

/// Writes from `at` on, before which lies at least a window.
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

/// Works on copies, which the compiler need not write back after every symbol.
#[inline(always)]
fn in_registers(bits: &mut Bits, codes: &Codes, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
    let (mut own_bits, end, mut ahead) = (*bits, symbols.len(), &mut symbols[*at - WINDOW..]);
    let outcome = decode(&mut own_bits, codes, &mut ahead);
    (*bits, *at) = (own_bits, end + WINDOW - ahead.len());
    outcome
}

/// Whether a literal or a match comes next is close to a coin toss, so a round does not branch on it. It makes two
/// look-ups, for a length and its distance or for a literal and perhaps another, and always stores and copies.
/// A refill is enough for a match (48 bits) and the next round's first look-up (11), which so need not wait.
/// `ahead` starts a window before the next symbol.
#[inline(always)]
fn decode(bits: &mut Bits, codes: &Codes, ahead: &mut &mut [u16]) -> Result<(), Stopped> {
    let (literals, distances, only_literals) = (&codes.literals, &codes.distances, &codes.only_literals);
    bits.refill().ok_or(Stopped::Short)?;
    let mut next = literals.first(bits.peek());
    loop {
        // With a fixed size, nothing below needs a check of its bounds.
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
        // After literals the copy lands beyond them, and is overwritten.
        let from = distance.wrapping_neg() % WINDOW;
        area.copy_within(from..from + STRIDE, WINDOW + 2 * usize::from(is_literal));
        if length > STRIDE || length > distance {
            cold_path();
            extend(area, from, WINDOW, length);
        }
        *ahead = &mut mem::take(ahead)[length..];
    }
}

/// The rest of a match that is long or overlaps itself, after its first stride. May write a stride too many.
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
