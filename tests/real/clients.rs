//! Other programs that read a registry.

use std::{fs, process::Command};

use rig::{Daemon, Image, Layer, Manifest, Network, Registry, installed, media_type, output};
use serde_json::json;

use crate::proxy;

const NAME: &str = "origin.test/team/app";

/// An image for two platforms as `v1`, and the first alone as `v2`.
fn push(registry: &Registry) -> (Manifest, [Image; 2]) {
    let images = [1, 2].map(|seed| Image::new(&[Layer::seeded(0, 11 << 20), Layer::seeded(seed, 1000)]));
    registry.push("team/app", "v2", &images[0]);
    registry.push("team/app", &images[1].manifest.digest, &images[1]);
    let list = Manifest::list(media_type::INDEX, &[("amd64", &images[0]), ("arm64", &images[1])]);
    registry.push_manifest("team/app", "v1", &list);
    (list, images)
}

#[test]
fn skopeo_copies_every_platform_unchanged() {
    let (network, folder) = (Network::enter(), rig::scratch());
    let registry = Registry::start(&network);
    let (list, images) = push(&registry);
    let proxy = proxy(&network, &registry.url, &[]);

    let mut skopeo = Daemon::command("skopeo");
    skopeo.env("HOME", folder.path()).args([
        "copy",
        "--insecure-policy",
        "--all",
        "--preserve-digests",
        "--src-tls-verify=false",
    ]);
    output(
        skopeo
            .arg(format!("docker://{}/{NAME}:v1", proxy.address))
            .arg(format!("oci:{}/copy", folder.path().display())),
    );
    for (digest, bytes) in images.iter().flat_map(Image::blobs).chain([(list.digest, list.bytes)]) {
        assert!(fs::read(folder.path().join("copy/blobs").join(digest.replace(':', "/"))).unwrap() == bytes);
    }
}

#[test]
fn the_snapshotters_codec_gives_our_index_back_byte_for_byte() {
    let (network, folder) = (Network::enter(), rig::scratch());
    let registry = Registry::start(&network);
    let (_, [image, _]) = push(&registry);
    let proxy = proxy(&network, &registry.url, &[]);

    let listed = proxy.soci_indexes(NAME, &image.manifest.digest);
    let index = proxy.get(&format!("/v2/{NAME}/manifests/{}", listed[0]["digest"].as_str().unwrap())).expect(200).body;
    fs::write(folder.path().join("index"), &index).unwrap();
    assert_eq!(output(Command::new(installed("bin/reference")).arg("recode").arg(folder.path().join("index"))), index);
}

#[test]
fn the_conformance_suites_read_only_run_passes() {
    let (network, folder) = (Network::enter(), rig::scratch());
    let registry = Registry::start(&network);
    let (list, [image, _]) = push(&registry);
    let mut signature = image.manifest.json();
    signature["subject"] = image.manifest.descriptor();
    let signature = Manifest::new(&signature);
    registry.push_manifest("team/app", &signature.digest, &signature);
    let listing = json!({ "schemaVersion": 2, "mediaType": media_type::INDEX, "manifests": [signature.descriptor()] });
    registry.push_manifest("team/app", &image.manifest.digest.replace(':', "-"), &Manifest::new(&listing));
    let proxy = proxy(&network, &registry.url, &[]);
    let index = proxy.soci_indexes(NAME, &image.manifest.digest).remove(0);

    let blobs: Vec<_> = image.blobs().map(|(digest, _)| digest).collect();
    let manifests = [&list.digest, &image.manifest.digest, index["digest"].as_str().unwrap()];
    let mut suite = Daemon::command(installed("bin/conformance"));
    suite.current_dir(&folder).env("OCI_RESULTS_DIR", folder.path()).envs([
        ("OCI_REGISTRY", &*proxy.address),
        ("OCI_TLS", "disabled"),
        ("OCI_VERSION", "1.1"),
        ("OCI_REPO1", NAME),
        ("OCI_API_BLOBS_DIGEST_HEADER", "true"),
        ("OCI_RO_DATA_TAGS", "v1 v2"),
        ("OCI_RO_DATA_MANIFESTS", &manifests.join(" ")),
        ("OCI_RO_DATA_BLOBS", &blobs.join(" ")),
        ("OCI_RO_DATA_REFERRERS", &image.manifest.digest),
    ]);
    suite.envs(
        ["PUSH", "BLOBS_DELETE", "MANIFESTS_DELETE", "TAGS_DELETE"].map(|api| (format!("OCI_API_{api}"), "false")),
    );
    // The printed report is the verdict. The exit status is 0 for settings that do not load, and with
    // pushes off the suite crashes after that report, while it writes the same into results.yaml.
    let report = String::from_utf8(suite.output().unwrap().stdout).unwrap();
    assert!(report.contains("OCI Conformance Result: Pass"), "{report}");
    for api in ["Tag listing", "Blob get", "Blob head", "Manifest get by digest", "Manifest get by tag", "Referrers"] {
        assert!(
            report.lines().any(|line| line.trim_start().starts_with(api) && line.ends_with("Pass")),
            "{api}: {report}"
        );
    }
}
