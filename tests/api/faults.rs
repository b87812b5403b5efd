//! An upstream that fails, stalls or lies.

use std::{io::Read, time::Duration};

use rig::{Fault, Image, Layer, eventually, noise};

use crate::{MIB, start};

#[test]
fn an_upstream_failure_is_never_a_404() {
    let (mut origin, proxy) = start(&[]);
    let image = Image::new(&[Layer::seeded(1, 1000)]);
    origin.push("app", "v1", &image);
    let (manifest, layer) = (&image.manifest.digest, &image.layers[0].digest);
    let paths = [
        "manifests/v1",
        &format!("manifests/{manifest}"),
        &format!("blobs/{layer}"),
        "tags/list",
        &format!("referrers/{manifest}"),
    ];
    let assert_all = |status| {
        for path in paths {
            let answer = proxy.get(&format!("/v2/app/{path}"));
            assert_eq!(
                (answer.status, answer.header("retry-after")),
                (status, if status == 503 { "1" } else { "" }),
                "{path}"
            );
        }
    };
    let page = Fault::Page("text/html", "<h1>Sign in</h1>".into());
    for (fault, status) in
        [(Fault::Status(500), 503), (Fault::Status(429), 503), (Fault::Status(401), 403), (page, 502)]
    {
        origin.inject(move |_| Some(fault.clone()));
        assert_all(status);
    }
    origin.behave(|origin| origin.bearer = true);
    origin.inject(|seen| (seen.path == "/token").then_some(Fault::Status(404)));
    assert_all(502);
    origin.stop();
    assert_all(503);
}

#[test]
fn a_broken_body_is_resumed_at_its_offset() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 6 * MIB);
    origin.inject(|_| Some(Fault::CutAfter(300_000)));
    assert!(proxy.get(&origin.push_blob("app", &blob)).body == blob);
    assert_eq!(origin.blob_bytes(), blob.len() as u64);
}

#[test]
fn an_answer_that_has_begun_rides_out_an_outage() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 2 * MIB);
    let path = origin.push_blob("app", &blob);
    proxy.range(&path, "0-0").expect(206);
    let mut failures = 0..6;
    origin.inject(move |_| failures.next().map(|_| Fault::Status(503)));
    assert!(proxy.get(&path).body == blob);
}

#[test]
fn wrong_bytes_never_complete_an_answer_and_are_not_kept() {
    let (origin, proxy) = start(&[]);
    let (large, small) = (noise(1, 3 * MIB), noise(2, 100));
    let paths = [&large, &small].map(|blob| origin.push_blob("app", blob));
    origin.inject(|_| Some(Fault::Flip(5)));
    let mut received = Vec::new();
    assert!(proxy.open(&paths[0]).read_to_end(&mut received).is_err() && received.len() <= 2 * MIB);
    proxy.get(&paths[1]).expect(502);
    origin.inject(|_| None);
    assert!(proxy.get(&paths[0]).body == large && proxy.get(&paths[1]).body == small);
}

#[test]
fn a_wrong_size_or_manifest_is_not_kept() {
    let (origin, proxy) = start(&[]);
    let (image, other) = (Image::new(&[Layer::seeded(1, 1000)]), Image::new(&[]));
    origin.push("app", "v1", &image);
    let (manifest, layer) =
        (format!("/v2/app/manifests/{}", image.manifest.digest), format!("/v2/app/blobs/{}", image.layers[0].digest));
    origin.inject(move |_| Some(Fault::Page(rig::media_type::MANIFEST, other.manifest.bytes.clone())));
    assert_eq!([&manifest, &layer].map(|path| proxy.get(path).status), [502, 502]);
    origin.inject(|_| None);
    assert_eq!(
        [&manifest, &layer].map(|path| proxy.get(path).body),
        [image.manifest.bytes, image.layers[0].bytes.clone()]
    );
}

#[test]
fn a_slow_upstream_gets_the_snapshotter_a_503_while_the_fill_goes_on_and_others_wait() {
    let (origin, proxy) = start(&[]);
    let blobs = [1, 2].map(|seed| noise(seed, 1000));
    let paths = blobs.each_ref().map(|blob| origin.push_blob("app", blob));
    origin.inject(|_| Some(Fault::Delay(Duration::from_secs(4))));
    let snapshotter = proxy.with("user-agent", "soci-snapshotter/0.16.1");
    assert_eq!(snapshotter.range(&paths[0], "0-1").expect(503).header("retry-after"), "1");
    assert_eq!(proxy.get(&paths[1]).body, blobs[1]);
    eventually("the fill is done", || (snapshotter.range(&paths[0], "0-9").body == blobs[0][..10]).then_some(()));
    assert_eq!(origin.requests().len(), 2);
}
