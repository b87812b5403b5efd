//! From the start of the pull to the end of the workload, each time on a new node.

use rig::{Manifest, Node, Snapshotter};

use crate::{
    bench::{Bench, seconds},
    pages::compressed_pages,
    report::{Report, Target},
    site::{REGISTRY, Site, Start},
    workload::Workload,
};

/// Pulls from the origin with `ctr`, on a node that is set up by hand.
fn direct(node: &Node, workload: &Workload, repository: &str, is_lazy: bool) -> Start {
    let image = format!("{REGISTRY}/{repository}:v1");
    Start::of(node, workload, &image, || node.pull(&image), is_lazy)
}

/// With the time from local disk, which is the median of three more runs on the same node.
pub fn alone(bench: &Bench, workload: &Workload) -> (Start, f64) {
    let node = Node::start(&bench.network, Snapshotter::Overlay);
    let start = direct(&node, workload, workload.repository, false);
    let mut again = [(); 3].map(|()| seconds(|| workload.run(&node, &workload.name_at_origin())));
    again.sort_by(f64::total_cmp);
    (start, again[1])
}

/// The faster of containerd's parallel fetch and the snapshotter's parallel pull.
fn in_parallel(bench: &Bench, workload: &Workload) -> f64 {
    let pull = |snapshotter| direct(&Node::parallel(&bench.network, snapshotter), workload, workload.repository, false);
    pull(Snapshotter::Overlay).total.min(pull(Snapshotter::Soci).total)
}

/// The ratio is how many times faster we are.
pub fn faster(report: &mut Report, measure: &str, ours: f64, (peer, theirs): (&str, f64), target: Target) {
    report.add(measure, format!("{ours:.1} s"), format!("{peer}: {theirs:.1} s"), theirs / ours, target);
}

/// The ratio is how many times longer we take.
pub fn longer(report: &mut Report, measure: &str, ours: f64, (peer, theirs): (&str, f64), target: Target) {
    report.add(measure, format!("{ours:.1} s"), format!("{peer}: {theirs:.1} s"), ours / theirs, target);
}

/// Measures the first node, the second, and later ones.
pub fn measure(bench: &Bench, workload: &Workload, report: &mut Report) {
    bench.origin.push(workload.repository, "v1", &workload.image);
    let (indexed, name, mut pages) = (put_index_at_origin(bench, workload), workload.name, None);
    let [
        first,
        second,
        learned,
        alone,
        ready,
        floor,
        parallel,
        first_pull,
        learned_pull,
        alone_pull,
        ready_pull,
        moved,
        received,
    ] = bench.medians(|| {
        let site = Site::new(bench, |launch| launch);
        let [first, second] = [(); 2].map(|()| site.teach(workload, &[]));
        let learned = site.learned(workload, &[]);
        pages.get_or_insert_with(|| compressed_pages(workload, &site.inspect(workload)));
        drop(site);
        let ((alone, floor), parallel) = (alone(bench, workload), in_parallel(bench, workload));
        let ready = direct(&Node::start(&bench.network, Snapshotter::Soci), workload, &indexed, true);
        let [a, b, c, d] = [first, learned, alone, ready];
        [
            a.total,
            second.total,
            b.total,
            c.total,
            d.total,
            floor,
            parallel,
            a.pull,
            b.pull,
            c.pull,
            d.pull,
            a.bytes,
            b.bytes,
        ]
    });
    let (fastest, of_pytorch) =
        (
            ("The fastest full pull", parallel.min(alone)),
            |target| if name == "PyTorch" { target } else { Target::None },
        );
    let (alone, ready) = (("containerd alone", alone), ("SOCI with a ready index at the origin", ready));
    longer(report, &format!("{name}: a start, learned"), learned, ("From local disk", floor), workload.over_local_disk);
    faster(report, "The same", learned, ready, of_pytorch(Target::AtLeast(2.5)));
    faster(report, "The same", learned, alone, of_pytorch(Target::AtLeast(6.0)));
    faster(report, "The same", learned, fastest, Target::AtLeast(1.0));
    longer(report, &format!("{name}: the second node"), second, ("Its learned start", learned), Target::AtMost(1.2));
    faster(report, "The same", second, fastest, Target::AtLeast(1.0));
    faster(report, &format!("{name}: the first node, empty cache"), first, alone, of_pytorch(Target::AtLeast(2.0)));

    let (size, megabytes) = (workload.image.size() as f64, |bytes: f64| format!("{:.0} MB", bytes / 1e6));
    let image = format!("The image: {}", megabytes(size));
    report.add(
        "Bytes that the first node received",
        megabytes(moved),
        image,
        moved / size,
        of_pytorch(Target::AtMost(0.2)),
    );
    let (pages, aside) = pages.expect("a run");
    let peer = format!("The pages that it reads, compressed: {}", megabytes(pages));
    let measure = "Bytes that a learned start received, without weights and unindexed layers";
    report.add(measure, megabytes(received - aside), peer, (received - aside) / pages, Target::AtMost(1.6));
    let bars = [
        (alone.0, alone_pull, alone.1),
        ("SOCI, ready index", ready_pull, ready.1),
        ("soci-proxy, first node", first_pull, first),
        ("soci-proxy, learned", learned_pull, learned),
        ("From local disk", 0.0, floor),
    ];
    report.chart(name, &bars);
}

/// The first node of a rebuild of PyTorch, in another repository, after the original has been learnt.
pub fn rebuild(bench: &Bench, report: &mut Report) {
    let (original, [warmed, cold]) = (&bench.pytorch, Workload::rebuilds());
    [&warmed, &cold].iter().for_each(|own| bench.origin.push(own.repository, "v1", &own.image));
    let [learned, cold_node, warmed_node, alone] = bench.medians(|| {
        let site = Site::new(bench, |launch| launch);
        (0..2).for_each(|_| _ = site.teach(original, &[]));
        let learned = site.learned(original, &[]);
        // Neither rebuild can borrow from the other, since this one is indexed before that one starts.
        site.warm(&warmed);
        let [cold_node, warmed_node] = [&cold, &warmed].map(|own| site.start(own).total);
        drop(site);
        [learned.total, cold_node, warmed_node, alone(bench, &cold).0.total]
    });
    let peer = ("The original's learned start", learned);
    longer(report, "A rebuild of PyTorch: the first node, warmed", warmed_node, peer, Target::AtMost(1.2));
    faster(report, "The same, not warmed", cold_node, ("containerd alone", alone), Target::AtLeast(2.5));
}

/// Learned starts of the image of 80 layers, with more and more of its layers indexed.
pub fn min_layer_size(bench: &Bench, report: &mut Report) {
    let workload = Workload::many_layers();
    bench.origin.push(workload.repository, "v1", &workload.image);
    let sizes = ["10MiB", "1MiB", "100KiB", "1B"];
    let times = bench.medians(|| {
        sizes.map(|size| {
            let site = Site::new(bench, |launch| launch.variables([("SOCI_PROXY_MIN_LAYER_SIZE", size)]));
            site.teach(&workload, &[]);
            site.learned(&workload, &[]).total
        })
    });
    for (size, time) in sizes.iter().zip(times).skip(1) {
        longer(
            report,
            &format!("80 layers, learned, with min_layer_size = {size}"),
            time,
            ("With 10MiB", times[0]),
            Target::None,
        );
    }
}

/// One run each: it takes a quarter of an hour, and 55 GB of disk.
pub fn large(bench: &Bench, report: &mut Report) {
    let workload = Workload::large(&bench.pytorch);
    bench.origin.push(workload.repository, "v1", &workload.image);
    let (alone, site) = (alone(bench, &workload).0, Site::new(bench, |launch| launch));
    let (first, learned) = (site.teach(&workload, &[]), site.start(&workload));
    let [image, layer] =
        [workload.image.size(), workload.image.layers[3].bytes.len() as u64].map(|size| size as f64 / 1e9);
    let measure = format!("A {image:.1} GB image with a layer of {layer:.1} GB: the first node");
    faster(report, &measure, first.total, ("containerd alone", alone.total), Target::None);
    faster(report, "The same, learned", learned.total, ("containerd alone", alone.total), Target::None);
}

/// On a node whose profile comes from another workload, so that the first epoch still has to fetch.
pub fn epochs(bench: &Bench, report: &mut Report) {
    let (site, image) = (Site::new(bench, |launch| launch), bench.pytorch.name_at_origin());
    site.teach(&bench.pytorch, &[]);
    let node = site.node(&[]);
    node.cri_pull(&image, "");
    let times = Vec::from_iter(node.run(&image, &["python3", "/epochs.py"]).lines().flat_map(str::parse::<f64>));
    longer(report, "A first epoch on a lazy node", times[0], ("The second", times[1]), Target::None);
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
