//! An upstream that is down, throttling, or has deleted what a container still reads.

use std::{thread, time::Duration};

use rig::{Fault, Image, Layer};

use crate::{MIB, start};

const TAG: &str = "/v2/app/manifests/v1";

fn image(seed: u64) -> Image {
    Image::new(&[Layer::seeded(seed, 2 * MIB)])
}

#[test]
fn a_cached_tag_is_served_stale_through_every_kind_of_outage_and_a_restart() {
    let ((mut origin, mut proxy), image) = (start(&[]), image(1));
    origin.push("app", "v1", &image);
    assert_eq!(proxy.get(TAG).expect(200).header("warning"), "");
    let is_stale = |proxy: &rig::Proxy| {
        let answer = proxy.get(TAG).expect(200);
        assert!(answer.header("warning").starts_with("299 - \"") && answer.body == image.manifest.bytes);
    };
    for fault in [Fault::Status(500), Fault::Throttle(600), Fault::Delay(Duration::from_secs(600))] {
        origin.inject(move |_| Some(fault.clone()));
        proxy.restart(&[]);
        is_stale(&proxy);
    }
    origin.stop();
    is_stale(&proxy);
    proxy.get("/v2/app/manifests/never-seen").expect(503);
    proxy.restart(&["--stale-ttl", "1ms"]);
    proxy.get(TAG).expect(503);
}

#[test]
fn a_refusal_or_a_deletion_is_no_outage_but_digests_outlive_it() {
    let ((mut origin, mut proxy), image) = (start(&[]), image(1));
    origin.push("app", "v1", &image);
    proxy.get(TAG).expect(200);
    let index = proxy.soci_indexes("app", &image.manifest.digest);
    origin.inject(|_| Some(Fault::Status(403)));
    assert_eq!(proxy.get(TAG).refusal(), (403, "DENIED".into()));
    assert_eq!(proxy.logged("upstream=origin.test"), 1);

    origin.inject(|_| None);
    origin.delete("app");
    proxy.get(TAG).expect(404);
    proxy.stop();
    proxy.restart(&[]);
    proxy.get(&format!("/v2/app/manifests/{}", image.manifest.digest)).expect(200);
    assert!(proxy.get(&format!("/v2/app/blobs/{}", image.layers[0].digest)).body == image.layers[0].bytes);
    assert_eq!(proxy.soci_indexes("app", &image.manifest.digest), index);
    origin.stop();
    proxy.get(TAG).expect(503);
}

#[test]
fn a_crowd_costs_one_head() {
    let (origin, proxy) = start(&[]);
    origin.push("app", "v1", &image(1));
    proxy.get(TAG).expect(200);
    origin.behave(|origin| origin.latency = Duration::from_millis(1500));
    thread::scope(|scope| (0..16).for_each(|_| drop(scope.spawn(|| proxy.head(TAG).expect(200)))));
    assert_eq!((origin.count("HEAD", "/manifests/"), origin.count("GET", "/manifests/")), (2, 1));
}
