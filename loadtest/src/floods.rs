//! What clients that stall, or that invent the names of registries, cost the proxy.

use std::{
    io::{Read, Write},
    net::TcpStream,
    thread,
    time::{Duration, Instant},
};

use rig::{Proxy, output};

use crate::{
    bench::{Bench, REPOSITORY},
    report::{Report, Target},
};

const READERS: usize = 2000;
const NAMES: usize = 1200;

pub fn measure(bench: &Bench, report: &mut Report) {
    stalled_readers(bench, report);
    invented_names(bench, report);
}

/// Each reader starts at another chunk, and reads only its status.
fn stalled_readers(bench: &Bench, report: &mut Report) {
    let mut proxy = bench.proxy(&["--memory-size", "64MiB"]);
    output(proxy.command("warm").arg(format!("origin.test/{REPOSITORY}:v1")));
    let layers = &bench.image.layers[1..3];
    let [ours, unbounded] = [&[][..], &["--answer-memory", "1TiB"]].map(|more| {
        proxy.restart(more);
        let before = proxy.daemon.memory("VmRSS");
        let stall = |nth: usize| {
            let (mut socket, mut status) = (TcpStream::connect(&proxy.address).expect("a connection"), [0; 12]);
            let (digest, start) = (&layers[nth % 2].digest, (nth / 2) << 20);
            let request = format!(
                "GET /v2/{REPOSITORY}/blobs/{digest} HTTP/1.1\r\nHost: localhost\r\nRange: bytes={start}-\r\n\r\n"
            );
            socket.write_all(request.as_bytes()).and_then(|()| socket.read_exact(&mut status)).expect("an answer");
            assert!(status.ends_with(b"206"));
            socket
        };
        let _stalled = Vec::from_iter((0..READERS).map(stall));
        thread::sleep(Duration::from_secs(5));
        proxy.daemon.memory("VmRSS") - before
    });
    let (measure, peer) =
        ("Memory for 2,000 stalled readers, with a 64 MiB tier", format!("No budget: {unbounded:.0} MiB"));
    report.add(measure, format!("{ours:.0} MiB"), peer, ours / unbounded, Target::AtMost(0.5));
}

/// The address that asks may pull from none of these names, so no request leaves the proxy.
fn invented_names(bench: &Bench, report: &mut Report) {
    let config = "[[upstream]]\nname = '*.registry.invalid'\nallow_from = ['192.0.2.1']";
    let proxy = rig::Launch::new(&bench.binary, &["--log-level", "error"]).config(config).start();
    let milliseconds = |proxy: &Proxy, name: &dyn Fn(usize) -> usize| {
        let began = Instant::now();
        (0..NAMES)
            .for_each(|nth| drop(proxy.get(&format!("/v2/n{}.registry.invalid/app/tags/list", name(nth))).expect(403)));
        began.elapsed().as_secs_f64() * 1000.0 / NAMES as f64
    };
    let (known, new) = (milliseconds(&proxy, &|_| 0), milliseconds(&proxy, &|nth| nth));
    let (ours, peer) = (format!("{new:.2} ms"), format!("A known name: {known:.2} ms"));
    report.add("A request with a new name that matches a pattern", ours, peer, new / known, Target::AtMost(3.0));
}
