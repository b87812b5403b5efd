//! The files of one unpacked layer, in memory, and the way in which containerd resolves paths among them.

use std::collections::BTreeMap;

use super::{Cause, attributes::Attributes};
use crate::soci::{tar::Kind, ztoc::MAX_ENTRIES};

pub type Id = usize;
pub const ROOT: Id = 0;

const MAX_LINKS: usize = 255;
/// A layer of 100,000 files takes about ten million steps.
const MAX_STEPS: usize = 1 << 29;

const TOO_COMPLEX: Cause = Cause::Differs("the layer has too many or too deep paths to be checked");
const UNCERTAIN_LINK: Cause = Cause::Differs("its path leads through symbolic links that the proxy cannot follow");
pub const NOT_A_FOLDER: Cause = Cause::Fails("its path leads through a file or a whiteout");

pub struct Inode {
    /// This is never a hard link. A whiteout is the character device 0:0, as it is on disk.
    pub kind: Kind,
    pub attributes: Attributes,
    /// The position in the archive of the entry that made this node, or that needed it as a folder.
    pub entry: usize,
    /// Whether this is a folder that has no entry of its own.
    pub is_implied: bool,
    pub is_opaque: bool,
    pub link: Vec<u8>,
    pub device: (i64, i64),
    pub children: BTreeMap<Vec<u8>, Id>,
}

impl Inode {
    pub fn new(kind: Kind, attributes: Attributes, entry: usize) -> Self {
        let (link, children) = (Vec::new(), BTreeMap::new());
        Self { kind, attributes, entry, is_implied: false, is_opaque: false, link, device: (0, 0), children }
    }
}

/// Bounds the time and the memory that checking one layer takes. A step is a lookup of a name, or a byte of a path.
#[derive(Default)]
pub struct Steps(usize);

impl Steps {
    pub fn take(&mut self, steps: usize) -> Result<(), Cause> {
        self.0 += steps;
        if self.0 > MAX_STEPS { Err(TOO_COMPLEX) } else { Ok(()) }
    }
}

pub struct Tree {
    /// A node that has been replaced stays in this list, but no folder leads to it.
    pub nodes: Vec<Inode>,
}

impl Tree {
    pub fn new() -> Self {
        Self { nodes: vec![Inode::new(Kind::Folder, Attributes::PLAIN, 0)] }
    }

    pub fn child(&self, folder: Id, name: &[u8]) -> Option<Id> {
        self.nodes[folder].children.get(name).copied()
    }

    pub fn add(&mut self, folder: Id, name: &[u8], node: Inode) -> Result<Id, Cause> {
        if self.nodes.len() > MAX_ENTRIES {
            return Err(TOO_COMPLEX);
        }
        self.nodes.push(node);
        self.link(folder, name, self.nodes.len() - 1);
        Ok(self.nodes.len() - 1)
    }

    pub fn link(&mut self, folder: Id, name: &[u8], node: Id) {
        self.nodes[folder].children.insert(name.to_vec(), node);
        self.nodes[folder].attributes.modified = None;
    }

    /// Follows every symbolic link in `path`, the last component included, within this layer alone. Returns the real
    /// path, and its node if there is one.
    ///
    /// containerd works in rounds. Each round replaces every link by its target, without looking into that target.
    /// Where a target has further links that the path goes on through, the result can depend on the node's own files.
    pub fn resolve<'a>(&'a self, path: &[&'a [u8]], steps: &mut Steps) -> Result<(Vec<&'a [u8]>, Option<Id>), Cause> {
        let (mut path, mut links) = (path.to_vec(), 0);
        loop {
            let (mut real, mut node, links_before) = (Vec::new(), Some(ROOT), links);
            for &name in path.iter().filter(|name| !matches!(**name, b"" | b".")) {
                steps.take(1)?;
                if name == b".." {
                    real.pop();
                    node = self.find(&real, steps)?;
                } else {
                    real.push(name);
                    node = self.step(node, name)?;
                }
                if let Some(link) = node.map(|id| &self.nodes[id]).filter(|node| node.kind == Kind::Symlink) {
                    links += 1;
                    steps.take(link.link.len())?;
                    replace_with_target(&mut real, &link.link)?;
                    node = self.find(&real, steps)?;
                }
                if links > MAX_LINKS {
                    return Err(Cause::Fails("its path leads into a loop of symbolic links"));
                }
            }
            if links == links_before {
                return Ok((real, node));
            }
            path = real;
        }
    }

    fn find(&self, path: &[&[u8]], steps: &mut Steps) -> Result<Option<Id>, Cause> {
        steps.take(path.len())?;
        path.iter().try_fold(Some(ROOT), |node, name| self.step(node, name))
    }

    fn step(&self, from: Option<Id>, name: &[u8]) -> Result<Option<Id>, Cause> {
        let Some(from) = from else { return Ok(None) };
        match self.nodes[from].kind {
            Kind::Folder => Ok(self.child(from, name)),
            Kind::Symlink => Err(UNCERTAIN_LINK),
            _ => Err(NOT_A_FOLDER),
        }
    }
}

/// Replaces the link at the end of `path`. containerd reads a `..` in the middle of a target in two different ways.
fn replace_with_target<'a>(path: &mut Vec<&'a [u8]>, target: &'a [u8]) -> Result<(), Cause> {
    path.truncate(if target.starts_with(b"/") { 0 } else { path.len() - 1 });
    let mut has_descended = false;
    for name in target.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
        match name {
            b".." if has_descended => return Err(UNCERTAIN_LINK),
            b".." => drop(path.pop()),
            _ => {
                has_descended = true;
                path.push(name);
            }
        }
    }
    Ok(())
}
