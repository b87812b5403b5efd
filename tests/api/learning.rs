//! Learned starts, with the test in the part of the snapshotter. A plain tar's spans are all of one size.

use std::{thread, time::Duration};

use rig::{Client, Image, Launch, Layer, Origin, Proxy, archive, eventually, media_type, noise, output};
use serde_json::{Value, json};

use crate::{BINARY, MIB};

const SPAN: usize = MIB / 4;
const HOT: [usize; 5] = [30, 7, 8, 51, 20];

fn layer(seed: u64) -> Layer {
    let plain = archive(&[("file", &noise(seed, 16 * MIB))]);
    Layer::new(media_type::TAR, plain.clone().into(), &plain)
}

fn start(settings: &str) -> (Origin, Proxy, Image) {
    let (origin, image) = (Origin::start(), Image::new(&[layer(1)]));
    origin.push("app", "v1", &image);
    let upstream = format!("origin.test={}", origin.url());
    let proxy = Launch::new(BINARY, &["--upstream", &upstream, "--span-size", "256KiB"]).config(settings).start();
    assert!(prefetch(&proxy, &image).is_empty());
    (origin, proxy, image)
}

fn path(layer: &Layer) -> String {
    format!("/v2/app/blobs/{}", layer.digest)
}

fn mount_and_read(client: &Client, layer: &Layer, spans: impl IntoIterator<Item = usize>) {
    client.range(&path(layer), "0-1").expect(206);
    for span in spans {
        client.range(&path(layer), &format!("{}-{}", span * SPAN, (span + 1) * SPAN - 1)).expect(206);
    }
}

fn node(proxy: &Proxy) -> Client {
    proxy.with("user-agent", "soci-snapshotter/v0.16.1")
}

fn fetch(proxy: &Proxy, kind: &str, digest: &Value) -> Value {
    proxy.get(&format!("/v2/app/{kind}/{}", digest.as_str().unwrap())).expect(200).json()
}

fn spans_in(proxy: &Proxy, index: &Value) -> Vec<usize> {
    let index = fetch(proxy, "manifests", index);
    let is_artifact = |entry: &&Value| entry["mediaType"] == "application/vnd.amazon.soci.prefetch.v1+json";
    let artifacts = index["layers"].as_array().unwrap().iter().filter(is_artifact);
    let runs = artifacts
        .flat_map(|entry| fetch(proxy, "blobs", &entry["digest"])["prefetch_spans"].as_array().unwrap().clone());
    runs.flat_map(|run| run["start_span"].as_u64().unwrap() as usize..=run["end_span"].as_u64().unwrap() as usize)
        .collect()
}

/// What the next node is told to prefetch.
fn prefetch(proxy: &Proxy, image: &Image) -> Vec<usize> {
    spans_in(proxy, &node(proxy).soci_indexes("app", &image.manifest.digest)[0]["digest"])
}

/// A new generation that takes over a second to store is given to a later node.
fn until_prefetch_is(proxy: &Proxy, image: &Image, spans: &[usize]) {
    eventually(&format!("nodes prefetch {spans:?}"), || (prefetch(proxy, image) == spans).then_some(()));
}

fn teach(proxy: &Proxy, layer: &Layer) {
    let before = proxy.logged("learnt what a start reads");
    mount_and_read(&node(proxy), layer, HOT);
    eventually("it is learnt", || (proxy.logged("learnt what a start reads") > before).then_some(()));
}

#[test]
fn a_start_is_learnt_shared_with_a_new_tag_shown_and_reset() {
    let (origin, mut proxy, image) = start("");
    let plain = proxy.soci_indexes("app", &image.manifest.digest);
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&proxy, &image, &[7, 8, 20, 30, 51]);
    let learnt = proxy.soci_indexes("app", &image.manifest.digest);
    assert_eq!(learnt[1..], plain);
    assert!(
        output(proxy.command("inspect").arg("origin.test/app:v1")).contains("A start reads 1.2 MiB (starts seen: 1")
    );

    let next = Image::new(&[image.layers[0].clone(), layer(2)]);
    origin.push("app", "v2", &next);
    proxy.restart(&[]);
    assert_eq!(prefetch(&proxy, &next), [7, 8, 20, 30, 51]);

    proxy.order("reset", "origin.test/app:v1");
    until_prefetch_is(&proxy, &image, &[]);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), [plain[0].clone(), learnt[0].clone()]);
    assert_eq!(spans_in(&proxy, &learnt[0]["digest"]).len(), HOT.len());
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&proxy, &image, &[7, 8, 20, 30, 51]);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), learnt);
}

#[test]
fn full_pulls_scans_and_ranges_that_are_no_spans_teach_nothing() {
    let (_origin, proxy, image) = start("");
    let layer = &image.layers[0];
    mount_and_read(&proxy.with("user-agent", "containerd/2.2"), layer, [1, 40, 3]);
    node(&proxy).get(&path(layer)).expect(200);
    mount_and_read(&node(&proxy), layer, 0..64);
    for range in ["5-999999", "0-262142", "262145-524287", "0-16777215", "-5"] {
        node(&proxy).range(&path(layer), range).expect(206);
    }
    thread::sleep(Duration::from_secs(9));
    assert!(prefetch(&proxy, &image).is_empty());
    teach(&proxy, layer);
    until_prefetch_is(&proxy, &image, &[7, 8, 20, 30, 51]);
}

#[test]
fn a_prefetch_is_bounded_in_size_and_is_not_given_to_more_nodes_than_can_be_served() {
    let (_origin, mut proxy, image) = start("prefetch_size = '800KiB'");
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&proxy, &image, &[7, 8, 30]);
    proxy.restart(&["--saturated-at", "160KiB"]);
    let given = Vec::from_iter((0..5).map(|_| prefetch(&proxy, &image).len()));
    assert_eq!(given, [3, 3, 0, 0, 0]);
}

#[test]
fn a_variant_takes_a_prefetch_only_by_a_rule() {
    let variant = |proxy: &Proxy| {
        let list = proxy.get("/v2/app/manifests/v1-soci").expect(200).json();
        list["manifests"][0]["annotations"]["com.amazon.soci.index-digest"].clone()
    };
    let (_origin, mut proxy, image) = start("");
    teach(&proxy, &image.layers[0]);
    let plain = variant(&proxy);
    assert!(spans_in(&proxy, &plain).is_empty());
    proxy.launch.config = Some("[[rule]]\nrepositories = ['**']\nprefetch_variants = true".into());
    proxy.restart(&[]);
    assert_eq!((spans_in(&proxy, &variant(&proxy)).len(), spans_in(&proxy, &plain).len()), (HOT.len(), 0));
}

#[test]
fn what_starts_read_is_loaded_first_and_evicted_last() {
    let (origin, mut proxy, image) = start("memory_size = '0'\ncache_size = '30MiB'");
    teach(&proxy, &image.layers[0]);
    proxy.order("purge", "origin.test/app:v1");
    proxy.restart(&[]);
    let on_disk =
        || proxy.admin.get("/api/v1/image?name=origin.test/app:v1").json()["images"][0]["layers"][0]["on_disk"].clone();
    assert_eq!(on_disk(), 0);
    mount_and_read(&node(&proxy), &image.layers[0], []);
    eventually("the first chunk and the five hot ones are loaded", || (on_disk() == json!(6 * MIB)).then_some(()));
    proxy.get(&origin.push_blob("app", &noise(9, 60 * MIB))).expect(200);
    assert_eq!(HOT.map(|span| proxy.tier(&path(&image.layers[0]), span * SPAN)), ["disk"; 5]);
    assert_eq!(proxy.tier(&path(&image.layers[0]), 0), "upstream");
}
