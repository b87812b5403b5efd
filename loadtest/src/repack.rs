//! Full pulls of repacked copies, and what it costs to make them.

use std::{
    fs,
    process::Command,
    thread,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use rig::{Daemon, Network, Node, Registry, Snapshotter, media_type, output};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
    scale::{header, push_in_pieces},
    site::{REGISTRY, Site},
    start::{faster, longer},
    workload::Workload,
};

const PIECE: &str = "256MiB";
const ALLOWANCE_MIB: f64 = 1024.0;
const IN_TURN: [&str; 2] = ["--pull", "containerd"];
const IN_CHUNKS: [&str; 3] = ["--pull", "containerd", "--parallel-fetch"];
const IN_PARALLEL: [&str; 3] = ["--pull", "containerd", "--parallel-unpack"];

fn registry(bench: &Bench) -> Registry {
    Registry::at(&bench.network, &format!("{}:5003", Network::HOST))
}

/// Runs a command, with a home of its own, and returns its seconds and its peak memory in MiB.
fn cost(command: &mut Command) -> [f64; 2] {
    let (home, mut peak) = (rig::scratch(), 0.0);
    let time = seconds(|| {
        let mut run = Daemon::start("the copy", command.env("HOME", home.path()));
        while let Some(mib) = run.memory_while_running("VmHWM") {
            peak = mib;
            thread::sleep(Duration::from_millis(20));
        }
        assert!(run.exit_status().success());
    });
    [time, peak]
}

fn publish(bench: &Bench, repository: &str, to: &Registry, arguments: &[&str]) -> [f64; 2] {
    let mut command = Daemon::command(&bench.binary);
    command.args(["publish", &format!("from.test/{repository}:v1"), "--to", &format!("to.test/{repository}")]);
    command.args(["--upstream", &format!("from.test={}", bench.origin.url())]);
    cost(command.args(["--upstream", &format!("to.test={}", to.url)]).args(arguments))
}

/// As root, skopeo would keep its cache in the machine's own folder.
fn skopeo(bench: &Bench, repository: &str, to: &Registry) -> [f64; 2] {
    let mut command = Daemon::command("unshare");
    command.args(["--mount", "sh", "-c", r#"mount -t tmpfs tmpfs /var/lib && exec skopeo "$@""#, "skopeo"]);
    command.args(["copy", "--insecure-policy", "--src-tls-verify=false", "--dest-tls-verify=false"]);
    command.args(["--dest-compress-format", "zstd", "--dest-compress-level", "3"]);
    let places = [bench.origin.address(), to.url.trim_start_matches("http://")];
    cost(command.args(places.map(|place| format!("docker://{place}/{repository}:v1"))))
}

/// Runs `work` on each image, with the speed-up that its pull is to reach.
fn with_each_image(bench: &Bench, mut work: impl FnMut(&Workload, f64)) {
    for (workload, reach) in [(&bench.pytorch, 2.5), (&Workload::serving(&bench.pytorch), 2.0)] {
        bench.origin.push(workload.repository, "v1", &workload.image);
        bench.with_origin_near(|| work(workload, reach));
    }
}

pub fn full_pulls(bench: &Bench, report: &mut Report) {
    with_each_image(bench, |workload, reach| pulls(bench, workload, reach, report));
}

pub fn measure(bench: &Bench, report: &mut Report) {
    with_each_image(bench, |workload, _| repacking(bench, workload, report));
    large_layer(bench, report);
}

fn repacking(bench: &Bench, Workload { name, repository, .. }: &Workload, report: &mut Report) {
    let [ours, peak, split, theirs] = bench.medians(|| {
        let [ours, peak] = publish(bench, repository, &registry(bench), &["--repack"]);
        let [split, _] = publish(bench, repository, &registry(bench), &["--split", PIECE]);
        [ours, peak, split, skopeo(bench, repository, &registry(bench))[0]]
    });
    faster(report, &format!("{name}: repacking"), ours, ("skopeo", theirs), Target::AtLeast(1.0));
    faster(report, "The same, split", split, ("skopeo", theirs), Target::None);
    within_allowance(report, "Its peak memory", peak);
}

fn within_allowance(report: &mut Report, measure: &str, peak: f64) {
    let (ours, limit) = (format!("{peak:.0} MiB"), format!("The allowance: {ALLOWANCE_MIB} MiB"));
    report.add(measure, ours, limit, peak / ALLOWANCE_MIB, Target::AtMost(1.0));
}

fn pulls(bench: &Bench, workload: &Workload, reach: f64, report: &mut Report) {
    let (registry, repository) = (registry(bench), workload.repository);
    registry.push(repository, "v1", &workload.image);
    publish(bench, repository, &registry, &["--repack"]);
    publish(bench, repository, &registry, &["--split", PIECE, "--tag", "v1-split"]);
    let site = Site::in_front_of(bench, &registry.url, 5000, |launch| launch);
    let [original, copy, split] = ["v1", "v1-zstd", "v1-split"].map(|tag| format!("{REGISTRY}/{repository}:{tag}"));
    // These pulls also warm the proxy.
    let [whole, _, pieces] = [&original, &copy, &split].map(|image| unpacks(&site, workload, image));

    let pull = |node: Node, image: &str| seconds(|| node.cri_pull(image, ""));
    let [before, in_turn, in_parallel, cut] = bench.medians(|| {
        // With a number of downloads of its own, CRI does not use the transfer service.
        let local = Node::boot(&bench.network, Snapshotter::Overlay);
        local.write(
            "/etc/containerd/config.toml",
            "version = 3\n[plugins.'io.containerd.cri.v1.images']\nmax_concurrent_downloads = 20\n",
        );
        [
            pull(site.set_up(local, &IN_CHUNKS), &original),
            pull(site.node(&IN_TURN), &copy),
            pull(site.node(&IN_PARALLEL), &copy),
            pull(site.node(&IN_PARALLEL), &split),
        ]
    });
    let peer = ("The original, with CRI's own pull in chunks", before);
    let title = format!("{}: a full pull of the copy, unpacked in parallel", workload.name);
    faster(report, &title, in_parallel, peer, Target::AtLeast(reach));
    faster(report, "The same, unpacked in turn", in_turn, peer, Target::None);
    longer(report, "The split copy", cut, ("The unsplit one", in_parallel), Target::AtMost(1.1));

    // An agent leaves every layer to containerd if it has no index.
    output(&mut site.proxy.command("stop-lazy"));
    let [with_agent] = bench.medians(|| [pull(site.node(&[]), &copy)]);
    faster(report, "The copy, left to containerd by the agent", with_agent, peer, Target::None);

    let slowest = |times: &mut dyn Iterator<Item = &f64>| times.copied().fold(0.0, f64::max);
    let (peer, singles) = (("The original's", slowest(&mut whole.iter())), single_files(&registry, repository));
    let mut mixed = pieces.iter().zip(&singles).filter(|(_, is_single)| !**is_single).map(|(time, _)| time);
    let title = format!("The slowest unpack of its {} layers, alone", pieces.len());
    faster(report, &title, slowest(&mut pieces.iter()), peer, Target::None);
    faster(report, "The same, of those that are not one file", slowest(&mut mixed), peer, Target::AtLeast(6.0));
}

/// Returns the seconds that each layer takes to unpack, once all have been downloaded, and checks that the workload runs.
fn unpacks(site: &Site<'_>, workload: &Workload, image: &str) -> Vec<f64> {
    let node = site.node(&IN_TURN);
    output(node.ctr("content fetch --hosts-dir /etc/containerd/certs.d").arg(image));
    let digest = node.digest_of(image);
    seconds(|| drop(output(node.ctr("snapshots unpack").arg(digest))));
    let snapshots = fs::read_dir(node.path("/var/lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots"));
    let made = snapshots.expect("the snapshots").map(|own| own?.metadata()?.created()).chain([Ok(SystemTime::now())]);
    let mut made = made.collect::<Result<Vec<_>, _>>().expect("a file system with times of birth");
    made.sort();
    workload.run(&node, image);
    let times =
        Vec::from_iter(made.windows(2).map(|pair| pair[1].duration_since(pair[0]).expect("sorted").as_secs_f64()));
    eprintln!("  the layers of {image}: {times:.1?}");
    times
}

/// For each layer of the split copy, whether four fifths of it are one file.
fn single_files(registry: &Registry, repository: &str) -> Vec<bool> {
    let manifest =
        registry.client.with("accept", media_type::MANIFEST).get(&format!("/v2/{repository}/manifests/v1-split"));
    let is_single = |layer: &serde_json::Value| {
        let blob =
            registry.client.get(&format!("/v2/{repository}/blobs/{}", layer["digest"].as_str().expect("a digest")));
        let mut archive = tar::Archive::new(zstd::Decoder::new(&blob.body[..]).expect("zstd"));
        let sizes = Vec::from_iter(archive.entries().expect("an archive").map(|entry| entry.expect("an entry").size()));
        sizes.iter().max().is_some_and(|largest| 5 * largest > 4 * sizes.iter().sum::<u64>())
    };
    manifest.json()["layers"].as_array().expect("layers").iter().map(is_single).collect()
}

/// The layer has 800 files, in each of which one gzip member repeats. A twentieth of it is incompressible.
fn large_layer(bench: &Bench, report: &mut Report) {
    let unit = Bytes::from_iter((0..125).flat_map(|seed| [&rig::noise(seed, 50_000)[..], &[0; 950_448]].concat()));
    let file = |nth| [header(&format!("weights-{nth}"), unit.len() as u64), unit.clone()];
    let plain = Vec::from_iter((0..800).flat_map(file).chain([vec![0; 1024].into()]));
    let member = rig::gzip(&unit);
    let compressed = plain.iter().map(|part| if part.len() == unit.len() { member.clone() } else { rig::gzip(part) });
    push_in_pieces(bench, media_type::GZIP, compressed.collect(), &plain);
    for (title, arguments) in [("repacking", &["--repack"][..]), ("splitting", &["--split", PIECE])] {
        let [time, peak] = bench.with_origin_near(|| publish(bench, "scale", &registry(bench), arguments));
        within_allowance(report, &format!("Peak memory, {title} a layer of 100 GB in {time:.0} s"), peak);
    }
}
