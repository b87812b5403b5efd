//! Inflates one block's content into symbols. Nearly all of a helper's time is spent here.

use super::{bits::Bits, header::Codes};

/// Symbols that are copied at once: one AVX2 register.
const STRIDE: usize = 16;
/// What one round may write: two literals, and the longest match rounded up to whole strides.
pub const SLACK: usize = 2 + 258 + 2 * STRIDE;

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
    let (mut own_bits, mut own_at) = (*bits, *at);
    let outcome = decode(&mut own_bits, codes, symbols, &mut own_at);
    (*bits, *at) = (own_bits, own_at);
    outcome
}

/// Each look-up waits for the one before, so the next starts ahead of the refill and the copy. A refill is enough
/// for three short literals (33 bits) or a match (48), and for the look-up after them (11).
#[inline(always)]
fn decode(bits: &mut Bits, codes: &Codes, symbols: &mut [u16], at: &mut usize) -> Result<(), Stopped> {
    let (literals, distances) = (codes.literals.entries(), codes.distances.entries());
    bits.refill().ok_or(Stopped::Short)?;
    let mut entry = literals.first(bits.peek());
    loop {
        bits.refill().ok_or(Stopped::Short)?;
        let room: &mut [u16; SLACK] = symbols.get_mut(*at..).and_then(<[_]>::first_chunk_mut).ok_or(Stopped::Short)?;
        if entry.is_literal() {
            let mut literal = |index: usize| {
                bits.consume(entry.0);
                room[index] = entry.value();
                *at += 1;
                entry = literals.first(bits.peek());
                entry.is_literal()
            };
            if literal(0) && literal(1) {
                literal(2);
                continue;
            }
            bits.refill().ok_or(Stopped::Short)?;
        }
        if entry.is_unusual() {
            std::hint::cold_path();
            entry = literals.follow(entry, bits.peek());
            if entry.is_literal() {
                bits.consume(entry.0);
                symbols[*at] = entry.value();
                *at += 1;
                entry = literals.first(bits.peek());
                continue;
            }
            if entry.is_unusual() {
                bits.consume(entry.0);
                return if entry.is_end_of_block() { Ok(()) } else { Err(Stopped::Invalid) };
            }
        }
        let length = entry.value_with_extra(bits.peek());
        bits.consume(entry.0);
        entry = distances.first(bits.peek());
        if entry.is_unusual() {
            std::hint::cold_path();
            entry = distances.follow(entry, bits.peek());
            if entry.is_unusual() {
                return Err(Stopped::Invalid);
            }
        }
        let distance = entry.value_with_extra(bits.peek());
        bits.consume(entry.0);
        entry = literals.first(bits.peek());
        repeat(symbols, *at, distance, length);
        *at += length;
    }
}

/// May write two strides too many.
#[inline(always)]
fn repeat(symbols: &mut [u16], mut to: usize, distance: usize, length: usize) {
    let (mut from, end) = (to - distance, to + length);
    symbols.copy_within(from..from + STRIDE, to);
    if length <= distance.min(STRIDE) {
        return;
    }
    if distance == 1 {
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
