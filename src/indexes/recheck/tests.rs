//! Tests what becomes of an index that version 0.1.0 announced.

use std::fs;

use rig::{Archive, Header, Image, Layer};
use serde_json::json;

use super::*;
use crate::{
    cache::Wanted,
    indexes::{Asker, NodeId},
    ops::{Action, Target},
    testing::{Bench, digest, tag},
};

fn bazel() -> Archive {
    Archive::default().file("tmp/a", "a")
}

fn unfit() -> Archive {
    Archive::default().xattrs(&[("user.a", b""), ("user.b", b"")]).file("a", "a")
}

/// Pushes `top` over a layer with `tmp/`, and stores the records of version 0.1.0. Returns the image and its index.
async fn indexed_earlier(bench: &Bench, top: Archive) -> (Image, Digest) {
    let base = Archive::default().empty(Header::new("tmp/", b'5').mode(0o1777));
    let pushed = Image::new(&[base, top].map(|archive| Layer::gzip(&archive.end())));
    bench.origin.push("app", "v1", &pushed);
    let (remote, image) = (&bench.remote, bench.pull("v1").await);
    let layers = bench.indexer.index_as_before(remote, image.digest, &image.image().unwrap(), false).await.unwrap();
    let index = soci::index(Some(&image), &layers);
    bench.announcements.link_blobs(remote, &layers).await.unwrap();
    bench.manifests.keep(remote.id(), &index).await.unwrap();
    bench.catalog.update(remote, image.digest, None).await.unwrap();
    let covered = Vec::from_iter(layers.iter().map(|layer| layer.layer.digest));
    let history = json!([{ "referrer": soci::referrer(&index), "layers": covered, "prefetch": 0, "is_probe": false }]);
    bench.store.put_json(&Key::Announcements(remote.id().clone(), image.digest), &history).await.unwrap();
    (pushed, index.digest)
}

async fn layers_of(bench: &Bench, index: Digest) -> Vec<soci::IndexedLayer> {
    soci::indexed_layers(&bench.manifests.get(&bench.remote, index).await.unwrap().image().unwrap())
}

#[test]
fn the_corrected_index_leads_and_either_is_made_again_when_it_is_lost() {
    Bench::with("", async |bench| {
        let ((image, earlier), remote) = (indexed_earlier(bench, bazel()).await, &bench.remote);
        let listed = bench.indexes_of(digest(&image.manifest.digest), Asker::Snapshotter(None)).await;
        assert_eq!(listed[1..], [earlier]);
        let [new, old] = [layers_of(bench, listed[0]).await.remove(1), layers_of(bench, earlier).await.remove(1)];
        assert_eq!((new.spans_from, new.serves_xattrs, old.serves_xattrs), (Some(old.ztoc), true, false));

        let path = |key: Key| bench.config.cache_dir.join(format!("records/{key}"));
        let manifests = [earlier, listed[0]].map(|index| (index, Key::Manifest(remote.id().clone(), index)));
        let ztocs = [old.ztoc, new.ztoc].map(|ztoc| (ztoc, Key::Generated(remote.registry().clone(), ztoc)));
        for (lost, key) in ztocs.into_iter().chain(manifests) {
            let bytes = fs::read(path(key.clone())).unwrap();
            fs::remove_file(path(key.clone())).unwrap();
            assert!(bench.repair.repair(remote, lost).await.unwrap());
            assert!(fs::read(path(key)).unwrap() == bytes);
        }
    });
}

#[test]
fn an_index_with_a_layer_that_must_not_be_lazy_is_unlisted_and_stays_fetchable() {
    Bench::with("", async |bench| {
        let (image, earlier) = indexed_earlier(bench, unfit()).await;
        let image = digest(&image.manifest.digest);
        let [only] = bench.indexes_of(image, Asker::Snapshotter(None)).await[..] else { panic!("one index is listed") };
        assert_eq!(layers_of(bench, only).await.len(), 1);
        let ztoc = layers_of(bench, earlier).await[1].ztoc;
        bench.cache.find(&bench.remote, ztoc, Wanted::From(0)).await.unwrap().read_all().await.unwrap();
        let kept = bench.announcements.reachable(bench.remote.id(), vec![image]).await.digests;
        assert!(kept.contains(&earlier) && kept.contains(&ztoc), "retention would delete them");
    });
}

#[test]
fn a_snapshotter_that_may_have_mounted_such_a_layer_keeps_its_index_until_that_is_withdrawn() {
    Bench::with("", async |bench| {
        let (image, earlier) = indexed_earlier(bench, unfit()).await;
        let reading = Key::Reading(bench.remote.id().clone(), digest(&image.layers[1].digest));
        bench.store.put_json(&reading, &()).await.unwrap();
        let gets_earlier =
            async |node| bench.indexes_of(digest(&image.manifest.digest), Asker::Snapshotter(node)).await[0] == earlier;
        assert_eq!([gets_earlier(None).await, gets_earlier(Some(NodeId::of(b"key"))).await], [true, false]);
        let reports = bench.reports().inspect(&bench.remote, &bench.pull("v1").await, &[]).await.unwrap();
        assert_eq!(reports[0].earlier_index, Some(earlier));

        bench.actions().perform(Action::Withdraw, &Target::Image(bench.remote.clone(), tag("v1"))).await.unwrap();
        assert!(!gets_earlier(None).await);
    });
}

#[test]
fn an_earlier_index_that_cannot_be_checked_is_still_listed() {
    Bench::with("", async |bench| {
        let (image, earlier) = indexed_earlier(bench, bazel()).await;
        bench.actions().perform(Action::Purge, &Target::Image(bench.remote.clone(), tag("v1"))).await.unwrap();
        bench.origin.delete("app");
        assert_eq!(bench.indexes_of(digest(&image.manifest.digest), Asker::Snapshotter(None)).await, [earlier]);
    });
}
