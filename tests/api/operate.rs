//! The commands with which an operator changes and examines a running proxy.

use reqwest::Method;
use rig::{Answer, Authority, Daemon, Image, Layer, Lazy, Proxy, output};
use serde_json::{Value, json};

use crate::{BINARY, MIB, start};

const IMAGE: &str = "origin.test/app:v1";

fn run(proxy: &Proxy, line: &str) -> String {
    let mut words = line.split(' ');
    output(proxy.command(words.next().unwrap()).args(words))
}

fn json(proxy: &Proxy, line: &str) -> Value {
    serde_json::from_str(&run(proxy, &format!("{line} --json"))).unwrap()
}

#[test]
fn every_action_has_a_command_that_speaks_text_and_json() {
    let ((origin, proxy), image) = (start(&[]), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    origin.push("app", "v1", &image);
    assert_eq!(run(&proxy, "list"), "There are no such images.\n");
    run(&proxy, &format!("warm {IMAGE}"));
    assert!(run(&proxy, &format!("pin {IMAGE}")).contains("is pinned"));
    let (listed, name) = (run(&proxy, "list app v1"), format!("origin.test/app@{}", image.manifest.digest));
    assert!([&name, "v1", "linux/amd64", "ready, pinned"].iter().all(|text| listed.contains(text)), "{listed}");
    assert!(run(&proxy, "policy").contains(&format!("Pinned: {IMAGE}")));
    assert_eq!(json(&proxy, &format!("unpin {name}"))["pins"], json!([]));

    let layer = &image.layers[0].digest;
    assert_eq!(json(&proxy, &format!("deny {layer}"))["denied"], json!([layer]));
    assert_eq!(json(&proxy, "list")["images"][0]["state"], "denied");
    assert_eq!(json(&proxy, &format!("allow {layer}"))["denied"], json!([]));
    ["reset", "purge"].iter().for_each(|action| drop(json(&proxy, &format!("{action} {IMAGE}"))));
    assert_eq!(json(&proxy, &format!("inspect {IMAGE}"))["images"][0]["layers"][0]["on_disk"], 0);
    assert_eq!(proxy.logged("audit of the admin API"), 6);

    assert_eq!(json(&proxy, "stop")["lazy_stopped"], true);
    let status = run(&proxy, "status");
    assert!(status.contains("Lazy starts are stopped") && status.contains("origin.test  Answering"), "{status}");
    run(&proxy, "resume-lazy");
    assert_eq!(
        (&json(&proxy, "status")["lazy_stopped"], &json(&proxy, "list --lazy-within 10m")["total"]),
        (&json!(false), &json!(0))
    );
    let failed = proxy.command("pin").arg("elsewhere.test/app:v1").output().unwrap();
    assert!(!failed.status.success() && String::from_utf8_lossy(&failed.stderr).contains("is not an upstream"));
}

#[test]
fn what_a_node_reports_is_listed_and_stays_text() {
    let ((origin, proxy), image) = (start(&[]), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    origin.push("app", "v1", &image);
    let report = |key, name: &str, health: &str| {
        let body = json!({ "layers": 2, "name": name, "health": health }).to_string();
        Answer::to(Lazy::new(&proxy, "app", Some(key)).client.request(Method::PUT, "/v2/_node").body(body))
    };
    report("before", "gpu-1", "agent-stopped").expect(204);
    std::thread::sleep(std::time::Duration::from_millis(5));
    report("after", "gpu-1", "ok").expect(204);
    report("hostile", "<img>\u{1b}[2J", "v1-off").expect(204);
    report("long", &"x".repeat(254), "ok").expect(400);
    Lazy::new(&proxy, "app", Some("hostile")).index(&image);

    let nodes = json(&proxy, "nodes gpu");
    assert_eq!(
        [&nodes["total"], &nodes["nodes"][0]["health"], &nodes["nodes"][0]["layers"]],
        [&json!(1), &json!("ok"), &json!(2)]
    );
    for text in [run(&proxy, "nodes"), run(&proxy, &format!("inspect {IMAGE}"))] {
        assert!(text.contains("<img>\\u{1b}[2J"), "{text}");
    }
    for path in ["/nodes?search=v1-off".into(), format!("/image?name={IMAGE}")] {
        let page =
            rig::eventually("it is listed", || Some(proxy.admin.get(&path)).filter(|page| page.status == 200)).text();
        assert!(page.contains("&lt;img&gt;") && !page.contains("<img") && !page.contains("gpu-1"), "{page}");
    }
    assert!(!proxy.admin.get("/metrics").text().contains("img"));
}

#[test]
fn the_admin_listener_can_have_tls() {
    let authority = Authority::default();
    let issued = authority.issue(&["127.0.0.1"]);
    let (_origin, proxy) = start(&["--admin-tls-cert", &issued.cert, "--admin-tls-key", &issued.key]);
    let url = proxy.admin.base().replace("http:", "https:");
    let status = |more: &[&str]| Daemon::command(BINARY).arg("status").args(more).output().unwrap();
    assert!(
        proxy.logged(&format!("Status page: {url}")) == 1
            && status(&["--admin", &url, "--admin-ca", &authority.path()]).status.success()
    );
    for (arguments, cause) in [
        (&["--admin", &url][..], "certificate"),
        (&["--admin", proxy.admin.base()], "cannot reach"),
        (&["--admin", &url, "--admin-ca", &issued.key], "no PEM certificate"),
    ] {
        let said = String::from_utf8(status(arguments).stderr).unwrap();
        assert!(said.contains(cause), "{said}");
    }
}
