//! Images with zstd layers on real nodes, which read their gzip copies.

use std::{fs, os::unix::fs::PermissionsExt};

use rig::{Daemon, Image, Launch, Layer, Network, Node, Registry, S3, Snapshotter, media_type, output};
use serde_json::Value;

use crate::{
    BINARY, awkward,
    site::{IMAGE, POD, STOCK, Site},
    transparent::without_background_fetch,
};

const DESCRIBE: [&str; 4] = ["python3", "-B", "-c", include_str!("describe_files.py")];

/// skopeo converts the layer, as podman does when it pushes.
fn chunked(layer: &Layer) -> Layer {
    let folder = rig::scratch();
    fs::write(folder.path().join("image.tar"), Image::new(std::slice::from_ref(layer)).exported("app")).unwrap();
    let mut skopeo = Daemon::command("skopeo");
    skopeo.current_dir(&folder).env("HOME", folder.path()).args(["copy", "--insecure-policy"]);
    output(skopeo.args(["--dest-compress-format", "zstd:chunked", "oci-archive:image.tar", "oci:converted"]));
    let blobs = rig::files(&folder.path().join("converted/blobs")).into_iter().map(|blob| fs::read(blob).unwrap());
    let bytes = blobs.max_by_key(Vec::len).unwrap();
    assert!(bytes[bytes.len() - 8..].eq_ignore_ascii_case(b"GNUlInUx"), "it has the footer of zstd:chunked");
    Layer { media_type: media_type::ZSTD, digest: rig::digest(&bytes), bytes: bytes.into(), ..layer.clone() }
}

#[test]
fn zstd_and_mixed_images_are_lazy_under_their_own_digests_with_the_files_of_a_full_pull() {
    let small = rig::archive(&[("odd/first", &rig::noise(4, 2 << 20)), ("odd/second", &b"text ".repeat(1 << 20))]);
    let gzip = [Layer::installed("base"), Layer::gzip(&small), Layer::gzip(&awkward::layer())];
    let zstd = [gzip[0].as_zstd(), chunked(&gzip[1]), gzip[2].as_zstd()];
    let (all, mixed) = (Image::new(&zstd), Image::new(&[zstd[0].clone(), gzip[1].clone(), zstd[2].clone()]));
    let mut site = Site::new(&all, "lazy_zstd = true\nmin_layer_size = '0'\nspan_size = '1MiB'");
    site.registry.push("team/app", "mixed", &mixed);

    let other = IMAGE.replace("v1", "mixed");
    let lazy = [(IMAGE, &all, STOCK), (&other, &mixed, STOCK), (IMAGE, &all, &[])].map(|(name, image, arguments)| {
        let node = site.node(arguments);
        node.cri_pull(name, POD);
        assert_eq!((node.fuse_mounts(), node.digest_of(name)), (3, image.manifest.digest.clone()));
        node.run(name, &DESCRIBE)
    });
    assert_eq!(site.registry.requests_from_nodes(), 0);

    // The snapshotter's parallel pull begins each layer as a mount does, and must get the layer's own bytes.
    let parallel = site.stopped_node(STOCK);
    crate::transparent::edit_snapshotter_config(&parallel, |config| {
        config["pull_modes"] = "parallel_pull_unpack = { enable = true }".parse::<toml::Table>().unwrap().into();
        config.insert("content_store".into(), "type = 'containerd'".parse::<toml::Table>().unwrap().into());
    });
    let parallel = without_background_fetch(parallel);
    parallel.cri_pull(IMAGE, POD);
    assert_eq!((parallel.run(IMAGE, &["echo", "ran"]).trim(), parallel.fuse_mounts()), ("ran", 0));

    let node = site.node(STOCK);
    site.proxy.stop();
    node.cri_pull(IMAGE, POD);
    assert!(node.fuse_mounts() == 0 && site.registry.requests_from_nodes() > 0);
    let full = node.run(IMAGE, &DESCRIBE);
    assert!(full.lines().count() > 3000 && full.contains("user.binary"));
    for lazy in lazy {
        let differences: Vec<_> = full.lines().zip(lazy.lines()).filter(|(full, lazy)| full != lazy).take(10).collect();
        assert!(differences.is_empty() && full.lines().count() == lazy.lines().count(), "{differences:#?}");
    }
}

#[test]
fn a_container_reads_on_while_its_copy_is_deleted_from_every_tier() {
    let network = Network::enter();
    let (registry, s3) = (Registry::start(&network), S3::start(&network));
    let weights = [1, 2, 3].map(|seed| rig::noise(seed, 12 << 20));
    let files = [("1", &weights[0][..]), ("2", &weights[1]), ("3", &weights[2])];
    let image = Image::new(&[Layer::installed("base"), Layer::gzip(&rig::archive(&files)).as_zstd()]);
    registry.push("app", "v1", &image);
    let (listen, upstream) = (format!("{}:5000", Network::HOST), format!("origin.test={}", registry.url));
    let launch = s3.replica(Launch::new(BINARY, &["--listen", &listen, "--upstream", &upstream, "--lazy-zstd"]));
    let (mut proxy, name) = (launch.clone().start(), "proxy.test:5000/origin.test/app:v1");
    let node = Node::without_background_fetch(&network);
    node.pull(name);
    let container = node.keep_running(name);
    let read = |nth: usize| {
        assert_eq!(container.exec(&["sha256sum", &format!("/{}", nth + 1)])[..64], rig::digest(&weights[nth])[7..]);
    };
    let made_again = "soci_proxy_copies_made_again_total";

    proxy.stop();
    proxy = launch.clone().start();
    read(0);
    assert_eq!(proxy.metric(made_again) + proxy.logged("indexed a layer") as f64, 0.0, "the bucket has the copy");

    let parts = || s3.list("chunks/").iter().filter(|part| part.size > 1 << 20).count();
    let all = parts();
    proxy.order("purge", "origin.test/app:v1");
    assert!(parts() == 0 && all > 10);
    read(2);
    assert_eq!((proxy.metric(made_again), node.fuse_mounts()), (1.0, 2));

    proxy.stop();
    s3.list("").iter().for_each(|object| s3.delete(&object.key));
    proxy = launch.start();
    read(1);
    assert_eq!(proxy.logged("indexed a layer"), 1);
}

#[test]
fn a_published_image_is_lazy_with_no_proxy_and_any_client_can_pull_it() {
    let (network, layers) = (Network::enter(), [Layer::installed("base"), Layer::seeded(1, 100 << 20)]);
    let (registry, image) = (Registry::start(&network), Image::new(&layers.each_ref().map(Layer::as_zstd)));
    registry.push("app", "v1", &image);
    let mut publish = Daemon::command(BINARY);
    output(publish.args([
        "publish",
        "--upstream",
        &format!("origin.test:5002={}", registry.url),
        "origin.test:5002/app:v1",
    ]));

    let (name, lazy) = ("origin.test:5002/app:v1-soci", Node::without_background_fetch(&network));
    for (node, mounts) in [(&lazy, 2), (&Node::start(&network, Snapshotter::Overlay), 0)] {
        node.pull(name);
        assert_eq!((node.run(name, &["stat", "-c%s", "/seeded/1"]).trim(), node.fuse_mounts()), ("104857600", mounts));
    }
    assert!(lazy.bytes_received() < image.size() / 3);
}

#[test]
fn a_soci_tag_is_lazy_without_the_setting_and_doctor_warns_of_nerdctl_only_with_it() {
    let image = Image::new(&[Layer::installed("base").as_zstd()]);
    let (mut site, variant) = (Site::new(&image, ""), format!("{IMAGE}-soci"));
    let node = site.node(STOCK);
    let findings = |image: &str| {
        let ran = node.command(BINARY).args(["doctor", "--json", "--login", POD, image]).output().unwrap();
        let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
        let codes = report["findings"].as_array().unwrap().iter().map(|finding| finding["code"].as_str().unwrap());
        String::from_iter(codes.filter(|code| ["zstd", "nerdctl"].contains(code)))
    };
    output(node.command("mount").args(["-t", "tmpfs", "tmpfs", "/usr/local/sbin"]));
    node.write("/usr/local/sbin/nerdctl", "");
    fs::set_permissions(node.path("/usr/local/sbin/nerdctl"), fs::Permissions::from_mode(0o755)).unwrap();

    // Until then the original stands in for it, which a busy machine would give to the first pull.
    rig::eventually("the variant is made", || findings(&variant).is_empty().then_some(()));
    node.cri_pull(&variant, POD);
    assert_eq!((node.run(&variant, &["echo", "ran"]).trim(), node.fuse_mounts()), ("ran", 1));
    assert_eq!(findings(IMAGE), "zstd");
    site.proxy.restart(&["--lazy-zstd"]);
    rig::eventually("the index is built", || (findings(IMAGE) == "nerdctl").then_some(()));
}
