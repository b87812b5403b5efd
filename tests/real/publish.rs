//! `publish`, into Debian's registry.

use std::process::Command;

use rig::{Daemon, Image, Layer, Manifest, Network, Node, Origin, Registry, media_type, output};
use serde_json::json;

use crate::BINARY;

/// As a user who is not root, with no room for a file as large as a layer.
pub fn publish(registry: &Registry, arguments: &[&str]) -> Command {
    let mut command = Daemon::command("prlimit");
    command.args([
        "--fsize=8000000",
        "setpriv",
        "--reuid=65534",
        "--regid=65534",
        "--clear-groups",
        "--inh-caps=+dac_read_search",
        "--ambient-caps=+dac_read_search",
    ]);
    command.args([BINARY, "publish", "--upstream", &format!("origin.test:5002={}", registry.url)]).args(arguments);
    command
}

#[test]
fn published_images_start_lazily_straight_from_the_registry() {
    let (network, source) = (Network::enter(), Origin::start());
    let (registry, image) =
        (Registry::start(&network), Image::docker(&[Layer::installed("base"), Layer::seeded(1, 100 << 20)]));
    let arm64 = Image::docker(&[Layer::seeded(2, 100)]);
    registry.push("one", "v1", &image);
    [&image, &arm64].iter().for_each(|image| source.push("nvidia/app", &image.manifest.digest, image));
    let list = Manifest::list(media_type::DOCKER_LIST, &[("amd64", &image), ("arm64", &arm64)]);
    source.push_manifest("nvidia/app", "v1", &list);
    source.behave(|source| (source.bearer, source.redirect) = (true, true));
    let signature = json!({ "mediaType": media_type::DOCKER_MANIFEST, "digest": image.manifest.digest, "size": image.manifest.bytes.len(), "artifactType": "signature" });
    let referrers = format!("/v2/one/manifests/{}", image.manifest.digest.replace(':', "-"));
    let listed =
        Manifest::new(&json!({ "schemaVersion": 2, "mediaType": media_type::INDEX, "manifests": [signature] }));
    registry.push_manifest("one", &referrers[18..], &listed);

    output(&mut publish(&registry, &["--soci", "v1", "origin.test:5002/one:v1"]));
    let copy = [
        "--upstream",
        &format!("nvcr.test={}", source.url()),
        "nvcr.test/nvidia/app:v1",
        "--to",
        "origin.test:5002/two",
    ];
    let printed = output(&mut publish(&registry, &copy));
    assert_eq!(output(&mut publish(&registry, &copy)), printed);
    let tag_writes = registry.daemon.log().matches("\"PUT /v2/two/manifests/v1").count();
    assert_eq!(tag_writes, 2, "each tag is written once, as a registry with immutable tags requires");
    assert_eq!(registry.client.with("accept", media_type::INDEX).get(&referrers).json()["manifests"][1], signature);
    assert_eq!(registry.client.with("accept", media_type::DOCKER_LIST).get("/v2/two/manifests/v1").body, list.bytes);

    for name in ["origin.test:5002/one:v1", "origin.test:5002/two:v1-soci"] {
        let node = Node::without_background_fetch(&network);
        node.pull(name);
        assert_eq!((node.run(name, &["echo", "ran"]).trim(), node.fuse_mounts()), ("ran", 2));
        assert!(node.bytes_received() < image.size() / 3);
        assert_eq!(printed.trim().ends_with(&node.digest_of(name)), name.ends_with("-soci"));
    }
}

#[test]
fn it_moves_only_its_own_tags_and_a_dry_run_moves_none() {
    let network = Network::enter();
    let (registry, [first, second]) =
        (Registry::start(&network), [1, 2].map(|seed| Image::new(&[Layer::seeded(seed, 11 << 20)])));
    let digest_of = |path: &str| {
        registry
            .client
            .with("accept", media_type::INDEX)
            .with("accept", media_type::MANIFEST)
            .head(path)
            .header("docker-content-digest")
            .to_owned()
    };
    let run = |more: &[&str]| publish(&registry, &[&["origin.test:5002/app:v1"], more].concat());
    let refusal = |more: &[&str]| {
        String::from_utf8(Some(run(more).output().unwrap()).filter(|ran| !ran.status.success()).unwrap().stderr)
            .unwrap()
    };
    registry.push("app", "v1", &first);
    let planned = output(&mut run(&["--dry-run"]));
    assert_eq!(digest_of("/v2/app/manifests/v1-soci"), "");
    assert_eq!([output(&mut run(&[])), output(&mut run(&[]))], [planned.clone(), planned.clone()]);

    registry.push("app", "v1", &second);
    let moved = output(&mut run(&[]));
    assert!(moved != planned && moved.trim().ends_with(&digest_of("/v2/app/manifests/v1-soci")));

    registry.push("app", "theirs", &first);
    registry.push("other", "v1", &first);
    assert!(
        refusal(&["--tag", "theirs"]).contains("app:theirs exists")
            && refusal(&["--to", "origin.test:5002/other"]).contains("other:v1 exists")
    );
    assert_eq!(
        [digest_of("/v2/app/manifests/theirs"), digest_of("/v2/other/manifests/v1")],
        [&*first.manifest.digest; 2]
    );
    assert_eq!(output(&mut run(&["--tag", "theirs", "--force"])), moved);
    assert!(refusal(&["--platform", "linux/arm64"]).contains("no image for linux/arm64"));
    assert!(refusal(&["--min-layer-size", "1GiB"]).contains("gets no index"));
}

#[test]
fn a_login_goes_to_the_registry_that_is_pushed_to_and_to_no_other() {
    let (network, authority, source) = (Network::enter(), rig::Authority::default(), Origin::start());
    let registry = Registry::private(&network, &authority, &["ci:ci-password"], None);
    source.push("app", "v1", &Image::new(&[Layer::seeded(1, 11 << 20)]));
    source.behave(|source| source.bearer = true);
    let run = |login: &str, more: &[&str]| {
        let copy =
            ["--upstream", &format!("from.test={}", source.url()), "from.test/app:v1", "--to", "origin.test:5002/app"];
        publish(&registry, &copy)
            .args(["--login", login])
            .args(more)
            .env("SSL_CERT_FILE", authority.path())
            .output()
            .unwrap()
    };
    for (login, cause) in [("ci", "USER:PASSWORD"), ("ci:hunter2", "cannot publish")] {
        let said = String::from_utf8(run(login, &[]).stderr).unwrap();
        assert!(said.contains(cause) && !said.contains("hunter2"), "{said}");
    }
    for (more, tag) in [(&[][..], "v1-soci"), (&["--repack"], "v1-zstd")] {
        let ran = run("ci:ci-password", more);
        assert!(ran.status.success() && registry.client.get("/v2/app/tags/list").text().contains(tag), "{ran:?}");
    }
    assert!(
        source.requests().iter().filter_map(|seen| seen.header("authorization")).all(|sent| !sent.starts_with("Basic"))
    );
}
