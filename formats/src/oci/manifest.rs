//! Image manifests, image indexes and referrers lists, and the descriptors in them.

use std::collections::BTreeMap;

use bytes::Bytes;
use oci_spec::image::MediaType;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use super::{Digest, Platform, ambiguity};

pub mod media_type {
    use oci_spec::image::{MediaType, ToDockerV2S2};

    pub const OCI_MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub const OCI_INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub const OCI_CONFIG: &str = "application/vnd.oci.image.config.v1+json";
    pub const OCI_GZIP: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
    pub const OCI_ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
    pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";

    pub const MANIFESTS: [&str; 4] = [OCI_MANIFEST, OCI_INDEX, DOCKER_MANIFEST, DOCKER_LIST];

    /// Whether `text` names this kind of content, in OCI's spelling or in Docker's.
    pub fn is(text: &str, kind: &MediaType) -> bool {
        text == kind.as_ref() || kind.to_docker_v2s2() == Ok(text)
    }
}

/// A manifest of any kind, kept as the exact bytes that its digest covers.
#[derive(Clone, Debug)]
pub struct Manifest {
    pub digest: Digest,
    /// Contains only visible ASCII characters.
    pub media_type: String,
    pub bytes: Bytes,
}

impl Manifest {
    /// Returns `None` if the bytes are not a manifest, for example an error page that was sent with status 200.
    pub fn new(digest: Digest, content_type: &str, bytes: Bytes) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Head {
            #[serde(rename = "schemaVersion")]
            _schema_version: u32,
            media_type: Option<String>,
        }
        let Head { media_type: declared, .. } = serde_json::from_slice(&bytes).ok()?;
        let media_type = match declared {
            Some(declared) if !media_type::MANIFESTS.contains(&content_type) => declared,
            _ => content_type.to_owned(),
        };
        let printable = (1..=255).contains(&media_type.len()) && media_type.bytes().all(|byte| byte.is_ascii_graphic());
        printable.then_some(Self { digest, media_type, bytes })
    }

    /// Serialises a document that the proxy generated, and computes its digest.
    pub fn encode(media_type: &str, document: &impl Serialize) -> Self {
        let bytes = serde_json::to_vec(document).expect("every key is a string");
        Self { digest: Digest::of(&bytes), media_type: media_type.into(), bytes: bytes.into() }
    }

    /// Encodes the image index in which the referrers API, or the tag that stands in for it, lists referrers.
    pub fn list_of(referrers: &[Referrer]) -> Self {
        let list = json!({ "schemaVersion": 2, "mediaType": media_type::OCI_INDEX, "manifests": referrers });
        Self::encode(media_type::OCI_INDEX, &list)
    }

    /// Whether containerd or the snapshotter could read something else in this manifest than we do.
    pub fn is_ambiguous(&self) -> bool {
        ambiguity::check_manifest(&self.bytes).is_none()
    }

    /// Returns all top-level JSON fields, including those that the proxy does not know.
    pub fn fields(&self) -> Map<String, Value> {
        serde_json::from_slice(&self.bytes).unwrap_or_default()
    }

    /// Returns the digest and platform of each image that this index lists for one of `platforms`.
    pub fn images_for(&self, platforms: &[Platform]) -> Vec<(Digest, Platform)> {
        let images = self.children().into_iter().filter_map(|child| child.digest().zip(child.platform()));
        images.filter(|(_, own)| platforms.iter().any(|wanted| wanted.includes(own))).collect()
    }

    /// Returns the image that this index lists, if it lists exactly one for Linux. Attestations name no system.
    pub fn only_image(&self) -> Option<(Digest, Platform)> {
        let images = self.children().into_iter().filter_map(|child| child.digest().zip(child.platform()));
        let [only] = Vec::from_iter(images.filter(|(_, own)| own.is_linux())).try_into().ok()?;
        Some(only)
    }

    pub fn descriptor(&self) -> Descriptor {
        Descriptor::new(&self.media_type, self.digest, self.bytes.len() as u64)
    }

    /// Returns the entries of an image index. The list is empty for any other kind of manifest.
    pub fn children(&self) -> Vec<Referrer> {
        let is_list = media_type::is(&self.media_type, &MediaType::ImageIndex);
        serde_json::from_slice(&self.bytes)
            .ok()
            .filter(|_| is_list)
            .map_or(Vec::new(), |list: ReferrerList| list.manifests)
    }

    pub fn child_digests(&self) -> impl Iterator<Item = Digest> + use<> {
        self.children().into_iter().filter_map(|child| child.digest())
    }

    /// Returns the digests of the manifest's children, followed by its own digest.
    pub fn family(&self) -> impl Iterator<Item = Digest> + use<> {
        self.child_digests().chain([self.digest])
    }

    /// The manifest that this one refers to, as an index or a signature does to its image.
    pub fn subject(&self) -> Option<Digest> {
        self.fields().get("subject")?.get("digest")?.as_str()?.parse().ok()
    }

    /// The config and layers, if this manifest has them: an image for one platform, or an artifact.
    pub fn image(&self) -> Option<Image> {
        let has_layers = media_type::is(&self.media_type, &MediaType::ImageManifest);
        has_layers.then(|| serde_json::from_slice(&self.bytes).ok())?
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Image {
    pub config: Descriptor,
    #[serde(default, deserialize_with = "null_as_default")]
    pub layers: Vec<Descriptor>,
    #[serde(default, deserialize_with = "null_as_default")]
    pub annotations: BTreeMap<String, String>,
}

impl Image {
    pub fn blobs(&self) -> impl Iterator<Item = &Descriptor> {
        self.layers.iter().chain([&self.config])
    }

    /// Whether a container can be run from this image. Artifacts such as signatures and Helm charts cannot be run.
    pub fn is_runnable(&self) -> bool {
        media_type::is(&self.config.media_type, &MediaType::ImageConfig)
    }
}

/// A reference to a blob or a manifest. The fields must stay in the order in which Go writes them, because the digest
/// of a SOCI index depends on that order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "Vec::is_empty")]
    pub urls: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

impl Descriptor {
    pub fn new(media_type: &str, digest: Digest, size: u64) -> Self {
        Self { media_type: media_type.to_owned(), digest, size, urls: Vec::new(), annotations: BTreeMap::new() }
    }

    /// Whether nodes may get this blob from somewhere other than the image's registry.
    pub fn is_foreign(&self) -> bool {
        !self.urls.is_empty() || !self.is_distributable()
    }

    /// Whether this blob may be copied to another registry.
    pub fn is_distributable(&self) -> bool {
        !["foreign", "nondistributable"].iter().any(|word| self.media_type.contains(word))
    }

    /// Whether containerd takes this entry of an image's `layers` for a layer.
    pub fn is_layer(&self) -> bool {
        const DOCKER: [&str; 5] =
            ["diff.tar", "diff.tar.gzip", "diff.tar.zstd", "foreign.diff.tar", "foreign.diff.tar.gzip"];
        let docker = self.media_type.strip_prefix("application/vnd.docker.image.rootfs.");
        self.media_type.starts_with("application/vnd.oci.image.layer.")
            || docker.and_then(|kind| kind.split('+').next()).is_some_and(|kind| DOCKER.contains(&kind))
    }
}

/// An entry of an index or a referrers list, with whatever fields its registry gave it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Referrer(Map<String, Value>);

impl Referrer {
    pub fn new(descriptor: &Descriptor, artifact_type: &str) -> Self {
        let Ok(Value::Object(mut fields)) = serde_json::to_value(descriptor) else {
            unreachable!("a descriptor is a JSON object")
        };
        fields.insert("artifactType".into(), artifact_type.into());
        Self(fields)
    }

    pub fn digest(&self) -> Option<Digest> {
        self.0.get("digest")?.as_str()?.parse().ok()
    }

    /// Returns the entry's platform if the entry is an image. Returns `None` for an artifact, even one that names a
    /// platform, and for a Nydus image, which only Nydus can run.
    pub fn platform(&self) -> Option<Platform> {
        let names = |field: &Value, kind| field.as_str().is_some_and(|text| media_type::is(text, &kind));
        let is_image = self.0.get("mediaType").is_some_and(|own| names(own, MediaType::ImageManifest));
        let is_artifact = self.0.get("artifactType").is_some_and(|own| !names(own, MediaType::ImageConfig));
        let platform = self.0.get("platform").filter(|_| is_image && !is_artifact)?;
        let mut features = platform.get("os.features").and_then(Value::as_array).into_iter().flatten();
        Platform::deserialize(platform).ok().filter(|_| !features.any(|own| own == "nydus.remoteimage.v1"))
    }

    pub fn is_of_type(&self, artifact_type: &str) -> bool {
        self.0.get("artifactType").is_some_and(|own| own == artifact_type)
    }
}

#[derive(Deserialize)]
pub struct ReferrerList {
    #[serde(default, deserialize_with = "null_as_default")]
    pub manifests: Vec<Referrer>,
}

/// Go writes an empty list or map as `null`.
fn null_as_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
