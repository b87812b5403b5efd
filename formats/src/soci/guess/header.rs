//! Reads a block's two Huffman codes from its header (RFC 1951, 3.2.5 to 3.2.7). It rejects every header that zlib
//! rejects.

use std::{array, sync::LazyLock};

use super::{
    bits::Bits,
    block::Stopped,
    table::{CodeTable, DecodedSymbol, MAX_LENGTH},
};

const MAX_LITERALS: usize = 286;
const MAX_DISTANCES: usize = 30;
const END_OF_BLOCK: usize = 256;
/// The order in which a header lists the lengths of the code-length code.
const ORDER: [usize; 19] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];
/// The size of the whole code space. A code of length `n` uses `WHOLE >> n` of it.
const WHOLE: u32 = 1 << MAX_LENGTH;

static LITERALS: LazyLock<[DecodedSymbol; 288]> = LazyLock::new(|| {
    array::from_fn(|symbol| match symbol as u32 {
        byte @ 0..256 => DecodedSymbol::literal(byte),
        256 => DecodedSymbol::END_OF_BLOCK,
        short @ 257..261 => DecodedSymbol::number(short - 254, 0),
        long @ 261..285 => {
            let extra = (long - 261) / 4;
            DecodedSymbol::number(3 + ((4 + (long - 261) % 4) << extra), extra)
        }
        285 => DecodedSymbol::number(258, 0),
        _ => DecodedSymbol::INVALID,
    })
});

static DISTANCES: LazyLock<[DecodedSymbol; 32]> = LazyLock::new(|| {
    array::from_fn(|symbol| match symbol as u32 {
        near @ 0..2 => DecodedSymbol::number(near + 1, 0),
        far @ 2..30 => DecodedSymbol::number(1 + ((2 + far % 2) << (far / 2 - 1)), far / 2 - 1),
        _ => DecodedSymbol::INVALID,
    })
});

static LENGTHS: LazyLock<[DecodedSymbol; 19]> =
    LazyLock::new(|| array::from_fn(|symbol| DecodedSymbol::literal(symbol as u32)));

pub struct Codes {
    /// The literal/length code, which also has the end-of-block symbol.
    pub literals: CodeTable<11>,
    pub only_literals: CodeTable<11>,
    pub distances: CodeTable<11>,
    lengths: CodeTable<7>,
}

impl Codes {
    pub fn new() -> Self {
        Self {
            literals: CodeTable::new(),
            only_literals: CodeTable::new(),
            distances: CodeTable::new(),
            lengths: CodeTable::new(),
        }
    }

    pub fn fixed() -> &'static Self {
        static FIXED: LazyLock<Codes> = LazyLock::new(|| {
            let mut codes = Codes::new();
            codes.fill(&[&[8; 144][..], &[9; 112], &[7; 24], &[8; 8]].concat(), &[5; 32]);
            codes
        });
        &FIXED
    }

    /// Reads the codes from a dynamic block's header. The block's first three bits must already be consumed.
    pub fn read(&mut self, bits: &mut Bits) -> Result<(), Stopped> {
        let mut take = |count| bits.take(count).map(|value| value as usize).ok_or(Stopped::Short);
        let (literals, distances, listed) = (257 + take(5)?, 1 + take(5)?, 4 + take(4)?);
        let mut lengths = [0; ORDER.len()];
        for &symbol in &ORDER[..listed] {
            lengths[symbol] = take(3)? as u8;
        }
        if literals > MAX_LITERALS || distances > MAX_DISTANCES || code_space(&lengths) != WHOLE {
            return Err(Stopped::Invalid);
        }
        self.lengths.fill(&lengths, &*LENGTHS);

        let mut lengths = [0; MAX_LITERALS + MAX_DISTANCES];
        self.read_lengths(bits, &mut lengths[..literals + distances])?;
        let (literals, distances) = lengths[..literals + distances].split_at(literals);
        if literals[END_OF_BLOCK] == 0 || !is_usable(literals) || !is_usable(distances) {
            return Err(Stopped::Invalid);
        }
        self.fill(literals, distances);
        Ok(())
    }

    fn fill(&mut self, literals: &[u8], distances: &[u8]) {
        self.literals.fill(literals, &*LITERALS);
        self.only_literals.fill_with_literals_of(&self.literals);
        self.distances.fill(distances, &*DISTANCES);
    }

    fn read_lengths(&self, bits: &mut Bits, lengths: &mut [u8]) -> Result<(), Stopped> {
        let (mut filled, mut taken) = (0, 0);
        while filled < lengths.len() {
            bits.refill().ok_or(Stopped::Short)?;
            let entry = self.lengths.first(bits.peek());
            bits.consume(entry.0);
            let mut take = |count| bits.take(count).ok_or(Stopped::Short);
            let (length, run) = match entry.value() {
                16 => (*lengths[..filled].last().ok_or(Stopped::Invalid)?, 3 + take(2)?),
                17 => (0, 3 + take(3)?),
                18 => (0, 11 + take(7)?),
                length => (length as u8, 1),
            };
            lengths.get_mut(filled..filled + run as usize).ok_or(Stopped::Invalid)?.fill(length);
            filled += run as usize;
            // Random data soon uses more code space than two codes have, so it can be rejected early.
            taken += run * code_space(&[length]);
            if taken > 2 * WHOLE {
                return Err(Stopped::Invalid);
            }
        }
        Ok(())
    }
}

fn code_space(lengths: &[u8]) -> u32 {
    lengths.iter().map(|&length| (WHOLE >> length) % WHOLE).sum()
}

/// Whether zlib accepts a code with these lengths. The only incomplete codes that it accepts are the empty code and a
/// single code of one bit.
fn is_usable(lengths: &[u8]) -> bool {
    matches!(code_space(lengths), WHOLE | 0) || (code_space(lengths) == WHOLE / 2 && lengths.contains(&1))
}
