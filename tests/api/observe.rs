//! Metrics, traces, logs, the status page's words, and the switch.

use std::{
    collections::HashMap,
    io::Write,
    net::{TcpListener, TcpStream},
    thread,
};

use rig::{Client, Collector, Image, Launch, Layer, Origin, Proxy, eventually, media_type};
use serde_json::{Value, json};

use crate::{BINARY, MIB, start};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

fn exporting(variables: &[(&str, &str)]) -> (Origin, Proxy, Image) {
    let (origin, image) = (Origin::start(), Image::new(&[Layer::seeded(1, 12 * MIB)]));
    origin.push("app", "v1", &image);
    let launch = Launch::new(BINARY, &["--upstream", &format!("origin.test={}", origin.url())]);
    let proxy = launch.variables(variables.iter().copied()).start();
    (origin, proxy, image)
}

fn start_lazily(client: &Client, image: &Image) {
    let node = client.with("user-agent", "soci-snapshotter/v0.16.1");
    node.get(&format!("/v2/app/manifests/{}", image.manifest.digest)).expect(200);
    assert_eq!(node.soci_indexes("app", &image.manifest.digest).len(), 1);
    node.range(&format!("/v2/app/blobs/{}", image.layers[0].digest), "10-999999").expect(206);
}

fn pull_in_full(client: &Client, image: &Image) {
    client.get(&format!("/v2/app/manifests/{}", image.manifest.digest)).expect(200);
    image.layers.iter().for_each(|layer| drop(client.get(&format!("/v2/app/blobs/{}", layer.digest)).expect(200)));
}

fn page_of(proxy: &Proxy, image: &Image) -> String {
    let path = format!("/image?name=origin.test/app@{}", image.manifest.digest);
    eventually("it is in the catalog", || Some(proxy.admin.get(&path)).filter(|page| page.status == 200))
        .body
        .escape_ascii()
        .to_string()
}

#[test]
fn a_cold_pull_is_one_connected_trace() {
    let collector = Collector::start();
    let (origin, mut proxy, image) =
        exporting(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url), ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json")]);
    start_lazily(&proxy.with("traceparent", &format!("00-{TRACE}-{CALLER}-01")), &image);
    proxy.stop();
    let batches = collector.received("traces").into_iter().map(|body| serde_json::from_slice::<Value>(&body).unwrap());
    let spans =
        batches.flat_map(|batch| batch["resourceSpans"][0]["scopeSpans"][0]["spans"].as_array().unwrap().clone());
    let spans: HashMap<_, _> = spans.map(|span| (span["spanId"].clone(), span)).collect();
    let lineage = |span: &Value| {
        let line =
            Vec::from_iter(std::iter::successors(Some(span.clone()), |span| spans.get(&span["parentSpanId"]).cloned()));
        assert_eq!(
            (&span["traceId"], &line[line.len() - 1]["parentSpanId"]),
            (&json!(TRACE), &json!(CALLER)),
            "{span}"
        );
        Vec::from_iter(line.iter().rev().map(|span| span["name"].as_str().unwrap())).join(" ")
    };
    let lineages = Vec::from_iter(spans.values().map(lineage));
    for wanted in ["manifests upstream.request", "referrers index.build cache.fill upstream.request", "blobs"] {
        assert!(lineages.contains(&wanted.into()), "{lineages:?}");
    }
    assert!(
        origin.requests().iter().all(|seen| seen.header("traceparent").is_some_and(|parent| parent.contains(TRACE)))
    );
    assert!(collector.received("metrics").concat().escape_ascii().to_string().contains("soci_proxy.first_byte"));
}

#[test]
fn the_default_protocol_is_protobuf_and_the_sampler_is_obeyed() {
    let collector = Collector::start();
    let (_origin, mut proxy, image) =
        exporting(&[("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url), ("OTEL_TRACES_SAMPLER", "always_off")]);
    start_lazily(&proxy, &image);
    proxy.stop();
    assert_eq!((collector.received("traces").len(), collector.received("metrics")[0][0]), (0, 0x0a));
}

#[test]
fn a_silent_collector_and_scrapers_that_never_read_hold_up_nothing() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let (_origin, mut proxy, image) = exporting(&[
        ("OTEL_EXPORTER_OTLP_ENDPOINT", &format!("http://{}", silent.local_addr().unwrap())),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "600000"),
        ("OTEL_METRIC_EXPORT_INTERVAL", "10"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "4"),
    ]);
    let mut scrapers = [(); 20].map(|()| TcpStream::connect(&proxy.admin.base()["http://".len()..]).unwrap());
    scrapers
        .iter_mut()
        .for_each(|socket| socket.write_all(&b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n".repeat(50)).unwrap());
    (0..20).for_each(|_| start_lazily(&proxy, &image));
    assert_eq!(proxy.metric(r#"soci_proxy_starts_total{mode="lazy""#), 20.0);
    proxy.stop();
}

#[test]
fn metrics_count_bytes_starts_and_waiting_nodes() {
    let (origin, proxy, image) = exporting(&[]);
    origin.hold_from(2 * MIB);
    thread::scope(|scope| {
        scope.spawn(|| start_lazily(&proxy, &image));
        let is_seen = || {
            ["soci_proxy_waiting_nodes", r#"soci_proxy_builds{state="building""#].map(|name| proxy.metric(name))
                == [1.0; 2]
        };
        eventually("a node waits for a build", || is_seen().then_some(()));
        origin.release();
    });
    pull_in_full(&proxy, &image);
    eventually("the full pull is counted", || (proxy.metric("soci_proxy_starts_total") == 2.0).then_some(()));
    let names = ["sent_bytes", "starts_total", "waiting_nodes", "build_duration_seconds_count"];
    assert_eq!(
        names.map(|name| proxy.metric(&format!("soci_proxy_{name}"))),
        [(image.size() + 999_990) as f64, 2.0, 0.0, 1.0]
    );
    assert_eq!(proxy.metric("soci_proxy_fetched_bytes") as u64, image.size() + image.config.len() as u64);
}

#[test]
fn every_line_of_a_json_log_is_json() {
    let (_origin, proxy) = start(&["--log-format", "json", "--log-level", "debug"]);
    proxy.get("/v2/app/manifests/%22%0A").expect(404);
    let lines = Vec::from_iter(proxy.daemon.log().lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    assert_eq!(lines.last().unwrap()["status"], 404);
}

#[test]
fn the_page_says_why_an_image_is_not_lazy() {
    let (origin, proxy, image) = exporting(&[]);
    pull_in_full(&proxy, &image);
    eventually("it has an index", || {
        page_of(&proxy, &image).contains("Indexed, but nodes pull it in full").then_some(())
    });
    start_lazily(&proxy, &image);
    assert!(page_of(&proxy, &image).contains("Lazy on some nodes only"));

    let zstd = Image::new(&[Layer { media_type: media_type::ZSTD, ..Layer::seeded(2, 12 * MIB) }]);
    origin.push("app", &zstd.manifest.digest, &zstd);
    pull_in_full(&proxy, &zstd);
    assert!(page_of(&proxy, &zstd).contains("set lazy_zstd = true"));
    let asked = origin.requests().len();
    proxy.admin.get(&format!("/image?name=origin.test/other@{}", zstd.manifest.digest)).expect(404);
    proxy.admin.get("/").expect(200);
    assert_eq!(origin.requests().len(), asked);
}

#[test]
fn a_page_opens_to_its_operator_and_to_no_other_site() {
    let (_origin, mut proxy) = start(&[]);
    let elsewhere = |dest| proxy.admin.with("sec-fetch-site", "cross-site").with("sec-fetch-dest", dest);
    assert_eq!(["document", "iframe", "empty"].map(|dest| elsewhere(dest).get("/").status), [200, 403, 403]);
    elsewhere("document").get("/api/v1/images").expect(403);
    proxy.admin.with("host", "rebound.example").get("/").expect(403);
    proxy.restart(&["--admin-token", "sesame"]);
    assert!(proxy.admin.get("/").expect(401).header("www-authenticate").starts_with("Basic"));
    assert_eq!(["any:sesame", "any:wrong"].map(|login| proxy.admin.login(login).get("/").status), [200, 401]);
    proxy.admin.login("any:sesame").post("/api/v1/stop-lazy", &json!({})).expect(401);
}

#[test]
fn the_switch_stops_new_lazy_starts_and_leaves_mounts_working() {
    let (_origin, mut proxy, image) = exporting(&[]);
    start_lazily(&proxy, &image);
    let index = proxy.soci_indexes("app", &image.manifest.digest);
    let variant = proxy.get("/v2/app/manifests/v1-soci").expect(200).body;
    proxy.admin.post("/api/v1/stop-lazy", &json!({})).expect(200);
    proxy.restart(&[]);
    assert!(proxy.soci_indexes("app", &image.manifest.digest).is_empty());
    assert_eq!(proxy.get("/v2/app/manifests/v1-soci").body, image.manifest.bytes);
    proxy.get(&format!("/v2/app/manifests/{}", index[0]["digest"].as_str().unwrap())).expect(200);
    proxy.range(&format!("/v2/app/blobs/{}", image.layers[0].digest), "10-99").expect(206);
    let read = |within| {
        proxy.admin.get(&format!("/api/v1/images?lazy_within={within}")).json()["images"].as_array().unwrap().len()
    };
    assert_eq!(["10m", "0s"].map(read), [1, 0]);
    proxy.admin.post("/api/v1/resume-lazy", &json!({})).expect(200);
    assert_eq!(
        (proxy.soci_indexes("app", &image.manifest.digest), proxy.get("/v2/app/manifests/v1-soci").body),
        (index, variant)
    );
}
