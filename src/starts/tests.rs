//! Tests how requests are put down to starts.

use super::*;
use crate::{
    cache::Wanted,
    testing::{Bench, MIB, NODE, digest},
};

#[test]
fn a_read_of_a_layer_points_only_to_images_whose_layers_are_certainly_wanted() {
    Bench::with("", async |bench| {
        let [base, own] = [0, 1].map(|nth| digest(&bench.push("a", &[1, 2]).layers[nth].digest));
        bench.push("b", &[1, 3]);
        let (image, _) = (bench.pull("a").await.digest, bench.pull("b").await);
        let shown = |layer| bench.starts.images_shown_by(bench.remote.id(), &layer);
        assert_eq!([base, own, own].map(shown), [vec![], vec![image], vec![]]);
    });
}

#[test]
fn a_full_pull_in_ranges_is_counted_once_and_a_span_is_no_part_of_one() {
    Bench::with("", async |bench| {
        let pushed = rig::Image::new(&[rig::Layer::new(rig::media_type::TAR, rig::noise(1, 20 * MIB), b"")]);
        bench.origin.push("app", "v1", &pushed);
        let (image, layer) = (bench.pull("v1").await.digest, digest(&pushed.layers[0].digest));
        let blob = bench.pulls.blob(&bench.remote, layer, Wanted::Size).await.unwrap();
        let node = Node { address: NODE, endpoint: None, key: None, name: None };
        let purpose = |range: &Range<u64>| Purpose::if_download(Client::Ordinary, &blob, range);
        for range in [0..10 << 20, 10 << 20..20 << 20] {
            let tally = bench.starts.note_read(&bench.remote, &blob, &range, node.clone(), purpose(&range).unwrap());
            tally.unwrap().add(7);
        }
        bench.timing.catch_up().await;
        let history = bench.timing.timeline(bench.remote.id()).await.unwrap().history(image, 0).latest;
        assert_eq!(Vec::from_iter(history.iter().map(|start| start.sent_bytes)), [14]);
        assert!([0..2, 0..4 << 20, 9 << 20..13 << 20, 9_999_999..20 << 20].iter().all(|span| purpose(span).is_none()));
    });
}
