//! Replicas on a MinIO bucket, which shares the machine's cores with them.

use std::{io, thread};

use parking_lot::Mutex;
use rig::{Proxy, S3, output};

use crate::{
    bench::{Bench, REPOSITORY, seconds},
    cold::download,
    parallel::{Kind, pull},
    report::{Report, Target},
};

const REPLICAS: usize = 3;
const CLIENTS: usize = 48;
const MEMORY: [&str; 2] = ["--memory-size", "1GiB"];
const AT_ONCE: usize = 20;

fn replica(bench: &Bench, s3: &S3) -> Proxy {
    s3.replica(bench.launch(&MEMORY)).start()
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let s3 = S3::start(&bench.network);
    crowd(bench, &s3, report);
    from_bucket(bench, &s3, report);
    drop(s3);
    cold(bench, report);
}

/// A quarter of the clients pull in full; the others wait for the index, and then read spans.
fn crowd(bench: &Bench, s3: &S3, report: &mut Report) {
    let (replicas, image, before) =
        ([(); REPLICAS].map(|()| replica(bench, s3)), &bench.image, bench.origin.blob_bytes());
    let client = |nth: usize| {
        let replica = &replicas[nth % REPLICAS];
        if nth.is_multiple_of(4) {
            return pull(&replica.address, image, if nth.is_multiple_of(8) { Kind::Soci } else { Kind::Containerd }, 4);
        }
        assert_eq!(replica.soci_indexes(REPOSITORY, &image.manifest.digest).len(), 1);
        for (layer, step) in image.layers[..3].iter().flat_map(|layer| (1..30).map(move |step| (layer, step))) {
            let start = (step * 40_000_003 + nth * 1_000_003) % (layer.bytes.len() - (3 << 19));
            let answer = replica.range(
                &format!("/v2/{REPOSITORY}/blobs/{}", layer.digest),
                &format!("{start}-{}", start + (3 << 19) - 1),
            );
            assert!(answer.expect(206).body == layer.bytes[start..][..3 << 19]);
        }
    };
    thread::scope(|scope| (0..CLIENTS).for_each(|nth| drop(scope.spawn(move || client(nth)))));
    let (sent, size) = ((bench.origin.blob_bytes() - before) as f64, image.size() as f64);
    let measure = format!("Origin bytes: {REPLICAS} replicas, {CLIENTS} clients at once, cold image");
    report.add(
        &measure,
        format!("{:.0} MB", sent / 1e6),
        format!("The image: {:.0} MB", size / 1e6),
        sent / size,
        Target::AtMost(1.15),
    );
    let builds = replicas.each_ref().map(|replica| replica.logged("indexed a layer"));
    let each = builds.iter().sum::<usize>() as f64 / 3.0;
    report.add(
        "zTOC builds in that run, by replica",
        format!("{builds:?}"),
        "Layers to index: 3".into(),
        each,
        Target::AtMost(1.0),
    );
    output(replicas[0].command("warm").arg(format!("origin.test/{REPOSITORY}:v1")));
}

fn from_bucket(bench: &Bench, s3: &S3, report: &mut Report) {
    let (parts, megabytes, before) = (s3.list("chunks/"), bench.image.size() as f64 / 1e6, bench.origin.blob_bytes());
    let plain = || {
        let left = Mutex::new(parts.iter());
        let worker = || {
            for part in std::iter::from_fn(|| left.lock().next()) {
                let received =
                    io::copy(&mut io::BufReader::with_capacity(1 << 20, s3.open(&part.key)), &mut io::sink());
                assert_eq!(received.expect("a whole part"), part.size);
            }
        };
        thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(worker))));
    };
    let [ours, theirs] = bench.medians(|| {
        let replica = replica(bench, s3);
        let ours = seconds(|| pull(&replica.address, &bench.image, Kind::Soci, AT_ONCE));
        drop(replica);
        [ours, seconds(plain)].map(|time| megabytes / time)
    });
    assert_eq!(bench.origin.blob_bytes(), before, "all of it came from the bucket");
    let peer = format!("A plain S3 client: {theirs:.0} MB/s");
    report.add(
        "A new replica's throughput from the bucket",
        format!("{ours:.0} MB/s"),
        peer,
        ours / theirs,
        Target::AtLeast(0.8),
    );
}

fn cold(bench: &Bench, report: &mut Report) {
    let lazy = |proxy: &Proxy| assert_eq!(proxy.soci_indexes(REPOSITORY, &bench.image.manifest.digest).len(), 1);
    let full = |proxy: &Proxy| {
        thread::scope(|scope| bench.image.layers.iter().for_each(|layer| drop(scope.spawn(|| download(proxy, layer)))))
    };
    for (name, work) in [("lazy pull, until it has the index", &lazy as &dyn Fn(&Proxy)), ("full pull", &full)] {
        let time = |proxy: Proxy| seconds(|| work(&proxy));
        let [with, without] = bench.medians(|| {
            let s3 = S3::start(&bench.network);
            let with = time(replica(bench, &s3));
            drop(s3);
            [with, time(bench.launch(&MEMORY).start())]
        });
        let peer = format!("Without it: {without:.1} s");
        report.add(
            &format!("With the bucket, a cold {name}"),
            format!("{with:.1} s"),
            peer,
            with / without,
            Target::AtMost(1.2),
        );
    }
}
