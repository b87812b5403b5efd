//! oci-spec reads every kind of manifest that we generate, and finds in it all that we wrote.

use oci_spec::image::{ImageIndex, ImageManifest};
use rig::{Image, Layer, media_type};
use serde_json::{Value, json};

use super::*;
use crate::oci::{Digest, Manifest, Platform};

fn read(theirs: &rig::Manifest) -> Manifest {
    Manifest::new(theirs.digest.parse().unwrap(), &theirs.media_type, theirs.bytes.clone()).unwrap()
}

#[test]
fn every_generated_manifest_follows_the_image_spec() {
    let layers = [Layer::seeded(1, 100), Layer::seeded(2, 100)];
    let mut layout = Layout::default();
    (0..2).for_each(|edge| layout.push(edge, edge));
    for (image, list_type) in
        [(Image::new(&layers), media_type::INDEX), (Image::docker(&layers), media_type::DOCKER_LIST)]
    {
        let (source, list) = (read(&image.manifest), read(&rig::Manifest::list(list_type, &[("amd64", &image)])));
        let indexed = Vec::from_iter(source.image().unwrap().layers.into_iter().map(|layer| IndexedLayer {
            layer,
            ztoc: Digest::of(b"ztoc"),
            ztoc_size: 4,
            span_size: 1 << 22,
            spans_from: Some(Digest::of(b"uncorrected")),
            uses_xattrs: false,
            prefetch: Prefetch::of(vec![0], &layout),
            copy: None,
        }));
        let v1 = index(Some(&source), &indexed);
        let v2 = [Converted::new(&source, Platform::linux("amd64"), &indexed)];
        let variants = [&source, &list].map(|source| [false, true].map(|lists| variant(source, &v2, lists)));
        let referrers = Manifest::list_of(&[referrer(&v1)]);
        for ours in [&v1, &v2[0].index, &v2[0].image, &referrers].into_iter().chain(variants.as_flattened()) {
            let understood = match &*ours.media_type {
                media_type::INDEX => json!(ImageIndex::from_reader(&ours.bytes[..]).unwrap()),
                _ => json!(ImageManifest::from_reader(&ours.bytes[..]).unwrap()),
            };
            assert_eq!(understood, Value::from(ours.fields()));
            assert_eq!(understood["mediaType"], ours.media_type);
        }
    }
}
