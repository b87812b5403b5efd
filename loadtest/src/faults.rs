//! The long fault runs.

use std::{array, thread};

use rig::{Endured, Storm, Survived, Upheaval};

use crate::{
    bench::Bench,
    report::{Report, Target},
};

const FAULTS: usize = 1000;
/// A node mostly waits after a fault, so this many share the faults, each with replicas of its own.
const NODES: usize = 4;

/// On a thread of its own, which takes its namespaces with it.
pub fn measure(bench: &Bench, seed: u64, report: &mut Report) {
    let storm = Storm { binary: &bench.binary, seed, faults: FAULTS, mob: 2000 };
    let Survived { checked, failed, at_rest: [before, after] } =
        thread::scope(|scope| scope.spawn(|| storm.run()).join()).expect("no fault breaks a promise");
    let ours = format!(
        "{checked} right, {failed} failed, none wrong; descriptors, tasks and MiB from {before:?} to {after:?}"
    );
    report.add(
        &format!("Answers through {FAULTS} faults, seed {seed}"),
        ours,
        "All answers".into(),
        checked as f64 / (checked + failed) as f64,
        Target::None,
    );
}

/// The run panics at a job's first error or wrong byte.
pub fn on_a_node(bench: &Bench, seed: u64, report: &mut Report) {
    let run = |nth: usize| Upheaval::start(&bench.binary, "4s").run(seed * NODES as u64 + nth as u64, FAULTS / NODES);
    let (reads, while_lazy) = thread::scope(|scope| {
        let runs: [_; NODES] = array::from_fn(|nth| scope.spawn(move || run(nth)));
        let endured = runs.map(|run| run.join().expect("no job meets an error"));
        endured.iter().fold((0, 0), |sum, Endured { reads, while_lazy }| (sum.0 + reads, sum.1 + while_lazy))
    });
    let (measure, ours) = (
        format!("Faults under jobs, seed {seed}, that met an unfinished pull"),
        format!("{while_lazy}; {reads} reads, none failed or wrong"),
    );
    report.add(&measure, ours, format!("All faults: {FAULTS}"), while_lazy as f64 / FAULTS as f64, Target::None);
}
