//! What an empty cache costs the origin, and the proxy.

use std::{io, thread};

use rig::{Layer, Proxy};

use crate::{
    bench::{Bench, REPOSITORY, peak_mib},
    report::{Report, Target},
};

const CLIENTS: usize = 32;
const MEMORY_TIER_MIB: f64 = 256.0;
const ALLOWANCE_MIB: f64 = 256.0;

pub fn download(proxy: &Proxy, layer: &Layer) {
    let answer = proxy.open(&format!("/v2/{REPOSITORY}/blobs/{}", layer.digest));
    let received = io::copy(&mut io::BufReader::with_capacity(1 << 20, answer), &mut io::sink());
    assert_eq!(received.expect("a whole body"), layer.bytes.len() as u64);
}

pub fn crowd(bench: &Bench, report: &mut Report) {
    let (proxy, layer, before) = (bench.proxy(&[]), &bench.image.layers[2], bench.origin.blob_bytes());
    thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(|| download(&proxy, layer)))));
    let (sent, size) = ((bench.origin.blob_bytes() - before) as f64, layer.bytes.len() as f64);
    let (ours, peer) = (format!("{:.1} MB", sent / 1e6), format!("The blob: {:.1} MB", size / 1e6));
    report.add(
        &format!("Origin bytes, {CLIENTS} clients at once on a cold blob"),
        ours,
        peer,
        sent / size,
        Target::AtMost(1.02),
    );
}

/// The image is twelve times the memory tier, which is therefore full at the peak.
fn beyond_the_tier(bench: &Bench) -> f64 {
    let proxy = bench.proxy(&["--memory-size", &format!("{MEMORY_TIER_MIB}MiB")]);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(proxy.soci_indexes(REPOSITORY, &bench.image.manifest.digest).len(), 1));
        for layer in bench.image.layers.iter().flat_map(|layer| [layer; 4]) {
            scope.spawn(|| (0..2).for_each(|_| download(&proxy, layer)));
        }
    });
    peak_mib(&proxy) - MEMORY_TIER_MIB
}

pub fn memory(bench: &Bench, report: &mut Report) {
    let [beyond] = bench.medians(|| [beyond_the_tier(bench)]);
    let (ours, limit) = (format!("{beyond:.0} MiB"), format!("The allowance: {ALLOWANCE_MIB} MiB"));
    let measure = "Peak memory beyond the memory tier, indexing the image while four clients pull it";
    report.add(measure, ours, limit, beyond / ALLOWANCE_MIB, Target::AtMost(1.0));
}
