//! A tag is served stale only if the upstream cannot be asked, and nothing in the region knows better.

use std::{io::Write, net::TcpStream, time::Duration};

use rig::{Fault, Image, Layer, Origin, Proxy, StandIn, eventually};

use crate::{BINARY, start};

const TAG: &str = "/v2/app/manifests/v1";
const FOR_EVER: Duration = Duration::from_secs(3600);

fn image(seed: u64) -> Image {
    Image::new(&[Layer::seeded(seed, 1000)])
}

/// The seed of the image that the tag gives, and whether it is marked as stale.
#[track_caller]
fn served(proxy: &Proxy) -> (u64, bool) {
    let answer = proxy.get(TAG).expect(200);
    ((1..4).find(|&seed| answer.body == image(seed).manifest.bytes).unwrap(), !answer.header("warning").is_empty())
}

/// Two replicas that have both served the first image.
fn region(more: &[&str]) -> (Origin, StandIn, [Proxy; 2]) {
    let (origin, bucket) = (Origin::start(), StandIn::start([Duration::ZERO; 2]));
    origin.push("app", "v1", &image(1));
    let replicas = [(); 2].map(|()| {
        let replica = bucket.replica(origin.launch(BINARY, more)).start();
        eventually("it has checked the bucket", || (replica.logged("the bucket works") == 1).then_some(()));
        assert_eq!(served(&replica), (1, false));
        eventually("the tag is in the bucket", || bucket.list("/_tags/").pop());
        replica
    });
    (origin, bucket, replicas)
}

fn go_down(origin: &Origin) {
    origin.inject(|_| Some(Fault::Status(500)));
}

/// A write to the bucket may still be under way.
fn comes_to_serve(proxy: &Proxy, seed: u64) {
    eventually("it serves that image", || (proxy.get(TAG).body == image(seed).manifest.bytes).then_some(()));
}

fn comes_to_fail(proxy: &Proxy) {
    eventually("it has no image to serve", || (proxy.get(TAG).status == 503).then_some(()));
}

#[test]
fn a_tag_that_has_moved_or_gone_is_not_served_stale_when_only_its_get_fails() {
    for is_deleted in [false, true] {
        let (origin, mut proxy) = start(&[]);
        origin.push("app", "v1", &image(1));
        served(&proxy);
        origin.inject(|seen| (seen.method == "GET").then_some(Fault::Status(429)));
        assert_eq!(served(&proxy), (1, false));
        if is_deleted {
            origin.delete("app")
        } else {
            origin.push("app", "v1", &image(2))
        }
        proxy.get(TAG).expect(503);
        go_down(&origin);
        proxy.get(TAG).expect(503);
        proxy.restart(&[]);
        proxy.get(TAG).expect(503);
        origin.inject(|_| None);
        origin.push("app", "v1", &image(2));
        assert_eq!(served(&proxy), (2, false));
    }
}

#[test]
fn no_earlier_failure_shortens_the_wait_for_a_tag() {
    let (origin, proxy) = start(&[]);
    origin.push("app", "v1", &image(1));
    served(&proxy);
    for (seed, failing, latency) in [(2, "/v2/other/manifests/v1", 150), (3, TAG, 150), (1, TAG, 2500)] {
        go_down(&origin);
        proxy.get(failing);
        origin.push("app", "v1", &image(seed));
        origin.inject(move |_| Some(Fault::Delay(Duration::from_millis(latency))));
        assert_eq!(served(&proxy), (seed, false));
    }
}

#[test]
fn a_repository_that_hangs_leaves_connections_for_the_others() {
    let (origin, proxy) = start(&[]);
    origin.push("app", "v1", &image(1));
    served(&proxy);
    origin.inject(|seen| seen.path.contains("/other/").then_some(Fault::Delay(FOR_EVER)));
    let _waiting = Vec::from_iter((0..64).map(|nth| {
        let mut socket = TcpStream::connect(&proxy.address).unwrap();
        write!(socket, "GET /v2/other/manifests/v{nth} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        socket
    }));
    eventually("they hold their share", || (origin.count("HEAD", "/other/") >= 12).then_some(()));
    origin.push("app", "v1", &image(2));
    assert_eq!(served(&proxy), (2, false));
}

#[test]
fn an_answer_that_comes_too_late_still_ends_the_old_image() {
    let (origin, proxy) = start(&[]);
    origin.push("app", "v1", &image(1));
    served(&proxy);
    origin.push("app", "v1", &image(2));
    origin.inject(|seen| (seen.method == "HEAD").then_some(Fault::Delay(Duration::from_secs(8))));
    proxy.get(TAG).expect(200);
    eventually("the new manifest is fetched", || (origin.count("GET", "/manifests/") == 2).then_some(()));
    go_down(&origin);
    comes_to_serve(&proxy, 2);
}

#[test]
fn a_move_that_one_replica_saw_is_known_to_the_other() {
    let (origin, _bucket, [first, mut second]) = region(&[]);
    origin.push("app", "v1", &image(2));
    assert_eq!(served(&first), (2, false));
    go_down(&origin);
    comes_to_serve(&second, 2);
    second.restart(&[]);
    assert_eq!(served(&second), (2, true));
}

#[test]
fn a_move_back_is_shared_by_a_replica_that_missed_the_move() {
    let (origin, _bucket, [first, second]) = region(&[]);
    for (seed, replica) in [(2, &first), (1, &second)] {
        origin.push("app", "v1", &image(seed));
        assert_eq!(served(replica), (seed, false));
    }
    go_down(&origin);
    comes_to_serve(&first, 1);
}

#[test]
fn a_vanishing_that_one_replica_saw_is_known_to_the_other() {
    for status in [404, 403] {
        let (origin, _bucket, [first, mut second]) = region(&[]);
        origin.inject(move |_| Some(Fault::Status(status)));
        first.get(TAG).expect(status);
        go_down(&origin);
        comes_to_fail(&second);
        second.restart(&[]);
        second.get(TAG).expect(503);
    }
}

#[test]
fn what_a_replica_saw_while_the_bucket_was_frozen_outlives_its_restart_and_is_shared() {
    let (origin, bucket, [mut first, second]) = region(&[]);
    bucket.slow_down(FOR_EVER);
    origin.delete("app");
    first.get(TAG).expect(404);
    first.daemon.kill();
    bucket.slow_down(Duration::ZERO);
    go_down(&origin);
    first.restart(&[]);
    first.get(TAG).expect(503);
    comes_to_fail(&second);
}

#[test]
fn tags_that_never_existed_are_not_stored() {
    let (_origin, proxy) = start(&[]);
    proxy.get(TAG).expect(404);
    assert!(rig::files(proxy.cache_dir()).iter().all(|path| !path.to_string_lossy().contains("_tags")));
}

#[test]
fn no_earlier_failure_lets_a_revoked_credential_in() {
    let (origin, proxy) = start(&["--access", "passthrough", "--access-ttl", "0", "--tag-ttl", "1h"]);
    let (accept, alice) = (|logins| origin.behave(|origin| origin.logins = Some(logins)), proxy.login("alice:hunter2"));
    origin.push("app", "v1", &image(1));
    origin.push("app", "v2", &image(2));
    let others = [TAG.into(), format!("/v2/app/blobs/{}", image(2).layers[0].digest)];
    for path in others {
        accept(vec!["alice:hunter2".into(), "bob:hunter3".into()]);
        origin.inject(|_| None);
        alice.get(TAG).expect(200);
        proxy.login("bob:hunter3").get(&path).expect(200);
        go_down(&origin);
        alice.get("/v2/app/manifests/never-seen").expect(503);
        accept(Vec::new());
        origin.inject(|_| Some(Fault::Delay(Duration::from_millis(150))));
        alice.get(&path).expect(401);
    }
}

#[test]
fn a_refusal_that_one_replica_got_is_known_to_the_other() {
    let (origin, _bucket, [first, second]) = region(&["--access", "passthrough", "--access-ttl", "0"]);
    origin.behave(|origin| origin.logins = Some(vec!["alice:hunter2".into()]));
    let [first, second] = [&first, &second].map(|replica| replica.login("alice:hunter2"));
    first.get(TAG).expect(200);
    second.get(TAG).expect(200);
    origin.behave(|origin| origin.logins = Some(Vec::new()));
    first.get(TAG).expect(401);
    go_down(&origin);
    eventually("it is closed to her", || (second.get(TAG).status == 503).then_some(()));
}
