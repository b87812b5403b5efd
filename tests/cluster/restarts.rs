//! Pods come back by themselves after a crash of the snapshotter, a power cut and a reboot.
//!
//! The proxy runs on `host`, behind a cluster IP. `host` has credentials of its own for the registry, as an EKS node
//! has for ECR. `node` has only its pods' pull secrets.

use std::time::Instant;

use rig::{Image, Machine, within};
use serde_json::{Value, json};

use crate::site::{DATA, STATE, Site, agent_metric, app, docker_config, mebibytes_in, property, tiny, with_proxy_on};

const TINY: std::ops::Range<u64> = 11..20;

#[test]
fn pods_start_again_whatever_restarts_and_wherever_the_proxy_is() {
    let (site, [mut host, mut node]) =
        Site::start(|[host, _]| host.write("/root/.docker/config.json", &docker_config()));
    site.registry.push("team/app", "v1", &Image::new(&app()));
    site.registry.push("team/moving", "v1", &tiny(2));
    TINY.for_each(|seed| site.registry.push("team/tiny", &seed.to_string(), &tiny(seed)));
    site.helm("install", &with_proxy_on(&host));
    site.await_proxy();
    [&host, &node].iter().for_each(|node| site.await_label(node, "health", "ok"));

    the_snapshotter_crashes(&site, &node);
    the_power_fails_everywhere(&site, &mut host, &mut node);
    a_node_reboots_while_the_proxy_is_down(&site, &mut node);
}

fn the_snapshotter_crashes(site: &Site, node: &Machine) {
    // Listing a folder needs the snapshotter, since the kernel keeps no listing.
    let reads = json!(["sh", "-ec", "while :; do ls /seeded >/dev/null; sleep 0.5; done"]);
    site.create("app", node, "team/app:v1", |spec| spec["containers"][0]["command"] = reads);
    let (app, idle) = (site.await_container("app", &Value::Null), site.run("idle", node, "team/app:v1"));
    site.exec("idle", "echo precious >/own-file");
    site.assert_reads("app", 1, DATA);
    // Once containerd has collected a snapshot, it refuses every request to remove that snapshot's parent.
    site.registry.push(
        "team/app",
        "old",
        &Image::new(&[crate::site::app(), vec![rig::Layer::seeded(99, 100)]].concat()),
    );
    site.run("old", node, "team/app:old");
    site.delete("old");
    node.run("ctr -n k8s.io images ls | grep $(ctr -n k8s.io images ls | awk '/app:old/ { print $3 }') | cut -d' ' -f1 | xargs ctr -n k8s.io images rm --sync");

    let began = Instant::now();
    node.run("systemctl kill --signal KILL soci-snapshotter");
    site.await_container("app", &app);
    println!("after the snapshotter's crash a pod ran again in {:.0?}", began.elapsed());
    assert_eq!(node.fuse_mounts(), 2);
    within(1, "the spans of the last run are gone", || {
        (!node.path(&format!("{STATE}/soci-proxy-trash")).exists()).then_some(())
    });
    assert_eq!(node.run(&format!("ls {STATE}/soci/spancache | wc -l")), "2");
    site.assert_reads("app", 1, DATA);

    // The container that noticed nothing is neither stopped nor robbed of its files, and the node says so.
    site.await_label(node, "health", "cut-off-containers");
    let detail = &site.cluster.get(&format!("node/{}", node.name))["metadata"]["annotations"]["soci-proxy/health"];
    assert!(detail.as_str().unwrap().contains("default/idle") && agent_metric(node, "healthy") == 0, "{detail}");
    assert_eq!(site.container("idle")["containerID"], idle["containerID"]);
    assert_eq!(node.run(&format!("cat {STATE}/soci-proxy-cut-off/*/*/fs/own-file")), "precious");
    site.delete("idle");
    site.await_label(node, "health", "ok");
    within(1, "its files are gone", || (!node.path(&format!("{STATE}/soci-proxy-cut-off")).exists()).then_some(()));
}

/// So the proxy is late for `node`, and on its own node for `host`.
fn the_power_fails_everywhere(site: &Site, host: &mut Machine, node: &mut Machine) {
    let pods = Vec::from_iter(TINY.map(|seed| format!("tiny-{seed}")).chain(["app".into()]));
    TINY.for_each(|seed| site.create(&format!("tiny-{seed}"), node, &format!("team/tiny:{seed}"), |_| ()));
    let moving = site.run("moving", host, "team/moving:v1");
    let before = Vec::from_iter(pods.iter().map(|pod| site.await_container(pod, &Value::Null)));
    within(1, "the agent counts ten lazy images", || (agent_metric(node, "lazy_images") == 10).then_some(()));
    site.registry.push("team/moving", "v1", &tiny(3));
    // EKS writes these afresh at each boot.
    let journal: Value = host.run("cat /etc/soci-proxy/node-config.json").parse().unwrap();
    for path in ["/etc/containerd/config.toml", "/var/lib/kubelet/config.yaml"] {
        host.write(path, journal[path]["original"].as_str().unwrap());
    }

    let began = Instant::now();
    node.cut_power();
    host.cut_power();
    node.switch_on();
    within(2, "the kubelet runs", || (property(node, "kubelet", "MainPID") > 0).then_some(()));
    let [from, to] = ["InactiveExit", "ActiveEnter"]
        .map(|moment| property(node, "soci-snapshotter", &format!("{moment}TimestampMonotonic")));
    println!("with ten lazy images the snapshotter held the kubelet up for {} ms", (to - from) / 1000);
    assert!(to - from < 10_000_000);
    host.switch_on();

    assert_eq!(
        site.await_container("moving", &moving)["imageID"],
        moving["imageID"],
        "it keeps its image although the tag has moved"
    );
    assert_eq!((host.fuse_mounts(), agent_metric(host, "images_total{action=\"restored\"}")), (1, 1));
    pods.iter().zip(&before).for_each(|(pod, before)| drop(site.await_container(pod, before)));
    println!("after the power cut all pods ran again in {:.0?}", began.elapsed());
    assert_eq!((node.fuse_mounts(), property(node, "kubelet", "NRestarts")), (11, 0));
    site.assert_reads("app", 1, DATA);
    site.delete(&pods[..9].join(" "));
}

fn a_node_reboots_while_the_proxy_is_down(site: &Site, node: &mut Machine) {
    site.cluster.kubectl("scale statefulset/soci-proxy --replicas 0");
    site.cluster.kubectl("wait pod/soci-proxy-0 --for delete --timeout 120s");
    let (before, began) = (site.container("app"), Instant::now());
    node.reboot();
    site.await_container("app", &before);
    println!("with the proxy down a pod ran again in {:.0?}", began.elapsed());
    site.assert_reads("app", 1, DATA);
    assert_eq!(node.fuse_mounts(), 0);
    site.await_label(node, "health", "unreachable");
    within(1, "nothing is left of the lazy images", || {
        (mebibytes_in(node, STATE) - mebibytes_in(node, &format!("{STATE}/snapshotter")) <= 1).then_some(())
    });
}
