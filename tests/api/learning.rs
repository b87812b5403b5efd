//! Learned starts, with the test in the part of the snapshotter. A plain tar's spans are all of one size.

use rig::{Image, Launch, Layer, Lazy, Mount, Origin, Proxy, archive, eventually, media_type, noise, output};
use serde_json::json;

use crate::{BINARY, MIB};

const SPAN: usize = MIB / 4;
const HOT: [usize; 5] = [30, 7, 8, 51, 20];
const SORTED: [usize; 5] = [7, 8, 20, 30, 51];
const LEARNT: &str = "learnt what a start reads";

fn plain(files: &[(&str, &[u8])]) -> Layer {
    let plain = archive(files);
    Layer::new(media_type::TAR, plain.clone().into(), &plain)
}

fn layer(seed: u64) -> Layer {
    plain(&[(&format!("file{seed}"), &noise(seed, 16 * MIB))])
}

/// The file of `layer(1)`, three spans further on.
fn rebuilt() -> Image {
    Image::new(&[plain(&[("package", &noise(5, 3 * SPAN - 512)), ("file1", &noise(1, 16 * MIB))])])
}

fn start_with(settings: &str, layers: &[Layer]) -> (Origin, Proxy, Image) {
    let (origin, image) = (Origin::start(), Image::new(layers));
    origin.push("app", "v1", &image);
    let upstream = format!("origin.test={}", origin.url());
    let proxy = Launch::new(BINARY, &["--upstream", &upstream, "--span-size", "256KiB"]).config(settings).start();
    assert!(node(&proxy).prefetch(&image).is_empty());
    (origin, proxy, image)
}

fn start(settings: &str) -> (Origin, Proxy, Image) {
    start_with(settings, &[layer(1)])
}

fn node(proxy: &Proxy) -> Lazy {
    Lazy::new(proxy, "app", None)
}

fn path(layer: &Layer) -> String {
    format!("/v2/app/blobs/{}", layer.digest)
}

fn read(mount: &Mount, spans: impl IntoIterator<Item = usize>) {
    spans.into_iter().for_each(|span| drop(mount.read(span * SPAN..(span + 1) * SPAN)));
}

fn until_prefetch_is(node: &Lazy, image: &Image, spans: &[usize]) {
    eventually(&format!("nodes prefetch {spans:?}"), || (node.prefetch(image) == spans).then_some(()));
}

/// Returns once the layer's profile has changed.
fn teach_with(proxy: &Proxy, node: &Lazy, layer: &Layer, spans: impl IntoIterator<Item = usize>) {
    let lessons =
        || proxy.daemon.log().lines().filter(|line| line.contains(LEARNT) && line.contains(&layer.digest)).count();
    let before = lessons();
    read(&node.mount(layer), spans);
    eventually("it is learnt", || (lessons() > before).then_some(()));
}

/// Teaches a layer that has no profile yet, and returns once other layers can borrow from it.
fn teach_a_lender(proxy: &Proxy, layer: &Layer, spans: impl IntoIterator<Item = usize>) {
    let is_offered = || {
        let records = rig::files(&proxy.cache_dir().join("records/_lenders"));
        let finished = records.iter().filter(|file| file.extension().is_none());
        finished.flat_map(std::fs::read).any(|record| record.escape_ascii().to_string().contains(&layer.digest))
    };
    assert!(!is_offered());
    teach_with(proxy, &node(proxy), layer, spans);
    eventually("it is offered", || is_offered().then_some(()));
}

fn teach(proxy: &Proxy, layer: &Layer) {
    teach_with(proxy, &node(proxy), layer, HOT);
}

#[test]
fn a_start_is_learnt_shared_with_a_new_tag_shown_and_reset() {
    let (origin, mut proxy, image) = start("");
    let plain = proxy.soci_indexes("app", &image.manifest.digest);
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);
    let learnt = proxy.soci_indexes("app", &image.manifest.digest);
    assert_eq!(learnt[1..], plain);
    assert!(
        output(proxy.command("inspect").arg("origin.test/app:v1")).contains("A start reads 1.2 MiB (starts seen: 1")
    );

    let next = Image::new(&[image.layers[0].clone(), layer(2)]);
    origin.push("app", "v2", &next);
    proxy.restart(&[]);
    until_prefetch_is(&node(&proxy), &next, &SORTED);

    proxy.order("reset", "origin.test/app:v1");
    until_prefetch_is(&node(&proxy), &image, &[]);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), [plain[0].clone(), learnt[0].clone()]);
    assert_eq!(node(&proxy).spans_in(&learnt[0]["digest"]), SORTED);
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), learnt);
}

#[test]
fn one_start_is_enough_for_weights() {
    let (_origin, proxy, image) = start("");
    teach_with(&proxy, &node(&proxy), &image.layers[0], 0..64);
    // Six spans are on trial.
    eventually("nodes prefetch them", || (node(&proxy).prefetch(&image).len() >= 58).then_some(()));
}

#[test]
fn a_scan_teaches_nothing() {
    let names = Vec::from_iter((0..512).map(|nth| format!("lib/{nth}")));
    let content = noise(1, SPAN / 8 - 512);
    let (_origin, proxy, image) =
        start_with("", &[plain(&Vec::from_iter(names.iter().map(|name| (&**name, &content[..]))))]);
    read(&node(&proxy).mount(&image.layers[0]), (0..64).rev());
    eventually("it is seen through", || (proxy.logged("has read nearly every file") > 0).then_some(()));
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);
}

#[test]
fn a_forged_borrowed_or_missing_label_serves_the_bytes_and_teaches_nothing() {
    let (origin, proxy, image) = start_with("", &[layer(1), layer(2)]);
    origin.push("other", "v1", &image);
    let (own, label) = (path(&image.layers[0]), |mount: Mount| mount.url.split_once('?').unwrap().1.to_owned());
    let mut altered = label(node(&proxy).mount(&image.layers[0])).into_bytes();
    altered[7] = if altered[7] == b'A' { b'B' } else { b'A' };
    let of_others = [node(&proxy).mount(&image.layers[1]), Lazy::new(&proxy, "other", None).mount(&image.layers[0])];
    let forged =
        [String::from_utf8(altered).unwrap(), "mount=%00".into(), format!("mount={}", "A".repeat(999)), String::new()];
    for query in of_others.map(label).into_iter().chain(forged) {
        read(&node(&proxy).mounted_at(&format!("{own}?{query}")), [40, 3, 60]);
    }
    proxy.with("user-agent", "containerd/2.2").range(&own, "0-1").expect(206);
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);
}

#[test]
fn a_mount_url_outlives_a_restart_and_opens_nothing_without_its_login() {
    let (_origin, mut proxy, image) = start("");
    let url = node(&proxy).mount(&image.layers[0]).url;
    proxy.launch.config = Some("access = 'clients'\n[[client]]\nname = 'a'\ntoken = 'a-token-that-is-long-enough-for-it'\nrepositories = ['**']".into());
    proxy.restart(&[]);
    node(&proxy).client.range(&url, "5-9").expect(401);
    let client = node(&proxy).client.with("authorization", "Bearer a-token-that-is-long-enough-for-it");
    assert_eq!(client.range(&url, "5-9").expect(206).body, image.layers[0].bytes[5..10]);
}

#[test]
fn a_rebuild_borrows_the_profile_wherever_its_readers_may_read_the_original() {
    let group = "[[rule]]\nrepositories = ['*/app', '*/friend']\nprofile_group = 'team'";
    for (settings, expected) in [
        ("", [true; 3]),
        (&format!("access = 'passthrough'\n{group}"), [true, true, false]),
        ("access = 'passthrough'", [true, false, false]),
    ] {
        let (origin, proxy, image) = start(settings);
        teach_a_lender(&proxy, &image.layers[0], [30, 7]);
        let borrows = ["app", "friend", "stranger"].map(|repository| {
            origin.push(repository, "v2", &rebuilt());
            let first = Lazy::new(&proxy, repository, None).prefetch(&rebuilt());
            assert!(first.is_empty() || first == [3, 10, 11, 33, 34], "{first:?}");
            !first.is_empty()
        });
        assert_eq!(borrows, expected, "{settings}");
    }
}

#[test]
fn a_wrong_guess_is_dropped_after_two_starts_and_the_lender_keeps_its_profile() {
    let (origin, proxy, image) = start("");
    teach_a_lender(&proxy, &image.layers[0], (20..36).rev());
    let (other, rebuilt, taught) = (Lazy::new(&proxy, "other", None), rebuilt(), node(&proxy).prefetch(&image));
    origin.push("other", "v1", &rebuilt);
    let guess = other.prefetch(&rebuilt);
    assert!(guess.len() >= 15, "{guess:?}");
    (0..2).for_each(|_| read(&other.mount(&rebuilt.layers[0]), guess.iter().copied()));
    until_prefetch_is(&other, &rebuilt, &[]);
    assert_eq!(node(&proxy).prefetch(&image), taught);
}

#[test]
fn a_prefetch_is_bounded_in_size_and_the_nodes_of_a_gang_take_turns_for_the_same_one() {
    let (_origin, mut proxy, image) = start("prefetch_size = '800KiB'");
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &[7, 8, 30]);
    proxy.restart(&["--saturated-at", "160KiB", "--index-wait", "0s"]);
    let given = |proxy: &Proxy| Vec::from_iter((0..3).map(|_| node(proxy).index(&image)));
    let hurried = given(&proxy);
    assert_eq!(Vec::from_iter(hurried.iter().map(|index| node(&proxy).spans_in(index).len())), [3, 3, 0]);
    proxy.restart(&["--saturated-at", "160KiB"]);
    assert_eq!(given(&proxy), [(); 3].map(|()| hurried[0].clone()));
}

#[test]
fn a_ztoc_is_the_last_entry_for_its_layer_as_older_snapshotters_need() {
    let (_origin, proxy, image) = start("");
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);
    let index = proxy.get(&format!("/v2/app/manifests/{}", node(&proxy).index(&image).as_str().unwrap())).json();
    assert_eq!(index["layers"][1]["mediaType"], "application/octet-stream");
}

#[test]
fn an_image_that_was_indexed_with_another_span_size_is_still_learnt() {
    let (origin, mut proxy, image) = start("");
    proxy.launch.arguments.retain(|argument| !["--span-size", "256KiB"].contains(&&**argument));
    proxy.restart(&["--span-size", "1MiB"]);
    teach(&proxy, &image.layers[0]);
    until_prefetch_is(&node(&proxy), &image, &SORTED);

    let next = Image::new(&[image.layers[0].clone(), layer(2)]);
    origin.push("app", "v2", &next);
    until_prefetch_is(&node(&proxy), &next, &[1, 2, 5, 7, 12]);
    teach_with(&proxy, &node(&proxy), &image.layers[0], [60, 44]);
    until_prefetch_is(&node(&proxy), &image, &[7, 8, 20, 30, 44, 51, 60]);
}

#[test]
fn a_start_whose_ztoc_is_lost_is_given_up() {
    let (_origin, proxy, image) = start("");
    std::fs::remove_dir_all(proxy.cache_dir().join("records/origin.test/generated")).unwrap();
    read(&node(&proxy).mount(&image.layers[0]), HOT);
    eventually("it is given up", || (proxy.logged("is no longer followed") > 0).then_some(()));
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
    assert!(node(&proxy).spans_in(&plain).is_empty());
    proxy.launch.config = Some("[[rule]]\nrepositories = ['**']\nprefetch_variants = true".into());
    proxy.restart(&[]);
    assert_eq!([variant(&proxy), plain].map(|index| node(&proxy).spans_in(&index).len()), [HOT.len(), 0]);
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
    node(&proxy).mount(&image.layers[0]);
    eventually("the first chunk and the five hot ones are loaded", || (on_disk() == json!(6 * MIB)).then_some(()));
    proxy.get(&origin.push_blob("app", &noise(9, 60 * MIB))).expect(200);
    assert_eq!(HOT.map(|span| proxy.tier(&path(&image.layers[0]), span * SPAN)), ["disk"; 5]);
    assert_eq!(proxy.tier(&path(&image.layers[0]), 0), "upstream");
}

#[test]
fn small_layers_are_indexed_only_in_an_image_that_has_many() {
    let (origin, proxy, _) = start("");
    let covered = [15, 16].map(|small| {
        let layers = Vec::from_iter((0..small).map(|seed| Layer::seeded(seed, if seed == 0 { 10 } else { 110_000 })));
        let image = Image::new(&[layers, vec![Layer::seeded(99, 11 * MIB)]].concat());
        origin.push("app", "v1", &image);
        let index = node(&proxy).index(&image);
        proxy.get(&format!("/v2/app/manifests/{}", index.as_str().unwrap())).json()["layers"].as_array().unwrap().len()
    });
    assert_eq!(covered, [1, 16]);
}

#[test]
fn listed_images_are_warmed_unasked() {
    let (origin, image) = (Origin::start(), Image::new(&[layer(1)]));
    origin.push("app", "v1", &image);
    let proxy = crate::proxy(&origin, &["--warm-images", "origin.test/absent:v1, origin.test/app:v1,"]);
    eventually("one is warm", || {
        (proxy.logged("warmed an image") == 1 && proxy.logged("cannot warm") == 1).then_some(())
    });
    assert_eq!(proxy.logged("the image has a SOCI index"), 1);
}
