//! Inflates one gzip stream on several threads, following the method of Knespel and Brunst's rapidgzip.
//!
//! The input is cut into segments. For each segment, a helper thread guesses where the first block starts and inflates
//! from there, using placeholders for the window that it does not have. The caller's thread takes the segments in
//! order. If the serial pass arrives exactly at the start of a guess, it skips to the end of the guess and hands the
//! window to a helper, which fills in the placeholders. zlib inflates everything else: gaps, wrong guesses, headers,
//! final blocks and damaged data. So a guess affects only the speed, never the result.
//!
//! Memory use is bounded for any stream. With `n` threads, there are `n + 3` symbol buffers of 3.6 MiB and `n + 6`
//! segments of 640 KiB. The later stages hold at most seven output buffers, each of 1.75 MiB, or of 0.5 MiB if it comes
//! from the serial pass. The total is 39 MiB for two threads, plus 4.2 MiB for each further thread.

mod pace;

use std::{collections::VecDeque, mem, ops::ControlFlow};

use bytes::Bytes;

use self::pace::Pace;
pub use self::pace::Sizes;
use super::{
    CpuUsage,
    buffers::{Buffers, Loan},
    decoder::{Decoder, Inflated, Landmark, Mark},
    guess::{Guess, Palette},
    pool::{Pool, PoolTurn, Promise},
    window::WINDOW,
};

/// More threads than this would only wait for the output to be hashed. Hashing takes a third as long as inflating, or
/// less for dense data.
const MAX_THREADS: usize = 8;
const NO_BOUNDARY: u64 = u64::MAX;

/// Receives the stretches in stream order, and returns `Break` if it wants no more.
pub type Sink<'a> = &'a dyn Fn(Promise<Inflated>) -> ControlFlow<()>;

type Attempt = (Option<Guess>, Loan<u16>);

pub struct Parallel {
    decoder: Decoder,
    /// Segments that the decoder has yet to pass.
    ahead: VecDeque<(Segment, Promise<Attempt>)>,
    /// The input that follows those segments. `offset` is its position in the stream.
    gathered: Loan<u8>,
    offset: u64,
    threads: usize,
    sizes: Sizes,
    pace: Pace,
    segments: Buffers<u8>,
    symbols: Buffers<u16>,
    outputs: Buffers<u8>,
    pool: Pool,
    usage: CpuUsage,
}

struct Segment {
    offset: u64,
    /// The segment's own `length` bytes, followed by an overlap with the next segment so that its last block can end.
    bytes: Bytes,
    length: usize,
}

impl Parallel {
    pub fn new(sizes: Sizes, usage: CpuUsage) -> Self {
        let mut segments = Buffers::new();
        Self {
            decoder: Decoder::new(),
            ahead: VecDeque::new(),
            gathered: segments.lease(),
            offset: 0,
            threads: 1,
            sizes,
            pace: Pace::new(sizes),
            segments,
            symbols: Buffers::new(),
            outputs: Buffers::new(),
            pool: Pool::new(usage.helpers.clone()),
            usage,
        }
    }

    pub fn push(&mut self, mut input: Bytes, threads: usize, sink: Sink) -> ControlFlow<()> {
        self.threads = threads.clamp(1, MAX_THREADS);
        self.limit_ahead(sink)?;
        while !input.is_empty() {
            let received = self.offset + self.gathered.len() as u64;
            let serial = if self.threads == 1 { u64::MAX } else { self.pace.serial_until().saturating_sub(received) };
            if serial > 0 {
                self.catch_up(sink)?;
                if self.threads == 1 {
                    self.release();
                }
                let piece = input.split_to(serial.min(input.len() as u64) as usize);
                self.offset += piece.len() as u64;
                self.inflate(piece, received, NO_BOUNDARY, sink)?;
                continue;
            }
            let wanted = self.pace.segment() + self.sizes.overlap;
            let missing = wanted.saturating_sub(self.gathered.len());
            let unused = (self.sizes.segment + self.sizes.overlap) - self.gathered.len();
            self.gathered.reserve_exact(unused);
            self.gathered.extend_from_slice(&input.split_to(missing.min(input.len())));
            if self.gathered.len() >= wanted {
                self.launch();
                self.limit_ahead(sink)?;
            }
        }
        ControlFlow::Continue(())
    }

    pub fn finish(mut self, sink: Sink) {
        let _ = self.catch_up(sink);
    }

    /// Makes room for one more segment. Without this, `launch` could wait for a buffer that only this thread can free.
    fn limit_ahead(&mut self, sink: Sink) -> ControlFlow<()> {
        // Allow two more segments than there are helpers, so that no helper is idle while the oldest guess is
        // unfinished.
        while self.ahead.len() >= if self.pace.is_cautious() { 1 } else { self.threads + 2 } {
            self.settle(sink)?;
        }
        ControlFlow::Continue(())
    }

    fn release(&mut self) {
        self.segments.shrink();
        self.symbols.shrink();
        self.outputs.shrink();
    }

    fn take_gathered(&mut self) -> Bytes {
        let gathered = mem::replace(&mut self.gathered, self.segments.lease());
        self.gathered.clear();
        Bytes::from_owner(gathered)
    }

    /// Advances the decoder to the end of the input received so far.
    fn catch_up(&mut self, sink: Sink) -> ControlFlow<()> {
        while !self.ahead.is_empty() {
            self.settle(sink)?;
        }
        if self.gathered.is_empty() {
            return ControlFlow::Continue(());
        }
        let (offset, rest) = (self.offset, self.take_gathered());
        self.offset += rest.len() as u64;
        self.inflate(rest, offset, NO_BOUNDARY, sink)
    }

    fn launch(&mut self) {
        let bytes = self.take_gathered();
        let (length, room) = (bytes.len() - self.sizes.overlap, self.sizes.output);
        self.gathered.extend_from_slice(&bytes[length..]);
        let (input, mut symbols) = (bytes.clone(), self.symbols.lease_one_of(self.threads + 3));
        let work = move || (Guess::make(&input, length, &mut symbols, room), symbols);
        let guess = self.pool.run(self.threads, PoolTurn::Last, work);
        self.ahead.push_back((Segment { offset: self.offset, bytes, length }, guess));
        self.offset += length as u64;
        self.usage.guessed.add(length as u64);
    }

    /// Advances the decoder past the oldest segment, using the segment's guess if it proves correct.
    fn settle(&mut self, sink: Sink) -> ControlFlow<()> {
        let Some((segment, guess)) = self.ahead.pop_front() else { return ControlFlow::Continue(()) };
        let mut spared = 0;
        if let (Some(guess), symbols) = guess.wait() {
            let starts = [guess.starts.start(), guess.starts.end()].map(|&bit| 8 * segment.offset + bit as u64);
            self.inflate(segment.bytes.slice(..guess.starts.end().div_ceil(8)), segment.offset, starts[0], sink)?;
            if let Some((bit, window)) = self.decoder.boundary()
                && (starts[0]..=starts[1]).contains(&bit)
            {
                spared = guess.coded;
                let palette = Palette::new(window);
                sink(self.adopt(&segment, guess, symbols, palette))?;
            }
        }
        self.pace.judge(spared, segment.length, self.offset + self.gathered.len() as u64);
        self.inflate(segment.bytes.slice(..segment.length), segment.offset, NO_BOUNDARY, sink)
    }

    fn adopt(&mut self, segment: &Segment, guess: Guess, symbols: Loan<u16>, palette: Palette) -> Promise<Inflated> {
        let (from, end) = ((self.decoder.consumed() - segment.offset) as usize, guess.end());
        let input = segment.bytes.slice(from..end.bit.div_ceil(8));
        let (mut output, room) = (self.outputs.lease(), self.sizes.output);
        let mut window = Vec::with_capacity(WINDOW);
        palette.paint(&symbols[end.output..][..WINDOW], &mut window);
        self.decoder.skip(&input, 8 * segment.offset + end.bit as u64, &window);
        self.pace.observe(input.len(), end.output);
        self.usage.confirmed.add(input.len() as u64);
        self.pool.run(self.threads, PoolTurn::Next, move || {
            let marks = guess.boundaries.iter().map(|boundary| Mark {
                input: boundary.bit.div_ceil(8) - from,
                output: boundary.output,
                landmark: Landmark::Block { bits: (boundary.bit.wrapping_neg() % 8) as u8 },
            });
            output.clear();
            output.reserve_exact(room.max(end.output));
            palette.paint(&symbols[WINDOW..][..end.output], &mut output);
            Inflated { input, output: Bytes::from_owner(output), marks: marks.collect(), ends_in_damage: false }
        })
    }

    /// Runs the serial pass over the bytes of `input` that the decoder has not consumed yet. `input` starts at `offset`
    /// in the stream.
    fn inflate(&mut self, input: Bytes, offset: u64, until: u64, sink: Sink) -> ControlFlow<()> {
        // The decoder is behind `offset` only if an earlier call returned `Break`.
        let Some(seen) = self.decoder.consumed().checked_sub(offset) else { return ControlFlow::Break(()) };
        if seen < input.len() as u64 {
            let mut input = input.slice(seen as usize..);
            while let Some(stretch) = self.decoder.next(&mut input, until) {
                sink(Promise::Kept(stretch))?;
            }
        }
        if self.decoder.is_damaged() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
