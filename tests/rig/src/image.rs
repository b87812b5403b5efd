//! Images made in memory, from seeded content or from the layers that `install.sh` made.

use std::{
    fs,
    io::{Read, Write},
};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

pub mod media_type {
    pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
    pub const INDEX: &str = "application/vnd.oci.image.index.v1+json";
    pub const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
    pub const TAR: &str = "application/vnd.oci.image.layer.v1.tar";
    pub const GZIP: &str = "application/vnd.oci.image.layer.v1.tar+gzip";
    pub const ZSTD: &str = "application/vnd.oci.image.layer.v1.tar+zstd";
    pub const DOCKER_MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";
    pub const DOCKER_LIST: &str = "application/vnd.docker.distribution.manifest.list.v2+json";
    pub const DOCKER_CONFIG: &str = "application/vnd.docker.container.image.v1+json";
    pub const DOCKER_GZIP: &str = "application/vnd.docker.image.rootfs.diff.tar.gzip";
    pub const SOCI_INDEX: &str = "application/vnd.amazon.soci.index.v1+json";
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes)))
}

pub fn digest_of(mut stream: impl Read) -> String {
    let (mut context, mut piece) = (aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256), vec![0; 1 << 20]);
    while let read @ 1.. = stream.read(&mut piece).expect("a readable stream") {
        context.update(&piece[..read]);
    }
    format!("sha256:{}", hex::encode(context.finish()))
}

/// Incompressible, and the same for the same seed.
pub fn noise(seed: u64, size: usize) -> Bytes {
    let mut bytes = vec![0; size];
    blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut bytes);
    bytes.into()
}

pub fn gzip(bytes: &[u8]) -> Bytes {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::new(3));
    encoder.write_all(bytes).and_then(|()| encoder.finish()).expect("memory takes any write").into()
}

pub fn zstd(bytes: &[u8]) -> Bytes {
    zstd::encode_all(bytes, 1).expect("memory takes any write").into()
}

/// A tar archive of regular files.
pub fn archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        archive.append_data(&mut header, name, *content).expect("a valid name");
    }
    archive.into_inner().expect("memory takes any write")
}

#[derive(Clone)]
pub struct Layer {
    pub media_type: &'static str,
    pub bytes: Bytes,
    pub digest: String,
    pub diff_id: String,
}

impl Layer {
    pub fn new(media_type: &'static str, bytes: Bytes, archive: &[u8]) -> Self {
        Self { media_type, digest: digest(&bytes), diff_id: digest(archive), bytes }
    }

    pub fn gzip(archive: &[u8]) -> Self {
        Self::new(media_type::GZIP, gzip(archive), archive)
    }

    /// The same archive as this gzip layer, compressed at zstd's default level.
    pub fn as_zstd(&self) -> Self {
        let bytes = zstd::encode_all(flate2::bufread::MultiGzDecoder::new(&self.bytes[..]), 0).expect("a gzip layer");
        Self {
            media_type: media_type::ZSTD,
            digest: digest(&bytes),
            diff_id: self.diff_id.clone(),
            bytes: bytes.into(),
        }
    }

    /// A little over `size` bytes, compressed.
    pub fn seeded(seed: u64, size: usize) -> Self {
        Self::gzip(&archive(&[(&format!("seeded/{seed}"), &noise(seed, size))]))
    }

    pub fn installed(name: &str) -> Self {
        let read = |ending| fs::read(crate::installed(&format!("layers/{name}.{ending}"))).expect("an installed layer");
        let (bytes, diff_id) = (read("tar.gz"), String::from_utf8(read("diffid")).expect("hex"));
        let diff_id = format!("sha256:{}", diff_id.trim());
        Self { media_type: media_type::GZIP, digest: digest(&bytes), diff_id, bytes: bytes.into() }
    }
}

#[derive(Clone)]
pub struct Manifest {
    pub media_type: String,
    pub bytes: Bytes,
    pub digest: String,
}

impl Manifest {
    /// Indented, so that encoding it again would change its digest.
    pub fn new(document: &Value) -> Self {
        Self::from_bytes(serde_json::to_vec_pretty(document).expect("JSON").into())
    }

    pub fn from_bytes(bytes: Bytes) -> Self {
        let document: Value = serde_json::from_slice(&bytes).expect("JSON");
        Self { media_type: document["mediaType"].as_str().expect("a media type").into(), digest: digest(&bytes), bytes }
    }

    /// A multi-platform image.
    pub fn list(media_type: &str, images: &[(&str, &Image)]) -> Self {
        let entry = |(architecture, image): &(&str, &Image)| {
            let mut entry = image.manifest.descriptor();
            entry["platform"] = json!({ "os": "linux", "architecture": architecture });
            entry
        };
        let manifests: Vec<_> = images.iter().map(entry).collect();
        Self::new(&json!({ "schemaVersion": 2, "mediaType": media_type, "manifests": manifests }))
    }

    pub fn descriptor(&self) -> Value {
        json!({ "mediaType": self.media_type, "digest": self.digest, "size": self.bytes.len() })
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.bytes).expect("JSON")
    }
}

#[derive(Clone)]
pub struct Image {
    pub manifest: Manifest,
    pub config: Bytes,
    pub layers: Vec<Layer>,
}

impl Image {
    pub fn new(layers: &[Layer]) -> Self {
        Self::of_types(media_type::MANIFEST, media_type::CONFIG, "amd64", layers.to_vec())
    }

    pub fn docker(layers: &[Layer]) -> Self {
        let layers = layers.iter().map(|layer| Layer { media_type: media_type::DOCKER_GZIP, ..layer.clone() });
        Self::of_types(media_type::DOCKER_MANIFEST, media_type::DOCKER_CONFIG, "amd64", layers.collect())
    }

    pub fn for_architecture(&self, architecture: &str) -> Self {
        Self::of_types(media_type::MANIFEST, media_type::CONFIG, architecture, self.layers.clone())
    }

    /// `run` is the part of an image's config that says how to run it: `Entrypoint`, `Env` and so on.
    pub fn running(layers: &[Layer], run: Value) -> Self {
        Self::of_parts([media_type::MANIFEST, media_type::CONFIG], "amd64", run, layers.to_vec())
    }

    fn of_types(manifest_type: &str, config_type: &str, architecture: &str, layers: Vec<Layer>) -> Self {
        let run = json!({ "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"], "Cmd": ["true"] });
        Self::of_parts([manifest_type, config_type], architecture, run, layers)
    }

    fn of_parts([manifest_type, config_type]: [&str; 2], architecture: &str, run: Value, layers: Vec<Layer>) -> Self {
        let config = json!({
            "os": "linux",
            "architecture": architecture,
            "config": run,
            "rootfs": { "type": "layers", "diff_ids": layers.iter().map(|layer| &layer.diff_id).collect::<Vec<_>>() },
        });
        let config = Bytes::from(config.to_string());
        let describe =
            |kind: &str, digest: &str, size: usize| json!({ "mediaType": kind, "digest": digest, "size": size });
        let described = layers.iter().map(|layer| describe(layer.media_type, &layer.digest, layer.bytes.len()));
        let manifest = Manifest::new(&json!({
            "schemaVersion": 2,
            "mediaType": manifest_type,
            "config": describe(config_type, &digest(&config), config.len()),
            "layers": described.collect::<Vec<_>>(),
        }));
        Self { manifest, config, layers }
    }

    /// Digests and contents.
    pub fn blobs(&self) -> impl Iterator<Item = (String, Bytes)> {
        let layers = self.layers.iter().map(|layer| (layer.digest.clone(), layer.bytes.clone()));
        layers.chain([(digest(&self.config), self.config.clone())])
    }

    /// A tar file in the OCI layout, which `ctr images import` takes.
    pub fn exported(&self, name: &str) -> Vec<u8> {
        let mut entry = self.manifest.descriptor();
        entry["annotations"] = json!({ "io.containerd.image.name": name });
        let index = json!({ "schemaVersion": 2, "manifests": [entry] }).to_string();
        let blobs = self.blobs().chain([(self.manifest.digest.clone(), self.manifest.bytes.clone())]);
        let blobs = Vec::from_iter(blobs.map(|(digest, bytes)| (format!("blobs/{}", digest.replace(':', "/")), bytes)));
        let layout = [("oci-layout", &br#"{"imageLayoutVersion":"1.0.0"}"#[..]), ("index.json", index.as_bytes())];
        archive(&Vec::from_iter(layout.into_iter().chain(blobs.iter().map(|(path, bytes)| (&**path, &bytes[..])))))
    }

    pub fn size(&self) -> u64 {
        self.layers.iter().map(|layer| layer.bytes.len() as u64).sum()
    }
}
