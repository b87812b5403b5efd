//! zlib's inflate, stopping at each block boundary. The safe wrappers hide the bit position there.
#![allow(unsafe_code)]

use libz_rs_sys as z;

/// A 32 KiB window, with a gzip header and trailer.
const GZIP_WINDOW_BITS: i32 = 15 + 16;

pub struct Inflater(Box<z::z_stream>);

pub struct Step {
    pub consumed: usize,
    pub produced: usize,
    pub stop: Stop,
}

pub enum Stop {
    /// Another block follows; it starts with this many bits of the last byte consumed.
    BeforeBlock {
        bits: u8,
    },
    EndOfMember,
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

    /// After the end of a member, the next step expects another gzip header.
    pub fn step(&mut self, input: &[u8], output: &mut [u8]) -> Step {
        let stream = &mut *self.0;
        let [offered, room] = [input.len(), output.len()].map(|length| u32::try_from(length).unwrap_or(u32::MAX));
        (stream.next_in, stream.avail_in) = (input.as_ptr(), offered);
        (stream.next_out, stream.avail_out) = (output.as_mut_ptr(), room);
        // SAFETY: the stream is initialised, and both pointers are valid for the lengths beside them.
        let status = unsafe { z::inflate(stream, z::Z_BLOCK) };
        let (at_boundary, after_final_block) = (stream.data_type & 128 != 0, stream.data_type & 64 != 0);
        let stop = match status {
            z::Z_STREAM_END => {
                // SAFETY: the stream is initialised.
                unsafe { z::inflateReset(stream) };
                Stop::EndOfMember
            }
            z::Z_OK | z::Z_BUF_ERROR if at_boundary && !after_final_block => {
                Stop::BeforeBlock { bits: (stream.data_type & 7) as u8 }
            }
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
