//! Tests how SOCI indexes are announced and chosen.

use std::fs;

use super::*;
use crate::{
    cache::Wanted,
    oci::{Platform, Reference},
    soci::{self, Converted},
    store::Key,
    testing::{Bench, NODE, digest},
    ztoc::Zstd,
};

#[test]
fn an_index_gives_up_first_place_only_to_one_that_covers_all_its_layers() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1, 2]);
        let image = bench.pull("v1").await;
        let layers = bench.indexer.index(&bench.remote, &image, Zstd::LeftOut, Default::default()).await.unwrap();
        let announce = async |layers| {
            let history =
                bench.announcements.announce_ours(&bench.remote, &image, layers, super::Shelf::Shared).await.unwrap();
            Vec::from_iter(history.iter().map(|known| known.referrer.digest().unwrap()))
        };
        let [lower, both] = [&layers[..1], &layers].map(|layers| soci::index(Some(&image), layers).digest);
        assert_eq!(announce(&layers[..1]).await, [lower]);
        assert_eq!(announce(&layers[1..]).await, [lower]);
        assert_eq!(announce(&layers).await, [both, lower]);
        assert_eq!(announce(&layers[..1]).await, [both, lower]);
    });
}

#[test]
fn a_learnt_generation_comes_first_unless_its_prefetch_could_not_be_sent_in_time() {
    for (saturated_at, is_learnt) in [("1GB", true), ("1kB", false)] {
        Bench::with(&format!("saturated_at = '{saturated_at}'"), async |bench| {
            let layer = digest(&bench.push("v1", &[1]).layers[0].digest);
            let image = bench.pull("v1").await.digest;
            let plain = bench.indexes_of(image, Client::Ordinary).await[0];
            bench.set_profile(layer, vec![0..10, 20..30]).await;
            bench.lookups.index_now(&bench.remote, image).await.unwrap();
            let listed = bench.indexes_of(image, Client::Stock).await;
            assert_eq!((listed.len(), listed[0] != plain), (2, is_learnt));
        });
    }
}

#[test]
fn an_agent_always_gets_the_plain_index() {
    Bench::with("", async |bench| {
        let layer = digest(&bench.push("v1", &[1]).layers[0].digest);
        let image = bench.pull("v1").await.digest;
        let plain = bench.indexes_of(image, Client::Ordinary).await[0];
        bench.set_profile(layer, vec![0..10, 20..30]).await;
        assert_ne!(bench.indexes_of(image, Client::Stock).await[0], plain);
        assert_eq!(bench.indexes_of(image, Client::Agent(crate::starts::NodeId::of(b"key"))).await[0], plain);
    });
}

#[test]
fn a_lost_ztoc_is_generated_again_but_no_blob_of_the_upstream_is() {
    Bench::with("", async |bench| {
        let layer = digest(&bench.push("v1", &[1]).layers[0].digest);
        let (remote, image) = (&bench.remote, bench.pull("v1").await.digest);
        let index: Manifest =
            bench.manifests.get(remote, bench.indexes_of(image, Client::Ordinary).await[0]).await.unwrap();
        bench.catalog.update(remote, image, None).await.unwrap();
        let ztoc = index.image().unwrap().layers[0].digest;
        let key = Key::Generated(remote.registry().clone(), ztoc);
        fs::remove_file(bench.config.cache_dir.join(format!("records/{key}"))).unwrap();
        assert!(bench.repair.repair(remote, ztoc).await.unwrap());
        let bytes = bench.cache.find(remote, ztoc, Wanted::From(0)).await.unwrap().read_all().await.unwrap();
        assert!(ztoc.matches(&bytes));
        assert!(!bench.repair.repair(remote, layer).await.unwrap());
    });
}

#[test]
fn a_variant_is_served_unless_the_upstream_has_that_tag_itself() {
    Bench::with("", async |bench| {
        let source = digest(&bench.push("v1", &[1]).manifest.digest);
        let (first, second) = tokio::join!(bench.pull("v1-soci"), bench.pull("v1-soci"));
        assert_eq!((soci::source_of(&first), first.digest), (Some(source), second.digest));
        let entry = bench.catalog.entry(bench.remote.id(), source).await.unwrap();
        assert_eq!(entry.variants, [first.digest].into());
        let theirs = digest(&bench.push("v1-soci", &[2]).manifest.digest);
        assert_eq!(bench.pull("v1-soci").await.digest, theirs);
    });
}

#[test]
fn a_variant_of_an_older_revision_is_replaced_and_stays_fetchable() {
    Bench::with("", async |bench| {
        let layers = [rig::Layer::seeded(1, 50_000), rig::Layer::seeded(2, 50_000).as_zstd()];
        bench.origin.push("app", "v1", &rig::Image::new(&layers));
        let (source, remote, id) = (bench.pull("v1").await, &bench.remote, bench.remote.id());
        let indexed = bench.indexer.index(remote, &source, Zstd::LeftOut, Default::default()).await.unwrap();
        let converted = [Converted::new(&source, Platform::linux("amd64"), &indexed)];
        let earlier = soci::variant(&source, &converted, false);
        for manifest in [&earlier, &converted[0].image, &converted[0].index] {
            bench.manifests.keep(id, manifest).await.unwrap();
        }
        bench.catalog.update(&bench.remote, source.digest, Some(earlier.digest)).await.unwrap();
        let key = Key::variant(id, source.digest, &[], 1);
        bench.store.put_json(&key, &earlier.digest).await.unwrap();

        let variant = bench.pull("v1-soci").await;
        let image = bench.manifests.get(remote, variant.child_digests().next().unwrap()).await.unwrap();
        assert!(image.image().unwrap().layers.iter().all(|layer| soci::is_indexable(&layer.media_type)));
        bench.pulls.manifest(remote, &Reference::Digest(earlier.digest), Client::Ordinary, NODE).await.unwrap();
        assert_eq!(
            bench.catalog.entry(id, source.digest).await.unwrap().variants,
            [earlier.digest, variant.digest].into()
        );
    });
}

#[test]
fn an_index_of_an_older_revision_is_not_listed_and_stays_fetchable() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1, 2]);
        let (remote, image) = (&bench.remote, bench.pull("v1").await);
        let layers = bench.indexer.index(remote, &image, Zstd::LeftOut, Default::default()).await.unwrap();
        let older = soci::index(Some(&image), &layers[..1]);
        bench.manifests.keep(remote.id(), &older).await.unwrap();
        let record = serde_json::json!([{
            "referrer": soci::referrer(&older), "layers": [layers[0].layer.digest],
            "prefetch": 0, "is_probe": false, "fit": 1, "standing": "mounted",
        }]);
        bench.store.put_json(&Key::Announcements(remote.id().clone(), image.digest), &record).await.unwrap();

        let listed = bench.indexes_of(image.digest, Client::Stock).await;
        assert_eq!(listed, [soci::index(Some(&image), &layers).digest]);
        assert!(bench.announcements.reachable(remote.id(), vec![image.digest]).await.digests.contains(&older.digest));
        bench.gate.clone().admit(remote.clone(), older).await.unwrap();
    });
}
