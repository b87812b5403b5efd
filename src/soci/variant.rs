//! The v2 variant of an image: the same layers and config, under manifests that name their SOCI index.
//!
//! The annotation alone finds a SOCI index, and containerd downloads every zTOC of a listed one before the
//! snapshotter does so again. So they are listed only for a registry, which would else collect them.

use serde_json::{Map, Value, json};

use super::{INDEX_ANNOTATION, IndexedLayer, index, index::INDEX_V2};
use crate::oci::{Digest, Manifest, Platform, Referrer, Tag, media_type};

const SUFFIX: &str = "-soci";
/// On each manifest of a variant: the digest of the manifest that it was made from.
const SOURCE_ANNOTATION: &str = "soci-proxy.source-digest";

/// The tag whose variant `tag` asks for.
pub fn tag_behind(tag: &Tag) -> Option<Tag> {
    tag.as_str().strip_suffix(SUFFIX)?.parse().ok()
}

pub fn variant_tag(tag: &Tag) -> Option<Tag> {
    format!("{tag}{SUFFIX}").parse().ok()
}

pub fn source_of(variant: &Manifest) -> Option<Digest> {
    variant.fields().get("annotations")?.get(SOURCE_ANNOTATION)?.as_str()?.parse().ok()
}

/// One platform's image.
pub struct Converted {
    pub source: Digest,
    platform: Platform,
    pub image: Manifest,
    pub index: Manifest,
}

impl Converted {
    pub fn new(source: &Manifest, platform: Platform, layers: &[IndexedLayer]) -> Self {
        let (index, mut fields) = (index(None, layers), source.fields());
        fields.insert("mediaType".into(), media_type::OCI_MANIFEST.into());
        if let Some(Value::Object(config)) = fields.get_mut("config") {
            config.insert("mediaType".into(), media_type::OCI_CONFIG.into());
        }
        annotate(&mut fields, INDEX_ANNOTATION, index.digest);
        annotate(&mut fields, SOURCE_ANNOTATION, source.digest);
        Self { source: source.digest, platform, image: Manifest::encode(media_type::OCI_MANIFEST, &fields), index }
    }
}

/// The image index. Entries other than `converted` stay as they are; a single image gets an index around it.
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
        // Either would still be the source's content.
        entry.retain(|key, _| key != "data" && key != "urls");
        entry.extend([
            ("mediaType".into(), json!(image.media_type)),
            ("digest".into(), json!(image.digest)),
            ("size".into(), json!(image.bytes.len())),
        ]);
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

fn annotate(fields: &mut Map<String, Value>, key: &str, digest: Digest) {
    let mut annotations = fields.get("annotations").and_then(Value::as_object).cloned().unwrap_or_default();
    annotations.insert(key.into(), json!(digest));
    fields.insert("annotations".into(), annotations.into());
}
