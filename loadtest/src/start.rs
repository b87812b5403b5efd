//! From the start of the pull to the end of the workload, each time on a new node.

use std::{thread, time::Duration};

use rig::{Image, Layer, Manifest, Node, Proxy, Snapshotter};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
    workload::Workload,
};

/// The proxy concludes that a start is over within this time.
const LEARNING: Duration = Duration::from_secs(7);

#[derive(Clone, Copy)]
pub struct Start {
    pull: f64,
    total: f64,
    bytes: f64,
}

fn direct(repository: &str) -> String {
    format!("origin.test:5002/{repository}:v1")
}

pub fn proxied(workload: &Workload) -> String {
    format!("proxy.test:5000/origin.test/{}:v1", workload.repository)
}

fn run(node: &Node, workload: &Workload, image: &str) {
    node.run(image, &Vec::from_iter(workload.command.iter().map(String::as_str)));
}

pub fn start(node: &Node, workload: &Workload, image: &str, is_lazy: bool) -> Start {
    let pull = seconds(|| node.pull(image));
    let started = std::time::Instant::now();
    run(node, workload, image);
    let total = pull + started.elapsed().as_secs_f64();
    assert_eq!(node.fuse_mounts() > 0, is_lazy, "whether {image} started lazily");
    Start { pull, total, bytes: node.bytes_received() as f64 }
}

fn lazily(bench: &Bench, workload: &Workload, image: &str) -> Start {
    start(&Node::start(&bench.network, Snapshotter::Soci), workload, image, true)
}

/// With the time of a second run on the same node.
fn alone(bench: &Bench, workload: &Workload) -> (Start, f64) {
    let (node, image) = (Node::start(&bench.network, Snapshotter::Overlay), direct(workload.repository));
    (start(&node, workload, &image, false), seconds(|| run(&node, workload, &image)))
}

/// The first node; the second, which prefetches; and the fourth, after a probe has had the spans cut.
fn through(bench: &Bench, workload: &Workload) -> [Start; 3] {
    teach(bench, &bench.proxy(&[]), workload)
}

fn teach(bench: &Bench, proxy: &Proxy, workload: &Workload) -> [Start; 3] {
    let [first, second, _, fourth] = [1, 2, 3, 4].map(|nth| {
        if nth > 1 {
            thread::sleep(LEARNING);
            (0..600).take_while(|_| proxy.metric("soci_proxy_builds") > 0.0).for_each(|_| thread::sleep(LEARNING / 7));
        }
        lazily(bench, workload, &proxied(workload))
    });
    [first, second, fourth]
}

fn compare(report: &mut Report, measure: &str, ours: f64, (peer, theirs): (&str, f64), target: Target) {
    report.add(measure, format!("{ours:.1} s"), format!("{peer}: {theirs:.1} s"), theirs / ours, target);
}

/// `against_parallel` adds the parallel full pulls, for a workload that reads most of its image.
pub fn measure(bench: &Bench, workload: &Workload, against_parallel: bool, report: &mut Report) {
    bench.origin.push(workload.repository, "v1", &workload.image);
    let (indexed, name) = (put_index_at_origin(bench, workload), workload.name);
    let [
        second,
        alone,
        floor,
        ready,
        first,
        learned,
        alone_pull,
        ready_pull,
        first_pull,
        learned_pull,
        moved,
        containerd,
        soci,
    ] = bench.medians(|| {
        let ((alone, floor), ready) = (alone(bench, workload), lazily(bench, workload, &direct(&indexed)));
        let [first, second, learned] = through(bench, workload);
        let [containerd, soci] = [Snapshotter::Overlay, Snapshotter::Soci].map(|snapshotter| match against_parallel {
            true => {
                start(&Node::parallel(&bench.network, snapshotter), workload, &direct(workload.repository), false).total
            }
            false => f64::INFINITY,
        });
        let [a, b, c, d] = [alone, ready, first, learned];
        [
            second.total,
            a.total,
            floor,
            b.total,
            c.total,
            d.total,
            a.pull,
            b.pull,
            c.pull,
            d.pull,
            first.bytes,
            containerd,
            soci,
        ]
    });
    let (alone, ready) = (("containerd alone", alone), ("SOCI with a ready index at the origin", ready));
    compare(report, &format!("{name}: a start, learned"), learned, ready, Target::AtLeast(2.5));
    compare(report, "The same", learned, alone, Target::AtLeast(6.0));
    compare(report, "The same", learned, ("A second run on a node that has it all", floor), Target::None);
    if against_parallel {
        let full = [alone, ("containerd's parallel fetch", containerd), ("SOCI's parallel pull", soci)];
        let fastest = full.into_iter().min_by(|one, other| one.1.total_cmp(&other.1)).expect("three peers");
        compare(report, "The same, against the fastest full pull", learned, fastest, Target::AtLeast(1.0));
    }
    compare(report, &format!("{name}: the second node"), second, alone, Target::None);
    compare(report, &format!("{name}: the first node, empty cache"), first, alone, Target::AtLeast(2.0));
    let size = workload.image.size() as f64;
    let (ours, image) = (format!("{:.0} MB", moved / 1e6), format!("The image: {:.0} MB", size / 1e6));
    let target = if name == "PyTorch" { Target::AtMost(0.2) } else { Target::None };
    report.add("Bytes that the first node received", ours, image, moved / size, target);
    let bars = [
        (alone.0, alone_pull, alone.1),
        ("SOCI, ready index", ready_pull, ready.1),
        ("soci-proxy, first node", first_pull, first),
        ("soci-proxy, learned", learned_pull, learned),
        ("From local disk", 0.0, floor),
    ];
    report.chart(name, &bars);
}

/// One run each: it takes a quarter of an hour, and 55 GB of disk.
pub fn large(bench: &Bench, report: &mut Report) {
    let workload = Workload::large(&bench.pytorch);
    bench.origin.push(workload.repository, "v1", &workload.image);
    let (alone, [first, _, learned]) = (alone(bench, &workload).0, through(bench, &workload));
    let [image, layer] =
        [workload.image.size(), workload.image.layers[3].bytes.len() as u64].map(|size| size as f64 / 1e9);
    let measure = format!("A {image:.1} GB image with a layer of {layer:.1} GB: the first node");
    compare(report, &measure, first.total, ("containerd alone", alone.total), Target::None);
    compare(report, "The same, learned", learned.total, ("containerd alone", alone.total), Target::None);
}

/// An index keeps the setting that it was made with, and profiles belong to layers. So two images with the same large
/// layers, indexed under different settings, differ in nothing else.
pub fn xattrs(bench: &Bench, report: &mut Report) {
    let (mut proxy, workload) = (bench.proxy(&[]), &bench.pytorch);
    teach(bench, &proxy, workload);
    proxy.restart(&["--disable-xattrs"]);
    let twin = Image::new(&[&workload.image.layers[..], &[Layer::seeded(1, 10)]].concat());
    bench.origin.push(workload.repository, "twin", &twin);
    let images = [proxied(workload), proxied(workload).replace(":v1", ":twin")];
    lazily(bench, workload, &images[1]);
    let [with, without] = bench.medians(|| images.each_ref().map(|image| lazily(bench, workload, image).total));
    for (image, is_disabled) in [(&workload.image, false), (&twin, true)] {
        let listed = proxy.soci_indexes(workload.repository, &image.manifest.digest);
        let digest = listed[0]["digest"].as_str().expect("a digest");
        let index = proxy.get(&format!("/v2/{}/manifests/{digest}", workload.repository)).json().to_string();
        assert!(index.contains("soci.prefetch") && index.contains("disable-xattrs") == is_disabled, "{index}");
    }
    let (ours, peer) = (format!("{with:.1} s"), format!("With disable_xattrs: {without:.1} s"));
    report.add("PyTorch: a learned start", ours, peer, with / without, Target::AtMost(1.05));
}

/// On a node whose profile comes from another workload, so that the first epoch still has to fetch.
pub fn epochs(bench: &Bench, report: &mut Report) {
    let (_proxy, image) = (bench.proxy(&[]), proxied(&bench.pytorch));
    lazily(bench, &bench.pytorch, &image);
    thread::sleep(LEARNING);
    let node = Node::start(&bench.network, Snapshotter::Soci);
    node.pull(&image);
    let times = Vec::from_iter(node.run(&image, &["python3", "/epochs.py"]).lines().flat_map(str::parse::<f64>));
    let (first, second) = (format!("{:.1} s", times[0]), format!("The second: {:.1} s", times[1]));
    report.add("A first epoch on a lazy node", first, second, times[0] / times[1], Target::None);
}

/// Gives the repository that has it. The tests show that our zTOCs equal the reference builder's, which takes
/// minutes to make them.
fn put_index_at_origin(bench: &Bench, workload: &Workload) -> String {
    let (proxy, repository) = (bench.proxy(&[]), workload.repository);
    let fetch = |kind: &str, digest: Option<&str>| {
        proxy.get(&format!("/v2/{repository}/{kind}/{}", digest.expect("a digest"))).expect(200).body
    };
    let listed = proxy.soci_indexes(repository, &workload.image.manifest.digest);
    let index = Manifest::from_bytes(fetch("manifests", listed[0]["digest"].as_str()));
    let (parts, indexed) = (index.json(), format!("{repository}-indexed"));
    for blob in parts["layers"].as_array().into_iter().flatten().chain([&parts["config"]]) {
        bench.origin.push_blob(&indexed, &fetch("blobs", blob["digest"].as_str()));
    }
    bench.origin.push(&indexed, "v1", &workload.image);
    bench.origin.push_manifest(&indexed, &index.digest, &index);
    indexed
}
