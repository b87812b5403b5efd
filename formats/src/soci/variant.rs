//! Builds the v2 variant of an image. It has the same config and layers, under new manifests that name their SOCI
//! index. Only an indexed zstd layer is replaced, by its gzip copy, which has the same diff ID.
//!
//! The snapshotter needs only an annotation to find a SOCI index. If the image index also lists the SOCI index,
//! containerd downloads every zTOC, and then the snapshotter downloads them again. So SOCI indexes are listed only in a
//! variant that is pushed to a registry, which would otherwise garbage-collect them.

use serde_json::{Map, Value, json};

use super::{INDEX_ANNOTATION, IndexedLayer, index, index::INDEX_V2};
use crate::oci::{Descriptor, Digest, Manifest, Platform, Referrer, Tag, annotate, media_type, point_at};

const SUFFIX: &str = "-soci";
/// The annotation on each manifest of a variant that holds the digest of the manifest that it was made from.
const SOURCE_ANNOTATION: &str = "soci-proxy.source-digest";

/// Returns the source tag that a `-soci` tag refers to, or `None` for any other tag.
pub fn tag_behind(tag: &Tag) -> Option<Tag> {
    tag.as_str().strip_suffix(SUFFIX)?.parse().ok()
}

pub fn variant_tag(tag: &Tag) -> Option<Tag> {
    format!("{tag}{SUFFIX}").parse().ok()
}

pub fn source_of(variant: &Manifest) -> Option<Digest> {
    variant.annotated_digest(SOURCE_ANNOTATION)
}

/// One platform's image, converted to v2: its new manifest and its SOCI index.
pub struct Converted {
    pub source: Digest,
    platform: Platform,
    pub image: Manifest,
    pub index: Manifest,
}

impl Converted {
    pub fn new(source: &Manifest, platform: Platform, layers: &[IndexedLayer]) -> Self {
        let (index, mut fields) = (index(None, layers), source.fields_as_oci());
        for entry in fields.get_mut("layers").and_then(Value::as_array_mut).into_iter().flatten() {
            let indexed = layers.iter().find(|own| entry.get("digest") == Some(&json!(own.layer.digest)));
            // The entry's annotations are dropped too, since those of zstd:chunked describe the original's bytes.
            if let Some(copy) = indexed.and_then(|own| own.copy) {
                *entry = json!(Descriptor::new(media_type::OCI_GZIP, copy.digest, copy.size));
            }
        }
        annotate(&mut fields, INDEX_ANNOTATION, index.digest);
        annotate(&mut fields, SOURCE_ANNOTATION, source.digest);
        Self { source: source.digest, platform, image: Manifest::encode(media_type::OCI_MANIFEST, &fields), index }
    }
}

/// Builds the variant's image index. Entries that are not in `converted` stay unchanged. If the source is a single
/// image, it is wrapped in a new index.
pub fn variant(source: &Manifest, converted: &[Converted], lists_indexes: bool) -> Manifest {
    let (mut fields, mut entries) = match converted {
        [only] if only.source == source.digest => {
            (Map::new(), vec![json!({ "digest": only.source, "platform": only.platform })])
        }
        _ => (source.fields(), source.children().iter().map(|child| json!(child)).collect()),
    };
    for entry in entries.iter_mut().filter_map(Value::as_object_mut) {
        let Some(Converted { image, index, .. }) =
            converted.iter().find(|one| entry.get("digest") == Some(&json!(one.source)))
        else {
            continue;
        };
        point_at(entry, image);
        annotate(entry, INDEX_ANNOTATION, index.digest);
    }
    entries.extend(converted.iter().filter(|_| lists_indexes).map(|Converted { image, index, platform, .. }| {
        let mut entry = json!(Referrer::new(&index.descriptor(), INDEX_V2));
        (entry["platform"], entry["annotations"]) =
            (json!(platform), json!({ "com.amazon.soci.image-manifest-digest": image.digest }));
        entry
    }));
    fields.extend([
        ("schemaVersion".into(), json!(2)),
        ("mediaType".into(), json!(media_type::OCI_INDEX)),
        ("manifests".into(), entries.into()),
    ]);
    annotate(&mut fields, SOURCE_ANNOTATION, source.digest);
    Manifest::encode(media_type::OCI_INDEX, &fields)
}
