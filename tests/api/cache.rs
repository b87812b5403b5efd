//! The chunk cache: what it fetches, and what it keeps.

use std::{
    fs,
    io::Read,
    os::unix::fs::{FileExt, MetadataExt},
    thread,
};

use proptest::{prelude::*, test_runner::RngSeed};
use rig::{Fault, Proxy, eventually, noise};

use crate::{MIB, files, limits::until_the_answer_has_ended, start};

fn is_sealed(proxy: &Proxy) -> Option<()> {
    files(&proxy.cache_dir().join("records/origin.test/seals")).first().map(drop)
}

fn on_disk(proxy: &Proxy) -> usize {
    let sizes = files(proxy.cache_dir()).into_iter().filter_map(|file| Some(file.metadata().ok()?.blocks() * 512));
    sizes.sum::<u64>() as usize
}

#[test]
fn a_crowd_on_a_cold_blob_costs_the_origin_each_byte_once() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 40 * MIB + 7);
    let path = origin.push_blob("app", &blob);
    thread::scope(|scope| {
        for client in 0..32 {
            let (proxy, path, blob, from) = (&proxy, &path, &blob, client % 4 * 9_999_999);
            scope.spawn(move || assert!(proxy.range(path, &format!("{from}-")).body == blob[from..]));
        }
    });
    assert_eq!(origin.blob_bytes(), blob.len() as u64);
}

#[test]
fn a_cold_range_waits_only_for_its_own_bytes() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 64 * MIB);
    let path = origin.push_blob("app", &blob);
    let at = 40 * MIB + 1000;
    origin.hold_from(at + 100);
    assert_eq!(proxy.range(&path, &format!("{at}-{}", at + 99)).expect(206).body, blob[at..at + 100]);
    assert_eq!(origin.blob_bytes(), 1100);
}

#[test]
fn a_fill_outlives_its_client() {
    let (origin, proxy) = start(&[]);
    let blob = noise(1, 20 * MIB);
    let path = origin.push_blob("app", &blob);
    origin.hold_from(1000);
    proxy.open(&path).read_exact(&mut [0; 1000]).unwrap();
    origin.release();
    proxy.range(&path, &format!("{0}-{0}", MIB - 1)).expect(206);
    let start_of = |seen: &rig::Seen| seen.header("range")?[6..].split('-').next()?.parse::<usize>().ok();
    assert_eq!(origin.requests().iter().filter_map(start_of).filter(|&start| start < MIB).count(), 1);
}

#[test]
fn a_stalled_client_bounds_the_read_ahead() {
    let ((origin, proxy), blob) = (start(&["--max-answers", "2", "--client-timeout", "2s"]), noise(1, 200 * MIB));
    let path = origin.push_blob("app", &blob);
    let _stalled = proxy.open(&path);
    until_the_answer_has_ended(&origin, &proxy);
    assert!(proxy.range(&path, &format!("-{MIB}")).body == blob[199 * MIB..]);
    assert!(origin.blob_bytes() < 64 * MIB as u64, "{}", origin.blob_bytes());
}

#[test]
fn chunks_come_from_memory_and_after_a_restart_from_disk_with_the_origin_gone() {
    let (mut origin, mut proxy) = start(&[]);
    let blob = noise(1, 5 * MIB + 1);
    let path = origin.push_blob("app", &blob);
    proxy.head(&path).expect(200);
    assert_eq!(proxy.tier(&path, 0), "upstream");
    assert!(proxy.get(&path).body == blob);
    assert_eq!(proxy.tier(&path, 0), "memory");
    origin.stop();
    proxy.stop();
    proxy.restart(&[]);
    assert_eq!([proxy.tier(&path, 0), proxy.tier(&path, 0)], ["disk", "memory"]);
    assert!(proxy.get(&path).body == blob);
}

#[test]
fn eviction_keeps_to_the_limits_and_spares_what_is_in_use() {
    let (origin, mut proxy) = start(&["--memory-size", "4MiB"]);
    proxy.restart(&["--cache-size", "24MiB"]);
    let paths: Vec<_> = (0..10).map(|seed| origin.push_blob("app", &noise(seed, 6 * MIB))).collect();
    for path in &paths {
        proxy.get(path).expect(200);
        proxy.range(&paths[0], "0-0").expect(206);
    }
    assert_ne!(proxy.tier(&paths[8], 0), "memory");
    proxy.stop();
    assert!((16 * MIB..=24 * MIB).contains(&on_disk(&proxy)), "{}", on_disk(&proxy));

    proxy.restart(&["--cache-size", "24MiB"]);
    assert_eq!([0, 9, 1].map(|blob| proxy.tier(&paths[blob], 0)), ["disk", "disk", "upstream"]);
    proxy.restart(&["--cache-size", "5MiB"]);
    eventually("a lower limit is met", || (on_disk(&proxy) <= 5 * MIB).then_some(()));
}

/// A chunk is written before its checksum, so a process that is killed between the two leaves a table without it.
#[test]
fn chunks_that_a_crash_left_without_a_checksum_give_their_space_back() {
    let (mut origin, mut proxy) = start(&[]);
    let blobs = [noise(1, 5 * MIB), noise(2, 2 * MIB)];
    let paths = blobs.each_ref().map(|blob| origin.push_blob("app", blob));
    paths.iter().for_each(|path| drop(proxy.get(path).expect(200)));
    proxy.stop();
    let mut chunk_files = files(&proxy.cache_dir().join("chunks"));
    chunk_files.sort_by_key(|file| file.metadata().unwrap().len());
    for (file, lost) in [(&chunk_files[0], &[0, 1][..]), (&chunk_files[1], &[0, 2, 4])] {
        let file = fs::File::options().write(true).open(file).unwrap();
        lost.iter().for_each(|chunk| file.write_all_at(&[0; 32], chunk * 32).unwrap());
    }

    origin.stop();
    proxy.restart(&[]);
    eventually("only two chunks take space", || (on_disk(&proxy) < 3 * MIB && !chunk_files[0].exists()).then_some(()));
    for start in [MIB, 3 * MIB] {
        let kept = proxy.range(&paths[0], &format!("{start}-{}", start + MIB - 1)).expect(206);
        assert!(kept.body == blobs[0][start..start + MIB]);
    }
}

#[test]
fn a_blob_passes_through_tiers_that_hold_nothing() {
    let (origin, proxy) = start(&["--memory-size", "0", "--cache-size", "0"]);
    let blob = noise(1, 100 * MIB);
    assert!(proxy.get(&origin.push_blob("app", &blob)).body == blob);
    assert!(origin.blob_bytes() < 2 * blob.len() as u64, "{}", origin.blob_bytes());
}

#[test]
fn damage_on_disk_is_a_miss() {
    let (origin, proxy) = start(&["--memory-size", "0"]);
    let blob = noise(1, 4 * MIB);
    let path = origin.push_blob("app", &blob);
    let open = |file: &std::path::Path| fs::File::options().write(true).open(file).unwrap();
    let damages: [&dyn Fn(&std::path::Path); 3] = [
        &|file| open(file).write_all_at(b"damage", 2 * MIB as u64).unwrap(),
        &|file| open(file).set_len(5000).unwrap(),
        &|file| fs::remove_file(file).unwrap(),
    ];
    for damage in damages {
        eventually("it is on disk", || (0..4).all(|chunk| proxy.tier(&path, chunk * MIB) == "disk").then_some(()));
        damage(&files(&proxy.cache_dir().join("chunks"))[0]);
        let before = origin.blob_bytes();
        assert!(proxy.get(&path).body == blob);
        assert!(origin.blob_bytes() > before);
    }
}

#[test]
fn a_cache_folder_that_takes_no_writes_costs_only_speed() {
    let (origin, proxy) = start(&[]);
    eventually("the secret is stored", || proxy.cache_dir().join("records/_secret").exists().then_some(()));
    fs::remove_dir_all(proxy.cache_dir().join("records")).unwrap();
    for name in ["chunks", "records"] {
        fs::write(proxy.cache_dir().join(name), "in the way").unwrap();
    }
    let image = rig::Image::new(&[rig::Layer::seeded(1, 3 * MIB)]);
    origin.push("app", "v1", &image);
    assert_eq!(proxy.get("/v2/app/manifests/v1").body, image.manifest.bytes);
    image.blobs().for_each(|(digest, bytes)| assert!(proxy.get(&format!("/v2/app/blobs/{digest}")).body == bytes));
}

#[test]
fn ranges_alone_seal_a_blob_and_the_seal_outlives_its_chunks() {
    let (origin, mut proxy) = start(&[]);
    let blob = noise(1, 3 * MIB);
    let path = origin.push_blob("app", &blob);
    for chunk in [2, 0, 1] {
        proxy.tier(&path, chunk * MIB);
    }
    eventually("it is sealed", || is_sealed(&proxy));
    proxy.stop();
    fs::remove_dir_all(proxy.cache_dir().join("chunks")).unwrap();
    proxy.restart(&[]);

    origin.inject(|_| Some(Fault::Flip(MIB + 5)));
    assert_eq!(proxy.range(&path, &format!("{MIB}-{}", MIB + 9)).status, 502);
    origin.inject(|_| None);
    assert!(proxy.get(&path).body == blob);
}

#[test]
fn an_upstream_that_ignores_ranges_is_read_through_once() {
    let (origin, proxy) = start(&[]);
    origin.behave(|origin| origin.ignore_range = true);
    let blob = noise(1, 60 * MIB);
    let path = origin.push_blob("app", &blob);
    assert!(proxy.range(&path, "30000000-50000000").expect(206).body == blob[30_000_000..=50_000_000]);
    assert!(proxy.get(&path).body == blob);
    assert!(origin.blob_bytes() < blob.len() as u64 * 3 / 2, "{}", origin.blob_bytes());
}

#[test]
fn any_range_of_any_blob_is_exact_in_any_state_of_the_cache() {
    let (origin, proxy) = start(&["--memory-size", "3MiB", "--cache-size", "8MiB"]);
    let blobs = [1, MIB - 1, MIB, MIB + 1, 3 * MIB, 12 * MIB + 5].map(|size| noise(size as u64, size));
    let paths = blobs.each_ref().map(|blob| origin.push_blob("app", blob));
    let near_an_edge =
        || (0..13_usize, 0..5_usize).prop_map(|(chunk, offset)| (chunk * MIB + offset).saturating_sub(2));
    let offset = || prop_oneof![near_an_edge(), 0..13 * MIB];
    let config = ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    proptest!(config, |(which in 0..blobs.len(), a in offset(), b in offset())| {
        let blob = &blobs[which];
        let (first, last) = (a.min(b) % blob.len(), a.max(b));
        let answer = proxy.range(&paths[which], &format!("{first}-{last}"));
        prop_assert!(answer.status == 206 && answer.body == blob[first..blob.len().min(last + 1)]);
    });
}
