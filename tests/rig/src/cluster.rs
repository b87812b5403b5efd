//! A real Kubernetes. Its control plane runs in the test's own network namespace, and its nodes are [`Machine`]s.

mod machine;

use std::{fs, io::Write, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

pub use self::machine::Machine;
use crate::{Authority, Daemon, Network, installed, network::ip, output};

const MACHINES: usize = 2;
const BRIDGE: &str = "nodes";
const GATEWAY: &str = "10.78.0.1";

pub struct Cluster {
    daemons: Vec<Daemon>,
    authority: Authority,
    folder: TempDir,
}

/// As on GKE, a pod of a system priority class needs a quota in its namespace.
const ADMISSION: &str = r#"{
  "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
  "plugins": [{ "name": "ResourceQuota", "configuration": {
    "apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
    "limitedResources": [{ "resource": "pods", "matchScopes": [
      { "scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical", "system-cluster-critical"] }
    ] }]
  } }]
}"#;

/// This does nothing if the network has its bridge already.
fn lay_bridge(network: &Network) {
    if Command::new("ip").args(["link", "show", BRIDGE]).output().is_ok_and(|ran| ran.status.success()) {
        return;
    }
    network.own_mounts();
    ip(Command::new("ip"), &format!("link add {BRIDGE} address 02:00:00:00:01:00 up type bridge"));
    ip(Command::new("ip"), &format!("address add {GATEWAY}/24 dev {BRIDGE}"));
    (1..=MACHINES).for_each(|number| ip(Command::new("ip"), &machine::route_to_pods(number)));
    fs::write("/proc/sys/net/ipv4/ip_forward", "0").expect("this namespace's own setting");
}

impl Cluster {
    /// With two machines, which are switched off and trust the registry's authority.
    pub fn start(network: &Network, registry: &Authority) -> (Self, [Machine; MACHINES]) {
        lay_bridge(network);
        let mut cluster = Self::api_server(network);
        let (common, authority) =
            ("--kubeconfig kubeconfig --leader-elect=false --secure-port 0", cluster.authority.path());
        cluster.daemon(
            "kube-controller-manager",
            &format!("{common} --root-ca-file {authority} --controller-start-interval 0"),
        );
        cluster.daemon("kube-scheduler", common);
        let machines = std::array::from_fn(|nth| Machine::new(nth + 1, &registry.pem()).joining(&cluster));
        (cluster, machines)
    }

    /// With no controllers and no nodes, so that every pod stays pending.
    pub fn api_server(_: &Network) -> Self {
        let mut cluster = Self { daemons: Vec::new(), authority: Authority::default(), folder: crate::scratch() };
        let nodes = (1..=MACHINES).map(|nth| format!("node{nth}-token,system:node:node{nth},{nth},system:nodes\n"));
        let tokens: String = nodes.chain(["admin-token,admin,0,system:masters\n".into()]).collect();
        for (name, text) in
            [("tokens", tokens), ("kubeconfig", cluster.kubeconfig("admin")), ("admission", ADMISSION.into())]
        {
            fs::write(cluster.folder.path().join(name), text).expect("a scratch file");
        }
        let own = cluster.authority.issue(&[Network::HOST, "10.96.0.1", "api.test"]);
        cluster.daemon("etcd", "--data-dir etcd");
        cluster.daemon(
            "kube-apiserver",
            &format!(
                "--etcd-servers http://127.0.0.1:2379 --advertise-address {host} --tls-cert-file {cert} \
                 --tls-private-key-file {key} --token-auth-file tokens --authorization-mode Node,RBAC \
                 --enable-admission-plugins NodeRestriction --allow-privileged --feature-gates ImageVolume=true \
                 --admission-control-config-file admission --service-cluster-ip-range 10.96.0.0/16 \
                 --service-account-issuer https://{host} --service-account-key-file {cert} \
                 --service-account-signing-key-file {key} --kubelet-preferred-address-types InternalIP",
                host = Network::HOST,
                cert = own.cert,
                key = own.key,
            ),
        );
        let mut is_ready = cluster.kubectl_command("get --raw /readyz");
        cluster.daemons[1].until("it is ready", |_| {
            std::thread::sleep(crate::process::SLOW_POLL);
            is_ready.output().is_ok_and(|ran| ran.status.success()).then_some(())
        });
        cluster
    }

    fn daemon(&mut self, program: &str, arguments: &str) {
        let mut command = Daemon::command(installed(&format!("bin/{program}")));
        self.daemons.push(Daemon::start(program, command.args(arguments.split(' ')).current_dir(&self.folder)));
    }

    fn kubeconfig(&self, user: &str) -> String {
        let server = json!({
            "server": format!("https://{}:6443", Network::HOST),
            "certificate-authority-data": BASE64_STANDARD.encode(self.authority.pem()),
        });
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "rig",
            "clusters": [{ "name": "rig", "cluster": server }],
            "users": [{ "name": user, "user": { "token": format!("{user}-token") } }],
            "contexts": [{ "name": "rig", "context": { "cluster": "rig", "user": user } }],
        });
        config.to_string()
    }

    /// The path of the administrator's kubeconfig.
    pub fn admin_kubeconfig(&self) -> String {
        self.folder.path().join("kubeconfig").display().to_string()
    }

    /// kubectl or Helm, as the cluster's administrator.
    pub fn client(&self, program: &str) -> Command {
        let mut command = Daemon::command(installed(&format!("bin/{program}")));
        command.env("HOME", self.folder.path()).env("KUBECONFIG", self.admin_kubeconfig());
        command
    }

    /// A shell that has both of them on its PATH.
    pub fn shell(&self) -> Command {
        let mut command = Daemon::command("/bin/sh");
        command
            .env("HOME", self.folder.path())
            .env("KUBECONFIG", self.admin_kubeconfig())
            .env("PATH", installed("bin"));
        command
    }

    pub fn kubectl_command(&self, arguments: &str) -> Command {
        let mut command = self.client("kubectl");
        command.args(arguments.split(' '));
        command
    }

    /// Runs a command that must succeed, and gives its output, trimmed.
    pub fn kubectl(&self, arguments: &str) -> String {
        output(&mut self.kubectl_command(arguments)).trim().into()
    }

    /// An object such as `pod/app`, or a list such as `nodes`. It is null if there is no such object.
    pub fn get(&self, what: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {what} --ignore-not-found --output json"))).unwrap_or_default()
    }

    pub fn apply(&self, object: &Value) {
        let mut file = NamedTempFile::new().expect("a scratch file");
        file.write_all(object.to_string().as_bytes()).expect("a scratch file");
        output(self.kubectl_command("apply --validate=false --filename").arg(file.path()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for arguments in ["get nodes --show-labels", "get pods --output wide", "events --types Warning"] {
                let listed = self.kubectl_command(arguments).output().map(|ran| ran.stdout).unwrap_or_default();
                eprintln!("--- kubectl {arguments}\n{}", crate::process::tail(&String::from_utf8_lossy(&listed)));
            }
        }
    }
}
