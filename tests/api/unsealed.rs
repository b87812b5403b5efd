//! One wrong answer from the upstream, for a blob that has no seal yet.

use std::{ops::Range, time::Duration};

use bytes::Bytes;
use rig::{Fault, Lazy, Origin, Proxy, StandIn, eventually, noise};

use crate::{BINARY, MIB, start};

const WRONG: usize = MIB + 5;
const AROUND: Range<usize> = MIB..MIB + 10;

fn read(proxy: &Proxy, path: &str, range: Range<usize>) -> Bytes {
    proxy.range(path, &format!("{}-{}", range.start, range.end - 1)).expect(206).body
}

/// Pushes a blob, and has the proxy fetch one of its chunks during a fault. Returns once the fault is over.
fn spoil(origin: &Origin, proxy: &Proxy, blob: &Bytes) -> String {
    let path = origin.push_blob("app", blob);
    origin.inject(|_| Some(Fault::Flip(WRONG)));
    assert!(read(proxy, &path, MIB..2 * MIB) != blob[MIB..2 * MIB]);
    origin.inject(|_| None);
    path
}

#[test]
fn a_wrong_range_is_not_served_again_from_memory_or_from_the_disk() {
    let (origin, mut proxy) = start(&[]);
    for (seed, restarts) in [(1, false), (2, true)] {
        let blobs = [seed, seed + 10].map(|seed| noise(seed, 4 * MIB));
        let [ranged, whole] = blobs.each_ref().map(|blob| spoil(&origin, &proxy, blob));
        if restarts {
            proxy.stop();
            proxy.restart(&[]);
        }
        assert_eq!(read(&proxy, &ranged, AROUND), blobs[0][AROUND]);
        assert!(proxy.get(&whole).expect(200).body == blobs[1]);
    }
}

#[test]
fn a_wrong_range_does_not_reach_a_new_replica_through_the_bucket() {
    let (origin, bucket) = (Origin::start(), StandIn::start([Duration::ZERO; 2]));
    let replica = || bucket.replica(origin.launch(BINARY, &[])).start();
    let (mut first, blob) = (replica(), noise(1, 10 * MIB));
    let path = origin.push_blob("app", &blob);
    origin.inject(|_| Some(Fault::Flip(WRONG)));
    read(&first, &path, 0..3 * MIB);
    eventually("the wrong part is shared", || bucket.list("chunks/").into_iter().find(|(_, size)| *size > 8 * MIB));
    first.stop();
    origin.inject(|_| None);
    assert_eq!(read(&replica(), &path, AROUND), blob[AROUND]);
    assert_eq!(read(&replica(), &path, AROUND), blob[AROUND]);
}

#[test]
fn while_a_check_takes_long_a_chunk_is_fetched_until_two_copies_agree() {
    let ((origin, proxy), blob) = (start(&[]), noise(1, 6 * MIB));
    let path = spoil(&origin, &proxy, &blob);
    origin.hold_from(5 * MIB);
    let fetches = |range: &str| origin.requests().iter().filter(|seen| seen.header("range") == Some(range)).count();
    for _ in 0..3 {
        assert_eq!(read(&proxy, &path, AROUND), blob[AROUND]);
        assert_eq!(read(&proxy, &path, 0..10), blob[..10]);
    }
    assert_eq!(fetches(&format!("bytes=0-{}", MIB - 1)), 2);
}

#[test]
fn a_range_that_is_read_again_seals_its_blob_and_no_byte_crosses_twice() {
    let ((mut origin, proxy), blob) = (start(&[]), noise(1, 5 * MIB));
    let path = origin.push_blob("app", &blob);
    assert_eq!(read(&proxy, &path, MIB..2 * MIB), blob[MIB..2 * MIB]);
    assert_eq!(origin.blob_bytes(), MIB as u64);
    assert_eq!(read(&proxy, &path, AROUND), blob[AROUND]);
    eventually("it is sealed", || crate::files(&proxy.cache_dir().join("records/origin.test/seals")).pop());
    assert_eq!(origin.blob_bytes(), blob.len() as u64);
    origin.stop();
    assert!(read(&proxy, &path, 1..blob.len()) == blob[1..]);
}

#[test]
fn what_cannot_be_checked_is_not_served() {
    let ((mut origin, proxy), blob) = (start(&[]), noise(1, 4 * MIB));
    let path = spoil(&origin, &proxy, &blob);
    origin.stop();
    proxy.range(&path, &format!("{WRONG}-{WRONG}")).expect(503);
}

#[test]
fn wrong_first_bytes_do_not_decide_for_good_how_a_layer_is_compressed() {
    let ((origin, proxy), layer) = (start(&[]), rig::Layer::seeded(1, 3 * MIB).as_zstd());
    origin.push_blob("app", &layer.bytes);
    let leads_to_copy = || Lazy::new(&proxy, "app", None).mount_blob(&layer.digest).url.contains("gzip1");
    origin.inject(|_| Some(Fault::Flip(0)));
    assert!(!leads_to_copy());
    eventually("the wrong chunk is kept", || crate::files(&proxy.cache_dir().join("chunks")).pop());
    origin.inject(|_| None);
    assert!(leads_to_copy());
}
