//! Images under their own names, on nodes that `node-config --apply` has set up, most with the stock snapshotter.

use std::{fs, os::unix::fs::PermissionsExt};

use rig::{Image, Layer, Manifest, Network, Node, Snapshotter, installed, media_type, output};
use serde_json::{Value, json};

use crate::{
    BINARY,
    site::{IMAGE, POD, PROXY, REGISTRY, STOCK, Site},
};

fn image() -> Image {
    Image::new(&[Layer::installed("base"), Layer::seeded(1, 100 << 20), Layer::seeded(2, 100)])
}

pub fn edit_snapshotter_config(node: &Node, edit: impl FnOnce(&mut toml::Table)) {
    let path = node.path("/etc/soci-snapshotter-grpc/config.toml");
    let mut config: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
    edit(&mut config);
    fs::write(path, config.to_string()).unwrap();
}

/// Starts the daemons of a node that `node-config` has set up, as [`Node::without_background_fetch`] does.
pub fn without_background_fetch(mut node: Node) -> Node {
    edit_snapshotter_config(&node, |config| config["background_fetch"]["disable"] = true.into());
    node.start_daemons();
    node
}

#[track_caller]
fn assert_starts_lazily(site: &Site, node: &Node, name: &str) {
    node.cri_pull(name, POD);
    assert_eq!((node.run(name, &["echo", "ran"]).trim(), node.fuse_mounts()), ("ran", 2));
    assert!(node.bytes_received() < 55 << 20, "{} bytes moved", node.bytes_received());
    assert_eq!(site.registry.requests_from_nodes(), 0);
}

#[track_caller]
fn assert_starts_in_full(node: &Node) {
    node.cri_pull(IMAGE, POD);
    assert_eq!((node.run(IMAGE, &["stat", "-c%s", "/seeded/1"]).trim(), node.fuse_mounts()), ("104857600", 0));
}

#[test]
fn the_forward_and_dns_ways_share_one_index_and_never_reach_the_registry() {
    let site = Site::new(&image(), "");
    for arguments in [&[][..], &["--way", "dns"], &["--containerd", "1.7"], &["--parallel-fallback"]] {
        assert_starts_lazily(&site, &without_background_fetch(site.stopped_node(&[STOCK, arguments].concat())), IMAGE);
        assert_starts_lazily(&site, &site.node(arguments), IMAGE);
    }
    assert_eq!(site.proxy.logged("indexed a layer"), 2);
}

#[test]
fn a_signed_image_that_is_pinned_by_digest_is_lazy_and_verifies_through_the_proxy() {
    let (mut layers, home) = (image().layers, rig::scratch());
    layers[1] = layers[1].as_zstd();
    let image = Image::new(&layers);
    let site = Site::new(&image, "lazy_zstd = true");
    let cosign = |arguments: &str, at: &str| {
        let mut command = site.client(installed("bin/cosign"), home.path());
        command
            .env("COSIGN_PASSWORD", "")
            .args(arguments.split(' '))
            .args((!at.is_empty()).then(|| format!("{at}/team/app@{}", image.manifest.digest)));
        command
    };
    let verify = || cosign("verify --key cosign.pub --insecure-ignore-tlog", PROXY);
    output(&mut cosign("generate-key-pair", ""));
    assert!(!verify().output().unwrap().status.success(), "nothing is signed yet");
    output(&mut cosign(
        "sign --key cosign.key --yes --tlog-upload=false --use-signing-config=false",
        &format!("{}:5002", Network::HOST),
    ));

    let node = without_background_fetch(site.stopped_node(STOCK));
    assert_starts_lazily(&site, &node, &format!("{REGISTRY}/team/app@{}", image.manifest.digest));
    assert!(output(&mut verify()).contains(&image.manifest.digest));
}

#[test]
fn a_soci_tag_is_lazy_with_the_default_pull_modes_and_each_ztoc_is_downloaded_once() {
    let image = Image::docker(&image().layers);
    let site = Site::new(&image, "");
    let node = site.stopped_node(STOCK);
    edit_snapshotter_config(&node, |config| assert!(config.remove("pull_modes").is_some()));
    let node = without_background_fetch(node);
    assert_starts_lazily(&site, &node, &format!("{IMAGE}-soci"));

    let log = site.proxy.daemon.log();
    let fetched = log
        .lines()
        .filter(|line| line.contains("method=GET") && line.contains("/blobs/") && line.contains("status=20"));
    let mut generated: Vec<_> = fetched
        .filter(|line| image.blobs().all(|(digest, _)| !line.contains(&digest)))
        .map(|line| line.split_once("/blobs/").unwrap().1[..71].to_owned())
        .collect();
    let downloads = generated.len();
    generated.sort();
    generated.dedup();
    assert!(downloads >= 2 && generated.len() == downloads, "{downloads} downloads of {generated:?}");
    assert_eq!(site.proxy.logged("/referrers/"), 0);
}

#[test]
fn both_parallel_pulls_go_through_the_proxy() {
    let site = Site::new(&image(), "");
    for (pull, range) in
        [("--pull parallel", "bytes=16777216-33554431\""), ("--pull containerd --parallel-fetch", "bytes=16777216-\"")]
    {
        assert_starts_in_full(&site.node(&Vec::from_iter(pull.split(' '))));
        assert!(site.proxy.logged(range) > 0, "{pull}");
    }
    assert_eq!(site.registry.requests_from_nodes(), 0);
}

#[test]
fn with_the_proxy_stopped_new_pulls_come_from_the_registry() {
    let mut site = Site::new(&image(), "");
    site.proxy.stop();
    for arguments in [&[][..], STOCK, &["--pull", "containerd"]] {
        let before = site.registry.requests_from_nodes();
        assert_starts_in_full(&site.node(arguments));
        assert!(site.registry.requests_from_nodes() > before);
    }
}

#[test]
fn skopeo_uses_a_registries_conf_mirror() {
    let (image, home) = (Image::new(&[Layer::seeded(1, 1000)]), rig::scratch());
    let site = Site::new(&image, "");
    // Nothing resolves the registry's name here, so only the mirror can answer.
    let conf = format!("[[registry]]\nlocation = \"{REGISTRY}\"\n[[registry.mirror]]\nlocation = \"{PROXY}\"\n");
    fs::write(home.path().join("registries.conf"), conf).unwrap();
    let mut skopeo = site.client("skopeo", home.path());
    output(skopeo.args([
        "--registries-conf",
        "registries.conf",
        "copy",
        "--insecure-policy",
        &format!("docker://{IMAGE}"),
        "dir:copy",
    ]));
    assert_eq!(fs::read(home.path().join("copy/manifest.json")).unwrap(), image.manifest.bytes);
}

#[test]
fn an_arm64_image_gets_its_own_index() {
    let [amd64, arm64] = [1, 2].map(|seed| Image::new(&[Layer::seeded(seed, 60 << 20)]));
    let (site, arm64) = (Site::new(&amd64, ""), arm64.for_architecture("arm64"));
    site.registry.push("team/app", &arm64.manifest.digest, &arm64);
    site.registry.push_manifest(
        "team/app",
        "v1",
        &Manifest::list(media_type::INDEX, &[("amd64", &amd64), ("arm64", &arm64)]),
    );
    let node = site.blank_node(Snapshotter::Soci);
    let config = "version = 3\n[[plugins.'io.containerd.transfer.v1.local'.unpack_config]]\nplatform = 'linux/arm64'\nsnapshotter = 'soci'\ndiffer = 'walking'\n";
    node.write("/etc/containerd/config.toml", config);
    node.write(
        "/run/docker/config.json",
        &format!(r#"{{"auths": {{"{REGISTRY}": {{"auth": "cG9kOnBvZC1wYXNzd29yZA=="}}}}}}"#),
    );
    output(&mut site.node_config(&node, STOCK));
    let unit = node.path("/etc/systemd/system/soci-snapshotter.service.d/soci-proxy.conf");
    fs::write(&unit, fs::read_to_string(&unit).unwrap() + "Environment=DOCKER_CONFIG=/run/docker\n").unwrap();
    let node = without_background_fetch(node);

    output(node.ctr("images pull --platform linux/arm64 --user").args([POD, IMAGE]));
    assert!(node.fuse_mounts() == 1 && node.bytes_received() < 30 << 20);
    assert_eq!(
        (site.proxy.logged("indexed a layer"), site.proxy.logged(&format!("layer={}", arm64.layers[0].digest))),
        (1, 1)
    );
}

/// A script stands in for systemd, and restarts nothing. The cluster's tests have the real one.
#[test]
fn a_restart_waits_for_lazy_containers_and_is_remembered() {
    let site = Site::new(&image(), "");
    let mut node = site.blank_node(Snapshotter::Soci);
    node.write(
        "/run/systemd/system/systemctl",
        "#!/bin/sh\necho \"$@\" >>/run/systemctl.log\n[ $1 != show ] || pidof containerd\n",
    );
    fs::set_permissions(node.path("/run/systemd/system/systemctl"), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("/run/systemd/system:{}:{}", installed("bin").display(), std::env::var("PATH").unwrap());
    // Its exit status, its JSON, and the restarts that it asked for.
    let apply = |node: &Node, arguments: &[&str]| {
        node.write("/run/systemctl.log", "");
        let ran = site.node_config(node, arguments).args(["--json", "--no-agent"]).env("PATH", &path).output().unwrap();
        let asked = fs::read_to_string(node.path("/run/systemctl.log")).unwrap();
        let restarts = Vec::from_iter(asked.lines().filter(|line| line.contains("restart"))).join(", ");
        (ran.status.code().unwrap(), serde_json::from_slice::<Value>(&ran.stdout).unwrap(), restarts)
    };
    let restarts = "restart soci-snapshotter.service, try-restart containerd.service";
    assert_eq!(apply(&node, &[]).2, restarts);
    assert_eq!(apply(&node, &[]).2, "");

    node.start_daemons();
    node.cri_pull(IMAGE, POD);
    let container = node.keep_running(IMAGE);
    let changed = ["--parallel-fallback", "--fail-if-pending"];
    for (arguments, expected) in [(&changed[..1], 0), (&changed, 3)] {
        let (status, outcome, asked) = apply(&node, arguments);
        assert_eq!((status, &outcome["restart_due"], &*asked), (expected, &json!(["soci-snapshotter.service"]), ""));
        assert!(outcome["notes"][0].as_str().unwrap().contains("Drain this node"));
    }
    let (status, outcome, asked) = apply(&node, &["--pull", "containerd"]);
    assert_eq!((status, &outcome["removal_pending"], &outcome["changed"], &*asked), (0, &json!(true), &json!([]), ""));

    drop(container);
    let (status, outcome, asked) = apply(&node, &changed);
    assert_eq!((status, node.fuse_mounts(), &*asked), (0, 2, "restart soci-snapshotter.service"));
    assert!(!outcome.to_string().contains("Drain"), "{outcome}");
}

#[test]
fn removing_the_setup_without_systemd_leaves_images_able_to_start() {
    let site = Site::new(&image(), "");
    let mut node = without_background_fetch(site.stopped_node(STOCK));
    assert_starts_lazily(&site, &node, IMAGE);
    output(node.command(BINARY).args(["node-config", "--remove"]));
    assert_eq!(output(&mut node.ctr("images list --quiet")), "");
    node.use_overlayfs();
    node.cri_pull(IMAGE, POD);
    assert_eq!(node.run(IMAGE, &["stat", "-c%s", "/seeded/1"]).trim(), "104857600");
}

#[test]
fn removing_the_agent_without_systemd_hands_its_images_to_overlayfs() {
    let site = Site::new(&image(), "");
    let mut node = site.node(&[]);
    assert_starts_lazily(&site, &node, IMAGE);
    output(node.command(BINARY).args(["node-config", "--remove"]));
    let received = node.bytes_received();
    node.use_overlayfs();
    assert_eq!(node.run(IMAGE, &["stat", "-c%s", "/seeded/1"]).trim(), "104857600");
    assert!(node.bytes_received() - received < 1 << 20);
}
