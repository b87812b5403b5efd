//! Finds the JSON that containerd and the snapshotter could read differently from us.
//!
//! Go matches a key to a field whatever its case, and merges the values of a key that appears twice. A document could
//! thus show us one config, and a node another.

use std::{collections::HashMap, fmt};

use serde::{
    Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

const MANIFEST: &[&str] =
    &["schemaVersion", "mediaType", "artifactType", "config", "layers", "manifests", "subject", "annotations"];
const DESCRIPTOR: &[&str] = &["mediaType", "artifactType", "digest", "size", "urls", "data", "platform", "annotations"];
const PLATFORM: &[&str] = &["architecture", "os", "os.version", "os.features", "variant"];

type Fields<'a> = HashMap<&'static str, &'a RawValue>;

/// Returns those of an object's `known` fields that are not null. Returns `None` if one of them appears twice or in
/// another case, or if `json` is not an object.
pub fn fields<'a>(json: &'a [u8], known: &'static [&'static str]) -> Option<Fields<'a>> {
    let mut fields = serde_json::Deserializer::from_slice(json).deserialize_map(Exactly(known)).ok()??;
    fields.retain(|_, value| value.get() != "null");
    Some(fields)
}

/// Returns `None` if Go could find another config, other layers, other entries or other annotations in this manifest.
pub(super) fn check_manifest(json: &[u8]) -> Option<()> {
    let manifest = fields(json, MANIFEST)?;
    let mut descriptors = Vec::from_iter(["config", "subject"].iter().filter_map(|key| manifest.get(key).copied()));
    for list in ["layers", "manifests"].iter().filter_map(|key| manifest.get(key)) {
        descriptors.extend(serde_json::from_str::<Vec<&RawValue>>(list.get()).ok()?);
    }
    for descriptor in descriptors {
        if let Some(platform) = fields(descriptor.get().as_bytes(), DESCRIPTOR)?.get("platform") {
            fields(platform.get().as_bytes(), PLATFORM)?;
        }
    }
    let is_image = manifest.contains_key("config") || manifest.contains_key("layers");
    (!is_image || !manifest.contains_key("manifests")).then_some(())
}

struct Exactly(&'static [&'static str]);

impl<'a> Visitor<'a> for Exactly {
    type Value = Option<Fields<'a>>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let (mut fields, mut is_exact) = (Fields::new(), true);
        while let Some((key, value)) = object.next_entry::<String, _>()? {
            // The long s and the Kelvin sign are the only other letters that Go takes for ASCII ones.
            let folded = key.replace('\u{17f}', "s").replace('\u{212a}', "k");
            if let Some(&field) = self.0.iter().find(|field| field.eq_ignore_ascii_case(&folded)) {
                is_exact &= field == key && fields.insert(field, value).is_none();
            }
        }
        Ok(is_exact.then_some(fields))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_another_case_or_twice_is_ambiguous_wherever_go_has_a_field_for_it() {
        for json in [
            r#"{"config":{},"Config":{}}"#,
            r#"{"LAYERS":[]}"#,
            r#"{"layerſ":[]}"#,
            r#"{"\u0043onfig":{}}"#,
            r#"{"annotations":{},"annotations":{}}"#,
            r#"{"config":{"digest":"a","Digest":"b"}}"#,
            r#"{"layers":[{},{"size":1,"size":2}]}"#,
            r#"{"layers":[["a","b",1]]}"#,
            r#"{"manifests":[{"platform":{"OS":"linux"}}]}"#,
            r#"{"manifests":[],"layers":[]}"#,
        ] {
            assert_eq!(check_manifest(json.as_bytes()), None, "{json}");
        }
        let usual = r#"{"config":{},"layers":[{"annotations":{"a":"","A":""}}],"subject":null,"other":1,"Other":2}"#;
        assert_eq!(check_manifest(usual.as_bytes()), Some(()));
    }
}
