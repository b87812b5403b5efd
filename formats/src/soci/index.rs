//! Reads and writes SOCI indexes. The snapshotter decodes an index, encodes it again with Go, and stores the result
//! under the original digest. So our bytes must match Go's exactly: the keys must be in Go's order, and there must be
//! no field that Go would drop. Every string in an index is a digest, a number or a media type from a fixed list, so
//! none needs Go's escaping rules.

use std::collections::{BTreeMap, BTreeSet};

use oci_spec::image::MediaType;
use serde::Serialize;

use super::{GzipCopy, Prefetch, TOOL};
use crate::oci::{Descriptor, Digest, Image, Manifest, Referrer, media_type};

pub const INDEX_V1: &str = "application/vnd.amazon.soci.index.v1+json";
pub const INDEX_V2: &str = "application/vnd.amazon.soci.index.v2+json";
/// The annotation on an image manifest that holds the digest of the image's v2 index.
pub const INDEX_ANNOTATION: &str = "com.amazon.soci.index-digest";
pub const EMPTY_CONFIG: &[u8] = b"{}";

const LAYER_DIGEST: &str = "com.amazon.soci.image-layer-digest";
const LAYER_MEDIA_TYPE: &str = "com.amazon.soci.image-layer-mediaType";
const SPAN_SIZE: &str = "com.amazon.soci.span-size";
const BUILD_TOOL: &str = "com.amazon.soci.build-tool-identifier";
const NO_XATTRS: &str = "com.amazon.soci.disable-xattrs";
/// The annotation on a corrected zTOC that names the uncorrected zTOC with the same spans.
const SPANS_FROM: &str = "soci-proxy.spans-from";
/// The annotations on a zstd layer's zTOC that name the gzip copy which its spans are in.
const COPY: &str = "soci-proxy.gzip-copy";
const COPY_SIZE: &str = "soci-proxy.gzip-copy-size";
/// A v2 index lists a zTOC under the copy's digest. This annotation then names the zstd layer.
const COPY_OF: &str = "soci-proxy.gzip-copy-of";
const ZTOC: &str = "application/octet-stream";
const PREFETCH: &str = "application/vnd.amazon.soci.prefetch.v1+json";

#[derive(Clone)]
pub struct IndexedLayer {
    pub layer: Descriptor,
    pub ztoc: Digest,
    pub ztoc_size: u64,
    pub span_size: u64,
    /// If `ztoc` has a corrected table of files, this is the uncorrected zTOC whose spans it shares.
    pub spans_from: Option<Digest>,
    pub uses_xattrs: bool,

    pub prefetch: Option<Prefetch>,
    pub copy: Option<GzipCopy>,
}

/// Whether a layer of this media type may be indexable as it is. This rules out zstd, encrypted and foreign layers
/// without downloading them.
pub fn is_indexable(layer_media_type: &str) -> bool {
    // oci-spec does not know Docker's name for a plain tar.
    layer_media_type == "application/vnd.docker.image.rootfs.diff.tar"
        || [MediaType::ImageLayer, MediaType::ImageLayerGzip].iter().any(|kind| media_type::is(layer_media_type, kind))
}

/// Whether a layer of this media type may be indexable through a gzip copy.
pub fn is_zstd(layer_media_type: &str) -> bool {
    [media_type::OCI_ZSTD, "application/vnd.docker.image.rootfs.diff.tar.zstd"].contains(&layer_media_type)
}

/// Whether a layer of this media type is a tar archive that can be read, with or without compression.
pub fn is_archive(layer_media_type: &str) -> bool {
    is_indexable(layer_media_type) || is_zstd(layer_media_type)
}

/// Returns the layers for which an index has a zTOC. The index may come from the proxy or from another tool.
pub fn covered_layers(index: &Image) -> BTreeSet<Digest> {
    let ztocs = index.layers.iter().filter(|entry| entry.media_type == ZTOC);
    ztocs.filter_map(layer_of).collect()
}

/// Whether the snapshotter would take this manifest for an index.
pub fn is_index(manifest: &Image) -> bool {
    [INDEX_V1, INDEX_V2].contains(&&*manifest.config.media_type)
}

/// The v2 index that an image names, unless its digest is malformed.
pub fn index_named_by(image: &Image) -> Option<Digest> {
    image.annotations.get(INDEX_ANNOTATION)?.parse().ok()
}

pub fn is_prefetch(entry: &Descriptor) -> bool {
    entry.media_type == PREFETCH
}

pub fn span_size_of(ztoc: &Descriptor) -> Option<u64> {
    ztoc.annotations.get(SPAN_SIZE)?.parse().ok()
}

pub fn xattrs_are_disabled(ztoc: &Descriptor) -> bool {
    ztoc.annotations.contains_key(NO_XATTRS)
}

pub fn is_ours(index: &Image) -> bool {
    index.annotations.get(BUILD_TOOL).is_some_and(|tool| tool == TOOL)
}

/// Recovers the layers from which the proxy built one of its own indexes. In the result, each layer's size is 0, its
/// `prefetch` is `None`, and it may use xattrs.
pub fn indexed_layers(index: &Image) -> Vec<IndexedLayer> {
    let layer = |ztoc: &Descriptor| {
        let said = |key| ztoc.annotations.get(key);
        let copy = || Some(GzipCopy { digest: digest_in(ztoc, COPY)?, size: said(COPY_SIZE)?.parse().ok()? });
        Some(IndexedLayer {
            layer: Descriptor::new(said(LAYER_MEDIA_TYPE)?, digest_in(ztoc, COPY_OF).or(layer_of(ztoc))?, 0),
            ztoc: ztoc.digest,
            ztoc_size: ztoc.size,
            span_size: span_size_of(ztoc)?,
            spans_from: digest_in(ztoc, SPANS_FROM),
            uses_xattrs: true,
            prefetch: None,
            copy: copy(),
        })
    };
    index.layers.iter().filter(|entry| entry.media_type == ZTOC).filter_map(layer).collect()
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Index {
    schema_version: u32,
    media_type: String,
    config: Descriptor,
    layers: Vec<Descriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<Descriptor>,
    annotations: BTreeMap<String, String>,
}

/// The layer that a zTOC or a prefetch artifact belongs to.
pub fn layer_of(entry: &Descriptor) -> Option<Digest> {
    digest_in(entry, LAYER_DIGEST)
}

/// The other blobs that a zTOC depends on: the uncorrected zTOC whose spans it shares, and a gzip copy with its layer.
pub fn companions_of(entry: &Descriptor) -> impl Iterator<Item = Digest> {
    [SPANS_FROM, COPY, COPY_OF].into_iter().filter_map(|key| digest_in(entry, key))
}

fn digest_in(entry: &Descriptor, annotation: &str) -> Option<Digest> {
    entry.annotations.get(annotation)?.parse().ok()
}

/// Builds a v1 index if `subject` is given, and a v2 index otherwise. A v1 index points to its image through the
/// `subject` field. A v2 index has no such field, because the image points to the index. That image has each gzip copy
/// in place of its zstd layer.
pub fn index(subject: Option<&Manifest>, layers: &[IndexedLayer]) -> Manifest {
    let kind = if subject.is_some() { INDEX_V1 } else { INDEX_V2 };
    let index = Index {
        schema_version: 2,
        media_type: media_type::OCI_MANIFEST.into(),
        config: Descriptor::new(kind, Digest::of(EMPTY_CONFIG), EMPTY_CONFIG.len() as u64),
        // Before version 0.13, the snapshotter takes a layer's last entry for its zTOC.
        layers: layers
            .iter()
            .filter_map(|layer| layer.prefetch_descriptor(subject.is_none()))
            .chain(layers.iter().map(|layer| layer.descriptor(subject.is_none())))
            .collect(),
        subject: subject.map(Manifest::descriptor),
        annotations: [(BUILD_TOOL.into(), TOOL.into())].into(),
    };
    Manifest::encode(&index.media_type, &index)
}

/// Returns the entry that lists a v1 index among its image's referrers.
pub fn referrer(index: &Manifest) -> Referrer {
    let annotations = index.image().map(|index| index.annotations).unwrap_or_default();
    Referrer::new(&Descriptor { annotations, ..index.descriptor() }, INDEX_V1)
}

impl IndexedLayer {
    /// The zTOC under which the layout of this layer's spans is stored.
    pub fn spans(&self) -> Digest {
        self.spans_from.unwrap_or(self.ztoc)
    }

    /// The digest by which the index's image knows this layer.
    pub fn name(&self, in_variant: bool) -> Digest {
        self.copy.filter(|_| in_variant).map_or(self.layer.digest, |copy| copy.digest)
    }

    fn prefetch_descriptor(&self, in_variant: bool) -> Option<Descriptor> {
        let artifact = &self.prefetch.as_ref()?.artifact;
        let annotations = [(LAYER_DIGEST.into(), self.name(in_variant).to_string())].into();
        Some(Descriptor { annotations, ..Descriptor::new(PREFETCH, Digest::of(artifact), artifact.len() as u64) })
    }

    fn descriptor(&self, in_variant: bool) -> Descriptor {
        let mut ztoc = Descriptor::new(ZTOC, self.ztoc, self.ztoc_size);
        ztoc.annotations.extend([
            (LAYER_DIGEST.into(), self.name(in_variant).to_string()),
            (LAYER_MEDIA_TYPE.into(), self.layer.media_type.clone()),
            (SPAN_SIZE.into(), self.span_size.to_string()),
        ]);
        ztoc.annotations.extend(self.spans_from.map(|source| (SPANS_FROM.into(), source.to_string())));
        if let Some(GzipCopy { digest, size }) = self.copy {
            ztoc.annotations.extend([(COPY.into(), digest.to_string()), (COPY_SIZE.into(), size.to_string())]);
            if in_variant {
                ztoc.annotations.insert(COPY_OF.into(), self.layer.digest.to_string());
                ztoc.annotations.insert(LAYER_MEDIA_TYPE.into(), media_type::OCI_GZIP.into());
            }
        }
        ztoc
    }
}
