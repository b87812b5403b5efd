//! Random ranges of a cached blob. Each server has one core, and the generator another.

use rig::Client;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{
    bench::{Bench, REPOSITORY},
    generator::Load,
    nginx::Nginx,
    report::{Report, Target},
};

/// Far more than any processor cache holds.
const BLOB: usize = 256 << 20;

/// Runs `work` on the nth core that we may use. Processes that it starts stay there.
pub fn on_core<T>(nth: usize, work: impl FnOnce() -> T) -> T {
    let (allowed, mut one) = (sched_getaffinity(None).expect("our cores"), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth).expect("two cores"));
    sched_setaffinity(None, &one).expect("one of our cores");
    let result = work();
    sched_setaffinity(None, &allowed).expect("our cores");
    result
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let blob = rig::noise(1, BLOB);
    let path = bench.origin.push_blob(REPOSITORY, &blob);
    let (proxy, nginx) = on_core(0, || (bench.proxy(&[]), Nginx::start(&bench.origin.url())));
    let servers = [&proxy.address, &nginx.address];
    servers.iter().for_each(|server| assert!(Client::new(server).get(&path).body == blob));

    let before = bench.origin.blob_bytes();
    for (name, length) in [("64 KiB", 64 << 10), ("1.5 MiB", 3 << 19)] {
        let rate =
            |address: &String| on_core(1, || Load { address, path: &path, headers: "", blob: &blob, length }.rate());
        let [ours, theirs] = bench.medians(|| servers.map(rate));
        let show = |rate: f64| format!("{rate:.0}/s, {:.1} GB/s", rate * length as f64 / 1e9);
        let peer = format!("nginx: {}", show(theirs));
        report.add(&format!("Warm {name} ranges, one core"), show(ours), peer, ours / theirs, Target::AtLeast(1.0));
    }
    assert_eq!(bench.origin.blob_bytes(), before, "both caches were warm");
}
