use std::{fs, process::Command};

use rig::{installed, output};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
};

pub fn measure(bench: &Bench, report: &mut Report) {
    let (layer, folder) = (installed("layers/torch.tar.gz"), rig::scratch());
    let megabytes = fs::read(&layer).expect("the layer, now in the page cache").len() as f64 / 1e6;
    let (mut ours, mut reference) = (Command::new(&bench.binary), Command::new(installed("bin/reference")));
    ours.arg("ztoc").arg(&layer).arg("--output").arg(folder.path().join("ours"));
    reference.args(["build", "gzip", "4194304"]).arg(&layer).arg(folder.path().join("theirs"));
    let [ours, theirs] =
        bench.medians(|| [&mut ours, &mut reference].map(|builder| megabytes / seconds(|| drop(output(builder)))));
    let peer = format!("The reference builder: {theirs:.0} MB/s");
    report.add("Index build of the torch layer", format!("{ours:.0} MB/s"), peer, ours / theirs, Target::AtLeast(4.0));
}
