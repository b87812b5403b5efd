//! Cuts a gzip stream into spans that can be inflated independently. By default, spans start where SOCI's reference
//! builder starts them: after the first gzip header, and then at the first block boundary that is more than one span
//! size further on. [`Cuts`] can override that.
//!
//! This module also checks each member's trailer. Errors are detected in stream order, and damage is reported at the
//! last mark before it, so a verdict does not depend on how the stream was split into stretches.

use std::mem;

use bytes::Bytes;

use super::{
    Cuts, Layout, Unindexable,
    checkpoint::{self, CHECKPOINT, Checkpoint},
    decoder::{Inflated, Landmark},
    window::Window,
    windows::Thinner,
    ztoc::{Compression, MAX_ZTOC, Spans, Table},
};
use crate::oci::{Digest, Hasher};

/// Checkpoints are stored in slabs, because the allocator would waste a fraction of each smaller allocation. The first
/// slab is just under 4 MiB, and later ones are up to 16 times as large.
const FIRST_SLAB: usize = 127 * CHECKPOINT;

/// The limit on the ratio of uncompressed to compressed size. Real layers expand two to five times, and zeros a
/// thousand times. The first 10 GiB of output may have any ratio.
pub const MAX_EXPANSION: u64 = 200;
pub const ANY_EXPANSION: u64 = 10 << 30;

/// A checkpoint takes 32 KiB of memory, in the build and on each node. So after this many spans, those of a gzip copy
/// grow by one span size for every `SPANS_A_WIDTH` more.
const UNIFORM_SPANS: usize = 2048;
const SPANS_A_WIDTH: usize = 256;

pub struct GzipSpans {
    cuts: Cuts,
    widens: bool,
    window: Window,
    consumed: u64,
    produced: u64,
    last_byte: u8,
    last_mark: u64,
    /// Where the current member starts, in the input and in the output.
    member: (u64, u64),
    crc: crc_fast::Digest,
    /// Where the current span starts in the output, and the hash of its input so far.
    span: Option<(u64, Hasher)>,
    digests: Vec<Digest>,
    /// The encoded checkpoints. Every slab but the last is full.
    slabs: Vec<Vec<u8>>,
    thinner: Thinner,
    layout: Layout,
}

impl GzipSpans {
    pub fn new(cuts: Cuts) -> Self {
        Self {
            cuts,
            widens: false,
            window: Window::new(),
            consumed: 0,
            produced: 0,
            last_byte: 0,
            last_mark: 0,
            member: (0, 0),
            crc: crc_fast::Digest::new(crc_fast::CrcAlgorithm::Crc32IsoHdlc),
            span: None,
            digests: Vec::new(),
            slabs: Vec::new(),
            thinner: Thinner::default(),
            layout: Layout::default(),
        }
    }

    pub fn of_copy(cuts: Cuts) -> Self {
        Self { widens: cuts.is_uniform(), ..Self::new(cuts) }
    }

    pub fn push(&mut self, stretch: &Inflated, table: &mut Table) -> Result<(), Unindexable> {
        let (mut input, mut output) = (0, 0);
        for mark in &stretch.marks {
            self.advance(&stretch.input[input..mark.input], &stretch.output[output..mark.output], table)?;
            (input, output, self.last_mark) = (mark.input, mark.output, self.consumed);
            match mark.landmark {
                Landmark::Block { bits } if self.span_is_full(table) => self.start_span(bits)?,
                Landmark::Block { .. } => {}
                Landmark::EndOfMember { crc, size } => self.end_member(crc, size)?,
            }
        }
        self.advance(&stretch.input[input..], &stretch.output[output..], table)?;
        if stretch.ends_in_damage { Err(Unindexable::Gzip(self.last_mark)) } else { Ok(()) }
    }

    fn advance(&mut self, input: &[u8], output: &[u8], table: &mut Table) -> Result<(), Unindexable> {
        if let Some((_, hasher)) = &mut self.span {
            hasher.update(input);
        }
        self.thinner.push(input);
        self.last_byte = input.last().copied().unwrap_or(self.last_byte);
        self.consumed += input.len() as u64;
        self.produced += output.len() as u64;
        if self.produced > ANY_EXPANSION + MAX_EXPANSION * self.consumed {
            return Err(Unindexable::Expands);
        }
        self.crc.update(output);
        self.window.push(output);
        table.push(output)
    }

    fn end_member(&mut self, crc: u32, size: u32) -> Result<(), Unindexable> {
        let (_, start) = mem::replace(&mut self.member, (self.consumed, self.produced));
        let found = (self.crc.finalize_reset() as u32, (self.produced - start) as u32);
        if found == (crc, size) { Ok(()) } else { Err(Unindexable::Gzip(self.consumed)) }
    }

    /// Whether a new span should start here. The snapshotter ends the last span where the archive ends, so no span may
    /// start in the padding beyond that.
    fn span_is_full(&self, table: &Table) -> bool {
        let widenings = if self.widens { self.digests.len().saturating_sub(UNIFORM_SPANS) / SPANS_A_WIDTH } else { 0 };
        let extra = widenings as u64 * self.cuts.span_size;
        self.span
            .as_ref()
            .is_none_or(|&(start, _)| self.cuts.ends(start, start.max(self.produced.saturating_sub(extra))))
            && self.produced <= table.archive_size()
    }

    fn start_span(&mut self, bits: u8) -> Result<(), Unindexable> {
        if self.digests.len() * CHECKPOINT > MAX_ZTOC {
            return Err(Unindexable::TooLarge);
        }
        let mut hasher = Hasher::sha256();
        if bits != 0 {
            hasher.update(&[self.last_byte]);
        }
        self.digests.extend(self.span.replace((self.produced, hasher)).map(|(_, closed)| closed.finish()));
        let open = self.slabs.pop_if(|last| last.len() + CHECKPOINT <= last.capacity());
        let mut slab = open.unwrap_or_else(|| Vec::with_capacity(FIRST_SLAB << self.slabs.len().min(4)));
        let checkpoint = Checkpoint::new(self.consumed, self.produced, bits, self.window.bytes());
        slab.extend_from_slice(&checkpoint.0);
        self.slabs.push(slab);
        self.thinner.add(checkpoint, self.last_byte);
        self.layout.push(self.consumed - u64::from(bits != 0), self.produced);
        Ok(())
    }

    pub fn finish(mut self) -> Result<Spans, Unindexable> {
        let ends_between_members = self.member.0 == self.consumed;
        let Some((_, last)) = self.span.filter(|_| ends_between_members) else {
            return Err(Unindexable::Gzip(self.consumed));
        };
        self.digests.push(last.finish());
        let header = checkpoint::header(self.digests.len(), self.cuts.span_size);
        Ok(Spans {
            compression: Compression::Gzip,
            layer_size: self.consumed,
            digests: self.digests,
            checkpoints: [header].into_iter().chain(self.slabs.into_iter().map(Bytes::from)).collect(),
            windows: self.thinner.finish(),
            layout: self.layout,
        })
    }
}
