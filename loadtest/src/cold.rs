//! What an empty cache costs the origin, and the proxy.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::Barrier,
    thread,
    time::Instant,
};

use rig::{Layer, Proxy};

use crate::{
    bench::{Bench, REPOSITORY, peak_mib},
    nginx::Nginx,
    report::{Report, Target},
};

const CLIENTS: usize = 32;
const MEMORY_TIER_MIB: f64 = 256.0;
const ALLOWANCE_MIB: f64 = 256.0;

pub fn download(proxy: &Proxy, layer: &Layer) {
    let answer = proxy.open(&format!("/v2/{REPOSITORY}/blobs/{}", layer.digest));
    let received = io::copy(&mut BufReader::with_capacity(1 << 20, answer), &mut io::sink());
    assert_eq!(received.expect("a whole body"), layer.bytes.len() as u64);
}

pub fn crowd(bench: &Bench, report: &mut Report) {
    let (proxy, layer, before) = (bench.proxy(&[]), &bench.image.layers[2], bench.origin.blob_bytes());
    thread::scope(|scope| (0..CLIENTS).for_each(|_| drop(scope.spawn(|| download(&proxy, layer)))));
    let (sent, size) = ((bench.origin.blob_bytes() - before) as f64, layer.bytes.len() as f64);
    let (ours, peer) = (format!("{:.1} MB", sent / 1e6), format!("The blob: {:.1} MB", size / 1e6));
    report.add(
        &format!("Origin bytes, {CLIENTS} clients at once on a cold blob"),
        ours,
        peer,
        sent / size,
        Target::AtMost(1.02),
    );
}

/// All clients ask for the same span, as a fleet does. The figure is the median client's.
pub fn first_byte(bench: &Bench, report: &mut Report) {
    let path = format!("/v2/{REPOSITORY}/blobs/{}", bench.image.layers[2].digest);
    let wait = |address: &str| {
        let ready = Barrier::new(CLIENTS);
        let client = || {
            let mut socket = TcpStream::connect(address).expect("a connection");
            let request = format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nRange: bytes=300000000-301500000\r\n\r\n");
            ready.wait();
            let asked_at = Instant::now();
            socket.write_all(request.as_bytes()).expect("an open connection");
            let mut answer = BufReader::new(socket);
            let head = Vec::from_iter((&mut answer).lines().map_while(Result::ok).take_while(|line| !line.is_empty()));
            answer.read_exact(&mut [0]).expect("a body");
            assert!(head[0].starts_with("HTTP/1.1 206"), "{head:?}");
            (asked_at.elapsed().as_secs_f64() * 1e3, answer)
        };
        let mut waits =
            thread::scope(|scope| [(); CLIENTS].map(|()| scope.spawn(client)).map(|one| one.join().expect("a client")));
        waits.sort_by(|one, other| one.0.total_cmp(&other.0));
        waits[CLIENTS / 2].0
    };
    let [ours, theirs] =
        bench.medians(|| [wait(&bench.proxy(&[]).address), wait(&Nginx::start(&bench.origin.url()).address)]);
    let measure = format!("First byte of a cold range, {CLIENTS} clients at once");
    report.add(
        &measure,
        format!("{ours:.0} ms"),
        format!("nginx: {theirs:.0} ms"),
        theirs / ours,
        Target::AtLeast(5.0),
    );
}

/// The image is twelve times the memory tier, which is therefore full at the peak.
fn beyond_the_tier(bench: &Bench) -> f64 {
    let proxy = bench.proxy(&["--memory-size", &format!("{MEMORY_TIER_MIB}MiB")]);
    thread::scope(|scope| {
        scope.spawn(|| assert_eq!(proxy.soci_indexes(REPOSITORY, &bench.image.manifest.digest).len(), 1));
        for layer in bench.image.layers.iter().flat_map(|layer| [layer; 4]) {
            scope.spawn(|| (0..2).for_each(|_| download(&proxy, layer)));
        }
    });
    peak_mib(&proxy) - MEMORY_TIER_MIB
}

pub fn memory(bench: &Bench, report: &mut Report) {
    let [beyond] = bench.medians(|| [beyond_the_tier(bench)]);
    let (ours, limit) = (format!("{beyond:.0} MiB"), format!("The allowance: {ALLOWANCE_MIB} MiB"));
    let measure = "Peak memory beyond the memory tier, indexing the image while four clients pull it";
    report.add(measure, ours, limit, beyond / ALLOWANCE_MIB, Target::AtMost(1.0));
}
