//! Decides how long the next segment is, and when guessing is not worth its CPU time.

/// After this many unhelpful guesses in a row, guessing pauses. Each further unhelpful guess doubles the pause.
const PATIENCE: u32 = 3;
/// The longest pause is 64 segments, so on a stream where guessing never helps, only a sixty-fourth is guessed in vain.
const MAX_DOUBLINGS: u32 = 6;

/// The sizes that tune parallel inflation, in bytes.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// How much of the start of a layer is left to the serial pass.
    pub lead: u64,
    /// The maximum length of a segment. The minimum is an eighth of this.
    pub segment: usize,
    /// How far a segment's last block may reach into the next.
    pub overlap: usize,
    /// The maximum output of one guess.
    pub output: usize,
}

impl Sizes {
    /// Under fuzzing, the sizes are so small that a few KiB of input reach every code path.
    #[cfg(fuzzing)]
    pub const DEFAULT: Self = Self { lead: 0, segment: 1 << 10, overlap: 1 << 10, output: 64 << 10 };
    #[cfg(not(fuzzing))]
    pub const DEFAULT: Self = Self {
        // The serial pass inflates 4 MiB in 25 ms, so smaller layers gain nothing from helpers.
        lead: 4 << 20,
        // The search for a first block covers about 15 KiB, which should be a small fraction of a segment.
        segment: 512 << 10,
        // This is twice the largest block that zlib and Go usually write.
        overlap: 128 << 10,
        // This keeps a build with two threads within 40 MiB.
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

    /// Whether so many guesses have failed that only one segment should be tried at a time.
    pub fn is_cautious(&self) -> bool {
        self.misses >= PATIENCE
    }

    /// Adjusts the segment length after `input` bytes inflated to `output` bytes. The aim is to fill half of a guess's
    /// output buffer, because zlib must inflate whatever does not fit. The length shrinks at once and grows slowly.
    pub fn observe(&mut self, input: usize, output: usize) {
        let fitting = input as u64 * (self.sizes.output as u64 / 2) / output.max(1) as u64;
        let longest = self.sizes.segment.min(self.segment + self.segment / 4);
        self.segment = fitting.clamp(self.sizes.segment as u64 / 8, longest as u64) as usize;
    }

    /// Records whether a guess helped, and pauses guessing after too many that did not. `spared` is how many bytes of
    /// Huffman-coded input the guess saved the serial pass, in a segment of `length` bytes. Stored blocks do not count,
    /// because zlib copies them faster than a helper does.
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
