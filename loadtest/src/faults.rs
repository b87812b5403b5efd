//! The long fault run.

use std::thread;

use rig::{Storm, Survived};

use crate::{
    bench::Bench,
    report::{Report, Target},
};

/// On a thread of its own, which takes its namespaces with it.
pub fn measure(bench: &Bench, seed: u64, report: &mut Report) {
    const FAULTS: usize = 1000;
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
