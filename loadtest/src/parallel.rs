//! Simulated nodes that pull the whole image in parallel parts, as SOCI and containerd 2.2 do.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    thread,
};

use parking_lot::Mutex;
use rig::Image;

use crate::{
    bench::{Bench, REPOSITORY, seconds},
    nginx::Nginx,
    report::{Report, Target},
};

const NODES: usize = 8;
const PARTS_AT_ONCE: usize = 20;
const PART: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Closed ranges, on connections that are kept.
    Soci,
    /// Open ranges, each dropped after one part.
    Containerd,
}

/// Checks each part's status and length, and a sample of its bytes.
pub fn pull(address: &str, image: &Image, kind: Kind, parts_at_once: usize) {
    let parts =
        image.layers.iter().flat_map(|layer| (0..layer.bytes.len()).step_by(PART).map(move |start| (layer, start)));
    let parts = Mutex::new(parts);
    let worker = || {
        let (mut kept, mut buffer) = (None, vec![0; 256 << 10]);
        for (layer, start) in std::iter::from_fn(|| parts.lock().next()) {
            let end = layer.bytes.len().min(start + PART);
            let last = if kind == Kind::Soci { (end - 1).to_string() } else { String::new() };
            let mut socket =
                kept.take().unwrap_or_else(|| BufReader::new(TcpStream::connect(address).expect("a connection")));
            let request = format!(
                "GET /v2/{REPOSITORY}/blobs/{} HTTP/1.1\r\nHost: {address}\r\nRange: bytes={start}-{last}\r\n\r\n",
                layer.digest
            );
            socket.get_mut().write_all(request.as_bytes()).expect("an open connection");
            let head: Vec<_> =
                (&mut socket).lines().map(|line| line.expect("a header")).take_while(|line| !line.is_empty()).collect();
            assert!(head[0].starts_with("HTTP/1.1 206"), "{head:?}");
            for expected in layer.bytes[start..end].chunks(buffer.len()) {
                socket.read_exact(&mut buffer[..expected.len()]).expect("a whole part");
                assert!(buffer.starts_with(&expected[..expected.len().min(64)]), "wrong bytes after {start}");
            }
            kept = (kind == Kind::Soci).then_some(socket);
        }
    };
    thread::scope(|scope| (0..parts_at_once).for_each(|_| drop(scope.spawn(worker))));
}

fn fleet(address: &str, image: &Image, kind: Kind) -> f64 {
    seconds(|| {
        thread::scope(|scope| (0..NODES).for_each(|_| drop(scope.spawn(|| pull(address, image, kind, PARTS_AT_ONCE)))))
    })
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let (image, size, nginx) = (&bench.image, bench.image.size() as f64, Nginx::start(&bench.origin.url()));
    pull(&nginx.address, image, Kind::Soci, PARTS_AT_ONCE);
    for (kind, name) in [(Kind::Soci, "SOCI's"), (Kind::Containerd, "containerd's")] {
        let (proxy, before) = (bench.proxy(&[]), bench.origin.blob_bytes());
        fleet(&proxy.address, image, kind);
        let sent = (bench.origin.blob_bytes() - before) as f64;
        let (ours, peer) = (format!("{:.0} MB", sent / 1e6), format!("The image: {:.0} MB", size / 1e6));
        report.add(
            &format!("Origin bytes, {NODES} nodes with {name} parallel pull, cold"),
            ours,
            peer,
            sent / size,
            Target::AtMost(1.05),
        );

        let [ours, theirs] =
            bench.medians(|| [&proxy.address, &nginx.address].map(|address| fleet(address, image, kind)));
        report.add(
            "The same nodes' time, warm",
            format!("{ours:.1} s"),
            format!("nginx: {theirs:.1} s"),
            ours / theirs,
            Target::AtMost(1.0),
        );
    }
}
