//! A push parser for tar that reads an archive exactly as Go's `archive/tar` does, quirks included. No Rust crate does
//! so. They differ from Go on the precedence of PAX and GNU names, on empty PAX values and on signed numbers.

mod header;
mod pax;

use std::mem;

use jiff::Timestamp;

use self::header::{BLOCK, Header, text};
use super::Unindexable;

/// Go's limit for a PAX block or a GNU long name.
const MAX_EXTENSION: u64 = 1 << 20;
/// The key of a PAX record that holds an xattr starts with this.
pub const XATTR: &[u8] = b"SCHILY.xattr.";
/// An entry whose name starts with this deletes the rest of that name from the lower layers.
pub const WHITEOUT: &[u8] = b".wh.";
/// An entry with this name hides all that its folder has in the lower layers.
pub const OPAQUE: &[u8] = b".wh..wh..opq";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    File,
    HardLink,
    Symlink,
    Char,
    Block,
    Folder,
    Fifo,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub name: Vec<u8>,
    pub kind: Kind,
    /// The offset of the entry's data in the archive.
    pub offset: u64,
    pub size: u64,
    pub link: Vec<u8>,
    pub mode: i64,
    pub uid: u32,
    pub gid: u32,
    pub user: Vec<u8>,
    pub group: Vec<u8>,
    pub modified: Timestamp,
    pub device: (i64, i64),
    pub pax: pax::Records,
}

impl Entry {
    pub fn xattrs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.pax.iter().filter_map(|(key, value)| Some((key.strip_prefix(XATTR)?, &value[..])))
    }
}

/// Splits a path as Go cleans it, so that `a/b`, `./a//b/` and `/a/c/../b` give the same names.
pub fn components(path: &[u8]) -> Vec<&[u8]> {
    let mut components = Vec::new();
    for component in path.split(|&byte| byte == b'/') {
        match component {
            b"" | b"." => {}
            b".." => drop(components.pop()),
            _ => components.push(component),
        }
    }
    components
}

/// Returns the start of an entry's name, as text that is safe in any message.
pub fn printable(name: &[u8]) -> String {
    name[..name.len().min(200)].escape_ascii().to_string()
}

#[derive(Default)]
pub struct Parser {
    position: u64,
    /// The number of bytes to skip before the item in `expecting`: first a file's `data`, then its `padding`.
    data: u64,
    padding: u64,
    expecting: Expecting,
    gathered: Vec<u8>,
    extensions: Extensions,
}

#[derive(Clone, Copy, Default)]
enum Expecting {
    #[default]
    Header,
    Extension {
        flag: u8,
        size: usize,
    },
    SecondZeroBlock,
    Nothing,
}

/// What earlier headers said about the next entry.
#[derive(Default)]
struct Extensions {
    pax: pax::Records,
    long_name: Vec<u8>,
    long_link: Vec<u8>,
}

impl Parser {
    /// Consumes `input` up to the end of the next entry's header, and returns that entry. Returns `None` if the input
    /// runs out first or the archive has ended.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Entry>, Unindexable> {
        loop {
            self.data -= self.take(input, self.data).len() as u64;
            self.padding -= self.take(input, self.padding).len() as u64;
            let wanted = match self.expecting {
                Expecting::Header | Expecting::SecondZeroBlock => BLOCK,
                Expecting::Extension { size, .. } => size,
                Expecting::Nothing => return Ok(None),
            };
            let piece = self.take(input, (wanted - self.gathered.len()) as u64);
            self.gathered.extend_from_slice(piece);
            if self.gathered.len() < wanted {
                return Ok(None);
            }
            let gathered = mem::take(&mut self.gathered);
            if let Some(header) = self.digest(&gathered).map_err(|cause| self.invalid(cause))? {
                return self.entry(header).map(Some);
            }
        }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// Checks that the archive is complete, and returns its size. Like Go, this accepts an archive that ends without
    /// its zero blocks, or even inside padding.
    pub fn finish(&self) -> Result<u64, Unindexable> {
        if self.data > 0 || !self.gathered.is_empty() || matches!(self.expecting, Expecting::Extension { .. }) {
            return Err(self.invalid("it ends inside an entry"));
        }
        Ok(self.position)
    }

    fn take<'a>(&mut self, input: &mut &'a [u8], most: u64) -> &'a [u8] {
        let (taken, rest) = input.split_at(most.min(input.len() as u64) as usize);
        *input = rest;
        self.position += taken.len() as u64;
        taken
    }

    fn invalid(&self, cause: &'static str) -> Unindexable {
        Unindexable::Tar { offset: self.position, cause }
    }

    /// Processes the bytes of the item in `expecting`. Returns the header if they are an entry's own header, as opposed
    /// to an extension or a zero block.
    fn digest(&mut self, bytes: &[u8]) -> Result<Option<Header>, &'static str> {
        let is_zero = || bytes.iter().all(|&byte| byte == 0);
        self.expecting = match self.expecting {
            Expecting::Header if is_zero() => Expecting::SecondZeroBlock,
            Expecting::Header => {
                let header = Header::parse(bytes)?;
                if !matches!(header.flag, b'x' | b'L' | b'K') {
                    return Ok(Some(header));
                }
                if header.size as u64 > MAX_EXTENSION {
                    return Err("a PAX block or long name is over 1 MiB");
                }
                Expecting::Extension { flag: header.flag, size: header.size as usize }
            }
            Expecting::Extension { flag, size } => {
                match flag {
                    b'L' => self.extensions.long_name = text(bytes).to_vec(),
                    b'K' => self.extensions.long_link = text(bytes).to_vec(),
                    _ => self.extensions.pax = pax::parse(bytes)?,
                }
                self.padding = padding_after(size as u64);
                Expecting::Header
            }
            Expecting::SecondZeroBlock if !is_zero() => return Err("a header follows a zero block"),
            Expecting::SecondZeroBlock | Expecting::Nothing => Expecting::Nothing,
        };
        Ok(None)
    }

    fn entry(&mut self, mut header: Header) -> Result<Entry, Unindexable> {
        let Extensions { pax, long_name, long_link } = mem::take(&mut self.extensions);
        pax::apply(&pax, &mut header).map_err(|cause| self.invalid(cause))?;
        let name = if long_name.is_empty() { header.name } else { long_name };
        let link = if long_link.is_empty() { header.link } else { long_link };
        let refuse = |cause| Unindexable::Entry { name: name.clone(), cause };

        if header.flag == b'S' || pax.keys().any(|key| key.starts_with(b"GNU.sparse.")) {
            return Err(refuse("it is a sparse file"));
        }
        let kind = match header.flag {
            0 if name.ends_with(b"/") => Kind::Folder,
            0 | b'0' => Kind::File,
            b'1' => Kind::HardLink,
            b'2' => Kind::Symlink,
            b'3' => Kind::Char,
            b'4' => Kind::Block,
            b'5' => Kind::Folder,
            b'6' => Kind::Fifo,
            b'g' => return Err(refuse("it is a PAX global header")),
            _ => return Err(refuse("its type is unknown")),
        };
        // Go reads no data for entries other than regular files, but the snapshotter's zTOC reader would expect `size`
        // bytes.
        if kind != Kind::File && header.size != 0 {
            return Err(refuse("it has a size, but is not a regular file"));
        }
        let size = u64::try_from(header.size).map_err(|_| self.invalid("a size is negative"))?;
        let (Ok(uid), Ok(gid)) = (header.uid.try_into(), header.gid.try_into()) else {
            return Err(refuse("its owner does not fit 32 bits"));
        };
        let modified = Timestamp::new(header.modified.0, header.modified.1).ok();
        let modified = modified.filter(|time| time.as_nanosecond() >= YEAR_ZERO * 1_000_000_000);
        let modified = modified.ok_or_else(|| refuse("its time is outside the years 0 to 9999"))?;

        (self.data, self.padding) = (size, padding_after(size));
        let Header { mode, user, group, device, .. } = header;
        Ok(Entry { name, kind, offset: self.position, size, link, mode, uid, gid, user, group, modified, device, pax })
    }
}

/// The start of the year 0, in seconds since 1970. RFC 3339 cannot express an earlier year.
const YEAR_ZERO: i128 = -62_167_219_200;

fn padding_after(size: u64) -> u64 {
    size.wrapping_neg() % BLOCK as u64
}

#[cfg(test)]
mod tests;
