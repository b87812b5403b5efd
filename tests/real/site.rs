//! A registry with a password and TLS, a proxy in front of it, and nodes that only `node-config` has set up.

use std::{fs, path::Path, process::Command};

use rig::{Authority, Daemon, Image, Launch, Network, Node, Proxy, Registry, Snapshotter, output};
use serde_json::json;

use crate::BINARY;

pub const POD: &str = "pod:pod-password";
pub const REGISTRY: &str = "origin.test:5002";
pub const IMAGE: &str = "origin.test:5002/team/app:v1";
pub const PROXY: &str = "10.77.0.2:5002";
/// The arguments with which `node-config` sets the stock snapshotter up.
pub const STOCK: &[&str] = &["--no-agent"];

pub struct Site {
    pub proxy: Proxy,
    pub registry: Registry,
    /// The proxy's own.
    pub authority: Authority,
    pub public_authority: Authority,
    pub network: Network,
}

impl Site {
    pub fn new(image: &Image, settings: &str) -> Self {
        let (network, authority, public_authority) = (Network::enter(), Authority::default(), Authority::default());
        let registry = Registry::private(&network, &public_authority, &[POD], None);
        registry.push("team/app", "v1", image);
        let [own, borrowed] = [Network::SECOND_HOST, "origin.test"].map(|name| authority.issue(&[name]));
        let config = format!(
            "access = 'passthrough'\nlog_level = 'debug'\ntls_cert = '{}'\ntls_key = '{}'\n{settings}\n\
             [[certificate]]\ncert = '{}'\nkey = '{}'\n\
             [[upstream]]\nname = '{REGISTRY}'\nurl = '{}'\nca_cert = '{}'",
            own.cert,
            own.key,
            borrowed.cert,
            borrowed.key,
            registry.url,
            public_authority.path(),
        );
        let proxy = Launch::new(BINARY, &["--listen", PROXY]).config(&config).start();
        Self { proxy, registry, authority, public_authority, network }
    }

    /// With no config, and trusting the registry as any host does.
    pub fn blank_node(&self, snapshotter: Snapshotter) -> Node {
        let node = Node::boot(&self.network, snapshotter);
        node.trust(&self.public_authority);
        node
    }

    pub fn node_config(&self, node: &Node, arguments: &[&str]) -> Command {
        let mut command = node.command(BINARY);
        command.args(["node-config", "--apply", "--registry", REGISTRY, "--proxy", &format!("https://{PROXY}")]);
        command.args(["--ca-cert", &self.authority.path()]).args(arguments);
        command
    }

    /// A node that is set up, and whose daemons have not started.
    pub fn stopped_node(&self, arguments: &[&str]) -> Node {
        let node = self.blank_node(Snapshotter::chosen_by(arguments));
        output(&mut self.node_config(&node, arguments));
        node
    }

    pub fn node(&self, arguments: &[&str]) -> Node {
        let mut node = self.stopped_node(arguments);
        node.start_daemons();
        node
    }

    /// A program that trusts both the registry and the proxy, and logs in to them as the pod does.
    pub fn client(&self, program: impl AsRef<Path>, home: &Path) -> Command {
        let login = json!({ "auth": "cG9kOnBvZC1wYXNzd29yZA==" });
        let config = json!({ "auths": { PROXY: login, format!("{}:5002", Network::HOST): login } });
        fs::write(home.join("config.json"), config.to_string()).unwrap();
        fs::write(home.join("trusted.pem"), self.authority.pem() + &self.public_authority.pem()).unwrap();
        let mut command = Daemon::command(program.as_ref());
        command
            .current_dir(home)
            .envs(["HOME", "DOCKER_CONFIG"].map(|name| (name, home)))
            .env("SSL_CERT_FILE", home.join("trusted.pem"));
        command
    }
}
