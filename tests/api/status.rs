//! What the status page and its API say of upstreams, starts, savings and failures.

use rig::{Client, Fault, Image, Layer, Lazy, Manifest, Origin, Proxy, eventually, media_type};
use serde_json::{Value, json};

use crate::{MIB, start};

fn status(proxy: &Proxy) -> Value {
    proxy.admin.get("/api/v1/status").expect(200).json()
}

fn total(proxy: &Proxy, name: &str) -> u64 {
    status(proxy)["days"].as_array().unwrap().iter().map(|day| day[name].as_u64().unwrap()).sum()
}

fn rows(proxy: &Proxy, query: &str) -> Vec<Value> {
    proxy.admin.get(&format!("/api/v1/images?{query}")).expect(200).json()["images"].as_array().unwrap().clone()
}

fn page(proxy: &Proxy, name: &str) -> String {
    proxy.admin.get(&format!("/image?name={name}")).expect(200).text()
}

fn pull(client: &Client, tag: &str, layers: &[Layer]) {
    client.get(&format!("/v2/app/manifests/{tag}")).expect(200);
    layers.iter().for_each(|layer| drop(client.get(&format!("/v2/app/blobs/{}", layer.digest)).expect(200)));
}

fn pushed(origin: &Origin, tag: &str, layers: &[Layer]) -> Image {
    let image = Image::new(layers);
    origin.push("app", tag, &image);
    image
}

#[test]
fn an_upstream_that_throttles_refuses_or_cuts_bodies_is_named_at_the_top_of_the_page() {
    let (origin, proxy) = start(&[]);
    let [image, _] = [1, 2].map(|seed| pushed(&origin, &format!("v{seed}"), &[Layer::seeded(seed, 3 * MIB)]));
    let is = |state: &str, cause: &str| {
        let (upstream, page) = (status(&proxy)["upstreams"][0].take(), proxy.admin.get("/").expect(200).text());
        assert_eq!(upstream["state"], state, "{upstream}");
        let top = page.split_once("<section").unwrap().0;
        assert!(top.contains(cause) && top.contains("role=\"alert\"") != cause.is_empty(), "{top}");
    };
    is("not_asked", "");
    proxy.get("/v2/app/manifests/v1").expect(200);
    proxy.get("/v2/app/manifests/absent").expect(404);
    is("answering", "");

    origin.inject(|seen| (seen.method == "GET" && seen.path.contains("/manifests/")).then_some(Fault::Status(429)));
    proxy.get("/v2/app/manifests/v2").expect(503);
    proxy.get("/v2/app/manifests/v1").expect(200);
    is("throttled", "requests for manifests with status 429");
    origin.inject(|_| None);
    proxy.get("/v2/app/manifests/v2").expect(200);
    is("answering", "");

    origin.behave(|origin| origin.logins = Some(vec!["user:password".into()]));
    assert_ne!(proxy.get("/v2/app/manifests/v1").status, 200);
    is("refused", "does not let the proxy read app");
    origin.behave(|origin| origin.logins = None);
    proxy.get("/v2/app/manifests/v1").expect(200);
    is("answering", "");

    origin.inject(|seen| seen.path.contains("/blobs/").then_some(Fault::CutAfter(MIB / 2)));
    pull(&proxy, "v1", &image.layers);
    is("failing", "cut short");
}

#[test]
fn ten_tags_on_one_base_save_nothing_on_one_node_and_the_totals_survive_a_restart() {
    let ((origin, mut proxy), base) = (start(&["--min-layer-size", "1GiB"]), Layer::seeded(0, 4 * MIB));
    let images = Vec::from_iter(
        (1..=10).map(|nth| pushed(&origin, &format!("v{nth}"), &[base.clone(), Layer::seeded(nth, 9000)])),
    );
    // A scanner has seen every tag, and the node has the base after its first pull.
    (1..=10).for_each(|nth| drop(proxy.get(&format!("/v2/app/manifests/v{nth}")).expect(200)));
    for (nth, image) in images.iter().enumerate() {
        pull(&proxy, &format!("v{}", nth + 1), &image.layers[nth.min(1)..]);
    }
    let sent = images.iter().map(|image| image.layers[1].bytes.len()).sum::<usize>() + base.bytes.len();
    let full = |proxy: &Proxy| Vec::from_iter(rows(proxy, "").iter().map(|row| row["starts"]["full"].clone()));
    eventually("each tag has one full pull", || (full(&proxy) == vec![json!(1); 10]).then_some(()));
    assert!(total(&proxy, "upstream_bytes") >= sent as u64);
    assert!(proxy.admin.get("/").text().contains("Saved upstream</span><strong>0 B<"));

    pull(&proxy, "v1", &images[0].layers);
    proxy.stop();
    proxy.restart(&[]);
    assert_eq!(["full_pulls", "sent_bytes"].map(|name| total(&proxy, name)), [11, sent as u64 + images[0].size()]);
    assert!(proxy.admin.get("/").text().contains("Saved upstream</span><strong>4.0 MiB<"));
}

#[test]
fn a_failed_build_is_shown_until_one_succeeds() {
    let (origin, mut proxy) = start(&[]);
    let image = pushed(&origin, "v1", &[Layer::seeded(1, 2 * MIB)]);
    origin.inject(|seen| seen.path.contains("/blobs/").then_some(Fault::Status(500)));
    assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());
    eventually("it is listed", || rows(&proxy, "").pop());
    proxy.restart(&[]);
    let row = rows(&proxy, "").remove(0);
    assert!(row["state"] == "failed" && row["failure"].as_str().unwrap().contains("500"), "{row}");
    assert!(page(&proxy, row["image"].as_str().unwrap()).contains("Its index could not be built"));
    origin.inject(|_| None);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest).len(), 1);
    assert_eq!(["state", "failure"].map(|name| rows(&proxy, "")[0][name].take()), [json!("ready"), Value::Null]);
}

#[test]
fn nodes_are_not_blamed_for_the_switch() {
    let (origin, proxy) = start(&[]);
    let image = pushed(&origin, "v1", &[Layer::seeded(1, 2 * MIB)]);
    rig::output(proxy.command("warm").arg("origin.test/app:v1"));
    proxy.order("stop-lazy", "");
    assert!(Lazy::new(&proxy, "app", None).client.soci_indexes("app", &image.manifest.digest).is_empty());
    pull(&proxy, "v1", &image.layers);
    proxy.order("resume-lazy", "");
    let page = page(&proxy, "origin.test/app:v1");
    assert!(page.contains("an operator had stopped lazy starts") && !page.contains("doctor"), "{page}");
    assert_eq!(
        rows(&proxy, "")[0]["starts"],
        json!({ "lazy": 0, "full": 1, "gave_up": 0, "told_none": 0, "stopped": 1 })
    );
}

#[test]
fn a_start_shows_its_wait_its_prefetch_and_its_files() {
    let (origin, proxy) = start(&["--span-size", "1MiB"]);
    let files = [("bin/first", 2), ("doc/a", 2), ("doc/b", 2), ("lib/used", 8)]
        .map(|(name, size)| (name, rig::noise(size + name.len() as u64, size as usize * MIB)));
    let image = pushed(
        &origin,
        "v1",
        &[Layer::gzip(&rig::archive(&files.each_ref().map(|(name, bytes)| (*name, &bytes[..]))))],
    );
    origin.behave(|origin| origin.latency = std::time::Duration::from_millis(300));
    let (node, used) = (Lazy::new(&proxy, "app", None), 10 * MIB..11 * MIB);
    node.index(&image);
    origin.behave(|origin| origin.latency = Default::default());
    let spans = {
        let layout = std::fs::read(&rig::files(&proxy.cache_dir().join("records/origin.test/layouts"))[0]).unwrap();
        serde_json::from_slice::<Vec<[usize; 2]>>(&layout[layout.windows(3).position(|own| own == b"[[1").unwrap()..])
            .unwrap()
    };
    let span = spans.windows(2).map(|pair| pair[0][0]..pair[1][0]).find(|span| span.start > used.start).unwrap();
    let mount = node.mount(&image.layers[0]);
    [0..spans[0][0], span.clone()].into_iter().for_each(|bytes| drop(mount.read(bytes)));
    let latest = || {
        proxy.admin.get("/api/v1/image?name=origin.test/app:v1").json()["images"][0]["timeline"]["latest"][0].clone()
    };
    let first = latest();
    assert!(
        first["index_wait_ms"].as_u64() >= Some(300)
            && first["duration_ms"].as_u64() >= first["index_wait_ms"].as_u64()
    );
    assert_eq!(first["sent_bytes"], 2 + spans[0][0] + span.len());

    let page = eventually("it is learnt", || {
        Some(page(&proxy, "origin.test/app:v1")).filter(|page| page.contains("Never read"))
    });
    let (read, unread) = page.split_once("Read at the start").unwrap().1.split_once("Never read").unwrap();
    assert!(read.contains("/lib/used") && unread.contains("/doc/<") && !unread.contains("/lib/"), "{page}");
    assert!(page.contains("An estimate, from its size"));
    eventually("a later start has a prefetch", || {
        node.index(&image);
        node.mount(&image.layers[0]).read(span.clone());
        (latest()["prefetch_bytes"] == span.len()).then_some(())
    });
}

#[test]
fn what_is_read_lazily_is_listed_however_many_images_came_later() {
    let (origin, proxy) = start(&[]);
    let [read, ..] = [1, 2, 3].map(|seed| {
        let image = pushed(&origin, &format!("v{seed}"), &[Layer::seeded(seed, 2 * MIB)]);
        rig::output(proxy.command("warm").arg(format!("origin.test/app:v{seed}")));
        image
    });
    Lazy::new(&proxy, "app", None).mount(&read.layers[0]).read(10..99);
    let row = eventually("the read is noted", || rows(&proxy, "lazy_within=10m&limit=1").pop());
    assert_eq!((&row["tags"], &rows(&proxy, "limit=1")[0]["tags"]), (&json!(["v1"]), &json!(["v3"])));
}

#[test]
fn an_image_opens_by_any_name_or_digest_and_its_row_says_which_tags_have_moved() {
    let (origin, proxy) = start(&[]);
    assert!(
        proxy.admin.get("/").text().contains(&format!("--proxy http://{} --registry origin.test\n", proxy.address))
    );
    let [old, new] = [1, 2].map(|seed| Image::new(&[Layer::seeded(seed, 2 * MIB)]).for_architecture("amd64"));
    origin.push("app", &old.manifest.digest, &old);
    let list = Manifest::list(media_type::INDEX, &[("amd64", &old)]);
    let warm = |tag: &str| rig::output(proxy.command("warm").arg(format!("origin.test/app:{tag}")));
    for tag in ["Release-7", "latest"] {
        origin.push_manifest("app", tag, &list);
        warm(tag);
    }
    origin.push("app", "latest", &new);
    warm("latest");
    let variant = rig::digest(&proxy.get("/v2/app/manifests/Release-7-soci").expect(200).body);
    let index = proxy.soci_indexes("app", &old.manifest.digest)[0]["digest"].as_str().unwrap().to_owned();

    let (asked, own) = (origin.requests().len(), &old.manifest.digest);
    let digests = [own, &list.digest, &index, &variant];
    let names = digests
        .iter()
        .flat_map(|digest| [format!("origin.test/app@{digest}"), digest.to_string(), digest[7..19].into()]);
    let others =
        ["origin.test/app:Release-7", "origin.test/app:Release-7-soci", "app:release-7", &old.layers[0].digest[7..19]];
    for name in names.chain(others.map(String::from)) {
        assert!(page(&proxy, &name).contains(&format!("<code>{own}</code>")), "{name}");
    }
    assert!(page(&proxy, "origin.test/app:latest").contains(&format!("<code>{}</code>", new.manifest.digest)));
    assert!(page(&proxy, "app").contains("several images"));
    proxy.admin.get("/image?name=origin.test/app:Release").expect(404);
    let row = rows(&proxy, "search=app+release").remove(0);
    assert_eq!(
        ["platform", "tags", "current_tags"].map(|name| &row[name]),
        [&json!("linux/amd64"), &json!(["latest", "Release-7"]), &json!(["Release-7"])]
    );
    assert_eq!(
        ["search=latest", "search=latest&offset=1", "search=other"].map(|query| rows(&proxy, query).len()),
        [2, 1, 0]
    );
    proxy.admin.get("/?offset=18446744073709551615").expect(200);
    proxy.admin.get("/api/v1/images?offset=-1").expect(400);
    assert!(origin.requests()[asked..].is_empty());
}
