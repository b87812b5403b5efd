//! The decoding table for a Huffman code, indexed by the next bits of the stream.

pub const MAX_LENGTH: usize = 15;
/// The first level has at most 2,048 entries. There is at most one second-level table for every two symbols, which
/// makes 144 tables of 16 entries.
const ENTRIES: usize = 2048 + 144 * 16;

/// A packed table entry. Bits 0 to 5 hold the number of bits to consume, including extra bits. Bits 8 to 11 hold the
/// length of the code alone. Bits 16 and up hold the value.
#[derive(Clone, Copy)]
pub struct DecodedSymbol(pub u32);

impl DecodedSymbol {
    const LITERAL: u32 = 1 << 15;
    const UNUSUAL: u32 = 1 << 14;
    const LINK: u32 = 1 << 7;
    pub const END_OF_BLOCK: Self = Self(Self::UNUSUAL | 1 << 6);
    pub const INVALID: Self = Self(Self::UNUSUAL);

    pub const fn literal(value: u32) -> Self {
        Self(value << 16 | Self::LITERAL)
    }

    /// An entry for a match length or distance: `base`, plus the number in the `extra` bits that follow the code.
    pub const fn number(base: u32, extra: u32) -> Self {
        Self(base << 16 | extra)
    }

    fn with_length(self, length: usize) -> Self {
        Self(self.0 + 0x101 * length as u32)
    }

    #[inline(always)]
    pub fn is_literal(self) -> bool {
        self.0 & Self::LITERAL != 0
    }

    /// Whether the entry is the end of the block, an invalid code, or a link to a second-level table.
    #[inline(always)]
    pub fn is_unusual(self) -> bool {
        self.0 & Self::UNUSUAL != 0
    }

    #[inline(always)]
    pub fn is_end_of_block(self) -> bool {
        self.0 & Self::END_OF_BLOCK.0 == Self::END_OF_BLOCK.0
    }

    #[inline(always)]
    pub fn value(self) -> u16 {
        (self.0 >> 16) as u16
    }

    /// Returns a length or distance with its extra bits added. The entry's code must start at the lowest bit of `bits`.
    #[inline(always)]
    pub fn value_with_extra(self, bits: u64) -> usize {
        let own = bits ^ bits.wrapping_shr(self.0).wrapping_shl(self.0);
        usize::from(self.value()) + own.wrapping_shr(self.0 >> 8) as usize
    }
}

/// Codes of up to `ROOT` bits take one look-up, and longer ones two.
pub struct CodeTable<const ROOT: usize>([DecodedSymbol; ENTRIES]);

impl<const ROOT: usize> CodeTable<ROOT> {
    pub fn new() -> Self {
        Self([DecodedSymbol(0); ENTRIES])
    }

    /// `lengths` must be a complete code, one code of one bit, or no code. `meanings` has an entry for each symbol.
    pub fn fill(&mut self, lengths: &[u8], meanings: &[DecodedSymbol]) {
        let mut ends = [0; MAX_LENGTH + 2];
        lengths.iter().for_each(|&length| ends[usize::from(length) + 1] += 1);
        let longest = ends.iter().rposition(|&count| count != 0).map_or(0, |slot| slot - 1);
        (1..ends.len()).for_each(|slot| ends[slot] += ends[slot - 1]);
        let mut sorted = [DecodedSymbol::INVALID; 288];
        for (&length, &meaning) in lengths.iter().zip(meanings) {
            sorted[ends[usize::from(length)]] = meaning;
            ends[usize::from(length)] += 1;
        }

        let (table, second_level) = (&mut self.0, 1 << longest.saturating_sub(ROOT));
        table[0] = DecodedSymbol::INVALID;
        // `code` is the next code to assign, aligned so that its first bit is bit 15.
        let mut code = 0_u16;
        let (mut linked, mut start, mut free) = (usize::MAX, 0, 1 << ROOT);
        for length in 1..=longest.max(ROOT) {
            if length <= ROOT {
                // Double the table, because a shorter code matches either value of the new bit.
                table.copy_within(..1 << (length - 1), 1 << (length - 1));
            }
            for meaning in &sorted[ends[length - 1]..ends[length]] {
                let (index, entry) = (usize::from(code.reverse_bits()), meaning.with_length(length));
                code = code.wrapping_add(1 << (16 - length));
                if length <= ROOT {
                    table[index] = entry;
                    continue;
                }
                if linked != index % (1 << ROOT) {
                    (linked, start, free) = (index % (1 << ROOT), free, free + second_level);
                    table[linked] = DecodedSymbol(
                        (start as u32) << 16 | DecodedSymbol::UNUSUAL | DecodedSymbol::LINK | (longest - ROOT) as u32,
                    );
                }
                table[start + (index >> ROOT)..free].iter_mut().step_by(1 << (length - ROOT)).for_each(|e| *e = entry);
            }
        }
    }

    /// Copies the literals of `other` that need only one look-up. Every other entry consumes no bits and is not a
    /// literal.
    pub fn fill_with_literals_of(&mut self, other: &Self) {
        for (own, &entry) in self.0[..1 << ROOT].iter_mut().zip(&other.0) {
            *own = if entry.is_literal() { entry } else { DecodedSymbol(0) };
        }
    }

    #[inline(always)]
    pub fn first(&self, bits: u64) -> DecodedSymbol {
        self.0[bits as usize % (1 << ROOT)]
    }

    /// Resolves a first-level entry by following its link, if it has one. `bits` must be the bits that selected the
    /// entry.
    #[inline(always)]
    pub fn follow(&self, entry: DecodedSymbol, bits: u64) -> DecodedSymbol {
        if entry.0 & DecodedSymbol::LINK == 0 {
            return entry;
        }
        let index = (bits >> ROOT) & !(u64::MAX << (entry.0 % 64));
        self.0[usize::from(entry.value()) + index as usize]
    }
}
