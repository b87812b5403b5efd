//! Lays a snapshot's folders out, and describes its mount, as containerd's own overlay snapshotter does.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
    path::{Path, PathBuf},
};

use super::snapshots::{FILES, make_folder};
use crate::node::{Doing, Error, containerd::messages::SnapshotMount};

const WORK: &str = "work";

/// Makes the folders of a writable snapshot. Its root belongs to `owner`, or else to that of the root below it.
pub fn make_upper(folder: &Path, lowers: &[PathBuf], owner: Option<(u32, u32)>) -> Result<(), Error> {
    make_folder(&folder.join(FILES), 0o755)?;
    make_folder(&folder.join(WORK), 0o711)?;
    let below = lowers.first().map(fs::metadata).transpose().doing("cannot read a layer's root")?;
    let owner = owner.or(below.map(|root| (root.uid(), root.gid())));
    owner
        .map_or(Ok(()), |(uid, gid)| chown(folder.join(FILES), Some(uid), Some(gid)))
        .doing("cannot set a root's owner")
}

/// `upper` is the folder of a writable snapshot. With no upper folder there must be a lower one.
pub fn mount(upper: Option<&Path>, lowers: &[PathBuf], mut options: Vec<String>) -> SnapshotMount {
    let text = |path: &PathBuf| path.display().to_string();
    let (kind, source) = match (upper, lowers) {
        (Some(upper), []) => {
            options.extend(["rw", "rbind"].map(String::from));
            ("bind", text(&upper.join(FILES)))
        }
        (None, [only]) => {
            options.extend(["ro", "rbind"].map(String::from));
            ("bind", text(only))
        }
        _ => {
            let named =
                upper.into_iter().flat_map(|upper| [("workdir", upper.join(WORK)), ("upperdir", upper.join(FILES))]);
            options.extend(named.map(|(option, folder)| format!("{option}={}", folder.display())));
            options.extend([
                format!("lowerdir={}", Vec::from_iter(lowers.iter().map(text)).join(":")),
                "index=off".into(),
            ]);
            ("overlay", "overlay".into())
        }
    };
    SnapshotMount { kind: kind.into(), source, options }
}
