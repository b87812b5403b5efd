//! A cluster that the released version has set up is upgraded in place, and then uninstalled.

use std::{collections::BTreeMap, fs};

use rig::{Image, Layer, Machine, S3, archive, aws_variables, noise, within};
use serde_json::{Value, json};

use crate::site::{STATE, Site, app, has_image, pause, property, tiny};

const CONTAINERD: &str = "/etc/containerd/config.toml";
const JOURNAL: &str = "/etc/soci-proxy/node-config.json";
/// With the reader's pauses they last for five minutes. Each is a span, so each read goes to the proxy.
const FILES: u64 = 1200;

#[test]
fn an_upgrade_fails_no_read_and_an_uninstall_leaves_the_same_pods_able_to_start() {
    let (site, [fresh, mut released]) = Site::start(|[_, released]| released.install_snapshotter());
    let originals = [&fresh, &released].map(settings);
    let s3 = S3::start(&site.network);
    let variables = aws_variables(&format!("http://{}", s3.address))
        .into_iter()
        .map(|(name, value)| json!({ "name": name, "value": value }));
    let mut values = json!({
        "replicas": 3, "bucket": S3::BUCKET, "env": Vec::from_iter(variables),
        "config": "min_layer_size = '2MiB'\n[[rule]]\nrepositories = ['*/team/reader']\nspan_size = '64KiB'\nmin_layer_size = '90MiB'",
    });
    site.helm("install", &values);
    site.await_proxy();
    set_up_as_released(&site, &released);
    site.release("next");

    start_reader(&site, &released);

    values["nodes"] = json!({ "enabled": true });
    values["image"] = json!({ "tag": "next" });
    the_upgrade_restarts_nothing_under_the_reader(&site, &fresh, &released, &values);

    a_node_that_cannot_be_set_up_stays_as_it_was(&site, &fresh, &originals[0]);
    a_reboot_completes_the_upgrade(&site, &mut released);
    a_mended_node_is_set_up_and_leaving_the_selector_undoes_that(&site, &fresh, &released, values, &originals[0]);
    the_uninstall_waits_for_lazy_containers(&site, &released, &originals[1]);
}

/// Every file that a setup may touch.
fn settings(node: &Machine) -> String {
    node.run("find /etc/containerd /etc/soci* /etc/systemd/system /opt /var/lib/kubelet/config.yaml -type f 2>/dev/null | sort | xargs sha256sum")
}

/// The fixture is the journal that the first release left on such a node, which holds every file that it wrote.
fn set_up_as_released(site: &Site, node: &Machine) {
    // The background fetch is turned off, or the image would be local before the upgrade is over.
    let journal = include_str!("../fixtures/0.1.0/node/node-config.json")
        .replace("disable = false", "disable = true")
        .replace("\"CA\"", &json!(site.authority.pem()).to_string());
    for (path, change) in serde_json::from_str::<BTreeMap<String, Value>>(&journal).unwrap() {
        assert_eq!(fs::read_to_string(node.path(&path)).ok().as_deref(), change["original"].as_str(), "{path}");
        node.write(&path, change["written"].as_str().unwrap());
    }
    node.write(JOURNAL, &journal);
    node.run("systemctl daemon-reload && systemctl restart soci-snapshotter containerd kubelet");
    node.run(
        "ctr --namespace k8s.io images import --local --discard-unpacked-layers --snapshotter soci /var/lib/pause.tar",
    );
}

fn start_reader(site: &Site, node: &Machine) {
    let files = Vec::from_iter(
        (0..FILES)
            .map(|seed| noise(seed, 80 << 10))
            .map(|bytes| (format!("data/{}", &rig::digest(&bytes)[7..]), bytes)),
    );
    let data = Layer::gzip(&archive(&Vec::from_iter(files.iter().map(|(name, bytes)| (&**name, &bytes[..])))));
    site.registry.push("team/reader", "v1", &Image::new(&[app().swap_remove(0), data, pause()]));
    let command = json!(["python3", "-c", include_str!("time_reads.py")]);
    site.create("reader", node, "team/reader:v1", |spec| spec["containers"][0]["command"] = command);
    site.await_container("reader", &Value::Null);
    within(2, "it reads", || (site.cluster.kubectl("logs reader").lines().count() > 3).then_some(()));
    assert_eq!(node.fuse_mounts(), 1);
}

fn the_upgrade_restarts_nothing_under_the_reader(site: &Site, fresh: &Machine, released: &Machine, values: &Value) {
    let daemons = |node| ["soci-snapshotter", "containerd", "kubelet"].map(|unit| property(node, unit, "MainPID"));
    fresh.run(&format!("echo '[unfinished' >>{CONTAINERD}"));
    let (before, reader, broken) = ([fresh, released].map(daemons), site.container("reader"), settings(fresh));
    let (received, skipped) = (released.bytes_received(), site.cluster.kubectl("logs reader").lines().count());
    site.helm("upgrade", values);
    site.await_proxy();
    site.exec("reader", "touch /stop");
    let log = within(1, "the reader stops", || {
        Some(site.cluster.kubectl("logs reader")).filter(|log| log.ends_with("stopped"))
    });
    let times = Vec::from_iter(log.lines().skip(skipped).filter_map(|line| line.parse::<f64>().ok()));
    let longest = times.iter().copied().fold(0.0, f64::max);
    println!("the longest of {} reads during the upgrade took {longest} s", times.len());
    assert!(!times.is_empty() && released.bytes_received() - received > times.len() as u64 * (32 << 10), "{times:?}");

    site.await_label(released, "setup", "restart-due");
    site.await_label(released, "health", "restart-due");
    assert!(!released.path("/opt/soci-proxy/soci-snapshotter-grpc").exists(), "its own snapshotter is new enough");
    site.await_label(fresh, "setup", "unreadable-config");
    assert_eq!(([fresh, released].map(daemons), site.container("reader"), settings(fresh)), (before, reader, broken));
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
    try_again(site, node, "failed");
    assert_eq!(settings(node), original);
    let states =
        "systemctl show --value --property ActiveState containerd kubelet soci-snapshotter soci-proxy-agent | xargs";
    within(1, "it runs as before", || (node.run(states) == "active active inactive inactive").then_some(()));
    assert_eq!(node.run("find /run -maxdepth 1 -name 'starting-*'"), "", "containerd was stopped while it started");
    fs::remove_file(node.path(refusal)).unwrap();
}

fn a_reboot_completes_the_upgrade(site: &Site, node: &mut Machine) {
    let before = site.container("reader");
    node.reboot();
    site.await_container("reader", &before);
    assert_eq!(node.fuse_mounts(), 1);
    site.await_label(node, "setup", "ready");
    site.await_label(node, "health", "ok");
}

fn a_mended_node_is_set_up_and_leaving_the_selector_undoes_that(
    site: &Site,
    node: &Machine,
    other: &Machine,
    mut values: Value,
    original: &str,
) {
    try_again(site, node, "ready");
    // It is not lazy, so it may run on through the removal, although its layers are in the snapshotter's folder.
    site.registry.push("team/kube-proxy", "v1", &tiny(1));
    let staying = site.run("staying", node, "team/kube-proxy:v1");
    site.registry.push("team/gone", "v1", &tiny(2));
    site.run("gone", node, "team/gone:v1");
    site.delete("gone");

    values["nodes"]["selector"] = json!({ "kubernetes.io/hostname": other.name });
    site.helm("upgrade", &values);
    await_undone(site, node, original);
    assert_eq!(site.container("staying")["containerID"], staying["containerID"]);
    assert_eq!(
        node.run(&format!("ls {STATE}; cat {STATE}/*/*/*/fs/seeded/1 | wc -c")),
        format!("soci-proxy-retired\n{}", 3 << 20)
    );
    assert!(!has_image(node, "team/gone:v1"));
    site.delete("staying");
    site.create("staying", node, "team/kube-proxy:v1", |spec| {
        spec["containers"][0]["imagePullPolicy"] = "Never".into()
    });
    site.await_container("staying", &Value::Null);
    node.run("systemd-tmpfiles --boot --remove /etc/tmpfiles.d/soci-proxy-retired.conf");
    assert_eq!(node.run(&format!("ls {STATE}; ls /etc/tmpfiles.d")), "");
}

fn the_uninstall_waits_for_lazy_containers(site: &Site, node: &Machine, original: &str) {
    let (reader, snapshotter) = (site.container("reader"), property(node, "soci-snapshotter", "MainPID"));
    rig::output(site.cluster.client("helm").args(["uninstall", "soci-proxy"]));
    site.await_label(node, "setup", "removal-pending");
    assert_eq!(
        (&site.container("reader")["containerID"], property(node, "soci-snapshotter", "MainPID")),
        (&reader["containerID"], snapshotter)
    );

    site.delete("reader");
    await_undone(site, node, original);
    assert_eq!((node.fuse_mounts(), &*node.run(&format!("find {STATE} -type f 2>/dev/null | wc -l"))), (0, "0"));
    site.run("reader", node, "team/reader:v1");
    assert_eq!(site.exec("reader", "ls /data | wc -l"), FILES.to_string());
}

fn await_undone(site: &Site, node: &Machine, original: &str) {
    site.await_label(node, "setup", "");
    assert_eq!((&*site.label(node, "health"), &*settings(node)), ("", original));
}
