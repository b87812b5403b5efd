//! Encodes one segment of an archive as deflate blocks, as RFC 1951 defines them.

use bytes::Bytes;

use super::{
    huffman::{Code, codes},
    matches::{Finder, Match},
};
use crate::soci::decoder::{Inflated, Landmark, Mark};

/// The bytes of the archive in one block. A span can begin only where a block does.
const BLOCK: usize = 64 << 10;
/// A stored block cannot hold all of `BLOCK`.
const STORED_BLOCK: usize = BLOCK / 2;
const END_OF_BLOCK: usize = 256;
/// With this limit, four literals or one match fit in one write.
const LONGEST_CODE: u8 = 14;
/// The order in which a block's header lists the code for code lengths.
const HEADER_ORDER: [usize; 19] = [16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15];

/// The result ends on a byte boundary, and refers to nothing before the segment.
pub fn encode(segment: Bytes) -> Inflated {
    let mut output = vec![0; segment.len() + segment.len() / 1024 + 1024];
    let (mut writer, mut marks) = (Writer { bytes: &mut output, length: 0, waiting: 0, count: 0 }, Vec::new());
    let (mut finder, mut matches) = (Finder::new(&segment), Vec::new());
    for (start, block) in (0..).step_by(BLOCK).zip(segment.chunks(BLOCK)) {
        finder.find(start..start + block.len(), &mut matches);
        let plan = BlockPlan::new(block, &matches);
        if plan.bits < 8 * block.len() {
            marks.push(writer.mark(start));
            writer = plan.write(writer, block, &matches);
            continue;
        }
        for (start, half) in (start..).step_by(STORED_BLOCK).zip(block.chunks(STORED_BLOCK)) {
            marks.push(writer.mark(start));
            writer.store(half);
        }
    }
    marks.push(writer.mark(segment.len()));
    writer.store(&[]);
    let length = writer.length;
    output.truncate(length);
    Inflated { input: output.into(), output: segment, marks, ends_in_damage: false }
}

/// A symbol of one of deflate's alphabets, and the extra bits that follow it.
#[derive(Clone, Copy)]
struct Symbol {
    index: usize,
    extra: u32,
    extra_bits: u32,
}

impl Symbol {
    fn new(index: usize, extra: usize, extra_bits: u32) -> Self {
        Self { index, extra: extra as u32, extra_bits }
    }

    /// Lengths and distances are coded like floating-point numbers, with a mantissa of `precision` bits.
    fn of_number(number: u32, precision: u32) -> Self {
        let extra_bits = (number | (1 << precision)).ilog2() - precision;
        let index = ((extra_bits << precision) + (number >> extra_bits)) as usize;
        Self { index, extra: number & ((1 << extra_bits) - 1), extra_bits }
    }

    fn of_length(length: u16) -> Self {
        let symbol = Self::of_number(u32::from(length) - 3, 2);
        if length == 258 { Self::new(285, 0, 0) } else { Self { index: 257 + symbol.index, ..symbol } }
    }

    fn of_distance(distance: u16) -> Self {
        Self::of_number(u32::from(distance) - 1, 1)
    }
}

/// The codes of one block.
struct BlockPlan {
    literals: [Code; 286],
    distances: [Code; 30],
    /// The lengths of those codes, as the header lists them, and the code that it uses for that.
    header: Vec<Symbol>,
    header_codes: [Code; 19],
    /// The size of the encoded block.
    bits: usize,
}

impl BlockPlan {
    fn new(block: &[u8], matches: &[Match]) -> Self {
        let (mut literal_counts, mut distance_counts, mut header_counts) = ([0; 286], [0; 30], [0; 19]);
        let (mut at, mut extra_bits) = (0, 0);
        for found in matches {
            block[at..][..found.literals as usize].iter().for_each(|&byte| literal_counts[usize::from(byte)] += 1);
            let (length, distance) = (Symbol::of_length(found.length), Symbol::of_distance(found.distance));
            literal_counts[length.index] += 1;
            distance_counts[distance.index] += 1;
            extra_bits += length.extra_bits + distance.extra_bits;
            at += found.literals as usize + usize::from(found.length);
        }
        block[at..].iter().for_each(|&byte| literal_counts[usize::from(byte)] += 1);
        literal_counts[END_OF_BLOCK] = 1;

        let (literals, distances) = (codes(&literal_counts, LONGEST_CODE), codes(&distance_counts, LONGEST_CODE));
        let header = header_of(&Vec::from_iter(literals.iter().chain(&distances).map(|code| code.length)));
        for symbol in &header {
            header_counts[symbol.index] += 1;
            extra_bits += symbol.extra_bits;
        }
        let header_codes = codes(&header_counts, 7);
        let counts = literal_counts.iter().chain(&distance_counts).chain(&header_counts);
        let coded = counts.zip(literals.iter().chain(&distances).chain(&header_codes));
        let coded: u32 = coded.map(|(count, code)| count * u32::from(code.length)).sum();
        let bits = 17 + 3 * HEADER_ORDER.len() + (coded + extra_bits) as usize;
        Self { literals, distances, header, header_codes, bits }
    }

    /// The writer is passed by value, so that its fields can stay in registers.
    fn write<'a>(&self, mut writer: Writer<'a>, block: &[u8], matches: &[Match]) -> Writer<'a> {
        // The block is not the last, has its own codes, and lists every symbol of the three alphabets.
        for (value, bits) in [(0, 1), (2, 2), (286 - 257, 5), (30 - 1, 5), (19 - 4, 4)] {
            writer.add(value, bits);
        }
        for symbol in HEADER_ORDER {
            writer.add(self.header_codes[symbol].length.into(), 3);
            writer.flush();
        }
        for &symbol in &self.header {
            writer.add_symbol(symbol, &self.header_codes);
            writer.flush();
        }
        let mut at = 0;
        for found in matches {
            self.write_literals(&mut writer, &block[at..][..found.literals as usize]);
            writer.add_symbol(Symbol::of_length(found.length), &self.literals);
            writer.add_symbol(Symbol::of_distance(found.distance), &self.distances);
            writer.flush();
            at += found.literals as usize + usize::from(found.length);
        }
        self.write_literals(&mut writer, &block[at..]);
        writer.add_code(self.literals[END_OF_BLOCK]);
        writer.flush();
        writer
    }

    #[inline(always)]
    fn write_literals(&self, writer: &mut Writer<'_>, bytes: &[u8]) {
        let (fours, rest) = bytes.as_chunks::<4>();
        for four in fours {
            four.iter().for_each(|&byte| writer.add_code(self.literals[usize::from(byte)]));
            writer.flush();
        }
        rest.iter().for_each(|&byte| writer.add_code(self.literals[usize::from(byte)]));
        writer.flush();
    }
}

/// Codes a list of code lengths. Only runs of zeros are shortened.
fn header_of(lengths: &[u8]) -> Vec<Symbol> {
    let mut symbols = Vec::with_capacity(lengths.len());
    for run in lengths.chunk_by(|one, next| (*one, *next) == (0, 0)).flat_map(|run| run.chunks(138)) {
        match run.len() {
            zeros @ 11.. => symbols.push(Symbol::new(18, zeros - 11, 7)),
            zeros @ 3.. => symbols.push(Symbol::new(17, zeros - 3, 3)),
            _ => symbols.extend(run.iter().map(|&length| Symbol::new(length.into(), 0, 0))),
        }
    }
    symbols
}

/// Packs bits into bytes, lowest first. Up to 56 bits may be added between two flushes.
struct Writer<'a> {
    bytes: &'a mut [u8],
    length: usize,
    /// The bits that are not part of a whole byte yet, and their number.
    waiting: u64,
    count: u32,
}

impl Writer<'_> {
    fn add(&mut self, value: u32, bits: u32) {
        self.waiting |= u64::from(value) << self.count;
        self.count += bits;
    }

    fn add_code(&mut self, code: Code) {
        self.add(code.bits.into(), code.length.into());
    }

    fn add_symbol(&mut self, symbol: Symbol, codes: &[Code]) {
        self.add_code(codes[symbol.index]);
        self.add(symbol.extra, symbol.extra_bits);
    }

    fn flush(&mut self) {
        self.bytes[self.length..self.length + 8].copy_from_slice(&self.waiting.to_le_bytes());
        self.length += self.count as usize / 8;
        self.waiting >>= self.count / 8 * 8;
        self.count %= 8;
    }

    /// Writes a stored block, which ends on a byte boundary.
    fn store(&mut self, bytes: &[u8]) {
        self.count = (self.count + 3).next_multiple_of(8);
        self.add(bytes.len() as u32, 16);
        self.add(u32::from(!(bytes.len() as u16)), 16);
        self.flush();
        self.bytes[self.length..][..bytes.len()].copy_from_slice(bytes);
        self.length += bytes.len();
    }

    /// Describes the start of a block at the present position, which must follow a flush.
    fn mark(&self, output: usize) -> Mark {
        let landmark = Landmark::Block { bits: ((8 - self.count) % 8) as u8 };
        Mark { input: self.length + usize::from(self.count > 0), output, landmark }
    }
}
