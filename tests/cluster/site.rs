//! A cluster of two nodes, a registry, and the chart.

use std::{fs, path::Path, process::Command};

use base64::{Engine, prelude::BASE64_STANDARD};
use rig::{
    Authority, Client, Cluster, Image, Job, Layer, Machine, Network, Registry, archive, installed, media_type, output,
    within,
};
use serde_json::{Value, json};

pub const BINARY: &str = env!("CARGO_BIN_EXE_soci-proxy");
pub const REGISTRY: &str = "origin.test:5002";
pub const PROXY: &str = "10.96.0.50";
pub const DATA_FOLDER: &str = "/var/lib/containerd/io.containerd.snapshotter.v1.soci-proxy";
pub const PROGRAM: &str = "/opt/soci-proxy/soci-proxy";
pub const LOGIN: &str = "pod:pod-password";
/// The size of the file `/seeded/1` in [`app`].
pub const DATA: usize = 40 << 20;

pub struct Site {
    pub cluster: Cluster,
    pub registry: Registry,
    /// The proxy's own.
    pub authority: Authority,
    pub network: Network,
    /// The registries' own.
    pub public_authority: Authority,
    is_private: bool,
}

impl Site {
    /// A private registry needs a pull secret, and has TLS. `prepare` gets the nodes before their first boot.
    pub fn start(is_private: bool, prepare: impl FnOnce(&Network, &[Machine; 2])) -> (Self, [Machine; 2]) {
        let (network, authority, public_authority) = (Network::enter(), Authority::default(), Authority::default());
        let registry = if is_private {
            Registry::private(&network, &public_authority, &[LOGIN], None)
        } else {
            Registry::start(&network)
        };
        let (cluster, mut nodes) = Cluster::start(&network, &public_authority);
        prepare(&network, &nodes);
        for node in &mut nodes {
            if !is_private {
                node.write(
                    &format!("/etc/containerd/certs.d/{REGISTRY}/hosts.toml"),
                    &format!("server = 'http://{REGISTRY}'\n"),
                );
            }
            node.switch_on_with(&Image::running(&[pause()], json!({ "Entrypoint": ["/pause"] })));
        }
        let issued = authority.issue(&[PROXY]);
        let [cert, key] = [issued.cert, issued.key].map(|path| fs::read_to_string(path).unwrap());
        for (name, kind, data) in [
            ("tls", "kubernetes.io/tls", json!({ "tls.crt": cert, "tls.key": key, "ca.crt": authority.pem() })),
            ("pull", "kubernetes.io/dockerconfigjson", json!({ ".dockerconfigjson": docker_config() })),
        ] {
            let metadata = json!({ "name": name });
            cluster.apply(&json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data }));
        }
        within(3, "both nodes are ready, and pods can be made", || {
            let states = cluster.kubectl("get nodes,serviceaccounts --no-headers");
            (states.matches(" Ready ").count() == 2 && states.contains("serviceaccount/default")).then_some(())
        });
        let site = Self { cluster, registry, authority, network, public_authority, is_private };
        site.release(env!("CARGO_PKG_VERSION"));
        (site, nodes)
    }

    /// Pushes the proxy's image. Each tag has a program of its own.
    pub fn release(&self, tag: &str) {
        self.registry.push("team/soci-proxy", tag, &own_image(tag, &self.public_authority));
    }

    /// `helm install` or `helm upgrade`, with the chart's defaults, in front of the site's registry.
    pub fn helm_command(&self, verb: &str, release: &str, values: &Value) -> Command {
        self.helm_with("deploy/helm/soci-proxy", verb, release, values)
    }

    pub fn helm_with(&self, chart: &str, verb: &str, release: &str, values: &Value) -> Command {
        let fixed = json!({
            "image": { "repository": format!("{REGISTRY}/team/soci-proxy") },
            "upstreams": [format!("{REGISTRY}={}", self.registry.url)],
        });
        let private = json!({ "image": { "pullSecrets": ["pull"] }, "config": "min_layer_size = '2MiB'" });
        let mut helm = self.cluster.client("helm");
        helm.args([verb, release]).arg(Path::new(env!("CARGO_MANIFEST_DIR")).join(chart));
        for (key, value) in [Some(&fixed), self.is_private.then_some(&private), Some(values)]
            .into_iter()
            .flatten()
            .flat_map(|values| leaves("", values))
        {
            helm.args(["--set-json", &format!("{}={value}", &key[1..])]);
        }
        helm
    }

    pub fn helm(&self, verb: &str, values: &Value) -> String {
        output(&mut self.helm_command(verb, "soci-proxy", values))
    }

    pub fn await_proxy(&self) {
        self.cluster.kubectl("rollout status statefulset/soci-proxy --timeout 300s");
    }

    /// Empty if the node has no such label.
    pub fn label(&self, node: &Machine, label: &str) -> String {
        let labels = self.cluster.get(&format!("node/{}", node.name))["metadata"]["labels"].take();
        labels[format!("soci-proxy/{label}")].as_str().unwrap_or_default().into()
    }

    #[track_caller]
    pub fn await_label(&self, node: &Machine, label: &str, value: &str) {
        within(3, &format!("{} has {label}={value}", node.name), || (self.label(node, label) == value).then_some(()));
    }

    /// Returns the message of the pod's first event with this reason.
    #[track_caller]
    pub fn await_event(&self, pod: &str, reason: &str) -> String {
        within(3, &format!("{pod} has the event {reason}"), || {
            let events =
                self.cluster.get(&format!("events --field-selector involvedObject.name={pod},reason={reason}"));
            events["items"][0]["message"].as_str().map(String::from)
        })
    }

    /// Waits until the node's condition and `soci-proxy nodes` both name this unfinished image.
    #[track_caller]
    pub fn await_unfinished(&self, node: &Machine, image: &str) {
        within(2, &format!("{} needs the proxy for {image}", node.name), || {
            let conditions = self.cluster.get(&format!("node/{}", node.name))["status"]["conditions"].take();
            let own = conditions
                .as_array()?
                .iter()
                .find(|own| own["type"] == "SociProxyNeeded" && own["status"] == "True")?;
            let listed = self.cluster.kubectl(&format!("exec soci-proxy-0 -- soci-proxy nodes {}", node.name));
            (own["message"].as_str()?.contains(image)
                && listed.contains(image)
                && listed.contains("in need of the proxy"))
            .then_some(())
        });
    }

    /// Makes a pod that idles in an image of the registry. `change` gets its spec.
    pub fn create(&self, name: &str, node: &Machine, image: &str, change: impl FnOnce(&mut Value)) {
        let mut spec = json!({
            "nodeSelector": { "kubernetes.io/hostname": node.name },
            "imagePullSecrets": [{ "name": "pull" }],
            "automountServiceAccountToken": false,
            "dnsPolicy": "Default",
            "terminationGracePeriodSeconds": 1,
            "containers": [{ "name": "main", "image": format!("{REGISTRY}/{image}"), "command": ["/pause"] }],
        });
        change(&mut spec);
        self.cluster.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }));
    }

    #[track_caller]
    pub fn run(&self, name: &str, node: &Machine, image: &str) -> Value {
        self.create(name, node, image, |_| ());
        self.await_container(name, &Value::Null)
    }

    /// Pushes an image for a job as `team/job:NAME`, and returns once a pod of that name reads it.
    pub fn start_job(&self, name: &str, node: &Machine, seed: u64) -> Value {
        self.registry.push("team/job", name, &Image::new(&job(seed)));
        self.create(name, node, &format!("team/job:{name}"), |spec| {
            spec["containers"][0]["command"] = json!(Job::command("0.25"))
        });
        let running = self.await_container(name, &Value::Null);
        self.await_reads(name, &running);
        running
    }

    /// This waits for a kubelet that has just been restarted, and does not know its pods yet.
    fn log(&self, pod: &str) -> String {
        let ask = || self.cluster.kubectl_command(&format!("logs {pod}")).output().ok();
        let ran = within(1, "the kubelet knows the pod", || ask().filter(|ran| ran.status.success()));
        String::from_utf8_lossy(&ran.stdout).into()
    }

    pub fn job(&self, pod: &str) -> Job {
        Job::from_log(&self.log(pod))
    }

    /// Returns once the job has read on in each of its ways, and checks that it still runs in the same container.
    #[track_caller]
    pub fn await_reads(&self, pod: &str, running: &Value) {
        let before = self.job(pod).reads.len();
        within(2, &format!("{pod} reads on"), || (self.job(pod).reads.len() > before + 6).then_some(()));
        assert_eq!(self.container(pod)["containerID"], running["containerID"]);
    }

    /// The status of the pod's container.
    pub fn container(&self, pod: &str) -> Value {
        self.cluster.get(&format!("pod/{pod}"))["status"]["containerStatuses"][0].clone()
    }

    /// Waits until the pod runs another container than `earlier`, and gives its status.
    #[track_caller]
    pub fn await_container(&self, pod: &str, earlier: &Value) -> Value {
        let is_new = |now: &Value| now["state"]["running"].is_object() && now["containerID"] != earlier["containerID"];
        within(5, &format!("{pod} runs a new container"), || Some(self.container(pod)).filter(is_new))
    }

    pub fn exec(&self, pod: &str, script: &str) -> String {
        self.log(pod);
        output(self.cluster.kubectl_command(&format!("exec {pod} -- sh -c")).arg(script)).trim().into()
    }

    /// Reads the whole of a file of [`Layer::seeded`].
    #[track_caller]
    pub fn assert_reads(&self, pod: &str, seed: u64, size: usize) {
        let sum = self.exec(pod, &format!("sha256sum </seeded/{seed} | cut -c1-64"));
        assert_eq!(format!("sha256:{sum}"), rig::digest(&rig::noise(seed, size)));
    }

    pub fn delete(&self, pods: &str) {
        self.cluster.kubectl(&format!("delete pod {pods} --timeout 120s"));
    }
}

/// The keys as `--set` takes them, each after a dot.
fn leaves(key: &str, value: &Value) -> Vec<(String, Value)> {
    match value.as_object() {
        Some(object) => object
            .iter()
            .flat_map(|(own, value)| leaves(&format!("{key}.{}", own.replace('.', "\\.")), value))
            .collect(),
        None => vec![(key.into(), value.clone())],
    }
}

pub fn docker_config() -> String {
    json!({ "auths": { REGISTRY: { "auth": BASE64_STANDARD.encode(LOGIN) } } }).to_string()
}

/// It is too small to be indexed.
pub fn pause() -> Layer {
    Layer::gzip(&archive(&[("pause", &fs::read(installed("bin/pause")).unwrap())]))
}

/// What the Dockerfile makes: the binary under test with its libraries.
fn own_image(tag: &str, trusted: &Authority) -> Image {
    let (folder, binary) = (rig::scratch(), BINARY);
    output(Command::new("strip").arg("-o").arg(folder.path().join("stripped")).arg(binary));
    let linked = output(Command::new("ldd").arg(binary));
    let libraries =
        linked.split_whitespace().filter_map(|word| Some((word.strip_prefix('/')?, fs::read(word).unwrap())));
    let files = Vec::from_iter(libraries.chain([
        ("usr/local/bin/soci-proxy", [fs::read(folder.path().join("stripped")).unwrap(), tag.into()].concat()),
        ("etc/ssl/certs/ca-certificates.crt", trusted.pem().into_bytes()),
    ]));
    let tar = archive(&Vec::from_iter(files.iter().map(|(path, bytes)| (*path, &bytes[..]))));
    let dockerfile = include_str!("../../Dockerfile");
    let variables = dockerfile.lines().rfind(|line| line.starts_with("ENV ")).unwrap().split(' ').skip(1);
    let variables =
        Vec::from_iter(variables.chain(["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]));
    let run = json!({ "Entrypoint": ["/usr/local/bin/soci-proxy"], "Cmd": ["serve"], "User": "65532:65532", "Env": variables });
    Image::running(&[Layer::new(media_type::TAR, tar.clone().into(), &tar)], run)
}

/// Debian with Python and one large file, both lazy, and a small layer on top.
pub fn app() -> Vec<Layer> {
    vec![Layer::installed("base"), Layer::seeded(1, DATA), pause()]
}

/// The layers of an image whose job has new files to read for over two minutes.
pub fn job(seed: u64) -> Vec<Layer> {
    vec![Layer::installed("base"), Job::layer(seed, 600), pause()]
}

/// The proxy's config under which each of a job's reads needs another span.
pub const SMALL_SPANS: &str = "[[rule]]\nrepositories = ['*/team/job']\nspan_size = '128KiB'";

/// An image that is lazy and takes no time, with no shell.
pub fn tiny(seed: u64) -> Image {
    Image::new(&[pause(), Layer::seeded(seed, 3 << 20)])
}

/// The proxy runs on this node, and the DaemonSet sets up both.
pub fn with_proxy_on(node: &Machine) -> Value {
    json!({ "nodeSelector": { "kubernetes.io/hostname": node.name }, "nodes": { "enabled": true } })
}

/// The sum of the agent's series that start with `name`, scraped as Prometheus would.
pub fn agent_metric(node: &Machine, name: &str) -> u64 {
    let text = Client::new(&format!("{}:5003", node.address())).get("/metrics").expect(200).body;
    let lines =
        str::from_utf8(&text).unwrap().lines().filter(|line| line.starts_with(&format!("soci_proxy_agent_{name}")));
    lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

/// A property of a unit, as `systemctl show` gives it.
pub fn property(node: &Machine, unit: &str, name: &str) -> u64 {
    node.run(&format!("systemctl show --value --property {name} {unit}")).parse().unwrap()
}

pub fn has_image(node: &Machine, name: &str) -> bool {
    node.run("ctr --namespace k8s.io images list --quiet").lines().any(|own| own == format!("{REGISTRY}/{name}"))
}

pub fn mebibytes_in(node: &Machine, folder: &str) -> u64 {
    node.run(&format!("du --summarize --one-file-system -m {folder} 2>/dev/null | cut -f1")).parse().unwrap()
}
