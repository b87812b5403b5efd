//! Cuts a gzip stream into spans that can be inflated on their own, where the reference builder does:
//! after the first header, then at the first block boundary more than a span size further on.

use bytes::{BufMut, Bytes};

use super::{
    Unindexable,
    inflate::{Inflater, Stop},
    ztoc::{Compression, MAX_ZTOC, Spans, Table},
};
use crate::oci::{Digest, Hasher};

const WINDOW: usize = 32 << 10;
/// With the window, it stays in a core's L2 cache between inflating and hashing.
const OUTPUT: usize = 256 << 10;
const CHECKPOINT: usize = 8 + 8 + 1 + WINDOW;

pub struct GzipSpans {
    span_size: u64,
    inflater: Inflater,
    /// At least a window of earlier output, zeros at first, up to `filled`.
    output: Box<[u8]>,
    filled: usize,
    consumed: u64,
    produced: u64,
    last_byte: u8,
    between_members: bool,
    /// Where the open span starts in the output, and the digest of its input so far.
    span: Option<(u64, Hasher)>,
    digests: Vec<Digest>,
    checkpoints: Vec<Bytes>,
}

impl GzipSpans {
    pub fn new(span_size: u64) -> Self {
        Self {
            span_size,
            inflater: Inflater::new(),
            output: vec![0; WINDOW + OUTPUT].into(),
            filled: WINDOW,
            consumed: 0,
            produced: 0,
            last_byte: 0,
            between_members: false,
            span: None,
            digests: Vec::new(),
            checkpoints: Vec::new(),
        }
    }

    pub fn push(&mut self, mut input: &[u8], table: &mut Table) -> Result<(), Unindexable> {
        // Output that inflate still holds when the input runs out comes with the next piece: at the
        // latest with the member's trailer, which is not consumed before it.
        while !input.is_empty() {
            if self.filled == self.output.len() {
                self.output.copy_within(OUTPUT.., 0);
                self.filled = WINDOW;
            }
            let step = self.inflater.step(input, &mut self.output[self.filled..]);
            let used = input.split_off(..step.consumed).unwrap_or_default();
            if let Some((_, hasher)) = &mut self.span {
                hasher.update(used);
            }
            self.last_byte = used.last().copied().unwrap_or(self.last_byte);
            self.consumed += used.len() as u64;
            table.push(&self.output[self.filled..][..step.produced])?;
            self.filled += step.produced;
            self.produced += step.produced as u64;
            self.between_members = matches!(step.stop, Stop::EndOfMember);
            match step.stop {
                Stop::BeforeBlock { bits } if self.span_is_full(table) => self.start_span(bits)?,
                Stop::Damaged => return Err(Unindexable::Gzip(self.consumed)),
                _ => {}
            }
        }
        Ok(())
    }

    /// The client ends the last span where the archive ends, so none may start in padding beyond that.
    fn span_is_full(&self, table: &Table) -> bool {
        self.span.as_ref().is_none_or(|(start, _)| self.produced - start > self.span_size)
            && self.produced <= table.archive_size()
    }

    fn start_span(&mut self, bits: u8) -> Result<(), Unindexable> {
        if self.checkpoints.len() * CHECKPOINT > MAX_ZTOC {
            return Err(Unindexable::TooLarge);
        }
        let mut hasher = Hasher::sha256();
        if bits != 0 {
            hasher.update(&[self.last_byte]);
        }
        self.digests.extend(self.span.replace((self.produced, hasher)).map(|(_, closed)| closed.finish()));
        let mut checkpoint = Vec::with_capacity(CHECKPOINT);
        checkpoint.put_u64_le(self.consumed);
        checkpoint.put_u64_le(self.produced);
        checkpoint.put_u8(bits);
        checkpoint.put_slice(&self.output[self.filled - WINDOW..self.filled]);
        self.checkpoints.push(checkpoint.into());
        Ok(())
    }

    pub fn finish(mut self) -> Result<Spans, Unindexable> {
        let (Some((_, last)), true) = (self.span, self.between_members) else {
            return Err(Unindexable::Gzip(self.consumed));
        };
        self.digests.push(last.finish());
        let mut header = Vec::new();
        header.put_u32_le(self.checkpoints.len() as u32);
        header.put_u64_le(self.span_size);
        self.checkpoints.insert(0, header.into());
        Ok(Spans {
            compression: Compression::Gzip,
            layer_size: self.consumed,
            digests: self.digests,
            checkpoints: self.checkpoints,
        })
    }
}
