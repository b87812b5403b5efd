//! Tests how manifests and tags are found.

use futures_util::future::join_all;
use rig::Fault as Injected;

use super::*;
use crate::{
    oci::Platform,
    testing::{Bench, digest},
};

#[test]
fn a_crowd_fetches_a_manifest_once() {
    Bench::with("", async |bench| {
        let image = bench.push("v1", &[1]);
        let crowd = (0..8).map(|_| bench.manifests.get(&bench.remote, digest(&image.manifest.digest)));
        assert!(join_all(crowd).await.into_iter().all(|manifest| manifest.unwrap().bytes == image.manifest.bytes));
        assert_eq!(bench.origin.count("GET", "/manifests/"), 1);
    });
}

#[test]
fn a_tag_is_stale_in_an_outage_but_not_after_it_was_deleted() {
    Bench::with("", async |bench| {
        bench.push("v1", &[1]);
        let resolve = async |status: Option<u16>| {
            bench.origin.inject(move |_| status.map(Injected::Status));
            let resolved = bench.tags.resolve(&bench.remote, &"v1".parse().unwrap()).await;
            resolved.map(|resolved| resolved.warning).map_err(|error| error.fault())
        };
        assert_eq!(resolve(None).await, Ok(None));
        assert_eq!(resolve(Some(500)).await, Ok(Some(STALE)));
        assert_eq!(resolve(Some(403)).await, Err(Fault::NoAccess));
        assert_eq!(resolve(Some(404)).await, Err(Fault::NotFound));
        assert_eq!(resolve(Some(500)).await, Err(Fault::Unavailable));
    });
}

#[test]
fn a_list_gives_amd64_unless_another_platform_is_named() {
    Bench::with("", async |bench| {
        let amd = bench.push("amd", &[1]);
        let arm = amd.for_architecture("arm64");
        bench.origin.push("app", "arm", &arm);
        let list = rig::Manifest::list(rig::media_type::INDEX, &[("arm64", &arm), ("amd64", &amd)]);
        bench.origin.push_manifest("app", "v1", &list);
        let source = bench.pull("v1").await;
        for (platforms, image) in [(vec![], &amd), (vec![Platform::linux("aarch64")], &arm)] {
            let chosen = bench.images.of(&bench.remote, &source, &platforms).await.unwrap();
            assert_eq!(Vec::from_iter(chosen.iter().map(|one| one.manifest.digest)), [digest(&image.manifest.digest)]);
        }
    });
}
