//! The images whose starts are measured, each with its command.

use std::{fs, io, path::Path};

use rig::{Image, Layer, Manifest, media_type};
use serde_json::Value;

pub struct Workload {
    pub name: &'static str,
    pub repository: &'static str,
    pub image: Image,
    pub command: Vec<String>,
}

impl Workload {
    fn python(name: &'static str, repository: &'static str, mut layers: Vec<Layer>, script: &str) -> Self {
        let scripts: [(_, &[u8]); 3] = [
            ("train.py", include_bytes!("train.py")),
            ("epochs.py", include_bytes!("epochs.py")),
            ("generate.py", include_bytes!("generate.py")),
        ];
        layers.push(Layer::gzip(&rig::archive(&scripts)));
        Self { name, repository, image: Image::new(&layers), command: vec!["python3".into(), script.into()] }
    }

    pub fn pytorch() -> Self {
        let layers = ["base", "nvidia", "torch"].map(Layer::installed);
        Self::python("PyTorch", crate::bench::REPOSITORY, layers.into(), "/train.py")
    }

    pub fn gpt2() -> Self {
        Self::python("GPT-2", "ml/gpt2", ["base", "numpy", "gpt2"].map(Layer::installed).into(), "/generate.py")
    }

    /// PyTorch with one more layer, whose only file is five copies of the NVIDIA layer's archive. Gzip members
    /// can be joined, so nothing has to be compressed.
    pub fn large(pytorch: &Self) -> Self {
        const COPIES: usize = 5;
        let nvidia = &pytorch.image.layers[1].bytes;
        let inflated = |bytes| flate2::bufread::MultiGzDecoder::new(bytes);
        let mut header = tar::Header::new_gnu();
        header.set_path("ballast").expect("a short name");
        header.set_size(COPIES as u64 * io::copy(&mut inflated(&nvidia[..]), &mut io::sink()).expect("gzip"));
        header.set_cksum();
        let (head, tail) = (rig::gzip(header.as_bytes()), rig::gzip(&[0; 1024]));
        let bytes = [&[&head[..]][..], &[&nvidia[..]; COPIES], &[&tail[..]]].concat().concat();
        let diff_id = rig::digest_of(inflated(&bytes[..]));
        let ballast = Layer { media_type: media_type::GZIP, digest: rig::digest(&bytes), diff_id, bytes: bytes.into() };
        Self::python("Large", "ml/large", [&pytorch.image.layers[..3], &[ballast]].concat(), "/train.py")
    }

    /// The first image of an OCI layout.
    pub fn own(layout: &Path, command: Vec<String>) -> Result<Self, String> {
        let read = |path: &Path| fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()));
        let blob = |descriptor: &Value| {
            let digest = descriptor["digest"].as_str().ok_or("the layout must hold an image for one platform")?;
            read(&layout.join("blobs").join(digest.replace(':', "/")))
        };
        let index: Value =
            serde_json::from_slice(&read(&layout.join("index.json"))?).map_err(|error| error.to_string())?;
        let mut manifest: Value =
            serde_json::from_slice(&blob(&index["manifests"][0])?).map_err(|error| error.to_string())?;
        manifest["mediaType"] = media_type::MANIFEST.into();
        // The manifest and the config are served as they are, so these need only their digests and bytes.
        let layer = |descriptor| Ok(Layer::new(media_type::GZIP, blob(descriptor)?.into(), &[]));
        let layers = manifest["layers"].as_array().into_iter().flatten().map(layer).collect::<Result<_, String>>()?;
        let image = Image { config: blob(&manifest["config"])?.into(), manifest: Manifest::new(&manifest), layers };
        Ok(Self { name: "Your image", repository: "own", image, command })
    }
}
