//! Decides how long the next segment is, and when guessing is not worth its CPU time.

/// So many fruitless segments in a row start a rest, which doubles with each further one.
const PATIENCE: u32 = 3;
/// The longest rest is 64 segments, so a stream that defeats guessing wastes a guess on a sixty-fourth of it.
const MAX_DOUBLINGS: u32 = 6;

/// In bytes.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// The start of a layer that is left to the serial pass.
    pub lead: u64,
    /// The longest segment. The shortest is an eighth of it.
    pub segment: usize,
    /// How far a segment's last block may reach into the next.
    pub overlap: usize,
    /// The most that one guess yields.
    pub output: usize,
}

impl Sizes {
    /// So small that a few KiB take every path.
    #[cfg(fuzzing)]
    pub const DEFAULT: Self = Self { lead: 0, segment: 1 << 10, overlap: 1 << 10, output: 64 << 10 };
    #[cfg(not(fuzzing))]
    pub const DEFAULT: Self = Self {
        // The serial pass takes 4 MiB in 25 ms. Without optimisation, our decoder is far slower than zlib.
        lead: if cfg!(debug_assertions) { 256 << 20 } else { 4 << 20 },
        // The search for a first block covers about 15 KiB, which should be a small share.
        segment: 512 << 10,
        // Twice the largest block that zlib and Go usually write.
        overlap: 128 << 10,
        // What keeps a build with two threads within 40 MiB.
        output: 1792 << 10,
    };
}

pub struct Pace {
    sizes: Sizes,
    segment: usize,
    misses: u32,
    serial_until: u64,
}

impl Pace {
    pub fn new(sizes: Sizes) -> Self {
        Self { sizes, segment: sizes.segment / 2, misses: 0, serial_until: sizes.lead }
    }

    pub fn segment(&self) -> usize {
        self.segment
    }

    pub fn serial_until(&self) -> u64 {
        self.serial_until
    }

    /// Whether to try one segment at a time.
    pub fn is_probing(&self) -> bool {
        self.misses >= PATIENCE
    }

    /// Aims at half of a guess's room, since zlib must do what does not fit. Shrinks at once, and grows slowly.
    pub fn observe(&mut self, input: usize, output: usize) {
        let fitting = input as u64 * (self.sizes.output as u64 / 2) / output.max(1) as u64;
        let longest = self.sizes.segment.min(self.segment + self.segment / 4);
        self.segment = fitting.clamp(self.sizes.segment as u64 / 8, longest as u64) as usize;
    }

    /// A guess has `spared` the serial pass this much Huffman-coded input, of a segment of this `length`.
    /// Stored blocks do not count, as zlib copies them faster than a helper does.
    pub fn judge(&mut self, spared: usize, length: usize, received: u64) {
        if spared >= length / 4 {
            self.misses = 0;
        } else if received > self.serial_until {
            self.misses = self.misses.saturating_add(1);
            if let Some(doublings) = self.misses.checked_sub(PATIENCE) {
                self.serial_until = received + ((self.sizes.segment as u64) << doublings.min(MAX_DOUBLINGS));
            }
        }
    }
}
