//! The distribution API.

use reqwest::Method;
use rig::{Answer, Image, Layer, Manifest, Origin, media_type, noise};
use serde_json::json;

use crate::{MIB, proxy, start};

fn image(seed: u64) -> Image {
    Image::new(&[Layer::seeded(seed, 2 * MIB)])
}

#[test]
fn manifests_of_every_kind_are_served_unchanged_and_download_nothing() {
    let (origin, proxy) = start(&[]);
    let (oci, docker) = (image(1), Image::docker(&image(2).layers));
    origin.push("app", "oci", &oci);
    origin.push("app", "docker", &docker);
    let index = Manifest::list(media_type::INDEX, &[("amd64", &oci)]);
    let list = Manifest::list(media_type::DOCKER_LIST, &[("arm64", &docker)]);
    for (tag, manifest) in [("oci", oci.manifest), ("docker", docker.manifest), ("index", index), ("list", list)] {
        origin.push_manifest("app", tag, &manifest);
        for reference in [tag, &manifest.digest, &manifest.digest.replace(':', "%3A")] {
            let path = format!("/v2/app/manifests/{reference}");
            let (head, get) = (proxy.head(&path).expect(200), proxy.get(&path).expect(200));
            assert_eq!(get.body, manifest.bytes);
            for answer in [head, get] {
                assert_eq!(answer.header("content-type"), manifest.media_type);
                assert_eq!(answer.header("docker-content-digest"), manifest.digest);
                assert_eq!(answer.header("content-length"), manifest.bytes.len().to_string());
            }
        }
    }
    assert_eq!((origin.count("GET", "/manifests/"), origin.count("GET", "/blobs/")), (4, 0));
}

#[test]
fn the_next_pull_sees_a_push_unless_a_tag_ttl_is_set() {
    let (origin, fresh) = start(&[]);
    let patient = proxy(&origin, &["--tag-ttl", "1h"]);
    let images = [image(1), image(2)];
    for image in &images {
        origin.push("app", "v1", image);
        assert_eq!(fresh.get("/v2/app/manifests/v1").body, image.manifest.bytes);
        assert_eq!(patient.get("/v2/app/manifests/v1").body, images[0].manifest.bytes);
    }
}

#[test]
fn the_upstream_comes_from_the_prefix_or_ns_or_is_the_first() {
    let (first, hub) = (Origin::start(), Origin::start());
    let proxy = proxy(&first, &["--upstream", &format!("docker.io={}", hub.url())]);
    let (on_first, on_hub) = (image(1), image(2));
    first.push("library/python", "3", &on_first);
    hub.push("library/python", "3", &on_hub);
    for (name, query, image) in [
        ("library/python", "", &on_first),
        ("origin.test/library/python", "", &on_first),
        ("docker.io/library/python", "", &on_hub),
        ("docker.io/python", "", &on_hub),
        ("library/python", "?ns=docker.io", &on_hub),
        ("library/python", "?ns=Registry-1.Docker.io", &on_hub),
        ("docker.io/library/python", "?ns=docker.io", &on_hub),
        ("docker.io/library/python", "?ns=the.proxy.itself", &on_hub),
    ] {
        assert_eq!(proxy.get(&format!("/v2/{name}/manifests/3{query}")).body, image.manifest.bytes, "{name}{query}");
    }
    assert_eq!(proxy.get("/v2/python/manifests/3?ns=docker.io").header("oci-namespace"), "docker.io");
}

#[test]
fn knowing_a_digest_does_not_open_another_repository_or_upstream() {
    let (origin, other) = (Origin::start(), Origin::start());
    let proxy = proxy(&origin, &["--upstream", &format!("other.test={}", other.url())]);
    let image = image(1);
    origin.push("private", "v1", &image);
    origin.push("public", "v1", &self::image(2));
    let index = proxy.soci_indexes("private", &image.manifest.digest).remove(0)["digest"].as_str().unwrap().to_owned();
    let ztoc = proxy.get(&format!("/v2/private/manifests/{index}")).json()["layers"][0]["digest"].clone();
    for (kind, digest) in [
        ("manifests", &*image.manifest.digest),
        ("manifests", &index),
        ("blobs", &image.layers[0].digest),
        ("blobs", ztoc.as_str().unwrap()),
    ] {
        proxy.get(&format!("/v2/private/{kind}/{digest}")).expect(200);
        proxy.get(&format!("/v2/public/{kind}/{digest}")).expect(404);
        proxy.get(&format!("/v2/other.test/private/{kind}/{digest}")).expect(404);
    }
    // A manifest that names the layer is only a claim.
    origin.push_manifest("public", "claim", &image.manifest);
    origin.push_blob("public", &image.config);
    assert!(proxy.soci_indexes("public", &image.manifest.digest).is_empty());
    proxy.get(&format!("/v2/public/blobs/{}", ztoc.as_str().unwrap())).expect(404);
}

#[test]
fn ranges_follow_rfc_9110() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 2048);
    let path = origin.push_blob("app", &blob);
    for range in ["5000-10000", "500-0", "2048-", "-0", "x", ""] {
        let answer = proxy.range(&path, range).expect(416);
        assert_eq!(answer.header("content-range"), "bytes */2048");
    }
    for (range, first, last) in
        [("500-1499", 500, 1499), ("500-", 500, 2047), ("-500", 1548, 2047), ("2000-5000", 2000, 2047), ("0-", 0, 2047)]
    {
        let answer = proxy.range(&path, range).expect(206);
        assert_eq!(answer.header("content-range"), format!("bytes {first}-{last}/2048"));
        assert_eq!((answer.header("accept-ranges"), &answer.body[..]), ("bytes", &blob[first..=last]));
    }
    let head = proxy.head(&path).expect(200);
    assert_eq!((head.header("content-length"), head.header("docker-content-digest")), ("2048", &*rig::digest(&blob)));

    let parts = proxy.range(&path, "0-1,10-12").expect(206);
    let boundary = parts.header("content-type").strip_prefix("multipart/byteranges; boundary=").unwrap();
    let part = |range| {
        format!("--{boundary}\r\nContent-Type: application/octet-stream\r\nContent-Range: bytes {range}/2048\r\n\r\n")
    };
    let [one, two, end] = [part("0-1"), part("10-12"), format!("--{boundary}--\r\n")];
    assert_eq!(
        parts.body,
        [one.as_bytes(), &blob[..2], b"\r\n", two.as_bytes(), &blob[10..13], b"\r\n", end.as_bytes()].concat()
    );
}

#[test]
fn an_empty_blob_and_a_range_far_past_a_cold_one() {
    let (origin, proxy) = start(&[]);
    assert_eq!(proxy.get(&origin.push_blob("app", &noise(0, 0))).expect(200).header("content-length"), "0");
    for (seed, start) in [(1, 1 << 30), (2, u64::MAX)] {
        proxy.range(&origin.push_blob("app", &noise(seed, 10)), &format!("{start}-")).expect(416);
    }
}

#[test]
fn tags_are_sorted_and_paged_with_links_that_keep_the_route() {
    let (origin, proxy) = start(&[]);
    let (tags, image) = (["a", "b", "c", "d", "e", "f", "g"], image(1));
    tags.iter().for_each(|tag| origin.push("app", tag, &image));
    assert_eq!(proxy.get("/v2/origin.test/app/tags/list").json(), json!({ "name": "origin.test/app", "tags": tags }));
    let page = proxy.get("/v2/app/tags/list?ns=origin.test&n=4");
    assert_eq!(page.json()["tags"], json!(tags[..4]));
    assert_eq!(page.next_page().unwrap(), "/v2/app/tags/list?ns=origin.test&n=4&last=d");
    let (last, none) = (proxy.get(&page.next_page().unwrap()), proxy.get("/v2/app/tags/list?n=0"));
    assert_eq!((last.json()["tags"].take(), last.next_page()), (json!(tags[4..]), None));
    assert_eq!((none.json()["tags"].take(), none.next_page()), (json!([]), None));
}

#[test]
fn bad_requests_get_the_specs_status_and_code() {
    let (origin, proxy) = start(&[]);
    origin.push("app", "v1", &image(1));
    let absent = rig::digest(b"absent");
    for (path, status, code) in [
        ("App/manifests/v1", 400, "NAME_INVALID"),
        ("a%2F..%2Fb/manifests/v1", 400, "NAME_INVALID"),
        (&format!("{}/manifests/v1", "a".repeat(256)), 400, "NAME_INVALID"),
        ("app/manifests/sha256:short", 400, "DIGEST_INVALID"),
        ("app/blobs/v1", 400, "DIGEST_INVALID"),
        ("app/referrers/md5:00", 400, "DIGEST_INVALID"),
        ("app/manifests/.tag", 404, "MANIFEST_UNKNOWN"),
        ("app/tags/list?n=-1", 400, "UNSUPPORTED"),
        ("unknown.test/app/manifests/v1", 404, "NAME_UNKNOWN"),
        ("app/manifests/v1?ns=unknown.test%0A", 404, "NAME_UNKNOWN"),
        ("_catalog", 404, "UNSUPPORTED"),
    ] {
        assert_eq!(proxy.get(&format!("/v2/{path}")).refusal(), (status, code.into()), "{path}");
    }
    for (method, path) in
        [(Method::POST, "blobs/uploads/"), (Method::PUT, "manifests/v1"), (Method::DELETE, "manifests/v1")]
    {
        assert_eq!(
            Answer::to(proxy.request(method, &format!("/v2/app/{path}"))).refusal(),
            (405, "UNSUPPORTED".into())
        );
    }
    assert!(origin.requests().is_empty());
    for (path, code) in [
        ("app/manifests/v2", "MANIFEST_UNKNOWN"),
        (&format!("app/blobs/{absent}"), "BLOB_UNKNOWN"),
        ("none/tags/list", "NAME_UNKNOWN"),
    ] {
        assert_eq!(proxy.get(&format!("/v2/{path}")).refusal(), (404, code.into()));
    }
    assert_eq!(proxy.get("/v2/").expect(200).header("docker-distribution-api-version"), "registry/2.0");
}

#[test]
fn anonymous_tokens_and_redirects_are_reused_until_they_expire() {
    let (origin, proxy) = start(&["--log-level", "debug"]);
    origin.behave(|origin| (origin.bearer, origin.redirect) = (true, true));
    let blob = noise(1, 24 * MIB);
    let path = origin.push_blob("app", &blob);
    assert!(proxy.range(&path, &format!("0-{}", 12 * MIB - 1)).body == blob[..12 * MIB]);
    assert_eq!((origin.count("GET", "/token"), origin.count("GET", "/v2/app/blobs/")), (1, 2));

    origin.behave(|origin| origin.generation += 1);
    assert!(proxy.get(&path).body == blob);
    assert_eq!((origin.count("GET", "/token"), proxy.logged("secret")), (2, 0));
}
