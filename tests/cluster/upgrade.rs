//! The released chart, with its plain HTTP and a node that has the stock snapshotter, is upgraded in place and then uninstalled.

use std::{collections::BTreeMap, fs};

use rig::{Machine, S3, aws_variables, within};
use serde_json::{Value, json};

use crate::site::{BINARY, DATA_FOLDER, PROXY, REGISTRY, SMALL_SPANS, Site, property, tiny};

const CONTAINERD: &str = "/etc/containerd/config.toml";
const JOURNAL: &str = "/etc/soci-proxy/node-config.json";

#[test]
fn an_upgrade_fails_no_read_and_an_uninstall_leaves_the_same_pods_able_to_start() {
    let (site, [fresh, released]) = Site::start(false, |_, [_, released]| released.install_snapshotter());
    let originals = [&fresh, &released].map(settings);
    let s3 = S3::start(&site.network);
    let variables = aws_variables(&format!("http://{}", s3.address))
        .into_iter()
        .map(|(name, value)| json!({ "name": name, "value": value }));
    let mut values = json!({
        "service": { "clusterIP": PROXY }, "replicas": 3, "bucket": S3::BUCKET, "env": Vec::from_iter(variables),
        "config": format!("min_layer_size = '2MiB'\n{SMALL_SPANS}"),
    });
    // That chart names this tag, and asked for two cores.
    site.release("0.1.0");
    let mut install = site.helm_with("tests/fixtures/c965710/chart.tgz", "install", "soci-proxy", &values);
    rig::output(install.args(["--set", "resources.requests.cpu=100m,resources.requests.memory=1Gi"]));
    site.await_proxy();
    set_up_as_released(&released);
    site.release("next");

    values["nodes"] = json!({ "enabled": true, "undoAfter": "10s" });
    values["image"] = json!({ "tag": "next" });
    the_upgrade_leaves_the_stock_snapshotter_alone(&site, &fresh, &released, &values);
    a_node_that_cannot_be_set_up_stays_as_it_was(&site, &fresh, &originals[0]);
    the_changelogs_step_moves_a_node_to_the_agent(&site, &released);
    a_mended_node_is_set_up_and_leaving_the_selector_undoes_that(&site, &fresh, &released, values, &originals[0]);
    the_uninstall_needs_no_drain(&site, &released, &originals[1]);
}

/// Every file that a setup may touch.
fn settings(node: &Machine) -> String {
    node.run("find /etc/containerd /etc/soci* /etc/systemd/system /opt /var/lib/kubelet/config.yaml -type f 2>/dev/null | sort | xargs sha256sum")
}

/// The fixture is the journal that the first release left on such a node, which holds every file that it wrote.
fn set_up_as_released(node: &Machine) {
    // The background fetch is turned off, or the image would be local before the upgrade is over.
    let journal = include_str!("../fixtures/0.1.0/node/node-config.json").replace("disable = false", "disable = true");
    for (path, change) in serde_json::from_str::<BTreeMap<String, Value>>(&journal).unwrap() {
        assert_eq!(fs::read_to_string(node.path(&path)).ok().as_deref(), change["original"].as_str(), "{path}");
        node.write(&path, change["written"].as_str().unwrap());
    }
    node.write(JOURNAL, &journal);
    node.run("systemctl daemon-reload && systemctl restart soci-snapshotter containerd");
    node.run(
        "ctr --namespace k8s.io images import --local --discard-unpacked-layers --snapshotter soci /var/lib/pause.tar",
    );
    // The kubelet comes last, so that it does not list the brief mount of that import.
    node.run("systemctl restart kubelet");
}

fn the_upgrade_leaves_the_stock_snapshotter_alone(site: &Site, fresh: &Machine, released: &Machine, values: &Value) {
    let daemons = |node| ["soci-snapshotter", "containerd", "kubelet"].map(|unit| property(node, unit, "MainPID"));
    fresh.run(&format!("echo '[unfinished' >>{CONTAINERD}"));
    let (reader, nodes) = (site.start_job("reader", released, 1), [fresh, released]);
    let before = (nodes.map(daemons), nodes.map(settings));
    assert_eq!(released.fuse_mounts(), 2);
    site.helm("upgrade", values);
    site.await_proxy();
    site.await_label(released, "setup", "stock-snapshotter");
    site.await_label(fresh, "setup", "unreadable-config");
    site.await_reads("reader", &reader);
    site.await_unfinished(released, "team/job:reader");
    site.start_job("later", released, 7);
    assert_eq!(released.fuse_mounts(), 3);
    site.delete("later");
    println!("the longest read during the upgrade took {} s", site.job("reader").longest(0));
    assert_eq!((nodes.map(daemons), nodes.map(settings)), before);
}

fn the_changelogs_step_moves_a_node_to_the_agent(site: &Site, node: &Machine) {
    site.delete("reader");
    node.install_proxy(BINARY.as_ref());
    node.run("mv /usr/bin/soci-proxy /var/lib && /var/lib/soci-proxy node-config --remove --fail-if-pending && rm /var/lib/soci-proxy");
    site.await_label(node, "setup", "ready");
    site.await_label(node, "health", "ok");
}

/// The DaemonSet's next pod looks at the node at once.
fn try_again(site: &Site, node: &Machine, expected: &str) {
    site.delete(&format!(
        "--selector app.kubernetes.io/name=soci-proxy-node --field-selector spec.nodeName={}",
        node.name
    ));
    site.await_label(node, "setup", expected);
}

fn a_node_that_cannot_be_set_up_stays_as_it_was(site: &Site, node: &Machine, original: &str) {
    node.run(&format!("sed -i '$d; s/^discard_unpacked_layers.*/&\\nsnapshotter = \"zfs\"/' {CONTAINERD}"));
    try_again(site, node, "unknown-runtime");
    node.run(&format!("sed -i /zfs/d {CONTAINERD}"));
    assert_eq!(settings(node), original);

    let refusal = "/run/systemd/system/containerd.service.d/refuse.conf";
    // containerd refuses our settings, and systemd keeps trying it. Once the files are back, a start takes three
    // seconds, and leaves a file behind if it is interrupted.
    let mark = "/run/starting-${INVOCATION_ID}";
    node.write(
        refusal,
        &format!(
            "[Unit]\nStartLimitIntervalSec=0\n[Service]\nRestartSec=20ms\n\
             ExecStartPre=/bin/sh -c '! grep -q soci {CONTAINERD} && touch {mark}'\n\
             ExecStartPost=/bin/sh -c 'sleep 3 && rm {mark}'\n"
        ),
    );
    node.run("systemctl daemon-reload");
    try_again(site, node, "failed");
    assert_eq!(settings(node), original);
    let states =
        "systemctl show --value --property ActiveState containerd kubelet soci-snapshotter soci-proxy-agent | xargs";
    within(1, "it runs as before", || (node.run(states) == "active active inactive inactive").then_some(()));
    assert_eq!(node.run("find /run -maxdepth 1 -name 'starting-*'"), "", "containerd was stopped while it started");
    fs::remove_file(node.path(refusal)).unwrap();
}

fn a_mended_node_is_set_up_and_leaving_the_selector_undoes_that(
    site: &Site,
    node: &Machine,
    other: &Machine,
    mut values: Value,
    original: &str,
) {
    try_again(site, node, "ready");
    // It is not lazy, so it may run on through the removal, although its layers are in the agent's folder.
    site.registry.push("team/kube-proxy", "v1", &tiny(1));
    let staying = site.run("staying", node, "team/kube-proxy:v1");

    values["nodes"]["selector"] = json!({ "kubernetes.io/hostname": other.name });
    site.helm("upgrade", &values);
    await_undone(site, node, original);
    assert_eq!(site.container("staying")["containerID"], staying["containerID"]);
    assert_eq!(
        node.run(&format!("ls {DATA_FOLDER}; cat {DATA_FOLDER}/*/*/*/fs/seeded/1 | wc -c")),
        format!("soci-proxy-retired\n{}", 3 << 20)
    );
    site.delete("staying");
    run_without_a_pull(site, "staying", node, "team/kube-proxy:v1");
    node.run("systemd-tmpfiles --boot --remove /etc/tmpfiles.d/soci-proxy-retired-soci-proxy.conf");
    assert_eq!(node.run(&format!("ls {DATA_FOLDER}; ls /etc/tmpfiles.d")), "");
}

fn run_without_a_pull(site: &Site, name: &str, node: &Machine, image: &str) -> Value {
    site.create(name, node, image, |spec| spec["containers"][0]["imagePullPolicy"] = "Never".into());
    site.await_container(name, &Value::Null)
}

fn the_uninstall_needs_no_drain(site: &Site, node: &Machine, original: &str) {
    let job = site.start_job("lazy", node, 2);
    assert!(node.unfinished_layers() > 0);
    rig::output(site.cluster.client("helm").args(["uninstall", "soci-proxy"]));
    site.await_label(node, "setup", "removal-pending");
    assert_eq!(site.label(node, "health"), "leaving");
    let detail = &site.cluster.get(&format!("node/{}", node.name))["metadata"]["annotations"]["soci-proxy/setup"];
    assert!(detail.as_str().unwrap().contains("default/lazy"), "{detail}");
    assert!(!node.run(&format!("cat /etc/containerd/certs.d/{REGISTRY}/hosts.toml")).contains("127.0.0.1"));
    site.await_reads("lazy", &job);

    let received = node.bytes_received();
    let plain = run_without_a_pull(site, "plain", node, "team/job:lazy");
    let id = plain["containerID"].as_str().unwrap().trim_start_matches("containerd://");
    assert!(node.run(&format!("grep {id} /proc/1/mounts")).contains("snapshotter.v1.overlayfs"));
    assert!(node.bytes_received() - received < 5 << 20);
    site.await_reads("lazy", &job);

    site.delete("lazy");
    await_undone(site, node, original);
    assert_eq!((site.container("plain")["containerID"].clone(), node.fuse_mounts()), (plain["containerID"].clone(), 0));
    assert_eq!(site.exec("plain", "ls /data | wc -l"), "600");
}

fn await_undone(site: &Site, node: &Machine, original: &str) {
    site.await_label(node, "setup", "");
    assert_eq!((&*site.label(node, "health"), &*settings(node)), ("", original));
    assert!(!site.cluster.get(&format!("node/{}", node.name))["status"].to_string().contains("SociProxy"));
}
