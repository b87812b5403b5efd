//! Serves one lazy layer on one FUSE connection, from a thread of its own.
//!
//! The files never change, and their numbers come from the layer's table, so the kernel may cache everything for ever, and
//! the next agent needs only the descriptor. A read that must wait is answered by a task, and is noted in a `journal` until
//! then. The protocol is spoken here, because the libraries for it begin with a handshake, or block a thread on each read.

mod answers;
mod journal;
mod wire;

use std::{
    ffi::CString,
    fs::{self, File},
    io::{self, IoSlice, Read, Write},
    os::fd::{AsRawFd, OwnedFd},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytes::Bytes;
use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    fs::{OFlags, fcntl_setfl},
    io::Errno,
    mount::{MountFlags, mount},
};
use tokio::{runtime::Handle, sync::watch, time::sleep};
use tracing::error;

pub use self::answers::type_of;
use self::{
    answers::TreeAnswers,
    journal::ReadJournal,
    wire::{FuseRequest, PendingRead, op},
};
use super::{ahead::ReadAhead, idmap::OwnerMaps, layer::Layer, pusher};
use crate::base::tasks::{start_job, unblock};

/// The kernel wants room for the longest write, although it sends none.
const REQUEST_ROOM: usize = 16 << 10;
/// This notice has the kernel send again the requests that a killed agent had taken. Linux before 6.9 refuses it.
const RESEND: i32 = 7;
const NICENESS: i32 = -10;
/// A container's requests come in runs, and waking this thread takes longer than answering. So it waits for the next one
/// without sleeping, for this long.
const AWAKE_FOR: Duration = Duration::from_micros(80);

/// Dropping this stops the thread, and leaves the mount to whoever else holds the descriptor.
pub struct FuseServer {
    stop: Arc<File>,
    thread: Option<thread::JoinHandle<()>>,
}

struct FuseSession {
    device: File,
    layer: Arc<Layer>,
    owners: Option<OwnerMaps>,
    journal: ReadJournal,
    is_over: watch::Sender<bool>,
}

/// Mounts a file system that nobody serves yet, and returns its connection.
pub fn mount_on(place: &Path) -> io::Result<OwnedFd> {
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let options =
        format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions", device.as_raw_fd());
    fs::create_dir_all(place)?;
    mount("soci-proxy", place, "fuse.soci-proxy", MountFlags::RDONLY, CString::new(options)?.as_c_str())?;
    Ok(device.into())
}

impl FuseServer {
    /// `after_crash` says that an agent which served this connection has ended without handing it over.
    pub fn start(
        device: OwnedFd,
        layer: Arc<Layer>,
        owners: Option<OwnerMaps>,
        (place, journal): (&Path, &Path),
        after_crash: bool,
    ) -> io::Result<Self> {
        fcntl_setfl(&device, OFlags::NONBLOCK)?;
        let (journal, inherited) = ReadJournal::open(journal)?;
        let session =
            Arc::new(FuseSession { device: device.into(), layer, owners, journal, is_over: Default::default() });
        if after_crash {
            let _ = (&session.device).write(&wire::header(0, RESEND, 0));
        }
        let (stop, runtime) = (Arc::new(File::from(eventfd(0, EventfdFlags::CLOEXEC)?)), Handle::current());
        let (stopped, ahead) = (stop.clone(), ReadAhead::new(session.layer.clone(), place));
        let thread = thread::Builder::new().name("fuse".into()).spawn(move || {
            let _runtime = runtime.enter();
            // An answer to a request that has been answered, or sent again, is refused and does no harm.
            inherited.into_iter().for_each(|(slot, read)| session.answer_later(slot, read));
            session.serve(&stopped, ahead);
            session.is_over.send_replace(true);
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }

    /// Whether the mount has ended, with every overlay that was built on it.
    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(thread::JoinHandle::is_finished)
    }
}

impl Drop for FuseServer {
    fn drop(&mut self) {
        let _ = (&*self.stop).write(&1_u64.to_ne_bytes());
        self.thread.take().map(thread::JoinHandle::join);
    }
}

impl FuseSession {
    fn serve(self: &Arc<Self>, stop: &File, mut ahead: ReadAhead) {
        // A container waits for this thread, which must not wait for those that decode and inflate.
        let _ = rustix::process::nice(NICENESS);
        let (mut room, mut awake_until) = (vec![0; REQUEST_ROOM], Instant::now());
        loop {
            let mut watched = [PollFd::new(&self.device, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
            let is_awake = Instant::now() < awake_until;
            match poll(&mut watched, is_awake.then_some(&Timespec::default())) {
                Ok(0) => {
                    thread::yield_now();
                    continue;
                }
                Ok(_) if !watched[1].revents().is_empty() => return,
                _ => {}
            }
            let request = match (&self.device).read(&mut room) {
                Ok(length) => FuseRequest(&room[..length]),
                Err(cause) if matches!(Errno::from_io_error(&cause), Some(Errno::NODEV | Errno::CONNABORTED)) => return,
                Err(_) => continue,
            };
            let answer =
                catch_unwind(AssertUnwindSafe(|| self.answer(&request, &mut ahead))).unwrap_or(Some(Err(Errno::IO)));
            if let Some(answer) = answer {
                self.reply(request.unique(), answer);
                if !pusher::is_helper(request.read().thread) {
                    awake_until = Instant::now() + AWAKE_FOR;
                }
            }
        }
    }

    /// Returns `None` for a request that needs no answer, or gets it later.
    fn answer(self: &Arc<Self>, request: &FuseRequest<'_>, ahead: &mut ReadAhead) -> Option<Result<Bytes, Errno>> {
        // A read goes on after a signal, as one from a disk does.
        if matches!(request.opcode(), op::FORGET | op::BATCH_FORGET | op::INTERRUPT) {
            return None;
        }
        let Ok(tree) = self
            .layer
            .tree()
            .inspect_err(|error| error!(image = self.layer.source.image, %error, "a layer cannot be served"))
        else {
            return Some(Err(Errno::IO));
        };
        if self.layer.is_unfinished() {
            self.layer.pace.note_activity();
        }
        if request.opcode() != op::READ {
            return Some(
                TreeAnswers { tree, owners: self.owners.as_ref(), pulled_at: self.layer.source.pulled_at }
                    .to(request)
                    .map(Bytes::from),
            );
        }
        let (read, file) = (request.read(), request.file());
        let data = tree.files()[file as usize].data();
        let bytes = read.within(data.end - data.start);
        if bytes.is_empty() {
            return Some(Ok(Bytes::new()));
        }
        if !pusher::is_helper(read.thread) {
            ahead.note(file, &data, bytes.clone());
        }
        if let Some(content) = self.layer.read_at_once((file, data.start), &bytes) {
            return Some(Ok(content));
        }
        self.answer_later(self.journal.note(&read), read);
        None
    }

    fn answer_later(self: &Arc<Self>, slot: u64, read: PendingRead) {
        let this = self.clone();
        start_job("a container's read", async move {
            let (layer, mut is_over) = (this.layer.clone(), this.is_over.subscribe());
            let fetch = async {
                let size = match layer.loaded_tree() {
                    Some(tree) => tree.files().get(read.file as usize).map(|file| file.size),
                    None => {
                        let layer = layer.clone();
                        unblock(move || layer.tree().ok()?.files().get(read.file as usize).map(|file| file.size)).await
                    }
                };
                layer.read(read.file, read.within(size.ok_or(Errno::IO)?)).await.map(Bytes::from).map_err(|_| Errno::IO)
            };
            let answer = tokio::select! {
                answer = Box::pin(fetch) => answer,
                () = until_killed(read.thread) => Err(Errno::INTR),
                // The next agent finds the read in the journal.
                _ = is_over.wait_for(|&is_over| is_over) => return,
            };
            this.reply(read.unique, answer);
            this.journal.clear(slot);
        });
    }

    fn reply(&self, unique: u64, answer: Result<Bytes, Errno>) {
        let (code, body) = answer.map_or_else(|errno| (-errno.raw_os_error(), Bytes::new()), |body| (0, body));
        // This fails only if nobody waits for the answer any more.
        let _ = (&self.device)
            .write_vectored(&[IoSlice::new(&wire::header(body.len(), code, unique)), IoSlice::new(&body)]);
    }
}

/// Returns once the thread has been killed. It cannot end, and nor can its pod, until its read has been answered.
async fn until_killed(thread: u32) {
    loop {
        sleep(Duration::from_secs(1)).await;
        let status = fs::read_to_string(format!("/proc/{thread}/status")).unwrap_or_default();
        let pending = status.lines().filter_map(|line| line.strip_prefix("SigPnd:").or(line.strip_prefix("ShdPnd:")));
        if pending
            .filter_map(|mask| u64::from_str_radix(mask.trim(), 16).ok())
            .any(|mask| mask & 1 << (libc::SIGKILL - 1) != 0)
        {
            return;
        }
    }
}
