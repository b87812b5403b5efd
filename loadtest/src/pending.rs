//! A pod that is pending in a real Kubernetes API server while its node boots.

use std::{
    thread,
    time::{Duration, Instant},
};

use rig::Cluster;
use serde_json::json;

use crate::{
    bench::Bench,
    report::{Report, Target},
    site::Site,
    start::longer,
};

const BOOT: Duration = Duration::from_secs(60);

pub fn measure(bench: &Bench, report: &mut Report) {
    let (cluster, workload) = (Cluster::api_server(&bench.network), &bench.pytorch);
    rig::eventually("the namespace is there", || cluster.get("namespace/default").is_object().then_some(()));
    cluster.kubectl("create serviceaccount default");
    let spec = json!({ "containers": [{ "name": "main", "image": workload.name_at_origin() }] });
    let [pending, warmed] = bench.medians(|| {
        let site = Site::new(bench, |launch| {
            launch.config("[warm_pods]").variables([("KUBECONFIG", cluster.admin_kubeconfig())])
        });
        let created = Instant::now();
        cluster.apply(&json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "train" }, "spec": spec }));
        thread::sleep(BOOT.saturating_sub(created.elapsed()));
        let pending = site.start(workload).total;
        cluster.kubectl("delete pod train --timeout 60s");
        drop(site);
        let site = Site::new(bench, |launch| launch);
        site.warm(workload);
        [pending, site.start(workload).total]
    });
    let peer = ("A warmed image's first node", warmed);
    longer(report, "PyTorch: a pending pod whose node joins 60 s later", pending, peer, Target::AtMost(1.1));
}
