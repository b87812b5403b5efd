//! From the start of the pull to the end of one training step, each time on a new node.

use rig::{Manifest, Node, Snapshotter};

use crate::{
    bench::{Bench, REPOSITORY, seconds},
    report::{Report, Target},
};

const INDEXED: &str = "ml/indexed";

pub fn measure(bench: &Bench, report: &mut Report) {
    put_index_at_origin(bench);
    let [alone, ready, first, later, first_pull, moved] = bench.medians(|| {
        let alone = train(bench, Snapshotter::Overlay, &format!("origin.test:5002/{REPOSITORY}:v1"));
        let ready = train(bench, Snapshotter::Soci, &format!("origin.test:5002/{INDEXED}:v1"));
        let (_proxy, name) = (bench.proxy(&[]), format!("proxy.test:5000/origin.test/{REPOSITORY}:v1"));
        let [first, later] = [(); 2].map(|()| train(bench, Snapshotter::Soci, &name));
        [alone.total, ready.total, first.total, later.total, first.pull, first.bytes]
    });
    let mut compare = |measure, ours: f64, peer, theirs: f64, target| {
        report.add(measure, format!("{ours:.1} s"), format!("{peer}: {theirs:.1} s"), theirs / ours, target);
    };
    compare(
        "Pull to first training step, first node, empty cache",
        first,
        "containerd alone",
        alone,
        Target::AtLeast(1.5),
    );
    compare("The same, later node", later, "containerd alone", alone, Target::AtLeast(3.0));
    compare("The same, later node", later, "SOCI with a ready index at the origin", ready, Target::AtLeast(1.3));
    let (pull, whole) = (format!("{first_pull:.1} s"), format!("Its whole start: {first:.1} s"));
    report.add("The first node's pull, which waits for the index", pull, whole, first_pull / first, Target::None);
    let size = bench.image.size() as f64;
    let (ours, image) = (format!("{:.0} MB", moved / 1e6), format!("The image: {:.0} MB", size / 1e6));
    report.add("Bytes that the first node received", ours, image, moved / size, Target::AtMost(0.2));
}

pub struct Start {
    pull: f64,
    total: f64,
    bytes: f64,
}

pub fn train(bench: &Bench, snapshotter: Snapshotter, image: &str) -> Start {
    let node = Node::start(&bench.network, snapshotter);
    let mut pull = 0.0;
    let total = seconds(|| {
        let started = std::time::Instant::now();
        node.pull(image);
        pull = started.elapsed().as_secs_f64();
        assert_eq!(node.run(image, &["python3", "/train.py"]), "trained a step\n");
    });
    assert_eq!(node.fuse_mounts(), if snapshotter == Snapshotter::Soci { 3 } else { 0 });
    Start { pull, total, bytes: node.bytes_received() as f64 }
}

/// The tests show that our zTOCs equal the reference builder's, which takes minutes to make them.
fn put_index_at_origin(bench: &Bench) {
    let proxy = bench.proxy(&[]);
    let fetch = |kind: &str, digest: Option<&str>| {
        proxy.get(&format!("/v2/{REPOSITORY}/{kind}/{}", digest.expect("a digest"))).expect(200).body
    };
    let listed = proxy.soci_indexes(REPOSITORY, &bench.image.manifest.digest);
    let index = Manifest::from_bytes(fetch("manifests", listed[0]["digest"].as_str()));
    let parts = index.json();
    for blob in parts["layers"].as_array().into_iter().flatten().chain([&parts["config"]]) {
        bench.origin.push_blob(INDEXED, &fetch("blobs", blob["digest"].as_str()));
    }
    bench.origin.push(INDEXED, "v1", &bench.image);
    bench.origin.push_manifest(INDEXED, &index.digest, &index);
}
