//! A bucket that is slow or frozen, the requests that an image costs, and the objects behind signed URLs.
//! The bucket is a stand-in.

use std::time::Duration;

use rig::{Client, Fault, Image, Layer, Lazy, Origin, Proxy, StandIn, eventually, media_type};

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

/// Returns the signed URL to which a read of the image's layer is redirected, if it is.
fn signed_url(replica: &Proxy, image: &Image) -> Option<String> {
    let answer = replica.range(&format!("/v2/app/blobs/{}", image.layers[0].digest), "0-1");
    (answer.status == 307).then(|| answer.header("location").into())
}

#[test]
fn a_purge_leaves_the_copy_behind_a_signed_url_until_that_has_expired() {
    let image = Image::new(&[Layer::seeded(1, 2 * MIB)]);
    let (origin, bucket, replica) = site(&image, &["--redirect", "always"]);
    let url = eventually("it has a URL", || signed_url(&replica, &image));
    replica.order("purge", "origin.test/app:v1");
    assert!(Client::new(&bucket.address).get(&url).expect(200).body == image.layers[0].bytes);
    assert!(bucket.list("chunks/").iter().all(|(path, _)| path.contains("/whole")));

    let other = bucket.replica(origin.launch(BINARY, &["--redirect", "always"])).start();
    assert_eq!(signed_url(&other, &image), None);
    // The stand-in checks no signature, so a replica whose URLs last a second stands for the passing of time.
    let later = bucket.replica(origin.launch(BINARY, &["--redirect", "always", "--redirect-ttl", "1s"])).start();
    eventually("the copy is deleted", || bucket.list("/whole").is_empty().then_some(()));
    let url = eventually("a new copy is made", || signed_url(&later, &image));
    assert!(Client::new(&bucket.address).get(&url).expect(200).body == image.layers[0].bytes);
}

#[test]
fn a_replica_that_drops_a_wrong_blob_leaves_the_copy_behind_a_signed_url() {
    let image = Image::new(&[Layer::seeded(1, 2 * MIB)]);
    let (origin, bucket, mut replica) = site(&image, &["--redirect", "always"]);
    let url = eventually("it has a URL", || signed_url(&replica, &image));
    replica.stop();
    let storage = Client::new(&bucket.address);
    for (path, _) in [bucket.list("/seals/"), bucket.list("chunks/")].concat() {
        if !path.ends_with("/whole") {
            rig::Answer::to(storage.request(reqwest::Method::DELETE, &path)).expect(204);
        }
    }
    origin.inject(|_| Some(Fault::Flip(5)));
    let other = bucket.replica(origin.launch(BINARY, &[])).start();
    assert!(!other.command("warm").arg("origin.test/app:v1").output().unwrap().status.success());
    assert!(
        other.logged("does not match its digest") > 0 && storage.get(&url).expect(200).body == image.layers[0].bytes
    );
}

#[test]
fn no_url_is_signed_for_a_copy_that_retention_or_a_lifecycle_rule_could_delete_first() {
    let image = Image::new(&[Layer::seeded(1, 2 * MIB)]);
    let (_origin, bucket, mut replica) = site(&image, &["--redirect", "always", "--redirect-ttl", "7d"]);
    let url = eventually("it has a URL", || signed_url(&replica, &image));
    assert!(url.contains("X-Amz-Expires=129600&"), "a URL lasts for half of bucket_renew_after");
    bucket.age(Duration::from_secs(5 * 86_400));
    replica.restart(&[]);
    assert_eq!(signed_url(&replica, &image), None);
    replica.restart(&["--retention", "40s"]);
    eventually("the copy is made again", || signed_url(&replica, &image));
}
