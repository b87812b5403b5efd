//! `-soci` tags, and rules.

use rig::{Fault, Image, Layer, Lazy, Manifest, Origin, Proxy, eventually, media_type, output};
use serde_json::{Value, json};

use crate::{BINARY, MIB, files, start};

const VARIANT: &str = "/v2/app/manifests/v1-soci";
const INDEX: &str = "com.amazon.soci.index-digest";

fn image(seed: u64) -> Image {
    Image::new(&[Layer::seeded(seed, 2 * MIB)])
}

fn with_rules(origin: &Origin, rules: &str) -> Proxy {
    origin.launch(BINARY, &[]).config(rules).start()
}

fn manifest(proxy: &Proxy, digest: &Value) -> Value {
    proxy.get(&format!("/v2/app/manifests/{}", digest.as_str().unwrap())).expect(200).json()
}

#[test]
fn a_variant_is_the_same_everywhere_and_outlives_its_tag_its_settings_and_its_upstream() {
    let ((mut origin, mut proxy), image) = (start(&[]), image(1).for_architecture("arm64"));
    origin.push("app", "v1", &image);
    let variant = proxy.get(VARIANT).expect(200);
    assert_eq!((variant.header("warning"), variant.header("content-type")), ("", media_type::INDEX));
    assert_eq!(variant.json()["manifests"][0]["platform"], json!({ "os": "linux", "architecture": "arm64" }));
    assert_eq!(crate::proxy(&origin, &[]).get(VARIANT).body, variant.body);
    assert_eq!(proxy.get("/v2/app/manifests/v1").body, image.manifest.bytes);

    proxy.restart(&["--span-size", "1MiB"]);
    assert_eq!(proxy.get(VARIANT).body, variant.body);
    origin.stop();
    let stale = proxy.get(VARIANT).expect(200);
    assert!(stale.body == variant.body && stale.header("warning").contains("out of date"));
    let converted =
        manifest(&proxy, &manifest(&proxy, &variant.header("docker-content-digest").into())["manifests"][0]["digest"]);
    assert_eq!(converted["layers"], image.manifest.json()["layers"]);
    let index = manifest(&proxy, &converted["annotations"][INDEX]);
    assert_eq!(
        (&index["config"]["mediaType"], &index["subject"]),
        (&json!("application/vnd.amazon.soci.index.v2+json"), &Value::Null)
    );
    proxy.get(&format!("/v2/app/blobs/{}", index["layers"][0]["digest"].as_str().unwrap())).expect(200);
}

#[test]
fn the_upstreams_own_tag_wins_and_is_not_hidden_by_an_outage() {
    let (origin, proxy) = start(&[]);
    assert_eq!(proxy.get(VARIANT).refusal(), (404, "MANIFEST_UNKNOWN".into()));
    origin.push("app", "v1", &image(1));
    origin.inject(|seen| seen.path.ends_with("-soci").then_some(Fault::Status(500)));
    proxy.get(VARIANT).expect(503);
    origin.inject(|_| None);
    proxy.get(VARIANT).expect(200);
    origin.push("app", "v1-soci", &image(2));
    assert_eq!(proxy.get(VARIANT).body, image(2).manifest.bytes);
}

#[test]
fn the_original_stands_in_until_every_named_platform_is_ready() {
    let (origin, images) = (Origin::start(), [1, 2, 3, 4].map(image));
    images.iter().for_each(|image| origin.push("app", &image.manifest.digest, image));
    let mut list = Manifest::list(
        media_type::INDEX,
        &[("amd64", &images[0]), ("arm64", &images[1]), ("s390x", &images[2]), ("unknown", &images[3])],
    )
    .json();
    list["manifests"][3]["annotations"] = json!({ "vnd.docker.reference.digest": images[0].manifest.digest });
    let list = Manifest::new(&list);
    origin.push_manifest("app", "v1", &list);
    let slow = images[1].layers[0].digest.clone();
    origin.inject(move |seen| seen.path.contains(&slow).then_some(Fault::Delay(std::time::Duration::from_secs(2))));
    let proxy = with_rules(
        &origin,
        "[[rule]]\nrepositories = ['**']\nplatforms = ['linux/amd64', 'Linux/aarch64']\nindex_wait = '1s'",
    );

    let early = proxy.get(VARIANT).expect(200);
    assert!(early.body == list.bytes && early.header("warning").contains("not ready"));
    let variant =
        eventually("it is ready", || Some(proxy.get(VARIANT)).filter(|answer| answer.header("warning").is_empty()))
            .json();
    for (nth, entry) in variant["manifests"].as_array().unwrap().iter().enumerate() {
        assert_eq!(
            (entry["annotations"][INDEX].is_string(), *entry == list.json()["manifests"][nth]),
            (nth < 2, nth >= 2)
        );
    }
    let by_default = crate::proxy(&origin, &[]).get(VARIANT).json();
    assert_eq!(
        (&by_default["manifests"][0], &by_default["manifests"][1]),
        (&variant["manifests"][0], &list.json()["manifests"][1])
    );
}

#[test]
fn each_setting_comes_from_the_first_rule_that_has_it() {
    let (origin, image) = (Origin::start(), image(1));
    let rules = "[[rule]]\nrepositories = ['origin.test/off']\nindex = false\n\
                 [[rule]]\nrepositories = ['*/app']\nspan_size = '256KiB'\n\
                 [[rule]]\nrepositories = ['**']\nspan_size = '1MiB'\nindex = true";
    let proxy = with_rules(&origin, rules);
    for (repository, span_size) in [("off", None), ("app", Some("262144")), ("other", Some("1048576"))] {
        origin.push(repository, "v1", &image);
        let listed = proxy.soci_indexes(repository, &image.manifest.digest);
        let index = listed.first().map(|index| {
            proxy.get(&format!("/v2/{repository}/manifests/{}", index["digest"].as_str().unwrap())).json()
        });
        assert_eq!(
            index.map(|index| index["layers"][0]["annotations"]["com.amazon.soci.span-size"].clone()),
            span_size.map(Value::from)
        );
    }
    let unindexed = proxy.get("/v2/off/manifests/v1-soci");
    assert!(unindexed.body == image.manifest.bytes && unindexed.header("warning").contains("gets no SOCI index"));
}

#[test]
fn passthrough_judges_a_variant_by_its_source_where_tags_cannot_be_listed() {
    let (origin, proxy) = start(&["--access", "passthrough"]);
    origin.behave(|origin| origin.logins = Some(vec!["a:1".into(), "b:2".into()]));
    origin.inject(|seen| seen.path.ends_with("/tags/list").then_some(Fault::Status(403)));
    origin.push("app", "v1", &image(1));
    let by_digest =
        format!("/v2/app/manifests/{}", proxy.login("a:1").get(VARIANT).expect(200).header("docker-content-digest"));
    assert_eq!(["b:2", "c:3"].map(|login| proxy.login(login).get(&by_digest).status), [200, 401]);
}

#[test]
fn a_variants_digests_outlive_retention() {
    let (origin, mut proxy) = start(&[]);
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 2 * MIB), Layer::seeded(2, 2 * MIB).as_zstd()]));
    let variant = proxy.get(VARIANT).expect(200);
    let digests = [json!(variant.header("docker-content-digest")), variant.json()["manifests"][0]["digest"].clone()];
    for digest in digests {
        proxy.restart(&["--retention", "1s"]);
        let is_gone = |folder| files(&proxy.cache_dir().join("records").join(folder)).is_empty();
        eventually("retention has taken the image", || {
            ["_images", "origin.test/generated"].into_iter().all(is_gone).then_some(())
        });
        proxy.restart(&["--span-size", "1MiB"]);
        let named = manifest(&proxy, &digest);
        let converted = named["manifests"][0].get("digest").unwrap_or(&digest).as_str().unwrap();
        let node = Lazy::new(&proxy, "app", None).client;
        let image = node.get(&format!("/v2/app/manifests/{converted}")).expect(200).json();
        let index = node
            .get(&format!("/v2/app/manifests/{}", image["annotations"][INDEX].as_str().unwrap()))
            .expect(200)
            .json();
        for blob in [&image, &index].iter().flat_map(|own| own["layers"].as_array().unwrap()) {
            let bytes = proxy.get(&format!("/v2/app/blobs/{}", blob["digest"].as_str().unwrap())).expect(200).body;
            assert_eq!(blob["digest"], rig::digest(&bytes));
        }
    }
}

#[test]
fn a_twin_in_another_format_is_left_as_it_is() {
    let (origin, proxy) = start(&[]);
    let nydus = Image::new(&[Layer::new("application/vnd.oci.image.layer.nydus.blob.v1", rig::noise(2, 2 * MIB), b"")]);
    [&image(1), &nydus].iter().for_each(|image| origin.push("app", &image.manifest.digest, image));
    for features in [json!(["nydus.remoteimage.v1"]), json!([])] {
        let mut list = Manifest::list(media_type::INDEX, &[("amd64", &image(1)), ("amd64", &nydus)]).json();
        list["manifests"][1]["platform"]["os.features"] = features;
        origin.push_manifest("app", "v1", &Manifest::new(&list));
        let variant = proxy.get(VARIANT).expect(200).json();
        assert!(variant["manifests"][0]["annotations"][INDEX].is_string());
        assert_eq!(variant["manifests"][1], list["manifests"][1]);
        assert!(dry_run(&origin, "origin.test/app:v1").contains("Would push the manifest v1-soci"));
    }
    assert_eq!(origin.count("GET", &nydus.layers[0].digest), 0);
}

#[test]
fn publish_keeps_the_tag_of_a_name_that_has_a_digest_too() {
    let origin = Origin::start();
    origin.push("app", "old", &image(1));
    origin.push("app", "v1", &image(2));
    let by_both = dry_run(&origin, &format!("origin.test/app:v1@{}", image(1).manifest.digest));
    assert_eq!(by_both, dry_run(&origin, "origin.test/app:old").replace("old-soci", "v1-soci"));
}

/// Returns the manifests that `publish` would push.
fn dry_run(origin: &Origin, image: &str) -> String {
    let mut publish = rig::Daemon::command("bash");
    publish.args(["-c", r#""$@" 2>&1"#, "", BINARY, "publish", "--dry-run", "--min-layer-size", "1MiB", image]);
    let printed = output(publish.args(["--upstream", &format!("origin.test={}", origin.url())]));
    String::from_iter(printed.lines().filter(|line| line.starts_with("Would push the manifest")))
}
