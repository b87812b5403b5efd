//! From one `helm install` on nodes that are in use, through lazy pods and their next tag, to a full disk.

use rig::{Image, Layer, Machine, Manifest, media_type, within};
use serde_json::{Value, json};

use crate::site::{
    DATA, DATA_FOLDER, LOGIN, PROGRAM, REGISTRY, Site, app, docker_config, has_image, mebibytes_in, property, tiny,
    with_proxy_on,
};

#[test]
fn one_install_gives_lazy_pods_that_share_layers_and_give_their_disk_back() {
    let (site, [mut host, node]) = Site::start(true, |_, [host, node]| {
        // GKE has this folder.
        host.write("/home/kubernetes/bin/kubelet", "");
        add_runtimes(node);
    });
    let v1 = Image::new(&app());
    site.registry.push("team/app", "v1", &v1);
    a_node_in_use_is_set_up_without_harm(&site, &host, &node);

    let asked = site.registry.requests_from_nodes();
    let running = site.run("app", &node, "team/app:v1");
    assert_eq!(running["imageID"], format!("{REGISTRY}/team/app@{}", v1.manifest.digest));
    assert_eq!((node.fuse_mounts(), site.registry.requests_from_nodes()), (2, asked));

    site.await_unfinished(&node, "team/app:v1");
    an_operator_sees_the_start_through_kubectl(&site, &node);
    pending_pods_are_warmed_with_the_secrets_that_the_proxy_may_read(&site, &node);
    a_pod_with_a_user_namespace_is_lazy_and_its_end_harms_no_other(&site, &node);
    an_image_volume_is_lazy(&site, &node);
    images_that_lead_to_the_proxy_are_never_lazy(&site, &host);
    the_next_tag_brings_only_its_own_layer(&site, &node, &v1);
    runtimes_with_snapshotters_of_their_own_work_as_before(&site, &node);
    the_kubelet_sees_the_finished_images_and_collects_them(&site, &node);
    the_agent_is_small(&node);
    the_chart_fits_other_clusters(&site);
    a_node_that_loses_its_settings_at_a_reboot_is_set_up_again(&site, &mut host);
}

/// Kata's runtimes name snapshotters like these two, which need no virtual machine.
fn add_runtimes(node: &Machine) {
    let path = "/etc/containerd/config.toml";
    let runtime = |name| {
        format!("containerd.runtimes.{name} = {{ runtime_type = 'io.containerd.runc.v2', snapshotter = '{name}' }}\n")
    };
    let config = std::fs::read_to_string(node.path(path)).unwrap().replace("discard_unpacked_layers = true\n", "");
    node.write(path, &(config + &runtime("native") + &runtime("overlayfs")));
}

fn runtimes_with_snapshotters_of_their_own_work_as_before(site: &Site, node: &Machine) {
    // The rig has imported the sandbox image without its blobs.
    node.run("ctr -n k8s.io images import --local --snapshotter native /var/lib/pause.tar");
    for (seed, name, event, said) in [
        (50, "overlayfs", "StartedLazily", "after its pull began"),
        (51, "native", "PulledInFull", "the snapshotter \"native\""),
    ] {
        let metadata = json!({ "name": name });
        site.cluster.apply(
            &json!({ "apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": name }),
        );
        site.registry.push("team/runtime", name, &tiny(seed));
        site.create(name, node, &format!("team/runtime:{name}"), |spec| spec["runtimeClassName"] = name.into());
        site.await_container(name, &Value::Null);
        assert!(site.await_event(name, event).contains(said), "{name}");
        assert!(!site.cluster.kubectl(&format!("events --for pod/{name}")).contains("Warning"));
    }
    site.create("shared", node, "team/runtime:overlayfs", |spec| spec["runtimeClassName"] = "native".into());
    site.await_container("shared", &Value::Null);
    site.delete("overlayfs native shared");
}

/// On GKE's usual system, `/etc` is in memory. The DaemonSet's image is then the one of an upgrade, whose blobs are discarded.
fn a_node_that_loses_its_settings_at_a_reboot_is_set_up_again(site: &Site, node: &mut Machine) {
    site.release("next");
    site.cluster.kubectl(&format!("set image daemonset/soci-proxy-node setup={REGISTRY}/team/soci-proxy:next"));
    site.cluster.kubectl("rollout status daemonset/soci-proxy-node --timeout 180s");
    let (before, journal) = (site.container("eks-kube-proxy"), node.run("cat /etc/soci-proxy/node-config.json"));
    node.write(
        "/etc/containerd/config.toml",
        journal.parse::<Value>().unwrap()["/etc/containerd/config.toml"]["original"].as_str().unwrap(),
    );
    node.run("rm -r /etc/soci-proxy /etc/containerd/certs.d /etc/systemd/system/{soci*,containerd.service.d}");
    node.cut_power();
    node.switch_on();
    site.await_container("eks-kube-proxy", &before);
    within(3, "its agent runs", || (property(node, "soci-proxy-agent", "MainPID") > 0).then_some(()));
    assert_eq!(
        node.run("ls /opt/soci* /home/kubernetes/bin/soci-proxy/* 2>/dev/null; true"),
        "/home/kubernetes/bin/soci-proxy/soci-proxy"
    );
}

fn a_node_in_use_is_set_up_without_harm(site: &Site, host: &Machine, node: &Machine) {
    site.registry.push("team/old", "v1", &tiny(10));
    let old = site.run("old", node, "team/old:v1");
    for key in ["startup-taint.cluster-autoscaler.kubernetes.io/soci-proxy", "soci-proxy/not-ready"] {
        site.cluster.kubectl(&format!("taint node {} {key}:NoSchedule", node.name));
    }
    site.create("early", node, "team/old:v1", |spec| spec["containers"][0]["imagePullPolicy"] = "Never".into());

    let mut values = with_proxy_on(host);
    values["nodes"]["startupTaint"] = true.into();
    values["nodes"]["finishAfter"] = "1h".into();
    values["warm"]["pods"] = json!({
        "enabled": true, "namespaces": ["default"], "repositories": ["*/soon/*"], "pullSecrets": { "default": ["pull"] },
    });
    assert!(site.helm("install", &values).contains("no default storage class"));
    // Its image's blobs are discarded, and it may not be pulled: only layers that were carried over can start it.
    site.await_container("early", &Value::Null);
    assert_eq!(site.label(node, "setup"), "ready");
    assert_eq!(site.container("old"), old);
    assert_eq!(node.run("grep -c snapshotter/snapshots /proc/1/mounts"), "2", "its sandbox and its container");
    site.await_proxy();
    site.cluster.kubectl("rollout status daemonset/soci-proxy-node --timeout 120s");
    [host, node].iter().for_each(|node| site.await_label(node, "health", "ok"));
    let said = node.run(&format!("{PROGRAM} doctor --login {LOGIN} {REGISTRY}/team/app:v1"));
    assert!(said.contains("would start lazily") && !said.contains("restart"), "{said}");
}

fn an_operator_sees_the_start_through_kubectl(site: &Site, node: &Machine) {
    let run = |command: &str| site.cluster.kubectl(&format!("exec soci-proxy-0 -- soci-proxy {command}"));
    let listed: Value = serde_json::from_str(&run("list --json team/app:v1")).unwrap();
    assert_eq!(listed["images"][0]["starts"]["lazy"], 1, "{listed}");
    assert!(run("nodes").contains(&node.name) && run("status").contains("Lazy starts are on"));
}

fn pending_pods_are_warmed_with_the_secrets_that_the_proxy_may_read(site: &Site, node: &Machine) {
    let data = json!({ ".dockerconfigjson": docker_config() });
    let (kind, metadata) = ("kubernetes.io/dockerconfigjson", json!({ "name": "closed" }));
    site.cluster.apply(
        &json!({ "apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": kind, "stringData": data }),
    );
    let [amd64, arm64] = [tiny(40), tiny(41).for_architecture("arm64")];
    for (repository, secret) in [("team/unmatched", "pull"), ("soon/closed", "closed"), ("soon/open", "pull")] {
        [&amd64, &arm64].iter().for_each(|image| site.registry.push(repository, &image.manifest.digest, image));
        site.registry.push_manifest(
            repository,
            "v1",
            &Manifest::list(media_type::INDEX, &[("amd64", &amd64), ("arm64", &arm64)]),
        );
        site.create(&repository[5..], node, &format!("{repository}:v1"), |spec| {
            (spec["nodeSelector"], spec["imagePullSecrets"][0]["name"]) =
                (json!({ "kubernetes.io/arch": "arm64" }), secret.into());
        });
    }
    let log = within(2, "one image is warmed and one is refused", || {
        let log = site.cluster.kubectl("logs soci-proxy-0");
        let says =
            |words: &str, repository: &str| log.lines().any(|line| line.contains(words) && line.contains(repository));
        (says("warmed an image", "soon/open") && says("cannot warm an image", "soon/closed")).then_some(log)
    });
    assert!(log.contains(&arm64.layers[1].digest) && !log.contains(&amd64.layers[1].digest), "{log}");
    assert!(!log.contains("team/unmatched") && !log.contains("pod-password"), "{log}");
    site.delete("unmatched closed open");
}

fn a_pod_with_a_user_namespace_is_lazy_and_its_end_harms_no_other(site: &Site, node: &Machine) {
    let unpacked = || mebibytes_in(node, DATA_FOLDER);
    let before = unpacked();
    site.create("mapped", node, "team/app:v1", |spec| spec["hostUsers"] = false.into());
    site.create("brief", node, "team/app:v1", |spec| {
        (spec["hostUsers"], spec["restartPolicy"]) = (false.into(), "Never".into());
        spec["containers"][0]["command"] = json!(["true"]);
    });
    site.await_container("mapped", &Value::Null);
    assert_ne!(site.exec("mapped", "head -1 /proc/self/uid_map").split_whitespace().nth(1), Some("0"));
    assert_eq!(site.exec("mapped", "stat -c %u:%s /seeded/1"), format!("0:{DATA}"));
    assert!(unpacked() < before + 60, "a lazy layer was copied");
    site.cluster.kubectl("wait pod/brief --for jsonpath={.status.phase}=Succeeded --timeout 120s");
    site.delete("mapped brief");
    within(2, "their mounts are gone", || (node.run("ls /run/soci-proxy/agent/mapped").is_empty()).then_some(()));
    site.assert_reads("app", 1, DATA);
}

fn images_that_lead_to_the_proxy_are_never_lazy(site: &Site, node: &Machine) {
    for (name, seed) in [("eks/kube-proxy", 20), ("calico/node", 21)] {
        site.registry.push(name, "v1", &tiny(seed));
        site.run(&name.replace('/', "-"), node, &format!("{name}:v1"));
    }
    assert_eq!(node.fuse_mounts(), 0);
    assert!(site.await_event("calico-node", "PulledInFull").contains("nodes need this image to reach the proxy"));
}

fn an_image_volume_is_lazy(site: &Site, node: &Machine) {
    site.registry.push("team/model", "v1", &tiny(30));
    site.create("volume", node, "team/app:v1", |spec| {
        spec["volumes"] = json!([{ "name": "model", "image": { "reference": format!("{REGISTRY}/team/model:v1") } }]);
        spec["containers"][0]["volumeMounts"] = json!([{ "name": "model", "mountPath": "/model" }]);
    });
    site.await_container("volume", &Value::Null);
    let read = site.exec("volume", "sha256sum </model/seeded/30 | cut -c1-64");
    assert_eq!((node.fuse_mounts(), format!("sha256:{read}")), (3, rig::digest(&rig::noise(30, 3 << 20))));
    within(1, "the pod is told of its volume", || {
        site.cluster.kubectl("events --for pod/volume").contains("team/model:v1 lazily").then_some(())
    });
    site.delete("volume");
}

fn the_next_tag_brings_only_its_own_layer(site: &Site, node: &Machine, v1: &Image) {
    let received = node.bytes_received();
    for (tag, seed, size) in [("v2", 2, 1000), ("v3", 3, 3 << 20)] {
        site.registry.push("team/app", tag, &Image::new(&[&v1.layers[..], &[Layer::seeded(seed, size)]].concat()));
        site.run(tag, node, &format!("team/app:{tag}"));
        site.assert_reads(tag, seed, size);
    }
    assert!(node.bytes_received() - received < v1.size() / 10 && node.fuse_mounts() == 4);
}

fn the_kubelet_sees_the_finished_images_and_collects_them(site: &Site, node: &Machine) {
    node.run(&format!("{PROGRAM} agent --finish"));
    site.assert_reads("app", 1, DATA);
    site.create("mapped", node, "team/app:v1", |spec| spec["hostUsers"] = false.into());
    site.await_container("mapped", &Value::Null);
    assert_eq!(site.exec("mapped", "stat -c %u:%s /seeded/1"), format!("0:{DATA}"));
    site.delete("app v2 v3 mapped");
    let taken = within(2, "the kubelet knows what the images take", || {
        let summary = site.cluster.kubectl(&format!("get --raw /api/v1/nodes/{}/proxy/stats/summary", node.name));
        let told = summary.parse::<Value>().unwrap()["node"]["runtime"]["imageFs"]["usedBytes"].as_u64()? >> 20;
        Some(mebibytes_in(node, DATA_FOLDER)).filter(|taken| told.abs_diff(*taken) < taken / 10)
    });
    let used: u64 = node.run("df --block-size 1 --output=used /var/lib | tail -1").parse().unwrap();
    node.run(&format!("fallocate --length {} /var/lib/ballast", Machine::DISK / 100 * 86 - used));
    within(3, "it has removed the unused ones", || {
        (!has_image(node, "team/app:v1") && mebibytes_in(node, DATA_FOLDER) + 150 < taken).then_some(())
    });
    node.run("rm /var/lib/ballast");
}

fn the_agent_is_small(node: &Machine) {
    // The pages of its program are left out: a build for tests has several times the code of a release.
    let pid = property(node, "soci-proxy-agent", "MainPID");
    let kibibytes: u64 = node.run(&format!("awk '/RssAnon/ {{print $2}}' /proc/{pid}/status")).parse().unwrap();
    println!("the agent rests at {kibibytes} KiB");
    assert!(kibibytes < 50 << 10);
}

/// A second release, whose pod no node takes, shows what the API server makes of the other values.
fn the_chart_fits_other_clusters(site: &Site) {
    let digest = rig::digest(b"");
    let near =
        json!({ "podAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": [{ "topologyKey": "none" }] } });
    let mut values = json!({
        "image": { "digest": digest }, "affinity": near, "cache": { "storageClass": "manual", "size": "1Gi" },
        "service": { "type": "LoadBalancer", "internal": true, "nodePort": 30500, "ipFamilyPolicy": "PreferDualStack" },
    });
    rig::output(&mut site.helm_command("install", "other", &values));
    let (service, set) =
        (site.cluster.get("service/other-soci-proxy"), site.cluster.get("statefulset/other-soci-proxy"));
    let pod = &set["spec"]["template"]["spec"];
    assert_eq!(service["spec"]["ports"][0]["nodePort"], 30500);
    assert_eq!(service["metadata"]["annotations"]["service.beta.kubernetes.io/aws-load-balancer-scheme"], "internal");
    assert_eq!(pod["containers"][0]["image"], format!("{REGISTRY}/team/soci-proxy@{digest}"));
    assert!(pod["affinity"]["podAffinity"].is_object() && pod["affinity"]["nodeAffinity"].is_object());

    let claim = "cache-other-soci-proxy-0";
    let mut spec = within(1, "the claim is made", || site.cluster.get(&format!("pvc/{claim}")).get("spec").cloned());
    for (key, value, said) in
        [("storageClass", "fast", "--cascade=orphan"), ("size", "2Gi", &format!("patch pvc {claim}"))]
    {
        let mut values = values.clone();
        values["cache"][key] = value.into();
        let refusal = site.helm_command("upgrade", "other", &values).output().unwrap();
        assert!(!refusal.status.success() && String::from_utf8_lossy(&refusal.stderr).contains(said), "{refusal:?}");
    }
    // No volume here can grow, so a larger claim takes the place of the first.
    site.cluster.kubectl("scale statefulset/other-soci-proxy --replicas 0");
    site.cluster.kubectl(&format!("delete pvc/{claim} --timeout 60s"));
    (spec["resources"]["requests"]["storage"], values["cache"]["size"]) = ("2Gi".into(), "2Gi".into());
    site.cluster.apply(
        &json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": { "name": claim }, "spec": spec }),
    );
    rig::output(site.helm_command("upgrade", "other", &values).arg("--force-conflicts"));
    assert!(site.cluster.get("statefulset/other-soci-proxy").to_string().contains("2GiB"));
}
