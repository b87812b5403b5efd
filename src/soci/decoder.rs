//! Inflates a gzip stream, of one member or several, and notes where its deflate blocks start.

use bytes::Bytes;

use super::inflate::{Inflater, Stop};

/// Small enough to be in the processor's cache still when the next thread hashes it.
const OUTPUT: usize = 512 << 10;
/// A block can be ten bits long and give no output.
const MAX_BOUNDARIES: usize = 1024;

/// A stretch of the stream, and what it inflates to.
pub struct Inflated {
    pub input: Bytes,
    pub output: Vec<u8>,
    pub boundaries: Vec<Boundary>,
    pub ends: Ends,
}

/// The start of a block: at these offsets in the stretch, less `bits` of the input.
pub struct Boundary {
    pub input: usize,
    pub output: usize,
    pub bits: u8,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ends {
    InMember,
    BetweenMembers,
    InDamage,
}

pub struct Decoder(Inflater);

impl Decoder {
    pub fn new() -> Self {
        Self(Inflater::new())
    }

    /// Consumes some of `input`. Output that is still held when the input runs out comes with the next
    /// stretch: at the latest with the member's trailer, which is not consumed before it.
    pub fn next(&mut self, input: &mut Bytes) -> Inflated {
        let room = OUTPUT.min(1024 * input.len());
        let (mut output, mut boundaries) = (vec![0; room], Vec::new());
        let (mut consumed, mut produced, mut ends) = (0, 0, Ends::InMember);
        while consumed < input.len() && produced < room && boundaries.len() < MAX_BOUNDARIES && ends != Ends::InDamage {
            let step = self.0.step(&input[consumed..], &mut output[produced..]);
            (consumed, produced) = (consumed + step.consumed, produced + step.produced);
            ends = match step.stop {
                Stop::BeforeBlock { bits } => {
                    boundaries.push(Boundary { input: consumed, output: produced, bits });
                    Ends::InMember
                }
                Stop::Elsewhere => Ends::InMember,
                Stop::EndOfMember => Ends::BetweenMembers,
                Stop::Damaged => Ends::InDamage,
            };
        }
        output.truncate(produced);
        Inflated { input: input.split_to(consumed), output, boundaries, ends }
    }
}
