//! The layout of FUSE's messages, in version 7.31 of the protocol. Numbers are in the host's byte order.

use std::ops::Range;

pub mod op {
    pub const LOOKUP: u32 = 1;
    pub const FORGET: u32 = 2;
    pub const GETATTR: u32 = 3;
    pub const READLINK: u32 = 5;
    pub const READ: u32 = 15;
    pub const STATFS: u32 = 17;
    pub const GETXATTR: u32 = 22;
    pub const LISTXATTR: u32 = 23;
    pub const INIT: u32 = 26;
    pub const INTERRUPT: u32 = 36;
    pub const IOCTL: u32 = 39;
    pub const BATCH_FORGET: u32 = 42;
    pub const READDIRPLUS: u32 = 44;
}

/// The length of a request's header.
const HEADER: usize = 40;

pub struct FuseRequest<'a>(pub &'a [u8]);

/// What a `READ` or a `READDIRPLUS` asks for.
#[derive(Clone, Copy)]
pub struct PendingRead {
    pub unique: u64,
    pub file: u32,
    pub offset: u64,
    pub size: u32,
    /// The reader's thread, or 0 if it is outside the agent's PID namespace.
    pub thread: u32,
}

impl PendingRead {
    pub fn within(&self, file_size: u64) -> Range<u64> {
        self.offset.min(file_size)..self.offset.saturating_add(self.size.into()).min(file_size)
    }
}

impl FuseRequest<'_> {
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        self.0.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
    }

    pub fn opcode(&self) -> u32 {
        u32::from_ne_bytes(self.field(4))
    }

    pub fn unique(&self) -> u64 {
        u64::from_ne_bytes(self.field(8))
    }

    /// The file's number in the tree. The kernel counts from 1.
    pub fn file(&self) -> u32 {
        u64::from_ne_bytes(self.field(16)).saturating_sub(1) as u32
    }

    /// The number at this offset in the request's body.
    pub fn argument(&self, at: usize) -> u32 {
        u32::from_ne_bytes(self.field(HEADER + at))
    }

    /// The name at this offset in the request's body.
    pub fn name(&self, at: usize) -> &[u8] {
        self.0.get(HEADER + at..).and_then(|rest| rest.split(|&byte| byte == 0).next()).unwrap_or_default()
    }

    pub fn read(&self) -> PendingRead {
        let (offset, thread) = (u64::from_ne_bytes(self.field(HEADER + 8)), u32::from_ne_bytes(self.field(32)));
        PendingRead { unique: self.unique(), file: self.file(), offset, size: self.argument(16), thread }
    }
}

/// The header of an answer, or of a notice if `unique` is 0.
pub fn header(body: usize, code: i32, unique: u64) -> Vec<u8> {
    [&(16 + body as u32).to_ne_bytes()[..], &code.to_ne_bytes(), &unique.to_ne_bytes()].concat()
}

/// Appends a structure whose wide fields come before its narrow ones, as they do in all that we send.
pub fn put(message: &mut Vec<u8>, wide: &[u64], narrow: &[u32]) {
    message.extend(wide.iter().flat_map(|field| field.to_ne_bytes()));
    message.extend(narrow.iter().flat_map(|field| field.to_ne_bytes()));
}
