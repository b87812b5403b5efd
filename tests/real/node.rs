//! containerd, runc and the SOCI snapshotter, pulling through the proxy.

use std::thread;

use rig::{Image, Layer, Network, Node, Origin, Registry, Snapshotter, eventually, media_type, output};

use crate::{awkward, proxy};

const IMAGE: &str = "proxy.test:5000/origin.test/team/app:v1";
const COMPUTE: [&str; 3] = ["python3", "-c", "import numpy; print(numpy.arange(10).sum())"];

/// Python and numpy, with 200 MiB of weights that the workload does not read.
fn image() -> Image {
    Image::new(&[
        Layer::installed("base"),
        Layer::installed("numpy"),
        Layer::seeded(1, 200 << 20),
        Layer::seeded(2, 100),
    ])
}

#[track_caller]
fn assert_runs_lazily(node: &Node, image: &Image) {
    assert_eq!(node.run(IMAGE, &COMPUTE), "45\n");
    assert_eq!(node.fuse_mounts(), 3, "every layer but the small one is lazy");
    assert!(node.bytes_received() < image.size() / 5, "{} of {} bytes moved", node.bytes_received(), image.size());
}

#[test]
fn first_and_later_nodes_start_an_unindexed_image_lazily() {
    let (network, image) = (Network::enter(), image());
    let registry = Registry::start(&network);
    registry.push("team/app", "v1", &image);
    let proxy = proxy(&network, &registry.url, &[]);
    for _ in ["first", "later"] {
        let node = Node::without_background_fetch(&network);
        node.pull(IMAGE);
        assert_runs_lazily(&node, &image);
        assert_eq!(node.digest_of(IMAGE), image.manifest.digest);
        assert_eq!(proxy.logged("indexed a layer"), 3);
    }
}

#[test]
fn every_file_in_a_lazy_container_equals_that_of_a_full_pull() {
    let network = Network::enter();
    let plain = rig::archive(&[("odd/plain", &rig::noise(3, 3 << 20))]);
    let members = rig::archive(&[("odd/first", &rig::noise(4, 2 << 20)), ("odd/second", &b"text ".repeat(1 << 20))]);
    let image = Image::new(&[
        Layer::installed("base"),
        Layer::installed("numpy"),
        Layer::new(media_type::TAR, plain.clone().into(), &plain),
        Layer::new(media_type::GZIP, members.chunks(700_001).flat_map(rig::gzip).collect(), &members),
        Layer::gzip(&awkward::layer()),
    ]);
    let registry = Registry::start(&network);
    registry.push("team/app", "v1", &image);
    let _proxy = proxy(&network, &registry.url, &["--min-layer-size", "0", "--span-size", "1MiB"]);

    let describe = |snapshotter, name, lazy_layers| {
        let node = Node::start(&network, snapshotter);
        node.pull(name);
        assert_eq!(node.fuse_mounts(), lazy_layers);
        node.run(name, &["python3", "-B", "-c", include_str!("describe_files.py")])
    };
    let full = describe(Snapshotter::Overlay, "origin.test:5002/team/app:v1", 0);
    let lazy = describe(Snapshotter::Soci, IMAGE, image.layers.len());
    assert!(full.lines().count() > 5000 && full.contains("user.binary") && !full.contains("/etc/motd"));
    let differences: Vec<_> = full.lines().zip(lazy.lines()).filter(|(full, lazy)| full != lazy).take(10).collect();
    assert!(differences.is_empty(), "{differences:#?}");
    assert_eq!(full.lines().count(), lazy.lines().count());
}

#[test]
fn a_first_node_stays_lazy_when_the_proxy_is_killed_in_mid_build() {
    let (network, image) = (Network::enter(), image());
    let origin = Origin::start();
    origin.push("team/app", "v1", &image);
    origin.hold_from(100 << 20);
    let mut proxy = proxy(&network, &origin.url(), &["--log-level", "debug"]);
    let node = Node::without_background_fetch(&network);
    let mut pull = node.pull_command(IMAGE);
    thread::scope(|scope| {
        let pull = scope.spawn(|| output(&mut pull));
        eventually("the node has had two empty pages", || (proxy.logged("/referrers/") >= 2).then_some(()));
        assert!(!pull.is_finished() && proxy.logged("has a SOCI index") == 0);
        proxy.restart(&[]);
        origin.release();
    });
    assert_runs_lazily(&node, &image);
}

#[test]
fn a_snapshotter_restarts_with_lazy_images_whatever_the_proxy_is_now_set_to() {
    let (network, image) = (Network::enter(), image());
    let registry = Registry::start(&network);
    registry.push("team/app", "v1", &image);
    let mut proxy = proxy(&network, &registry.url, &[]);
    let mut node = Node::without_background_fetch(&network);
    node.pull(IMAGE);

    proxy.restart(&["--min-layer-size", "1TiB", "--log-level", "debug"]);
    node.start_snapshotter();
    assert!(proxy.logged("/referrers/") > 0, "the snapshotter asks again");
    assert_runs_lazily(&node, &image);
}

#[test]
fn without_lazy_zstd_a_zstd_layer_is_pulled_whole_beside_lazy_ones() {
    let (network, weights) = (Network::enter(), rig::noise(5, 11 << 20));
    let zstd = Layer::gzip(&rig::archive(&[("weights", &weights)])).as_zstd();
    let registry = Registry::start(&network);
    registry.push("team/app", "v1", &Image::new(&[Layer::installed("base"), zstd.clone()]));
    let proxy = proxy(&network, &registry.url, &[]);

    let node = Node::start(&network, Snapshotter::Soci);
    node.pull(IMAGE);
    assert_eq!(node.run(IMAGE, &["sha256sum", "/weights"])[..64], rig::digest(&weights)[7..]);
    assert_eq!(node.fuse_mounts(), 1);
    assert_eq!(proxy.logged(&format!("layer={}", zstd.digest)), 1);
}

#[test]
fn plain_containerd_pulls_a_docker_image_in_full_and_so_makes_the_next_node_lazy() {
    let (network, image) = (Network::enter(), Image::docker(&image().layers));
    let registry = Registry::start(&network);
    registry.push("team/app", &image.manifest.digest, &image);
    let list = rig::Manifest::list(media_type::DOCKER_LIST, &[("amd64", &image), ("arm64", &image)]);
    registry.push_manifest("team/app", "v1", &list);
    let proxy = proxy(&network, &registry.url, &[]);

    let plain = Node::start(&network, Snapshotter::Overlay);
    plain.pull(IMAGE);
    assert_eq!(plain.run(IMAGE, &COMPUTE), "45\n");
    assert_eq!((plain.fuse_mounts(), plain.digest_of(IMAGE)), (0, list.digest));
    assert!(plain.bytes_received() > image.size());
    eventually("the pull has led to an index", || (proxy.logged("has a SOCI index") == 1).then_some(()));

    let lazy = Node::without_background_fetch(&network);
    lazy.pull(IMAGE);
    assert_runs_lazily(&lazy, &image);
}
