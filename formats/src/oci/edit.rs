//! Edits of a manifest's JSON, for the manifests that are made from others.

use serde_json::{Map, Value, json};

use super::{Digest, Manifest, media_type};

impl Manifest {
    /// Returns an image manifest's fields, with OCI's media types for the manifest and its config.
    pub(crate) fn fields_as_oci(&self) -> Map<String, Value> {
        let mut fields = self.fields();
        fields.insert("mediaType".into(), media_type::OCI_MANIFEST.into());
        if let Some(Value::Object(config)) = fields.get_mut("config") {
            config.insert("mediaType".into(), media_type::OCI_CONFIG.into());
        }
        fields
    }

    /// Reads what [`annotate`] has written.
    pub(crate) fn annotated_digest(&self, key: &str) -> Option<Digest> {
        self.fields().get("annotations")?.get(key)?.as_str()?.parse().ok()
    }
}

pub fn annotate(fields: &mut Map<String, Value>, key: &str, value: impl ToString) {
    let mut annotations = fields.get("annotations").and_then(Value::as_object).cloned().unwrap_or_default();
    annotations.insert(key.into(), value.to_string().into());
    fields.insert("annotations".into(), annotations.into());
}

/// Makes an entry of an image index name another manifest.
pub fn point_at(entry: &mut Map<String, Value>, manifest: &Manifest) {
    // The `data` and `urls` fields would still refer to the earlier manifest's content.
    entry.retain(|key, _| key != "data" && key != "urls");
    entry.extend([
        ("mediaType".into(), json!(manifest.media_type)),
        ("digest".into(), json!(manifest.digest)),
        ("size".into(), json!(manifest.bytes.len())),
    ]);
}
