//! The agent as a snapshotter: its starts, the end of its pulls, its reads through outages, and its memory.

use std::{io, thread, time::Duration};

use rig::{Image, Layer, Node, Snapshotter, Upheaval, archive, within};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
    site::{REGISTRY, Site},
    start::{faster, longer},
    workload::Workload,
};

const STOCK: &[&str] = &["--no-agent"];
const CHORES: [(&str, &str); 3] = [
    ("`find /`", "find / -xdev -printf %s"),
    ("Imports", "python3 -c 'import torch, numpy'"),
    ("Reading 200 MB", "head -c 200000000 /usr/local/lib/python3.11/dist-packages/torch/lib/libtorch_cuda.so"),
];

/// The seconds that each chore takes, as the container measures them: the median of seven runs after a first one.
fn chores(run: impl Fn(&[&str]) -> String) -> [f64; 3] {
    CHORES.map(|(_, chore)| {
        let script =
            format!("for n in 1 2 3 4 5 6 7 8; do a=$EPOCHREALTIME; {chore} >/dev/null; echo $a $EPOCHREALTIME; done");
        let moments = Vec::from_iter(run(&["bash", "-ec", &script]).split_whitespace().flat_map(str::parse::<f64>));
        let mut times = Vec::from_iter(moments.as_chunks().0[1..].iter().map(|[from, to]| to - from));
        times.sort_by(f64::total_cmp);
        times[times.len() / 2]
    })
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let (workload, image) = (&bench.pytorch, &bench.pytorch.name_at_origin());
    let mut site = Site::new(bench, |launch| launch);
    site.warm(workload);
    let [first, first_stock] = bench.medians(|| {
        [&[], STOCK].map(|arguments| {
            // A restart forgets the stock start that is being followed, and the reset forgets what it has taught.
            site.proxy.restart(&[]);
            site.proxy.order("reset", image);
            site.start_on(&site.node(arguments), workload).total
        })
    });
    faster(
        report,
        "PyTorch, warmed, nothing learnt: a start",
        first,
        ("The stock snapshotter", first_stock),
        Target::AtLeast(1.5),
    );
    (0..2).for_each(|_| _ = site.teach(workload, &[]));
    let [learned, stock] = bench.medians(|| [&[], STOCK].map(|own| site.start_on(&site.node(own), workload).total));
    faster(report, "The same, learned", learned, ("The stock snapshotter", stock), Target::AtLeast(1.0));

    let figures = bench.medians(|| {
        let node = site.node(&[]);
        let mut early = None;
        let finished = seconds(|| {
            node.cri_pull(image, "");
            workload.run(&node, image);
            early = Some(node.keep_running(image));
            within(10, "the pull is finished", || {
                (node.agent_log().matches("finished a layer").count() == 3).then_some(())
            });
        });
        node.finish();
        let [a, b, c] = chores(|command| early.as_ref().expect("it runs").exec(command));
        let [d, e, f] = chores(|command| node.run(image, command));
        drop(early);
        drop(node);
        let node = Node::start(&bench.network, Snapshotter::Overlay);
        let pulled = seconds(|| node.pull(image));
        let [g, h, i] = chores(|command| node.run(image, command));
        [finished, pulled, a, b, c, d, e, f, g, h, i]
    });
    let peer = ("containerd's own pull", figures[1]);
    longer(report, "From the pull until the image is finished, with a start", figures[0], peer, Target::AtMost(1.5));
    for (place, at, most) in [("a new container, finished", 5, 1.05), ("the container that began lazily", 2, 1.5)] {
        for (nth, (chore, _)) in CHORES.iter().enumerate() {
            let (ours, full) = (figures[at + nth], figures[8 + nth]);
            let [shown, peer] = [ours, full].map(|time| format!("{:.0} ms", time * 1e3));
            report.add(
                &format!("{chore} in {place}"),
                shown,
                format!("After a full pull: {peer}"),
                ours / full,
                Target::AtMost(most),
            );
        }
    }
}

fn within_bound(report: &mut Report, measure: &str, ours: f64, (bound, unit): (f64, &str)) {
    report.add(
        measure,
        format!("{ours:.1} {unit}"),
        format!("The bound: {bound} {unit}"),
        ours / bound,
        Target::AtMost(1.0),
    );
}

pub fn model(bench: &Bench, report: &mut Report) {
    let (workload, site) = (Workload::model(), Site::new(bench, |launch| launch));
    bench.origin.push(workload.repository, "v1", &workload.image);
    site.teach(&workload, &[]);
    let (node, mut peak) = (site.node(&[]), 0.0);
    let learned = thread::scope(|scope| {
        let start = scope.spawn(|| site.start_on(&node, &workload));
        while !start.is_finished() {
            peak = node.agent_memory().max(peak);
            thread::sleep(Duration::from_millis(100));
        }
        start.join().expect("a whole start")
    });
    drop(node);
    let mut inflated = flate2::bufread::MultiGzDecoder::new(&workload.image.layers[1].bytes[..]);
    let peer =
        ("Inflating its layer on one core", seconds(|| _ = io::copy(&mut inflated, &mut io::sink()).expect("gzip")));
    faster(report, "A model of 6.6 GB, learned, until it has been read", learned.total, peer, Target::AtLeast(1.0));
    within_bound(report, "The agent's memory meanwhile, at its peak", peak, (300.0, "MiB"));
}

pub fn outages(bench: &Bench, report: &mut Report) {
    let run = || {
        let mut site = Upheaval::start(&bench.binary, "1h");
        site.add_job(1, 4000);
        let longest = |site: &Upheaval, fault: &dyn Fn()| {
            let from = site.job(1).reads.len();
            fault();
            (0..5).for_each(|_| site.await_reads(1));
            site.job(1).longest(from)
        };
        let killed =
            (0..10).map(|_| longest(&site, &|| drop(site.node.run("systemctl kill --signal KILL soci-proxy-agent"))));
        [killed.fold(0.0, f64::max), longest(&site, &|| site.silence_proxy(true))]
    };
    let [killed, silent] = thread::scope(|scope| scope.spawn(run).join()).expect("no job meets an error");
    within_bound(report, "The longest read when the proxy falls silent for good", silent, (10.0, "s"));
    within_bound(report, "The longest read through ten kills of the agent", killed, (3.0, "s"));

    let site = Site::new(bench, |launch| launch.variables([("SOCI_PROXY_MIN_LAYER_SIZE", "1MiB")]));
    let node = site.node(&["--finish-after", "1h"]);
    within_bound(report, "The agent's memory at rest", node.agent_memory(), (50.0, "MiB"));
    for nth in 0..10 {
        let path = |file: u64| format!("usr/lib/python3/packages/package{}/module_{nth}_{file}.py", file / 50);
        let files = Vec::from_iter((0..100_000).map(|file| (path(file), rig::noise(file, 100))));
        let layer = Layer::gzip(&archive(&Vec::from_iter(files.iter().map(|(name, bytes)| (&**name, &bytes[..])))));
        bench.origin.push("many", &nth.to_string(), &Image::new(&[Layer::installed("base"), layer]));
        let image = format!("{REGISTRY}/many:{nth}");
        node.cri_pull(&image, "");
        node.run(&image, &["sh", "-c", "find / -xdev -size +1G"]);
    }
    assert_eq!(node.fuse_mounts(), 11);
    within_bound(report, "The same, with ten lazy images of 100,000 files", node.agent_memory(), (300.0, "MiB"));
    node.finish();
    thread::sleep(Duration::from_secs(15));
    within_bound(report, "The same, once they are finished", node.agent_memory(), (50.0, "MiB"));
}
