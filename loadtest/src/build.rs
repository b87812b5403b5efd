use std::{fs, process::Command};

use rig::{installed, output};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
};

/// The stages of `ztoc --stats` that are one thread each.
const SERIAL_STAGES: [&str; 3] = ["reader", "spans", "diff-id"];

pub fn measure(bench: &Bench, report: &mut Report) {
    let (layer, folder) = (installed("layers/torch.tar.gz"), rig::scratch());
    let megabytes = fs::read(&layer).expect("the layer, now in the page cache").len() as f64 / 1e6;
    let [mut parallel, mut serial] = ["2", "1"].map(|threads| {
        let mut ours = Command::new(&bench.binary);
        ours.arg("ztoc")
            .arg(&layer)
            .args(["--stats", "--threads", threads, "--output"])
            .arg(folder.path().join("ours"));
        ours
    });
    let mut reference = Command::new(installed("bin/reference"));
    reference.args(["build", "gzip", "4194304"]).arg(&layer).arg(folder.path().join("theirs"));
    let mut rapidgzip = Command::new(installed("rapidgzip/bin/rapidgzip"));
    rapidgzip.args(["-P", "2", "--verify", "--force", "--export-index"]).arg(folder.path().join("index")).arg(&layer);

    let run = |command: &mut Command| {
        let mut printed = String::new();
        let speed = megabytes / seconds(|| printed = output(command));
        (speed, printed)
    };
    let [ours, theirs, rapid, total, serial_total, stages @ ..] = bench.medians(|| {
        let [(ours, stats), (_, serial_stats), (theirs, _), (rapid, _)] =
            [&mut parallel, &mut serial, &mut reference, &mut rapidgzip].map(run);
        assert_eq!(stats.lines().next(), serial_stats.lines().next(), "the zTOC depends on the number of threads");
        let [reader, spans, diff_id] = SERIAL_STAGES.map(|stage| cpu(&stats, stage));
        [ours, theirs, rapid, cpu(&stats, "total"), cpu(&serial_stats, "total"), reader, spans, diff_id]
    });

    let (measure, speed) = ("Index build of the torch layer, two threads", format!("{ours:.0} MB/s"));
    let peer = format!("The reference builder: {theirs:.0} MB/s");
    report.add(measure, speed.clone(), peer, ours / theirs, Target::AtLeast(7.0));
    let peer = format!("rapidgzip's own index, with no SHA-256 or tar: {rapid:.0} MB/s");
    report.add(measure, speed, peer, ours / rapid, Target::None);

    let peer = format!("The serial pass: {serial_total:.2} s");
    let (measure, ours) = ("Parallel inflate: total CPU time", format!("{total:.2} s"));
    report.add(measure, ours, peer.clone(), total / serial_total, Target::AtMost(1.5));
    let (busiest, stage) = stages.into_iter().zip(SERIAL_STAGES).max_by(|a, b| a.0.total_cmp(&b.0)).expect("stages");
    let (measure, ours) = ("Parallel inflate: busiest serial stage", format!("{busiest:.2} s ({stage})"));
    report.add(measure, ours, peer, busiest / serial_total, Target::AtMost(0.25));
}

/// In seconds.
fn cpu(stats: &str, stage: &str) -> f64 {
    let figure = stats.lines().find_map(|line| line.strip_prefix(stage)?.split_whitespace().next()?.parse().ok());
    figure.unwrap_or_else(|| panic!("no time for {stage} in:\n{stats}"))
}
