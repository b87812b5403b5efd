//! Costs at the usual size and at ten times that.

use std::{fs, io::Read, os::unix::fs::FileExt, thread, time::Instant};

use bytes::Bytes;
use futures_util::future::try_join_all;
use rig::{Image, Layer, Manifest, eventually, media_type};

use crate::{
    bench::{Bench, REPOSITORY, peak_mib, seconds},
    generator::Connection,
    report::{Report, Target},
};

/// Ten times the job, and room for noise.
const LINEAR: Target = Target::AtMost(12.0);

fn add(report: &mut Report, measure: &str, unit: &str, [usual, tenfold]: [f64; 2], target: Target) {
    report.add(
        measure,
        format!("{tenfold:.2} {unit}"),
        format!("A tenth of it: {usual:.2} {unit}"),
        tenfold / usual,
        target,
    );
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let [usual, tenfold] = [10, 100].map(|gigabytes| large_layer(bench, gigabytes));
    add(report, "Indexing a layer of 100 GB", "s", [usual.0, tenfold.0], LINEAR);
    add(report, "Its peak memory, less its zTOC", "MiB", [usual.1, tenfold.1], Target::AtMost(1.5));
    let [usual, tenfold] = [200_000, 2_000_000].map(|files| many_files(bench, files));
    add(report, "Indexing a layer of 2 million files", "s", [usual[0], tenfold[0]], LINEAR);
    add(report, "Its peak memory", "MiB", [usual[1], tenfold[1]], LINEAR);
    let [usual, tenfold] = [10_000, 100_000].map(|blobs| full_cache(bench, blobs));
    report.add(
        "Ready, with a terabyte in 100,000 blobs on record",
        format!("{:.2} s", tenfold[0]),
        "The limit: 1 s".into(),
        tenfold[0],
        Target::AtMost(1.0),
    );
    add(report, "Counting them, in the background", "s", [usual[1], tenfold[1]], LINEAR);
    add(report, "Its peak memory", "MiB", [usual[2], tenfold[2]], LINEAR);
    let [usual, tenfold] = [1000, 10_000].map(|count| bench.medians(|| connections(bench, count)));
    add(report, "Opening 10,000 connections, and a range on each", "s", [usual[0], tenfold[0]], LINEAR);
    add(report, "Its peak memory", "MiB", [usual[1], tenfold[1]], LINEAR);
}

/// Seconds, peak MiB, and the zTOC's MiB.
fn index(bench: &Bench, manifest: &Manifest) -> (f64, f64, f64) {
    let (proxy, mut listed) = (bench.proxy(&["--cache-size", "2GiB", "--memory-size", "64MiB"]), Vec::new());
    let time = seconds(|| listed = proxy.soci_indexes("scale", &manifest.digest));
    let index = proxy.get(&format!("/v2/scale/manifests/{}", listed[0]["digest"].as_str().expect("an index"))).json();
    (time, peak_mib(&proxy), index["layers"][0]["size"].as_f64().expect("a zTOC") / f64::from(1 << 20))
}

pub fn header(path: &str, size: u64) -> Bytes {
    let mut header = tar::Header::new_gnu();
    header.set_path(path).expect("a short name");
    header.set_size(size);
    header.set_cksum();
    Bytes::copy_from_slice(header.as_bytes())
}

/// One gzip member over and over, so that it is never held whole.
fn large_layer(bench: &Bench, gigabytes: usize) -> (f64, f64) {
    const MEMBER: usize = 125_000_192;
    let plain = [header("weights", (8 * gigabytes * MEMBER) as u64), rig::noise(1, MEMBER), vec![0; 1024].into()];
    let repeat = |[head, unit, tail]: [Bytes; 3]| [vec![head], vec![unit; 8 * gigabytes], vec![tail]].concat();
    let [compressed, plain] = [plain.each_ref().map(|part| rig::gzip(part)), plain].map(repeat);
    let (time, peak, ztoc) = index(bench, &push_in_pieces(bench, media_type::GZIP, compressed, &plain));
    (time, peak - ztoc)
}

/// Pushes an image of one layer, whose pieces may repeat, to the repository `scale`.
pub fn push_in_pieces(bench: &Bench, media_type: &'static str, compressed: Vec<Bytes>, plain: &[Bytes]) -> Manifest {
    let hash = |parts: &[Bytes]| rig::digest_of(Pieces(parts.iter(), &[]));
    let (digest, diff_id) = thread::scope(|scope| {
        let diff_id = scope.spawn(|| hash(plain));
        (hash(&compressed), diff_id.join().expect("a digest"))
    });
    let mut image = Image::new(&[Layer { media_type, bytes: Bytes::new(), digest: digest.clone(), diff_id }]);
    let mut manifest = image.manifest.json();
    manifest["layers"][0]["size"] = compressed.iter().map(Bytes::len).sum::<usize>().into();
    image.manifest = Manifest::new(&manifest);
    bench.origin.push("scale", "v1", &image);
    bench.origin.push_pieces("scale", &digest, compressed);
    image.manifest
}

struct Pieces<'a>(std::slice::Iter<'a, Bytes>, &'a [u8]);

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        if self.1.is_empty() {
            self.1 = self.0.next().map_or(&[], |piece| piece);
        }
        self.1.read(buffer)
    }
}

fn many_files(bench: &Bench, files: usize) -> [f64; 2] {
    let archive = Vec::from_iter(
        (0..files).map(|nth| header(&format!("usr/lib/python3/package-{}/module_{nth}.py", nth / 50), 0)),
    )
    .concat();
    let image = Image::new(&[Layer::new(
        media_type::TAR,
        [&archive[..], &[0; 1024]].concat().into(),
        &[&archive[..], &[0; 1024]].concat(),
    )]);
    bench.origin.push("scale", "v1", &image);
    bench.medians(|| {
        let (time, peak, _) = index(bench, &image.manifest);
        [time, peak]
    })
}

/// Seconds until it is ready and until it has counted, and peak MiB. Each file is only its table of checksums.
fn full_cache(bench: &Bench, blobs: usize) -> [f64; 3] {
    const CHUNKS: usize = 10;
    let mut proxy = bench.proxy(&["--cache-size", "2TiB"]);
    proxy.stop();
    let folder = proxy.cache_dir().join("chunks/v1/origin.test");
    fs::create_dir_all(&folder).expect("a folder");
    for nth in 0..blobs {
        let file = fs::File::create(folder.join(format!("sha256-{nth:064x}-{}", CHUNKS << 20))).expect("a file");
        file.write_all_at(&[1; 32 * CHUNKS], 0)
            .and_then(|()| file.set_len(4096 + (CHUNKS << 20) as u64))
            .expect("room");
    }
    rustix::fs::sync();
    let started = Instant::now();
    proxy.restart(&[]);
    proxy.admin.get("/readyz").expect(200);
    proxy.get(&format!("/v2/{REPOSITORY}/manifests/v1")).expect(200);
    let ready = started.elapsed().as_secs_f64();
    eventually("all are counted", || {
        (proxy.metric(r#"soci_proxy_cache_size_bytes{tier="disk""#) >= ((blobs * CHUNKS) << 20) as f64).then_some(())
    });
    [ready, started.elapsed().as_secs_f64(), peak_mib(&proxy)]
}

fn connections(bench: &Bench, count: usize) -> [f64; 2] {
    let (proxy, path) = (bench.proxy(&[]), bench.origin.push_blob(REPOSITORY, &rig::noise(2, 1 << 20)));
    proxy.get(&path).expect(200);
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nRange: bytes=0-65535\r\n\r\n");
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build().expect("a runtime");
    // From many addresses, since one gets only its share.
    let one = async |nth: i32| {
        let mut connection = Connection::open_from([127, 0, 1, (nth % 100) as u8].into(), &proxy.address).await?;
        assert_eq!(connection.ask(&request, true).await?.status, 206);
        Ok::<_, std::io::Error>(connection)
    };
    let mut open = Vec::new();
    let time = seconds(|| {
        (0..count / 500).for_each(|_| open.push(runtime.block_on(try_join_all((0..500).map(one))).expect("answers")))
    });
    [time, peak_mib(&proxy)]
}
