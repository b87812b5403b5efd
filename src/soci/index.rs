//! The SOCI index. The snapshotter decodes it, encodes it again with Go and stores that under our
//! digest, so the bytes must be Go's: its order of keys, and no field that it would drop. Every string
//! in it is a digest, a number or a media type from a fixed list, so none needs Go's escapes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::TOOL;
use crate::oci::{Descriptor, Digest, Image, Manifest, media_type};

pub const INDEX_V1: &str = "application/vnd.amazon.soci.index.v1+json";
/// On an image manifest: the digest of its v2 index.
pub const INDEX_ANNOTATION: &str = "com.amazon.soci.index-digest";
pub const EMPTY_CONFIG: &[u8] = b"{}";

const LAYER_DIGEST: &str = "com.amazon.soci.image-layer-digest";

pub struct IndexedLayer {
    pub layer: Descriptor,
    pub ztoc: Digest,
    pub ztoc_size: u64,
    pub span_size: u64,
    pub uses_xattrs: bool,
}

/// Leaves out zstd, encrypted and foreign layers, without a download.
pub fn is_indexable(layer_media_type: &str) -> bool {
    matches!(
        layer_media_type,
        "application/vnd.oci.image.layer.v1.tar"
            | "application/vnd.oci.image.layer.v1.tar+gzip"
            | "application/vnd.docker.image.rootfs.diff.tar"
            | "application/vnd.docker.image.rootfs.diff.tar.gzip"
    )
}

/// The layers that an index, ours or another's, has a zTOC for.
pub fn covered_layers(index: &Image) -> BTreeSet<Digest> {
    let ztocs = index.layers.iter().filter(|entry| entry.media_type == "application/octet-stream");
    ztocs.filter_map(|ztoc| ztoc.annotations.get(LAYER_DIGEST)?.parse().ok()).collect()
}

pub fn index_v1(subject: &Manifest, layers: &[IndexedLayer]) -> Manifest {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Index {
        schema_version: u32,
        media_type: &'static str,
        config: Descriptor,
        layers: Vec<Descriptor>,
        subject: Descriptor,
        annotations: BTreeMap<&'static str, &'static str>,
    }
    let index = Index {
        schema_version: 2,
        media_type: media_type::OCI_MANIFEST,
        config: Descriptor::new(INDEX_V1, Digest::of(EMPTY_CONFIG), EMPTY_CONFIG.len() as u64),
        layers: layers.iter().map(IndexedLayer::descriptor).collect(),
        subject: subject.descriptor(),
        annotations: [("com.amazon.soci.build-tool-identifier", TOOL)].into(),
    };
    let bytes = serde_json::to_vec(&index).expect("every key is a string");
    Manifest { digest: Digest::of(&bytes), media_type: index.media_type.into(), bytes: bytes.into() }
}

impl IndexedLayer {
    fn descriptor(&self) -> Descriptor {
        let mut ztoc = Descriptor::new("application/octet-stream", self.ztoc, self.ztoc_size);
        ztoc.annotations.extend([
            (LAYER_DIGEST.into(), self.layer.digest.to_string()),
            ("com.amazon.soci.image-layer-mediaType".into(), self.layer.media_type.clone()),
            ("com.amazon.soci.span-size".into(), self.span_size.to_string()),
        ]);
        if !self.uses_xattrs {
            ztoc.annotations.insert("com.amazon.soci.disable-xattrs".into(), "true".into());
        }
        ztoc
    }
}
