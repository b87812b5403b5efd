//! `publish --repack` and `--split`, into Debian's registry.

use std::path::Path;

use rig::{
    Archive, Fault, Header, Image, Layer, Manifest, Network, Origin, Registry, RepackDifferential, Stacked,
    known_stacks, media_type, noise,
};
use serde_json::{Value, json};

use crate::{BINARY, awkward, publish::publish};

/// The stand-in `from.test` has the images, and the copies go to `origin.test:5002/copy`.
struct Registries {
    source: Origin,
    registry: Registry,
    _network: Network,
}

impl Registries {
    fn start() -> Self {
        let network = Network::enter();
        Self { source: Origin::start(), registry: Registry::start(&network), _network: network }
    }

    /// Returns all that it has printed, as an error if it has failed. `home` is the user's cache folder.
    fn run_at(&self, home: &Path, tag: &str, arguments: &str) -> Result<String, String> {
        let (upstream, image) = (format!("from.test={}", self.source.url()), format!("from.test/app:{tag}"));
        let mut command = publish(&self.registry, &["--upstream", &upstream, &image, "--to", "origin.test:5002/copy"]);
        let ran = command.args(arguments.split(' ')).env("XDG_CACHE_HOME", home).output().unwrap();
        let said = String::from_utf8([ran.stderr, ran.stdout].concat()).unwrap();
        if ran.status.success() { Ok(said) } else { Err(said) }
    }

    /// As on a new machine, which remembers nothing.
    fn run(&self, tag: &str, arguments: &str) -> Result<String, String> {
        self.run_at("/nonexistent".as_ref(), tag, arguments)
    }

    fn get(&self, path: &str) -> rig::Answer {
        let client = self.registry.client.with("accept", media_type::INDEX).with("accept", media_type::MANIFEST);
        client.with("accept", media_type::DOCKER_MANIFEST).get(&format!("/v2/copy/{path}"))
    }

    fn named_by(&self, kind: &str, entry: &Value) -> rig::Answer {
        self.get(&format!("{kind}/{}", entry["digest"].as_str().unwrap())).expect(200)
    }

    /// The registry logs a request after it has answered it, so a later one shows that the log is complete.
    fn writes(&self, methods: &[&str]) -> usize {
        let mark = format!("mark{}", self.registry.daemon.log().len());
        self.get(&format!("manifests/{mark}"));
        let log =
            rig::eventually("the log has it", || Some(self.registry.daemon.log()).filter(|log| log.contains(&mark)));
        methods.iter().map(|method| log.matches(&format!("\"{method} /v2/copy/")).count()).sum()
    }

    fn reads_of(&self, layer: &Layer) -> usize {
        let is_read =
            |seen: &&rig::Seen| seen.path.ends_with(&layer.digest) && seen.header("range") != Some("bytes=0-0");
        self.source.requests().iter().filter(is_read).count()
    }
}

const WRITES: [&str; 3] = ["POST", "PATCH", "PUT"];

/// A layer of `count` files of a mebibyte each.
fn files(seed: u64, count: u64) -> Layer {
    let add = |all: Archive, nth| all.file(format!("d{seed}/{nth}"), noise(seed * 100 + nth, 1 << 20));
    Layer::gzip(&(0..count).fold(Archive::default().folder(&format!("d{seed}/")), add).end())
}

#[test]
fn a_copy_keeps_the_images_id_and_carries_over_all_that_it_does_not_repack() {
    let site = Registries::start();
    let (plain, as_zstd) = (rig::archive(&[("plain", b"tar")]), files(2, 1).as_zstd());
    let foreign = Layer { media_type: "application/vnd.oci.image.layer.nondistributable.v1.tar+gzip", ..files(3, 1) };
    let layers =
        [files(1, 20), as_zstd, Layer::new(media_type::TAR, plain.clone().into(), &plain), foreign, files(1, 20)];
    let (mut image, arm64) = (Image::new(&layers), Image::docker(&[files(4, 1)]));
    let mut manifest = image.manifest.json();
    manifest["layers"][0]["annotations"] = json!({ "containerd.io/snapshot/stargz/toc.digest": "sha256:00" });
    image.manifest = Manifest::new(&manifest);
    let attestation = Image::new(&[Layer::new("application/vnd.in-toto+json", "{}".into(), b"{}")]);
    let mut list =
        Manifest::list(media_type::DOCKER_LIST, &[("amd64", &image), ("arm64", &arm64), ("unknown", &attestation)])
            .json();
    list["manifests"][2]["platform"]["os"] = "unknown".into();
    list["manifests"][2]["annotations"] = json!({ "vnd.docker.reference.digest": image.manifest.digest });
    [&image, &arm64, &attestation].iter().for_each(|own| site.source.push("app", &own.manifest.digest, own));
    site.source.push_manifest("app", "v1", &Manifest::new(&list));
    site.registry.push_blob("copy", &layers[3].digest, layers[3].bytes.clone());

    let before = site.writes(&WRITES);
    let planned = site.run("v1", "--repack --dry-run").unwrap();
    assert_eq!(site.writes(&WRITES), before, "{planned}");
    let said = site.run("v1", "--repack").unwrap();
    let pushed = site.get("manifests/v1-zstd").expect(200);
    let name = format!("origin.test:5002/copy@{}\n", rig::digest(&pushed.body));
    assert!(said.ends_with(&name) && planned.ends_with(&name), "{said}");
    let entries = pushed.json()["manifests"].take();
    assert_eq!([&entries[1], &entries[2]], [&list["manifests"][1], &list["manifests"][2]]);
    assert_eq!(site.named_by("manifests", &entries[1]).body, arm64.manifest.bytes);
    site.named_by("blobs", &site.named_by("manifests", &entries[2]).json()["layers"][0]);

    let copy = site.named_by("manifests", &entries[0]).json();
    assert_eq!((&copy["config"], &copy["layers"][3]), (&manifest["config"], &manifest["layers"][3]));
    assert_eq!((&copy["layers"][1]["digest"], &copy["layers"][4]), (&json!(layers[1].digest), &copy["layers"][0]));
    assert!(!copy.to_string().contains("stargz") && site.reads_of(&layers[3]) == 0);
    for at in 0..3 {
        let archive = zstd::decode_all(&site.named_by("blobs", &copy["layers"][at]).body[..]).unwrap();
        assert_eq!(
            (rig::digest(&archive), &copy["layers"][at]["mediaType"]),
            (layers[at].diff_id.clone(), &json!(media_type::ZSTD))
        );
    }
    assert_eq!(site.writes(&["PATCH"]), 2, "a layer that the image has twice is repacked once");

    let before = (site.writes(&WRITES), layers.each_ref().map(|layer| site.reads_of(layer)));
    assert!(site.run("v1", "--repack").unwrap().ends_with(&name));
    assert_eq!((site.writes(&WRITES), layers.each_ref().map(|layer| site.reads_of(layer))), before);
    assert_eq!(site.get("tags/list").json()["tags"], json!(["v1-zstd"]));
}

#[test]
fn a_layer_with_urls_is_copied_if_the_source_has_it() {
    let site = Registries::start();
    for (seed, arguments, tag) in [(1, "--soci v1 --min-layer-size 1MiB", "v1"), (2, "--repack", "v1-zstd")] {
        let layers = [files(seed, 12), Layer::seeded(seed, 100), Layer::seeded(seed + 10, 100)];
        let mut image = Image::new(&layers[..2]);
        let (whole, urls) = (Image::new(&layers), json!(["https://layers.test/layer"]));
        let mut manifest = whole.manifest.json();
        (manifest["layers"][1]["urls"], manifest["layers"][2]["urls"]) = (urls.clone(), urls);
        manifest["layers"][2]["mediaType"] = "application/vnd.oci.image.layer.v1.tar+zstd".into();
        (image.manifest, image.config) = (Manifest::new(&manifest), whole.config);
        site.source.push("app", "v1", &image);
        site.run("v1", arguments).unwrap();
        let copy = site.get(&format!("manifests/{tag}")).expect(200).json();
        assert_eq!(copy["layers"].as_array().unwrap()[1..], manifest["layers"].as_array().unwrap()[1..]);
        assert_eq!(site.named_by("blobs", &copy["layers"][1]).body, layers[1].bytes);
    }
}

#[test]
fn a_later_build_reuses_the_layers_and_pieces_of_an_earlier_one() {
    let (site, home, shared) = (Registries::start(), rig::scratch(), files(1, 12));
    std::os::unix::fs::chown(home.path(), Some(65534), None).unwrap();
    for build in 2..8 {
        site.source.push("app", &format!("v{build}"), &Image::new(&[shared.clone(), Layer::seeded(build, 100)]));
    }
    let layers = |tag: &str| site.get(&format!("manifests/{tag}-zstd")).json()["layers"].as_array().unwrap().clone();
    let cost = |run: &dyn Fn() -> Result<String, String>| {
        let before = (site.writes(&["PATCH"]), site.source.blob_bytes());
        run().unwrap();
        (site.writes(&["PATCH"]) - before.0, site.source.blob_bytes() - before.1 >= shared.bytes.len() as u64)
    };
    assert_eq!(cost(&|| site.run("v2", "--repack")), (2, true));
    assert_eq!(cost(&|| site.run("v3", "--repack")), (1, false));
    assert_eq!(cost(&|| site.run_at(home.path(), "v4", "--split 4200KiB")), (4, true));
    assert_eq!(cost(&|| site.run_at(home.path(), "v5", "--split 4200KiB")), (1, false));
    assert_eq!(cost(&|| site.run("v6", "--split 4200KiB")), (1, true), "a new machine checks the pieces");
    assert!(
        layers("v2")[0] == layers("v3")[0]
            && layers("v4")[..3] == layers("v5")[..3]
            && layers("v4")[..3] == layers("v6")[..3]
    );
    assert_eq!(cost(&|| site.run("v7", "--repack")), (1, false), "split copies lie between it and a whole one");
    let before = site.writes(&WRITES);
    site.run("v6", "--split 4200KiB").unwrap();
    assert_eq!(site.writes(&WRITES), before);

    // Whoever can push may claim that other files are a piece of the layer.
    let (mut forged, planted) = (site.get("manifests/v6-zstd").json(), Layer::seeded(9, 100).as_zstd());
    site.registry.push_blob("copy", &planted.digest, planted.bytes.clone());
    (forged["layers"][1]["digest"], forged["layers"][1]["size"]) = (json!(planted.digest), json!(planted.bytes.len()));
    forged["layers"][1]["annotations"]["soci-proxy.diff-id"] = json!(planted.diff_id);
    site.registry.push_manifest("copy", "v6-zstd", &Manifest::new(&forged));
    site.run("v6", "--split 4200KiB").unwrap();
    assert_eq!(layers("v6")[..3], layers("v4")[..3]);
}

#[test]
fn bad_input_stops_the_run_before_any_manifest_is_pushed() {
    let (site, sound) = (Registries::start(), files(1, 3));
    let relabelled = |bytes: &[u8]| Layer { digest: rig::digest(bytes), bytes: bytes.to_vec().into(), ..sound.clone() };
    let mut flipped = sound.bytes.to_vec();
    flipped[2 << 20] ^= 1;
    let as_zstd = sound.as_zstd().bytes;
    for (layer, cause) in [
        (Layer { bytes: flipped.clone().into(), ..sound.clone() }, "does not match its digest"),
        (relabelled(&flipped), "does not unpack to the diff ID"),
        (relabelled(&sound.bytes[..1 << 20]), "does not unpack to the diff ID"),
        (Layer { media_type: media_type::ZSTD, ..relabelled(&as_zstd[..1 << 20]) }, "does not unpack to the diff ID"),
        (Layer { media_type: media_type::ZSTD, ..relabelled(&[&as_zstd[..], b"garbage"].concat()) }, "is damaged"),
        (Layer::gzip(&[7; 2048]), "not a valid tar archive"),
    ] {
        site.source.push("app", "bad", &Image::new(&[files(2, 1), layer]));
        for arguments in ["--repack", "--split 1MiB"] {
            let said = site.run("bad", arguments).unwrap_err();
            assert!(said.lines().last().is_some_and(|last| last.contains(cause) && last.contains("layer 2")), "{said}");
        }
    }
    assert_eq!(site.registry.daemon.log().matches("PUT /v2/copy/manifests").count(), 0);

    let image = Image::new(&[files(3, 1)]);
    site.source.push("app", "v1", &image);
    site.registry.push("copy", "v1-zstd", &image);
    for (arguments, cause) in [
        ("--repack", "copy:v1-zstd exists"),
        ("--split 512", "not a size from 1KiB"),
        ("--repack --soci v1", "cannot be used with"),
        ("--repack --tag new --platform linux/arm64", "no image for linux/arm64"),
    ] {
        assert!(site.run("v1", arguments).unwrap_err().contains(cause), "{arguments}");
    }
    assert_eq!(site.get("manifests/v1-zstd").body, image.manifest.bytes);
    let mut cuts = 2;
    site.source
        .inject(move |seen| (seen.path.contains("/blobs/") && cuts > 0).then(|| (cuts -= 1, Fault::CutAfter(100)).1));
    assert!(site.run("v1", "--repack --force").unwrap().contains("Pushing the manifest v1-zstd"));
}

#[test]
fn an_upload_that_breaks_is_made_again() {
    let site = Registries::start();
    let wire = rig::Balancer::start("127.0.0.1:0", &[site.registry.url.trim_start_matches("http://")]);
    site.source.push("app", "v1", &Image::new(&[files(1, 40)]));
    site.source.hold_from(20 << 20);
    let mut command = rig::Daemon::command(BINARY);
    command.args(["publish", "--repack", "from.test/app:v1", "--to", "to.test/copy"]);
    command.args(["--upstream", &format!("from.test={}", site.source.url())]);
    let mut run =
        rig::Daemon::start("publish", command.args(["--upstream", &format!("to.test=http://{}", wire.address)]));
    run.until("the upload has begun", |_| (site.writes(&["POST"]) == 1).then_some(()));
    std::thread::sleep(std::time::Duration::from_millis(300));
    wire.freeze(true);
    std::thread::sleep(std::time::Duration::from_millis(100));
    wire.freeze(false);
    site.source.release();
    assert!(run.exit_status().success() && site.writes(&["POST"]) >= 3, "{}", run.log());
    site.named_by("blobs", &site.get("manifests/v1-zstd").json()["layers"][0]);
}

/// Each has a name, its layers, and the words that say why the top layer stays whole, if it does.
fn stacks_to_cut() -> Vec<(&'static str, Vec<Archive>, Option<&'static str>)> {
    let (new, folder) = (Archive::default, |name| Header::new(name, b'5'));
    let filled =
        |archive: Archive, name: &str| (0..3).fold(archive, |all, nth| all.file(format!("{name}{nth}"), [1; 600]));
    let own = || new().xattrs(&[("user.a", b"1")]).empty(folder("a/").owner(7, 8).mode(0o2750).time(77));
    let base =
        || filled(new().empty(folder("a/").mode(0o1777)).folder("a/b/").file("a/b/old", "").file("gone", ""), "a/old");
    let tops = [
        ("a folder's attributes", filled(own().empty(folder("a/b/").mode(0o700)), "a/b/f"), None),
        ("folders without entries", filled(new(), "a/b/f"), None),
        (
            "a folder that is repeated with another time",
            filled(
                filled(own(), "a/f").xattrs(&[("user.a", b"1")]).empty(folder("a/").owner(7, 8).mode(0o2750)),
                "a/g",
            ),
            None,
        ),
        (
            "a folder that is repeated with another owner",
            filled(filled(filled(own(), "a/f").folder("a/"), "a/g"), "z"),
            None,
        ),
        ("a folder whose entry follows its files", filled(filled(filled(new(), "a/f").folder("a/"), "a/g"), "z"), None),
        (
            "hard links across the layer",
            filled(own().file("a/x", "x"), "f")
                .empty(folder("far/").owner(3, 3))
                .hard_link("far/y", "a/x")
                .empty(Header::new("z", b'1').link("far/y").mode(0o700)),
            None,
        ),
        (
            "a hard link into an opaque folder",
            filled(
                filled(new().file("x", "x"), "f").folder("a/").file("a/.wh..wh..opq", "").hard_link("a/y", "x"),
                "g",
            ),
            None,
        ),
        ("whiteouts", filled(filled(own(), "a/f").file("a/.wh.old1", "").file(".wh.gone", ""), "g"), None),
        ("a folder that is opaque from the start", filled(own().file("a/.wh..wh..opq", ""), "a/f"), None),
        ("a folder that becomes opaque", filled(filled(own(), "a/f").file("a/.wh..wh..opq", ""), "a/g"), None),
        ("a folder in place of its whiteout", filled(filled(new().file(".wh.a", ""), "f").folder("a/"), "a/g"), None),
        (
            "a file that is replaced after a link",
            filled(filled(new().file("x", "1").hard_link("y", "x"), "f").file("x", "2"), "g"),
            None,
        ),
        (
            "a file that is replaced at the end",
            filled(new().file("padding", "1"), "f"),
            Some("an earlier entry is replaced"),
        ),
        (
            "a path through a link",
            filled(own().symlink("l", "a"), "l/f"),
            Some("\"l/f0\", the path leads through a link"),
        ),
        ("a global header", filled(new().add(Header::new("g", b'g'), ""), "f"), Some("PAX global header")),
    ];
    let linked = filled(new().empty(folder("usr/").mode(0o750)), "f").symlink("bin", "usr");
    let others = [
        (
            "every kind of header",
            vec![base(), Archive(awkward::layer().split_last_chunk::<1024>().unwrap().0.into())],
            None,
        ),
        (
            "whiteouts in the lowest layer",
            vec![filled(base(), "f").folder("c/").file("c/.wh.d", "")],
            Some("lowest layer"),
        ),
        (
            "a folder over a lower link",
            vec![linked, new().file("bin/c", "")],
            Some("through one of its symbolic links"),
        ),
    ];
    tops.into_iter().map(|(name, top, why)| (name, vec![base(), top], why)).chain(others).collect()
}

#[test]
fn a_copy_that_is_cut_small_has_the_files_of_its_original() {
    let network = Network::enter();
    let mut differential = RepackDifferential::start(&network, BINARY.as_ref());
    for (name, layers, why) in stacks_to_cut() {
        let stack = Vec::from_iter(layers.into_iter().map(|archive| Stacked { archive, is_large: false }));
        let (said, _) = differential.compare(name, &stack);
        let is_right = why.map_or(said.matches("Cut into").count() == stack.len(), |why| said.contains(why));
        assert!(is_right, "{name}: {said}");
    }
    assert_eq!(differential.tally.refused, 0);
    known_stacks().iter().for_each(|(name, stack, _)| drop(differential.compare(name, stack)));
    assert!(differential.tally.differences.is_empty(), "{}", differential.tally.differences.join("\n"));
}

#[test]
fn so_has_the_copy_of_a_random_stack() {
    let network = Network::enter();
    let mut differential = RepackDifferential::start(&network, BINARY.as_ref());
    (0..40).for_each(|seed| differential.compare_random(seed));
    let tally = differential.tally;
    assert!(tally.differences.is_empty(), "{}", tally.differences.join("\n"));
    assert!(tally.refused < 20 && tally.cuts > 100, "{tally:?}");
}
