//! Start packs, from one real node's start to the next.

use std::fs;

use rig::{Fault, Image, Layer, Lazy, Network, Node, Origin, Proxy, archive, eventually, noise, output};
use serde_json::{Value, json};

use crate::BINARY;

const IMAGE: &str = "origin.test:5002/app:v1";
const MIB: usize = 1 << 20;
/// It reads three pages of a library through a mapping, and all of a model.
const START: &str = "import hashlib, mmap
file = open('/library')
library = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
print([library[page * 4096] for page in (2000, 7, 900)], hashlib.sha256(open('/model', 'rb').read()).hexdigest())";

struct Site {
    proxy: Proxy,
    origin: Origin,
    image: Image,
    network: Network,
}

/// Half of each byte is noise, so that it compresses, but not to nothing.
fn library() -> Vec<u8> {
    noise(1, 24 * MIB).iter().map(|byte| byte % 16).collect()
}

impl Site {
    fn new(model: usize, more: &[&str]) -> Self {
        let (network, origin) = (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)));
        let own = [("library", &library()[..]), ("model", &noise(2, model))].map(|file| Layer::gzip(&archive(&[file])));
        let image = Image::new(&[&[Layer::installed("base")][..], &own].concat());
        origin.push("app", "v1", &image);
        let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test:5002={}", origin.url()));
        let proxy = Proxy::start(BINARY, &[&["--listen", &listen, "--upstream", &upstream], more].concat());
        Self { proxy, origin, image, network }
    }

    fn node(&self) -> Node {
        let node = Node::configured(&self.network, BINARY, &["--finish-after", "1h"]);
        node.cri_pull(IMAGE, "");
        node
    }

    fn profile(&self, layer: usize) -> Value {
        let printed = output(self.proxy.command("inspect").args(["--json", IMAGE]));
        serde_json::from_str::<Value>(&printed).unwrap()["images"][0]["layers"][layer]["profile"].take()
    }

    /// Runs a start on a node that goes as soon as the proxy has heard of its last read, and returns its output.
    fn teach(&self, model: usize) -> String {
        let node = self.node();
        let printed = start(&node);
        let (library, digest) = (library(), rig::digest(&noise(2, model)));
        assert_eq!(printed, format!("{:?} {}\n", [2000, 7, 900].map(|page| library[page * 4096]), &digest[7..]));
        eventually("it is reported", || (self.profile(2)["pages"][0]["parts"] == json!([[0, model]])).then_some(()));
        drop(node);
        eventually("it is packed", || (0..3).all(|layer| self.profile(layer)["pack"].is_u64()).then_some(()));
        printed
    }

    fn silence(&mut self) {
        self.proxy.daemon.kill();
        self.origin.inject(|_| Some(Fault::Status(503)));
    }
}

fn start(node: &Node) -> String {
    node.run(IMAGE, &["python3", "-c", START])
}

/// Returns the bytes that the node has received, once no more arrive.
fn settled(node: &Node) -> u64 {
    eventually("nothing more arrives", || {
        let before = node.bytes_received();
        std::thread::sleep(std::time::Duration::from_secs(2));
        (node.bytes_received() - before < 50_000).then_some(before)
    })
}

fn assert_finishes_cleanly(node: &Node) {
    node.finish();
    assert!(!node.agent_log().contains("ERROR"), "{}", node.agent_log());
}

#[test]
fn a_start_is_recorded_exactly_and_the_next_has_its_pages_before_it_asks() {
    let mut site = Site::new(24 * MIB, &[]);
    let printed = site.teach(24 * MIB);
    assert_eq!(
        site.profile(1)["pages"][0]["parts"],
        json!([7, 900, 2000].map(|page| [page * 4096, page * 4096 + 4096]))
    );

    let node = site.node();
    let packs: u64 = (0..3).map(|layer| site.profile(layer)["pack"].as_u64().unwrap()).sum();
    let received = settled(&node);
    assert!((packs..packs + packs / 10 + MIB as u64).contains(&received), "{received} bytes for packs of {packs}");
    let cached = output(node.command("sh").args(["-c", "fincore -nbo RES /run/soci-proxy/agent/layers/*/model"]));
    assert!((23 * MIB..24 * MIB).contains(&cached.trim().parse().unwrap()), "{cached}");
    assert_eq!(start(&node), printed);
    assert!(node.bytes_received() - received < 8 * MIB as u64);
    eventually("its end is reported", || node.agent_log().contains("reported the pages").then_some(()));
    assert_eq!(site.profile(1)["starts"], 2);

    // A node that has a layer gets none of its pages.
    let next = Image::new(&[&site.image.layers[..], &[Layer::seeded(3, 12 * MIB)]].concat());
    site.origin.push("app", "v2", &next);
    let before = node.bytes_received();
    node.cri_pull(&IMAGE.replace("v1", "v2"), "");
    assert!(settled(&node) - before < MIB as u64);

    // The next agent has a new mount with no pages, and takes them from the node's disk.
    site.silence();
    let mut node = node;
    node.start_agent();
    eventually("containerd has reconnected", || {
        node.ctr("snapshots list").output().unwrap().status.success().then_some(())
    });
    let without_model = START.replace("open('/model', 'rb').read()", "b''");
    assert_eq!(node.run(IMAGE, &["python3", "-c", &without_model]).split(']').next(), printed.split(']').next());
}

#[test]
fn a_damaged_pack_costs_only_speed_and_a_whole_one_agrees_with_the_verified_layer() {
    let site = Site::new(12 * MIB, &[]);
    let printed = site.teach(12 * MIB);
    let node = site.node();
    assert_eq!(start(&node), printed);
    assert_finishes_cleanly(&node);
    drop(node);

    let mut site = site;
    site.proxy.stop();
    for path in rig::files(&site.proxy.cache_dir().join("records/origin.test:5002/generated")) {
        let bytes = fs::read(&path).unwrap();
        if bytes.starts_with(b"origin.test:5002/app@") {
            fs::write(path, Vec::from_iter(bytes.iter().map(|byte| !byte))).unwrap();
        }
    }
    site.proxy.restart(&[]);
    let node = site.node();
    assert_eq!(start(&node), printed);
    assert!(node.agent_log().contains("goes on without its pack"), "{}", node.agent_log());
    assert_finishes_cleanly(&node);
}

#[test]
fn weights_that_a_pack_has_no_room_for_are_streamed_from_their_layer() {
    let site = Site::new(48 * MIB, &["--cache-size", "300MiB"]);
    let printed = site.teach(48 * MIB);
    assert!(site.profile(2)["pack"].as_u64().unwrap() < 10_000);
    let node = site.node();
    let received = settled(&node);
    assert!(received > 48 * MIB as u64 && start(&node) == printed && node.bytes_received() - received < 8 * MIB as u64);
    assert_finishes_cleanly(&node);
}

#[test]
fn a_pack_that_no_container_reads_soon_stops() {
    let site = Site::new(160 * MIB, &[]);
    let forger = Lazy::new(&site.proxy, "app", Some("forger"));
    forger.index(&site.image);
    let all = json!({ "label": forger.offered(&site.image.layers[2].digest)["label"], "reads": [[512, 160 * MIB, 0]] });
    let report = json!({ "layers": { &site.image.layers[2].digest: all }, "has_ended": true });
    let put = forger.client.request(reqwest::Method::PUT, &format!("/v2/_pages?image={IMAGE}"));
    rig::Answer::to(put.body(report.to_string())).expect(204);
    eventually("it is packed", || site.profile(2)["pack"].is_u64().then_some(()));

    let node = site.node();
    assert_eq!(node.run(IMAGE, &["sh", "-c", "echo started"]), "started\n");
    assert!((32 * MIB..100 * MIB).contains(&(settled(&node) as usize)), "{}", node.bytes_received());
}
