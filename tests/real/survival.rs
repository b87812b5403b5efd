//! A container on a node with the stock snapshotter, reading through all that can happen to the replicas.

use std::{thread::sleep, time::Duration};

use rig::{Balancer, Daemon, Image, Layer, Network, Node, Origin, Proxy, S3, eventually, noise};

use crate::BINARY;

const IMAGE: &str = "origin.test:5002/app:v1";
const FILES: u64 = 250;

#[test]
fn a_container_reads_on_through_restarts_an_outage_and_eviction() {
    let (network, origin) = (Network::enter(), Origin::start());
    let contents = Vec::from_iter((0..FILES).map(|seed| noise(seed, 600_000)));
    let names = Vec::from_iter(contents.iter().map(|content| format!("data/{}", &rig::digest(content)[7..])));
    let data = Vec::from_iter(names.iter().zip(&contents).map(|(name, content)| (&**name, &content[..])));
    let (s3, image) = (S3::start(&network), Image::new(&[Layer::installed("base"), Layer::gzip(&rig::archive(&data))]));
    origin.push("app", "v1", &image);
    let launch =
        rig::Launch::new(BINARY, &["--upstream", &format!("origin.test:5002={}", origin.url()), "--span-size", "1MiB"]);
    let mut replicas = [(); 2].map(|()| s3.replica(launch.clone()).start());
    let balancer = Balancer::start(&format!("{}:5000", Network::HOST), &[]);
    let repoint = |replicas: &[Proxy; 2]| balancer.point_at(&replicas.each_ref().map(|replica| &*replica.address));
    repoint(&replicas);

    let node = Node::configured(&network, BINARY, &["--no-agent"]);
    node.cri_pull(IMAGE, "");
    let container = node.keep_running(IMAGE);
    let mut reader = container.spawn("the reader", &["python3", "-c", include_str!("keep_reading.py")]);
    let count = |reader: &Daemon, word: &str| reader.log().lines().filter(|line| *line == word).count();
    let read_on = |reader: &mut Daemon| {
        let before = count(reader, "read");
        reader.until("it reads on", |reader| (count(reader, "read") > before + 3).then_some(()));
    };

    read_on(&mut reader);
    replicas[0].restart(&[]);
    repoint(&replicas);
    read_on(&mut reader);
    let in_flight = count(&reader, "error");
    assert!(in_flight <= 1);
    for nth in 0..replicas.len() {
        replicas[nth].stop();
        replicas[nth].restart(&[]);
        repoint(&replicas);
        read_on(&mut reader);
    }
    replicas.iter().for_each(|replica| replica.order("purge", IMAGE));
    let fetched = origin.blob_bytes();
    eventually("what was evicted is fetched again", || (origin.blob_bytes() > fetched).then_some(()));

    replicas.iter_mut().for_each(Proxy::stop);
    sleep(Duration::from_secs(120));
    assert!(count(&reader, "read") < FILES as usize, "the outage held it up");
    replicas.iter_mut().for_each(|replica| replica.restart(&[]));
    repoint(&replicas);
    read_on(&mut reader);

    container.exec(&["touch", "/wait"]);
    for _ in 0..120 {
        let before = node.bytes_received();
        sleep(Duration::from_secs(2));
        if node.bytes_received() < before + 10_000 && before > image.size() {
            break;
        }
    }
    replicas.iter_mut().for_each(Proxy::stop);
    container.exec(&["mv", "/wait", "/hurry"]);
    assert!(reader.exit_status().success(), "the background fetch has made the rest local");
    assert_eq!([count(&reader, "read"), count(&reader, "error")], [FILES as usize, in_flight]);
}
