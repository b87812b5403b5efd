//! Private images and secrets reach no web page and no outbound proxy.

use std::time::Duration;

use rig::{Authority, Client, Collector, Daemon, Image, Launch, Layer, Origin, StandIn, eventually, output};

use crate::{BINARY, start};

const TAG: &str = "/v2/app/manifests/v1";

fn behind(gate: &Origin) -> [(&'static str, String); 3] {
    ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"].map(|name| (name, gate.url()))
}

#[test]
fn a_pull_listener_on_loopback_refuses_a_web_pages_host() {
    let (origin, mut proxy) = start(&[]);
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 1000)]));
    for host in
        ["rebound.example", "rebound.example:5000", "localhost.example", "origin.test.example", "127.0.0.1.example"]
    {
        for path in ["/v2/", "/v2/token", TAG, "/v2/origin.test/app/manifests/v1", "/v2/app/tags/list?ns=origin.test"] {
            assert_eq!(proxy.with("host", host).get(path).refusal(), (403, "DENIED".into()), "{host}{path}");
        }
    }
    assert!(origin.requests().is_empty());
    for host in ["LocalHost:5000", "proxy.localhost", "[::1]:5000", "10.0.0.1", "origin.test", "origin.test:5000"] {
        proxy.with("host", host).get(TAG).expect(200);
    }

    proxy.restart(&["--host-names", "Mirror.example,other.example:5000"]);
    for (host, status) in [("mirror.example:80", 200), ("other.example:5000", 200), ("a.mirror.example", 403)] {
        proxy.with("host", host).get(TAG).expect(status);
    }

    let authority = Authority::default();
    let own = authority.issue(&["proxy.test"]);
    proxy.restart(&["--tls-cert", &own.cert, "--tls-key", &own.key]);
    let address: std::net::SocketAddr = proxy.address.parse().unwrap();
    let trusted = reqwest::Certificate::from_pem(authority.pem().as_bytes());
    let url = format!("https://proxy.test:{}", address.port());
    Client::build(url, |http| http.tls_certs_only(trusted).resolve("proxy.test", address)).get(TAG).expect(200);
}

#[test]
fn the_admin_token_never_reaches_an_outbound_proxy() {
    let (gate, (_origin, proxy)) = (Origin::start(), start(&["--admin-token", "hunter2"]));
    for admin in [proxy.admin.base().into(), proxy.admin.base().replace("127.0.0.1", "localhost")] {
        let mut status = Daemon::command(BINARY);
        output(status.args(["status", "--admin", &admin, "--admin-token", "hunter2"]).envs(behind(&gate)));
    }
    assert!(gate.requests().is_empty());
}

#[test]
fn an_upstream_a_bucket_and_a_collector_on_this_host_are_reached_directly() {
    let (gate, origin, collector) = (Origin::start(), Origin::start(), Collector::start());
    let bucket = StandIn::start([Duration::ZERO; 2]);
    origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 1000)]));
    let launch = bucket.replica(origin.launch(BINARY, &[])).variables(behind(&gate));
    let proxy = launch
        .variables([("OTEL_EXPORTER_OTLP_ENDPOINT", &*collector.url), ("OTEL_METRIC_EXPORT_INTERVAL", "100")])
        .start();
    proxy.get(TAG).expect(200);
    eventually("the bucket has the tag", || bucket.list("/_tags/").pop());
    eventually("the collector has metrics", || collector.received("metrics").pop());
    assert!(gate.requests().is_empty());
}

/// The origin plays the outbound proxy, so the other names are never looked up.
#[test]
fn other_hosts_are_reached_through_the_outbound_proxy() {
    let gate = Origin::start();
    gate.push("app", "v1", &Image::new(&[Layer::seeded(1, 1000)]));
    let launch =
        Launch::new(BINARY, &["--upstream", "origin.test=http://registry.invalid", "--bucket", rig::S3::BUCKET]);
    let variables = [
        ("http_proxy", format!("gate:keeper@{}", gate.address())),
        ("NO_PROXY", "*.registry.invalid,s3.invalid:443".into()),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://collector.invalid".into()),
        ("OTEL_METRIC_EXPORT_INTERVAL", "100".into()),
    ];
    let proxy = launch.variables(rig::aws_variables("http://s3.invalid")).variables(variables).start();
    proxy.head("/v2/app/tags/list");
    for host in ["registry.invalid", "s3.invalid", "collector.invalid"] {
        let seen = eventually(host, || gate.requests().into_iter().find(|seen| seen.target.as_deref() == Some(host)));
        assert_eq!(seen.header("proxy-authorization"), Some("Basic Z2F0ZTprZWVwZXI="), "{host}");
    }
}
