//! Inflates a segment of a deflate stream without knowing what came before it.
//!
//! The output is 16-bit symbols: a byte, or a placeholder for a position in the unknown window. The buffer starts
//! with one placeholder for each position, so a match copies them like any other output. A guess holds only whole
//! blocks, none of them final, that zlib would accept after a full window.

mod bits;
mod block;
mod finder;
mod header;
mod palette;
mod table;

use std::ops::RangeInclusive;

pub use self::palette::Palette;
use self::{
    bits::Bits,
    block::{SLACK, Stopped},
    header::Codes,
};
use super::{decoder::MAX_MARKS, window::WINDOW};

/// What a false start costs beyond the bits that it reads, in the time that a bit takes to inflate.
const COST_OF_A_START: usize = 256;
/// A stream whose blocks lie further apart than this has none that a guess could finish.
const MAX_SEARCH: usize = 256 << 10;

const STORED: u32 = 0b000;
const FIXED: u32 = 0b010;
const DYNAMIC: u32 = 0b100;

pub struct Guess {
    /// The bits at which its first block can start: several for a stored block, which is padded with zeros.
    pub starts: RangeInclusive<usize>,
    /// The end of each block; at least one.
    pub boundaries: Vec<Boundary>,
    /// Bytes of input in blocks that are not stored.
    pub coded: usize,
}

#[derive(Clone, Copy)]
pub struct Boundary {
    pub bit: usize,
    pub output: usize,
}

impl Guess {
    /// Inflates from the first likely block in `input[..length]` up to the first after it, or as far as `room`
    /// allows. The output follows the placeholders in `symbols`, which is empty or comes from an earlier call.
    pub fn make(input: &[u8], length: usize, symbols: &mut Vec<u16>, room: usize) -> Option<Self> {
        if symbols.is_empty() {
            *symbols = vec![0; WINDOW + room + SLACK];
            palette::write_placeholders(&mut symbols[..WINDOW]);
        }
        // False starts may together cost as much as the segment itself, which keeps the worst case linear.
        let mut budget = 8 * length;
        let mut codes = Codes::new();
        for starts in finder::candidates(input, length.min(MAX_SEARCH)) {
            let (start, mut at) = (*starts.end(), WINDOW);
            let (mut bits, mut guess) = (Bits::new(input, start), Self { starts, boundaries: Vec::new(), coded: 0 });
            if guess.follow(&mut bits, 8 * length, &mut codes, symbols, &mut at) {
                return Some(guess);
            }
            budget = budget.checked_sub(COST_OF_A_START + (bits.position() - start) + (at - WINDOW) / 4)?;
        }
        None
    }

    pub fn end(&self) -> Boundary {
        self.boundaries[self.boundaries.len() - 1]
    }

    /// Inflates block after block, and says whether the start looks true.
    fn follow(&mut self, bits: &mut Bits, end: usize, codes: &mut Codes, symbols: &mut [u16], at: &mut usize) -> bool {
        // Noise passes for a stored block every 512 KiB, and for a fixed one anywhere; hardly ever for more.
        let mut evidence = 0;
        while self.boundaries.len() < MAX_MARKS {
            let start = bits.position();
            let Some(kind) = bits.take(3) else { break };
            let outcome = match kind {
                // The next segment's guess starts here. It cannot recognise a fixed block.
                STORED | DYNAMIC if start >= end => break,
                STORED => block::copy(bits, symbols, at),
                FIXED => block::inflate(bits, Codes::fixed(), symbols, at),
                DYNAMIC => codes.read(bits).and_then(|()| block::inflate(bits, codes, symbols, at)),
                // A final block, or a kind that does not exist.
                _ => break,
            };
            match outcome {
                Ok(()) => self.boundaries.push(Boundary { bit: bits.position(), output: *at - WINDOW }),
                Err(Stopped::Invalid) => return false,
                Err(Stopped::Short) => break,
            }
            evidence += usize::from(kind == STORED) + 2 * usize::from(kind == DYNAMIC);
            self.coded += if kind == STORED { 0 } else { (bits.position() - start) / 8 };
        }
        evidence >= 2
    }
}
