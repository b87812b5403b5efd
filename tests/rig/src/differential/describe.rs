//! Reads every field of every file under a folder.
//!
//! It leaves out what differs between two full pulls, or between file systems: inode numbers, blocks, the times of last
//! access and change, and a folder's size and link count.

use std::{
    collections::{BTreeMap, HashMap},
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use crate::digest;

#[derive(Debug)]
pub struct File {
    facts: String,
    modified: Option<SystemTime>,
}

pub type Files = BTreeMap<PathBuf, File>;

pub fn files(root: &Path) -> Files {
    let (mut files, mut first_names, mut pending) = (Files::new(), HashMap::new(), vec![PathBuf::new()]);
    while let Some(name) = pending.pop() {
        let path = root.join(&name).components().collect::<PathBuf>();
        let mut read = || {
            let status = fs::symlink_metadata(&path)?;
            let mut facts = format!("{:o} {}:{} {:?}", status.mode(), status.uid(), status.gid(), xattrs(&path)?);
            if status.is_dir() {
                let mut names =
                    fs::read_dir(&path)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
                names.sort();
                pending.extend(names.iter().map(|child| name.join(child)));
            } else {
                let first = first_names.entry((status.dev(), status.ino())).or_insert_with(|| name.clone());
                facts += &format!(
                    " {} bytes, {} links, device {}, as {first:?}",
                    status.size(),
                    status.nlink(),
                    status.rdev()
                );
            }
            if status.is_file() {
                facts += &digest(&fs::read(&path)?)[6..23];
            } else if status.is_symlink() {
                facts += &format!(" to {:?}", fs::read_link(&path)?);
            }
            io::Result::Ok(File { facts, modified: status.modified().ok() })
        };
        let file = read().unwrap_or_else(|error| File { facts: error.to_string(), modified: None });
        files.insert(name, file);
    }
    files
}

/// overlayfs lists a whiteout, as a name that cannot be opened, in a folder that no other layer has.
pub fn without_stray_whiteouts(mut files: Files) -> Files {
    files.retain(|_, file| file.facts != io::Error::from(rustix::io::Errno::NOENT).to_string());
    files
}

fn xattrs(path: &Path) -> io::Result<BTreeMap<String, String>> {
    let (mut names, mut value) = (vec![0; 4096], vec![0; 4096]);
    let length = rustix::fs::llistxattr(path, &mut names[..])?;
    let read = |name: &[u8]| {
        let length = rustix::fs::lgetxattr(path, name, &mut value[..])?;
        Ok((name.escape_ascii().to_string(), value[..length].escape_ascii().to_string()))
    };
    names[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(read).collect()
}

/// A time that the full pull took from the clock, since `began`, is not the image's, and matches any other.
pub fn differences(full: &Files, lazy: &Files, began: SystemTime) -> Vec<String> {
    let during_pull = began - Duration::from_secs(2)..SystemTime::now() + Duration::from_secs(2);
    let is_same = |name: &PathBuf| {
        full.get(name).zip(lazy.get(name)).is_some_and(|(full, lazy)| {
            let is_of_pull = full.modified.is_some_and(|time| during_pull.contains(&time));
            full.facts == lazy.facts && (is_of_pull || full.modified == lazy.modified)
        })
    };
    let names = full.keys().chain(lazy.keys().filter(|name| !full.contains_key(*name)));
    let differing = names.filter(|name| !is_same(name));
    differing.map(|name| format!("{name:?}:\n  full {:?}\n  lazy {:?}", full.get(name), lazy.get(name))).collect()
}
