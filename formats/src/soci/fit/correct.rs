//! Writes a table of files from which the snapshotter builds exactly the files of an unpacked layer.
//!
//! The snapshotter sorts a zTOC's entries by offset, and takes each one's tar header to start where the entry before it
//! ends. The table therefore has three parts:
//!
//! 1. The folders, all at offset 0, and then an alias for each symbolic link that a regular file was written through.
//! 2. The regular files, with the archive's own entries. An entry for the root fills each gap between two of them.
//! 3. Everything else, beyond the last file. Here the symbolic links replace their aliases.
//!
//! An alias is a hard link to a folder, which the snapshotter allows. It lets a file keep the name in its tar header
//! and still land in another folder. Go's sort leaves sorted input alone, so each alias follows its folder. If it did
//! not, the mount would fail and the node would download the layer whole.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;

use super::{
    Cause, Fit, Misfit, OPAQUE, Unpacked, WHITEOUT,
    attributes::{Attributes, time_on_disk},
    printable,
    tree::{Id, Inode, ROOT, Steps},
};
use crate::soci::tar::{Entry, Kind, XATTR, components};

const BLOCK: u64 = 512;
/// The type bits in a tar header's mode that make Go take a regular file for something else.
const OTHER_TYPES: [u32; 6] = [0o010000, 0o020000, 0o040000, 0o060000, 0o120000, 0o140000];

const MOVED: Cause = Cause::Differs("a later entry replaces its path, while the file lives on under another name");

type Path = Vec<u8>;

impl Unpacked {
    /// `entries` are those that this layer was unpacked from.
    pub fn fit(&self, entries: &[Entry]) -> Result<Fit, Misfit> {
        let mut steps = Steps::default();
        let named = self.named_nodes(entries, &mut steps)?;
        let Some(irregular) = self.irregular else { return Ok(Fit::Exact) };

        let (mut folders, mut files, mut others) = (Vec::new(), BTreeMap::new(), Vec::new());
        let (mut aliases, mut first_names) = (BTreeMap::new(), HashMap::new());
        for (path, id) in named {
            let (node, entry) = (&self.tree.nodes[id], &entries[self.tree.nodes[id].entry]);
            if node.kind == Kind::Folder {
                folders.push(describe(path.clone(), node, entry));
                folders.extend(node.is_opaque.then(|| blank(join(&path, OPAQUE), Kind::File)));
                continue;
            }
            if node.kind == Kind::File && files.insert(node.entry, entry).is_none() {
                let landed = self.land(entry, id, &mut aliases, &mut steps).map_err(|cause| cause.at(entry))?;
                first_names.insert(id, landed);
            }
            match first_names.get(&id) {
                Some(first) if *first == path => {}
                Some(first) => others.push(hard_link(path, first.clone())),
                None => {
                    others.push(describe(path.clone(), node, entry));
                    first_names.insert(id, path);
                }
            }
        }

        let mut table = vec![root_at(0)];
        table.extend(folders);
        table.extend(aliases.into_iter().map(|(link, folder)| hard_link(link, folder)));
        let mut end = 0;
        for (at, file) in files {
            let header = entries[..at].last().map_or(0, end_of);
            table.extend((header != end).then(|| root_at(header)));
            table.push(file.clone());
            end = end_of(file);
        }
        table.extend((1..).zip(others).map(|(nth, entry)| Entry { offset: end + nth * BLOCK, ..entry }));
        Ok(Fit::Corrected { entries: table, because: printable(&entries[irregular].name) })
    }

    /// Lists every path with its node, each folder before its content, and checks that a mount can show them.
    fn named_nodes(&self, entries: &[Entry], steps: &mut Steps) -> Result<Vec<(Path, Id)>, Misfit> {
        let (mut named, mut folders) = (Vec::new(), vec![(Path::new(), ROOT)]);
        while let Some((folder, id)) = folders.pop() {
            for (name, &id) in &self.tree.nodes[id].children {
                let (path, node) = (join(&folder, name), &self.tree.nodes[id]);
                let entry = &entries[node.entry];
                steps.take(path.len()).and(check(&path, name, node, entry)).map_err(|cause| cause.at(entry))?;
                folders.extend((node.kind == Kind::Folder).then(|| (path.clone(), id)));
                named.push((path, id));
            }
        }
        Ok(named)
    }

    /// Adds the aliases that lead the name of a regular file's entry to its node, and returns the path that it leads to.
    fn land(
        &self,
        entry: &Entry,
        id: Id,
        aliases: &mut BTreeMap<Path, Path>,
        steps: &mut Steps,
    ) -> Result<Path, Cause> {
        let mut parents = components(&entry.name);
        let (name, mut real, mut folder) = (parents.pop().unwrap_or_default(), Vec::new(), ROOT);
        for parent in parents {
            real.push(parent);
            folder = self.tree.child(folder, parent).ok_or(MOVED)?;
            if self.tree.nodes[folder].kind == Kind::Symlink {
                let (target, found) = self.tree.resolve(&real, steps)?;
                aliases.insert(real.join(&b'/'), target.join(&b'/'));
                (real, folder) = (target, found.ok_or(MOVED)?);
            }
        }
        if self.tree.child(folder, name) == Some(id) { Ok(join(&real.join(&b'/'), name)) } else { Err(MOVED) }
    }
}

fn check(path: &[u8], name: &[u8], node: &Inode, entry: &Entry) -> Result<(), Cause> {
    let own = &node.attributes;
    let written = (node.kind == Kind::File).then(|| Attributes::as_written(entry));
    Err(Cause::Differs(match written {
        _ if name.starts_with(WHITEOUT) || path == b".soci-snapshotter" => "the snapshotter reserves that name",
        _ if own.xattrs.len() > 1 && own.xattrs.values().any(Vec::is_empty) => {
            "it has an empty xattr beside another one, which the snapshotter loses"
        }
        None => return Ok(()),
        Some(_) if OTHER_TYPES.contains(&(entry.mode as u32 & !0o7777)) => "its mode names another type of file",
        Some(written) if written == *own => return Ok(()),
        Some(_) if time_on_disk(entry) != entry.modified => "its time is before 1970 or after 2262",
        Some(written) if written.xattrs != own.xattrs => "containerd drops or changes some of its xattrs",
        Some(_) => "a hard link or a folder's entry gives it another owner, mode or time",
    }))
}

/// Makes the entry for a node that is not a regular file. A folder that would have the time of the pull takes that of
/// `source`, the entry that needed it.
fn describe(path: Path, node: &Inode, source: &Entry) -> Entry {
    let Attributes { mode, uid, gid, modified, ref xattrs } = node.attributes;
    let pax = xattrs.iter().map(|(key, value)| ([XATTR, key].concat(), value.clone())).collect();
    let (modified, link) = (modified.unwrap_or_else(|| time_on_disk(source)), node.link.clone());
    Entry { mode, uid, gid, modified, pax, link, device: node.device, ..blank(path, node.kind) }
}

fn hard_link(path: Path, target: Path) -> Entry {
    Entry { link: target, ..blank(path, Kind::HardLink) }
}

fn root_at(offset: u64) -> Entry {
    Entry { offset, mode: Attributes::PLAIN.mode, ..blank(b"./".into(), Kind::Folder) }
}

fn blank(name: Path, kind: Kind) -> Entry {
    let (link, user, group, pax) = Default::default();
    let modified = Timestamp::UNIX_EPOCH;
    Entry { name, kind, offset: 0, size: 0, link, mode: 0, uid: 0, gid: 0, user, group, modified, device: (0, 0), pax }
}

fn end_of(entry: &Entry) -> u64 {
    (entry.offset + entry.size).next_multiple_of(BLOCK)
}

fn join(folder: &[u8], name: &[u8]) -> Path {
    if folder.is_empty() { name.into() } else { [folder, b"/", name].concat() }
}
