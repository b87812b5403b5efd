//! The PyTorch image with zstd layers, and what their gzip copies cost.

use std::thread;

use bytes::Bytes;
use rig::{Image, Layer, media_type, output};

use crate::{
    bench::{Bench, peak_mib, seconds},
    report::{Report, Target},
    scale::{header, push_in_pieces},
    site::Site,
    start::{alone, faster, longer},
    workload::Workload,
};

const MEMORY_TIER_MIB: f64 = 64.0;
const ALLOWANCE_MIB: f64 = 512.0;

fn site(bench: &Bench) -> Site<'_> {
    Site::new(bench, |launch| launch.variables([("SOCI_PROXY_LAZY_ZSTD", "true")]))
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let gzip = &bench.pytorch;
    let image = Image::new(&Vec::from_iter(gzip.image.layers.iter().map(Layer::as_zstd)));
    let zstd = &Workload { repository: "ml/zstd", image, command: gzip.command.clone(), ..*gzip };
    bench.origin.push(zstd.repository, zstd.tag, &zstd.image);
    let [learned, as_gzip, alone, first, copying, unlearned, copies] = bench.medians(|| {
        let first = first_node(bench, zstd);
        let (alone, own) = (alone(bench, zstd).0.total, site(bench));
        let copying = seconds(|| own.warm(zstd));
        let [unlearned, _] = [(); 2].map(|()| own.teach(zstd, &[]).total);
        let (learned, layers) = (own.learned(zstd, &[]).total, own.inspect(zstd)["layers"].take());
        let copies = layers.as_array().into_iter().flatten().filter_map(|layer| layer["gzip_copy"]["size"].as_f64());
        drop(own);
        let own = site(bench);
        (0..2).for_each(|_| _ = own.teach(gzip, &[]));
        [learned, own.learned(gzip, &[]).total, alone, first, copying, unlearned, copies.sum()]
    });
    let peer = ("containerd alone, on the zstd image", alone);
    longer(report, "PyTorch as zstd: a start, learned", learned, ("As gzip, learned", as_gzip), Target::AtMost(1.15));
    faster(report, "The same", learned, peer, Target::AtLeast(4.0));
    faster(report, "The first node, empty cache", first, peer, Target::AtLeast(1.0));
    longer(report, "The first lazy start, once the copies are made", unlearned, peer, Target::None);

    let cores = thread::available_parallelism().map_or(1, usize::from) as f64;
    let [copied, pulled] = [copying * cores, alone].map(|seconds| zstd.image.size() as f64 / seconds / 1e6);
    let (ours, theirs) = (format!("{copied:.0} MB/s"), format!("containerd alone: {pulled:.0} MB/s"));
    report.add("The zstd layers that one core copies", ours, theirs, copied / pulled, Target::None);
    let as_gzip = gzip.image.size() as f64;
    let (ours, theirs) = (format!("{:.0} MB", copies / 1e6), format!("The gzip image: {:.0} MB", as_gzip / 1e6));
    report.add("The copies' size", ours, theirs, copies / as_gzip, Target::AtMost(1.25));
}

pub fn memory(bench: &Bench, report: &mut Report) {
    for gigabytes in [10, 100] {
        let beyond = memory_for(bench, gigabytes);
        let measure = format!("Peak memory beyond the memory tier, copying a layer of {gigabytes} GB");
        let (ours, limit) = (format!("{beyond:.0} MiB"), format!("The allowance: {ALLOWANCE_MIB} MiB"));
        report.add(&measure, ours, limit, beyond / ALLOWANCE_MIB, Target::AtMost(1.0));
    }
}

/// The node starts lazily or pulls in full, as the proxy decides.
fn first_node(bench: &Bench, workload: &Workload) -> f64 {
    let (site, image) = (site(bench), workload.name_at_origin());
    let node = site.node(&[]);
    let time = seconds(|| {
        node.cri_pull(&image, "");
        workload.run(&node, &image);
    });
    eprintln!("  the first node: {time:.1} s, with {} lazy layers", node.fuse_mounts());
    time
}

/// The layer repeats one frame, which has the largest window that is allowed. A fiftieth of it is incompressible.
fn memory_for(bench: &Bench, gigabytes: usize) -> f64 {
    const FRAME: usize = 250_000_384;
    let unit = Vec::from_iter((0..250).flat_map(|seed| [&rig::noise(seed, 20_000)[..], &[0; 980_002]].concat()));
    let unit = Bytes::from(unit).slice(..FRAME);
    let mut compressor = zstd::bulk::Compressor::new(1).expect("a level");
    compressor.window_log(27).and_then(|()| compressor.include_contentsize(false)).expect("valid parameters");
    let plain = [header("weights", (4 * gigabytes * FRAME) as u64), unit, vec![0; 1024].into()];
    let compressed = plain.each_ref().map(|part| compressor.compress(part).expect("memory").into());
    let repeat = |[head, unit, tail]: [Bytes; 3]| [vec![head], vec![unit; 4 * gigabytes], vec![tail]].concat();
    let manifest = push_in_pieces(bench, media_type::ZSTD, repeat(compressed), &repeat(plain));

    let proxy = bench.proxy(&["--lazy-zstd", "--memory-size", &format!("{MEMORY_TIER_MIB}MiB")]);
    // The copy may take longer than a node would wait.
    output(proxy.command("warm").arg(format!("origin.test/scale@{}", manifest.digest)));
    assert_eq!(proxy.soci_indexes("scale", &manifest.digest).len(), 1);
    peak_mib(&proxy) - proxy.metric(r#"soci_proxy_cache_size_bytes{tier="memory""#) / f64::from(1 << 20)
}
