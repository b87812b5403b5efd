//! The status page in Chromium, after real starts. `SCREENSHOTS=FOLDER` keeps pictures of it.

use std::{env, time::Instant};

use rig::{
    Balancer, Daemon, Image, Launch, Layer, Manifest, Network, Node, Origin, Proxy, Registry, S3, Snapshotter,
    eventually, installed, output, within,
};
use serde_json::{Value, json};
use soci_proxy_formats::record::envelope;

use crate::{
    BINARY, proxy,
    site::{IMAGE, POD, Site},
};

const HOSTILE: &str =
    r#""><img id=pwned src=x onerror="document.title='pwned'"></td><script>document.title='pwned'</script>"#;

fn python(script: &str) -> std::process::Command {
    let mut command = Daemon::command(installed("python/bin/python"));
    command.args(["-B", "-c", script]);
    command
}

/// Takes the steps at a desktop's width and at a phone's, and returns the document as the browser has built it.
fn browse(proxy: &Proxy, picture: &str, path: &str, steps: &[&str]) -> String {
    let (mut command, home) = (python(include_str!("browse.py")), rig::scratch());
    command.env("HOME", home.path()).envs(env::var("SCREENSHOTS").map(|folder| ("SCREENSHOTS", folder)));
    output(command.args([picture, &format!("{}{path}", proxy.admin.base())]).args(steps))
}

fn assert_shows(page: &str, texts: &[&str]) {
    texts.iter().for_each(|text| assert!(page.contains(text), "{text} is not in {page}"));
}

/// Fills the catalog with images that were asked for after the real ones.
fn add_images(s3: &S3, count: usize) {
    for nth in 0..count {
        let (name, digest) = (format!("other/service-{nth}"), rig::digest(&nth.to_le_bytes()));
        let entry = json!({
            "upstream": "origin.test", "repository": name, "digest": digest, "tags": [format!("build-{nth}")],
            "layers": [], "size": 1 << 30, "variants": [], "asked_at": 0,
        });
        let key = format!("region/records/_images/origin.test/{name}/_/{}", digest.replace(':', "-"));
        s3.put(&key, envelope::wrap(entry.to_string().into()).concat().into());
    }
}

#[test]
fn two_replicas_show_the_starts_times_and_bytes_that_the_nodes_measured() {
    let network = Network::enter();
    let (registry, s3, base) = (Registry::start(&network), S3::start(&network), Layer::installed("base"));
    let [v1, v2] = [1, 2].map(|seed| Image::new(&[base.clone(), Layer::seeded(seed, 40 << 20)]));
    [("v1", &v1), ("v2", &v2)].iter().for_each(|(tag, image)| registry.push("team/train", tag, image));
    let launch = s3.replica(Launch::new(BINARY, &["--upstream", &format!("origin.test={}", registry.url)]));
    let mut replicas = [(); 2].map(|()| launch.clone().start());
    let addresses = replicas.each_ref().map(|replica| &*replica.address);
    let _balancer = Balancer::start(&format!("{}:5000", Network::HOST), &addresses);
    output(replicas[0].command("warm").args(["origin.test/team/train:v1", "origin.test/team/train:v2"]));

    let measure = |node: &Node, tag: &str, command: &[&str]| {
        let (name, before, began) =
            (format!("proxy.test:5000/origin.test/team/train:{tag}"), node.bytes_received(), Instant::now());
        node.pull(&name);
        (!command.is_empty()).then(|| node.run(&name, command));
        (began.elapsed().as_millis() as u64, node.bytes_received() - before)
    };
    let (lazy, full) = (Node::without_background_fetch(&network), Node::start(&network, Snapshotter::Overlay));
    let measured = [
        measure(&lazy, "v1", &["sh", "-c", "sleep 2; python3 -c 'import json'; sleep 2; head -c 9M /seeded/1 | wc -c"]),
        measure(&full, "v1", &[]),
        measure(&full, "v2", &[]),
    ];
    let api = |proxy: &Proxy, route: &str| proxy.admin.get(&format!("/api/v1/{route}")).expect(200).json();
    let total = |proxy: &Proxy, name: &str| {
        api(proxy, "status")["days"].as_array().unwrap().iter().map(|day| day[name].as_u64().unwrap()).sum::<u64>()
    };
    add_images(&s3, 1100);
    let is_over = |replica: &Proxy| ["lazy_timed", "full_timed"].map(|name| total(replica, name)) == [1, 2];
    within(3, "the starts are over", || {
        (replicas.iter().filter(|replica| is_over(replica)).count() == 2).then_some(())
    });
    let sent = replicas.each_ref().map(|replica| replica.metric("soci_proxy_sent_bytes_total") as u64);
    assert!(sent.iter().all(|&bytes| bytes > 0), "both replicas took part");
    replicas.iter_mut().for_each(Proxy::stop);

    let proxy = launch.start();
    let timeline =
        |tag: &str| api(&proxy, &format!("image?name=origin.test/team/train:{tag}"))["images"][0]["timeline"].take();
    let [first, second] = ["v1", "v2"].map(timeline);
    let starts = [&first["latest"][1], &first["latest"][0], &second["latest"][0]];
    assert!(first["latest"][2].is_null() && second["latest"][1].is_null(), "{first} {second}");
    assert_eq!(starts.map(|start| start["outcome"].as_str().unwrap()), ["lazy", "not_asked", "not_asked"]);
    let number = |start: &Value, name: &str| start[name].as_u64().unwrap();
    for (start, (time, bytes)) in starts.into_iter().zip(measured) {
        // A node also receives headers, and it unpacks or runs on after its last read.
        assert!((bytes * 9 / 10..bytes).contains(&number(start, "sent_bytes")), "{start} for {bytes} bytes");
        assert!((1..=time).contains(&number(start, "duration_ms")), "{start} for {time} ms");
    }
    assert!(number(starts[0], "duration_ms") > 4000, "it includes the container's pauses");
    let own = v2.layers[1].bytes.len() as u64;
    assert_eq!(starts.map(|start| number(start, "needed_bytes")), [v1.size(), v1.size(), own]);
    assert_eq!([starts[1], starts[2]].map(|start| number(start, "sent_bytes")), [v1.size(), own]);
    assert_eq!([&first, &second].map(|own| own["full_pull"]["is_estimate"] == true), [false, true]);
    assert_eq!(["lazy_starts", "full_pulls", "sent_bytes"].map(|name| total(&proxy, name)), [1, 2, sent[0] + sent[1]]);
    assert!((v1.size() + own..(v1.size() + own) * 6 / 5).contains(&total(&proxy, "upstream_bytes")));
    assert_eq!(api(&proxy, "images?lazy_within=1h")["total"], 2, "both images have the base, which was read lazily");

    let sent = format!("{} sent to nodes", bytesize::ByteSize(sent[0] + sent[1]));
    assert_shows(&browse(&proxy, "status", "/", &["click=Next"]), &["51 to 100 of 1102", "and 2 in full", &sent]);
    assert_shows(&browse(&proxy, "search", "/", &["search=build-1077"]), &["1 to 1 of 1", "other/service-1077"]);
    let time = format!("{:.1} s", number(starts[0], "duration_ms") as f64 / 1000.0);
    let image = browse(&proxy, "image", "/", &["search=train:v1", "click=team/train"]);
    assert_shows(&image, &[&time, "The median download", "did not ask for the index", "/seeded/1", "Never read"]);
    let checked = output(
        python(include_str!("check_api.py"))
            .args([&format!("{}/api/v1", proxy.admin.base()), "origin.test/team/train:v1"]),
    );
    assert_eq!(checked.lines().count(), 15, "{checked}");
}

#[test]
fn a_node_is_listed_with_its_agents_findings_and_names_its_start() {
    let site = Site::new(&Image::new(&[Layer::installed("base")]), "");
    let node = site.node(&[]);
    let listed = || site.proxy.admin.get("/api/v1/nodes").expect(200).json()["nodes"][0].clone();
    let name =
        within(2, "its health is reported", || Some(listed()).filter(|own| own["health"].as_str() > Some("")))["name"]
            .take();
    assert_eq!(name, output(node.command("uname").arg("-n")).trim());
    node.cri_pull(IMAGE, POD);
    within(2, "its layer is reported", || (listed()["layers"] == 1).then_some(()));
    let name = name.as_str().unwrap();
    assert_shows(
        &browse(&site.proxy, "nodes", "/", &["click=Nodes", &format!("search={name}")]),
        &[name, "1 to 1 of 1"],
    );
    assert_shows(
        &site.proxy.admin.get(&format!("/image?name={IMAGE}")).expect(200).text(),
        &[&format!("\">{name}<div")],
    );
}

#[test]
fn the_page_shows_real_starts_and_keeps_hostile_text_as_text() {
    let (network, origin) = (Network::enter(), Origin::start());
    let image = Image::new(&[Layer::installed("base"), Layer::installed("numpy"), Layer::seeded(1, 100 << 20)]);
    let [mut hostile, building] = [2, 3].map(|seed| Image::new(&[Layer::seeded(seed, 40 << 20)]));
    let mut document = hostile.manifest.json();
    document["annotations"] = json!({ HOSTILE: HOSTILE });
    document["layers"][0]["mediaType"] = json!(HOSTILE);
    hostile.manifest = Manifest::new(&document);
    for (repository, image) in [("team/train", &image), ("team/vendor", &hostile), ("team/serve", &building)] {
        origin.push(repository, "v7", image);
    }
    let proxy = proxy(&network, &origin.url(), &["--cache-size", "1GiB", "--memory-size", "512MiB"]);
    assert_shows(&browse(&proxy, "empty", "/", &[]), &["http://10.77.0.1:5000", "soci-proxy warm"]);
    for snapshotter in [Snapshotter::Soci, Snapshotter::Soci, Snapshotter::Overlay] {
        let (node, name) = (Node::start(&network, snapshotter), "proxy.test:5000/origin.test/team/train:v7");
        node.pull(name);
        node.run(name, &["python3", "-c", "import numpy"]);
    }
    output(proxy.command("warm").arg("origin.test/team/vendor:v7"));
    let train = browse(&proxy, "train", "/", &["click=team/train"]);
    assert_shows(&train, &["Lazy on some nodes only", r#"class="read" d="M0 0h1"#, "10.77.1.2"]);
    origin.hold_from(25 << 20);
    proxy.admin.post("/api/v1/warm", &json!({ "image": "origin.test/team/serve:v7" })).expect(202);
    eventually("it is building", || (proxy.metric(r#"soci_proxy_builds{state="building""#) == 1.0).then_some(()));

    let overview = browse(&proxy, "building", "/", &[]);
    assert_shows(&overview, &["2 lazy", "1 full", "<progress", ">building<", "origin.test/team/serve"]);
    assert!(!browse(&proxy, "hostile-search", "/", &[&format!("search={HOSTILE}")]).contains("<img id=\"pwned\""));
    let vendor = browse(&proxy, "hostile", "/image?name=origin.test/team/vendor:v7", &[]);
    assert!(
        vendor.matches("&lt;script&gt;").count() >= 3 && !vendor.contains("<img") && !vendor.contains("<script"),
        "{vendor}"
    );
}
