//! Start packs, with the test in the part of the agent.

use std::{fs, io::Read, ops::Range, time::Duration};

use rig::{Image, Launch, Layer, Lazy, Origin, Proxy, StandIn, archive, eventually, noise};
use serde_json::{Value, json};

use crate::{BINARY, MIB};

/// Where the content of an archive's first file begins.
const DATA: usize = 512;
const PAGE: usize = 4096;

fn content() -> Vec<u8> {
    [&noise(1, 6 * MIB)[..], &noise(2, 64).repeat(6 * MIB / 64)].concat()
}

/// The places of pages of an archive's first file.
fn pages(numbers: &[usize]) -> Vec<Range<usize>> {
    numbers.iter().map(|page| DATA + page * PAGE..DATA + (page + 1) * PAGE).collect()
}

fn launch(origin: &Origin) -> Launch {
    let upstream = format!("origin.test={}", origin.url());
    Launch::new(BINARY, &["--upstream", &upstream, "--span-size", "256KiB", "--min-layer-size", "1MiB"])
}

fn start_with(launch: impl FnOnce(&Origin) -> Launch, plain: &[u8]) -> (Origin, Proxy, Image) {
    let (origin, image) = (Origin::start(), Image::new(&[Layer::gzip(plain)]));
    origin.push("app", "v1", &image);
    let proxy = launch(&origin).start();
    agent(&proxy, "app").index(&image);
    (origin, proxy, image)
}

fn start() -> (Origin, Proxy, Image) {
    start_with(launch, &archive(&[("lib/big.so", &content())]))
}

fn agent(proxy: &Proxy, repository: &str) -> Lazy {
    Lazy::new(proxy, repository, Some("key"))
}

/// One whole start, by a new node.
fn run(proxy: &Proxy, image: &Image, runs: &[Range<usize>]) {
    let node = agent(proxy, "app");
    node.offer(image);
    assert_eq!(node.report_pages(&image.layers[0], runs, true), 204);
}

fn until_packed(proxy: &Proxy, image: &Image, runs: &[Range<usize>]) -> Lazy {
    let node = agent(proxy, "app");
    eventually(&format!("the pack has {runs:?}"), || (node.packed(image, &image.layers[0]) == runs).then_some(()));
    node
}

/// The bytes of all frames in the pack of the node's last offer.
fn frames(node: &Lazy, layer: &Layer) -> Vec<u8> {
    let table = node.pack_table(layer);
    let frame = |frame: &Value| {
        let (stored, number) = (&frame["stored"], |number: &Value| number.as_u64().unwrap());
        let range = format!("{}-{}", stored["bytes"]["start"], number(&stored["bytes"]["end"]) - 1);
        let part = node.path_of(&table["parts"][number(&stored["part"]) as usize]);
        let bytes = node.client.range(&part, &range).expect(206).body;
        let bytes = zstd::decode_all(&bytes[..]).unwrap_or(bytes.into());
        assert_eq!(stored["hash"], blake3::hash(&bytes).to_string());
        bytes
    };
    table["frames"].as_array().unwrap().iter().flat_map(frame).collect()
}

fn bytes_of(plain: &[u8], runs: &[Range<usize>]) -> Vec<u8> {
    runs.iter().flat_map(|run| plain[run.clone()].to_vec()).collect()
}

#[test]
fn one_report_gives_the_very_next_node_a_pack_and_the_stock_snapshotter_a_prefetch() {
    let plain = archive(&[("lib/big.so", &content())]);
    let (origin, mut proxy, image) = start_with(launch, &plain);
    let (node, layer) = (agent(&proxy, "app"), &image.layers[0]);
    assert!(node.packed(&image, layer).is_empty());
    // The first run fills the first frame. The others are sorted within the second, and a header is not packed.
    let first = DATA + 8 * MIB..DATA + 8 * MIB + MIB / 4;
    let read = [std::slice::from_ref(&first), &pages(&[900, 3]), std::slice::from_ref(&(0..DATA))].concat();
    assert_eq!(node.report_pages(layer, &read, false), 204);

    let expected = [vec![first], pages(&[3, 900])].concat();
    assert_eq!(node.packed(&image, layer), expected);
    assert!(frames(&node, layer) == bytes_of(&plain, &expected));
    eventually("the stock snapshotter prefetches", || {
        (!Lazy::new(&proxy, "app", None).prefetch(&image).is_empty()).then_some(())
    });

    let next = Image::new(&[layer.clone(), Layer::seeded(2, 2 * MIB)]);
    origin.push("app", "v2", &next);
    proxy.restart(&[]);
    let node = agent(&proxy, "app");
    node.index(&next);
    assert_eq!((node.packed(&next, layer), proxy.logged("made a start pack")), (expected, 0));
}

#[test]
fn what_is_no_longer_read_leaves_the_pack_and_replaced_packs_are_deleted() {
    let (_origin, proxy, image) = start();
    run(&proxy, &image, &pages(&[1, 5]));
    let node = until_packed(&proxy, &image, &pages(&[1, 5]));
    let first = node.path_of(&node.pack_table(&image.layers[0])["parts"][0]);
    (0..2).for_each(|_| run(&proxy, &image, &pages(&[1, 9])));
    until_packed(&proxy, &image, &pages(&[1, 9]));
    proxy.get(&first).expect(200);
    (0..3).for_each(|_| run(&proxy, &image, &pages(&[9])));
    let node = until_packed(&proxy, &image, &pages(&[9]));
    eventually("the first is deleted", || (proxy.get(&first).status == 404).then_some(()));

    let last = node.path_of(&node.pack_table(&image.layers[0])["parts"][0]);
    proxy.order("purge", "origin.test/app:v1");
    proxy.get(&last).expect(404);
    until_packed(&proxy, &image, &pages(&[9]));
    proxy.order("reset", "origin.test/app:v1");
    proxy.get(&last).expect(404);
    assert!(node.packed(&image, &image.layers[0]).is_empty());
}

#[test]
fn a_forged_report_changes_nothing_and_a_pack_is_guarded_as_its_layer_is() {
    let (origin, proxy, image) = start();
    let (layer, [own, other]) = (&image.layers[0], ["app", "other"].map(|repository| agent(&proxy, repository)));
    origin.push("other", "v1", &image);
    other.index(&image);
    let report = |label: &Value, reads| json!({ "layers": { &layer.digest: { "label": label, "reads": reads } }, "has_ended": true });
    for label in [other.offered(&layer.digest)["label"].clone(), "".into(), "A".repeat(54).into()] {
        assert_eq!(own.report(&report(&label, json!([[DATA, PAGE, 0]]))), 404);
    }
    assert_eq!(own.report(&json!({ "layers": [] })), 400);
    let label = own.offer(&image)["layers"][0]["lazy"]["label"].take();
    let reads = json!([[u64::MAX, u64::MAX, 0], [DATA, u64::MAX - 9, 0], [9, 0, 0], [DATA, PAGE, 0]]);
    assert_eq!(own.report(&report(&label, reads)), 204);
    assert_eq!(own.packed(&image, layer), pages(&[0]));

    let blobs = [own.offered(&layer.digest)["pack"].clone(), own.pack_table(layer)["parts"][0].clone()];
    blobs.iter().for_each(|blob| drop(proxy.get(&other.path_of(blob)).expect(404)));
    proxy.admin.post("/api/v1/deny", &json!({ "digest": layer.digest })).expect(200);
    blobs.iter().for_each(|blob| drop(proxy.get(&own.path_of(blob)).expect(403)));
}

#[test]
fn a_scan_is_taken_back_and_only_a_few_nodes_of_a_gang_are_asked() {
    let (names, file) = (Vec::from_iter((0..400).map(|nth| format!("lib/{nth}"))), noise(1, 8 * PAGE - DATA));
    let (_origin, mut proxy, image) =
        start_with(launch, &archive(&Vec::from_iter(names.iter().map(|name| (&**name, &file[..])))));
    let files = Vec::from_iter((0..400).map(|nth| nth * 8 * PAGE + DATA..(nth + 1) * 8 * PAGE));
    run(&proxy, &image, &files[..2]);
    let scanner = agent(&proxy, "app");
    scanner.offer(&image);
    assert_eq!([200, 400].map(|count| scanner.report_pages(&image.layers[0], &files[..count], false)), [204; 2]);
    assert_eq!(proxy.logged("has read nearly every file"), 1);
    until_packed(&proxy, &image, &files[..2]);

    proxy.restart(&[]);
    let asked = (0..10).filter(|_| agent(&proxy, "app").offer(&image)["wants_pages"] == true);
    assert_eq!(asked.count(), 2);
}

#[test]
fn a_rebuilds_first_node_has_a_pack_from_the_indexing_pass_unless_it_may_not_read_the_original() {
    for (access, borrows) in [("open", true), ("passthrough", false)] {
        let old = archive(&[("lib/big.so", &content()), ("app/main.py", b"old")]);
        let (origin, proxy, image) = start_with(|origin| launch(origin).config(&format!("access = '{access}'")), &old);
        let script = DATA + 12 * MIB + DATA;
        run(&proxy, &image, &[pages(&[2000, 7]), vec![Range { start: script, end: script + 3 }]].concat());

        let plain = archive(&[("app/main.py", b"new one"), ("moved/lib/big.so", &content())]);
        let (rebuilt, node) = (Image::new(&[Layer::gzip(&plain)]), agent(&proxy, "next"));
        origin.push("next", "v1", &rebuilt);
        node.index(&rebuilt);
        let moved = pages(&[7, 2000]).into_iter().map(|run| run.start + 2 * DATA..run.end + 2 * DATA);
        let expected = Vec::from_iter(std::iter::once(DATA..DATA + 7).chain(moved).filter(|_| borrows));
        assert_eq!(node.packed(&rebuilt, &rebuilt.layers[0]), expected);
        if borrows {
            assert!(frames(&node, &rebuilt.layers[0]) == bytes_of(&plain, &expected));
            let log = proxy.daemon.log();
            let made = log.lines().find(|line| line.contains("made a start pack") && line.contains("/next"));
            assert!(made.unwrap().contains("inflated=0"), "{log}");
        }
    }
}

#[test]
fn a_lost_or_damaged_pack_or_guide_is_made_again() {
    let (_origin, mut proxy, image) = start();
    let (layer, runs) = (&image.layers[0], pages(&[1, 5]));
    run(&proxy, &image, &runs);
    let node = until_packed(&proxy, &image, &runs);
    let offered = node.offered(&layer.digest);
    let blobs = [&node.pack_table(layer)["parts"][0], &offered["pack"], &offered["outline"], &offered["windows"]];
    for (nth, blob) in blobs.into_iter().enumerate() {
        let name = blob["digest"].as_str().unwrap().replace(':', "-");
        let path = proxy.cache_dir().join("records/origin.test/generated").join(name);
        proxy.stop();
        let whole = fs::read(&path).unwrap();
        match nth % 2 {
            0 => fs::write(&path, vec![7; whole.len()]).unwrap(),
            _ => fs::remove_file(&path).unwrap(),
        }
        proxy.restart(&[]);
        eventually("a node gets it whole", || {
            let node = agent(&proxy, "app");
            let offered = node.offer(&image)["layers"][0]["lazy"].take();
            let blob = if nth == 3 { &offered["windows"] } else { blob };
            let answer = node.client.get(&node.path_of(blob));
            (answer.status == 200 && rig::digest(&answer.body) == blob["digest"]).then_some(())
        });
    }
}

#[test]
fn retention_keeps_the_pack_and_the_guide_of_an_image_in_use_and_no_longer() {
    let (_origin, mut proxy, image) = start();
    run(&proxy, &image, &pages(&[1]));
    until_packed(&proxy, &image, &pages(&[1]));
    let generated = proxy.cache_dir().join("records/origin.test/generated");
    let kept = rig::files(&generated);
    // This goes once it is old enough, which shows that a round has judged the others too.
    let stray = generated.join(rig::digest(b"stray").replace(':', "-"));
    fs::write(&stray, "stray").unwrap();
    proxy.restart(&["--retention", "2s"]);
    eventually("a round has run", || (agent(&proxy, "app").offer(&image).is_object() && !stray.exists()).then_some(()));
    assert!(kept.iter().all(|path| path.exists()) && proxy.logged("made a start pack") == 0);
    eventually("all is collected", || rig::files(&generated).is_empty().then_some(()));
}

#[test]
fn replicas_share_a_pack_and_redirect_to_it() {
    let bucket = StandIn::start([Duration::ZERO; 2]);
    let replica = |origin: &Origin| bucket.replica(launch(origin).config("redirect = 'always'"));
    let (origin, first, image) = start_with(replica, &archive(&[("lib/big.so", &content())]));
    let (layer, read) = (&image.layers[0], DATA..DATA + 2 * MIB);
    run(&first, &image, std::slice::from_ref(&read));
    agent(&first, "app").offer(&image);

    let second = replica(&origin).start();
    let node = agent(&second, "app");
    node.offer(&image);
    assert!(frames(&node, layer) == content()[..2 * MIB] && second.logged("made a start pack") == 0);
    let (part, label) =
        (node.path_of(&node.pack_table(layer)["parts"][0]), node.offered(&layer.digest)["label"].take());
    let ask = |ending| {
        node.client
            .with("soci-proxy-intent", &format!("ahead {}{ending}", label.as_str().unwrap()))
            .range(&part, "0-99")
    };
    let url = ask("").expect(307).header("location").to_owned();
    let in_bucket = rig::Client::new(&bucket.address).range(url.split_once(&bucket.address).unwrap().1, "0-99");
    assert_eq!(in_bucket.expect(206).body, ask(" direct").expect(206).body);
}

#[test]
fn a_learned_ztoc_reaches_the_stock_snapshotter_at_a_tenth_of_its_size() {
    let (_origin, proxy, image) = start();
    let stock = Lazy::new(&proxy, "app", None);
    let ztoc = || {
        let index = stock.client.get(&format!("/v2/app/manifests/{}", stock.index(&image).as_str().unwrap())).json();
        index["layers"].as_array().unwrap().last().unwrap().clone()
    };
    let plain = ztoc();
    run(&proxy, &image, &pages(&[1, 5]));
    let cut = eventually("it is cut", || Some(ztoc()).filter(|own| *own != plain));
    let client = stock.client.with("accept-encoding", "gzip");
    let answer =
        eventually("it is encoded", || Some(client.get(&stock.path_of(&cut))).filter(|own| own.body.len() < MIB / 4));
    let mut decoded = Vec::new();
    flate2::read::GzDecoder::new(&answer.body[..]).read_to_end(&mut decoded).unwrap();
    assert!(rig::digest(&decoded) == cut["digest"] && answer.body.len() * 10 < decoded.len());
    assert_eq!(answer.header("content-encoding"), "gzip");
    assert_eq!(client.range(&stock.path_of(&cut), "0-99").expect(206).body, decoded[..100]);
    assert_eq!(client.get(&format!("/v2/app/blobs/{}", image.layers[0].digest)).body, image.layers[0].bytes);
}
