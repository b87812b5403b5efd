//! Inflates a segment of a deflate stream without knowing what came before it.
//!
//! The output consists of 16-bit symbols. Each is either a byte or a placeholder for a position in the unknown window.
//! The buffer starts with one placeholder for each position, so a match copies placeholders like any other output. A
//! guess contains only complete, non-final blocks that zlib would accept after a full window.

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

/// The fixed cost of trying a false start, on top of the bits that it reads. The unit is the time to inflate one bit.
const COST_OF_A_START: usize = 256;
/// How many bytes to search for a first block. If blocks start further apart than this, they are too large for a guess
/// to finish.
const MAX_SEARCH: usize = 256 << 10;

const STORED: u32 = 0b000;
const FIXED: u32 = 0b010;
const DYNAMIC: u32 = 0b100;

pub struct Guess {
    /// The bit positions at which the first block may start. A stored block has several, because its header is padded
    /// with zeros.
    pub starts: RangeInclusive<usize>,
    /// The end of each inflated block. There is always at least one.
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
    /// Finds the first likely block start in `input[..length]` and inflates from there. It stops at the first likely
    /// block start beyond that range, or earlier if the output would exceed `room` symbols. The output is written after
    /// the placeholders in `symbols`, which must be empty or come from an earlier call.
    pub fn make(input: &[u8], length: usize, symbols: &mut Vec<u16>, room: usize) -> Option<Self> {
        if symbols.is_empty() {
            *symbols = vec![0; WINDOW + room + SLACK];
            palette::write_placeholders(&mut symbols[..WINDOW]);
        }
        // All false starts together may cost as much as inflating the segment, which keeps the worst case linear.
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

    /// Inflates consecutive blocks, and returns whether the start appears to be a real block boundary.
    fn follow(&mut self, bits: &mut Bits, end: usize, codes: &mut Codes, symbols: &mut [u16], at: &mut usize) -> bool {
        // Random data looks like a stored block once in 512 KiB, and like a fixed block anywhere, but hardly ever like
        // more than that. So a start needs one dynamic block or two stored blocks as evidence.
        let mut evidence = 0;
        while self.boundaries.len() < MAX_MARKS {
            let start = bits.position();
            let Some(kind) = bits.take(3) else { break };
            let outcome = match kind {
                // The next segment's guess starts here. It cannot recognise a fixed block, so this guess continues
                // through those.
                STORED | DYNAMIC if start >= end => break,
                STORED => block::copy(bits, symbols, at),
                FIXED => block::inflate(bits, Codes::fixed(), symbols, at),
                DYNAMIC => codes.read(bits).and_then(|()| block::inflate(bits, codes, symbols, at)),
                // This is a final block, or the block type is invalid.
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

/// Says of each byte in the window whether the stream from the block at `bit` on may refer to it.
pub fn window_in_use(input: &[u8], bit: usize) -> Vec<bool> {
    const STORED_BLOCK: usize = 1 << 16;
    let (mut symbols, mut codes) = (vec![0; 2 * WINDOW + STORED_BLOCK], Codes::new());
    palette::write_placeholders(&mut symbols[..WINDOW]);
    let (mut bits, mut at, mut has_ended) = (Bits::new(input, bit.min(8 * input.len())), WINDOW, false);
    while at < 2 * WINDOW
        && !has_ended
        && let Some(header) = bits.take(3)
    {
        let room = &mut symbols[..2 * WINDOW + SLACK];
        let outcome = match header & !1 {
            STORED => block::copy(&mut bits, &mut symbols, &mut at),
            FIXED => block::inflate(&mut bits, Codes::fixed(), room, &mut at),
            DYNAMIC => codes.read(&mut bits).and_then(|()| block::inflate(&mut bits, &codes, room, &mut at)),
            _ => break,
        };
        if outcome.is_err() {
            break;
        }
        has_ended = header & 1 == 1;
    }
    // What lies less than a window before the end of the output may still be referred to.
    let mut is_used = vec![false; WINDOW];
    is_used[if has_ended { WINDOW } else { (at - WINDOW).min(WINDOW) }..].fill(true);
    symbols[WINDOW..at].iter().filter_map(|&symbol| palette::place_of(symbol)).for_each(|place| is_used[place] = true);
    is_used
}
