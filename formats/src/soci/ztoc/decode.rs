//! Reads a zTOC, whoever wrote it. The flatbuffers crate reads only through unsafe calls, so the few field types that a
//! zTOC has are read here.

use std::cell::Cell;

use bytes::Bytes;
use jiff::{Timestamp, fmt::temporal::Pieces};

use super::{
    Compression, MAX_ENTRIES, Spans,
    encode::{Encoded, Encoder, slot, type_name},
};
use crate::soci::{
    Unindexable,
    tar::{Entry, Kind},
};

const KINDS: [Kind; 7] = [Kind::File, Kind::Folder, Kind::Symlink, Kind::HardLink, Kind::Char, Kind::Block, Kind::Fifo];

#[derive(Default)]
pub struct StoredZtoc {
    pub entries: Vec<Entry>,
    pub(in crate::soci) spans: Spans,
    pub(in crate::soci) archive_size: u64,
}

impl StoredZtoc {
    /// Returns `None` if the bytes are not a zTOC.
    pub fn decode(bytes: &Bytes) -> Option<Self> {
        let unread = Cell::new(bytes.len());
        let root = FlatTable { bytes, at: follow(bytes, 0)?, unread: &unread };
        let compression = root.table(5)?;
        let digest = |text: FlatTable| str::from_utf8(text.content()?).ok()?.parse().ok();
        let spans = Spans {
            compression: if compression.number(0) == [2] { Compression::None } else { Compression::Gzip },
            layer_size: u64::from_le_bytes(root.number(2)),
            digests: compression.list(2, digest)?,
            checkpoints: vec![bytes.slice_ref(compression.string(3)?)],
            ..Spans::default()
        };
        if u32::from_le_bytes(compression.number(1)) as usize + 1 != spans.digests.len() {
            return None;
        }
        let entries = root.table(4)?.list(0, entry)?;
        Some(Self { entries, spans, archive_size: u64::from_le_bytes(root.number(3)) })
    }

    pub fn encode(self) -> Result<Encoded, Unindexable> {
        let mut encoder = Encoder::new();
        self.entries.iter().try_for_each(|entry| encoder.add(entry))?;
        encoder.finish(self.spans, self.archive_size)
    }
}

fn entry(table: FlatTable) -> Option<Entry> {
    let record = |record: FlatTable| Some((record.string(0)?.to_vec(), record.string(1)?.to_vec()));
    let (kind, signed) = (table.string(1)?, |field| i64::from_le_bytes(table.number(field)));
    Some(Entry {
        name: table.string(0)?.to_vec(),
        kind: KINDS.into_iter().find(|&known| type_name(known).as_bytes() == kind)?,
        offset: u64::from_le_bytes(table.number(2)),
        size: u64::from_le_bytes(table.number(3)),
        link: table.string(4)?.to_vec(),
        mode: signed(5),
        uid: u32::from_le_bytes(table.number(6)),
        gid: u32::from_le_bytes(table.number(7)),
        user: table.string(8)?.to_vec(),
        group: table.string(9)?.to_vec(),
        modified: time(str::from_utf8(table.string(10)?).ok()?)?,
        device: (signed(11), signed(12)),
        pax: table.list(13, record)?.into_iter().collect(),
    })
}

/// Takes a time only as Go writes it, since the snapshotter reads some other spellings as the year 1.
fn time(text: &str) -> Option<Timestamp> {
    let time: Timestamp = text.parse().ok()?;
    let written = match text.ends_with('Z') {
        true => time.to_string(),
        false => time.display_with_offset(Pieces::parse(text).ok()?.to_numeric_offset()?).to_string(),
    };
    (written == text).then_some(time)
}

#[derive(Clone, Copy)]
struct FlatTable<'a> {
    bytes: &'a [u8],
    at: usize,
    /// Many offsets can lead to one string or table, so reading stops once it has taken more than the zTOC holds.
    unread: &'a Cell<usize>,
}

impl<'a> FlatTable<'a> {
    /// Returns the position of a field, or `None` if the table leaves it out.
    fn field(self, field: u16) -> Option<usize> {
        let vtable = self.at.checked_add_signed(-(i32::from_le_bytes(read(self.bytes, self.at)?) as isize))?;
        let short = |at| read(self.bytes, vtable + usize::from(at)).map(u16::from_le_bytes);
        let offset = short(slot(field)).filter(|&offset| offset > 0 && Some(slot(field)) < short(0))?;
        Some(self.at + usize::from(offset))
    }

    fn number<const N: usize>(self, field: u16) -> [u8; N] {
        self.field(field).and_then(|at| read(self.bytes, at)).unwrap_or([0; N])
    }

    fn table(self, field: u16) -> Option<Self> {
        Some(Self { at: follow(self.bytes, self.field(field)?)?, ..self })
    }

    fn string(self, field: u16) -> Option<&'a [u8]> {
        self.table(field)?.content()
    }

    /// Reads the string at this position.
    fn content(self) -> Option<&'a [u8]> {
        let content = self.bytes.get(self.at + 4..)?.get(..length(self.bytes, self.at)?)?;
        self.unread.set(self.unread.get().checked_sub(4 + content.len())?);
        Some(content)
    }

    /// Reads a vector of tables or strings.
    fn list<T>(self, field: u16, item: impl Fn(Self) -> Option<T>) -> Option<Vec<T>> {
        let at = self.table(field)?.at;
        let count = length(self.bytes, at).filter(|&count| count <= MAX_ENTRIES)?;
        (1..=count).map(|nth| item(Self { at: follow(self.bytes, at + 4 * nth)?, ..self })).collect()
    }
}

fn read<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

fn length(bytes: &[u8], at: usize) -> Option<usize> {
    read(bytes, at).map(|length| u32::from_le_bytes(length) as usize)
}

fn follow(bytes: &[u8], at: usize) -> Option<usize> {
    Some(at + length(bytes, at)?)
}
