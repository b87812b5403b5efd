//! Reads the bits of a deflate stream, least significant first. The reader cannot reach the last few bytes of the
//! input, so a guess stops before them.

#[derive(Clone, Copy)]
pub struct Bits<'a> {
    input: &'a [u8],
    /// The remaining input, starting at the first byte that is not included in `count`.
    rest: &'a [u8],
    buffer: u64,
    /// The number of unread bits in `buffer`. Only the low six bits are meaningful, so that a whole table entry can be
    /// subtracted without masking.
    count: u32,
}

impl<'a> Bits<'a> {
    pub fn new(input: &'a [u8], bit: usize) -> Self {
        let (rest, used) = (&input[bit.div_ceil(8)..], (bit % 8) as u32);
        let buffer = if used == 0 { 0 } else { input[bit / 8] >> used };
        Self { input, rest, buffer: buffer.into(), count: (8 - used) % 8 }
    }

    #[inline(always)]
    pub fn position(&self) -> usize {
        8 * (self.input.len() - self.rest.len()) - (self.count % 64) as usize
    }

    /// Refills the buffer. Afterwards 56 bits can be consumed, and all 64 bits from [`Bits::peek`] are valid stream
    /// bits.
    #[inline(always)]
    pub fn refill(&mut self) -> Option<()> {
        let word = u64::from_le_bytes(*self.rest.first_chunk()?);
        self.buffer |= word.wrapping_shl(self.count);
        self.rest = &self.rest[(!self.count as usize >> 3) & 7..];
        self.count |= 56;
        Some(())
    }

    #[inline(always)]
    pub fn peek(&self) -> u64 {
        self.buffer
    }

    /// Only the low six bits of `count` matter.
    #[inline(always)]
    pub fn consume(&mut self, count: u32) {
        self.buffer = self.buffer.wrapping_shr(count);
        self.count = self.count.wrapping_sub(count);
    }

    /// Reads and consumes `count` bits, which must be at most 32.
    #[inline]
    pub fn take(&mut self, count: u32) -> Option<u32> {
        self.refill()?;
        let value = self.buffer & ((1 << count) - 1);
        self.consume(count);
        Some(value as u32)
    }

    /// Skips to the next byte boundary, then reads `count` bytes.
    pub fn take_bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        let start = self.position().div_ceil(8);
        let bytes = self.input.get(start..start + count)?;
        *self = Self::new(self.input, 8 * (start + count));
        Some(bytes)
    }
}
