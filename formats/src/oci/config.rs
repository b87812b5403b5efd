//! An image's config, of which the proxy needs only the platform and the layers' diff IDs.

use oci_spec::image::ImageConfiguration;
use serde_json::{Map, Value};

use super::{Digest, Platform};

pub struct ImageConfig {
    pub platform: Platform,
    /// The digests of the uncompressed layers, lowest layer first.
    pub diff_ids: Vec<Digest>,
}

impl ImageConfig {
    /// Returns `None` if the config is malformed.
    ///
    /// containerd runs images whose configs lack required fields, or have odd values in fields that we do not need.
    /// So oci-spec sees only the fields that we need, and a missing text is empty, as it is in Go.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let mut fields: Map<String, Value> = serde_json::from_slice(json).ok()?;
        fields.retain(|key, _| matches!(key.as_str(), "architecture" | "os" | "variant" | "rootfs"));
        for key in ["architecture", "os"] {
            fields.entry(key).or_insert("".into());
        }
        fields.get_mut("rootfs")?.as_object_mut()?.insert("type".into(), "layers".into());
        let config: ImageConfiguration = serde_json::from_value(fields.into()).ok()?;
        Some(Self {
            platform: Platform::new(config.os().clone(), config.architecture().clone(), config.variant().clone()),
            diff_ids: config.rootfs().diff_ids().iter().map(|id| id.parse().ok()).collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_config_needs_only_its_diff_ids() {
        let id = Digest::of(b"");
        let read = |config: Value| {
            ImageConfig::parse(config.to_string().as_bytes()).map(|own| (own.platform.to_string(), own.diff_ids))
        };
        let rootfs = json!({ "diff_ids": [id] });
        assert_eq!(read(json!({ "rootfs": rootfs })), Some(("/".into(), vec![id])));
        let odd = json!({ "Labels": { "a": null }, "Cmd": "sh" });
        let full = json!({ "os": "linux", "architecture": "arm", "variant": "v7", "config": odd, "rootfs": rootfs });
        assert_eq!(read(full), Some(("linux/arm/v7".into(), vec![id])));
        assert_eq!(read(json!({ "rootfs": { "diff_ids": ["md5:00"] } })), None);
        assert_eq!(read(json!({ "os": "linux" })), None);
    }
}
