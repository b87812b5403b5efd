//! Finds the entries of an archive that must stay in one piece.
//!
//! Each piece is unpacked by itself and then stacked by overlayfs, so an entry can act only on the entries of its own piece.
//! One that replaces, hides or links to an earlier entry is therefore tied to it. A folder needs no tie, since its entry can
//! be repeated in each piece that has files in it.

use std::collections::{BTreeSet, HashMap};

use bytes::Bytes;

use super::LayerSurvey;
use crate::soci::tar::{Entry, Kind, OPAQUE, WHITEOUT, components};

/// The memory that the survey of one layer may take. It is enough for a million files and 100,000 folders.
const MAX_MEMORY: usize = 256 << 20;
const MEMORY_OF_A_PATH: usize = 176;
const ROOT: usize = 0;

type PathHash = [u8; 16];

/// A name in the layer. Entries are known by their numbers in the archive.
pub struct Place {
    pub parent: usize,
    path: PathHash,
    kind: Kind,
    /// The earliest entry that an entry for this name is tied to, and the latest entry at or below the name.
    pub first: usize,
    pub last: usize,
    /// A folder's latest entry, and the hash of its attributes.
    pub entry: Option<(Bytes, PathHash)>,
    /// Whether it was made as the folder of another entry, before it had an entry of its own.
    was_implied: bool,
    /// Whether it has replaced something or is opaque, so that nothing in it may move to an earlier piece.
    pub hides: bool,
}

/// No cut may fall after the entry `from` and before the entry `to`.
pub struct Tie {
    pub from: usize,
    pub to: usize,
    pub name: Vec<u8>,
    pub cause: &'static str,
}

/// A hard link under a new name. Its entry has no data, so it can move to the piece that has its target.
pub struct LooseLink {
    pub tie: Tie,
    pub entry: Bytes,
}

pub struct Ties {
    pub places: Vec<Place>,
    by_path: HashMap<PathHash, usize>,
    /// Where each entry's headers start, and the folder that it describes or lies in.
    pub entries: Vec<(u64, usize)>,
    /// Where the last entry's padding ends.
    pub end: u64,
    pub ties: Vec<Tie>,
    pub links: Vec<LooseLink>,
    /// The folders that one entry cannot make again, by their places. All that they hold stays in one piece.
    pub irregular: HashMap<usize, Vec<u8>>,
    has_whiteouts: bool,
    has_opaque_folders: bool,
    memory: usize,
}

fn hash(parts: &[&[u8]]) -> PathHash {
    let mut hasher = blake3::Hasher::new();
    parts.iter().for_each(|part| _ = hasher.update(part));
    *hasher.finalize().as_bytes().first_chunk().expect("a hash has 32 bytes")
}

impl Ties {
    /// Go takes a PAX block, a long name and a long link of 1 MiB each.
    pub const LONGEST_HEADERS: usize = 4 << 20;

    pub fn new() -> Self {
        let (by_path, entries, ties, links, irregular, end, memory) = Default::default();
        let (has_whiteouts, has_opaque_folders) = (false, false);
        let places = vec![Place::new(ROOT, [0; 16], Kind::Folder, 0)];
        Self { places, by_path, entries, end, ties, links, irregular, has_whiteouts, has_opaque_folders, memory }
    }

    /// Returns the place and the folders above it, without the root.
    pub fn upwards(&self, place: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(place), |&own| Some(self.places[own].parent)).take_while(|&own| own != ROOT)
    }

    /// `headers` are the entry's bytes, up to its data. An error is the reason that the layer cannot be cut.
    pub fn add(&mut self, entry: &Entry, headers: &[u8]) -> Result<(), &'static str> {
        let (at, path) = (self.entries.len(), components(&entry.name));
        if headers.len() > Self::LONGEST_HEADERS || self.memory + path.len() * MEMORY_OF_A_PATH > MAX_MEMORY {
            return Err("the layer has too many entries, or too long ones");
        }
        self.memory += size_of::<(u64, usize)>();
        self.entries.push((self.end, ROOT));
        self.end = (entry.offset + entry.size).next_multiple_of(512);
        // containerd ignores an entry for the root.
        let Some((&name, parents)) = path.split_last() else { return Ok(()) };
        let folder = parents.iter().try_fold(ROOT, |folder, name| self.enter(folder, name, at))?;
        self.entries[at].1 = folder;
        match name.strip_prefix(WHITEOUT) {
            Some(_) if name == OPAQUE => {
                (self.has_opaque_folders, self.places[folder].hides) = (true, true);
                self.tie(self.places[folder].first, entry, "a folder becomes opaque");
                if folder != ROOT && self.places[folder].entry.is_none() {
                    self.mark_irregular(folder, entry);
                }
                Ok(())
            }
            Some(hidden) => {
                self.has_whiteouts = true;
                self.put(folder, hidden, Kind::Char, entry).map(drop)
            }
            None if entry.kind == Kind::HardLink => self.link(folder, name, entry, headers),
            None if entry.kind == Kind::Folder => self.declare(folder, name, entry, headers),
            None => self.put(folder, name, entry.kind, entry).map(drop),
        }
    }

    fn child(&self, folder: usize, name: &[u8]) -> Option<usize> {
        self.by_path.get(&hash(&[&self.places[folder].path, name])).copied()
    }

    fn create(&mut self, folder: usize, name: &[u8], kind: Kind) -> usize {
        let path = hash(&[&self.places[folder].path, name]);
        self.memory += MEMORY_OF_A_PATH;
        self.by_path.insert(path, self.places.len());
        self.places.push(Place::new(folder, path, kind, self.entries.len() - 1));
        self.places.len() - 1
    }

    fn enter(&mut self, folder: usize, name: &[u8], at: usize) -> Result<usize, &'static str> {
        let id = self.child(folder, name).unwrap_or_else(|| self.create(folder, name, Kind::Folder));
        let place = &mut self.places[id];
        place.was_implied |= place.entry.is_none();
        place.last = at;
        (place.kind == Kind::Folder).then_some(id).ok_or("the path leads through a link or a file of the same layer")
    }

    fn tie(&mut self, from: usize, entry: &Entry, cause: &'static str) {
        self.memory += size_of::<Tie>() + entry.name.len();
        self.ties.push(Tie { from, to: self.entries.len() - 1, name: entry.name.clone(), cause });
    }

    fn mark_irregular(&mut self, folder: usize, entry: &Entry) {
        self.memory += MEMORY_OF_A_PATH + entry.name.len();
        self.irregular.insert(folder, entry.name.clone());
    }

    /// Gives the name a new file, in place of any that it has.
    fn put(&mut self, folder: usize, name: &[u8], kind: Kind, entry: &Entry) -> Result<usize, &'static str> {
        let Some(id) = self.child(folder, name) else { return Ok(self.create(folder, name, kind)) };
        // At the archive's end, containerd gives the folder's time to whatever its name then leads to.
        if self.places[id].kind == Kind::Folder {
            return Err("a folder of the same layer is replaced");
        }
        (self.places[id].kind, self.places[id].hides) = (kind, true);
        self.tie(self.places[id].first, entry, "an earlier entry is replaced");
        Ok(id)
    }

    fn declare(&mut self, folder: usize, name: &[u8], entry: &Entry, headers: &[u8]) -> Result<(), &'static str> {
        let existing = self.child(folder, name).filter(|&id| self.places[id].kind == Kind::Folder);
        let id = existing.map_or_else(|| self.put(folder, name, Kind::Folder, entry), Ok)?;
        let attributes = (entry.mode & 0o7777, entry.uid, entry.gid, Vec::from_iter(entry.xattrs()));
        let attributes = hash(&[format!("{attributes:?}").as_bytes()]);
        let (at, place) = (self.entries.len() - 1, &mut self.places[id]);
        let earlier = place.entry.replace((Bytes::copy_from_slice(headers), attributes));
        (place.last, self.entries[at].1) = (at, id);
        self.memory += headers.len() - earlier.as_ref().map_or(0, |(own, _)| own.len().min(headers.len()));
        // A repeated xattr of overlayfs's own could make the folder hide the earlier pieces.
        let is_for_overlay = entry.xattrs().any(|(key, _)| key.windows(9).any(|part| part == b".overlay."));
        if is_for_overlay || (existing.is_some() && earlier.is_none_or(|(_, own)| own != attributes)) {
            self.mark_irregular(id, entry);
        }
        Ok(())
    }

    fn link(&mut self, folder: usize, name: &[u8], entry: &Entry, headers: &[u8]) -> Result<(), &'static str> {
        let is_direct = !entry.link.ends_with(b"/") && !entry.link.split(|&byte| byte == b'/').any(|own| own == b"..");
        let target = components(&entry.link).iter().try_fold(ROOT, |folder, name| self.child(folder, name));
        let target = target.map(|id| &self.places[id]).filter(|target| is_direct && target.kind != Kind::Folder);
        let &Place { kind, first, .. } = target.ok_or("a hard link does not name a file of the same layer directly")?;
        let id = self.put(folder, name, kind, entry)?;
        self.places[id].first = self.places[id].first.min(first);
        self.tie(first, entry, "a hard link is far from its file");
        if !self.places[id].hides {
            self.memory += headers.len();
            let tie = self.ties.pop().expect("it has just been added");
            self.links.push(LooseLink { tie, entry: Bytes::copy_from_slice(headers) });
        }
        Ok(())
    }

    /// Notes what decides whether the layer's pieces fit an image.
    pub fn describe(&self, survey: &mut LayerSurvey) {
        let short = |id: usize| u64::from_le_bytes(*self.places[id].path.first_chunk().expect("it has 16 bytes"));
        let all = || 0..self.places.len();
        let mut implied = BTreeSet::new();
        for id in all().filter(|&id| self.places[id].was_implied) {
            self.upwards(id).all(|above| implied.insert(short(above)));
        }
        survey.symlinks = all().filter(|&id| self.places[id].kind == Kind::Symlink).map(short).collect();
        survey.deletes = self.has_whiteouts || (self.has_opaque_folders && !implied.is_empty());
        survey.implied = Some(implied);
    }
}

impl Place {
    fn new(parent: usize, path: PathHash, kind: Kind, at: usize) -> Self {
        Self { parent, path, kind, first: at, last: at, entry: None, was_implied: false, hides: false }
    }
}
