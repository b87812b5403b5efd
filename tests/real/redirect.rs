//! Layers that nodes fetch from signed URLs.

use std::{thread, time::Duration};

use rig::{Image, Layer, Network, Node, Origin, S3, Snapshotter, eventually, noise};

use crate::{launch, path_of};

const NAME: &str = "proxy.test:5000/origin.test/app:v1";
const WEIGHTS: usize = 80 << 20;

#[test]
fn a_lazy_container_reads_on_when_the_upstreams_url_or_the_buckets_expires() {
    let network = Network::enter();
    let (s3, origin) = (S3::start(&network), Origin::at(&format!("{}:0", Network::HOST)));
    let (image, listen) =
        (Image::new(&[Layer::installed("base"), Layer::seeded(1, WEIGHTS)]), format!("{}:5000", Network::HOST));
    origin.push("app", "v1", &image);
    for (upstream_signs, place) in [(true, "/storage/"), (false, &*s3.address)] {
        origin.behave(|origin| (origin.redirect, origin.url_life) = (upstream_signs, Some(60)));
        let arguments = ["--listen", &listen, "--redirect", "always", "--redirect-ttl", "4s", "--log-level", "debug"];
        let replica = s3.replica(launch(&origin, &arguments)).start();
        for layer in &image.layers {
            eventually("it has a URL", || {
                replica.range(&path_of(layer), "0-1").header("location").contains(place).then_some(())
            });
        }
        let node = Node::start(&network, Snapshotter::Soci);
        node.pull(NAME);
        let container = node.keep_running(NAME);

        origin.behave(|origin| origin.clock += 61);
        thread::sleep(Duration::from_secs(5));
        let weights = format!("{}\" range", image.layers[1].digest);
        let answers = |status| {
            replica.daemon.log().lines().filter(|line| line.contains(&weights) && line.ends_with(status)).count()
        };
        let (redirected, served) = (answers("status=307"), answers("status=206"));
        assert_eq!(container.exec(&["sha256sum", "/seeded/1"])[..64], rig::digest(&noise(1, WEIGHTS))[7..]);
        // Of twenty spans. The proxy serves one itself when a URL takes over a second.
        assert!(node.fuse_mounts() == 2 && answers("status=307") > redirected && answers("status=206") <= served + 2);
        assert_eq!(replica.logged("ignature="), 0);
    }
}
