//! The agents' reports, and the indexes that nodes get for them.

use reqwest::Method;
use rig::{Answer, Client, Image, Layer, Proxy};
use serde_json::{Value, json};

use crate::{MIB, start};

fn snapshotter(proxy: &Proxy, key: &str) -> Client {
    proxy.with("user-agent", "soci-snapshotter/v0.16.1").with("proxy-authorization", &format!("Basic {key}"))
}

fn report(node: &Client, body: &Value) -> Answer {
    Answer::to(node.request(Method::PUT, "/v2/_node").body(body.to_string()))
}

/// For each of the image's layers, whether the index that this client would take has a zTOC for it.
fn covered(client: &Client, repository: &str, image: &Image) -> Vec<bool> {
    let Some(first) = client.soci_indexes(repository, &image.manifest.digest).into_iter().next() else {
        return Vec::new();
    };
    let index = client.get(&format!("/v2/{repository}/manifests/{}", first["digest"].as_str().unwrap())).expect(200);
    image.layers.iter().map(|layer| index.json()["layers"].to_string().contains(&layer.digest)).collect()
}

#[test]
fn only_the_node_that_reported_a_layer_gets_an_index_without_it() {
    let ((origin, mut proxy), image) = (start(&[]), Image::new(&[1, 2].map(|seed| Layer::seeded(seed, 2 * MIB))));
    origin.push("app", "v1", &image);
    let node = snapshotter(&proxy, "first");
    let base = u64::from_str_radix(&image.layers[0].diff_id[7..23], 16).unwrap();
    report(&node, &json!({ "revision": 1, "chains": [base] })).expect(204);
    assert_eq!(covered(&node, "app", &image), [false, true]);
    // A snapshotter that has restarted has another key.
    for other in [snapshotter(&proxy, "second"), Client::clone(&proxy)] {
        assert_eq!(covered(&other, "app", &image), [true, true]);
    }
    let shortened = node.soci_indexes("app", &image.manifest.digest)[0]["digest"].take();
    report(&node, &json!({ "revision": 2, "chains": [] })).expect(204);
    assert_eq!(covered(&node, "app", &image), [true, true]);
    proxy.restart(&[]);
    proxy.get(&format!("/v2/app/manifests/{}", shortened.as_str().unwrap())).expect(200);
}

#[test]
fn a_report_that_is_malformed_too_large_or_from_elsewhere_is_refused() {
    let (_origin, proxy) = start(&[]);
    let with_chains =
        |count: u64| json!({ "revision": 1, "chains": Vec::from_iter((0..count).map(|nth| u64::MAX - nth)) });
    let node = snapshotter(&proxy, "key");
    report(&node, &with_chains(4096)).expect(204);
    for (client, body) in [(&node, with_chains(4097)), (&node, json!({ "chains": ["a"] })), (&proxy, with_chains(1))] {
        report(client, &body).expect(400);
    }
    let (_origin, guarded) = start(&["--allow-from", "10.0.0.0/8"]);
    report(&snapshotter(&guarded, "key"), &with_chains(1)).expect(403);
}

#[test]
fn images_that_lead_to_the_proxy_get_no_index_unless_a_rule_says_so() {
    let (origin, image) = (rig::Origin::start(), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    let proxy = origin.launch(crate::BINARY, &[]).config("[[rule]]\nrepositories = ['*/mine/*']\nindex = true").start();
    for (repository, is_lazy) in
        [("eks/kube-proxy", false), ("mirror/calico/node", false), ("kube-proxy/app", true), ("mine/pause", true)]
    {
        origin.push(repository, "v1", &image);
        assert_eq!(covered(&snapshotter(&proxy, "key"), repository, &image) == [true], is_lazy, "{repository}");
    }
}
