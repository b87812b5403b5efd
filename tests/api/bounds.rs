//! What a flood of nodes' reports costs, and whom.

use std::{net::IpAddr, time::Duration};

use reqwest::Method;
use rig::{Answer, Client, Origin, Proxy, StandIn};
use serde_json::json;

use crate::{BINARY, start};

fn from(proxy: &Proxy, host: u8) -> Client {
    Client::build(proxy.base().into(), |client| client.local_address(IpAddr::from([127, 0, 0, host])))
}

fn report(client: &Client, key: usize, body: &str) -> u16 {
    let request = client.request(Method::PUT, "/v2/_node").header("soci-proxy-node", key);
    Answer::to(request.body(body.to_owned())).status
}

#[test]
fn reports_keep_to_their_memory_and_a_flood_displaces_only_itself() {
    let (_origin, proxy) = start(&[]);
    let (node, flood, text) = (from(&proxy, 2), from(&proxy, 3), "x".repeat(253));
    assert_eq!(report(&node, 0, &json!({ "name": "gpu", "layers": 1 }).to_string()), 204);
    let status = json!({ "name": text, "version": text, "health": text, "findings": vec![&text; 32] });
    let (largest, before) = (status.to_string(), proxy.daemon.memory("RssAnon"));

    (1..10_000).for_each(|key| assert_eq!(report(&flood, key, &largest), 204));
    let grown = proxy.daemon.memory("RssAnon") - before;
    assert!(grown < 48.0, "{grown} MiB");
    let listed = proxy.admin.get("/api/v1/nodes?search=gpu").expect(200).json();
    assert_eq!([&listed["total"], &listed["nodes"][0]["layers"]], [1, 1]);
}

#[test]
fn an_address_that_has_used_up_its_writes_leaves_others_theirs() {
    let (origin, bucket) = (Origin::start(), StandIn::start([Duration::ZERO; 2]));
    let replica = bucket.replica(origin.launch(BINARY, &[])).start();
    let (flood, body) = (from(&replica, 2), json!({ "name": "gpu" }).to_string());
    std::thread::scope(|scope| {
        for thread in 1..=8 {
            let (flood, body) = (&flood, &body);
            scope.spawn(move || (thread * 10_000..).take(10_000).find(|&key| report(flood, key, body) == 503).unwrap());
        }
    });
    for host in 3..60 {
        assert_eq!(report(&from(&replica, host), host.into(), &body), 204);
    }
}
