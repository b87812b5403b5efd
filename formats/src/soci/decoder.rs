//! The serial pass, which inflates a gzip stream of one or more members with zlib and records where each block starts.
//! It can skip blocks that helper threads have inflated. zlib may therefore not see a whole member, so the decoder
//! passes each trailer on for a later stage to check.

use bytes::Bytes;

use super::{
    buffers::Buffers,
    inflate::{Inflater, Stop},
    window::{WINDOW, Window},
};

/// The size of an output buffer. It is small enough to still be in the processor's cache when the next thread hashes
/// it.
const OUTPUT: usize = 512 << 10;
/// The most marks in one stretch. The output size alone does not limit them, because a block can be ten bits long and
/// produce no output.
pub const MAX_MARKS: usize = 4096;
const TRAILER: usize = 8;

/// A stretch of the compressed stream, together with the output that it inflates to.
pub struct Inflated {
    pub input: Bytes,
    pub output: Bytes,
    pub marks: Vec<Mark>,
    pub ends_in_damage: bool,
}

/// A landmark, with its offsets in the input and the output of a stretch.
pub struct Mark {
    pub input: usize,
    pub output: usize,
    pub landmark: Landmark,
}

pub enum Landmark {
    /// A block starts here. Its first `bits` bits are in the previous byte.
    Block { bits: u8 },
    /// A member's trailer ends here. It states this CRC and size for the member's output.
    EndOfMember { crc: u32, size: u32 },
}

enum Section {
    Header,
    Blocks,
    Trailer(Vec<u8>),
    Damage,
}

pub struct Decoder {
    zlib: Inflater,
    section: Section,
    consumed: u64,
    /// The bit position of the block boundary at which the decoder stands. It is `None` once input beyond the boundary
    /// has been consumed.
    boundary: Option<u64>,
    window: Window,
    produced_by_member: u64,
    outputs: Buffers<u8>,
}

impl Decoder {
    pub fn new() -> Self {
        let (zlib, window, outputs) = (Inflater::new(), Window::new(), Buffers::new());
        Self { zlib, section: Section::Header, consumed: 0, boundary: None, window, produced_by_member: 0, outputs }
    }

    /// Starts at a block boundary inside a member. The block begins in the top `bits` bits of `last_byte`.
    pub fn resume(consumed: u64, window: &[u8], bits: u8, last_byte: u8) -> Self {
        let mut decoder = Self { section: Section::Blocks, consumed, ..Self::new() };
        decoder.zlib.expect_blocks(window, bits, last_byte);
        decoder
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    pub fn is_damaged(&self) -> bool {
        matches!(self.section, Section::Damage)
    }

    /// Inflates some of `input`, but does not pass a block boundary at or after the bit position `until`. Returns
    /// `None` once the decoder is at such a boundary, or has produced all the output that the input so far allows.
    pub fn next(&mut self, input: &mut Bytes, until: u64) -> Option<Inflated> {
        let has_arrived = |decoder: &Self| decoder.boundary.is_some_and(|bit| bit >= until);
        if self.is_damaged() || has_arrived(self) {
            return None;
        }
        let (mut output, mut marks) = (self.outputs.lease(), Vec::new());
        if output.is_empty() {
            *output = vec![0; OUTPUT];
        }
        let (mut consumed, mut produced) = (0, 0);
        while produced < OUTPUT && marks.len() < MAX_MARKS && !self.is_damaged() && !has_arrived(self) {
            let (read, written, landmark) = self.step(&input[consumed..], &mut output[produced..]);
            (consumed, produced) = (consumed + read, produced + written);
            match landmark {
                Some(landmark) => marks.push(Mark { input: consumed, output: produced, landmark }),
                None if consumed == input.len() => break,
                None => {}
            }
        }
        let output = Bytes::from_owner(output).slice(..produced);
        self.window.push(&output);
        let ends_in_damage = self.is_damaged();
        (consumed + produced + marks.len() > 0 || ends_in_damage).then(|| Inflated {
            input: input.split_to(consumed),
            output,
            marks,
            ends_in_damage,
        })
    }

    /// Returns the numbers of bytes consumed and produced, and the landmark at which the step stopped, if any.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> (usize, usize, Option<Landmark>) {
        if let Section::Trailer(gathered) = &mut self.section {
            let consumed = input.len().min(TRAILER - gathered.len());
            gathered.extend_from_slice(&input[..consumed]);
            self.consumed += consumed as u64;
            let Ok(trailer) = gathered[..].try_into().map(u64::from_le_bytes) else { return (consumed, 0, None) };
            self.zlib.expect_header();
            (self.section, self.produced_by_member) = (Section::Header, 0);
            return (consumed, 0, Some(Landmark::EndOfMember { crc: trailer as u32, size: (trailer >> 32) as u32 }));
        }
        let step = self.zlib.step(input, output);
        self.consumed += step.consumed as u64;
        self.produced_by_member += step.produced as u64;
        self.boundary = self.boundary.filter(|_| step.consumed == 0 && matches!(step.stop, Stop::Elsewhere));
        match step.stop {
            Stop::BeforeBlock { bits } => {
                if matches!(self.section, Section::Header) {
                    self.zlib.expect_blocks(&[], 0, 0);
                    self.section = Section::Blocks;
                }
                self.boundary = Some(8 * self.consumed - u64::from(bits));
                return (step.consumed, step.produced, Some(Landmark::Block { bits }));
            }
            Stop::AfterFinalBlock => self.section = Section::Trailer(Vec::with_capacity(TRAILER)),
            Stop::Damaged => self.section = Section::Damage,
            Stop::Elsewhere => {}
        }
        (step.consumed, step.produced, None)
    }

    /// Returns the bit position of the block boundary at which the decoder stands, and the window at that point.
    /// Returns `None` within a member's first 32 KiB of output. There a match could reach back before the start of the
    /// member, which only zlib would detect.
    pub fn boundary(&self) -> Option<(u64, &[u8])> {
        self.boundary.filter(|_| self.produced_by_member >= WINDOW as u64).map(|bit| (bit, self.window.bytes()))
    }

    /// Skips over `input`, from [`Decoder::boundary`] to a later boundary of the same member at the bit position `to`.
    /// `window` is the window at the new boundary.
    pub fn skip(&mut self, input: &[u8], to: u64, window: &[u8]) {
        self.consumed += input.len() as u64;
        self.boundary = Some(to);
        self.window.push(window);
        self.zlib.expect_blocks(window, (8 * self.consumed - to) as u8, input.last().copied().unwrap_or(0));
    }
}
