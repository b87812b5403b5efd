//! Tests the work that operators ask for.

use std::time::Duration;

use super::*;
use crate::testing::{Bench, digest, tag};

async fn warm(bench: &Bench, name: &str) -> Manifest {
    let source = bench.pull(name).await;
    bench.warmer().warm(&bench.remote, &tag(name), &source, &[]).await.unwrap();
    source
}

async fn perform(bench: &Bench, action: Action, name: &str) {
    bench.actions().perform(action, &Target::Image(bench.remote.clone(), tag(name))).await.unwrap();
}

#[test]
fn pinning_a_tag_again_moves_its_pin() {
    Bench::with("", async |bench| {
        for seed in [1, 2] {
            let image = digest(&bench.push("v1", &[seed]).manifest.digest);
            perform(bench, Action::Pin, "v1").await;
            assert_eq!(Vec::from_iter(bench.policy.decisions().pins.iter().map(|pin| pin.manifests[0])), [image]);
        }
    });
}

#[test]
fn a_purge_spares_the_layers_that_another_pin_holds() {
    Bench::with("", async |bench| {
        bench.push("kept", &[1]);
        bench.push("purged", &[1, 2]);
        let source = warm(bench, "purged").await;
        perform(bench, Action::Pin, "kept").await;
        perform(bench, Action::Purge, "purged").await;
        let reports = bench.reports().inspect(&bench.remote, &source, &[]).await.unwrap();
        assert_eq!(Vec::from_iter(reports[0].layers.iter().map(|layer| layer.on_disk > 0)), [true, false]);
        assert!(reports[0].index.is_some());
    });
}

#[test]
fn warming_for_a_platform_that_the_image_lacks_is_refused_for_good() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1]);
        let warmed =
            bench.warmer().warm(&bench.remote, &tag("v1"), &bench.pull("v1").await, &[Platform::linux("s390x")]).await;
        assert_eq!(warmed.unwrap_err().fault(), Fault::Impossible);
    });
}

#[test]
fn retention_withdraws_the_index_of_an_unused_image_but_not_of_a_pinned_one() {
    Bench::with("retention = '1s'", async |bench| {
        bench.push("unused", &[1]);
        bench.push("pinned", &[2]);
        let images = [warm(bench, "unused").await, warm(bench, "pinned").await];
        perform(bench, Action::Pin, "pinned").await;
        tokio::time::sleep(Duration::from_millis(1500)).await;
        bench.retention(&bench.config).collect().await.unwrap();
        for (image, is_kept) in images.iter().zip([false, true]) {
            let key = store::Key::Announcements(bench.remote.id().clone(), image.digest);
            assert_eq!(bench.store.get_unless_damaged(&key).await.unwrap().is_some(), is_kept);
        }
    });
}

#[test]
fn publishing_moves_a_tag_that_someone_else_made_only_by_force() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1]);
        bench.push("v1-soci", &[2]);
        let publish = async |force| {
            let (version, destination) =
                (crate::config::SociVersion::V2, Destination { force, dry_run: true, ..Destination::default() });
            let options = Publication { version, destination, prefetch: false, profiles: None };
            let published = bench.publisher().publish(&bench.remote, &tag("v1"), &options, &drop).await;
            published.map(|names| names.len()).map_err(|error| error.fault())
        };
        assert_eq!(publish(false).await, Err(Fault::Impossible));
        assert_eq!(bench.origin.blob_bytes(), 0, "the tag is checked before any work");
        assert_eq!(publish(true).await, Ok(1));
        assert_eq!(bench.origin.count("PUT", "") + bench.origin.count("POST", ""), 0);
    });
}

#[test]
fn retention_spares_what_comes_back_into_use_while_a_round_is_under_way() {
    for returning in ["old", "rebuilt"] {
        Bench::with("retention = '1s'", async |bench| {
            bench.push("old", &[1]);
            bench.push("rebuilt", &[1, 2]);
            warm(bench, "old").await;
            tokio::time::sleep(Duration::from_millis(2500)).await;
            let retention = bench.retention(&bench.config);
            let garbage = retention.find_garbage().await.unwrap();
            warm(bench, returning).await;
            let records = async || bench.store.list(&store::Prefix::All).await.unwrap().len();
            let before = records().await;
            retention.delete(garbage).await.unwrap();
            assert!(records().await >= before, "{returning}");
        });
    }
}

#[test]
fn a_round_of_retention_looks_only_at_the_images_that_have_arrived_since_it_began() {
    Bench::with("", async |bench| {
        let arrivals = async || bench.store.list(&store::Prefix::Arrivals).await.unwrap().len();
        for (name, seed) in [("old", 1), ("new", 2)] {
            bench.push(name, &[seed]);
        }
        warm(bench, "old").await;
        bench.retention(&bench.config).find_garbage().await.unwrap();
        warm(bench, "old").await;
        assert_eq!(arrivals().await, 0);
        warm(bench, "new").await;
        assert_eq!(arrivals().await, 1);
    });
}
