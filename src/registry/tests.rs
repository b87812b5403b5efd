//! Tests the front for pulls.

use super::*;
use crate::{
    indexes::Asker,
    testing::{Bench, MIB, digest, until},
};

#[test]
fn a_read_of_a_layer_points_only_to_images_whose_layers_are_certainly_wanted() {
    Bench::with("", async |bench| {
        let [base, own] = [0, 1].map(|nth| digest(&bench.push("a", &[1, 2]).layers[nth].digest));
        bench.push("b", &[1, 3]);
        let (image, _) = (bench.pull("a").await.digest, bench.pull("b").await);
        let shown = |layer| bench.registry.pulls.shown_by(bench.remote.id(), &layer);
        assert_eq!([base, own, own].map(shown), [vec![], vec![image], vec![]]);
    });
}

#[test]
fn a_full_pull_is_counted_once_and_is_no_lazy_read() {
    Bench::with("", async |bench| {
        let pushed = rig::Image::new(&[rig::Layer::new(rig::media_type::TAR, rig::noise(1, 20 * MIB), b"")]);
        bench.origin.push("app", "v1", &pushed);
        let (id, image, layer) = (bench.remote.id(), bench.pull("v1").await.digest, digest(&pushed.layers[0].digest));
        let blob = bench.registry.blob(&bench.remote, layer, Wanted::Size).await.unwrap();
        let node = Node { address: [10, 0, 0, 1].into(), endpoint: None, key: None, name: None };
        bench.registry.pulls.asked(node.address, image);
        for range in [0..10 << 20, 10 << 20..20 << 20] {
            bench.registry.observe(&bench.remote, &blob, range, node.clone(), Client::Other).unwrap().add(7);
        }
        bench.starts.catch_up().await;
        let history = bench.starts.timeline(id).await.unwrap().history(image, 0).latest;
        assert_eq!(Vec::from_iter(history.iter().map(|start| start.sent_bytes)), [14]);
        let read = |range| {
            bench.registry.observe(&bench.remote, &blob, range, node.clone(), Client::Snapshotter);
            bench.traffic.map_of_reads(id, layer).into_iter().filter(|&is_read| is_read).count()
        };
        assert_eq!([0..10 << 20, 10 << 20..20 << 20, 0..2].map(read), [0, 0, 1]);
    });
}

#[test]
fn stopping_lazy_starts_hides_an_index_without_withdrawing_it() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1]);
        let image = bench.pull("v1").await.digest;
        let announced = bench.indexes_of(image, Asker::Snapshotter(None)).await;
        for (is_stopped, listed) in [(true, &[][..]), (false, &announced[..1])] {
            bench.policy.change(|own| own.lazy_stopped = is_stopped).await.unwrap();
            assert_eq!(bench.indexes_of(image, Asker::Snapshotter(None)).await, listed);
        }
    });
}

#[test]
fn only_a_large_blob_is_redirected_and_its_url_is_reused_unless_a_fresh_one_is_wanted() {
    Bench::with("redirect = 'always'\nredirect_ttl = '1h'", async |bench| {
        bench.origin.behave(|origin| origin.redirect = true);
        let find = async |size| {
            let bytes = rig::noise(1, size);
            bench.origin.push_blob("app", &bytes);
            bench.registry.blob(&bench.remote, Digest::of(&bytes), Wanted::Size).await.unwrap()
        };
        let (small, large) = (find(MIB - 1).await, find(MIB).await);
        assert_eq!([&small, &large].map(|blob| bench.redirects.are_wanted(bench.remote.id(), blob)), [false, true]);
        let url = async |afresh| bench.redirects.signed_url(&bench.remote, &large, afresh).await;
        until(async || url(false).await.is_some()).await;
        let first = url(false).await;
        bench.origin.behave(|origin| origin.generation += 1);
        assert_eq!(url(false).await, first);
        until(async || url(true).await.is_some_and(|fresh| Some(fresh) != first)).await;
    });
}

#[test]
fn an_upstreams_url_that_is_about_to_expire_is_not_handed_out() {
    let (storage, bytes) = (rig::Origin::start(), rig::noise(1, MIB));
    Bench::with("redirect = 'always'", async |bench| {
        let path = storage.push_blob("app", &bytes);
        for (life, is_handed_out) in [(3, false), (600, true)] {
            // The fake registry appends a path and a signature, which the fragment takes.
            let expiry = crate::clock::Timestamp::now().0 / 1000 + life;
            let url = format!("{}{path}?Expires={expiry}#", storage.url());
            bench.origin.behave(|origin| (origin.redirect, origin.storage_url) = (true, Some(url)));
            let name = format!("app{life}");
            bench.origin.push_blob(&name, &bytes);
            let remote = Remote::new(bench.upstreams.first().unwrap(), name.parse().unwrap());
            let blob = bench.registry.blob(&remote, Digest::of(&bytes), Wanted::Size).await.unwrap();
            assert_eq!(bench.redirects.signed_url(&remote, &blob, false).await.is_some(), is_handed_out);
        }
    });
}
