//! Replicas on a bucket. It is a stand-in with S3's latency, because MinIO's own CPU time would hide the proxy's.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rig::{Client, Image, Launch, Layer, Network, Node, Proxy, Snapshotter, StandIn, eventually, output};
use rustix::process::{getpriority_process, setpriority_process};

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

fn replica(bench: &Bench, s3: &StandIn) -> Proxy {
    s3.replica(bench.launch(&MEMORY)).start()
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let s3 = StandIn::start(StandIn::USUAL);
    behind_the_stand_ins(|| crowd(bench, &s3, report));
    from_bucket(bench, &s3, report);
    drop(s3);
    cold(bench, report);
}

/// Runs `work`, and the threads and processes that it starts, at a low priority. A crowd would otherwise take the two cores
/// from the origin and the bucket, which would then not have the latencies that they stand for.
fn behind_the_stand_ins(work: impl FnOnce()) {
    let usual = getpriority_process(None).expect("this thread's priority");
    setpriority_process(None, 19).expect("a lower priority");
    work();
    setpriority_process(None, usual).expect("root may raise it again");
}

/// A quarter of the clients pull in full; the others wait for the index, and then read spans.
fn crowd(bench: &Bench, s3: &StandIn, report: &mut Report) {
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
    for cause in ["slow", "late", "holder", "uploads"] {
        let series = format!("soci_proxy_bucket_bypassed_bytes_total{{cause=\"{cause}\"");
        eprintln!("  bypassed, {cause}: {:.0?} MB", replicas.each_ref().map(|replica| replica.metric(&series) / 1e6));
    }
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

fn from_bucket(bench: &Bench, s3: &StandIn, report: &mut Report) {
    let (parts, megabytes, before) = (s3.list("chunks/"), bench.image.size() as f64 / 1e6, bench.origin.blob_bytes());
    let client = Client::new(&s3.address);
    let plain = || {
        let (left, folder) = (Mutex::new(parts.iter().enumerate()), rig::scratch());
        let worker = || {
            let mut chunk = vec![0; 1 << 20];
            for (nth, (path, size)) in std::iter::from_fn(|| left.lock().next()) {
                let (mut body, mut file) =
                    (client.open(path), File::create(folder.path().join(nth.to_string())).expect("a file"));
                for start in (0..*size).step_by(chunk.len()) {
                    let chunk = &mut chunk[..(size - start).min(1 << 20)];
                    body.read_exact(chunk).and_then(|()| file.write_all(chunk)).expect("a whole part, and room for it");
                    std::hint::black_box(blake3::hash(chunk));
                }
            }
        };
        seconds(|| thread::scope(|scope| (0..AT_ONCE).for_each(|_| drop(scope.spawn(worker)))))
    };
    let [ours, theirs] = bench.medians(|| {
        let replica = replica(bench, s3);
        let ours = seconds(|| pull(&replica.address, &bench.image, Kind::Soci, AT_ONCE));
        drop(replica);
        [ours, plain()].map(|time| megabytes / time)
    });
    let raced = (bench.origin.blob_bytes() - before) / bench.runs as u64;
    assert!(raced < bench.image.size() / 20, "the origin won the race for {raced} bytes, which is too many");
    let peer = format!("A plain S3 client that checks and stores them: {theirs:.0} MB/s");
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
            let s3 = StandIn::start(StandIn::USUAL);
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

/// Each figure is the slowest of a new replica's first five ranges, each in another part.
pub fn slow_bucket(bench: &Bench, report: &mut Report) {
    let path = format!("/v2/{REPOSITORY}/blobs/{}", bench.image.layers[2].digest);
    let first_byte = |proxy: &Proxy| {
        let wait = |nth: usize| {
            let client = proxy.with("user-agent", "soci-snapshotter");
            let (client, asked_at) =
                (client.with("range", &format!("bytes={nth}00000000-{nth}01500000")), Instant::now());
            let mut answer = client.open(&path);
            assert!(answer.status() == 206 && answer.read_exact(&mut [0]).is_ok());
            asked_at.elapsed().as_secs_f64() * 1e3
        };
        (1..=5).map(wait).fold(0.0, f64::max)
    };
    for (name, latency) in [("0.5 s", 500), ("2.5 s", 2500), ("for ever", 3_600_000)] {
        let [with, without] = bench.medians(|| {
            let bucket = StandIn::start(StandIn::USUAL);
            let replica = ready_replica(&bucket, bench.launch(&[]));
            bucket.slow_down(Duration::from_millis(latency));
            [first_byte(&replica), first_byte(&bench.launch(&[]).start())]
        });
        let (measure, peer) = (
            format!("First byte of a cold range, with a bucket that takes {name}"),
            format!("With no bucket, and 150 ms: {without:.0} + 150 ms"),
        );
        report.add(&measure, format!("{with:.0} ms"), peer, with / (without + 150.0), Target::AtMost(1.0));
    }
}

fn ready_replica(bucket: &StandIn, launch: Launch) -> Proxy {
    let replica = bucket.replica(launch).start();
    eventually("it has checked the bucket", || (replica.logged("the bucket works") == 1).then_some(()));
    bucket.take_requests();
    replica
}

/// `earlier` is the binary of an earlier release, which is then the peer.
pub fn requests(bench: &Bench, earlier: Option<&Path>, report: &mut Report) {
    let (ours, theirs) = (count_requests(bench, &bench.binary), earlier.map(|binary| count_requests(bench, binary)));
    let jobs = ["indexing an image of one layer", "the first start of an image of 94 MiB, until it is learnt"];
    for (job, kind) in (0..jobs.len()).flat_map(|job| [(job, 0), (job, 1)]) {
        let (measure, ours) =
            (format!("{} to the bucket: {}", ["Requests", "Writes"][kind], jobs[job]), ours[job][kind]);
        match theirs.map(|counts| counts[job][kind]) {
            Some(theirs) => report.add(
                &measure,
                ours.to_string(),
                format!("The earlier release: {theirs}"),
                ours / theirs,
                Target::AtMost(0.34),
            ),
            None => report.add(&measure, ours.to_string(), "None without --earlier".into(), f64::NAN, Target::None),
        }
    }
}

fn count_requests(bench: &Bench, binary: &Path) -> [[f64; 2]; 2] {
    let count = |work: &dyn Fn(&Proxy)| {
        let launch =
            Launch { binary: binary.into(), ..bench.launch(&["--listen", &format!("{}:5000", Network::HOST)]) };
        let bucket = StandIn::start(StandIn::USUAL);
        let mut replica = ready_replica(&bucket, launch);
        work(&replica);
        replica.stop();
        let requests = bucket.take_requests();
        requests.iter().for_each(|(method, key)| eprintln!("  {method} {key}"));
        [requests.len(), requests.iter().filter(|(method, _)| method == "PUT").count()].map(|count| count as f64)
    };
    let (small, name) = (Image::new(&[Layer::seeded(1, 11 << 20)]), "proxy.test:5000/origin.test/numpy:v1");
    bench.origin.push("small", "v1", &small);
    bench.origin.push("numpy", "v1", &Image::new(&[Layer::installed("base"), Layer::installed("numpy")]));
    let indexing = count(&|replica| {
        replica.get("/v2/small/manifests/v1").expect(200);
        assert_eq!(replica.soci_indexes("small", &small.manifest.digest).len(), 1);
    });
    let starting = count(&|replica| {
        let node = Node::start(&bench.network, Snapshotter::Soci);
        node.pull(name);
        node.run(name, &["python3", "-c", "import numpy"]);
        eventually("the start is learnt", || (replica.logged("learnt what a start reads") >= 2).then_some(()));
    });
    [indexing, starting]
}
