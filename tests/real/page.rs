//! The status page in Chromium, after real starts. `SCREENSHOTS=FOLDER` keeps pictures of it.

use std::{env, process::Command};

use rig::{Daemon, Image, Layer, Manifest, Network, Node, Origin, Snapshotter, eventually, output};
use serde_json::json;

use crate::proxy;

const HOSTILE: &str =
    r#""><img id=pwned src=x onerror="document.title='pwned'"></td><script>document.title='pwned'</script>"#;

/// Gives the document as the browser has built it.
fn browse(url: &str, picture: &str, height: u32) -> String {
    let profile = rig::scratch();
    let chromium = || {
        let mut command: Command = Daemon::command("chromium");
        // These tests run as root, as which Chromium starts only without its sandbox.
        command.args([
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-background-networking",
            "--hide-scrollbars",
        ]);
        command.env("HOME", profile.path()).arg(format!("--user-data-dir={}", profile.path().display()));
        command
    };
    if let Ok(folder) = env::var("SCREENSHOTS") {
        output(chromium().args([
            &format!("--screenshot={folder}/{picture}.png"),
            &format!("--window-size=1100,{height}"),
            url,
        ]));
    }
    output(chromium().args(["--dump-dom", url]))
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
    for snapshotter in [Snapshotter::Soci, Snapshotter::Soci, Snapshotter::Overlay] {
        let (node, name) = (Node::start(&network, snapshotter), "proxy.test:5000/origin.test/team/train:v7");
        node.pull(name);
        node.run(name, &["python3", "-c", "import numpy"]);
    }
    output(proxy.command("warm").arg("origin.test/team/vendor:v7"));
    origin.hold_from(25 << 20);
    proxy.admin.post("/api/v1/warm", &json!({ "image": "origin.test/team/serve:v7" })).expect(202);
    eventually("it is building", || (proxy.metric(r#"soci_proxy_builds{state="building""#) == 1.0).then_some(()));

    let overview = browse(proxy.admin.base(), "status", 860);
    for shown in ["2 lazy", "1 full", "Answering", "<progress", "origin.test/team/serve"] {
        assert!(overview.contains(shown), "{shown} is not in {overview}");
    }
    let page = |repository, image: &Image| {
        format!("{}/image?name=origin.test/team/{repository}@{}", proxy.admin.base(), image.manifest.digest)
    };
    let train = browse(&page("train", &image), "image", 760);
    assert!(train.contains("Lazy on some nodes only") && train.contains(r#"class="read" d="M0 0h1"#), "{train}");
    let vendor = browse(&page("vendor", &hostile), "hostile", 860);
    assert!(
        vendor.matches("&lt;script&gt;").count() >= 3 && !vendor.contains("<img") && !vendor.contains("<script"),
        "{vendor}"
    );
}
