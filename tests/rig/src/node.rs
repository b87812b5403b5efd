//! A real node: containerd, runc and a snapshotter, in network, mount and PID namespaces of
//! their own. Ending its first process removes every daemon and mount.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsStr,
    fs,
    os::unix::net::UnixStream,
    path::Path,
    process::{self, Command},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Authority, Daemon, Network, eventually, installed, output, process::printed};

/// `/etc` and `/var/lib` become the node's own. The first process then only reaps the others.
const INIT: &str = r#"
set -e
cd "$0"
mkdir etc etc-work lib
mount -t overlay -o "lowerdir=/etc,upperdir=$0/etc,workdir=$0/etc-work" overlay /etc
mount --bind lib /var/lib
mount -t tmpfs tmpfs /run
rm -rf /etc/containerd /etc/soci-snapshotter-grpc /etc/soci-proxy /etc/systemd/system /etc/kubernetes /etc/hosts /etc/resolv.conf
mkdir -p /run/soci-snapshotter-grpc /var/lib/soci-snapshotter-grpc
: >/etc/resolv.conf
echo ready
while :; do sleep 3600 & wait; done
"#;

const SNAPSHOTTER_SOCKET: &str = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock";
const SNAPSHOTTER_CONFIG: &str = "/etc/soci-snapshotter-grpc/config.toml";
const AGENT_SOCKET: &str = "/run/soci-proxy/agent/agent.sock";

const CONTAINERD_SOCKET: &str = "/run/containerd/containerd.sock";

const CONTAINERD: &str = r#"version = 3
disabled_plugins = ["io.containerd.nri.v1.nri"]

[plugins."io.containerd.cri.v1.images"]
snapshotter = "soci"
disable_snapshot_annotations = false

[proxy_plugins.soci]
type = "snapshot"
address = "/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock"
exports = { root = "/var/lib/soci-snapshotter-grpc", enable_remote_snapshot_annotations = "true" }

[plugins."io.containerd.transfer.v1.local"]
unpack_config = [{ platform = "linux", snapshotter = "soci" }, { platform = "linux", snapshotter = "overlayfs" }]
"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Snapshotter {
    Agent,
    Soci,
    Overlay,
}

impl Snapshotter {
    /// The one that `node-config` chooses with these arguments.
    pub fn chosen_by(arguments: &[&str]) -> Self {
        match arguments.iter().find(|word| ["containerd", "parallel", "--no-agent"].contains(word)) {
            Some(&"containerd") => Self::Overlay,
            Some(_) => Self::Soci,
            None => Self::Agent,
        }
    }
}

pub struct Node {
    snapshotter: Snapshotter,
    /// Of its first process, as seen from outside.
    pub pid: u32,
    pub agent: Option<Daemon>,
    soci: Option<Daemon>,
    containerd: Option<Daemon>,
    init: Daemon,
    _folder: TempDir,
}

impl Node {
    /// It speaks plain HTTP.
    pub fn start(network: &Network, snapshotter: Snapshotter) -> Self {
        Self::boot(network, snapshotter).by_hand("", &plain_mirrors())
    }

    /// `node-config` sets it up with further `arguments`, for the proxy at `proxy.test:5000` and the registry at
    /// `origin.test:5002`, both over plain HTTP.
    pub fn configured(network: &Network, binary: impl AsRef<OsStr>, arguments: &[&str]) -> Self {
        let mut node = Self::boot(network, Snapshotter::chosen_by(arguments));
        node.write("/etc/containerd/certs.d/origin.test:5002/hosts.toml", "server = 'http://origin.test:5002'\n");
        let own = "node-config --apply --registry origin.test:5002 --proxy http://proxy.test:5000 --plain-http";
        output(node.command(binary).args(own.split(' ')).args(arguments));
        node.start_daemons();
        node
    }

    /// It receives only what a start needs. The background fetch pauses only once the first layer is mounted, and only
    /// for 30 s, so what it adds to a count of bytes depends on the machine's speed.
    pub fn without_background_fetch(network: &Network) -> Self {
        Self::boot(network, Snapshotter::Soci).by_hand("", &(plain_mirrors() + "[background_fetch]\ndisable = true\n"))
    }

    /// It pulls in full, in parallel parts, with the settings of EKS's GPU nodes.
    pub fn parallel(network: &Network, snapshotter: Snapshotter) -> Self {
        let containerd = "max_concurrent_downloads = 20\nconcurrent_layer_fetch_buffer = 16777216\n";
        let soci = "[content_store]\ntype = 'containerd'\n[pull_modes.parallel_pull_unpack]\nenable = true\n\
                    max_concurrent_downloads_per_image = 20\nconcurrent_download_chunk_size = '16mb'\n\
                    max_concurrent_unpacks_per_image = 12\ndiscard_unpacked_layers = true\n";
        Self::boot(network, snapshotter).by_hand(containerd, &(plain_mirrors() + soci))
    }

    /// It speaks TLS, and its snapshotter takes credentials from pulls through CRI.
    pub fn secure(network: &Network, trusted: &Authority) -> Self {
        let node = Self::boot(network, Snapshotter::Soci);
        node.trust(trusted);
        node.by_hand(
            "",
            &format!("[cri_keychain]\nenable_keychain = true\nimage_service_path = \"{CONTAINERD_SOCKET}\"\n"),
        )
    }

    /// It runs the eStargz snapshotter in the place of SOCI's. `loadtest/stargz.sh` builds that.
    pub fn with_stargz(network: &Network) -> Self {
        let mut node = Self::boot(network, Snapshotter::Soci);
        node.write("/etc/containerd/config.toml", CONTAINERD);
        let arguments = [SNAPSHOTTER_SOCKET, "/var/lib/soci-snapshotter-grpc", Network::NAMES[1]];
        node.soci = Some(node.daemon("stargz-snapshotter", &arguments, SNAPSHOTTER_SOCKET));
        node.containerd = Some(node.daemon("containerd", &[], CONTAINERD_SOCKET));
        node
    }

    fn by_hand(mut self, transfer: &str, more: &str) -> Self {
        self.write("/etc/containerd/config.toml", &format!("{CONTAINERD}{transfer}"));
        self.write(
            SNAPSHOTTER_CONFIG,
            &format!("[pull_modes.soci_v1]\nenable = true\n[prefetch]\nenable = true\n{more}"),
        );
        self.start_daemons();
        self
    }

    pub fn trust(&self, authority: &Authority) {
        self.write("/etc/ssl/certs/ca-certificates.crt", &authority.pem());
    }

    pub fn start_daemons(&mut self) {
        match self.snapshotter {
            Snapshotter::Agent => self.start_agent(),
            Snapshotter::Soci => self.start_snapshotter(),
            Snapshotter::Overlay => {}
        }
        self.containerd = Some(self.daemon("containerd", &[], CONTAINERD_SOCKET));
        // containerd collects garbage 100 ms after its start, unless it has done so before. That would meet a test's first pull,
        // and the stock snapshotter has no lease on an index that it is putting in containerd's store.
        if self.snapshotter == Snapshotter::Soci {
            output(&mut self.ctr("leases create --id first"));
            output(&mut self.ctr("leases delete --sync first"));
        }
    }

    /// The command in the unit that `node-config` has written.
    pub fn agent_command(&self) -> Command {
        let unit =
            fs::read_to_string(self.path("/etc/systemd/system/soci-proxy-agent.service")).expect("the agent's unit");
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=")?.split_once(' ')).expect("a command");
        let mut command = self.command(line.0);
        command.arg(line.1).envs(unit.lines().filter_map(|line| line.strip_prefix("Environment=")?.split_once('=')));
        command
    }

    /// Kills any that runs. No systemd holds its mounts here, so they end with it.
    pub fn start_agent(&mut self) {
        self.agent = None;
        eventually("the agent ends", || UnixStream::connect(self.path(AGENT_SOCKET)).err());
        let mut agent = Daemon::start("the agent", &mut self.agent_command());
        agent.until("it has started", |agent| agent.log().contains("the agent has started").then_some(()));
        self.agent = Some(agent);
    }

    /// Returns when the agent has finished every pull.
    pub fn finish(&self) {
        output(self.agent_command().arg("--finish"));
    }

    pub fn agent_log(&self) -> String {
        self.agent.as_ref().expect("an agent").log()
    }

    /// The memory of the agent's own, in MiB. The pages of its program are left out, since the kernel can drop them.
    pub fn agent_memory(&self) -> f64 {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.agent.as_ref().expect("an agent").only_child()));
        let anonymous =
            status.ok().and_then(|text| text.split_once("RssAnon:")?.1.split_whitespace().next()?.parse::<f64>().ok());
        anonymous.expect("a process's status") / 1024.0
    }

    /// Stops the snapshotter, and starts containerd again with the config as it is now.
    pub fn use_overlayfs(&mut self) {
        (self.snapshotter, self.containerd, self.soci, self.agent) = (Snapshotter::Overlay, None, None, None);
        eventually("containerd ends", || UnixStream::connect(self.path(CONTAINERD_SOCKET)).err());
        self.start_daemons();
    }

    /// With no config and no daemon.
    pub fn boot(network: &Network, snapshotter: Snapshotter) -> Self {
        let (folder, mut unshare) = (crate::scratch(), Daemon::command("unshare"));
        unshare.args(["--net", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"]);
        let mut init = Daemon::start("the node", unshare.args(["bash", "-c", INIT]).arg(folder.path()));
        init.until("it is ready", |init| init.log().contains("ready").then_some(()));
        let pid = init.only_child();
        let node = Self { snapshotter, pid, agent: None, soci: None, containerd: None, init, _folder: folder };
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

    pub fn path(&self, inside: &str) -> String {
        format!("/proc/{}/root{inside}", self.pid)
    }

    pub fn write(&self, path: &str, text: &str) {
        let folder = path.rsplit_once('/').map_or("/", |(folder, _)| folder);
        fs::create_dir_all(self.path(folder)).and_then(|()| fs::write(self.path(path), text)).expect("a node's file");
    }

    fn daemon(&self, program: &str, arguments: &[&str], socket: &str) -> Daemon {
        // As systemd would start it.
        let unit = format!("/etc/systemd/system/{}.service.d/soci-proxy.conf", program.trim_end_matches("-grpc"));
        let unit = fs::read_to_string(self.path(&unit)).unwrap_or_default();
        let variables = unit.lines().filter_map(|line| line.strip_prefix("Environment=")?.split_once('='));

        let mut daemon = Daemon::start(program, self.command(program).args(arguments).envs(variables));
        daemon.until("it listens", |_| UnixStream::connect(self.path(socket)).ok());
        daemon
    }

    /// Kills any that runs.
    pub fn start_snapshotter(&mut self) {
        self.soci = None;
        eventually("the snapshotter ends", || UnixStream::connect(self.path(SNAPSHOTTER_SOCKET)).err());
        let arguments =
            ["-address", SNAPSHOTTER_SOCKET, "-config", SNAPSHOTTER_CONFIG, "-root", "/var/lib/soci-snapshotter-grpc"];
        self.soci = Some(self.daemon("soci-snapshotter-grpc", &arguments, SNAPSHOTTER_SOCKET));
    }

    pub fn ctr(&self, subcommand: &str) -> Command {
        let mut command = self.command("ctr");
        command.args(subcommand.split(' ')).env("CONTAINERD_NAMESPACE", "k8s.io");
        command.env("CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS", "1");
        command.env("CONTAINERD_SNAPSHOTTER", ["soci-proxy", "soci", "overlayfs"][self.snapshotter as usize]);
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

    /// As the kubelet pulls, with a pod's `user:password` or none: through the snapshotter's CRI proxy, if there is one.
    pub fn cri_pull_command(&self, image: &str, login: &str) -> Command {
        let mut command = self.command("cri-pull");
        command.args([
            if self.snapshotter == Snapshotter::Soci { SNAPSHOTTER_SOCKET } else { CONTAINERD_SOCKET },
            image,
            login,
        ]);
        command
    }

    pub fn cri_pull(&self, image: &str, login: &str) {
        output(&mut self.cri_pull_command(image, login));
    }

    /// Runs a container to its end, and gives its output.
    pub fn run(&self, image: &str, command: &[&str]) -> String {
        printed(|log| self.container(&unique_name(), image, command, log))
    }

    pub fn keep_running(&self, image: &str) -> Container<'_> {
        let (name, command) = (unique_name(), ["sh", "-c", "echo running; exec sleep 3600"]);
        let mut container = Daemon::logging("a container", |log| self.container(&name, image, &command, log));
        container.until("it runs", |container| container.log().contains("running").then_some(()));
        Container { node: self, name, task: container }
    }

    fn container(&self, name: &str, image: &str, arguments: &[&str], log: &Path) -> Command {
        let mut command = self.logging("run --rm", log);
        command.args(["--cgroup", &format!("/{name}"), image, name]).args(arguments);
        command
    }

    /// ctr closes its pipes once the process has ended, and drops what is still in them. To a file, the shim writes all.
    fn logging(&self, subcommand: &str, log: &Path) -> Command {
        let mut command = self.ctr(subcommand);
        command.arg(format!("--log-uri=file://{}", log.display()));
        command
    }

    /// The digest that containerd holds for an image.
    pub fn digest_of(&self, image: &str) -> String {
        let listed = output(self.ctr("images list").arg(format!("name=={image}")));
        listed.split_whitespace().find(|word| word.starts_with("sha256:")).expect("a listed image").to_owned()
    }

    /// How many layers are mounted lazily.
    pub fn fuse_mounts(&self) -> usize {
        fuse_mounts(self.pid)
    }

    /// The mount table's lines for the layers that are mounted lazily.
    pub fn lazy_mounts(&self) -> BTreeSet<String> {
        lazy_mounts(self.pid)
    }

    /// From now on, the node's packets to this host are lost.
    pub fn cut_off_from(&self, host: &str) {
        output(self.command("ip").args(["route", "add", host, "dev", "lo"]));
    }

    /// All that its network interface has received.
    pub fn bytes_received(&self) -> u64 {
        bytes_received(self.pid)
    }
}

pub(crate) fn fuse_mounts(pid: u32) -> usize {
    lazy_mounts(pid).len()
}

fn lazy_mounts(pid: u32) -> BTreeSet<String> {
    let mounts = fs::read_to_string(format!("/proc/{pid}/mounts")).expect("the node's mounts");
    mounts
        .lines()
        .filter(|mount| {
            [" /var/lib/soci-snapshotter-grpc/", " /run/soci-proxy/agent/layers/"].iter().any(|own| mount.contains(own))
                && mount.contains(" fuse")
        })
        .map(String::from)
        .collect()
}

pub(crate) fn bytes_received(pid: u32) -> u64 {
    let devices = fs::read_to_string(format!("/proc/{pid}/net/dev")).expect("the node's interfaces");
    let counters = devices.split_once("eth0:").expect("eth0").1;
    counters.split_whitespace().next().and_then(|bytes| bytes.parse().ok()).expect("a byte count")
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

pub struct Container<'a> {
    node: &'a Node,
    name: String,
    task: Daemon,
}

impl Container<'_> {
    fn command(&self, arguments: &[&str], log: &Path) -> Command {
        let mut command = self.node.logging("tasks exec", log);
        command.args(["--exec-id", &unique_name(), &self.name]).args(arguments);
        command
    }

    pub fn exec(&self, arguments: &[&str]) -> String {
        printed(|log| self.command(arguments, log))
    }

    pub fn spawn(&self, name: &str, arguments: &[&str]) -> Daemon {
        Daemon::logging(name, |log| self.command(arguments, log))
    }
}

impl Drop for Container<'_> {
    /// Through containerd, which removes its control group.
    fn drop(&mut self) {
        if self.node.ctr("tasks kill --signal KILL").arg(&self.name).output().is_ok_and(|ran| ran.status.success()) {
            self.task.exit_status();
        }
    }
}

/// A container's name becomes a control group, and those are shared by the whole machine.
fn unique_name() -> String {
    static NAMES: AtomicU32 = AtomicU32::new(0);
    format!("soci-proxy-rig-{}-{}", process::id(), NAMES.fetch_add(1, Relaxed))
}

/// The snapshotter speaks plain HTTP only to a host that has an insecure mirror.
fn plain_mirrors() -> String {
    let mirror = |name| format!("[[resolver.host.\"{name}\".mirrors]]\nhost = \"http://{name}\"\ninsecure = true\n");
    Network::NAMES.map(mirror).concat()
}
