//! From the start of the pull to the end of the workload, each time on a new node.

use std::path::Path;

use rig::{Launch, Manifest, Node, Snapshotter};
use serde_json::Value;

use crate::{
    bench::{Bench, seconds},
    pages::compressed_pages,
    report::{Report, Target},
    site::{REGISTRY, Site, Start},
    stargz,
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
    report.add(measure, format!("{ours:.2} s"), format!("{peer}: {theirs:.2} s"), theirs / ours, target);
}

/// The ratio is how many times longer we take.
pub fn longer(report: &mut Report, measure: &str, ours: f64, (peer, theirs): (&str, f64), target: Target) {
    report.add(measure, format!("{ours:.2} s"), format!("{peer}: {theirs:.2} s"), ours / theirs, target);
}

/// The medians that are measured of every image.
struct Starts {
    first: Start,
    second: f64,
    learned: Start,
    alone: Start,
    floor: f64,
    /// The image in `inspect --json`, once it has been learnt.
    inspected: Value,
}

impl Starts {
    /// `more` is called in each run, with a site that has learnt the workload and with the image in `inspect --json`.
    fn measure(bench: &Bench, workload: &Workload, mut more: impl FnMut(Site<'_>, &Value)) -> Self {
        bench.origin.push(workload.repository, "v1", &workload.image);
        let (mut starts, mut inspected) = ([const { Vec::new() }; 3], Value::Null);
        let [second, floor] = bench.medians(|| {
            let site = Site::new(bench, |launch| launch);
            let [first, second] = [(); 2].map(|()| site.teach(workload, &[]));
            let learned = site.learned(workload, &[]);
            inspected = site.inspect(workload);
            more(site, &inspected);
            let (alone, floor) = alone(bench, workload);
            starts.iter_mut().zip([first, learned, alone]).for_each(|(all, own)| all.push(own));
            [second.total, floor]
        });
        let [first, learned, alone] = starts.map(Start::median);
        Self { first, second, learned, alone, floor, inspected }
    }

    /// `ready` is the stock snapshotter's start with an index at the origin. The `targets` are for the learned start
    /// against that, and for the first node.
    fn report(&self, bench: &Bench, workload: &Workload, ready: Start, targets: [Target; 2], report: &mut Report) {
        let (&Self { first, second, learned, alone, floor, .. }, name) = (self, workload.name);
        let fastest = ("The fastest full pull, measured once", in_parallel(bench, workload).min(alone.total));
        let most = Target::AtMost(((floor + 0.8) / floor * 100.0).floor().max(130.0) / 100.0);
        longer(report, &format!("{name}: a start, learned"), learned.total, ("From local disk", floor), most);
        faster(report, "The same", learned.total, ("containerd alone", alone.total), Target::None);
        faster(report, "The same", learned.total, ("SOCI with a ready index at the origin", ready.total), targets[0]);
        longer(
            report,
            &format!("{name}: the second node"),
            second,
            ("Its learned start", learned.total),
            Target::AtMost(1.1),
        );
        faster(report, "The same", second, fastest, Target::AtLeast(1.0));
        let measure = format!("{name}: the first node, empty cache");
        faster(report, &measure, first.total, ("containerd alone", alone.total), targets[1]);

        let (size, megabytes) = (workload.image.size() as f64, |bytes: f64| format!("{:.1} MB", bytes / 1e6));
        let image = format!("The image: {}", megabytes(size));
        report.add(
            "Bytes that the first node received",
            megabytes(first.bytes),
            image,
            first.bytes / size,
            Target::None,
        );
        let (pages, aside) = compressed_pages(workload, &self.inspected);
        let (received, peer) = (learned.bytes - aside, format!("Its pages as zstd: {}", megabytes(pages)));
        let measure = "Bytes that a learned start received, without weights";
        report.add(measure, megabytes(received), peer, received / pages, Target::AtMost(1.3));
        let bars = [
            ("containerd alone", alone),
            ("SOCI, ready index", ready),
            ("soci-proxy, first node", first),
            ("soci-proxy, learned", learned),
        ];
        let bars = bars.map(|(name, start)| (name, start.pull, start.total));
        report.chart(name, &[&bars[..], &[("From local disk", 0.0, floor)]].concat());
    }
}

/// Measures the first node, the second, and later ones.
pub fn measure(bench: &Bench, workload: &Workload, report: &mut Report) {
    let starts = Starts::measure(bench, workload, |_, _| ());
    let indexed = put_index_at_origin(bench, workload);
    let ready = direct(&Node::start(&bench.network, Snapshotter::Soci), workload, &indexed, true);
    starts.report(bench, workload, ready, [Target::None; 2], report);
}

/// As [`measure`], with more peers and more kinds of start.
pub fn pytorch(bench: &Bench, report: &mut Report) {
    let (workload, mut more, mut converted) = (&bench.pytorch, [const { Vec::new() }; 4], None);
    let indexed = put_index_at_origin(bench, workload);
    let starts = Starts::measure(bench, workload, |site, inspected| {
        let far = Start::median((0..3).map(|_| site.start_from_afar(workload, 0.005)).collect());
        site.proxy.order("reset", &workload.name_at_origin());
        let untaught = site.start(workload);
        drop(site);
        let converted = converted.get_or_insert_with(|| stargz::push_converted(bench, workload, inspected));
        // Its reads wait for the registry, so it gets one that is as near as the proxy.
        let stargz = bench.with_origin_near(|| direct(&Node::with_stargz(&bench.network), workload, converted, true));
        let ready = direct(&Node::start(&bench.network, Snapshotter::Soci), workload, &indexed, true);
        more.iter_mut().zip([far, untaught, stargz, ready]).for_each(|(all, own)| all.push(own));
    });
    let ([far, untaught, stargz, ready], learned) = (more.map(Start::median), starts.learned.total);
    starts.report(bench, workload, ready, [Target::AtLeast(8.0), Target::AtLeast(3.0)], report);
    faster(report, "PyTorch, learned", learned, ("eStargz, tuned", stargz.total), Target::AtLeast(2.5));
    longer(report, "The same, 5 ms from the proxy", far.total, ("Beside it", learned), Target::AtMost(1.15));
    let floor = ("From local disk", starts.floor);
    longer(report, "PyTorch, warmed, nothing learnt: the first node", untaught.total, floor, Target::AtMost(3.0));
}

/// The stock snapshotter's learned start. Each proxy is taught by its own starts of that snapshotter alone.
pub fn stock(bench: &Bench, earlier: Option<&Path>, report: &mut Report) {
    let Some(earlier) = earlier else { return eprintln!("`stock` needs --earlier") };
    let (workload, arguments) = (&bench.pytorch, &["--no-agent"]);
    let sites = [(5000, &*bench.binary), (5001, earlier)].map(|(port, binary)| {
        let site = Site::on_port(bench, port, |launch| Launch { binary: binary.into(), ..launch });
        site.warm(workload);
        (0..2).for_each(|_| _ = site.teach(workload, arguments));
        site
    });
    let [ours, theirs] = bench.medians(|| sites.each_ref().map(|site| site.teach(workload, arguments).total));
    longer(
        report,
        "PyTorch, learned, with the stock snapshotter",
        ours,
        ("The earlier release", theirs),
        Target::AtMost(1.0),
    );
}

/// The first node of a rebuild of PyTorch, in another repository, after the original has been learnt.
pub fn rebuild(bench: &Bench, report: &mut Report) {
    let (original, [warmed, cold]) = (&bench.pytorch, Workload::rebuilds());
    [&warmed, &cold].iter().for_each(|own| bench.origin.push(own.repository, "v1", &own.image));
    let [learned, cold_node, warmed_node, alone] = bench.medians(|| {
        let site = Site::new(bench, |launch| launch);
        site.teach(original, &[]);
        let learned = site.learned(original, &[]);
        // Neither rebuild can borrow from the other, since this one is indexed before that one starts.
        site.warm(&warmed);
        let [cold_node, warmed_node] = [&cold, &warmed].map(|own| site.teach(own, &[]).total);
        drop(site);
        [learned.total, cold_node, warmed_node, alone(bench, &cold).0.total]
    });
    let peer = ("The original's learned start", learned);
    longer(report, "A rebuild of PyTorch: the first node, warmed", warmed_node, peer, Target::AtMost(1.1));
    faster(report, "The same, not warmed", cold_node, ("containerd alone", alone), Target::AtLeast(3.5));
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
