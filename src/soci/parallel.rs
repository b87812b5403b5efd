//! Inflates one gzip stream on several threads, after Knespel and Brunst's rapidgzip.
//!
//! The input is cut into segments. For each, a helper guesses where its first block starts and inflates from
//! there, with placeholders for the window that it lacks. The caller's thread takes the segments in order. If
//! the serial pass stands exactly at a guess's start, it skips to the guess's end, and hands the window to a
//! helper that fills in the placeholders. All else, zlib inflates: gaps, wrong guesses, headers, final blocks
//! and damage. So a guess decides how fast the result comes, and never what it is.
//!
//! Memory with `n` threads, whatever the stream: `n + 3` buffers of 3.6 MiB for symbols and `n + 6` segments of
//! 640 KiB. The stages hold seven outputs at most, from buffers of 1.75 MiB or the serial pass's of 0.5 MiB.
//! That is 39 MiB for two threads, and 4.2 MiB for each further one.

mod pace;

use std::{collections::VecDeque, mem, ops::ControlFlow};

use bytes::Bytes;

use self::pace::Pace;
pub use self::pace::Sizes;
use super::{
    Usage,
    buffers::{Buffers, Lease},
    decoder::{Decoder, Inflated, Landmark, Mark},
    guess::{Guess, Palette},
    pool::{Pool, Promise, Turn},
    window::WINDOW,
};

/// Hashing the output takes a third of the time that inflating it does, or less for dense data. More would wait.
const MAX_THREADS: usize = 8;
const NO_BOUNDARY: u64 = u64::MAX;

/// Takes the stretches in order, and breaks if it wants no more.
pub type Sink<'a> = &'a dyn Fn(Promise<Inflated>) -> ControlFlow<()>;

type Attempt = (Option<Guess>, Lease<u16>);

pub struct Parallel {
    decoder: Decoder,
    /// Segments that the decoder has yet to pass.
    ahead: VecDeque<(Segment, Promise<Attempt>)>,
    /// The input after them, and its offset in the stream.
    gathered: Lease<u8>,
    offset: u64,
    threads: usize,
    sizes: Sizes,
    pace: Pace,
    segments: Buffers<u8>,
    symbols: Buffers<u16>,
    outputs: Buffers<u8>,
    pool: Pool,
    usage: Usage,
}

struct Segment {
    offset: u64,
    /// `length` of its own, then the start of what follows, where its last block ends.
    bytes: Bytes,
    length: usize,
}

impl Parallel {
    pub fn new(sizes: Sizes, usage: Usage) -> Self {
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

    /// Makes room for one more segment. Else a launch could wait for a buffer that only this thread can free.
    fn limit_ahead(&mut self, sink: Sink) -> ControlFlow<()> {
        // Two more than the helpers, so that none is idle while the oldest guess is unfinished.
        while self.ahead.len() >= if self.pace.is_probing() { 1 } else { self.threads + 2 } {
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

    /// Brings the decoder to the end of the input so far.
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
        let guess = self.pool.run(self.threads, Turn::Last, work);
        self.ahead.push_back((Segment { offset: self.offset, bytes, length }, guess));
        self.offset += length as u64;
        self.usage.guessed.add(length as u64);
    }

    /// Takes the decoder past the oldest segment.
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

    fn adopt(&mut self, segment: &Segment, guess: Guess, symbols: Lease<u16>, palette: Palette) -> Promise<Inflated> {
        let (from, end) = ((self.decoder.consumed() - segment.offset) as usize, guess.end());
        let input = segment.bytes.slice(from..end.bit.div_ceil(8));
        let (mut output, room) = (self.outputs.lease(), self.sizes.output);
        let mut window = Vec::with_capacity(WINDOW);
        palette.paint(&symbols[end.output..][..WINDOW], &mut window);
        self.decoder.skip(&input, 8 * segment.offset + end.bit as u64, &window);
        self.pace.observe(input.len(), end.output);
        self.usage.confirmed.add(input.len() as u64);
        self.pool.run(self.threads, Turn::Next, move || {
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

    /// The serial pass over whatever it has not seen of `input`, which lies at `offset` in the stream.
    fn inflate(&mut self, input: Bytes, offset: u64, until: u64, sink: Sink) -> ControlFlow<()> {
        // The decoder falls behind only if an earlier call broke off.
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
