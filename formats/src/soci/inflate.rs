//! Wraps zlib's inflate so that it stops at each block boundary. This uses the raw API, because the safe wrappers hide
//! the bit position of a boundary.
#![allow(unsafe_code)]

use libz_rs_sys as z;

/// Selects a 32 KiB window and a stream that starts with a gzip header.
const GZIP_WINDOW_BITS: i32 = 15 + 16;
/// Selects a 32 KiB window and raw deflate blocks with no header.
const RAW_WINDOW_BITS: i32 = -15;

pub struct Inflater(Box<z::z_stream>);

pub struct Step {
    pub consumed: usize,
    pub produced: usize,
    pub stop: Stop,
}

pub enum Stop {
    /// Another block follows. It starts in the top `bits` bits of the last byte consumed.
    BeforeBlock {
        bits: u8,
    },
    AfterFinalBlock,
    Damaged,
    Elsewhere,
}

// SAFETY: the stream owns its state, and its buffer pointers are only used within `step`.
unsafe impl Send for Inflater {}

impl Inflater {
    pub fn new() -> Self {
        let mut stream = Box::new(z::z_stream::default());
        // SAFETY: the stream is default-initialised, with the default allocator, and never moves.
        let status = unsafe {
            z::inflateInit2_(&mut *stream, GZIP_WINDOW_BITS, z::zlibVersion(), size_of::<z::z_stream>() as _)
        };
        assert_eq!(status, z::Z_OK, "zlib could not allocate its state");
        Self(stream)
    }

    pub fn expect_header(&mut self) {
        self.reset(GZIP_WINDOW_BITS);
    }

    /// Resets the stream to read raw deflate blocks. The first block starts in the top `bits` bits of `last_byte`, and
    /// matches may refer back into `window`.
    pub fn expect_blocks(&mut self, window: &[u8], bits: u8, last_byte: u8) {
        self.reset(RAW_WINDOW_BITS);
        // SAFETY: the stream is initialised.
        let primed = unsafe { z::inflatePrime(&mut *self.0, bits.into(), i32::from(last_byte) >> (8 - bits)) };
        // SAFETY: the stream is initialised, and the pointer is valid for the length beside it.
        let filled = unsafe { z::inflateSetDictionary(&mut *self.0, window.as_ptr(), window.len() as _) };
        assert_eq!([primed, filled], [z::Z_OK; 2], "a raw stream that was just reset takes both");
    }

    fn reset(&mut self, window_bits: i32) {
        // SAFETY: the stream is initialised.
        let status = unsafe { z::inflateReset2(&mut *self.0, window_bits) };
        assert_eq!(status, z::Z_OK, "zlib knows this window size");
    }

    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Step {
        let stream = &mut *self.0;
        let [offered, room] = [input.len(), output.len()].map(|length| u32::try_from(length).unwrap_or(u32::MAX));
        (stream.next_in, stream.avail_in) = (input.as_ptr(), offered);
        (stream.next_out, stream.avail_out) = (output.as_mut_ptr(), room);
        // SAFETY: the stream is initialised, and both pointers are valid for the lengths beside them.
        let status = unsafe { z::inflate(stream, z::Z_BLOCK) };
        let (at_boundary, after_final_block) = (stream.data_type & 128 != 0, stream.data_type & 64 != 0);
        let stop = match status {
            z::Z_STREAM_END => Stop::AfterFinalBlock,
            z::Z_OK | z::Z_BUF_ERROR if at_boundary && after_final_block => Stop::AfterFinalBlock,
            z::Z_OK | z::Z_BUF_ERROR if at_boundary => Stop::BeforeBlock { bits: (stream.data_type & 7) as u8 },
            z::Z_OK | z::Z_BUF_ERROR => Stop::Elsewhere,
            _ => Stop::Damaged,
        };
        Step { consumed: (offered - stream.avail_in) as usize, produced: (room - stream.avail_out) as usize, stop }
    }
}

impl Drop for Inflater {
    fn drop(&mut self) {
        // SAFETY: the stream is initialised, and is not used again.
        unsafe { z::inflateEnd(&mut *self.0) };
    }
}
