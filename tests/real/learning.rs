//! A real node's start, learnt by replicas that each see some of it.

use std::fs;

use rig::{Balancer, Daemon, Image, Launch, Layer, Network, Node, Registry, S3, Snapshotter, eventually, output};

use crate::BINARY;

const COMPUTE: [&str; 3] = ["python3", "-c", "import numpy; print(numpy.arange(10).sum())"];

#[test]
fn later_nodes_fetch_what_the_first_one_read_before_they_start() {
    let network = Network::enter();
    let (registry, s3) = (Registry::start(&network), S3::start(&network));
    let image = Image::new(&[Layer::installed("base"), Layer::installed("numpy"), Layer::seeded(1, 50 << 20)]);
    registry.push("app", "v1", &image);
    let upstream = format!("origin.test:5002={}", registry.url);
    let launch = Launch::new(BINARY, &["--upstream", &upstream, "--span-size", "2MiB"]);
    // A probe for a replica with a bucket is the deepest call chain. Half the usual stack shows that it has a margin.
    let launch = launch.variables([("RUST_MIN_STACK", "1048576")]);
    let replicas = [(); 2].map(|()| s3.replica(launch.clone()).start());
    let _balancer =
        Balancer::start(&format!("{}:5000", Network::HOST), &replicas.each_ref().map(|replica| &*replica.address));

    // The bytes that the container had to wait for, and all that the node received.
    let start = |name: &str| {
        let node = Node::start(&network, Snapshotter::Soci);
        node.pull(name);
        let pulled = node.bytes_received();
        assert_eq!((node.run(name, &COMPUTE).trim(), node.fuse_mounts()), ("45", 3));
        assert!(node.bytes_received() < image.size() * 2 / 3);
        (node.bytes_received() - pulled, node.bytes_received())
    };
    let (first, _) = start("proxy.test:5000/app:v1");
    let inspect = |replica: &rig::Proxy| output(replica.command("inspect").args(["--json", "origin.test:5002/app:v1"]));
    let has_learnt = |replica| {
        let generations =
            inspect(replica).split(r#""generation": "#).skip(1).filter(|rest| !rest.starts_with('0')).count();
        generations >= 2
    };
    // A start that pauses is learnt in two generations, and each replica reads the profiles in its own time.
    let settle = || {
        let newest =
            || replicas.each_ref().map(|replica| replica.soci_indexes("app", &image.manifest.digest).remove(0));
        eventually("both offer one index, and keep to it", || {
            let before = newest();
            std::thread::sleep(std::time::Duration::from_secs(7));
            (before[0] == before[1] && before == newest()).then_some(())
        });
    };
    eventually("both know the start", || replicas.iter().all(has_learnt).then_some(()));
    settle();
    let (later, uncut) = start("proxy.test:5000/app:v1");
    assert!(later < first / 10, "{later} bytes, after {first}");

    let wait_for = |builds| {
        let cut = || replicas.iter().map(|replica| replica.logged("cut a layer")).sum::<usize>();
        eventually("two layers are cut", || (cut() >= builds).then_some(()));
        settle();
    };
    wait_for(2);
    // A probe that is slow to store goes to a later node.
    assert!((0..3).any(|_| start("proxy.test:5000/app:v1").0 > first / 10), "the probe has no prefetch");
    wait_for(4);
    let (waited, cut) = start("proxy.test:5000/app:v1");
    assert!(waited < first / 10 && cut < uncut * 9 / 10, "{waited} and {cut} bytes, after {first} and {uncut}");

    let folder = rig::scratch();
    fs::write(folder.path().join("profile"), inspect(&replicas[1])).unwrap();
    let mut publish = Daemon::command(BINARY);
    publish.args(["publish", "--upstream", &upstream, "origin.test:5002/app:v1", "--profile"]);
    output(publish.arg(folder.path().join("profile")));
    let (published, _) = start("origin.test:5002/app:v1-soci");
    assert!(published < first / 10, "{published} bytes, after {first}");
}
