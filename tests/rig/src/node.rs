//! A real node: containerd, runc and the SOCI snapshotter, in network, mount and PID namespaces of
//! their own. Ending its first process removes every daemon and mount.

use std::{
    env,
    ffi::OsStr,
    fs,
    os::unix::net::UnixStream,
    process::{self, Command},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Daemon, Network, eventually, installed, output};

/// `/etc` and `/var/lib` become the node's own. The first process then only reaps the others.
const INIT: &str = r#"
set -e
cd "$0"
mkdir etc etc-work lib
mount -t overlay -o "lowerdir=/etc,upperdir=$0/etc,workdir=$0/etc-work" overlay /etc
mount --bind lib /var/lib
mount -t tmpfs tmpfs /run
rm -rf /etc/containerd /etc/soci-snapshotter-grpc /etc/hosts /etc/resolv.conf
mkdir -p /run/soci-snapshotter-grpc /var/lib/soci-snapshotter-grpc
: >/etc/resolv.conf
echo ready
while :; do sleep 3600 & wait; done
"#;

const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";

const CONTAINERD: &str = r#"version = 3
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.nri.v1.nri"]

[proxy_plugins.soci]
type = "snapshot"
address = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock"
exports = { root = "/var/lib/soci-snapshotter-grpc", enable_remote_snapshot_annotations = "true" }

[plugins."io.containerd.transfer.v1.local"]
unpack_config = [{ platform = "linux", snapshotter = "soci" }, { platform = "linux", snapshotter = "overlayfs" }]
"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Snapshotter {
    Soci,
    Overlay,
}

pub struct Node {
    snapshotter: Snapshotter,
    /// Of its first process, as seen from outside.
    pid: u32,
    soci: Option<Daemon>,
    containerd: Option<Daemon>,
    init: Daemon,
    _folder: TempDir,
}

impl Node {
    pub fn start(network: &Network, snapshotter: Snapshotter) -> Self {
        let mut node = Self::boot(network, snapshotter);
        node.write("/etc/containerd/config.toml", CONTAINERD);
        // The snapshotter speaks plain HTTP only to a host that has an insecure mirror.
        let mirror =
            |name| format!("[[resolver.host.\"{name}\".mirrors]]\nhost = \"http://{name}\"\ninsecure = true\n");
        node.write(
            SNAPSHOTTER_CONFIG,
            &format!("[pull_modes.soci_v1]\nenable = true\n{}", Network::NAMES.map(mirror).concat()),
        );
        if snapshotter == Snapshotter::Soci {
            node.start_snapshotter();
        }
        node.containerd = Some(node.daemon("containerd", &[], "/run/containerd/containerd.sock"));
        node
    }

    fn boot(network: &Network, snapshotter: Snapshotter) -> Self {
        let (folder, mut unshare) = (crate::scratch(), Daemon::command("unshare"));
        unshare.args(["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]);
        let mut init = Daemon::start("the node", unshare.args(["bash", "-c", INIT]).arg(folder.path()));
        init.until("it is ready", |init| init.log().contains("ready").then_some(()));
        let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", init.pid())).expect("a child");
        let pid = children.trim().parse().expect("one child");
        let node = Self { snapshotter, pid, soci: None, containerd: None, init, _folder: folder };
        network.connect(pid, || node.command("ip"));
        let names = Network::NAMES.map(|name| name.split(':').next().unwrap_or(name)).join(" ");
        node.write("/etc/hosts", &format!("127.0.0.1 localhost\n{} {names}\n", Network::HOST));
        node
    }

    /// A program to run on the node, where the installed ones come first.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Daemon::command("nsenter");
        command.env("PATH", format!("{}:{}", installed("bin").display(), env::var("PATH").unwrap_or_default()));
        command.args(["--target", &self.pid.to_string(), "--net", "--mount", "--pid", "--uts", "--ipc"]);
        command.args(["setpriv", "--pdeathsig", "KILL"]).arg(program);
        command
    }

    fn path(&self, inside: &str) -> String {
        format!("/proc/{}/root{inside}", self.pid)
    }

    fn write(&self, path: &str, text: &str) {
        let folder = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
        fs::create_dir_all(self.path(folder)).and_then(|()| fs::write(self.path(path), text)).expect("a node's file");
    }

    fn daemon(&self, program: &str, arguments: &[&str], socket: &str) -> Daemon {
        let mut daemon = Daemon::start(program, self.command(program).args(arguments));
        daemon.until("it listens", |_| UnixStream::connect(self.path(socket)).ok());
        daemon
    }

    /// Kills any that runs.
    pub fn start_snapshotter(&mut self) {
        self.soci = None;
        eventually("the snapshotter ends", || UnixStream::connect(self.path(SNAPSHOTTER_SOCKET)).err());
        let arguments =
            ["-address", SNAPSHOTTER_SOCKET, "-config", SNAPSHOTTER_CONFIG, "-root", "/var/lib/soci-snapshotter-grpc"];
        self.soci = Some(self.daemon("snapshotter", &arguments, SNAPSHOTTER_SOCKET));
    }

    pub fn ctr(&self, subcommand: &str) -> Command {
        let mut command = self.command("ctr");
        command.args(subcommand.split(' '));
        command.env("CONTAINERD_SNAPSHOTTER", if self.snapshotter == Snapshotter::Soci { "soci" } else { "overlayfs" });
        command
    }

    pub fn pull_command(&self, image: &str) -> Command {
        let mut command = self.ctr("images pull --plain-http");
        command.arg(image);
        command
    }

    pub fn pull(&self, image: &str) {
        output(&mut self.pull_command(image));
    }

    /// Runs a container to its end, and gives its output.
    pub fn run(&self, image: &str, command: &[&str]) -> String {
        // The name becomes a control group, and those are shared by the whole machine.
        static CONTAINERS: AtomicU32 = AtomicU32::new(0);
        let name = format!("soci-proxy-rig-{}-{}", process::id(), CONTAINERS.fetch_add(1, Relaxed));
        output(self.ctr("run --rm").args(["--cgroup", &format!("/{name}"), image, &name]).args(command))
    }

    /// The digest that containerd holds for an image.
    pub fn digest_of(&self, image: &str) -> String {
        let listed = output(self.ctr("images list").arg(format!("name=={image}")));
        listed.split_whitespace().find(|word| word.starts_with("sha256:")).expect("a listed image").to_owned()
    }

    /// How many layers are mounted lazily.
    pub fn fuse_mounts(&self) -> usize {
        let mounts = fs::read_to_string(format!("/proc/{}/mounts", self.pid)).expect("the node's mounts");
        mounts
            .lines()
            .filter(|mount| mount.contains("/var/lib/soci-snapshotter-grpc/") && mount.contains(" fuse"))
            .count()
    }

    /// All that its network interface has received.
    pub fn bytes_received(&self) -> u64 {
        let devices = fs::read_to_string(format!("/proc/{}/net/dev", self.pid)).expect("the node's interfaces");
        let counters = devices.split_once("eth0:").expect("eth0").1;
        counters.split_whitespace().next().and_then(|bytes| bytes.parse().ok()).expect("a byte count")
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        // `unshare` ends only when the namespace is empty, so the folder is free to remove after that.
        if let Some(pid) = Pid::from_raw(self.pid as i32)
            && kill_process(pid, Signal::KILL).is_ok()
        {
            self.init.exit_status();
        }
    }
}
