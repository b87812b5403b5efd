//! The serial pass: zlib inflates a gzip stream, of one member or several, and we note where its blocks start.
//! It can skip blocks that were inflated elsewhere. So zlib may not see all of a member, and the trailer is
//! passed on to be checked.

use bytes::Bytes;

use super::{
    buffers::Buffers,
    inflate::{Inflater, Stop},
    window::{WINDOW, Window},
};

/// Small enough to be in the processor's cache still when the next thread hashes it.
const OUTPUT: usize = 512 << 10;
/// A block can be ten bits long and give no output.
pub const MAX_MARKS: usize = 4096;
const TRAILER: usize = 8;

/// A stretch of the stream, and what it inflates to.
pub struct Inflated {
    pub input: Bytes,
    pub output: Bytes,
    pub marks: Vec<Mark>,
    pub ends_in_damage: bool,
}

/// What lies at these offsets in a stretch.
pub struct Mark {
    pub input: usize,
    pub output: usize,
    pub landmark: Landmark,
}

pub enum Landmark {
    /// A block starts, with this many bits of the byte before.
    Block { bits: u8 },
    /// A trailer ends, which claims this of its member's output.
    EndOfMember { crc: u32, size: u32 },
}

enum Part {
    Header,
    Blocks,
    Trailer(Vec<u8>),
    Damage,
}

pub struct Decoder {
    zlib: Inflater,
    part: Part,
    consumed: u64,
    /// The bit at which a block starts, while nothing beyond it has been consumed.
    boundary: Option<u64>,
    window: Window,
    produced_by_member: u64,
    outputs: Buffers<u8>,
}

impl Decoder {
    pub fn new() -> Self {
        let (zlib, window, outputs) = (Inflater::new(), Window::new(), Buffers::new());
        Self { zlib, part: Part::Header, consumed: 0, boundary: None, window, produced_by_member: 0, outputs }
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    pub fn is_damaged(&self) -> bool {
        matches!(self.part, Part::Damage)
    }

    /// Consumes some of `input`, but does not pass a block boundary at or after the bit `until`.
    /// Returns nothing once it is there, or has given all the output that the input so far allows.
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

    /// Returns the bytes consumed and produced, and what it stopped at.
    fn step(&mut self, input: &[u8], output: &mut [u8]) -> (usize, usize, Option<Landmark>) {
        if let Part::Trailer(gathered) = &mut self.part {
            let consumed = input.len().min(TRAILER - gathered.len());
            gathered.extend_from_slice(&input[..consumed]);
            self.consumed += consumed as u64;
            let Ok(trailer) = gathered[..].try_into().map(u64::from_le_bytes) else { return (consumed, 0, None) };
            self.zlib.expect_header();
            (self.part, self.produced_by_member) = (Part::Header, 0);
            return (consumed, 0, Some(Landmark::EndOfMember { crc: trailer as u32, size: (trailer >> 32) as u32 }));
        }
        let step = self.zlib.step(input, output);
        self.consumed += step.consumed as u64;
        self.produced_by_member += step.produced as u64;
        self.boundary = self.boundary.filter(|_| step.consumed == 0 && matches!(step.stop, Stop::Elsewhere));
        match step.stop {
            Stop::BeforeBlock { bits } => {
                if matches!(self.part, Part::Header) {
                    self.zlib.expect_blocks(&[], 0, 0);
                    self.part = Part::Blocks;
                }
                self.boundary = Some(8 * self.consumed - u64::from(bits));
                return (step.consumed, step.produced, Some(Landmark::Block { bits }));
            }
            Stop::AfterFinalBlock => self.part = Part::Trailer(Vec::with_capacity(TRAILER)),
            Stop::Damaged => self.part = Part::Damage,
            Stop::Elsewhere => {}
        }
        (step.consumed, step.produced, None)
    }

    /// The bit of the boundary that it stands at, and the window there. Nothing in a member's first 32 KiB,
    /// where a match can reach too far back: zlib must judge that.
    pub fn boundary(&self) -> Option<(u64, &[u8])> {
        self.boundary.filter(|_| self.produced_by_member >= WINDOW as u64).map(|bit| (bit, self.window.bytes()))
    }

    /// Goes from [`Decoder::boundary`] to a later one of the same member, at the bit `to`, over this `input`.
    pub fn skip(&mut self, input: &[u8], to: u64, window: &[u8]) {
        self.consumed += input.len() as u64;
        self.boundary = Some(to);
        self.window.push(window);
        self.zlib.expect_blocks(window, (8 * self.consumed - to) as u8, input.last().copied().unwrap_or(0));
    }
}
