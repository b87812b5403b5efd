//! `-soci` tags, and rules.

use rig::{Fault, Image, Layer, Manifest, Origin, Proxy, eventually, media_type};
use serde_json::{Value, json};

use crate::{BINARY, MIB, start};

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
