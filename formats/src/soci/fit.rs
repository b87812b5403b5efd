//! Checks that a lazy mount of a layer shows the files that containerd would unpack, and corrects the zTOC if not.
//!
//! containerd applies an archive to a real file system, entry by entry. The snapshotter only files each entry under its
//! name. [`Unpacked::new`] replays containerd's steps in memory, and notes whether the snapshotter could end up with
//! anything else. If so, [`Unpacked::fit`] writes a new table of files that describes containerd's result directly.
//!
//! The snapshotter compares a regular file's entry with its tar header before the first read, and checks no other entry.
//! So everything except the attributes of regular files can be corrected.
//!
//! The agent builds a [`FileTree`] from the same tables, corrected or not.

mod attributes;
mod correct;
mod files;
mod tree;
mod unpack;

pub use self::{
    files::{FileTree, TreeFile},
    unpack::{Unpacked, has_whiteouts},
};
use super::tar::{Entry, OPAQUE, WHITEOUT, printable};

/// The revision of the checks that an image must pass, which is stored with every outcome and every announced index.
/// Raise it when a change would alter any outcome. Indexes of an older revision are then no longer listed.
pub const FIT_REVISION: u32 = 2;

pub enum Fit {
    /// The archive's own table of files gives the right mount.
    Exact,
    /// The zTOC needs these entries in place of the archive's. `because` names the first entry that called for that.
    Corrected { entries: Vec<Entry>, because: String },
}

/// Why no zTOC can give the files of a full pull.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("a lazy mount would differ from a full pull at the entry \"{name}\": {cause}")]
pub struct Misfit {
    name: String,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Cause {
    #[error("its folder has no entry, and takes its owner and mode from a lower layer that the proxy cannot read")]
    LowerLayerUnknown,
    #[error("containerd cannot unpack it, because {0}")]
    Fails(&'static str),
    #[error("{0}")]
    Differs(&'static str),
}

impl Cause {
    fn at(self, entry: &Entry) -> Misfit {
        Misfit { name: printable(&entry.name), cause: self }
    }
}

#[cfg(test)]
mod tests;
