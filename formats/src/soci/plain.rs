//! Cuts an uncompressed layer into spans of exactly the span size.

use std::mem;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;

use super::{
    Layout, Unindexable,
    ztoc::{Compression, Spans, Table, slot},
};
use crate::oci::{Digest, Hasher};

const ZINFO_VERSION: i32 = 2;

pub struct PlainSpans {
    span_size: u64,
    size: u64,
    span: Hasher,
    digests: Vec<Digest>,
}

impl PlainSpans {
    pub fn new(span_size: u64) -> Self {
        Self { span_size, size: 0, span: Hasher::sha256(), digests: Vec::new() }
    }

    pub fn push(&mut self, mut input: &[u8], table: &mut Table) -> Result<(), Unindexable> {
        table.push(input)?;
        while !input.is_empty() {
            let room = self.span_size - self.size % self.span_size;
            let (piece, rest) = input.split_at(input.len().min(room as usize));
            self.span.update(piece);
            self.size += piece.len() as u64;
            if self.size.is_multiple_of(self.span_size) {
                self.digests.push(mem::replace(&mut self.span, Hasher::sha256()).finish());
            }
            input = rest;
        }
        Ok(())
    }

    pub fn finish(mut self, table: &Table) -> Result<Spans, Unindexable> {
        if !self.size.is_multiple_of(self.span_size) {
            self.digests.push(self.span.finish());
        } else if table.end_of_last_file() == self.size {
            // The snapshotter looks up the span that holds the byte just after a file's end, and here there is none.
            return Err(Unindexable::EndsOnSpanEdge);
        }
        let mut zinfo = FlatBufferBuilder::new();
        let root = zinfo.start_table();
        zinfo.push_slot(slot(0), ZINFO_VERSION, 0);
        zinfo.push_slot(slot(1), self.span_size, 0);
        zinfo.push_slot(slot(2), self.size, 0);
        let root = zinfo.end_table(root);
        zinfo.finish_minimal(root);
        let mut layout = Layout::default();
        let starts = (0..self.size).step_by(self.span_size as usize).take_while(|&start| start <= table.archive_size());
        starts.for_each(|start| layout.push(start, start));
        Ok(Spans {
            layout,
            windows: Bytes::new(),
            compression: Compression::None,
            layer_size: self.size,
            digests: self.digests,
            checkpoints: vec![Bytes::copy_from_slice(zinfo.finished_data())],
        })
    }
}
