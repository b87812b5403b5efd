//! Finds how much of an image an index must cover to be faster than no index.

use std::io::Read;

use rig::{Image, Layer, Manifest, Node, Proxy, Snapshotter, output};

use crate::{
    bench::{Bench, seconds},
    report::{Report, Target},
};

const LAYERS: usize = 12;
/// The numbers of layers that the indexes cover.
const COVERED: [usize; 4] = [1, 2, 4, 6];
const ZTOC: &str = r#"{"mediaType":"application/octet-stream""#;

/// Each layer holds 100 MiB of the NVIDIA libraries.
fn image(bench: &Bench) -> Image {
    let mut libraries = flate2::bufread::MultiGzDecoder::new(&bench.image.layers[1].bytes[..]);
    let layers = (0..LAYERS).map(|nth| {
        let mut content = vec![0; 100 << 20];
        libraries.read_exact(&mut content).expect("a large layer");
        Layer::gzip(&rig::archive(&[(&nth.to_string(), &content)]))
    });
    Image::new(&Vec::from_iter(layers))
}

/// Puts an index of the first layers at the origin, since the proxy would not announce so small a one itself.
fn push_partial_index(bench: &Bench, proxy: &Proxy, image: &Image, repository: &str, covered: usize) {
    let fetch = |kind: &str, digest: &serde_json::Value| {
        proxy.get(&format!("/v2/whole/{kind}/{}", digest.as_str().expect("a digest"))).expect(200).body
    };
    let whole = fetch("manifests", &proxy.soci_indexes("whole", &image.manifest.digest)[0]["digest"]);
    // The text is cut, because the snapshotter needs the keys in their order.
    let (text, separator) = (str::from_utf8(&whole).expect("JSON"), format!(",{ZTOC}"));
    let (cut, _) = text.match_indices(&separator).nth(covered - 1).expect("more layers");
    let index = Manifest::from_bytes([&text[..cut], &text[text.rfind(']').expect("a list")..]].concat().into());
    let parts = index.json();
    for blob in parts["layers"].as_array().into_iter().flatten().chain([&parts["config"]]) {
        bench.origin.push_blob(repository, &fetch("blobs", &blob["digest"]));
    }
    bench.origin.push_manifest(repository, &index.digest, &index);
}

pub fn measure(bench: &Bench, report: &mut Report) {
    let (image, listen) = (image(bench), format!("{}:5000", rig::Network::HOST));
    let config = "[[rule]]\nrepositories = ['*/covers-*']\nindex = false";
    let proxy = bench.launch(&["--listen", &listen]).config(config).start();
    bench.origin.push("whole", "v1", &image);
    for covered in [0].into_iter().chain(COVERED) {
        let repository = format!("covers-{covered}");
        bench.origin.push(&repository, "v1", &image);
        if covered > 0 {
            push_partial_index(bench, &proxy, &image, &repository, covered);
        }
        output(proxy.command("warm").arg(format!("origin.test/{repository}:v1")));
    }
    let pull = |node: Node, covered: usize| {
        let time = seconds(|| node.pull(&format!("proxy.test:5000/origin.test/covers-{covered}:v1")));
        assert_eq!(node.fuse_mounts(), covered);
        time
    };
    let [containerd, parallel, partial @ ..] = bench.medians(|| {
        let [none, a, b, c, d] = [0, COVERED[0], COVERED[1], COVERED[2], COVERED[3]]
            .map(|covered| pull(Node::without_background_fetch(&bench.network), covered));
        [none, pull(Node::parallel(&bench.network, Snapshotter::Soci), 0), a, b, c, d]
    });
    for (covered, time) in COVERED.into_iter().zip(partial) {
        let measure = format!("A pull with an index of {covered} of {LAYERS} layers");
        let peer = format!("No index: {containerd:.1} s, or {parallel:.1} s in parallel");
        report.add(&measure, format!("{time:.1} s"), peer, containerd.min(parallel) / time, Target::None);
    }
}
