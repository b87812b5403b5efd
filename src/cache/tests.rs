//! The cache's rules, and each way in which a shared fetch can end.

use std::fs;

use futures_util::future::join_all;
use rig::{Fault, noise};

use super::{
    seal::{Absorbed, Seal},
    *,
};
use crate::{
    oci::Digest,
    testing::{Bench, MIB, until},
    upstream::Remote,
};

/// Pushes a blob of three chunks and a bit, and finds it without reading it.
async fn cold(bench: &Bench) -> (bytes::Bytes, RepoBlob) {
    let bytes = noise(1, 3 * MIB + 100);
    bench.origin.push_blob("app", &bytes);
    (bytes.clone(), bench.cache.find(&bench.remote, Digest::of(&bytes), Wanted::Size).await.unwrap())
}

/// The bytes that the origin has sent, without the one byte with which a blob is found.
fn fetched(bench: &Bench) -> usize {
    bench.origin.blob_bytes() as usize - 1
}

#[test]
fn readers_that_arrive_together_fetch_each_chunk_once() {
    Bench::with("", async |bench| {
        let (bytes, blob) = cold(bench).await;
        for read in join_all((0..8).map(|_| blob.clone().read_all())).await {
            assert!(read.unwrap() == bytes);
        }
        assert_eq!(fetched(bench), bytes.len());
        assert!(blob.blob.seal.is_set());
    });
}

#[test]
fn a_fill_outlives_the_reader_that_started_it() {
    Bench::with("", async |bench| {
        let (bytes, blob) = cold(bench).await;
        bench.origin.hold_from(MIB / 2);
        let mut first = blob.clone().read(0..CHUNK, Priority::Client);
        assert!(first.next().await.unwrap().unwrap().len() < MIB);
        drop(first);
        bench.origin.release();
        until(async || blob.blob.file.contains(0)).await;
        assert!(blob.clone().read_all().await.unwrap() == bytes);
        assert_eq!(fetched(bench), bytes.len());
    });
}

#[test]
fn a_failed_fill_fails_its_waiters_and_leaves_no_slot_behind() {
    Bench::with("", async |bench| {
        let (bytes, blob) = cold(bench).await;
        bench.origin.inject(|_| Some(Fault::Status(404)));
        for read in join_all((0..3).map(|_| blob.clone().read_all())).await {
            assert!(matches!(read, Err(Error::Upstream(upstream::Error::NotFound))));
        }
        until(async || blob.blob.slots.lock().is_empty()).await;
        bench.origin.inject(|_| None);
        assert!(blob.read_all().await.unwrap() == bytes);
    });
}

#[test]
fn a_blob_with_a_wrong_byte_never_ends_and_is_forgotten() {
    Bench::with("", async |bench| {
        let (bytes, blob) = cold(bench).await;
        bench.origin.inject(|_| Some(Fault::Flip(MIB + 5)));
        assert!(matches!(blob.read_all().await, Err(Error::WrongDigest)));
        bench.origin.inject(|_| None);
        let again = bench.cache.find(&bench.remote, Digest::of(&bytes), Wanted::From(0)).await.unwrap();
        assert!(again.read_all().await.unwrap() == bytes);
    });
}

#[test]
fn a_cached_blob_belongs_only_to_the_repositories_that_gave_it() {
    Bench::with("", async |bench| {
        let (bytes, blob) = cold(bench).await;
        blob.read_all().await.unwrap();
        let other = Remote::new(bench.upstreams.first().unwrap(), "other".parse().unwrap());
        let found = bench.cache.find(&other, Digest::of(&bytes), Wanted::Size).await;
        assert!(matches!(found, Err(Error::Upstream(upstream::Error::NotFound))));
    });
}

#[tokio::test]
async fn a_seal_is_made_only_of_one_version_of_each_chunk() {
    let bytes = noise(1, MIB + 1);
    let id = BlobId { upstream: "a.test".parse().unwrap(), digest: Digest::of(&bytes), size: bytes.len() as u64 };
    let [first, last, other] = [bytes.slice(..MIB), bytes.slice(MIB..), noise(2, MIB)].map(Chunk::new);
    let seal = Seal::new(&id, None);
    assert!(matches!(seal.absorb(0, &first).await, Ok(Absorbed::Consistent)));
    assert!(matches!(seal.absorb(0, &other).await, Ok(Absorbed::Wrong)));
    let Ok(Absorbed::Sealed(stored)) = seal.absorb(1, &last).await else { panic!("the blob is not sealed") };

    let reopened = Seal::new(&id, Some(&stored));
    assert!(reopened.admits(0, &first) && !reopened.admits(0, &other));
    assert!(matches!(reopened.absorb(0, &other).await, Err(Error::WrongChunk)));
    assert!(!Seal::new(&id, Some(&stored[..32])).is_set());
}

#[test]
fn a_file_that_could_not_be_removed_goes_with_the_next_eviction() {
    Bench::with("cache_size = '2MiB'", async |bench| {
        let (disk, chunk) = (&bench.cache.disk, Chunk::new(noise(1, MIB)));
        let file = |name: u8| disk.file(&BlobId::new(bench.remote.registry(), Digest::of(&[name]), CHUNK).unwrap());
        let (stuck, aside) = (file(0), bench.config.cache_dir.join("aside"));
        assert!(disk.write(&stuck, 0, &chunk));
        // Not even root can unlink a folder.
        fs::rename(&stuck.path, &aside).and_then(|()| fs::create_dir(&stuck.path)).unwrap();
        disk.remove_all(&stuck);
        fs::remove_dir(&stuck.path).and_then(|()| fs::rename(&aside, &stuck.path)).unwrap();
        assert!(disk.write(&file(1), 0, &chunk) && disk.write(&file(2), 0, &chunk));
        assert!(!stuck.path.exists());
    });
}

#[test]
fn a_seal_is_stored_even_if_its_reader_leaves_as_it_is_made() {
    Bench::with("cache_size = 0", async |bench| {
        let (_, blob) = cold(bench).await;
        let mut read = Box::pin(blob.clone().read_all());
        while !blob.blob.seal.is_set() && futures_util::poll!(&mut read).is_pending() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        drop(read);
        until(async || bench.store.get_or_miss(&blob.blob.id.seal_key()).await.is_some()).await;
    });
}

#[test]
fn repositories_that_share_a_layer_each_keep_their_hot_chunks() {
    Bench::with("", async |bench| {
        let (bytes, first) = cold(bench).await;
        first.clone().read_all().await.unwrap();
        bench.cache.flush().await;
        bench.origin.push_blob("other", &bytes);
        let other = Remote::new(bench.upstreams.first().unwrap(), "other".parse().unwrap());
        let second = bench.cache.find(&other, Digest::of(&bytes), Wanted::Size).await.unwrap();
        let mark = |blob: &RepoBlob, chunk: Option<usize>| {
            let ranges = chunk.map(|index| blob.blob.id.bytes_of(index));
            blob.set_start_reads(ranges.clone().into_iter());
            blob.mark_hot(ranges.into_iter());
        };
        let hot = || {
            let file = &first.blob.file;
            let pairs = file.ranked().into_iter().zip(file.chunks());
            Vec::from_iter(pairs.filter(|(ranked, used)| ranked > used).map(|((index, _), _)| index))
        };
        mark(&first, Some(0));
        for (own, all) in [(Some(2), &[0, 2][..]), (None, &[0])] {
            mark(&second, own);
            assert_eq!(hot(), all);
            assert_eq!([&first, &second].map(|blob| blob.is_read_by_starts(&(0..9))), [true, false]);
            assert!(first.is_all_read_by_starts(0, CHUNK));
        }
    });
}

#[test]
fn a_blobs_weight_covers_its_state() {
    Bench::with("", async |bench| {
        let state = size_of::<blob::Blob>() + size_of::<disk::ChunkFile>() + size_of::<crate::oci::Hasher>();
        // The seal, the flights and the names lie in allocations of their own.
        assert!(cold(bench).await.1.blob.weight() as usize > state + 1024, "{state}");
    });
}
