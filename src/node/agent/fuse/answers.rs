//! Answers the FUSE requests that need only the layer's table of files.

use rustix::{fs::FileType, io::Errno};

use super::wire::{FuseRequest, op, put};
use crate::{
    base::clock::Timestamp,
    node::agent::idmap::OwnerMaps,
    soci::{FileTree, tar::Kind},
};

/// The kernel may keep names, misses and attributes for this many seconds.
const FOR_EVER: u64 = u32::MAX as u64;
/// These ask for asynchronous reads and direct reads, listings with attributes, parallel lookups, larger reads and cached
/// links.
const FEATURES: u32 = 1 | 1 << 15 | 1 << 13 | 1 << 18 | 1 << 22 | 1 << 23;
/// This feature costs a request for each file that is opened, so only a layer with access control lists asks for it.
const ACLS: u32 = 1 << 20;
const ACL_PREFIX: &[u8] = b"system.posix_acl_";
/// This many reads of one layer may be under way at once.
const READS_AHEAD: u16 = 256;
const PAGES_IN_A_READ: u16 = 256;

pub struct TreeAnswers<'a> {
    pub tree: &'a FileTree,
    pub owners: Option<&'a OwnerMaps>,
    pub pulled_at: Timestamp,
}

pub fn type_of(kind: Kind) -> FileType {
    match kind {
        Kind::File | Kind::HardLink => FileType::RegularFile,
        Kind::Symlink => FileType::Symlink,
        Kind::Char => FileType::CharacterDevice,
        Kind::Block => FileType::BlockDevice,
        Kind::Folder => FileType::Directory,
        Kind::Fifo => FileType::Fifo,
    }
}

impl TreeAnswers<'_> {
    pub fn to(&self, request: &FuseRequest<'_>) -> Result<Vec<u8>, Errno> {
        let (tree, number, mut answer) = (self.tree, request.file(), Vec::new());
        let file = tree.files().get(number as usize).ok_or(Errno::STALE)?;
        match request.opcode() {
            op::INIT => {
                let has_acls = (0..tree.files().len() as u32)
                    .flat_map(|own| tree.xattrs(own))
                    .any(|(key, _)| key.starts_with(ACL_PREFIX));
                let features = request.argument(12) & (FEATURES | if has_acls { ACLS } else { 0 });
                // The third field turns the kernel's read-ahead off.
                put(&mut answer, &[], &[7, 31, 0, features]);
                answer.extend([READS_AHEAD; 2].map(u16::to_ne_bytes).concat());
                put(&mut answer, &[], &[4096, 1]);
                answer.extend(PAGES_IN_A_READ.to_ne_bytes());
                answer.resize(64, 0);
            }
            op::LOOKUP => self.entry(&mut answer, tree.find(file, request.name(0))),
            op::GETATTR => {
                put(&mut answer, &[FOR_EVER], &[0, 0]);
                self.attributes(&mut answer, number);
            }
            op::READLINK => answer.extend(tree.target(file)),
            op::READDIRPLUS => {
                let wanted = request.read();
                let dots = [(&b"."[..], number), (b"..", file.parent)].into_iter().skip(wanted.offset as usize);
                let names = dots.chain(tree.children(file, (wanted.offset as usize).saturating_sub(2)));
                for ((name, child), next) in names.zip(wanted.offset + 1..) {
                    let (length, kind) = (answer.len(), type_of(tree.files()[child as usize].kind).as_raw_mode() >> 12);
                    self.entry(&mut answer, Some(child));
                    put(&mut answer, &[u64::from(child) + 1, next], &[name.len() as u32, kind]);
                    answer.extend(name);
                    answer.resize(answer.len().next_multiple_of(8), 0);
                    if answer.len() > wanted.size as usize {
                        answer.truncate(length);
                        break;
                    }
                }
            }
            op::GETXATTR => {
                let (key, value) = tree.xattrs(number).find(|(key, _)| *key == request.name(8)).ok_or(Errno::NODATA)?;
                let owners = self.owners.filter(|_| key.starts_with(ACL_PREFIX));
                return sized(request, owners.map_or_else(|| value.into(), |owners| owners.shift_acl(value)));
            }
            op::LISTXATTR => {
                return sized(request, tree.xattrs(number).flat_map(|(key, _)| [key, b"\0"].concat()).collect());
            }
            op::STATFS => {
                put(&mut answer, &[0, 0, 0, tree.files().len() as u64, 0], &[4096, 255, 4096, 0, 0, 0, 0, 0, 0, 0])
            }
            // overlayfs asks for a file's flags as it copies the file up, and goes on only after this error.
            op::IOCTL => return Err(Errno::NOTTY),
            // After this error the kernel opens, flushes and seeks by itself.
            _ => return Err(Errno::NOSYS),
        }
        Ok(answer)
    }

    /// An entry with no file tells the kernel to remember the miss.
    fn entry(&self, answer: &mut Vec<u8>, file: Option<u32>) {
        put(answer, &[file.map_or(0, |file| u64::from(file) + 1), 0, FOR_EVER, FOR_EVER], &[0, 0]);
        self.attributes(answer, file.unwrap_or(0));
    }

    fn attributes(&self, answer: &mut Vec<u8>, number: u32) {
        let file = &self.tree.files()[number as usize];
        let time = file.modified.unwrap_or(self.pulled_at.0 * 1_000_000);
        let (seconds, nanos) = (time / 1_000_000_000, (time % 1_000_000_000) as u32);
        let (uid, gid) = self.owners.map_or((file.uid, file.gid), |owners| owners.shift(file.uid, file.gid));
        let (mode, blocks) =
            (type_of(file.kind).as_raw_mode() | u32::from(file.permissions), file.size.div_ceil(4096) * 8);
        let wide = [u64::from(number) + 1, file.size, blocks, seconds, seconds, seconds];
        put(answer, &wide, &[nanos, nanos, nanos, mode, file.links, uid, gid, file.device(), 4096, 0]);
    }
}

/// A request with no room asks for the value's size.
fn sized(request: &FuseRequest<'_>, value: Vec<u8>) -> Result<Vec<u8>, Errno> {
    match request.argument(0) as usize {
        0 => Ok([value.len() as u32, 0].map(u32::to_ne_bytes).concat()),
        room if room < value.len() => Err(Errno::RANGE),
        _ => Ok(value),
    }
}
