//! A thousand nodes, each replaying the requests of a real start as fast as they are answered.

use std::{io, time::Instant};

use futures_util::future::try_join_all;
use rig::{Node, Snapshotter};

use crate::{
    bench::{Bench, REPOSITORY, peak_mib},
    generator::Connection,
    report::{Report, Target},
};

const NODES: usize = 1000;

pub fn measure(bench: &Bench, report: &mut Report) {
    let mut proxy = bench.proxy(&[]);
    assert_eq!(proxy.soci_indexes(REPOSITORY, &bench.image.manifest.digest).len(), 1);
    proxy.stop();
    proxy.restart(&["--log-level", "debug"]);
    let (node, image) =
        (Node::start(&bench.network, Snapshotter::Soci), format!("proxy.test:5000/origin.test/{REPOSITORY}:v1"));
    node.pull(&image);
    bench.pytorch.run(&node, &image);
    drop(node);
    let request = |line: &str| {
        let (path, rest) = line.split_once("method=GET path=\"")?.1.split_once('"')?;
        let range = rest.split('"').nth(1).map(|range| format!("Range: {range}\r\n")).unwrap_or_default();
        let filter =
            if path.contains("/referrers/") { "?artifactType=application/vnd.amazon.soci.index.v1%2Bjson" } else { "" };
        Some(format!("GET {path}{filter} HTTP/1.1\r\nHost: localhost\r\n{range}\r\n"))
    };
    let requests: Vec<_> = proxy.daemon.log().lines().filter_map(request).collect();
    proxy.restart(&[]);

    let node = async |_| {
        let (mut connection, mut answers) = (Connection::open(&proxy.address).await?, Vec::new());
        for request in &requests {
            let asked_at = Instant::now();
            let answer = connection.ask(request, true).await?;
            answers.push((asked_at.elapsed().as_secs_f64(), answer.status, answer.length));
        }
        Ok::<_, io::Error>(answers)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
    let started = Instant::now();
    let mut answers = runtime.block_on(try_join_all((0..NODES).map(node))).expect("whole answers").concat();
    let (time, errors) =
        (started.elapsed().as_secs_f64(), answers.iter().filter(|(_, status, _)| *status >= 300).count());
    answers.sort_by(|one, other| one.0.total_cmp(&other.0));
    let [p50, p99] = [50, 99].map(|percent| answers[answers.len() * percent / 100].0 * 1e3);
    let gigabytes = answers.iter().map(|(.., length)| *length as f64).sum::<f64>() / 1e9;
    let ours = format!(
        "{errors} errors; {gigabytes:.0} GB in {time:.0} s; p50 {p50:.0} ms, p99 {p99:.0} ms; {:.0} MiB at the peak",
        peak_mib(&proxy)
    );
    let peer = format!("Requests: {}", answers.len());
    report.add(
        "1,000 nodes replaying a real start on one replica",
        ours,
        peer,
        errors as f64 / answers.len() as f64,
        Target::AtMost(0.0),
    );
}
