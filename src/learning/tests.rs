use rig::{Archive, Header, Image, Layer};

use crate::{
    cache::Wanted,
    soci::{IndexedLayer, StoredZtoc},
    store::Key,
    testing::{Bench, MIB, until},
};

const SETTINGS: &str = "span_size = '256KiB'";

/// Indexes a layer of about 32 spans.
async fn indexed(bench: &Bench) -> Vec<IndexedLayer> {
    bench.origin.push("app", "v1", &Image::new(&[Layer::seeded(1, 8 * MIB)]));
    let image = bench.pull("v1").await;
    bench.indexer.index(&bench.remote, image.digest, &image.image().unwrap()).await.unwrap()
}

#[test]
fn a_watch_learns_whole_spans_in_their_order_once_the_reads_stop() {
    Bench::with(SETTINGS, async |bench| {
        let (remote, layer) = (&bench.remote, indexed(bench).await[0].layer.digest);
        let layout = bench.learning.uniform_layout(remote.id(), layer).await.unwrap().unwrap();
        let blob = bench.cache.find(remote, layer, Wanted::Size).await.unwrap();
        for range in [0..2, layout.compressed(20), 5000..6000, layout.compressed(7)] {
            bench.learning.observe(remote, layer, &blob, range);
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
        let hot = async || bench.learning.profile(remote.id(), layer).await.unwrap().hot.clone();
        until(async || !hot().await.is_empty()).await;
        assert_eq!(hot().await, [20, 7].map(|span| layout.uncompressed(span)));
    });
}

#[test]
fn of_two_nodes_that_are_offered_a_probe_together_one_gets_it() {
    Bench::with(SETTINGS, async |bench| {
        let (remote, mut layers) = (&bench.remote, indexed(bench).await);
        let (layer, uniform) = (layers[0].layer.digest, layers[0].ztoc);
        let layout = bench.learning.layout(remote.id(), uniform).await.unwrap().unwrap();
        let hot = (0..8).map(|nth| layout.uncompressed(2 * nth)).collect();
        bench.learning.set_profile(remote.id(), layer, hot).await.unwrap();
        until(async || bench.learning.add_probes(remote, &mut layers).await.unwrap()).await;
        assert_ne!(layers[0].ztoc, uniform);
        let claim = async || bench.learning.claim_probes(remote, &layers).await.unwrap();
        let (first, second) = tokio::join!(claim(), claim());
        assert_ne!(first, second);
    });
}

#[test]
fn a_corrected_layer_keeps_its_files_when_it_gets_other_spans() {
    Bench::with(SETTINGS, async |bench| {
        let base = Layer::gzip(&Archive::default().empty(Header::new("seeded/", b'5').mode(0o700)).end());
        bench.origin.push("app", "v1", &Image::new(&[base, Layer::seeded(1, 8 * MIB)]));
        let (remote, image) = (&bench.remote, bench.pull("v1").await);
        let mut layers = bench.indexer.index(remote, image.digest, &image.image().unwrap()).await.unwrap();
        let plain = layers[1].clone();
        let layout = bench.learning.layout(remote.id(), plain.spans()).await.unwrap().unwrap();
        let hot = (0..8).map(|nth| layout.uncompressed(2 * nth)).collect();
        bench.learning.set_profile(remote.id(), plain.layer.digest, hot).await.unwrap();
        until(async || bench.learning.add_probes(remote, &mut layers).await.unwrap()).await;
        assert!(bench.learning.claim_probes(remote, &layers).await.unwrap());

        let read = |ztoc| {
            let path =
                bench.config.cache_dir.join(format!("records/{}", Key::Generated(remote.registry().clone(), ztoc)));
            StoredZtoc::decode(&std::fs::read(path).unwrap().into()).unwrap()
        };
        let (probe, mut expected) = (&layers[1], read(layers[1].spans()));
        assert!(probe.spans() != plain.spans() && expected.entries != read(plain.ztoc).entries);
        expected.entries = read(plain.ztoc).entries;
        assert_eq!(expected.encode().unwrap().digest, probe.ztoc);
    });
}
