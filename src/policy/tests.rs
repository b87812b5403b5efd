//! Tests how operators' decisions are kept and enforced.

use futures_util::future::join_all;
use serde_json::json;

use super::*;
use crate::{
    starts::Client,
    testing::{Bench, digest},
};

#[test]
fn a_denied_layer_denies_its_image_with_its_index_and_its_variant() {
    Bench::with("", async |bench| {
        let layer = digest(&bench.push("v1", &[1]).layers[0].digest);
        bench.push("v2", &[2]);
        let (image, other) = (bench.pull("v1").await.digest, bench.pull("v2").await.digest);
        let (index, variant) = (bench.indexes_of(image, Client::Ordinary).await[0], bench.pull("v1-soci").await.digest);
        bench.policy.change(|own| own.denied.extend([layer])).await.unwrap();
        for (manifest, is_denied) in [(image, true), (index, true), (variant, true), (other, false)] {
            assert_eq!(bench.policy.check_manifest(bench.remote.id(), manifest).await.is_err(), is_denied);
        }
    });
}

#[test]
fn changes_made_together_all_hold_and_keep_the_fields_of_a_later_version() {
    Bench::with("", async |bench| {
        bench.store.put_json(&Key::Policy, &json!({ "later": [1] })).await.unwrap();
        join_all((0..8).map(|nth| bench.policy.change(move |own| own.denied.extend([Digest::of(&[nth])])))).await;
        let stored: Value = bench.store.get_json(&Key::Policy).await.unwrap().unwrap();
        assert_eq!((bench.policy.decisions().denied.len(), &stored["later"]), (8, &json!([1])));
    });
}
