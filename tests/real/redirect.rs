//! Layers that nodes fetch from signed URLs.

use std::{thread, time::Duration};

use rig::{
    Authority, Fault, Image, Launch, Layer, Network, Node, Origin, S3, Snapshotter, eventually, noise, output, within,
};

use crate::{BINARY, launch, path_of};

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

#[test]
fn a_container_whose_reads_go_to_the_bucket_reads_on_after_a_purge() {
    let network = Network::enter();
    let (s3, origin) = (S3::start(&network), Origin::at(&format!("{}:0", Network::HOST)));
    let (image, listen) =
        (Image::new(&[Layer::installed("base"), Layer::seeded(1, WEIGHTS)]), format!("{}:5000", Network::HOST));
    origin.push("app", "v1", &image);
    let replica = s3.replica(launch(&origin, &["--listen", &listen, "--redirect", "always"])).start();
    for layer in &image.layers {
        eventually("it has a URL", || (replica.range(&path_of(layer), "0-1").status == 307).then_some(()));
    }
    let node = Node::start(&network, Snapshotter::Soci);
    node.pull(NAME);
    let container = node.keep_running(NAME);

    replica.order("purge", "origin.test/app:v1");
    let fetched = origin.blob_bytes();
    assert_eq!(container.exec(&["sha256sum", "/seeded/1"])[..64], rig::digest(&noise(1, WEIGHTS))[7..]);
    assert_eq!((node.fuse_mounts(), origin.blob_bytes()), (2, fetched));
}

#[test]
fn the_background_fetch_is_redirected_and_a_node_without_a_route_or_refused_gets_its_image_all_the_same() {
    const REGISTRY: &str = "origin.test:5002";
    let (network, authority) = (Network::enter(), Authority::default());
    let (mut origin, own) = (Origin::at(&format!("{}:5002", Network::HOST)), authority.issue(&[Network::HOST]));
    origin.serve_storage_securely(Network::SECOND_HOST, &authority);
    origin.inject(|seen| {
        let is_node = seen.header("user-agent").is_some_and(|agent| agent.starts_with("soci-snapshotter"));
        (is_node && seen.path.starts_with("/storage/refused/")).then_some(Fault::Status(403))
    });
    let config = format!(
        "redirect = 'background'\nlog_level = 'debug'\ntls_cert = '{}'\ntls_key = '{}'\n\
         [[upstream]]\nname = '{REGISTRY}'\nurl = '{}'\nca_cert = '{}'\nmetered = false",
        own.cert,
        own.key,
        origin.url(),
        authority.path()
    );
    let mut proxy = Launch::new(BINARY, &["--listen", &format!("{}:5000", Network::HOST)]).config(&config).start();
    let image = Image::new(&[Layer::installed("base"), Layer::seeded(1, WEIGHTS)]);
    let nodes = ["routed", "unrouted", "refused"].map(|repository| {
        origin.push(repository, "v1", &image);
        let (mut node, name) = (Node::boot(&network, Snapshotter::Soci), format!("{REGISTRY}/{repository}:v1"));
        let mut setup = node.command(BINARY);
        setup.args(["node-config", "--apply", "--no-agent", "--registry", REGISTRY, "--ca-cert", &authority.path()]);
        output(setup.args(["--proxy", &format!("https://{}", proxy.address)]));
        node.start_daemons();
        if repository == "unrouted" {
            node.cut_off_from(Network::SECOND_HOST);
        }
        node.cri_pull(&name, "");
        (node, name)
    });
    let containers = nodes.each_ref().map(|(node, name)| node.keep_running(name));

    let last_read = format!("-{}\")", image.layers[0].bytes.len() - 1);
    let reads = |repository: &str, part: &str| {
        let (log, path) = (proxy.daemon.log(), format!("/v2/{repository}/blobs/"));
        log.lines().filter(|line| line.contains(&path) && line.contains(part) && !line.contains("bytes=0-")).count()
    };
    within(4, "every node has the whole image", || {
        let is_done = |(node, name): &(Node, String)| {
            node.bytes_received() > image.size() && reads(name.split(['/', ':']).nth(2).unwrap(), &last_read) > 0
        };
        nodes.iter().all(is_done).then_some(())
    });
    let redirected = ["routed", "unrouted", "refused"].map(|repository| reads(repository, "status=307"));
    assert!(redirected[0] > 35 && (2..=6).contains(&redirected[1]) && redirected[2] == 2, "{redirected:?}");
    assert!(proxy.metric("soci_proxy_redirect_failures_total") >= 4.0 && proxy.logged("ignature=") == 0);

    proxy.stop();
    origin.stop();
    for container in &containers {
        assert_eq!(container.exec(&["sha256sum", "/seeded/1"])[..64], rig::digest(&noise(1, WEIGHTS))[7..]);
    }
}
