//! Random ranges of a cached blob. Each server has one core, and the generator another.

use std::path::Path;

use rig::{Client, Launch};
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

pub fn measure(bench: &Bench, earlier: Option<&Path>, report: &mut Report) {
    let blob = rig::noise(1, BLOB);
    let path = bench.origin.push_blob(REPOSITORY, &blob);
    let start = || (bench.proxy(&[]), bench.launch(&["--memory-size", "0"]).start(), Nginx::start(&bench.origin.url()));
    let (memory, disk, nginx) = on_core(0, start);
    let servers = [&memory.address, &disk.address, &nginx.address];
    servers.iter().for_each(|server| assert!(Client::new(server).get(&path).body == blob));
    rustix::fs::sync();

    let before = bench.origin.blob_bytes();
    for ((name, length), discards) in [false, true].into_iter().flat_map(|discards| SIZES.map(|size| (size, discards)))
    {
        let rate = |address: &String| {
            on_core(1, || Load { address, path: &path, headers: "", blob: &blob, length, discards }.rate())
        };
        let [memory, disk, theirs] = bench.medians(|| in_turns(|| servers.map(rate)));
        let rows = match discards {
            false => vec![("memory", memory, Target::AtLeast(1.2)), ("disk, checked", disk, Target::AtLeast(0.6))],
            true => vec![("memory, to a client that discards them unread", memory, Target::None)],
        };
        for (source, ours, target) in rows {
            let (measure, peer) =
                (format!("Warm {name} ranges from {source}"), format!("nginx: {}", show(theirs, length)));
            report.add(&measure, show(ours, length), peer, ours / theirs, target);
        }
    }
    assert_eq!(bench.origin.blob_bytes(), before, "every cache was warm");
    if let Some(binary) = earlier {
        against_earlier(bench, binary, (&path, &blob), [&memory.address, &disk.address], report);
    }
}

/// The ratios to nginx depend on the machine, so only an earlier release in the same run shows whether speed was lost.
fn against_earlier(bench: &Bench, binary: &Path, (path, blob): (&str, &[u8]), ours: [&String; 2], report: &mut Report) {
    for ((source, flags), ours) in [("memory", &[][..]), ("disk", &["--memory-size", "0"])].into_iter().zip(ours) {
        let earlier = on_core(0, || Launch { binary: binary.into(), ..bench.launch(flags) }.start());
        assert!(earlier.get(path).body == blob);
        rustix::fs::sync();
        for (name, length) in SIZES {
            let rate = |address: &String| {
                on_core(1, || Load { address, path, headers: "", blob, length, discards: false }.rate())
            };
            let [ours, theirs] = bench.medians(|| in_turns(|| [ours, &earlier.address].map(rate)));
            let (measure, peer) =
                (format!("Warm {name} ranges from {source}"), format!("The earlier release: {}", show(theirs, length)));
            report.add(&measure, show(ours, length), peer, ours / theirs, Target::AtLeast(0.9));
        }
    }
}

/// The proxy, its builds, the origin and the client share all cores.
pub fn while_indexing(bench: &Bench, report: &mut Report) {
    const TURNS: usize = 8;
    let blob = rig::noise(1, BLOB);
    let path = bench.origin.push_blob(REPOSITORY, &blob);
    let [idle, busy] = bench.medians(|| {
        let proxy = bench.proxy(&[]);
        assert!(proxy.get(&path).body == blob);
        let load = Load {
            address: &proxy.address,
            path: &path,
            headers: "",
            blob: &blob,
            length: SIZES[1].1,
            discards: false,
        };
        let p99 = || {
            let mut times = Vec::from_iter((0..TURNS).flat_map(|_| load.times()));
            times.sort();
            times[times.len() * 99 / 100].as_secs_f64() * 1e3
        };
        rustix::fs::sync();
        let idle = p99();
        let image = format!("origin.test/{REPOSITORY}:v1");
        let building = || {
            let layers = proxy.admin.get(&format!("/api/v1/image?name={image}")).json()["images"][0]["layers"].take();
            [1, 2].iter().all(|&large| layers[large]["state"] == "building")
        };
        proxy.admin.post("/api/v1/warm", &serde_json::json!({ "image": image })).expect(202);
        rig::eventually("two layers are being indexed", || building().then_some(()));
        let busy = p99();
        assert!(building(), "both builds lasted through the measure");
        [idle, busy]
    });
    let (ours, peer) = (format!("{busy:.1} ms"), format!("With no build: {idle:.1} ms"));
    report.add(
        "p99 of warm 1.5 MiB ranges while two layers are being indexed",
        ours,
        peer,
        busy / idle,
        Target::AtMost(3.0),
    );
}
