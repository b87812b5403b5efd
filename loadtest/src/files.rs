//! The long run of the test that compares lazy mounts of random layers with full pulls.

use std::time::Duration;

use rig::Differential;

use crate::{
    bench::Bench,
    report::{Report, Target},
};

const STACKS: u64 = 1000;

pub fn measure(bench: &Bench, seed: u64, report: &mut Report) {
    let mut latency = Duration::ZERO;
    bench.origin.behave(|origin| std::mem::swap(&mut origin.latency, &mut latency));
    let tally =
        Differential::start(&bench.network, &bench.origin, &bench.binary).run(seed * STACKS..(seed + 1) * STACKS);
    bench.origin.behave(|origin| origin.latency = latency);
    tally.differences.iter().for_each(|difference| eprintln!("{difference}"));

    let (same, stacks) = (tally.stacks - tally.differences.len(), tally.stacks);
    let ours = format!("{same}, of which containerd cannot unpack {}", tally.refused);
    let share = same as f64 / stacks as f64;
    report.add("Random stacks that equal a full pull", ours, format!("Stacks: {stacks}"), share, Target::AtLeast(1.0));
    let (lazy, large) = (tally.lazy_layers, tally.large_layers);
    let peer = format!("Large enough to be indexed: {large}");
    report.add("Their layers that were lazy", lazy.to_string(), peer, lazy as f64 / large as f64, Target::None);
}
