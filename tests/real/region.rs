//! Replicas that share a MinIO bucket.

use std::thread;

use rig::{Balancer, Image, Layer, Network, Node, Origin, Proxy, S3, Snapshotter, eventually, noise, output};
use serde_json::json;

use crate::{launch, path_of};

const MIB: usize = 1 << 20;

fn replicas<const N: usize>(s3: &S3, origin: &Origin, more: &[&str]) -> [Proxy; N] {
    [(); N].map(|()| s3.replica(launch(origin, more)).start())
}

fn builds(replicas: &[Proxy]) -> Vec<usize> {
    replicas.iter().map(|replica| replica.logged("indexed a layer")).collect()
}

#[test]
fn a_nodes_report_counts_on_every_replica() {
    let (network, origin) = (Network::enter(), Origin::start());
    let s3 = S3::start(&network);
    let [reported_to, asked] = replicas(&s3, &origin, &[]);
    let report = json!({ "name": "gpu-1", "health": "ok" }).to_string();
    let request = reported_to.with("soci-proxy-node", "key").request(reqwest::Method::PUT, "/v2/_node");
    rig::Answer::to(request.body(report)).expect(204);
    eventually("it is listed", || {
        (asked.admin.get("/api/v1/nodes").json()["nodes"][0]["name"] == "gpu-1").then_some(())
    });
}

#[test]
fn a_lazy_container_outlives_a_killed_builder_and_then_every_replica_and_the_upstream() {
    const NAME: &str = "proxy.test:5000/origin.test/app:v1";
    let (network, mut origin) = (Network::enter(), Origin::start());
    let (s3, image) = (S3::start(&network), Image::new(&[Layer::installed("base"), Layer::seeded(1, 150 * MIB)]));
    origin.push("app", "v1", &image);
    origin.hold_from(100 * MIB);
    let guarded = ["--access", "passthrough"];
    let mut first: [_; 3] = replicas(&s3, &origin, &guarded);
    let balancer =
        Balancer::start(&format!("{}:5000", Network::HOST), &first.each_ref().map(|replica| &*replica.address));
    let node = Node::start(&network, Snapshotter::Soci);
    let mut pull = node.pull_command(NAME);
    thread::scope(|scope| {
        let pull = scope.spawn(|| output(&mut pull));
        let is_half_done = |replica: &Proxy| {
            let layer =
                replica.admin.get("/api/v1/image?name=origin.test/app:v1").json()["images"][0]["layers"][1].clone();
            layer["done"].as_u64().is_some_and(|done| done > 90 << 20)
        };
        let builder = eventually("a replica is in mid-build", || first.iter().position(is_half_done));
        assert!(!pull.is_finished());
        first[builder].daemon.kill();
        origin.release();
    });
    let container = node.keep_running(NAME);
    assert!(node.fuse_mounts() == 2 && builds(&first).iter().sum::<usize>() == 2);
    assert!(
        origin.blob_bytes() < image.size() + 60 * MIB as u64,
        "what the dead replica had uploaded was not fetched again"
    );
    eventually("every part is in the bucket", || {
        (s3.list("chunks/").iter().map(|part| part.size).sum::<u64>() > image.size()).then_some(())
    });

    drop(first);
    origin.stop();
    let second: [_; 3] = replicas(&s3, &origin, &guarded);
    balancer.point_at(&second.each_ref().map(|replica| &*replica.address));
    let before = node.bytes_received();
    assert_eq!(container.exec(&["sha256sum", "/seeded/1"])[..64], rig::digest(&noise(1, 150 * MIB))[7..]);
    assert!(node.bytes_received() - before > 75 << 20);

    let later = Node::start(&network, Snapshotter::Soci);
    later.pull(NAME);
    assert_eq!((later.run(NAME, &["echo", "ran"]).trim(), later.fuse_mounts()), ("ran", 2));
}

#[test]
fn a_crowd_on_three_replicas_costs_one_fetch_and_one_build_of_each_layer() {
    let (network, origin) = (Network::enter(), Origin::start());
    let (s3, image) = (S3::start(&network), Image::new(&[1, 2, 3].map(|seed| Layer::seeded(seed, 40 * MIB))));
    origin.push("app", "v1", &image);
    origin.behave(|origin| origin.rate = Some(8e6));
    let replicas: [_; 3] = replicas(&s3, &origin, &[]);
    let indexes = thread::scope(|scope| {
        for (replica, layer) in
            replicas.iter().flat_map(|replica| image.layers.iter().map(move |layer| (replica, layer)))
        {
            scope.spawn(move || assert!(replica.range(&path_of(layer), "30000000-").body == layer.bytes[30_000_000..]));
        }
        replicas
            .each_ref()
            .map(|replica| scope.spawn(|| replica.soci_indexes("app", &image.manifest.digest)))
            .map(|asked| asked.join().unwrap())
    });
    assert!(indexes[0].len() == 1 && indexes.iter().all(|index| *index == indexes[0]));
    assert!(builds(&replicas).iter().sum::<usize>() == 3 && !builds(&replicas).contains(&3), "{:?}", builds(&replicas));
    assert!(origin.blob_bytes() < image.size() * 135 / 100, "{} for {}", origin.blob_bytes(), image.size());
}

#[test]
fn a_warm_image_is_ready_on_a_replica_that_has_never_seen_it() {
    let (network, mut origin) = (Network::enter(), Origin::start());
    let (s3, image) = (S3::start(&network), Image::new(&[Layer::seeded(1, 20 * MIB), Layer::seeded(2, 100)]));
    origin.push("app", "v1", &image);
    let [mut warmer] = replicas(&s3, &origin, &["--bucket-kms-key", S3::KMS_KEY]);
    assert!(output(warmer.command("warm").arg("origin.test/app:v1")).ends_with(" ready\n"));
    warmer.daemon.kill();
    origin.stop();

    let [other] = replicas(&s3, &origin, &[]);
    assert_eq!(
        output(other.command("inspect").arg("origin.test/app:v1")).matches("0% on disk, 100% in the bucket").count(),
        2
    );
    assert_eq!(other.tier(&path_of(&image.layers[0]), 9 * MIB), "bucket");
    image.blobs().for_each(|(digest, bytes)| assert!(other.get(&format!("/v2/app/blobs/{digest}")).body == bytes));
    let index = other
        .get(&format!(
            "/v2/app/manifests/{}",
            other.soci_indexes("app", &image.manifest.digest)[0]["digest"].as_str().unwrap()
        ))
        .json();
    let ztoc = index["layers"][0]["digest"].as_str().unwrap();
    assert_eq!(rig::digest(&other.get(&format!("/v2/app/blobs/{ztoc}")).body), ztoc);
    for object in s3.list("chunks/").iter().chain(&s3.list("generated/")) {
        assert_eq!(s3.open(&object.key).headers()["x-amz-server-side-encryption"], "aws:kms");
    }
}

#[test]
fn pins_purges_and_denials_reach_every_replica() {
    let (network, origin) = (Network::enter(), Origin::start());
    let (s3, image) = (S3::start(&network), Image::new(&[Layer::seeded(1, 10 * MIB)]));
    origin.push("app", "v1", &image);
    let ([one, other], name, layer) = (replicas(&s3, &origin, &[]), "origin.test/app:v1", path_of(&image.layers[0]));
    output(one.command("warm").arg(name));
    let (index, _) = (other.soci_indexes("app", &image.manifest.digest), other.get(&layer));
    let shown = || other.admin.get(&format!("/api/v1/image?name={name}")).json()["images"][0].clone();

    one.order("pin", name);
    eventually("the pin arrives", || (shown()["pinned"] == true).then_some(()));
    assert_eq!(other.admin.get("/api/v1/images").json()["images"][0]["tags"], json!(["v1"]));
    one.order("purge", name);
    eventually("the purge arrives", || (shown()["layers"][0]["on_disk"] == 0).then_some(()));
    assert!(shown()["layers"][0]["in_bucket"] == 0 && shown()["pinned"] == false);
    assert_eq!((other.tier(&layer, 0), other.soci_indexes("app", &image.manifest.digest)), ("upstream".into(), index));

    for (action, status) in [("deny", 403), ("allow", 200)] {
        one.order(action, name);
        eventually("the order arrives", || (other.get("/v2/app/manifests/v1").status == status).then_some(()));
        let [late] = replicas(&s3, &origin, &[]);
        late.get("/v2/app/manifests/v1").expect(status);
    }
}

#[test]
fn beyond_loopback_the_api_is_closed_without_a_token() {
    let (_network, origin) = (Network::enter(), Origin::start());
    let proxy = launch(&origin, &["--admin-listen", &format!("{}:5001", Network::HOST)]).start();
    assert_eq!(["/api/v1/images", "/readyz"].map(|path| proxy.admin.get(path).status), [403, 200]);
}

#[test]
fn a_replica_whose_build_fails_gives_the_index_that_another_announced_meanwhile() {
    let (network, image) = (Network::enter(), Image::new(&[Layer::seeded(1, 3 * MIB)]));
    let (s3, [faulty, sound]) = (S3::start(&network), [(); 2].map(|()| Origin::start()));
    [&faulty, &sound].iter().for_each(|origin| origin.push("app", "v1", &image));
    faulty.inject(|_| Some(rig::Fault::Flip(2 * MIB)));
    faulty.hold_from(2 * MIB);
    // This one has the layer already, and other spans, so it waits for no lease.
    let mut other = launch(&sound, &["--span-size", "1MiB"]).start();
    other.get(&path_of(&image.layers[0])).expect(200);
    other.stop();
    let [failing] = replicas(&s3, &faulty, &[]);
    other.launch = s3.replica(other.launch.clone());
    other.restart(&[]);
    thread::scope(|scope| {
        let told = scope.spawn(|| failing.soci_indexes("app", &image.manifest.digest));
        eventually("it is building", || (failing.metric(r#"soci_proxy_builds{state="building""#) == 1.0).then_some(()));
        let announced = other.soci_indexes("app", &image.manifest.digest);
        faulty.release();
        assert_eq!((announced.len(), told.join().unwrap()), (1, announced));
    });
}
