//! Writes the manifests and the config of a copy, and reads those of earlier copies.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use crate::oci::{Descriptor, Digest, Manifest, Tag, annotate, media_type, point_at, unambiguous_fields};

const SUFFIX: &str = "-zstd";
/// The annotation on each manifest of a copy that holds the digest of the manifest that it was made from.
const SOURCE: &str = "soci-proxy.repacked-from";
/// The annotations on a copy's layers by which a later run knows them. They hold diff IDs.
const DIFF_ID: &str = "soci-proxy.diff-id";
const PIECE_OF: &str = "soci-proxy.piece-of";
/// The annotation on a copy that has the size that its pieces were to have.
const PIECE_SIZE: &str = "soci-proxy.piece-size";
/// BuildKit's inline cache names layers by their positions, which a cut changes.
const INLINE_CACHE: &str = "moby.buildkit.cache.v0";

pub fn copy_tag(tag: &Tag) -> Option<Tag> {
    format!("{tag}{SUFFIX}").parse().ok()
}

/// Returns the digest of the manifest that this one is a copy of.
pub fn source_of(copy: &Manifest) -> Option<Digest> {
    copy.annotated_digest(SOURCE)
}

/// Returns the size of pieces for which one platform's image has been repacked.
pub fn piece_size_of(copy: &Manifest) -> Option<u64> {
    copy.image()?.annotations.get(PIECE_SIZE)?.parse().ok()
}

/// A layer of a copy.
#[derive(Clone, Debug, PartialEq)]
pub struct PackedLayer {
    pub blob: Descriptor,
    pub diff_id: Digest,
    /// The diff ID of the layer from which it was cut.
    pub piece_of: Option<Digest>,
}

impl PackedLayer {
    pub const TAG_SUFFIX: &str = SUFFIX;

    /// Returns what an earlier copy says about its layers.
    pub fn all_in(copy: &Manifest) -> impl Iterator<Item = Self> + use<> {
        let layers = copy.image().into_iter().flat_map(|image| image.layers);
        layers.filter(|blob| blob.media_type == media_type::OCI_ZSTD).filter_map(|blob| {
            let digest = |key| blob.annotations.get(key)?.parse().ok();
            let (diff_id, piece_of) = (digest(DIFF_ID)?, digest(PIECE_OF));
            // Whatever else the entry says is dropped, so that nobody can plant annotations in a later copy.
            Some(Self { blob: Descriptor::new(media_type::OCI_ZSTD, blob.digest, blob.size), diff_id, piece_of })
        })
    }

    fn entry(&self) -> Value {
        let mut blob = Descriptor { media_type: media_type::OCI_ZSTD.into(), ..self.blob.clone() };
        blob.annotations.insert(DIFF_ID.into(), self.diff_id.to_string());
        blob.annotations.extend(self.piece_of.map(|layer| (PIECE_OF.into(), layer.to_string())));
        json!(blob)
    }
}

/// `layers` has what takes the place of each of the source's layers. Where that is nothing, the layer is carried over.
pub fn copy_of_image(
    source: &Manifest,
    config: Option<&[u8]>,
    layers: &[Vec<PackedLayer>],
    piece_size: Option<u64>,
) -> Manifest {
    let mut fields = source.fields_as_oci();
    if let Some(config) = config {
        fields["config"] = json!(Descriptor::new(media_type::OCI_CONFIG, Digest::of(config), config.len() as u64));
    }
    if let Some(Value::Array(entries)) = fields.get_mut("layers") {
        *entries = replaced(entries, layers, PackedLayer::entry);
    }
    annotate(&mut fields, SOURCE, source.digest);
    piece_size.iter().for_each(|size| annotate(&mut fields, PIECE_SIZE, size));
    Manifest::encode(media_type::OCI_MANIFEST, &fields)
}

/// `copies` has the digest of each image that was copied, and its copy. All other entries stay as they are.
pub fn copy_of_list(source: &Manifest, copies: &[(Digest, Manifest)]) -> Manifest {
    let mut fields = source.fields();
    let entries = fields.get_mut("manifests").and_then(Value::as_array_mut).into_iter().flatten();
    for entry in entries.filter_map(Value::as_object_mut) {
        if let Some((_, copy)) = copies.iter().find(|(own, _)| entry.get("digest") == Some(&json!(own))) {
            point_at(entry, copy);
        }
    }
    fields.insert("mediaType".into(), media_type::OCI_INDEX.into());
    annotate(&mut fields, SOURCE, source.digest);
    Manifest::encode(media_type::OCI_INDEX, &fields)
}

fn replaced(old: &[Value], layers: &[Vec<PackedLayer>], new: impl Fn(&PackedLayer) -> Value) -> Vec<Value> {
    let one = |(old, own): (&Value, &Vec<PackedLayer>)| match own.is_empty() {
        true => vec![old.clone()],
        false => own.iter().map(&new).collect(),
    };
    old.iter().zip(layers).flat_map(one).collect()
}

/// Returns the config with the pieces' diff IDs, and with a step in its history for each. Every other field keeps its bytes.
/// Returns `None` if the config is malformed, or if Go could read it differently once its keys are sorted.
pub fn config_with(config: &[u8], layers: &[Vec<PackedLayer>]) -> Option<Bytes> {
    let known = unambiguous_fields(config, &["config", "history", "rootfs"])?;
    let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(config).ok()?;
    let mut rootfs: Value = serde_json::from_str(known.get("rootfs")?.get()).ok()?;
    rootfs["diff_ids"] = replaced(rootfs.get("diff_ids")?.as_array()?, layers, |own| json!(own.diff_id)).into();
    fields.insert("rootfs".into(), to_raw_value(&rootfs).ok()?);
    if let Some(steps) = known.get("history") {
        let (mut history, mut counts) = (Vec::new(), layers.iter().map(Vec::len));
        for step in serde_json::from_str::<Vec<Value>>(steps.get()).ok()? {
            let count = if step["empty_layer"] == true { 0 } else { counts.next().unwrap_or(0) };
            let created = step.get("created").cloned();
            history.push(step);
            history.extend((2..=count).map(|nth| {
                let mut step = json!({ "created_by": format!("soci-proxy publish --split # piece {nth} of {count}") });
                created.iter().for_each(|time| step["created"] = time.clone());
                step
            }));
        }
        fields.insert("history".into(), to_raw_value(&history).ok()?);
    }
    fields.remove(INLINE_CACHE);
    serde_json::to_vec(&fields).ok().map(Bytes::from)
}
