//! Jobs go on through all that can happen to the proxy, the agent and their node, with the chart's defaults.
//!
//! The proxy runs on `host`, behind a cluster IP. A job that keeps reading has a minute before its pull is finished.

use rig::{Image, Layer, Machine, Network, within};
use serde_json::{Value, json};

use crate::site::{PROGRAM, PROXY, REGISTRY, SMALL_SPANS, Site, agent_metric, has_image, job, property, with_proxy_on};

const AGENT: &str = "soci-proxy-agent";

#[test]
fn jobs_go_on_and_images_stay_whatever_fails() {
    let (site, [mut host, mut node]) = Site::start(false, |network, [_, node]| put_behind_a_proxy(network, node));
    let mut values = with_proxy_on(&host);
    (values["config"], values["service"]) = (SMALL_SPANS.into(), json!({ "clusterIP": PROXY }));
    site.helm("install", &values);
    site.await_proxy();
    [&host, &node].iter().for_each(|node| site.await_label(node, "health", "ok"));

    let first = site.start_job("first", &node, 1);
    the_agent_is_killed(&site, &node, &first);
    the_proxy_is_down(&site, &node, &first);
    an_upgrade_brings_another_certificate(&site, &node, &first, values);
    the_finished_image_needs_no_agent(&site, &node, &first);
    the_disk_fills_under_an_imported_image(&site, &node);
    the_power_fails_after_the_tag_has_moved(&site, &mut host, &mut node);
}

/// Only the company's proxy knows the name of the API server, and only the kubelet's unit knows that proxy.
fn put_behind_a_proxy(network: &Network, node: &Machine) {
    let (server, kubeconfig) = (format!("{}:6443", Network::HOST), "/etc/kubernetes/kubelet.conf");
    node.write(kubeconfig, &std::fs::read_to_string(node.path(kubeconfig)).unwrap().replace(&server, "api.test:6443"));
    let drop_in = format!("[Service]\nEnvironment=HTTPS_PROXY={}\n", rig::serve_tunnel(network, server));
    node.write("/etc/systemd/system/kubelet.service.d/proxy.conf", &drop_in);
}

fn kill_agent(node: &Machine) {
    let before = property(node, AGENT, "MainPID");
    node.run(&format!("systemctl kill --signal KILL {AGENT}"));
    within(1, "another agent runs", || {
        let is_ready = node.run(&format!("systemctl is-active {AGENT}; true")) == "active";
        (is_ready && property(node, AGENT, "MainPID") != before).then_some(())
    });
}

fn the_agent_is_killed(site: &Site, node: &Machine, running: &Value) {
    assert_eq!(node.fuse_mounts(), 2);
    kill_agent(node);
    site.await_reads("first", running);
}

fn the_proxy_is_down(site: &Site, node: &Machine, running: &Value) {
    assert_eq!(agent_metric(node, "fetched_bytes_total{source=\"registry\"}"), 0);
    site.cluster.kubectl("scale statefulset/soci-proxy --replicas 0");
    site.cluster.kubectl("wait pod/soci-proxy-0 --for delete --timeout 120s");
    site.await_reads("first", running);
    assert!(agent_metric(node, "fetched_bytes_total{source=\"registry\"}") > 0);
    site.start_job("whole", node, 2);
    assert!(site.await_event("whole", "PulledInFull").contains("The proxy could not be used"));
    site.delete("whole");
    site.cluster.kubectl("scale statefulset/soci-proxy --replicas 1");
    site.await_proxy();
    site.await_label(node, "health", "ok");
}

/// The upgrade brings another program too.
fn an_upgrade_brings_another_certificate(site: &Site, node: &Machine, first: &Value, mut values: Value) {
    site.release("next");
    let (second, daemons) =
        (site.start_job("second", node, 3), || ["containerd", "kubelet"].map(|unit| property(node, unit, "MainPID")));
    let reloads = || node.run("journalctl --quiet _PID=1 | grep -c Reloading");
    let (before, reloaded) = (daemons(), reloads());
    assert!(node.unfinished_layers() > 0);
    (values["tls"], values["image"]) = (json!({ "secret": "tls" }), json!({ "tag": "next" }));
    site.helm("upgrade", &values);
    site.await_proxy();
    site.cluster.kubectl("rollout status daemonset/soci-proxy-node --timeout 300s");
    site.await_label(node, "health", "ok");
    let program = format!("/proc/{}/exe", property(node, AGENT, "MainPID"));
    let found = node.run(&format!("tail -c 4 {program}; cat /etc/soci-proxy/certs/ca.crt"));
    assert_eq!(found, format!("next{}", site.authority.pem().trim()));
    assert_eq!(reloads(), reloaded);
    site.await_reads("first", first);
    site.await_reads("second", &second);
    assert_eq!(daemons(), before);
    site.delete("second");
}

fn the_finished_image_needs_no_agent(site: &Site, node: &Machine, first: &Value) {
    within(3, "every pull has been finished unasked", || (node.unfinished_layers() == 0).then_some(()));
    kill_agent(node);
    site.await_reads("first", first);
    site.run("later", node, "team/job:first");
    node.run(&format!("systemctl kill --signal STOP {AGENT}"));
    assert_eq!(site.exec("later", "timeout --signal KILL 60 find / -xdev -path '/data/*' -size +1 | wc -l"), "600");
    node.run(&format!("systemctl kill --signal CONT {AGENT}"));
    site.await_reads("first", first);
    site.delete("first later");
    within(1, "the mounts end with their last container", || (node.fuse_mounts() == 0).then_some(()));
}

fn the_disk_fills_under_an_imported_image(site: &Site, node: &Machine) {
    let running = site.start_job("base", node, 4);
    let built = Image::new(&[job(4), vec![Layer::seeded(9, 1000)]].concat());
    std::fs::write(node.path("/run/built.tar"), built.exported(&format!("{REGISTRY}/team/built:v1"))).unwrap();
    node.run("ctr -n k8s.io images import --local --discard-unpacked-layers --snapshotter soci-proxy /run/built.tar");
    assert_eq!(node.fuse_mounts(), 1);
    // From 85% on the kubelet would remove the image, as it does on any node.
    let used: u64 = node.run("df --block-size 1 --output=used /var/lib | tail -1").parse().unwrap();
    node.run(&format!("fallocate --length {} /var/lib/ballast", Machine::DISK / 100 * 81 - used));
    site.await_reads("base", &running);
    site.delete("base");
    node.run(&format!("{PROGRAM} agent --finish"));
    assert!(has_image(node, "team/built:v1"));
    site.create("built", node, "team/built:v1", |spec| spec["containers"][0]["imagePullPolicy"] = "Never".into());
    site.await_container("built", &Value::Null);
    site.assert_reads("built", 9, 1000);
    node.run("rm /var/lib/ballast");
}

fn the_power_fails_after_the_tag_has_moved(site: &Site, host: &mut Machine, node: &mut Machine) {
    let (before, built) = (site.start_job("moving", node, 5), site.container("built"));
    site.registry.push("team/job", "moving", &Image::new(&job(6)));
    // EKS writes this afresh at each boot.
    let journal: Value = node.run("cat /etc/soci-proxy/node-config.json").parse().unwrap();
    node.write("/etc/containerd/config.toml", journal["/etc/containerd/config.toml"]["original"].as_str().unwrap());
    assert!(node.unfinished_layers() > 0);
    node.cut_power();
    host.cut_power();

    // The proxy stays down, so the unfinished image goes on from the registry once that answers, and the finished one needs nothing.
    site.registry.daemon.freeze(true);
    node.switch_on();
    let after = site.await_container("moving", &before);
    assert_eq!(after["imageID"], before["imageID"]);
    assert!(site.await_event("moving", "ReadsStalled").contains("neither the proxy nor the registry"));
    site.registry.daemon.freeze(false);
    site.await_reads("moving", &after);
    site.await_container("built", &built);
    site.assert_reads("built", 9, 1000);
    node.run(&format!("{PROGRAM} agent --finish"));
    let [base, own] = [0, 1].map(|nth| job(5)[nth].bytes.len() as u64);
    assert!(node.bytes_received() < own + base / 2, "the finished base layer was fetched again");
    site.await_reads("moving", &after);
    assert_eq!(agent_metric(node, "failed_reads_total") + agent_metric(node, "layers_total{event=\"wrong\"}"), 0);
}
