//! Tests the catalog of images in use.

use crate::testing::Bench;

#[test]
fn an_entry_is_made_by_use_and_keeps_its_latest_tags() {
    Bench::with("", async |bench| {
        let tags = Vec::from_iter((0..66).map(|nth| format!("v{nth}")));
        tags.iter().for_each(|tag| drop(bench.push(tag, &[1])));
        let (id, image) = (bench.remote.id(), bench.pull("v0").await.digest);
        assert!(bench.catalog.latest(9).await.unwrap().is_empty());
        for tag in tags.iter().chain([&tags[5]]) {
            bench.pull(tag).await;
            bench.catalog.update(&bench.remote, image, None).await.unwrap();
        }
        let entry = bench.catalog.entry(id, image).await.unwrap();
        assert_eq!(entry.tags.len(), 64);
        assert_eq!([0, 3, 62, 63].map(|nth| entry.tags[nth].as_str()), ["v2", "v6", "v65", "v5"]);
        assert_eq!(entry.platform.as_deref(), Some("linux/amd64"));
    });
}
