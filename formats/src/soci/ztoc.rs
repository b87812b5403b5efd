//! The zTOC: a layer's table of files, and its spans. Entries are added to it as the archive streams through.

mod decode;
mod encode;
mod outline;

use std::collections::HashSet;

use bytes::Bytes;

use self::encode::Encoder;
pub use self::{
    decode::StoredZtoc,
    encode::{Encoded, slot},
};
use super::{
    GzipCopy, Layout, Unindexable,
    tar::{Entry, Kind, Parser, components},
};
use crate::oci::Digest;

/// The size limit for a zTOC, which is half of what a FlatBuffer can address. With 4 MiB spans, it is enough for
/// 128 GiB of files.
pub const MAX_ZTOC: usize = 1 << 30;
/// The limit on tar entries in a layer. Large images have a few hundred thousand. A build uses about 450 bytes of
/// memory for each entry.
pub const MAX_ENTRIES: usize = 3_000_000;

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
    /// The list of its thinned checkpoints. It is empty for a plain archive, and for a zTOC that is made from another.
    pub windows: Bytes,
    /// For a zstd layer, the copy that the spans are in.
    pub copy: Option<GzipCopy>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Compression {
    #[default]
    Gzip = 1,
    None = 2,
}

#[derive(Default)]
pub struct Spans {
    pub compression: Compression,
    pub layer_size: u64,
    pub digests: Vec<Digest>,
    pub checkpoints: Vec<Bytes>,
    pub windows: Bytes,
    /// The start of each span. [`Table::finish`] appends the end of the last span.
    pub layout: Layout,
}

/// Is shown a layer's archive while the layer is indexed. Each entry comes before its content.
pub trait ArchiveTap: Send {
    fn entry(&mut self, entry: &Entry);
    fn bytes(&mut self, offset: u64, bytes: &[u8]);
}

/// Builds the zTOC's table of files from the uncompressed layer.
pub struct Table {
    parser: Parser,
    encoder: Encoder,
    paths: HashSet<blake3::Hash>,
    end_of_last_file: u64,
    tap: Option<Box<dyn ArchiveTap>>,
}

impl Table {
    pub fn new(tap: Option<Box<dyn ArchiveTap>>) -> Self {
        Self { parser: Parser::default(), encoder: Encoder::new(), paths: HashSet::new(), end_of_last_file: 0, tap }
    }

    pub fn push(&mut self, archive: &[u8]) -> Result<(), Unindexable> {
        let (offset, mut rest) = (self.archive_size(), archive);
        while let Some(entry) = self.parser.next(&mut rest)? {
            self.add(&entry)?;
            self.tap.iter_mut().for_each(|tap| tap.entry(&entry));
        }
        self.tap.iter_mut().for_each(|tap| tap.bytes(offset, archive));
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
        self.paths.insert(path_key(&entry.name));
        self.end_of_last_file = entry.offset + entry.size;
        self.encoder.add(entry)
    }

    pub fn finish(self, mut spans: Spans, diff_id: Digest) -> Result<Ztoc, Unindexable> {
        let (archive_size, entries) = (self.parser.finish()?, self.encoder.entries());
        if entries == 0 {
            return Err(Unindexable::Empty);
        }
        let (mut layout, windows) = (std::mem::take(&mut spans.layout), spans.windows.clone());
        layout.push(spans.layer_size, archive_size);
        let Encoded { pieces, digest, size, uses_xattrs } = self.encoder.finish(spans, archive_size)?;
        Ok(Ztoc { pieces, digest, size, diff_id, uses_xattrs, entries, layout, windows, copy: None })
    }
}

/// Returns a hash that is equal for all spellings of a path that the snapshotter treats as the same.
fn path_key(path: &[u8]) -> blake3::Hash {
    blake3::hash(&components(path).join(&b'/'))
}
