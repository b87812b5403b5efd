//! Puts pages of lazy files into the kernel's page cache before a container asks for them.
//!
//! A helper process opens each file through its mount, and has the kernel read the pages from the agent. The agent must not
//! do that itself, nor send `FUSE_NOTIFY_STORE`. Both can wait, beyond any signal, for an answer from the agent. If it were
//! killed just then it could never end, and so its successor could never start and give that answer.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, Read},
    num::NonZero,
    ops::Range,
    os::{
        fd::{AsFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use rustix::{
    fs::{Advice, Mode, OFlags, fadvise, open},
    io::Errno,
    net::{AddressFamily, SendFlags, SocketFlags, SocketType, send, socketpair},
};
use tokio::time::sleep;

/// The helper ends when it has had nothing to do for this long.
const IDLE: Duration = Duration::from_secs(10);
const START_AGAIN_AFTER: Duration = Duration::from_secs(1);
/// The kernel reads no more than this for one piece of advice, on a mount whose read-ahead is off.
const STEP: u64 = 128 << 10;
/// An order is the path's length, the path, and the ranges. It has room for a frame's pages and the longest path.
const LARGEST_ORDER: usize = 16 << 10;

static HELPER: Mutex<Option<Helper>> = Mutex::new(None);
static HELPER_ID: AtomicU32 = AtomicU32::new(u32::MAX);

struct Helper {
    /// This is `None` if it could not be started.
    orders: Option<OwnedFd>,
    began: Instant,
    used_at: Instant,
}

fn start_helper() -> io::Result<OwnedFd> {
    let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let mut child =
        Command::new("/proc/self/exe").args(["agent", "--push"]).stdin(theirs).stdout(Stdio::null()).spawn()?;
    HELPER_ID.store(child.id(), Relaxed);
    thread::Builder::new().name("pusher".into()).spawn(move || child.wait())?;
    Ok(ours)
}

/// Whether a read is the helper's, and so says nothing of what a container needs.
pub fn is_helper(thread: u32) -> bool {
    thread == HELPER_ID.load(Relaxed)
}

pub fn end_if_idle() {
    HELPER.lock().take_if(|helper| helper.used_at.elapsed() > IDLE);
}

/// Asks for these ranges of the file at `path`. Returns false if the helper is too busy to take that now.
pub fn try_push(path: &Path, ranges: &[Range<u64>]) -> bool {
    let (path, mut order) = (path.as_os_str().as_bytes(), Vec::new());
    order.put_u32_ne(path.len() as u32);
    order.put_slice(path);
    ranges.iter().flat_map(|range| [range.start, range.end]).for_each(|offset| order.put_u64_ne(offset));
    let (held, now) = (&mut *HELPER.lock(), Instant::now());
    held.take_if(|helper| helper.orders.is_none() && helper.began.elapsed() > START_AGAIN_AFTER);
    let helper = held.get_or_insert_with(|| Helper { orders: start_helper().ok(), began: now, used_at: now });
    helper.used_at = now;
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    match helper.orders.as_ref().filter(|_| order.len() <= LARGEST_ORDER).map(|orders| send(orders, &order, flags)) {
        Some(Err(Errno::AGAIN)) => return false,
        Some(Err(_)) => helper.orders = None,
        _ => {}
    }
    true
}

pub async fn push(path: &Path, ranges: &[Range<u64>]) {
    while !try_push(path, ranges) {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Runs the helper, until the agent closes its standard input.
pub fn serve_pushes() -> io::Result<()> {
    let (mut orders, mut room) = (File::from(io::stdin().as_fd().try_clone_to_owned()?), vec![0; LARGEST_ORDER]);
    while let length @ 1.. = orders.read(&mut room)? {
        let mut order = &room[..length];
        let length = order.try_get_u32_ne()? as usize;
        let (path, mut ranges) = order.split_at_checked(length).ok_or(io::ErrorKind::InvalidData)?;
        // The mount may have gone meanwhile.
        let Ok(file) = open(OsStr::from_bytes(path), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) else { continue };
        while let (Ok(start), Ok(end)) = (ranges.try_get_u64_ne(), ranges.try_get_u64_ne()) {
            for at in (start..end).step_by(STEP as usize) {
                let _ = fadvise(&file, at, NonZero::new(STEP.min(end - at)), Advice::WillNeed);
            }
        }
    }
    Ok(())
}
