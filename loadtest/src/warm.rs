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
pub const BLOB: usize = 256 << 20;
/// A small read, and the usual compressed span.
pub const SIZES: [(&str, usize); 2] = [("64 KiB", 64 << 10), ("1.5 MiB", 3 << 19)];

pub fn show(rate: f64, length: usize) -> String {
    format!("{rate:.0}/s, {:.1} GB/s", rate * length as f64 / 1e9)
}

/// Runs `work` on the nth core that we may use. Processes that it starts stay there.
pub fn on_core<T>(nth: usize, work: impl FnOnce() -> T) -> T {
    let (allowed, mut one) = (sched_getaffinity(None).expect("our cores"), CpuSet::new());
    one.set((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).nth(nth).expect("two cores"));
    sched_setaffinity(None, &one).expect("one of our cores");
    let result = work();
    sched_setaffinity(None, &allowed).expect("our cores");
    result
}

/// The mean of several short turns each.
pub fn in_turns<const N: usize>(turn: impl Fn() -> [f64; N]) -> [f64; N] {
    const TURNS: u8 = 6;
    let turns: Vec<_> = (0..TURNS).map(|_| turn()).collect();
    std::array::from_fn(|nth| turns.iter().map(|turn| turn[nth]).sum::<f64>() / f64::from(TURNS))
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let blob = rig::noise(1, BLOB);
    let path = bench.origin.push_blob(REPOSITORY, &blob);
    let (proxy, nginx) = on_core(0, || (bench.proxy(&[]), Nginx::start(&bench.origin.url())));
    let servers = [&proxy.address, &nginx.address];
    servers.iter().for_each(|server| assert!(Client::new(server).get(&path).body == blob));

    let before = bench.origin.blob_bytes();
    for ((name, length), discards) in [false, true].into_iter().flat_map(|discards| SIZES.map(|size| (size, discards)))
    {
        let rate = |address: &String| {
            on_core(1, || Load { address, path: &path, headers: "", blob: &blob, length, discards }.rate())
        };
        let [ours, theirs] = bench.medians(|| in_turns(|| servers.map(rate)));
        let peer = format!("nginx: {}", show(theirs, length));
        let client = if discards { "discards them unread" } else { "reads them" };
        report.add(
            &format!("Warm {name} ranges, to a client that {client}"),
            show(ours, length),
            peer,
            ours / theirs,
            Target::AtLeast(1.0),
        );
    }
    assert_eq!(bench.origin.blob_bytes(), before, "both caches were warm");
}
