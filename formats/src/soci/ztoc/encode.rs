//! Writes a zTOC, which is a FlatBuffer. The checkpoints make up most of a zTOC and are never copied into the buffer.
//! Their vector comes last in the buffer, so their bytes can follow it as separate pieces.

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, VOffsetT, WIPOffset, field_index_to_field_offset};

use super::{MAX_ENTRIES, MAX_ZTOC, Spans};
use crate::{
    oci::{Digest, Hasher},
    soci::{
        TOOL, Unindexable,
        tar::{Entry, Kind},
    },
};

const VERSION: &str = "0.9";

pub fn slot(field: VOffsetT) -> VOffsetT {
    field_index_to_field_offset(field)
}

pub struct Encoded {
    /// The zTOC is the concatenation of these pieces.
    pub pieces: Vec<Bytes>,
    pub digest: Digest,
    pub size: u64,
    /// Whether the mounted layer has extended attributes. Opaque folders count, because overlayfs marks them with one.
    pub uses_xattrs: bool,
}

pub struct Encoder {
    buffer: FlatBufferBuilder<'static>,
    checkpoints: WIPOffset<flatbuffers::Vector<'static, u8>>,
    entries: Vec<WIPOffset<TableFinishedWIPOffset>>,
    uses_xattrs: bool,
}

impl Encoder {
    pub fn new() -> Self {
        let mut buffer = FlatBufferBuilder::new();
        Self { checkpoints: buffer.create_vector::<u8>(&[]), buffer, entries: Vec::new(), uses_xattrs: false }
    }

    pub fn entries(&self) -> usize {
        self.entries.len()
    }

    pub fn add(&mut self, entry: &Entry) -> Result<(), Unindexable> {
        if self.buffer.unfinished_data().len() > MAX_ZTOC {
            return Err(Unindexable::TooLarge);
        }
        if self.entries.len() == MAX_ENTRIES {
            return Err(Unindexable::TooManyEntries);
        }
        self.uses_xattrs |= entry.name.ends_with(b".wh..wh..opq") || entry.xattrs().next().is_some();

        let buffer = &mut self.buffer;
        let records = entry.pax.iter().map(|(key, value)| {
            let (key, value) = (buffer.create_byte_string(key), buffer.create_byte_string(value));
            let record = buffer.start_table();
            buffer.push_slot_always(slot(0), key);
            buffer.push_slot_always(slot(1), value);
            buffer.end_table(record)
        });
        let records: Vec<_> = records.collect();
        let records = buffer.create_vector(&records);
        let modified = entry.modified.to_string();
        let strings = [
            (0, &entry.name[..]),
            (1, type_name(entry.kind).as_bytes()),
            (4, &entry.link),
            (8, &entry.user),
            (9, &entry.group),
            (10, modified.as_bytes()),
        ]
        .map(|(field, text)| (field, buffer.create_byte_string(text)));

        let table = buffer.start_table();
        buffer.push_slot(slot(2), entry.offset, 0);
        buffer.push_slot(slot(3), entry.size, 0);
        buffer.push_slot(slot(5), entry.mode, 0);
        buffer.push_slot(slot(11), entry.device.0, 0);
        buffer.push_slot(slot(12), entry.device.1, 0);
        buffer.push_slot(slot(6), entry.uid, 0);
        buffer.push_slot(slot(7), entry.gid, 0);
        for (field, text) in strings {
            buffer.push_slot_always(slot(field), text);
        }
        buffer.push_slot_always(slot(13), records);
        self.entries.push(buffer.end_table(table));
        Ok(())
    }

    pub fn finish(mut self, spans: Spans, archive_size: u64) -> Result<Encoded, Unindexable> {
        let checkpoint_bytes: usize = spans.checkpoints.iter().map(Bytes::len).sum();
        // A span's digest takes 80 bytes: its length, its text, and an offset in the vector.
        if self.buffer.unfinished_data().len() + checkpoint_bytes + 80 * spans.digests.len() > MAX_ZTOC {
            return Err(Unindexable::TooLarge);
        }
        let buffer = &mut self.buffer;

        let entries = buffer.create_vector(&self.entries);
        let toc = buffer.start_table();
        buffer.push_slot_always(slot(0), entries);
        let toc = buffer.end_table(toc);

        let digests: Vec<_> = spans.digests.iter().map(|digest| buffer.create_string(&digest.to_string())).collect();
        let digests = buffer.create_vector(&digests);
        let compression = buffer.start_table();
        buffer.push_slot(slot(1), spans.digests.len() as i32 - 1, 0);
        buffer.push_slot_always(slot(2), digests);
        buffer.push_slot_always(slot(3), self.checkpoints);
        buffer.push_slot_always(slot(0), spans.compression as i8);
        let compression = buffer.end_table(compression);

        let (version, tool) = (buffer.create_string(VERSION), buffer.create_string(TOOL));
        let root = buffer.start_table();
        buffer.push_slot(slot(2), spans.layer_size, 0);
        buffer.push_slot(slot(3), archive_size, 0);
        buffer.push_slot_always(slot(0), version);
        buffer.push_slot_always(slot(1), tool);
        buffer.push_slot_always(slot(4), toc);
        buffer.push_slot_always(slot(5), compression);
        let root = buffer.end_table(root);
        buffer.finish_minimal(root);

        let (mut head, start) = self.buffer.collapse();
        let length_of_checkpoints = head.len() - size_of::<u32>();
        head[length_of_checkpoints..].copy_from_slice(&(checkpoint_bytes as u32).to_le_bytes());
        let mut pieces = spans.checkpoints;
        pieces.insert(0, Bytes::from(head).slice(start..));
        let mut digest = Hasher::sha256();
        pieces.iter().for_each(|piece| digest.update(piece));
        let size = pieces.iter().map(|piece| piece.len() as u64).sum();
        Ok(Encoded { digest: digest.finish(), size, pieces, uses_xattrs: self.uses_xattrs })
    }
}

pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::File => "reg",
        Kind::HardLink => "hardlink",
        Kind::Symlink => "symlink",
        Kind::Char => "char",
        Kind::Block => "block",
        Kind::Folder => "dir",
        Kind::Fifo => "fifo",
    }
}
