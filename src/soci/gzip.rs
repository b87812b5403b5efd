//! Cuts a gzip stream into spans that can be inflated on their own, where the reference builder does:
//! after the first header, then at the first block boundary more than a span size further on.

use bytes::{BufMut, Bytes};

use super::{
    Layout, Unindexable,
    decoder::{Ends, Inflated},
    ztoc::{Compression, MAX_ZTOC, Spans, Table},
};
use crate::oci::{Digest, Hasher};

const WINDOW: usize = 32 << 10;
const CHECKPOINT: usize = 8 + 8 + 1 + WINDOW;

pub struct GzipSpans {
    span_size: u64,
    /// The last of the output, and zeros before its start.
    window: Vec<u8>,
    consumed: u64,
    produced: u64,
    last_byte: u8,
    ends: Ends,
    /// Where the open span starts in the output, and the digest of its input so far.
    span: Option<(u64, Hasher)>,
    digests: Vec<Digest>,
    checkpoints: Vec<Bytes>,
    layout: Layout,
}

impl GzipSpans {
    pub fn new(span_size: u64) -> Self {
        Self {
            span_size,
            window: vec![0; WINDOW],
            consumed: 0,
            produced: 0,
            last_byte: 0,
            ends: Ends::InMember,
            span: None,
            digests: Vec::new(),
            checkpoints: Vec::new(),
            layout: Layout::default(),
        }
    }

    pub fn push(&mut self, stretch: &Inflated, table: &mut Table) -> Result<(), Unindexable> {
        table.push(&stretch.output)?;
        let (mut input, mut output) = (0, 0);
        for boundary in &stretch.boundaries {
            if self.span_is_full(self.produced + (boundary.output - output) as u64, table) {
                self.advance(&stretch.input[input..boundary.input], &stretch.output[output..boundary.output]);
                (input, output) = (boundary.input, boundary.output);
                self.start_span(boundary.bits)?;
            }
        }
        self.advance(&stretch.input[input..], &stretch.output[output..]);
        self.ends = stretch.ends;
        if self.ends == Ends::InDamage { Err(Unindexable::Gzip(self.consumed)) } else { Ok(()) }
    }

    fn advance(&mut self, input: &[u8], output: &[u8]) {
        if let Some((_, hasher)) = &mut self.span {
            hasher.update(input);
        }
        self.last_byte = input.last().copied().unwrap_or(self.last_byte);
        self.consumed += input.len() as u64;
        self.produced += output.len() as u64;
        let newest = &output[output.len().saturating_sub(WINDOW)..];
        self.window.drain(..newest.len());
        self.window.extend_from_slice(newest);
    }

    /// The client ends the last span where the archive ends, so none may start in padding beyond that.
    fn span_is_full(&self, at: u64, table: &Table) -> bool {
        self.span.as_ref().is_none_or(|(start, _)| at - start > self.span_size) && at <= table.archive_size()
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
        checkpoint.put_slice(&self.window);
        self.checkpoints.push(checkpoint.into());
        self.layout.push(self.consumed - u64::from(bits != 0), self.produced);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Spans, Unindexable> {
        let (Some((_, last)), Ends::BetweenMembers) = (self.span, self.ends) else {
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
            layout: self.layout,
        })
    }
}
