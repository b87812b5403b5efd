//! An image's config, of which the proxy needs only the platform and the layers' diff IDs.

use oci_spec::image::ImageConfiguration;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Digest, Platform, ambiguity, platform::architecture_named};

pub struct ImageConfig {
    pub platform: Platform,
    /// The digests of the uncompressed layers, lowest layer first.
    pub diff_ids: Vec<Digest>,
}

/// The fields that oci-spec is given. containerd runs images whose configs lack required fields, or have odd values in
/// fields that we do not need, and oci-spec would refuse those.
#[derive(Deserialize)]
struct Needed {
    #[serde(default)]
    architecture: String,
    #[serde(default)]
    os: String,
    variant: Option<String>,
    rootfs: NeededOfRootFs,
}

#[derive(Deserialize)]
struct NeededOfRootFs {
    diff_ids: Value,
}

impl ImageConfig {
    /// Returns `None` if the config is malformed, or if containerd could read it differently.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let fields = ambiguity::fields(json, &["architecture", "os", "variant", "rootfs"])?;
        ambiguity::fields(fields.get("rootfs")?.get().as_bytes(), &["diff_ids"])?;
        let Needed { architecture, os, variant, rootfs } = serde_json::from_slice(json).ok()?;
        let rootfs = json!({ "type": "layers", "diff_ids": rootfs.diff_ids });
        let needed = json!({ "architecture": architecture, "os": os, "variant": variant, "rootfs": rootfs });
        let config: ImageConfiguration = serde_json::from_value(needed).ok()?;
        Some(Self {
            platform: Platform::new(config.os().clone(), architecture_named(&architecture), config.variant().clone()),
            diff_ids: config.rootfs().diff_ids().iter().map(|id| id.parse().ok()).collect::<Option<_>>()?,
        })
    }
}

#[cfg(test)]
mod tests {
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

    /// Go would merge the two, so containerd could see other diff IDs than the ones that we check.
    #[test]
    fn a_config_that_gives_its_diff_ids_twice_is_malformed() {
        assert!(ImageConfig::parse(br#"{"rootfs":{"diff_ids":[]}}"#).is_some());
        assert!(ImageConfig::parse(br#"{"rootfs":{"diff_ids":[]},"rootfs":{"diff_ids":[]}}"#).is_none());
        assert!(ImageConfig::parse(br#"{"rootfs":{"diff_ids":[],"diff_ids":[]}}"#).is_none());
        assert!(ImageConfig::parse(br#"{"rootfs":{"diff_ids":[]},"RootFS":{"diff_ids":[]}}"#).is_none());
        assert!(ImageConfig::parse(r#"{"rootfs":{"diff_ids":[],"diff_idſ":[]}}"#.as_bytes()).is_none());
    }
}
