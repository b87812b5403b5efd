//! A proxy with TLS, and nodes as users have them: set up by `node-config`, with the agent, and pulling through CRI.

use std::{
    thread,
    time::{Duration, Instant},
};

use rig::{Authority, Daemon, Launch, Network, Node, Proxy, Snapshotter, output};
use serde_json::Value;

use crate::{
    bench::{Bench, seconds},
    workload::Workload,
};

pub const REGISTRY: &str = "origin.test:5002";
/// The next node boots this long after the last one's workload has ended.
const PAUSE: Duration = Duration::from_secs(12);

#[derive(Clone, Copy)]
pub struct Start {
    pub pull: f64,
    pub total: f64,
    pub bytes: f64,
}

impl Start {
    /// Times a pull and then the workload.
    pub fn of(node: &Node, workload: &Workload, image: &str, pull: impl FnOnce(), is_lazy: bool) -> Self {
        let (pull, started) = (seconds(pull), Instant::now());
        workload.run(node, image);
        let total = pull + started.elapsed().as_secs_f64();
        assert_eq!(node.fuse_mounts() > 0, is_lazy, "whether {image} started lazily");
        let bytes = node.bytes_received() as f64;
        eprintln!("  {image}: {pull:.1} + {:.1} s, {:.0} MB", total - pull, bytes / 1e6);
        Self { pull, total, bytes }
    }

    pub fn median(mut starts: Vec<Self>) -> Self {
        starts.sort_by(|one, other| one.total.total_cmp(&other.total));
        starts[starts.len() / 2]
    }
}

pub struct Site<'a> {
    bench: &'a Bench,
    pub proxy: Proxy,
    authority: Authority,
}

impl<'a> Site<'a> {
    /// With an empty cache.
    pub fn new(bench: &'a Bench, change: impl FnOnce(Launch) -> Launch) -> Self {
        Self::on_port(bench, 5000, change)
    }

    pub fn on_port(bench: &'a Bench, port: u16, change: impl FnOnce(Launch) -> Launch) -> Self {
        Self::in_front_of(bench, &bench.origin.url(), port, change)
    }

    pub fn in_front_of(bench: &'a Bench, url: &str, port: u16, change: impl FnOnce(Launch) -> Launch) -> Self {
        let authority = Authority::default();
        let (own, upstream) = (authority.issue(&[Network::HOST]), format!("{REGISTRY}={url}"));
        let listen = format!("{}:{port}", Network::HOST);
        let arguments = ["--listen", &listen, "--upstream", &upstream, "--tls-cert", &own.cert, "--tls-key", &own.key];
        Self { bench, proxy: change(Launch::new(&bench.binary, &arguments)).start(), authority }
    }

    /// The origin redirects blob requests to storage with TLS, to which the proxy may redirect nodes too.
    pub fn with_signed_urls(bench: &'a Bench) -> Self {
        let storage = Authority::default();
        bench.origin.serve_storage_securely(Network::SECOND_HOST, &storage);
        let (own, url, ca) = (storage.issue(&[Network::HOST]), bench.origin.url(), storage.path());
        let listen = format!("{}:5000", Network::HOST);
        let launch = Launch::new(&bench.binary, &["--listen", &listen, "--tls-cert", &own.cert, "--tls-key", &own.key]);
        let config = format!("[[upstream]]\nname = '{REGISTRY}'\nurl = '{url}'\nca_cert = '{ca}'\nmetered = false");
        Self { bench, proxy: launch.config(&config).start(), authority: storage }
    }

    /// `arguments` are further ones for `node-config`.
    pub fn node(&self, arguments: &[&str]) -> Node {
        self.set_up(Node::boot(&self.bench.network, Snapshotter::chosen_by(arguments)), arguments)
    }

    pub fn set_up(&self, mut node: Node, arguments: &[&str]) -> Node {
        node.write(
            &format!("/etc/containerd/certs.d/{REGISTRY}/hosts.toml"),
            &format!("server = 'http://{REGISTRY}'\n"),
        );
        let mut command = node.command(&self.proxy.launch.binary);
        command.args(["node-config", "--apply", "--registry", REGISTRY, "--ca-cert", &self.authority.path()]);
        output(command.args(["--proxy", &format!("https://{}", self.proxy.address)]).args(arguments));
        node.start_daemons();
        // A booting node's kubelet is not ready before this either.
        thread::sleep(Duration::from_secs(1));
        node
    }

    pub fn start_on(&self, node: &Node, workload: &Workload) -> Start {
        Start::of(node, workload, &workload.name_at_origin(), || node.cri_pull(&workload.name_at_origin(), ""), true)
    }

    /// Starts the workload on a new node, which goes away at once.
    pub fn start(&self, workload: &Workload) -> Start {
        self.start_on(&self.node(&[]), workload)
    }

    /// As [`Site::start`], on a node whose round trips to the proxy take this many seconds longer.
    pub fn start_from_afar(&self, workload: &Workload, delay: f64) -> Start {
        let (node, mut relay) = (self.node(&[]), Daemon::command("python3"));
        relay.args(["-c", include_str!("delay.py"), &node.pid.to_string(), Network::HOST, &delay.to_string()]);
        let mut relay = Daemon::start("the delay", &mut relay);
        relay.until("it is ready", |relay| relay.log().contains("ready").then_some(()));
        self.start_on(&node, workload)
    }

    /// Starts the workload on a new node. An agent's node goes at once, and any other stays until the next one is due.
    pub fn teach(&self, workload: &Workload, arguments: &[&str]) -> Start {
        let node = self.node(arguments);
        let start = self.start_on(&node, workload);
        let _stays = (Snapshotter::chosen_by(arguments) != Snapshotter::Agent).then_some(node);
        thread::sleep(PAUSE);
        start
    }

    /// The median of three further starts.
    pub fn learned(&self, workload: &Workload, arguments: &[&str]) -> Start {
        Start::median((0..3).map(|_| self.start_on(&self.node(arguments), workload)).collect())
    }

    pub fn warm(&self, workload: &Workload) {
        output(self.proxy.command("warm").arg(workload.name_at_origin()));
    }

    pub fn inspect(&self, workload: &Workload) -> Value {
        let printed = output(self.proxy.command("inspect").args(["--json", &workload.name_at_origin()]));
        serde_json::from_str::<Value>(&printed).expect("JSON")["images"][0].take()
    }
}
