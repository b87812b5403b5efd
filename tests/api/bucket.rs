//! A bucket that is slow or frozen, and the requests that an image costs. The bucket is a stand-in.

use std::time::Duration;

use rig::{Image, Layer, Lazy, Origin, Proxy, StandIn, eventually, media_type};

use crate::{BINARY, MIB};

fn site(image: &Image, more: &[&str]) -> (Origin, StandIn, Proxy) {
    let (origin, bucket) = (Origin::start(), StandIn::start([Duration::ZERO; 2]));
    origin.push("app", "v1", image);
    let replica = bucket.replica(origin.launch(BINARY, more)).start();
    eventually("it has checked the bucket", || (replica.logged("the bucket works") == 1).then_some(()));
    (origin, bucket, replica)
}

#[test]
fn a_frozen_bucket_fails_no_read_of_a_snapshotter() {
    let image = Image::new(&[Layer::seeded(1, 30 * MIB)]);
    for access in ["open", "passthrough"] {
        let (_origin, bucket, replica) = site(&image, &["--access", access]);
        bucket.slow_down(Duration::from_secs(3600));
        let mount = Lazy::new(&replica, "app", None).mount(&image.layers[0]);
        for start in [25, 3, 11].map(|chunk| chunk * MIB + 5) {
            assert!(mount.read(start..start + MIB) == image.layers[0].bytes[start..start + MIB]);
        }
    }
}

#[test]
fn with_a_slow_bucket_a_node_waits_for_its_index_and_gets_no_error() {
    let image = Image::new(&[Layer::seeded(1, 2 * MIB)]);
    let (_origin, bucket, replica) = site(&image, &[]);
    bucket.slow_down(Duration::from_millis(800));
    let node = Lazy::new(&replica, "app", Some("key"));
    let mut path = format!("/v2/app/referrers/{}?artifactType={}", image.manifest.digest, media_type::SOCI_INDEX);
    let last = eventually("the last page comes", || {
        let page = node.client.get(&path).expect(200);
        page.next_page().map(|next| path = next).is_none().then_some(page)
    });
    assert_eq!(last.json()["manifests"].as_array().unwrap().len(), 1);
}

#[test]
fn indexing_an_image_writes_nothing_twice_and_leaves_all_of_it_in_the_bucket() {
    let image = Image::new(&[Layer::seeded(1, 20 * MIB), Layer::seeded(2, 2 * MIB)]);
    let (mut origin, bucket, mut replica) = site(&image, &[]);
    bucket.take_requests();
    replica.get("/v2/app/manifests/v1").expect(200);
    let index = Lazy::new(&replica, "app", None).index(&image);
    replica.stop();
    let requests = bucket.take_requests();
    let is_record = |(method, key): &&(String, String)| method == "PUT" && key.contains("/records/");
    let mut written = Vec::from_iter(requests.iter().filter(is_record));
    written.sort();
    assert!(written.windows(2).all(|pair| pair[0] != pair[1]), "{written:#?}");
    assert!(requests.iter().all(|(method, _)| method != "LIST"), "{requests:#?}");

    origin.stop();
    let other = bucket.replica(origin.launch(BINARY, &[])).start();
    assert_eq!(Lazy::new(&other, "app", None).index(&image), index);
    image.blobs().for_each(|(digest, bytes)| assert!(other.get(&format!("/v2/app/blobs/{digest}")).body == bytes));
}
