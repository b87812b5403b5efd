use std::ops::Range;

use rig::{Archive, Header, Image, Layer};

use super::Audience;
use crate::{
    oci::Digest,
    soci::{IndexedLayer, StoredZtoc},
    store::Key,
    testing::{Bench, MIB},
};

const SETTINGS: &str = "span_size = '256KiB'";

fn scattered() -> Vec<Range<u64>> {
    (0..12).map(|nth| nth * 600_000..nth * 600_000 + 1000).collect()
}

async fn indexed(bench: &Bench, layers: &[Layer]) -> Vec<IndexedLayer> {
    bench.origin.push("app", "v1", &Image::new(layers));
    let image = bench.pull("v1").await;
    bench.indexer.index(&bench.remote, &image, crate::ztoc::Zstd::LeftOut, Default::default()).await.unwrap()
}

fn path_of(bench: &Bench, ztoc: Digest) -> std::path::PathBuf {
    bench.config.cache_dir.join(format!("records/{}", Key::Generated(bench.remote.registry().clone(), ztoc)))
}

#[test]
fn a_cut_ztoc_makes_the_prefetch_smaller_and_is_made_again_byte_for_byte() {
    Bench::with(SETTINGS, async |bench| {
        let mut layers = indexed(bench, &[Layer::seeded(1, 8 * MIB)]).await;
        let uniform = layers[0].ztoc;
        bench.set_profile(layers[0].layer.digest, scattered()).await;
        bench.learning.add_prefetch(bench.remote.id(), &mut layers, Audience::Lasting).await.unwrap();
        let (cut, fetched) = (layers[0].ztoc, layers[0].prefetch.as_ref().unwrap().compressed);
        assert!(cut != uniform && fetched < 12 * 100_000, "{fetched}");

        [uniform, cut].iter().for_each(|&ztoc| std::fs::remove_file(path_of(bench, ztoc)).unwrap());
        bench.learning.restore(&bench.remote, &mut layers[0]).await.unwrap();
        assert!(cut.matches(&std::fs::read(path_of(bench, cut)).unwrap()));
    });
}

#[test]
fn a_corrected_layer_keeps_its_files_when_it_gets_other_spans() {
    Bench::with(SETTINGS, async |bench| {
        let base = Layer::gzip(&Archive::default().empty(Header::new("seeded/", b'5').mode(0o700)).end());
        let mut layers = indexed(bench, &[base, Layer::seeded(1, 8 * MIB)]).await;
        let plain = layers[1].clone();
        bench.set_profile(plain.layer.digest, scattered()).await;
        bench.learning.add_prefetch(bench.remote.id(), &mut layers, Audience::Lasting).await.unwrap();

        let read = |ztoc| StoredZtoc::decode(&std::fs::read(path_of(bench, ztoc)).unwrap().into()).unwrap();
        let (cut, mut expected) = (&layers[1], read(layers[1].spans()));
        assert!(cut.spans() != plain.spans() && expected.entries != read(plain.ztoc).entries);
        expected.entries = read(plain.ztoc).entries;
        assert_eq!(expected.encode().unwrap().digest, cut.ztoc);
    });
}
