//! Full pulls through CRI, with the settings of `node-config`, of layers that may be unpacked at the same time.

use std::{fs, os::unix::fs::MetadataExt, thread};

use rig::{Archive, Daemon, Fault, Header, Image, Layer, Network, Node, Origin, Proxy, eventually, noise, output};

use crate::BINARY;

const IMAGE: &str = "origin.test:5002/app:v1";

/// The second layer deletes a file, and the third has no entry for the folder `tmp`.
fn layers() -> [Layer; 4] {
    let start = |seed| Archive::default().file(format!("noise{seed}"), noise(seed, 2 << 20));
    let archives = [
        start(0).empty(Header::new("tmp/", b'5').mode(0o1777)).file("deleted", ""),
        start(1).file(".wh.deleted", ""),
        start(2).file("tmp/file", ""),
        start(3).folder("top/"),
    ];
    archives.map(|archive| Layer::gzip(&archive.end()).as_zstd())
}

fn site(image: &Image) -> (Network, Origin, Proxy) {
    let (network, origin) = (Network::enter(), Origin::at(&format!("{}:5002", Network::HOST)));
    origin.push("app", "v1", image);
    let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test:5002={}", origin.url()));
    (network, origin, Proxy::start(BINARY, &["--listen", &listen, "--upstream", &upstream]))
}

const OVERLAY: &str = "overlayfs/snapshots";
const AGENT: &str = "soci-proxy/snapshotter/snapshots";

/// Counts the node's snapshots that have this name at their root.
fn unpacked(node: &Node, snapshots: &str, name: &str) -> usize {
    let all = fs::read_dir(node.path(&format!("/var/lib/containerd/io.containerd.snapshotter.v1.{snapshots}")));
    all.unwrap().flatten().filter(|snapshot| snapshot.path().join("fs").join(name).exists()).count()
}

/// Pulls while the lowest layer is slow to come. Returns whether the top one was unpacked before it, and the mode of `tmp`.
fn pull(arguments: &[&str], snapshots: &str) -> (bool, u32, Node) {
    let layers = layers();
    let (network, origin, proxy) = site(&Image::new(&layers));
    let (node, lowest) = (Node::configured(&network, BINARY, arguments), layers[0].digest.clone());
    origin.inject(move |seen| seen.path.ends_with(&lowest).then_some(Fault::Trickle(600e3)));
    let is_early = thread::scope(|scope| {
        scope.spawn(|| node.cri_pull(IMAGE, ""));
        let has = |name| unpacked(&node, snapshots, name) > 0;
        eventually("a layer is unpacked", || [has("top"), has("noise0")].contains(&true).then(|| !has("noise0")))
    });
    assert_eq!(
        origin.requests().iter().filter(|seen| seen.header("via").is_none()).count(),
        0,
        "all came through the proxy"
    );
    drop(proxy);
    fs::create_dir(node.path("/run/image")).unwrap();
    output(node.ctr("images mount").args([IMAGE, "/run/image"]));
    let names = ["deleted", "noise0", "noise1", "noise2", "noise3", "tmp/file"];
    let found = names.map(|name| fs::metadata(node.path(&format!("/run/image/{name}"))).is_ok());
    assert_eq!(found, [false, true, true, true, true, true]);
    (is_early, fs::metadata(node.path("/run/image/tmp")).unwrap().mode() & 0o7777, node)
}

#[test]
fn containerd_unpacks_in_turn_by_default_and_keeps_a_lower_folders_mode() {
    let (is_early, mode, _) = pull(&["--pull", "containerd"], OVERLAY);
    assert_eq!((is_early, mode), (false, 0o1777));
}

/// That loss is why the flag is not the default. If containerd mends it, this test fails.
#[test]
fn on_request_containerd_unpacks_in_parallel_and_loses_that_mode() {
    let (is_early, mode, _) = pull(&["--pull", "containerd", "--parallel-unpack"], OVERLAY);
    assert_eq!((is_early, mode), (true, 0o755));
}

#[test]
fn the_agent_unpacks_in_parallel_and_keeps_that_mode() {
    let (is_early, mode, node) = pull(&[], AGENT);
    assert_eq!((is_early, mode, node.fuse_mounts()), (true, 0o1777, 0));
    let count = |text| node.agent_log().matches(text).count();
    assert_eq!([count("unpacked a layer early"), count("left to be unpacked in its turn")], [2, 1]);
    eventually("the failed attempt is deleted", || (unpacked(&node, AGENT, "noise2") == 1).then_some(()));
}

#[test]
fn the_agent_hands_over_no_layer_that_has_another_diff_id() {
    let mut layers = layers();
    layers[3].diff_id = Layer::seeded(1, 1).diff_id;
    let (network, origin, _proxy) = site(&Image::new(&layers));
    let (node, lowest) = (Node::configured(&network, BINARY, &[]), layers[0].digest.clone());
    origin.inject(move |seen| seen.path.ends_with(&lowest).then_some(Fault::Trickle(1e6)));
    let said = String::from_utf8(node.cri_pull_command(IMAGE, "").output().unwrap().stderr).unwrap();
    assert!(said.contains("wrong diff id"), "{said}");
    assert_eq!(node.agent_log().matches("unpacked a layer early").count(), 1);
}

#[test]
fn a_pull_that_is_given_up_leaves_no_early_layer_behind() {
    let layers = layers();
    let (network, origin, _proxy) = site(&Image::new(&layers));
    let (node, lowest) = (Node::configured(&network, BINARY, &[]), layers[0].digest.clone());
    origin.inject(move |seen| seen.path.ends_with(&lowest).then_some(Fault::Trickle(20e3)));
    let mut pull = Daemon::start("the pull", &mut node.cri_pull_command(IMAGE, ""));
    pull.until("the top layer is unpacked", |_| (unpacked(&node, AGENT, "top") == 1).then_some(()));
    pull.kill();
    eventually("it is deleted", || (unpacked(&node, AGENT, "top") == 0).then_some(()));
    assert!(!node.agent_log().contains("unpacked a layer early"));
}

#[test]
fn two_pulls_at_once_both_get_an_upper_layer_that_they_share() {
    let ([.., top], other) = (layers(), IMAGE.replace("v1", "v2"));
    let bases = [1, 2].map(|seed| Layer::seeded(seed, 2 << 20));
    let (network, origin, _proxy) = site(&Image::new(&[bases[0].clone(), top.clone()]));
    origin.push("app", "v2", &Image::new(&[bases[1].clone(), top]));
    let (node, slow) = (Node::configured(&network, BINARY, &[]), bases.map(|base| base.digest));
    origin.inject(move |seen| slow.iter().any(|own| seen.path.ends_with(own)).then_some(Fault::Trickle(600e3)));
    thread::scope(|scope| [IMAGE, &other].map(|image| scope.spawn(|| node.cri_pull(image, ""))).map(drop));
    for (seed, image) in [(1, IMAGE), (2, &other)] {
        let place = format!("/run/image{seed}");
        fs::create_dir(node.path(&place)).unwrap();
        output(node.ctr("images mount").args([image, &place]));
        let read = |name: &str| fs::read(node.path(&format!("{place}/{name}"))).unwrap();
        assert!(read("noise3") == noise(3, 2 << 20) && read(&format!("seeded/{seed}")) == noise(seed, 2 << 20));
    }
    assert_eq!([unpacked(&node, AGENT, "top"), node.agent_log().matches("unpacked a layer early").count()], [2, 1]);
}
