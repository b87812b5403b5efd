//! A Kubernetes node: a Debian root of its own, in which systemd runs containerd, the kubelet and kube-proxy.
//! It has never heard of the proxy or of the SOCI snapshotter.

use std::{
    ffi::OsStr,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{self, Command},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use super::{BRIDGE, Cluster, GATEWAY, MACHINES};
use crate::{Authority, Daemon, Image, Network, eventually, installed, network::ip, node::bytes_received, output};

/// As on EKS, containerd keeps no layer's blob once it has unpacked it.
const CONTAINERD: &str = r#"version = 3
disabled_plugins = ["io.containerd.nri.v1.nri", "io.containerd.internal.v1.opt"]

[plugins."io.containerd.cri.v1.images"]
discard_unpacked_layers = true
pinned_images = { sandbox = "localhost/kubernetes/pause:1" }

[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dirs = ["/usr/lib/cni"] }
containerd.runtimes.runc = { runtime_type = "io.containerd.runc.v2", options = { SystemdCgroup = false } }
"#;

const UNITS: [(&str, &str); 3] = [
    (
        "containerd",
        "[Service]\nType=notify\nExecStart=/usr/local/bin/containerd\nDelegate=yes\nKillMode=process\nRestart=always\n",
    ),
    // It lists the mounts only once. If it saw the brief one of the sandbox image's import, it could take its disk to have no size.
    (
        "kubelet",
        "[Unit]\nWants=containerd.service\nAfter=containerd.service\nStartLimitIntervalSec=0\n[Service]\n\
         ExecStartPre=/bin/bash -c 'while [ -e /var/lib/importing ]; do sleep 0.1; done'\n\
         ExecStart=/usr/local/bin/kubelet --config /var/lib/kubelet/config.yaml --kubeconfig /etc/kubernetes/kubelet.conf --feature-gates ImageVolume=true\n\
         Restart=always\nRestartSec=2\n",
    ),
    // On a real node it is a pod, so no cluster IP works before the kubelet does.
    (
        "kube-proxy",
        "[Unit]\nAfter=kubelet.service\n[Service]\nTimeoutStartSec=600\n\
         ExecStartPre=/bin/bash -c 'until : 2>/dev/null </dev/tcp/127.0.0.1/10248; do sleep 0.2; done'\n\
         ExecStart=/usr/local/bin/kube-proxy --kubeconfig /etc/kubernetes/kube-proxy.conf --oom-score-adj 0 \
         --cluster-cidr 10.244.0.0/16 --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 \
         --conntrack-tcp-timeout-close-wait 0\n",
    ),
];

/// These would act on the kernel that the machine shares with its host, or wait for a console.
const MASKED: [&str; 9] = [
    "systemd-sysctl.service",
    "systemd-modules-load.service",
    "systemd-binfmt.service",
    "proc-sys-fs-binfmt_misc.automount",
    "systemd-random-seed.service",
    "systemd-pstore.service",
    "systemd-journald-audit.socket",
    "getty.target",
    "timers.target",
];

pub struct Machine {
    pub name: String,
    number: usize,
    cgroup: String,
    /// The process that holds its namespaces, and the ID of its first process as seen from outside.
    power: Option<(Daemon, u32)>,
    disk: TempDir,
}

impl Machine {
    /// Its disk has this size whatever the host's, so that the host's free space changes no test.
    pub const DISK: u64 = 3 << 30;

    /// The network's only machine, which runs containerd without Kubernetes. It is switched off.
    pub fn alone(network: &Network, trusted: &Authority) -> Self {
        super::lay_bridge(network);
        Self::new(1, &trusted.pem())
    }

    pub(super) fn joining(self, cluster: &Cluster) -> Self {
        self.write("/etc/kubernetes/kubelet.conf", &cluster.kubeconfig(&self.name));
        self.write("/etc/kubernetes/kube-proxy.conf", &cluster.kubeconfig("admin"));
        self.write("/var/lib/kubelet/config.yaml", include_str!("kubelet.yaml"));
        UNITS[1..].iter().for_each(|unit| self.enable(unit));
        self
    }

    fn enable(&self, (unit, text): &(&str, &str)) {
        let path = format!("/etc/systemd/system/{unit}.service");
        self.write(&path, text);
        self.link(&format!("/etc/systemd/system/multi-user.target.wants/{unit}.service"), path);
    }

    /// It is switched off. `trusted` is the PEM of the registry's authority.
    pub(super) fn new(number: usize, trusted: &str) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (name, disk) = (format!("node{number}"), crate::scratch());
        output(
            Command::new("mount").args(["-t", "tmpfs", "-o", &format!("size={}", Self::DISK), "disk"]).arg(disk.path()),
        );
        let cgroup = format!("soci-proxy-rig-{}-machine-{}", process::id(), MADE.fetch_add(1, Relaxed));
        let machine = Self { name, number, cgroup, power: None, disk };
        let network = json!({
            "cniVersion": "1.0.0", "name": "pods", "type": "ptp", "ipMasq": false,
            "ipam": {
                "type": "host-local", "dataDir": "/run/cni", "subnet": format!("10.244.{number}.0/24"),
                "routes": [{ "dst": "0.0.0.0/0" }],
            },
        });
        for (path, text) in [
            ("/etc/containerd/config.toml", CONTAINERD),
            ("/etc/cni/net.d/pods.conf", &network.to_string()),
            ("/etc/hostname", &machine.name),
            ("/etc/hosts", &format!("127.0.0.1 localhost\n{} origin.test proxy.test\n", Network::HOST)),
            ("/etc/resolv.conf", ""),
            ("/etc/ssl/certs/ca-certificates.crt", trusted),
            ("/etc/systemd/journald.conf", "[Journal]\nReadKMsg=no\nAudit=\nRateLimitBurst=0\nSystemMaxUse=64M\n"),
        ] {
            machine.write(path, text);
        }
        machine.enable(&UNITS[0]);
        MASKED.iter().for_each(|unit| machine.link(&format!("/etc/systemd/system/{unit}"), "/dev/null"));
        for program in ["containerd", "containerd-shim-runc-v2", "ctr", "cri-pull", "kubelet", "kube-proxy"] {
            machine.install(&installed(&format!("bin/{program}")));
        }
        machine.install(&installed("conda/runc/bin/runc"));
        machine
    }

    /// Switches it on, and imports the sandbox image from a file, as EKS does. That image cannot be pulled, and its blobs are discarded.
    pub fn switch_on_with(&mut self, pause: &Image) {
        fs::write(self.prepared("/var/lib/pause.tar"), pause.exported("localhost/kubernetes/pause:1"))
            .expect("a machine's file");
        self.write("/var/lib/importing", "");
        self.switch_on();
        self.run("systemctl start containerd && ctr -n k8s.io images import --local --discard-unpacked-layers /var/lib/pause.tar");
        self.run("rm /var/lib/importing");
    }

    /// Puts one of the rig's programs on the machine's PATH.
    pub fn install(&self, program: &Path) {
        self.link(&format!("/usr/local/bin/{}", program.file_name().expect("a file").display()), program);
    }

    /// Copies the program under test to where a package would put it.
    pub fn install_proxy(&self, binary: &Path) {
        output(Command::new("strip").arg("-o").arg(self.prepared("/usr/bin/soci-proxy")).arg(binary));
    }

    /// Installs it as EKS does: systemd holds its socket.
    pub fn install_snapshotter(&self) {
        let unit = "/etc/systemd/system/soci-snapshotter";
        self.install(&installed("bin/soci-snapshotter-grpc"));
        self.write(
            &format!("{unit}.service"),
            "[Service]\nType=notify\nExecStart=/usr/local/bin/soci-snapshotter-grpc --address fd://\n",
        );
        self.write(
            &format!("{unit}.socket"),
            "[Socket]\nListenStream=/run/soci-snapshotter-grpc/soci-snapshotter-grpc.sock\n",
        );
        self.link("/etc/systemd/system/sockets.target.wants/soci-snapshotter.socket", format!("{unit}.socket"));
    }

    pub fn link(&self, path: &str, target: impl AsRef<Path>) {
        symlink(target, self.prepared(path)).expect("a machine's link");
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::write(self.prepared(path), text).expect("a machine's file");
    }

    fn prepared(&self, path: &str) -> PathBuf {
        let path = self.path(path);
        fs::create_dir_all(path.parent().expect("a folder")).expect("a machine's folder");
        path
    }

    /// Where the test reaches one of its files, whether it is on or off.
    pub fn path(&self, inside: &str) -> PathBuf {
        match (&self.power, inside.starts_with("/var/")) {
            (Some((_, pid)), _) => format!("/proc/{pid}/root{inside}").into(),
            (None, true) => self.disk.path().join(&inside[1..]),
            (None, false) => self.disk.path().join("files").join(&inside[1..]),
        }
    }

    pub fn address(&self) -> String {
        address(self.number)
    }

    /// Has it boot with version 2 of control groups alone. A host that has version 1 too lends it few controllers or none.
    pub fn use_only_cgroup_v2(&self) {
        fs::write(self.disk.path().join("only-v2"), "").expect("a machine's file");
    }

    pub fn switch_on(&mut self) {
        let mut command = Daemon::command("bash");
        command.args(["-c", include_str!("boot.sh"), "boot"]).arg(self.disk.path());
        command.arg(installed("bin").parent().expect("the rig's folder")).args([&self.cgroup, &self.name]);
        let mut holder = Daemon::start(&self.name, &mut command);
        holder.until("it wants a network", |holder| holder.log().contains("waiting for the network").then_some(()));
        let (pid, number) = (holder.only_child(), self.number);
        // The link of an earlier boot goes with its namespace, a moment after the last process.
        let _ = Command::new("ip").args(["link", "delete", &self.name]).output();
        let eth0 = format!("eth0 address 02:00:00:00:00:{number:02} netns {pid}");
        ip(Command::new("ip"), &format!("link add {} master {BRIDGE} up type veth peer name {eth0}", self.name));
        let others = (1..=MACHINES).filter(|&other| other != number);
        let steps =
            ["link set lo up".into(), format!("address add {}/24 dev eth0", self.address()), "link set eth0 up".into()]
                .into_iter()
                .chain(others.map(route_to_pods))
                // The gateway forwards nothing, so a cluster IP without rules times out, as on a real network.
                .chain([format!("route add default via {GATEWAY}")]);
        for step in steps {
            let mut inside = Command::new("nsenter");
            inside.args(["--net", "--target", &pid.to_string(), "ip"]);
            ip(inside, &step);
        }
        holder.until("systemd runs", |_| fs::metadata(format!("/proc/{pid}/root/run/systemd/private")).ok());
        self.power = Some((holder, pid));
    }

    /// Ends every process at once, and loses `/run`.
    pub fn cut_power(&mut self) {
        if let Some((mut holder, pid)) = self.power.take() {
            let _ = kill_process(Pid::from_raw(pid as i32).expect("a process"), Signal::KILL);
            holder.exit_status();
        }
        let mounts = fs::read_to_string("/proc/thread-self/mounts").expect("the mounts");
        let places = mounts.lines().filter_map(|mount| mount.split(' ').nth(1));
        for place in places.filter(|place| place.starts_with("/sys/fs/cgroup")) {
            let own = Path::new(place).join(&self.cgroup);
            eventually("its control groups are gone", || {
                let _ = Command::new("find").arg(&own).args(["-depth", "-type", "d", "-delete"]).output();
                (!own.exists()).then_some(())
            });
        }
    }

    /// Lets systemd stop the daemons in order, as a reboot does, and then starts the machine again.
    pub fn reboot(&mut self) {
        self.run("systemctl stop kube-proxy kubelet containerd 'soci*'");
        self.cut_power();
        self.switch_on();
    }

    fn pid(&self) -> u32 {
        self.power.as_ref().expect("the machine is on").1
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Daemon::command("nsenter");
        command.env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin");
        command.args(["--target", &self.pid().to_string(), "--net", "--mount", "--pid", "--uts", "--ipc"]).arg(program);
        command
    }

    /// Runs a line of shell that must succeed, and gives its output, trimmed.
    pub fn run(&self, script: &str) -> String {
        output(self.command("bash").args(["-c", script])).trim().into()
    }

    /// How many layers are mounted lazily.
    pub fn fuse_mounts(&self) -> usize {
        crate::node::fuse_mounts(self.pid())
    }

    /// A finished layer stays mounted for the containers that began on it, but its snapshot no longer links to the mount.
    pub fn unfinished_layers(&self) -> usize {
        self.run("find /var/lib/containerd/*.soci-proxy/*/snapshots -maxdepth 2 -name fs -type l").lines().count()
    }

    /// All that its network interface has received since it was switched on.
    pub fn bytes_received(&self) -> u64 {
        bytes_received(self.pid())
    }
}

fn address(number: usize) -> String {
    format!("10.78.0.{}", 10 + number)
}

pub(super) fn route_to_pods(number: usize) -> String {
    format!("route add 10.244.{number}.0/24 via {}", address(number))
}

impl Drop for Machine {
    fn drop(&mut self) {
        if thread::panicking() && self.power.is_some() {
            for (units, lines) in
                [("soci-proxy*", "40"), ("soci-snapshotter", "15"), ("containerd", "10"), ("kubelet", "15")]
            {
                let log = self.command("journalctl").args(["--no-pager", "--unit", units, "--lines", lines]).output();
                let log = log.map(|log| log.stdout).unwrap_or_default();
                eprintln!("--- the end of the log of {units} on {}\n{}", self.name, String::from_utf8_lossy(&log));
            }
        }
        self.cut_power();
        let _ = Command::new("umount").arg("--lazy").arg(self.disk.path()).output();
    }
}
