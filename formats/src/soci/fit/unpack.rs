//! Replays what containerd does when it unpacks a layer for overlayfs.

use std::collections::HashSet;

use super::{
    Cause, Misfit, OPAQUE, WHITEOUT,
    attributes::{Attributes, time_on_disk},
    tree::{Id, Inode, NOT_A_FOLDER, ROOT, Steps, Tree},
};
use crate::soci::tar::{Entry, Kind, components};

const MAX_NAME: usize = 255;
/// Linux takes 4,096 bytes, and the folder that containerd unpacks into needs some of them.
const MAX_PATH: usize = 4000;

const DELETES_OWN: Cause = Cause::Differs("it deletes files of its own layer, which is the lowest");

/// A layer as containerd leaves it on disk.
pub struct Unpacked {
    pub(super) tree: Tree,
    /// The first entry after which the snapshotter's files may differ from these.
    pub(super) irregular: Option<usize>,
    /// Whether the same archive could give other files on other lower layers.
    pub depends_on_lower: bool,
}

struct Unpacker<'a> {
    tree: Tree,
    lower: &'a [Option<Unpacked>],
    /// Whether the entries are a table that has passed [`Unpacked::fit`], and so already describe the unpacked files.
    is_checked: bool,
    steps: Steps,
    /// The position of the entry that is being applied.
    at: usize,
    irregular: Option<usize>,
    hard_linked: HashSet<Id>,
    depends_on_lower: bool,
}

impl Unpacked {
    /// `lower` holds the layers below this one, lowest first, with `None` for each whose files are not known.
    pub fn new(entries: &[Entry], lower: &[Option<Self>]) -> Result<Self, Misfit> {
        Self::replay(entries, lower, false)
    }

    /// In such a table a folder without an entry is plain, a hard link changes nothing, and an alias is a hard link to a
    /// folder.
    pub(super) fn of_checked_table(entries: &[Entry], is_lowest: bool) -> Result<Self, Misfit> {
        Self::replay(entries, if is_lowest { &[] } else { &[None] }, true)
    }

    fn replay(entries: &[Entry], lower: &[Option<Self>], is_checked: bool) -> Result<Self, Misfit> {
        let (steps, hard_linked, depends_on_lower) = Default::default();
        let mut unpacker = Unpacker {
            tree: Tree::new(),
            lower,
            is_checked,
            steps,
            at: 0,
            irregular: None,
            hard_linked,
            depends_on_lower,
        };
        for pass in [Unpacker::apply, Unpacker::restore_time] {
            for (at, entry) in entries.iter().enumerate() {
                unpacker.at = at;
                pass(&mut unpacker, entry).map_err(|cause| cause.at(entry))?;
            }
        }
        let Unpacker { tree, irregular, depends_on_lower, .. } = unpacker;
        let keeps_lower_time = tree.nodes.iter().find(|node| node.is_implied && node.attributes.modified.is_some());
        Ok(Self { irregular: irregular.or(keeps_lower_time.map(|folder| folder.entry)), tree, depends_on_lower })
    }

    pub fn files(&self) -> usize {
        self.tree.nodes.len()
    }
}

/// Whether an image's lowest layer has whiteouts that matter. containerd carries them out in that layer, but the
/// snapshotter, when it unpacks that layer itself, leaves them behind as names that cannot be opened.
pub fn has_whiteouts(entries: &[Entry]) -> bool {
    let deletes = |name: &[u8]| name.starts_with(WHITEOUT) && name != OPAQUE;
    entries.iter().any(|entry| components(&entry.name).pop().is_some_and(deletes))
        || Unpacked::new(entries, &[]).is_err_and(|misfit| misfit.cause == DELETES_OWN)
}

impl Unpacker<'_> {
    fn note(&mut self, is_irregular: bool) {
        self.irregular = self.irregular.or(is_irregular.then_some(self.at));
    }

    fn apply(&mut self, entry: &Entry) -> Result<(), Cause> {
        let path = components(&entry.name);
        let Some((&name, parents)) = path.split_last() else {
            // containerd ignores an entry for the root. The snapshotter gives its owner to the container's root.
            let is_plain = Attributes::as_written(entry).equals_apart_from_time(&Attributes::PLAIN);
            self.note(entry.kind != Kind::Folder || !is_plain);
            return Ok(());
        };
        let (real, found) = self.tree.resolve(parents, &mut self.steps)?;
        let length = real.iter().map(|name| name.len() + 1).sum::<usize>() + name.len();
        if length > MAX_PATH || real.iter().chain([&name]).any(|name| name.len() > MAX_NAME) {
            return Err(Cause::Fails("its name is too long"));
        }
        let is_redirected = real != parents;
        let folder = match found {
            Some(folder) if self.tree.nodes[folder].kind == Kind::Folder => folder,
            Some(_) => return Err(NOT_A_FOLDER),
            None => self.make_folders(&Vec::from_iter(real.into_iter().map(<[u8]>::to_vec)))?,
        };
        self.note(is_redirected);
        match name.strip_prefix(WHITEOUT) {
            Some(hidden) => self.white_out(folder, (name != OPAQUE).then_some(hidden), entry),
            None if entry.kind == Kind::HardLink => self.hard_link(folder, name, entry),
            None => self.create(folder, name, entry),
        }
    }

    fn make_folders(&mut self, path: &[Vec<u8>]) -> Result<Id, Cause> {
        let (path, mut folder) = (Vec::from_iter(path.iter().map(Vec::as_slice)), ROOT);
        for (depth, name) in path.iter().enumerate() {
            folder = match self.tree.child(folder, name) {
                Some(existing) => existing,
                None => {
                    let attributes = self.inherited(&path[..=depth])?;
                    let attributes = attributes.unwrap_or_else(|| self.tree.nodes[folder].attributes.for_subfolder());
                    self.note(!attributes.equals_apart_from_time(&Attributes::PLAIN));
                    let node = Inode { is_implied: true, ..Inode::new(Kind::Folder, attributes, self.at) };
                    self.tree.add(folder, name, node)?
                }
            };
        }
        Ok(folder)
    }

    /// A folder without an entry copies the nearest lower layer that has its path, even one that a whiteout hides.
    fn inherited(&mut self, path: &[&[u8]]) -> Result<Option<Attributes>, Cause> {
        if self.is_checked {
            return Ok(Some(Attributes::PLAIN));
        }
        self.depends_on_lower = true;
        for layer in self.lower.iter().rev() {
            let tree = &layer.as_ref().ok_or(Cause::LowerLayerUnknown)?.tree;
            if let (_, Some(found)) = tree.resolve(path, &mut self.steps)? {
                let Inode { kind, attributes, .. } = &tree.nodes[found];
                self.steps.take(attributes.xattrs.iter().map(|(key, value)| 64 + key.len() + value.len()).sum())?;
                return Ok((*kind == Kind::Folder).then(|| attributes.clone()));
            }
        }
        Ok(None)
    }

    /// `hidden` is the name that the entry deletes, or `None` if the entry makes its folder opaque.
    fn white_out(&mut self, folder: Id, hidden: Option<&[u8]>, entry: &Entry) -> Result<(), Cause> {
        let is_lowest = self.lower.is_empty();
        self.depends_on_lower = true;
        self.note((entry.kind, entry.size, entry.device) != (Kind::File, 0, (0, 0)) || (is_lowest && hidden.is_some()));
        match hidden.map(|name| (name, self.tree.child(folder, name))) {
            Some((b"" | b"." | b"..", _)) => Err(Cause::Fails("it is a whiteout without a name")),
            Some((_, Some(_))) if is_lowest => Err(DELETES_OWN),
            Some((_, Some(_))) => Err(Cause::Fails("it is a whiteout of a name that its own layer has")),
            Some(_) if is_lowest => Ok(()),
            Some((name, None)) => {
                let attributes = Attributes { mode: 0, ..Attributes::PLAIN };
                self.tree.add(folder, name, Inode::new(Kind::Char, attributes, self.at)).map(drop)
            }
            // In the lowest layer, containerd empties the folder of everything that had no entry.
            None if is_lowest && self.holds_implied_folder(folder)? => Err(DELETES_OWN),
            None => {
                self.tree.nodes[folder].is_opaque = true;
                Ok(())
            }
        }
    }

    fn holds_implied_folder(&mut self, folder: Id) -> Result<bool, Cause> {
        let mut below = Vec::from_iter(self.tree.nodes[folder].children.values());
        while let Some(node) = below.pop().map(|&id| &self.tree.nodes[id]) {
            self.steps.take(1)?;
            if node.is_implied {
                return Ok(true);
            }
            below.extend(node.children.values());
        }
        Ok(false)
    }

    fn hard_link(&mut self, folder: Id, name: &[u8], entry: &Entry) -> Result<(), Cause> {
        let replaced = self.tree.nodes[folder].children.remove(name);
        let mut parents = Vec::from_iter(entry.link.split(|&byte| byte == b'/'));
        let last = parents.pop().unwrap_or_default();
        let (mut real, holder) = self.tree.resolve(&parents, &mut self.steps)?;
        real.push(last);
        let is_redirected = real != components(&entry.link);
        let target = holder.and_then(|holder| self.tree.child(holder, last));
        if self.is_checked
            && let Some(target) = target.or(entry.link.is_empty().then_some(ROOT))
        {
            self.tree.link(folder, name, target);
            return Ok(());
        }
        let target = target.filter(|&target| self.tree.nodes[target].kind != Kind::Folder);
        let target = target.ok_or(Cause::Fails("it is a hard link to no file of its own layer"))?;

        let Inode { kind, attributes, .. } = &mut self.tree.nodes[target];
        self.steps.take(attributes.xattrs.iter().map(|(key, value)| key.len() + value.len()).sum())?;
        let before = attributes.clone();
        attributes.apply(entry, *kind)?;
        let has_changed = *attributes != before;
        self.note(replaced.is_some() || is_redirected || has_changed);
        self.hard_linked.insert(target);
        self.tree.link(folder, name, target);
        Ok(())
    }

    fn create(&mut self, folder: Id, name: &[u8], entry: &Entry) -> Result<(), Cause> {
        if entry.kind == Kind::Symlink && !(1..4096).contains(&entry.link.len()) {
            return Err(Cause::Fails("its target is empty or too long"));
        }
        let written = Attributes::as_written(entry);
        let id = match self.tree.child(folder, name).map(|id| (id, self.tree.nodes[id].kind, entry.kind)) {
            Some((id, Kind::Folder, Kind::Folder)) => {
                // Where a folder's later entry has a zero or no xattrs, the snapshotter keeps the earlier values.
                let earlier = &self.tree.nodes[id].attributes;
                self.note((earlier.uid != 0 && entry.uid == 0) || (earlier.gid != 0 && entry.gid == 0));
                self.tree.nodes[id].is_implied = false;
                id
            }
            replaced => {
                self.note(replaced.is_some_and(|(id, old, new)| {
                    (old, new) != (Kind::File, Kind::File) || self.hard_linked.contains(&id)
                }));
                let mut node = Inode::new(entry.kind, Attributes::PLAIN, self.at);
                match entry.kind {
                    Kind::Symlink => node.link.clone_from(&entry.link),
                    Kind::Char | Kind::Block => node.device = entry.device,
                    _ => {}
                }
                self.tree.add(folder, name, node)?
            }
        };
        self.tree.nodes[id].attributes.apply(entry, entry.kind)?;
        self.note(self.tree.nodes[id].attributes != written);
        Ok(())
    }

    /// At the end, containerd gives the time of each folder's entry to whatever that entry's name then leads to.
    fn restore_time(&mut self, entry: &Entry) -> Result<(), Cause> {
        let path = if entry.kind == Kind::Folder { components(&entry.name) } else { Vec::new() };
        if path.last().is_some_and(|name| !name.starts_with(WHITEOUT)) {
            let (_, found) = self.tree.resolve(&path, &mut self.steps)?;
            let found = found.ok_or(Cause::Fails("a later entry removes this folder"))?;
            self.tree.nodes[found].attributes.modified = Some(time_on_disk(entry));
        }
        Ok(())
    }
}
