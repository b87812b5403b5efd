//! The admin API and its commands, on one replica without a bucket.

use std::fs;

use rig::{Image, Layer, Manifest, Proxy, eventually, media_type, output};
use serde_json::json;

use crate::{MIB, files, start};

fn image(seed: u64) -> Image {
    Image::new(&[Layer::seeded(seed, 4 * MIB)])
}

fn layer_of(image: &Image) -> String {
    format!("/v2/app/blobs/{}", image.layers[0].digest)
}

#[test]
fn a_list_as_people_type_it_is_warmed_and_its_bad_lines_are_named() {
    let ((origin, proxy), folder) = (start(&[]), rig::scratch());
    (1..=3).for_each(|seed| origin.push("app", &format!("v{seed}"), &image(seed)));
    let list = "\u{feff}# ours\r\n\r\n  Origin.test/app:v1  # the first\r- \"origin.test/app:v2\",\r\norigin.test/App\r\n\
                origin.test/app:none\r\nelsewhere.test/app\r\ndocker://origin.test/app:v3\r\norigin.test/app:v1";
    fs::write(folder.path().join("list"), list).unwrap();
    let ran = proxy.command("warm").current_dir(&folder).args(["--file", "list"]).output().unwrap();
    let [ready, said] = [ran.stdout, ran.stderr].map(|text| String::from_utf8(text).unwrap());
    assert_eq!((ran.status.code(), ready.lines().count(), proxy.logged("has a SOCI index")), (Some(1), 3, 3), "{said}");
    for part in [
        "list:5: origin.test/App: ",
        "list:6: origin.test/app:none: the upstream does not",
        "list:7: elsewhere.test/app: elsewhere.test is not an upstream",
        "3 of 6",
        "MiB indexed",
    ] {
        assert!(said.contains(part), "{part}: {said}");
    }
}

#[test]
fn warming_says_what_it_waits_for_and_gives_each_outcome_as_json() {
    let ((origin, proxy), app) = (start(&[]), image(1));
    origin.push("app", "v1", &app);
    origin.behave(|origin| origin.latency = std::time::Duration::from_millis(1100));
    let ran = proxy.command("warm").args(["--json", "origin.test/app:v1", "origin.test/app:none"]).output().unwrap();
    let (outcomes, said) =
        (serde_json::from_slice::<serde_json::Value>(&ran.stdout).unwrap(), String::from_utf8(ran.stderr).unwrap());
    assert!(said.contains("origin.test/app:v1 is waiting for its layers to be fetched and indexed"), "{said}");
    assert_eq!((&outcomes[0]["digest"], &outcomes[0]["lazy"]), (&app.manifest.digest.into(), &true.into()));
    assert!(
        ran.status.code() == Some(1) && outcomes[1]["ready"] == false && outcomes[1]["error"].is_string(),
        "{outcomes}"
    );
}

#[test]
fn warming_takes_the_named_platforms_and_fails_if_the_cache_cannot_hold_them() {
    let ((origin, mut proxy), [amd64, arm64]) = (start(&[]), [1, 2].map(image));
    [&amd64, &arm64].iter().for_each(|image| origin.push("app", &image.manifest.digest, image));
    origin.push_manifest("app", "v1", &Manifest::list(media_type::INDEX, &[("amd64", &amd64), ("arm64", &arm64)]));
    let warm = |proxy: &Proxy, platform| {
        proxy.command("warm").args(["origin.test/app:v1-soci", "--platform", platform]).output().unwrap()
    };
    assert!(warm(&proxy, "linux/arm64").status.success() && origin.count("GET", &amd64.layers[0].digest) == 0);
    assert!(String::from_utf8(warm(&proxy, "linux/s390x").stderr).unwrap().contains("no image for linux/s390x"));
    proxy.restart(&["--cache-size", "2MiB"]);
    assert!(String::from_utf8(warm(&proxy, "linux/amd64").stderr).unwrap().contains("raise cache_size"));
}

#[test]
fn inspect_says_why_a_layer_is_not_lazy_and_downloads_none() {
    let (origin, proxy) = start(&[]);
    let damaged = Layer::new(media_type::GZIP, [&b"\x1f\x8b\x08\0"[..], &rig::noise(1, 2 * MIB)].concat().into(), b"");
    let zstd = Layer { media_type: media_type::ZSTD, ..Layer::seeded(2, 2 * MIB) };
    origin.push("app", "v1", &Image::new(&[Layer::seeded(3, 2 * MIB), damaged, zstd, Layer::seeded(4, 10)]));
    let inspect = || output(proxy.command("inspect").arg("origin.test/app:v1"));
    assert!(inspect().matches("  0% on disk  not indexed yet").count() == 2 && origin.blob_bytes() < 10_000);
    assert!(inspect().contains("lazy_zstd is off"));
    output(proxy.command("warm").arg("origin.test/app:v1"));
    let said = inspect();
    for part in [
        "Index: sha256:",
        "100% on disk  indexed",
        "gzip stream is damaged",
        "a lower layer that the proxy cannot read",
        "smaller than min_layer_size",
    ] {
        assert!(said.contains(part), "{part}: {said}");
    }
}

#[test]
fn a_pinned_image_is_evicted_last() {
    let (origin, mut proxy) = start(&["--cache-size", "14MiB"]);
    for seed in 1..=6 {
        origin.push("app", &format!("v{seed}"), &image(seed));
        proxy.get(&layer_of(&image(seed))).expect(200);
        proxy.order("pin", "origin.test/app:v1");
        proxy.stop();
        proxy.restart(&[]);
    }
    assert_eq!([1, 2].map(|seed| proxy.tier(&layer_of(&image(seed)), 0)), ["disk", "upstream"]);
}

#[test]
fn a_denied_layer_takes_its_images_indexes_and_variants_with_it() {
    let ((origin, proxy), image) = (start(&[]), image(1));
    origin.push("app", "v1", &image);
    let index = proxy.soci_indexes("app", &image.manifest.digest)[0]["digest"].clone();
    let converted = proxy.get("/v2/app/manifests/v1-soci").json()["manifests"][0]["digest"].clone();
    let manifests = ["v1", "v1-soci", index.as_str().unwrap(), converted.as_str().unwrap()]
        .map(|name| format!("/v2/app/manifests/{name}"));
    for (action, status) in [("deny", 403), ("allow", 200)] {
        proxy.admin.post(&format!("/api/v1/{action}"), &json!({ "digest": image.layers[0].digest })).expect(200);
        for path in manifests.iter().chain(&[layer_of(&image), format!("/v2/app/referrers/{}", image.manifest.digest)])
        {
            assert_eq!(proxy.get(path).status, status, "{path}");
        }
    }
}

#[test]
fn the_api_takes_a_token_and_is_closed_to_other_sites() {
    let (_origin, mut proxy) = start(&[]);
    let (images, admin) = ("/api/v1/images", &proxy.admin);
    let strangers = [
        admin.with("origin", "https://a.example"),
        admin.with("sec-fetch-site", "cross-site"),
        admin.with("host", "rebound.example"),
    ];
    assert_eq!((admin.get(images).status, strangers.map(|client| client.get(images).status)), (200, [403; 3]));
    assert!(
        admin.post("/api/v1/pin", &json!({ "images": [] })).expect(400).json()["error"]
            .as_str()
            .unwrap()
            .contains("unknown field")
    );

    proxy.restart(&["--admin-token", "hunter2"]);
    assert_eq!(
        ["Bearer hunter2", "Bearer hunter3", ""].map(|given| proxy
            .admin
            .with("authorization", given)
            .get(images)
            .status),
        [200, 401, 401]
    );
}

#[test]
fn retention_collects_an_unused_image_and_keeps_what_it_shared() {
    let (origin, mut proxy) = start(&[]);
    let [kept, unused] = [1, 2].map(|seed| Image::new(&[Layer::seeded(0, 2 * MIB), Layer::seeded(seed, 2 * MIB)]));
    origin.push("app", "kept", &kept);
    origin.push("app", "unused", &unused);
    let variant = proxy.get("/v2/app/manifests/kept-soci").body;
    proxy.get("/v2/app/manifests/unused-soci").expect(200);
    let index = proxy.soci_indexes("app", &unused.manifest.digest);
    let records = proxy.cache_dir().join("records");
    let count = |kind: &str| files(&records).iter().filter(|path| path.to_str().unwrap().contains(kind)).count();
    // The three layers have the same list of windows.
    assert_eq!(["generated", "_variants", "_indexes", "_images", "forms"].map(count), [5, 2, 1, 2, 3]);
    proxy.restart(&["--retention", "3s"]);
    eventually("it is collected", || {
        assert_eq!(proxy.get("/v2/app/manifests/kept-soci").body, variant);
        proxy.range(&layer_of(&kept), "0-1").expect(206);
        (["generated", "_variants", "_indexes", "_images", "forms"].map(count) == [4, 1, 0, 1, 2]).then_some(())
    });
    assert_eq!(proxy.soci_indexes("app", &unused.manifest.digest), index);
}

#[test]
fn a_saturated_replica_redirects_those_whom_it_admits() {
    let ((origin, proxy), image) =
        (start(&["--redirect", "saturated", "--saturated-at", "1MB", "--access", "passthrough"]), image(1));
    origin.behave(|origin| (origin.redirect, origin.logins) = (true, Some(vec!["a:1".into()])));
    origin.push("app", "v1", &image);
    let (client, path) = (proxy.login("a:1"), layer_of(&image));
    client.range(&path, "0-9").expect(206);
    let location = eventually("it is saturated", || Some(client.get(&path)).filter(|answer| answer.status == 307))
        .header("location")
        .to_owned();
    let (host, signed) = location.trim_start_matches("http://").split_once('/').unwrap();
    assert!(rig::Client::new(host).get(&format!("/{signed}")).body == image.layers[0].bytes);
    proxy.get(&path).expect(401);
    eventually("it is idle again", || (client.range(&path, "0-9").status == 206).then_some(()));
}
