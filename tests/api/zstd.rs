//! The gzip copies of zstd layers, with the test in the part of the snapshotter.

use std::{fs, thread};

use bytes::Bytes;
use rig::{Image, Layer, Lazy, Origin, Proxy, archive, digest, eventually, media_type, noise, output};
use serde_json::{Value, json};

use crate::{BINARY, MIB, files, index::covered, start};

const IMAGE: &str = "origin.test/app:v1";
const MADE_AGAIN: &str = "soci_proxy_copies_made_again_total";

/// Half of it is incompressible, and the other half makes the copy larger than the layer.
fn layer(seed: u64, size: usize) -> Layer {
    Layer::gzip(&archive(&[("noise", &noise(seed, size)), ("far", &noise(seed, 40_000).repeat(size / 40_000))]))
        .as_zstd()
}

fn path(digest: &str) -> String {
    format!("/v2/app/blobs/{digest}")
}

fn report(proxy: &Proxy) -> Value {
    proxy.admin.get(&format!("/api/v1/image?name={IMAGE}")).expect(200).json()["images"][0]["layers"][0].take()
}

/// Returns the copy's digest and size.
fn copy_in(proxy: &Proxy) -> (String, usize) {
    let copy = report(proxy)["gzip_copy"].take();
    (copy["digest"].as_str().unwrap().into(), copy["size"].as_u64().unwrap() as usize)
}

fn indexed(size: usize, more: &[&str]) -> (Origin, Proxy, Image) {
    let ((origin, proxy), image) = (start(&[&["--lazy-zstd"], more].concat()), Image::new(&[layer(1, size)]));
    origin.push("app", "v1", &image);
    assert_eq!(covered(&proxy, &image), [&*image.layers[0].digest]);
    (origin, proxy, image)
}

fn diff_id(copy: &[u8]) -> String {
    rig::digest_of(flate2::read::GzDecoder::new(copy))
}

#[test]
fn only_a_mount_url_leads_to_the_copy_and_it_is_guarded_as_its_layer() {
    let (origin, proxy, image) = indexed(3 * MIB, &[]);
    let (layer, node, (copy, size)) = (&image.layers[0], Lazy::new(&proxy, "app", None), copy_in(&proxy));
    let mount = node.mount_blob(&layer.digest);
    let read = mount.read(0..size);
    assert_eq!((digest(&read), diff_id(&read)), (copy.clone(), layer.diff_id.clone()));
    assert_eq!(
        (mount.read(0..2), node.client.head(&mount.url).header("content-length")),
        (read.slice(..2), &*size.to_string())
    );
    for client in [&*proxy, &node.client] {
        assert!(client.get(&path(&layer.digest)).expect(200).body == layer.bytes);
        assert_eq!(client.range(&path(&layer.digest), "2-9").expect(206).body, layer.bytes[2..10]);
    }
    assert_eq!(origin.count("GET", &copy), 0);

    origin.push("other", "v1", &Image::new(&[Layer::seeded(2, 100)]));
    for elsewhere in [mount.url.clone(), path(&copy)] {
        node.client.range(&elsewhere.replace("/app/", "/other/"), "2-9").expect(404);
    }
    proxy.admin.post("/api/v1/deny", &json!({ "digest": layer.digest })).expect(200);
    for denied in [&mount.url, &path(&copy)] {
        node.client.range(denied, "2-9").expect(403);
    }
}

#[test]
fn a_parallel_pull_gets_the_blob_that_it_named_from_a_mount_url() {
    let (_origin, proxy, image) = indexed(2 * MIB, &[]);
    let (layer, node, (copy, _)) = (&image.layers[0], Lazy::new(&proxy, "app", None), copy_in(&proxy));
    let (newer, older) = (node.client.with("referer", "earlier"), proxy.with("user-agent", "soci-snapshotter/v0.14.1"));
    for named in [&layer.digest, &copy] {
        let url = node.mount_blob(named).url;
        let whole = node.client.get(&url).expect(200).body;
        assert_eq!(&digest(&whole), named);
        for client in [&newer, &older] {
            assert_eq!(client.range(&url, "0-99").expect(206).body, whole[..100]);
        }
        let mounted = older.with("accept-encoding", "identity").range(&url, "0-99").expect(206);
        assert_eq!(mounted.body[..2], [0x1f, 0x8b]);
    }
}

#[test]
fn a_copy_is_made_only_where_a_setting_or_a_rule_says_so() {
    let (origin, image) = (Origin::start(), Image::new(&[layer(1, 2 * MIB)]));
    let gzip = Layer::seeded(2, 100);
    origin.push("app", "v1", &image);
    origin.push_blob("app", &gzip.bytes);
    let proxy = crate::proxy(&origin, &[]);
    assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());
    // A snapshotter begins a parallel pull with the request that begins a mount.
    let node = Lazy::new(&proxy, "app", None);
    let probed = node.client.range(&node.mount_blob(&image.layers[0].digest).url, "0-1").expect(206);
    assert_eq!((probed.header("accept-ranges"), proxy.logged("indexed a layer")), ("bytes", 0));
    assert!(report(&proxy)["remedy"].as_str().unwrap().contains("lazy_zstd = true"));
    node.client.range(&format!("{}?mount=x&gzip1=9", path(&gzip.digest)), "2-5").expect(404);
    node.client.range(&format!("{}?mount=x&gzip1=big", path(&gzip.digest)), "2-5").expect(400);

    let ruled =
        origin.launch(BINARY, &[]).config("[[rule]]\nrepositories = ['origin.test/app']\nlazy_zstd = true").start();
    assert_eq!(covered(&ruled, &image).len(), 1);
    assert!(output(ruled.command("inspect").arg(IMAGE)).contains("Its gzip copy takes 4.0 MiB"));
    let page = ruled.admin.get(&format!("/image?name=origin.test/app@{}", image.manifest.digest)).expect(200);
    assert!(page.text().contains("its gzip copy takes 4.0 MiB"), "{}", page.text());
}

#[test]
fn a_lost_copy_is_made_again_in_one_pass_even_if_every_record_is_gone() {
    let (origin, mut proxy, image) = indexed(8 * MIB, &[]);
    let url = Lazy::new(&proxy, "app", None).mount_blob(&image.layers[0].digest).url;
    let size = copy_in(&proxy).1;
    let whole = proxy.range(&url, &format!("0-{}", size - 1)).expect(206).body;

    proxy.order("purge", IMAGE);
    assert_eq!(report(&proxy)["gzip_copy"]["on_disk"], 0);
    let mount = Lazy::new(&proxy, "app", None).mounted_at(&url);
    thread::scope(|scope| {
        for start in (0..size - MIB).step_by(3 * MIB).rev() {
            let (mount, whole) = (&mount, &whole);
            scope.spawn(move || assert!(mount.read(start..start + MIB) == whole[start..start + MIB]));
        }
    });
    assert!(mount.read(0..size) == whole && proxy.metric(MADE_AGAIN) == 1.0);

    for lost in ["chunks", ""] {
        proxy.stop();
        files(&proxy.cache_dir().join(lost)).iter().for_each(|file| fs::remove_file(file).unwrap());
        proxy.restart(&[]);
        // The answer must begin although its body cannot, because the snapshotter waits only for a body.
        origin.hold_from(2 * MIB);
        let answer =
            Lazy::new(&proxy, "app", None).client.with("range", &format!("bytes={}-{}", size - 9, size - 1)).open(&url);
        assert_eq!(answer.status(), 206);
        origin.release();
        assert_eq!(answer.bytes().unwrap(), whole[size - 9..]);
    }
}

#[test]
fn the_layer_is_evicted_before_its_copy_and_no_draft_is_left() {
    let (_origin, proxy, image) = indexed(16 * MIB, &["--cache-size", "38MiB"]);
    let layer = report(&proxy);
    assert_eq!(layer["gzip_copy"]["on_disk"], layer["gzip_copy"]["size"]);
    assert!(layer["on_disk"].as_u64().unwrap() < image.size() / 2, "{layer}");
    assert!(files(&proxy.cache_dir().join("chunks")).iter().all(|file| fs::metadata(file).unwrap().len() < 40 << 20));
}

#[test]
fn a_lost_copy_is_made_once_in_a_cache_a_third_larger_than_it() {
    let (_origin, proxy, image) = indexed(16 * MIB, &["--cache-size", "43MiB", "--memory-size", "0"]);
    let (mount, size) = (Lazy::new(&proxy, "app", None).mount_blob(&image.layers[0].digest), copy_in(&proxy).1);
    proxy.order("purge", IMAGE);
    // The read of the end waits for the whole pass, which must leave the beginning in the cache.
    mount.read(size - 9..size);
    let read = Vec::from_iter((0..size).step_by(4 * MIB).map(|start| mount.read(start..size.min(start + 4 * MIB))));
    assert_eq!((diff_id(&read.concat()), proxy.metric(MADE_AGAIN)), (image.layers[0].diff_id.clone(), 1.0));
}

#[test]
fn a_variant_names_the_copy_whatever_the_setting() {
    let ((mut origin, mut proxy), image) = (start(&[]), Image::new(&[layer(1, 2 * MIB), layer(2, 1000)]));
    origin.push("app", "v1", &image);
    let manifest = |proxy: &Proxy, name: &Value| {
        proxy.get(&format!("/v2/app/manifests/{}", name.as_str().unwrap())).expect(200).json()
    };
    let variant = manifest(&proxy, &"v1-soci".into());
    let (converted, (copy, size)) = (manifest(&proxy, &variant["manifests"][0]["digest"]), copy_in(&proxy));
    let named = json!({ "mediaType": media_type::GZIP, "digest": copy, "size": size });
    assert_eq!(converted["layers"], json!([named, image.manifest.json()["layers"][1]]));
    let index = manifest(&proxy, &converted["annotations"]["com.amazon.soci.index-digest"]);
    assert_eq!(index["layers"][0]["annotations"]["com.amazon.soci.image-layer-digest"], copy);
    assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());

    proxy.order("purge", IMAGE);
    let pulled = proxy.get(&path(&copy)).expect(200).body;
    assert_eq!((digest(&pulled), diff_id(&pulled)), (copy.clone(), image.layers[0].diff_id.clone()));
    proxy.stop();
    origin.stop();
    proxy.restart(&[]);
    assert_eq!(manifest(&proxy, &"v1-soci".into()), variant);
    assert!(Lazy::new(&proxy, "app", None).mount_blob(&copy).read(5..size) == pulled[5..]);
}

#[test]
fn a_start_that_reads_a_copy_is_learnt() {
    let (_origin, proxy, image) = indexed(4 * MIB, &["--span-size", "1MiB"]);
    let node = Lazy::new(&proxy, "app", None);
    let layouts = files(&proxy.cache_dir().join("records/origin.test/layouts"));
    let layout = fs::read(&layouts[0]).unwrap();
    let layout: Vec<[usize; 2]> =
        serde_json::from_slice(&layout[layout.windows(3).position(|own| own == b"[[1").unwrap()..]).unwrap();
    let mount = node.mount_blob(&image.layers[0].digest);
    mount.read(0..layout[0][0]);
    for span in [5, 2] {
        mount.read(layout[span][0]..layout[span + 1][0]);
    }
    let hot = eventually("it is learnt", || report(&proxy)["profile"]["hot"].get(0).cloned());
    assert_eq!(hot, json!({ "start": layout[5][1], "end": layout[6][1] }));
    eventually("nodes prefetch it", || (!node.prefetch(&image).is_empty()).then_some(()));
}

#[test]
fn a_new_pull_does_not_wait_for_copies_that_take_longer_than_it() {
    let (origin, proxy) = start(&["--lazy-zstd"]);
    let mut image = Image::new(&[layer(1, 2 * MIB), layer(2, 2 * MIB)]);
    let mut manifest = image.manifest.json();
    // No number of cores copies one such layer in time. The rule looks only at the manifest.
    manifest["layers"][0]["size"] = (100_u64 << 30).into();
    image.manifest = rig::Manifest::new(&manifest);
    origin.push("app", "v1", &image);
    origin.hold_from(MIB);
    let (node, kind) = (Lazy::new(&proxy, "app", None), media_type::SOCI_INDEX);
    let is_told_to_wait = || {
        let page = node.client.get(&format!("/v2/app/referrers/{}?artifactType={kind}", image.manifest.digest));
        page.expect(200).next_page().is_some()
    };
    assert!(is_told_to_wait(), "a snapshotter that asks with no pull under way may have the layers mounted");
    proxy.head("/v2/app/manifests/v1").expect(200);
    assert!(!is_told_to_wait());
}

#[test]
fn bad_streams_are_served_as_they_are_with_the_reason_under_a_cap() {
    let (origin, proxy) = start(&["--lazy-zstd", "--min-layer-size", "0", "--cache-size", "64MiB"]);
    proxy.daemon.cap(2 << 30, 120);
    let mut header = tar::Header::new_gnu();
    header.set_size(1 << 40);
    header.set_cksum();
    let endless =
        |unit: &[u8], times| [rig::zstd(header.as_bytes()), rig::zstd(unit).repeat(times).into()].concat().into();
    let bad: [(_, Bytes); 5] = [
        ("damaged or cut short", layer(1, MIB).bytes.slice(..MIB / 2)),
        ("needs a dictionary", Bytes::from_static(b"\x28\xb5\x2f\xfd\x01\x00\x07\x01\0\0")),
        ("window of over 128 MiB", Bytes::from_static(b"\x28\xb5\x2f\xfd\x00\xa8\x01\0\0")),
        ("expands over 200 times", endless(&vec![0; 64 * MIB], 1000)),
        ("four times as large", endless(&noise(1, 40_000).repeat(1000), 100)),
    ];
    for (reason, bytes) in bad {
        let image = Image::new(&[Layer::new(media_type::ZSTD, bytes.clone(), b"")]);
        origin.push("app", "v1", &image);
        assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());
        assert!(report(&proxy)["reason"].as_str().unwrap().contains(reason), "{}", report(&proxy));
        assert!(proxy.get(&path(&image.layers[0].digest)).expect(200).body == bytes);
    }
    assert!(proxy.metric(r#"soci_proxy_cache_size_bytes{tier="disk""#) < 16e6, "the drafts are removed");
}
