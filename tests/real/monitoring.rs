//! A real Prometheus scrapes the proxy, and judges the dashboard and the alert rules.

use std::{collections::BTreeSet, fs};

use rig::{Client, Daemon, Fault, Image, Layer, Lazy, Network, Node, Origin, S3, eventually, installed, output};
use serde_json::Value;

use crate::launch;

#[test]
fn the_dashboard_and_the_alerts_use_only_series_that_prometheus_has_scraped() {
    let (network, origin, image) = (Network::enter(), Origin::start(), Image::new(&[Layer::seeded(1, 2 << 20)]));
    let (s3, folder) = (S3::start(&network), rig::scratch());
    let proxy = s3.replica(launch(&origin, &[])).start();
    origin.push("app", "v1", &image);
    let lazy = Lazy::new(&proxy, "app", None);
    lazy.index(&image);
    lazy.mount(&image.layers[0]).read(0..1 << 20);
    origin.inject(|_| Some(Fault::Throttle(60)));
    proxy.get("/v2/app/manifests/other").expect(503);

    let _node = Node::configured(&network, crate::BINARY, &["--agent-listen", ":5003"]);

    let [rules, dashboard] =
        ["alerts.yaml", "dashboard.json"].map(|name| crate::deployed(&format!("monitoring/{name}")));
    output(Daemon::command(installed("bin/promtool")).args(["check", "rules"]).arg(&rules));
    let config = format!(
        "rule_files: [{rules:?}]\nscrape_configs: [{{ job_name: soci-proxy, scrape_interval: 1s, static_configs: [{{ targets: ['{}', '10.77.1.2:5003'] }}] }}]",
        &proxy.admin.base()["http://".len()..]
    );
    fs::write(folder.path().join("prometheus.yml"), config).unwrap();
    let mut command = Daemon::command(installed("bin/prometheus"));
    let mut daemon =
        Daemon::start("Prometheus", command.current_dir(&folder).arg("--web.listen-address=127.0.0.1:9090"));
    daemon.until("it is ready", |daemon| daemon.log().contains("ready to receive").then_some(()));
    let query = |expression: &str| {
        let encoded: String = form_urlencoded::byte_serialize(expression.as_bytes()).collect();
        Client::new("127.0.0.1:9090").get(&format!("/api/v1/query?query={encoded}")).expect(200).json()["data"]["result"].take()
    };
    eventually("it has scraped", || {
        (query("soci_proxy_upstream_rate_limit_remaining")[0]["value"][1] == "7").then_some(())
    });
    eventually("the agent misses its proxy", || {
        query("soci_proxy_agent_finding and on() soci_proxy_agent_healthy == 0")[0].is_object().then_some(())
    });

    rig::within(2, "the start is over", || {
        query("soci_proxy_start_duration_seconds_count")[0].is_object().then_some(())
    });

    let [rules, dashboard] = [rules, dashboard].map(|path| fs::read_to_string(path).unwrap());
    let words =
        [&rules, &dashboard].into_iter().flat_map(|text| text.split(|c: char| !c.is_ascii_lowercase() && c != '_'));
    let names = BTreeSet::from_iter(words.filter(|word| word.starts_with("soci_proxy_")));
    let missing = Vec::from_iter(names.iter().filter(|name| query(name)[0].is_null()));
    assert!(names.len() > 15 && missing.is_empty(), "{missing:?} of {names:?}");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    for target in dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap())
    {
        let expression = target["expr"].as_str().unwrap().replace("$__rate_interval", "1m");
        eventually(&format!("{expression} has a series"), || query(&expression)[0].is_object().then_some(()));
    }
}
