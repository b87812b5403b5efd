//! What the proxy does for agents: their offers, tickets and reports, and the images that get no index.

use reqwest::Method;
use rig::{Answer, Client, Image, Layer, Lazy, Origin};
use serde_json::{Value, json};

use crate::{MIB, start};

fn report(node: &Client, body: &Value) -> Answer {
    Answer::to(node.request(Method::PUT, "/v2/_node").body(body.to_string()))
}

#[test]
fn an_agent_is_offered_zstd_layers_with_no_setting_and_no_other_client_gets_an_offer() {
    let layers = [Layer::seeded(1, 2 * MIB).as_zstd(), Layer::seeded(2, 100)];
    let ((origin, proxy), image) = (start(&[]), Image::new(&layers));
    origin.push("app", "v1", &image);
    let agent = Lazy::new(&proxy, "app", Some("key"));
    assert!(agent.index(&image).is_string() && Lazy::new(&proxy, "app", None).index(&image).is_null());
    let offered = agent.offer(&image)["layers"].take();
    let described = [0, 1].map(|nth| (offered[nth]["diff_id"].as_str(), offered[nth]["lazy"]["label"].is_string()));
    assert_eq!(described, [(Some(&*layers[0].diff_id), true), (Some(&*layers[1].diff_id), false)]);
    assert!(Lazy::new(&proxy, "app", None).offer(&image).is_null());
}

#[test]
fn a_ticket_opens_one_blob_of_one_repository_until_it_is_denied() {
    let (origin, image) = (Origin::start(), Image::new(&[1, 2].map(|seed| Layer::seeded(seed, 2 * MIB))));
    ["app", "other"].iter().for_each(|repository| origin.push(repository, "v1", &image));
    let token = "a-token-that-is-long-enough-for-it";
    let config = format!("access = 'clients'\n[[client]]\nname = 'a'\ntoken = '{token}'\nrepositories = ['**']");
    let mut proxy = origin.launch(crate::BINARY, &[]).config(&config).start();
    let agent = Lazy::new(&proxy.with("authorization", &format!("Bearer {token}")), "app", Some("key"));
    agent.index(&image);
    let [own, other] = [0, 1].map(|nth| &image.layers[nth].digest);
    let ticket = agent.offer(&image)["layers"][0]["tickets"][own].as_str().unwrap().to_owned();
    proxy.restart(&[]);
    let get =
        |ticket: &str, path: &str| proxy.with("soci-proxy-node", "key").with("soci-proxy-ticket", ticket).get(path);
    assert_eq!(get(&ticket, &format!("/v2/app/blobs/{own}")).expect(200).body, image.layers[0].bytes);
    get(&format!("9{ticket}"), &format!("/v2/app/blobs/{own}")).expect(401);
    for path in [format!("/v2/app/blobs/{other}"), format!("/v2/other/blobs/{own}"), "/v2/app/manifests/v1".into()] {
        get(&ticket, &path).expect(401);
    }
    proxy.admin.post("/api/v1/deny", &json!({ "digest": own })).expect(200);
    assert!(!get(&ticket, &format!("/v2/app/blobs/{own}")).expect(403).header("soci-proxy-denied").is_empty());
}

#[test]
fn the_program_is_served_only_for_its_own_architecture() {
    let (_origin, proxy) = start(&[]);
    let served = proxy.get(&format!("/v2/_agent/{}", std::env::consts::ARCH)).expect(200).body;
    assert!(served == std::fs::read(crate::BINARY).unwrap());
    assert!(proxy.get("/v2/_agent/other").expect(404).text().contains("--agent-url"));
}

#[test]
fn a_report_that_is_malformed_too_large_or_from_elsewhere_is_refused() {
    let (_origin, proxy) = start(&[]);
    let with_findings = |count: usize| json!({ "name": "a", "findings": vec!["code"; count] });
    let node = proxy.with("soci-proxy-node", "key");
    report(&node, &with_findings(32)).expect(204);
    for (client, body) in [(&node, with_findings(33)), (&node, json!({ "layers": "a" })), (&proxy, with_findings(1))] {
        report(client, &body).expect(400);
    }
    let (_origin, guarded) = start(&["--allow-from", "10.0.0.0/8"]);
    report(&guarded.with("soci-proxy-node", "key"), &with_findings(1)).expect(403);
}

#[test]
fn images_that_lead_to_the_proxy_get_no_index_unless_a_rule_says_so() {
    let (origin, image) = (Origin::start(), Image::new(&[Layer::seeded(1, 2 * MIB)]));
    let proxy = origin.launch(crate::BINARY, &[]).config("[[rule]]\nrepositories = ['*/mine/*']\nindex = true").start();
    for (repository, is_lazy) in
        [("eks/kube-proxy", false), ("mirror/calico/node", false), ("kube-proxy/app", true), ("mine/pause", true)]
    {
        origin.push(repository, "v1", &image);
        for key in [None, Some("key")] {
            assert_eq!(Lazy::new(&proxy, repository, key).index(&image).is_string(), is_lazy, "{repository}");
        }
    }
}

#[test]
fn a_check_is_told_why_an_image_has_no_index() {
    let ((origin, proxy), small) = (start(&[]), Image::new(&[Layer::seeded(1, 100)]));
    origin.push("app", "v1", &small);
    let path = format!("/v2/app/referrers/{}?artifactType={}", small.manifest.digest, rig::media_type::SOCI_INDEX);
    let agent = proxy.with("soci-proxy-node", "key").with("soci-proxy-intent", "check");
    let obstacle = || agent.get(&path).expect(200).json()["soci-proxy.obstacle"].to_string();
    assert!(obstacle().contains("smaller than min_layer_size"), "{}", obstacle());
    proxy.admin.post("/api/v1/stop-lazy", &json!({})).expect(200);
    assert!(obstacle().contains("resume-lazy"), "{}", obstacle());
}

#[test]
fn the_list_of_nodes_names_unfinished_images_and_gives_no_all_clear_while_the_proxy_is_new() {
    let (_origin, proxy) = start(&[]);
    let (node, listed) = (proxy.with("soci-proxy-node", "key"), || rig::output(&mut proxy.command("nodes")));
    report(&node, &json!({ "name": "a", "unfinished": ["a.b/app:v1"] })).expect(204);
    assert!(listed().contains("a.b/app:v1") && listed().contains("keep 1 of these nodes"), "{}", listed());
    report(&node, &json!({ "name": "a", "unfinished": vec!["a.b/app"; 33] })).expect(400);
    report(&node, &json!({ "name": "a" })).expect(204);
    assert!(listed().contains("has just started") && !listed().contains("a.b/app"), "{}", listed());
}
