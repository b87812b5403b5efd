//! The SOCI index. The snapshotter decodes it, encodes it again with Go and stores that under our
//! digest, so the bytes must be Go's: its order of keys, and no field that it would drop. Every string
//! in it is a digest, a number or a media type from a fixed list, so none needs Go's escapes.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::TOOL;
use crate::oci::{Descriptor, Digest, Image, Manifest, Referrer, media_type};

pub const INDEX_V1: &str = "application/vnd.amazon.soci.index.v1+json";
pub const INDEX_V2: &str = "application/vnd.amazon.soci.index.v2+json";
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

/// A v1 index names its image as `subject`. A v2 index is named by its image, and has none.
pub fn index(subject: Option<&Manifest>, layers: &[IndexedLayer]) -> Manifest {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Index {
        schema_version: u32,
        media_type: &'static str,
        config: Descriptor,
        layers: Vec<Descriptor>,
        #[serde(skip_serializing_if = "Option::is_none")]
        subject: Option<Descriptor>,
        annotations: BTreeMap<&'static str, &'static str>,
    }
    let kind = if subject.is_some() { INDEX_V1 } else { INDEX_V2 };
    let index = Index {
        schema_version: 2,
        media_type: media_type::OCI_MANIFEST,
        config: Descriptor::new(kind, Digest::of(EMPTY_CONFIG), EMPTY_CONFIG.len() as u64),
        layers: layers.iter().map(IndexedLayer::descriptor).collect(),
        subject: subject.map(Manifest::descriptor),
        annotations: [("com.amazon.soci.build-tool-identifier", TOOL)].into(),
    };
    Manifest::encode(index.media_type, &index)
}

/// How a v1 index is listed among its image's referrers.
pub fn referrer(index: &Manifest) -> Referrer {
    let annotations = index.image().map(|index| index.annotations).unwrap_or_default();
    Referrer::new(&Descriptor { annotations, ..index.descriptor() }, INDEX_V1)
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
