//! Writes the zTOC, which is a FlatBuffer. Entries are added to the buffer as the archive streams through. The
//! checkpoints make up most of a zTOC and are never copied into the buffer. Their vector comes last in the buffer, so
//! their bytes can follow it as separate pieces.

use std::collections::HashSet;

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, TableFinishedWIPOffset, VOffsetT, WIPOffset, field_index_to_field_offset};

use super::{
    Layout, TOOL, Unindexable,
    tar::{Entry, Kind, Parser},
};
use crate::oci::{Digest, Hasher};

/// The size limit for a zTOC, which is half of what a FlatBuffer can address. With 4 MiB spans, it is enough for
/// 128 GiB of files.
pub const MAX_ZTOC: usize = 1 << 30;
/// The limit on tar entries in a layer. Large images have a few hundred thousand. A build uses about 450 bytes of
/// memory for each entry.
const MAX_ENTRIES: usize = 3_000_000;
const VERSION: &str = "0.9";

pub struct Ztoc {
    /// The encoded zTOC is the concatenation of these pieces.
    pub pieces: Vec<Bytes>,
    pub digest: Digest,
    pub size: u64,
    /// The SHA-256 of the whole uncompressed layer.
    pub diff_id: Digest,
    /// Whether the mounted layer has extended attributes. Opaque folders count, because overlayfs marks them with one.
    pub uses_xattrs: bool,
    pub entries: usize,
    pub layout: Layout,
}

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip = 1,
    None = 2,
}

pub struct Spans {
    pub compression: Compression,
    pub layer_size: u64,
    pub digests: Vec<Digest>,
    pub checkpoints: Vec<Bytes>,
    /// The start of each span. [`Table::finish`] appends the end of the last span.
    pub layout: Layout,
}

pub fn slot(field: VOffsetT) -> VOffsetT {
    field_index_to_field_offset(field)
}

/// Builds the zTOC's table of files from the uncompressed layer.
pub struct Table {
    parser: Parser,
    buffer: FlatBufferBuilder<'static>,
    checkpoints: WIPOffset<flatbuffers::Vector<'static, u8>>,
    entries: Vec<WIPOffset<TableFinishedWIPOffset>>,
    paths: HashSet<blake3::Hash>,
    end_of_last_file: u64,
    uses_xattrs: bool,
}

impl Table {
    pub fn new() -> Self {
        let mut buffer = FlatBufferBuilder::new();
        Self {
            parser: Parser::default(),
            checkpoints: buffer.create_vector::<u8>(&[]),
            buffer,
            entries: Vec::new(),
            paths: HashSet::new(),
            end_of_last_file: 0,
            uses_xattrs: false,
        }
    }

    pub fn push(&mut self, mut archive: &[u8]) -> Result<(), Unindexable> {
        while let Some(entry) = self.parser.next(&mut archive)? {
            self.add(&entry)?;
        }
        Ok(())
    }

    /// The number of archive bytes read so far. Padding after the end of the archive is not counted.
    pub fn archive_size(&self) -> u64 {
        self.parser.position()
    }

    pub fn end_of_last_file(&self) -> u64 {
        self.end_of_last_file
    }

    fn add(&mut self, entry: &Entry) -> Result<(), Unindexable> {
        if entry.kind == Kind::HardLink && !self.paths.contains(&path_key(&entry.link)) {
            let cause = "it is a hard link to a file that is not earlier in this layer";
            return Err(Unindexable::Entry { name: entry.name.clone(), cause });
        }
        if self.buffer.unfinished_data().len() > MAX_ZTOC {
            return Err(Unindexable::TooLarge);
        }
        if self.entries.len() == MAX_ENTRIES {
            return Err(Unindexable::TooManyEntries);
        }
        self.paths.insert(path_key(&entry.name));
        self.end_of_last_file = entry.offset + entry.size;
        self.uses_xattrs |=
            entry.name.ends_with(b".wh..wh..opq") || entry.pax.keys().any(|key| key.starts_with(b"SCHILY.xattr."));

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

    pub fn finish(mut self, spans: Spans, diff_id: Digest) -> Result<Ztoc, Unindexable> {
        let archive_size = self.parser.finish()?;
        if self.entries.is_empty() {
            return Err(Unindexable::Empty);
        }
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
        let (mut pieces, mut layout) = (spans.checkpoints, spans.layout);
        layout.push(spans.layer_size, archive_size);
        pieces.insert(0, Bytes::from(head).slice(start..));
        let mut digest = Hasher::sha256();
        pieces.iter().for_each(|piece| digest.update(piece));
        Ok(Ztoc {
            digest: digest.finish(),
            size: pieces.iter().map(|piece| piece.len() as u64).sum(),
            pieces,
            diff_id,
            uses_xattrs: self.uses_xattrs,
            entries: self.entries.len(),
            layout,
        })
    }
}

fn type_name(kind: Kind) -> &'static str {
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

/// Returns a hash that is equal for all spellings of a path that the snapshotter treats as the same, such as `a/b`,
/// `./a//b/` and `/a/c/../b`.
fn path_key(path: &[u8]) -> blake3::Hash {
    let mut components = Vec::new();
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => drop(components.pop()),
            _ => components.push(component),
        }
    }
    blake3::hash(&components.join(&b'/'))
}
