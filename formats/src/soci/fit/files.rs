//! The files that the agent serves for a lazy layer, in about 100 bytes each.
//!
//! Inodes are numbered breadth first and by name, so the numbers depend on the files alone. The kernel keeps them while
//! one agent takes over from another, so that order must never change.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    ops::Range,
};

use super::{
    Cause, Misfit, Unpacked,
    tree::{Inode, ROOT},
};
use crate::soci::{StoredZtoc, tar::Kind};

const OPAQUE_XATTR: &[u8] = b"trusted.overlay.opaque";
/// The size of a folder and of a block on ext4.
const BLOCK: u64 = 4096;

type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// A file of any kind. Its number is its place in the tree, and the root's is 0.
pub struct TreeFile {
    pub kind: Kind,
    /// The permission bits, with setuid, setgid and the sticky bit.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    /// Nanoseconds since 1970. `None` stands for the time of the pull.
    pub modified: Option<u64>,
    pub size: u64,
    /// A regular file's offset in the archive, a folder's first name, a link's offset in the text, or a device's number.
    start: u64,
    /// How many names a folder holds.
    children: u32,
    pub parent: u32,
    /// The name under which the file was first reached.
    name: u32,
}

impl TreeFile {
    /// Where a regular file's content lies in the archive.
    pub fn data(&self) -> Range<u64> {
        if self.kind == Kind::File { self.start..self.start + self.size } else { 0..0 }
    }

    /// A device's number, as the kernel encodes it.
    pub fn device(&self) -> u32 {
        if matches!(self.kind, Kind::Char | Kind::Block) { self.start as u32 } else { 0 }
    }
}

struct TreeName {
    text: u32,
    length: u8,
    file: u32,
}

#[derive(Default)]
pub struct FileTree {
    files: Vec<TreeFile>,
    /// The names in each folder lie together, in order.
    names: Vec<TreeName>,
    text: Vec<u8>,
    xattrs: HashMap<u32, Xattrs>,
}

impl FileTree {
    /// Takes a zTOC from an index of the proxy's, which has corrected its table of files if that was needed.
    pub fn new(ztoc: &StoredZtoc, is_lowest: bool) -> Result<Self, Misfit> {
        let mut nodes = Unpacked::of_checked_table(&ztoc.entries, is_lowest)?.tree.nodes;
        let (mut tree, mut order, mut numbers) = (Self::default(), vec![ROOT], vec![None; nodes.len()]);
        numbers[ROOT] = Some(0);
        tree.add(&mut nodes[ROOT], 0..0, (0, 0), is_lowest);
        let mut folder = 0;
        while let Some(&id) = order.get(folder) {
            let children = mem::take(&mut nodes[id].children);
            if nodes[id].kind == Kind::Folder {
                (tree.files[folder].start, tree.files[folder].children) =
                    (tree.names.len() as u64, children.len() as u32);
            }
            for (name, child) in children {
                let (entry, is_folder) = (&ztoc.entries[nodes[child].entry], nodes[child].kind == Kind::Folder);
                let data = entry.offset..entry.offset.saturating_add(entry.size);
                let fault = match () {
                    () if name.contains(&0) => Some("its name has a zero byte"),
                    () if is_folder && numbers[child].is_some() => Some("it is a folder with two names"),
                    () if nodes[child].kind == Kind::File && data.end > ztoc.archive_size => {
                        Some("it lies beyond the end of the archive")
                    }
                    () if tree.text.len() > 1 << 30 => Some("the layer's names take over 1 GiB"),
                    () => None,
                };
                fault.map_or(Ok(()), |fault| Err(Cause::Fails(fault).at(entry)))?;
                let file = *numbers[child].get_or_insert_with(|| {
                    order.push(child);
                    tree.add(&mut nodes[child], data, (folder as u32, tree.names.len() as u32), is_lowest)
                });
                tree.files[if is_folder { folder } else { file as usize }].links += 1;
                tree.names.push(TreeName { text: tree.text.len() as u32, length: name.len() as u8, file });
                tree.text.extend(name);
            }
            folder += 1;
        }
        tree.files.shrink_to_fit();
        tree.names.shrink_to_fit();
        tree.text.shrink_to_fit();
        Ok(tree)
    }

    fn add(&mut self, node: &mut Inode, data: Range<u64>, (parent, name): (u32, u32), is_lowest: bool) -> u32 {
        let (number, attributes, (major, minor)) = (self.files.len() as u32, &mut node.attributes, node.device);
        let (start, size) = match node.kind {
            Kind::File => (data.start, data.end - data.start),
            Kind::Folder => (0, BLOCK),
            Kind::Symlink => (self.text.len() as u64, node.link.len() as u64),
            _ => (((minor & 0xff) | (major & 0xfff) << 8 | (minor & 0xf_ff00) << 12) as u64, 0),
        };
        self.text.extend(&node.link);
        let mut xattrs = mem::take(&mut attributes.xattrs);
        xattrs.extend((node.is_opaque && !is_lowest).then(|| (OPAQUE_XATTR.into(), b"y".into())));
        self.xattrs.extend((!xattrs.is_empty()).then_some((number, xattrs)));
        self.files.push(TreeFile {
            kind: node.kind,
            permissions: attributes.mode as u16,
            uid: attributes.uid,
            gid: attributes.gid,
            links: if node.kind == Kind::Folder { 2 } else { 0 },
            modified: attributes.modified.map(|time| time.as_nanosecond() as u64),
            size,
            start,
            children: 0,
            parent,
            name,
        });
        number
    }

    pub fn files(&self) -> &[TreeFile] {
        &self.files
    }

    fn text_of(&self, name: &TreeName) -> &[u8] {
        &self.text[name.text as usize..][..name.length.into()]
    }

    fn names_in(&self, folder: &TreeFile) -> &[TreeName] {
        if folder.children == 0 { &[] } else { &self.names[folder.start as usize..][..folder.children as usize] }
    }

    /// The names in a folder with their files' numbers, from the name at `from` on.
    pub fn children(&self, folder: &TreeFile, from: usize) -> impl Iterator<Item = (&[u8], u32)> {
        self.names_in(folder).get(from..).unwrap_or_default().iter().map(|name| (self.text_of(name), name.file))
    }

    pub fn find(&self, folder: &TreeFile, name: &[u8]) -> Option<u32> {
        let names = self.names_in(folder);
        names.binary_search_by(|own| self.text_of(own).cmp(name)).ok().map(|at| names[at].file)
    }

    /// A symbolic link's target.
    pub fn target(&self, link: &TreeFile) -> &[u8] {
        if link.kind == Kind::Symlink { &self.text[link.start as usize..][..link.size as usize] } else { &[] }
    }

    pub fn xattrs(&self, file: u32) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.xattrs.get(&file).into_iter().flatten().map(|(key, value)| (&key[..], &value[..]))
    }

    /// One of the file's paths from the root, with no leading slash.
    pub fn path(&self, mut file: u32) -> Vec<u8> {
        let mut names = Vec::new();
        while file != 0 {
            let own = &self.files[file as usize];
            names.push(self.text_of(&self.names[own.name as usize]));
            file = own.parent;
        }
        names.reverse();
        names.join(&b'/')
    }

    /// The bytes that the files take once they are unpacked.
    pub fn disk_usage(&self) -> u64 {
        let stored = self.files.iter().filter(|file| matches!(file.kind, Kind::File | Kind::Folder));
        stored.fold(0, |sum, file| sum.saturating_add(file.size.div_ceil(BLOCK).saturating_mul(BLOCK)))
    }
}

#[cfg(test)]
mod tests {
    use rig::{Archive, Header};

    use super::*;
    use crate::soci::{Builder, tar::Entry};

    fn ztoc(archive: Archive) -> StoredZtoc {
        let mut builder = Builder::new(1 << 20, 1);
        let _ = builder.push(rig::gzip(&archive.end()));
        StoredZtoc::decode(&builder.finish().unwrap().pieces.concat().into()).unwrap()
    }

    #[test]
    fn inodes_are_numbered_breadth_first_and_by_name() {
        let archive = Archive::default().file("b/z", "1").file("c", "2").folder("a/").file("a/y/x", "3");
        let tree = FileTree::new(&ztoc(archive.empty(Header::new("b/c", b'1').link("c"))), true).unwrap();
        let paths = (0..tree.files().len() as u32).map(|file| String::from_utf8(tree.path(file)).unwrap());
        assert_eq!(Vec::from_iter(paths), ["", "a", "b", "c", "a/y", "b/z", "a/y/x"]);
        assert_eq!(Vec::from_iter(tree.files().iter().map(|file| file.links)), [4, 3, 2, 2, 2, 1, 1]);
        assert_eq!([b"c", b"d"].map(|name| tree.find(&tree.files()[2], name)), [Some(3), None]);
    }

    #[test]
    fn a_forged_table_is_refused_or_stays_within_its_layer() {
        let forged = |change: fn(&mut Entry)| {
            let mut ztoc = ztoc(Archive::default().folder("a/").file("a/file", "content"));
            change(&mut ztoc.entries[1]);
            FileTree::new(&ztoc, false)
                .map(|tree| tree.path(tree.files().len() as u32 - 1))
                .map_err(|own| own.to_string())
        };
        assert_eq!(forged(|entry| entry.name = b"../../../etc".into()), Ok(b"etc".into()));
        assert!(forged(|entry| entry.size = u64::MAX).unwrap_err().contains("beyond the end"));
        assert!(forged(|entry| entry.name = b"a\0b".into()).unwrap_err().contains("zero byte"));
        assert!(
            forged(|entry| (entry.kind, entry.link) = (Kind::HardLink, b"a".into())).unwrap_err().contains("two names")
        );
    }
}
