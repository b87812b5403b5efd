//! `doctor` on real nodes, each broken in one way. The node's own pull then shows whether it was right.

use std::fs;

use rig::{Image, Layer, Node, eventually, media_type};
use serde_json::Value;

use crate::{
    BINARY,
    site::{IMAGE, POD, STOCK, Site},
};

const CONTAINERD: &str = "/etc/containerd/config.toml";
const HOSTS: &str = "/etc/containerd/certs.d/origin.test:5002/hosts.toml";
const SOCI: &str = "/etc/soci-snapshotter-grpc/config.toml";
const AGENT: &str = "/etc/soci-proxy/agent.toml";
const UNIT: &str = "/etc/systemd/system/soci-snapshotter.service.d/soci-proxy.conf";

fn problems(node: &Node, image: &str) -> Vec<String> {
    let ran = node.command(BINARY).args(["doctor", "--json", "--login", POD, image]).output().unwrap();
    let report: Value = serde_json::from_slice(&ran.stdout).unwrap();
    let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["severity"] != "warning");
    let codes: Vec<String> = findings.map(|finding| finding["code"].as_str().unwrap().into()).collect();
    assert_eq!(
        (ran.status.code(), &report["lazy"]),
        (Some(i32::from(!codes.is_empty())), &codes.is_empty().into()),
        "{report:#}"
    );
    codes
}

fn is_lazy_through_proxy(site: &Site, node: &Node, image: &str) -> bool {
    let before = site.registry.requests_from_nodes();
    let pulled = node.cri_pull_command(image, POD).output().unwrap().status.success();
    pulled && node.fuse_mounts() == 1 && site.registry.requests_from_nodes() == before
}

/// A file, a text in it, and what replaces that.
type Edit = (&'static str, &'static str, &'static str);

fn examine(arguments: &[&str], cases: &[(&str, &[Edit])]) {
    let site = Site::new(&Image::new(&[Layer::seeded(1, 11 << 20)]), "");
    for (expected, edits) in cases {
        let mut node = site.stopped_node(arguments);
        for (path, from, to) in *edits {
            let text = fs::read_to_string(node.path(path)).unwrap();
            assert!(text.contains(from), "{path} has no {from}");
            node.write(path, &text.replace(from, to));
        }
        node.start_daemons();
        assert_eq!(problems(&node, IMAGE).join(" "), *expected, "{edits:?}");
        assert_eq!(is_lazy_through_proxy(&site, &node, IMAGE), expected.is_empty(), "{edits:?}");
    }
}

const TRANSFER: Edit = (CONTAINERD, "disable_snapshot_annotations = false", "");
const ONE_PART: Edit = (CONTAINERD, ":/etc/docker/certs.d", "");

#[test]
fn it_is_right_about_containerd() {
    examine(
        STOCK,
        &[
            ("", &[]),
            ("", &[ONE_PART]),
            ("", &[TRANSFER, ONE_PART]),
            ("config-path", &[TRANSFER]),
            ("config-path", &[(CONTAINERD, "certs.d", "elsewhere")]),
            (
                "no-snapshot-labels",
                &[(CONTAINERD, "disable_snapshot_annotations = false", "discard_unpacked_layers = true")],
            ),
            ("snapshotter-unused", &[(CONTAINERD, "snapshotter = \"soci\"\ndisable", "disable")]),
            (
                "snapshotter-unused",
                &[
                    (CONTAINERD, "version = 3", "version = 2"),
                    (CONTAINERD, "cri.v1.images\"]", "grpc.v1.cri\".containerd]"),
                    (CONTAINERD, "cri.v1.images", "grpc.v1.cri"),
                ],
            ),
            ("capability", &[(HOSTS, ", \"resolve\"", "")]),
            ("capability", &[(HOSTS, "\"resolve\"", "\"resolve\", \"refer\"")]),
            ("untrusted-certificate", &[(HOSTS, "ca = ", "# ")]),
        ],
    );
}

#[test]
fn it_is_right_about_the_snapshotter() {
    examine(
        STOCK,
        &[
            ("v1-off", &[(SOCI, "soci_v1]\nenable = true", "soci_v1]")]),
            (
                "parallel-pull",
                &[(SOCI, "unpack]\nenable = false", "unpack]\nenable = true\ndiscard_unpacked_layers = true")],
            ),
            (
                "mirror-only",
                &[
                    (UNIT, "HTTP_PROXY", "UNUSED"),
                    (SOCI, "http://origin.test:5002", "https://10.77.0.2:5002"),
                    (SOCI, "insecure = true", ""),
                ],
            ),
            ("untrusted-certificate", &[(UNIT, "SSL_CERT_DIR", "UNUSED")]),
            ("http2", &[(UNIT, "GODEBUG", "UNUSED")]),
            ("no-credentials", &[(SOCI, "enable_keychain = true", "")]),
        ],
    );
}

#[test]
fn it_is_right_about_the_agent() {
    examine(
        &[],
        &[
            ("", &[]),
            ("", &[TRANSFER, ONE_PART]),
            ("snapshotter-unused", &[(CONTAINERD, "snapshotter = \"soci-proxy\"\ndisable", "disable")]),
            ("not-proxied", &[(AGENT, "origin.test:5002", "other.test")]),
            ("untrusted-certificate", &[(AGENT, "ca_cert", "# ")]),
            ("unreachable", &[(AGENT, "10.77.0.2:5002", "10.77.0.2:9")]),
            ("leaving", &[(AGENT, "finish_after", "leaving = true\nfinish_after")]),
        ],
    );
}

#[test]
fn it_is_right_about_images() {
    let site = Site::new(&Image::new(&[Layer::seeded(1, 11 << 20)]), "");
    site.registry.push(
        "team/app",
        "zstd",
        &Image::new(&[Layer { media_type: media_type::ZSTD, ..Layer::seeded(2, 11 << 20) }]),
    );
    site.registry.push("team/app", "small", &Image::new(&[Layer::seeded(3, 100)]));
    for (tag, expected) in [("zstd", "zstd"), ("small", "no-index"), ("none", "no-such-image"), ("v1-soci", "")] {
        let (node, image) = (site.node(&["--no-agent", "--way", "dns"]), IMAGE.replace("v1", tag));
        assert_eq!(problems(&node, &image).join(" "), expected);
        assert_eq!(is_lazy_through_proxy(&site, &node, &image), expected.is_empty(), "{tag}");
    }
}

#[test]
fn it_knows_of_a_restart_that_is_due_and_of_snapshots_that_a_restart_has_killed() {
    let site = Site::new(&Image::new(&[Layer::seeded(1, 11 << 20)]), "");
    site.registry.push("team/app", "other", &Image::new(&[Layer::seeded(2, 11 << 20)]));
    let mut node = site.node(STOCK);
    assert!(is_lazy_through_proxy(&site, &node, IMAGE));
    node.write(SOCI, &(fs::read_to_string(node.path(SOCI)).unwrap() + "# changed\n"));
    let ran = node.command(BINARY).args(["doctor", "--login", POD, IMAGE]).output().unwrap();
    let said = String::from_utf8(ran.stdout).unwrap();
    assert!(ran.status.code() == Some(2) && said.contains("(restart-due)") && !said.contains("Drain"), "{said}");

    // It has lost the pull secret, so it cannot mount the layer again.
    node.start_snapshotter();
    let other = IMAGE.replace("v1", "other");
    eventually("containerd has reconnected", || {
        node.ctr("snapshots list").output().unwrap().status.success().then_some(())
    });
    assert_eq!(
        (problems(&node, IMAGE).join(" "), problems(&node, &other).join(" ")),
        ("dead-snapshots".into(), "".into())
    );
    assert!(
        !node.ctr("snapshots view check").arg(&Layer::seeded(1, 11 << 20).diff_id).output().unwrap().status.success()
    );
}
