//! The images whose starts are measured, each with its command.

use std::{fs, io, path::Path};

use rig::{Image, Layer, Manifest, Node, media_type};
use serde_json::Value;

use crate::{bench::REPOSITORY, site::REGISTRY};

/// What NVIDIA's container hook does before a workload: it has `ldconfig` read every library's header.
const LDCONFIG: &str = "/sbin/ldconfig /usr/local/lib/python3.11/dist-packages/nvidia/*/lib";
/// Spark needs its host's name to resolve.
const SPARK: &str = "echo \"127.0.0.1 localhost $(cat /proc/sys/kernel/hostname)\" >/etc/hosts && cd /tmp && \
    JAVA_HOME=/opt/java/lib/jvm SPARK_HOME=/opt/spark/pyspark /opt/spark/pyspark/bin/spark-sql --master local \
    --conf spark.ui.enabled=false -e 'select sum(id) from range(1000)' | grep 499500";

pub struct Workload {
    pub name: &'static str,
    pub repository: &'static str,
    pub tag: &'static str,
    pub image: Image,
    pub command: Vec<String>,
}

fn installed<const N: usize>(names: [&str; N]) -> Vec<Layer> {
    names.map(Layer::installed).into()
}

/// A layer whose only file is copies of another's archive. Gzip members can be joined, so nothing has to be compressed.
fn ballast(Layer { bytes: copied, .. }: &Layer, copies: usize) -> Layer {
    let (inflated, mut header) = (|bytes| flate2::bufread::MultiGzDecoder::new(bytes), tar::Header::new_gnu());
    header.set_path("ballast").expect("a short name");
    header.set_size(copies as u64 * io::copy(&mut inflated(&copied[..]), &mut io::sink()).expect("gzip"));
    header.set_cksum();
    let (head, tail) = (rig::gzip(header.as_bytes()), rig::gzip(&[0; 1024]));
    let bytes = [&[&head[..]][..], &vec![&copied[..]; copies], &[&tail[..]]].concat().concat();
    let diff_id = rig::digest_of(inflated(&bytes[..]));
    Layer { media_type: media_type::GZIP, digest: rig::digest(&bytes), diff_id, bytes: bytes.into() }
}

impl Workload {
    fn new(name: &'static str, repository: &'static str, mut layers: Vec<Layer>, script: &str) -> Self {
        let scripts: [(_, &[u8]); 5] = [
            ("train.py", include_bytes!("train.py")),
            ("epochs.py", include_bytes!("epochs.py")),
            ("generate.py", include_bytes!("generate.py")),
            ("serve.py", include_bytes!("serve.py")),
            ("analyse.py", include_bytes!("analyse.py")),
        ];
        layers.push(Layer::gzip(&rig::archive(&scripts)));
        let (image, command) = (Image::new(&layers), ["sh", "-c", script].map(String::from).into());
        Self { name, repository, tag: "v1", image, command }
    }

    fn training(name: &'static str, repository: &'static str, layers: Vec<Layer>) -> Self {
        Self::new(name, repository, layers, &format!("{LDCONFIG} && python3 /train.py"))
    }

    pub fn name_at_origin(&self) -> String {
        format!("{REGISTRY}/{}:{}", self.repository, self.tag)
    }

    pub fn run(&self, node: &Node, image: &str) {
        node.run(image, &Vec::from_iter(self.command.iter().map(String::as_str)));
    }

    pub fn pytorch() -> Self {
        let layers = ["base", "nvidia", "torch"].map(Layer::installed);
        Self::training("PyTorch", REPOSITORY, layers.into())
    }

    /// Two rebuilds of PyTorch. They differ only in the time in each gzip header, which gives them their own digests.
    pub fn rebuilds() -> [Self; 2] {
        let layers = installed(["base-rebuilt", "nvidia-rebuilt", "torch-rebuilt"]);
        let stamped = |layer: &Layer| {
            let bytes = [&layer.bytes[..4], &[1], &layer.bytes[5..]].concat();
            Layer { digest: rig::digest(&bytes), bytes: bytes.into(), ..layer.clone() }
        };
        let twins = layers.iter().map(stamped).collect();
        [("team/warmed", layers), ("team/cold", twins)]
            .map(|(repository, own)| Self::training("Rebuild", repository, own))
    }

    pub fn gpt2() -> Self {
        Self::new("GPT-2", "ml/gpt2", installed(["base", "numpy", "gpt2"]), "python3 /generate.py")
    }

    pub fn serving(pytorch: &Self) -> Self {
        let layers = [&pytorch.image.layers[..3], &installed(["serving", "gpt2"])].concat();
        Self::new("Serving", "ml/serving", layers, &format!("{LDCONFIG} && python3 /serve.py"))
    }

    pub fn jvm() -> Self {
        Self::new("Spark", "data/spark", installed(["base", "java", "jvm"]), SPARK)
    }

    pub fn many_layers() -> Self {
        let mut layers = installed(["base"]);
        layers.extend((0..78).map(|nth| Layer::installed(&format!("many-{nth}"))));
        Self::new("80 layers", "data/notebook", layers, "python3 /analyse.py")
    }

    /// PyTorch with one more layer, whose only file is five copies of the NVIDIA layer's archive.
    pub fn large(pytorch: &Self) -> Self {
        let ballast = ballast(&pytorch.image.layers[1], 5);
        Self::training("Large", "ml/large", [&pytorch.image.layers[..3], &[ballast]].concat())
    }

    /// It reads a file of 6.6 GB, which is twelve copies of GPT-2's weights.
    pub fn model() -> Self {
        let layers = vec![Layer::installed("base"), ballast(&Layer::installed("gpt2"), 12)];
        Self::new("A large model", "ml/model", layers, "dd if=/ballast of=/dev/null bs=16M")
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
        Ok(Self { name: "Your image", repository: "own", tag: "v1", image, command })
    }
}
