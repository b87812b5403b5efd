//! Shifts the owners of files for a container that has a user namespace.
//!
//! containerd does that by itself with id-mapped mounts, but FUSE allows those only from Linux 6.12. So while an image is
//! unfinished, such a container gets lower folders of its own: lazy ones that report shifted owners, and id-mapped real ones.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    os::fd::AsRawFd,
    path::Path,
    process::{Command, Stdio},
};

use rustix::{
    fs::CWD,
    mount::{MoveMountFlags, OpenTreeFlags, move_mount, open_tree},
};
use tonic::Code;

use crate::node::{Error, containerd::messages::Labels};

/// The labels of a snapshot that hold its maps of users and of groups, and the mount options that pass them on.
pub const MAP_LABELS: [(&str, &str); 2] =
    [("containerd.io/snapshot/uidmapping", "uidmap"), ("containerd.io/snapshot/gidmapping", "gidmap")];
const NOBODY: u32 = 65534;

/// For users and for groups: ranges, each as its first ID in the container, its first ID on the host, and its length.
#[derive(Clone)]
pub struct OwnerMaps([Vec<[u32; 3]>; 2]);

impl OwnerMaps {
    pub fn of(labels: &Labels) -> Result<Option<Self>, Error> {
        let [Some(users), Some(groups)] = MAP_LABELS.map(|(label, _)| labels.get(label)) else { return Ok(None) };
        let range = |text: &str| text.split(':').map(|id| id.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok();
        match [users, groups].map(|map| map.split(',').map(range).collect()) {
            [Some(users), Some(groups)] => Ok(Some(Self([users, groups]))),
            _ => Err(Error::Call {
                code: Code::InvalidArgument,
                message: "an ID map is not a list of container:host:size".into(),
            }),
        }
    }

    fn on_host(&self, map: usize, id: u32) -> u32 {
        let shift =
            |&[first, host, count]: &[u32; 3]| host.checked_add(id.checked_sub(first).filter(|&nth| nth < count)?);
        self.0[map].iter().find_map(shift).unwrap_or(NOBODY)
    }

    pub fn shift(&self, uid: u32, gid: u32) -> (u32, u32) {
        (self.on_host(0, uid), self.on_host(1, gid))
    }

    /// After four bytes, an access control list has entries of a tag, permissions and an ID.
    pub fn shift_acl(&self, acl: &[u8]) -> Vec<u8> {
        let mut acl = acl.to_vec();
        for [tag, _, _, _, id @ ..] in acl.get_mut(4..).unwrap_or_default().as_chunks_mut::<8>().0 {
            if let Some(map) = [2, 8].iter().position(|named| named == tag) {
                *id = self.on_host(map, u32::from_le_bytes(*id)).to_le_bytes();
            }
        }
        acl
    }

    /// Makes a user namespace with these maps. A program with threads cannot do that by itself.
    pub fn namespace(&self) -> io::Result<File> {
        let mut child =
            Command::new("unshare").args(["--user", "cat"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut open = || {
            // The echo shows that the namespace exists.
            child.stdin.as_mut().map(|input| input.write_all(b".")).transpose()?;
            child.stdout.as_mut().map(|output| output.read_exact(&mut [0])).transpose()?;
            for (name, map) in ["uid_map", "gid_map"].into_iter().zip(&self.0) {
                let lines = map.iter().map(|[first, host, count]| format!("{first} {host} {count}\n"));
                fs::write(format!("/proc/{}/{name}", child.id()), String::from_iter(lines))?;
            }
            File::open(format!("/proc/{}/ns/user", child.id()))
        };
        let namespace = open();
        child.wait().and(namespace)
    }
}

/// Mounts a folder on `place`, with the owners that its files have in the user namespace.
#[expect(unsafe_code, reason = "rustix lacks mount_setattr")]
pub fn mount_shifted(folder: &Path, place: &Path, namespace: &File) -> io::Result<()> {
    let tree = open_tree(CWD, folder, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let attr_set = libc::MOUNT_ATTR_IDMAP | libc::MOUNT_ATTR_RDONLY;
    let change = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: namespace.as_raw_fd() as u64 };
    let (tree_fd, size) = (tree.as_raw_fd(), size_of_val(&change));
    // SAFETY: The kernel only reads the empty name and the structure, whose size it is told.
    if unsafe {
        libc::syscall(libc::SYS_mount_setattr, tree_fd, c"".as_ptr(), libc::AT_EMPTY_PATH, &raw const change, size)
    } != 0
    {
        return Err(io::Error::last_os_error());
    }
    fs::create_dir_all(place)?;
    Ok(move_mount(&tree, "", CWD, place, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn owners_are_shifted_by_their_own_range_in_attributes_and_in_lists() {
        let maps = |users: &str| {
            OwnerMaps::of(&[(MAP_LABELS[0].0.into(), users.into()), (MAP_LABELS[1].0.into(), "0:500:9".into())].into())
        };
        let owners = maps("0:1000:10,20:3000:5").unwrap().unwrap();
        assert_eq!([0, 9, 24].map(|id| owners.shift(id, id)), [(1000, 500), (1009, NOBODY), (3004, NOBODY)]);
        let acl = |[owner, user, group]: [u32; 3]| [2, 1, owner, 2, user, 8, group].map(u32::to_le_bytes).concat();
        assert_eq!(owners.shift_acl(&acl([1, 1, 1])), acl([1, 1001, 501]));
        assert!(maps("0:1000").is_err());
    }
}
