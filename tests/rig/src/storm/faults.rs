#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    io::{Read, Write},
    net::TcpStream,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::Command,
    thread::sleep,
    time::Duration,
};

use rustix::{
    process::{Pid, Resource, Rlimit, Signal, kill_process, prlimit},
    thread::{UnshareFlags, unshare_unsafe},
};

use super::{Dice, Replica, Scene, clients::Target};
use crate::{Daemon, Fault, files, output};

/// Longer than a lease lasts.
const LONG_PAUSE: Duration = Duration::from_secs(11);

pub fn own_mounts() {
    // SAFETY: only unsharing the table of file descriptors is unsound, and that is not asked for.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.expect("a mount namespace");
    output(Command::new("mount").args(["--make-rprivate", "/"]));
}

/// The second replica is ten minutes ahead, and the third ten behind. S3 allows fifteen.
pub fn clock(nth: usize) -> Vec<(&'static str, String)> {
    let library = format!("/usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", std::env::consts::ARCH);
    assert!(Path::new(&library).exists(), "{library} is missing: run tests/rig/install.sh as root");
    let wrong = |by: &str| {
        vec![("LD_PRELOAD", library.clone()), ("FAKETIME", by.into()), ("FAKETIME_DONT_FAKE_MONOTONIC", "1".into())]
    };
    [Vec::new(), wrong("+10m"), wrong("-10m")][nth].clone()
}

/// A small file system for a cache folder. It goes with the namespace at the latest.
pub struct Volume(PathBuf);

impl Volume {
    pub fn mount(folder: &Path) -> Self {
        output(Command::new("mount").args(["-t", "tmpfs", "-o", "size=160m", "tmpfs"]).arg(folder));
        Self(folder.into())
    }

    /// Read-only fails while a file is open for writing.
    fn remount(&self, how: &str) -> bool {
        Command::new("mount")
            .args(["-o", &format!("remount,{how}")])
            .arg(&self.0)
            .output()
            .is_ok_and(|ran| ran.status.success())
    }

    pub fn unmount(&self) {
        output(Command::new("umount").arg(&self.0));
    }
}

/// Flipped, truncated or zeroed.
fn spoil(mut bytes: Vec<u8>, dice: &mut Dice) -> Vec<u8> {
    let at = dice.below(bytes.len());
    match dice.below(3) {
        // Not the format byte, where damage cannot be told from a later version's record.
        0 if at != 4 && !bytes.is_empty() => bytes[at] ^= 0x40,
        1 => bytes.truncate(at),
        _ => bytes[at..].fill(0),
    }
    bytes
}

impl Scene<'_> {
    /// Does one fault, undoes what a real one would not leave behind, and names it.
    pub(super) fn strike(&mut self) -> String {
        let (kind, nth, mut dice) =
            (self.dice.below(22), self.dice.below(self.replicas.len()), Dice(self.dice.below(usize::MAX) as u64));
        let lasts = Duration::from_millis(50 + dice.below(400) as u64);
        let Replica { proxy, wire, volume } = &self.replicas[nth];
        let pid = Pid::from_raw(proxy.daemon.pid() as i32).expect("a process");
        let name = match kind {
            // The first replica lives through it all, so that what it leaks shows.
            0 | 1 => {
                let nth = nth.max(1);
                assert_eq!(self.replicas[nth].proxy.logged("panicked"), 0);
                self.replicas[nth].proxy.restart(&[]);
                self.world.targets.write()[nth] = Target::of(&self.replicas[nth].proxy);
                return format!("SIGKILL of replica {nth}");
            }
            2 => {
                let mut second = Daemon::command(&proxy.launch.binary);
                second.args([
                    "serve",
                    "--upstream",
                    "none.test",
                    "--listen",
                    "127.0.0.1:0",
                    "--admin-listen",
                    "127.0.0.1:0",
                    "--cache-dir",
                ]);
                assert!(!Daemon::start("a second proxy", second.arg(proxy.cache_dir())).exit_status().success());
                "a second process on its folder"
            }
            3 => {
                let most = rustix::process::getrlimit(Resource::Nofile).maximum;
                let limit = |current| {
                    prlimit(Some(pid), Resource::Nofile, Rlimit { current, maximum: most }).expect("our process")
                };
                limit(Some(12 + dice.below(20) as u64));
                sleep(lasts);
                limit(most);
                "too few descriptors"
            }
            4 => {
                kill_process(pid, Signal::STOP).expect("our process");
                sleep(if dice.below(12) == 0 { LONG_PAUSE } else { lasts });
                kill_process(pid, Signal::CONT).expect("our process");
                "a pause"
            }
            5 => {
                let ballast = volume.0.join("ballast");
                let _ = File::create(&ballast).and_then(|mut file| std::io::copy(&mut std::io::repeat(1), &mut file));
                sleep(lasts);
                let _ = fs::remove_file(ballast);
                "a full disk"
            }
            6 => {
                let has_worked = (0..20).any(|_| volume.remount("ro"));
                sleep(lasts);
                assert!(volume.remount("rw"));
                if has_worked { "a read-only disk" } else { "a disk too busy to make read-only" }
            }
            7..=10 => {
                let all = files(&proxy.cache_dir().join(if kind < 9 { "chunks" } else { "records" }));
                let Some(path) = all.get(dice.below(all.len())) else { return "no file to damage".into() };
                // In place, under whoever has it open.
                let _ = fs::read(path).and_then(|bytes| {
                    let (spoilt, file) = (spoil(bytes, &mut dice), File::options().write(true).open(path)?);
                    if dice.below(4) == 0 {
                        fs::remove_file(path)
                    } else {
                        file.write_all_at(&spoilt, 0).and_then(|()| file.set_len(spoilt.len() as u64))
                    }
                });
                sleep(lasts / 4);
                return format!("damage to {}", path.display());
            }
            11..=14 => {
                let fault = [
                    Fault::CutAfter(dice.below(1 << 20)),
                    Fault::Delay(Duration::from_secs(3)),
                    Fault::Trickle(300e3),
                    Fault::Throttle(1),
                    Fault::Status(500 + dice.below(5) as u16),
                    Fault::Flip(dice.below(2 << 20)),
                    Fault::Shorten(1 + dice.below(1 << 20)),
                    Fault::Page("text/html", "<html>Sign in</html>".into()),
                ][dice.below(8)]
                .clone();
                let name = format!("upstream: {fault:?}");
                // So that it is asked.
                let _ = self.replicas[nth]
                    .proxy
                    .admin
                    .request(reqwest::Method::POST, "/api/v1/purge")
                    .body(r#"{"image":"origin.test/app:moving"}"#)
                    .send();
                self.origin.inject(move |_| Some(fault.clone()));
                sleep(lasts);
                self.origin.inject(|_| None);
                return name;
            }
            15 => {
                let images = self.world.images.read();
                self.origin.push("app", super::clients::TAG, &images[dice.below(images.len())].0);
                "a tag that moves"
            }
            16 | 17 => {
                let (name, to) = [
                    ("S3 down", None),
                    ("S3 giving 503", Some(self.sick.address())),
                    ("S3 hanging", Some(&*self.s3.address)),
                ][dice.below(3)];
                wire.point_at(to.as_slice());
                wire.freeze(true);
                sleep(if name == "S3 hanging" { 4 * lasts } else { Duration::from_millis(10) });
                wire.freeze(false);
                sleep(lasts);
                wire.point_at(&[&self.s3.address]);
                wire.freeze(true);
                sleep(Duration::from_millis(10));
                wire.freeze(false);
                name
            }
            18..=20 => {
                let all = self.s3.list(if kind == 18 { "chunks/" } else { "records/" });
                let Some(object) = all.get(dice.below(all.len())) else { return "no object to damage".into() };
                match self.s3.get(&object.key).filter(|_| dice.below(2) == 0) {
                    Some(bytes) => self.s3.put(&object.key, spoil(bytes.into(), &mut dice).into()),
                    None => self.s3.delete(&object.key),
                }
                sleep(lasts / 4);
                return format!("damage to {}", object.key);
            }
            _ => {
                let layer = self.world.images.read()[0].0.layers[1].digest.clone();
                let request = format!("GET /v2/app/blobs/{layer} HTTP/1.1\r\nHost: localhost\r\n\r\n");
                let join = |nth: usize| {
                    let mut socket = TcpStream::connect(&proxy.address).ok()?;
                    rustix::net::sockopt::set_socket_recv_buffer_size(&socket, 4096).ok()?;
                    // Some say nothing, some half a request, and the rest all of it.
                    socket.write_all(&request.as_bytes()[..[0, 20, request.len(), request.len()][nth % 4]]).ok()?;
                    socket.set_nonblocking(true).ok().map(|()| socket)
                };
                let mut mob = Vec::from_iter((0..self.mob).filter_map(join));
                sleep(lasts);
                mob.iter_mut().for_each(|socket| drop(socket.read(&mut [0; 100])));
                "clients that stall, read a little and hang up"
            }
        };
        format!("{name}, for replica {nth}")
    }
}
