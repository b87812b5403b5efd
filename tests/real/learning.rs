//! Real nodes' starts, learnt by replicas that each see some of them.

use std::{fs, io::Read};

use rig::{Balancer, Daemon, Image, Launch, Layer, Network, Node, Proxy, Registry, S3, eventually, output};
use serde_json::Value;

use crate::BINARY;

const COMPUTE: [&str; 3] = ["python3", "-c", "import numpy; print(numpy.arange(10).sum())"];

struct Site {
    _balancer: Balancer,
    replicas: [Proxy; 2],
    image: Image,
    registry: Registry,
    _s3: S3,
    network: Network,
}

impl Site {
    fn new() -> Self {
        let network = Network::enter();
        let (registry, s3) = (Registry::start(&network), S3::start(&network));
        let image = Image::new(&[Layer::installed("base"), Layer::installed("numpy"), Layer::seeded(1, 50 << 20)]);
        registry.push("app", "v1", &image);
        let launch =
            Launch::new(BINARY, &["--upstream", &format!("origin.test:5002={}", registry.url), "--span-size", "2MiB"]);
        // A cut on a replica with a bucket is the deepest call chain. Half the usual stack shows that it has a margin.
        let launch = launch.variables([("RUST_MIN_STACK", "1048576")]);
        let replicas = [(); 2].map(|()| s3.replica(launch.clone()).start());
        let addresses = replicas.each_ref().map(|replica| &*replica.address);
        let balancer = Balancer::start(&format!("{}:5000", Network::HOST), &addresses);
        Self { _balancer: balancer, replicas, image, registry, _s3: s3, network }
    }

    fn node_with_agent(&self) -> Node {
        Node::configured(&self.network, BINARY, &["--finish-after", "1h"])
    }

    fn inspect(&self, replica: usize) -> String {
        output(self.replicas[replica].command("inspect").args(["--json", "origin.test:5002/app:v1"]))
    }

    /// Waits until both replicas know that the first two layers have been cut.
    fn await_cuts(&self) {
        let is_cut = |replica| {
            let layers = serde_json::from_str::<Value>(&self.inspect(replica)).unwrap()["images"][0]["layers"].take();
            [0, 1].iter().all(|&nth| layers[nth]["profile"]["cut"] == true)
        };
        eventually("two layers are cut", || {
            std::thread::sleep(std::time::Duration::from_secs(1));
            (is_cut(0) && is_cut(1)).then_some(())
        });
    }
}

/// Returns the bytes that the node received for its pull, and then while its container ran.
fn start(node: &Node, name: &str, pull: impl FnOnce()) -> (u64, u64) {
    pull();
    let pulled = node.bytes_received();
    assert_eq!((node.run(name, &COMPUTE).trim(), node.fuse_mounts()), ("45", 3));
    (pulled, node.bytes_received() - pulled)
}

/// The same files behind one more, so that every offset and the digest are new.
fn rebuilt(layer: &Layer) -> Layer {
    let mut archive = rig::archive(&[("opt-package", &rig::noise(7, 700_000))]);
    archive.truncate(archive.len() - 1024);
    flate2::read::MultiGzDecoder::new(&layer.bytes[..]).read_to_end(&mut archive).unwrap();
    Layer::gzip(&archive)
}

#[test]
fn one_start_teaches_the_next_node_a_rebuild_and_a_published_index() {
    let site = Site::new();
    let (teacher, name) = (site.node_with_agent(), "origin.test:5002/app:v1");
    let (indexes, first) = start(&teacher, name, || teacher.cri_pull(name, ""));
    eventually("the agent has reported", || teacher.agent_log().contains("reported the pages").then_some(()));
    site.await_cuts();
    drop(teacher);
    // The packs stream in beside the container, so this waits until nothing more arrives.
    let is_learnt = |name: &str| {
        let node = site.node_with_agent();
        let (pulled, waited) = start(&node, name, || {
            node.cri_pull(name, "");
            eventually("the packs have arrived", || {
                let before = node.bytes_received();
                std::thread::sleep(std::time::Duration::from_secs(2));
                (node.bytes_received() - before < 50_000).then_some(())
            });
        });
        println!("{pulled} and {waited} bytes, after {indexes} and {first}");
        waited < first / 3 && pulled + waited < indexes + first
    };
    assert!(is_learnt("origin.test:5002/app:v1"));
    // The stock snapshotter reads through thinned checkpoints, in zTOCs that it has asked for with gzip.
    let (stock, proxied) = (Node::without_background_fetch(&site.network), "proxy.test:5000/app:v1");
    assert!(start(&stock, proxied, || stock.pull(proxied)).1 < first / 3);
    drop(stock);

    let layers = [rebuilt(&site.image.layers[0]), rebuilt(&site.image.layers[1]), Layer::seeded(2, 50 << 20)];
    site.registry.push("team/next", "v2", &Image::new(&layers));
    assert!(is_learnt("origin.test:5002/team/next:v2"));

    let (folder, name) = (rig::scratch(), "origin.test:5002/team/next:v2");
    fs::write(folder.path().join("profile"), site.inspect(1)).unwrap();
    let mut publish = Daemon::command(BINARY);
    publish.args(["publish", "--upstream", &format!("origin.test:5002={}", site.registry.url), name, "--profile"]);
    output(publish.arg(folder.path().join("profile")));
    let (node, name) = (Node::without_background_fetch(&site.network), format!("{name}-soci"));
    let (_, waited) = start(&node, &name, || node.pull(&name));
    assert!(waited < first / 3, "{waited} bytes, after {first}");
}

#[test]
fn without_an_agent_the_next_node_gets_a_prefetch_of_pieces_with_a_quarter_on_trial() {
    let (site, name) = (Site::new(), "proxy.test:5000/app:v1");
    let by_hand = || {
        let node = Node::without_background_fetch(&site.network);
        start(&node, name, || node.pull(name))
    };
    let (_, first) = by_hand();
    site.await_cuts();
    let (pulled, waited) = by_hand();
    assert!((1..first / 3).contains(&waited) && pulled > first / 2, "{pulled} and {waited} bytes, after {first}");
}
