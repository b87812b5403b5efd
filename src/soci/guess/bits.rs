//! Reads a deflate stream's bits, lowest first. It cannot read the input's last few bytes; a guess stops short.

#[derive(Clone, Copy)]
pub struct Bits<'a> {
    input: &'a [u8],
    /// The end of the input, from the first byte that `count` does not cover.
    rest: &'a [u8],
    buffer: u64,
    /// Only its low six bits count, so that a table's entry can be subtracted whole.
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

    /// After this, 56 bits can be consumed, and all 64 of [`Bits::peek`] are the stream's.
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

    /// Up to 32 bits.
    #[inline]
    pub fn take(&mut self, count: u32) -> Option<u32> {
        self.refill()?;
        let value = self.buffer & ((1 << count) - 1);
        self.consume(count);
        Some(value as u32)
    }

    /// Starts at the next whole byte.
    pub fn take_bytes(&mut self, count: usize) -> Option<&'a [u8]> {
        let start = self.position().div_ceil(8);
        let bytes = self.input.get(start..start + count)?;
        *self = Self::new(self.input, 8 * (start + count));
        Some(bytes)
    }
}
