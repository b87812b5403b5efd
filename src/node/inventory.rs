//! The images and containers in one of containerd's namespaces, and what each is built on.
//!
//! No blob is read. For its garbage collector, containerd labels each blob with what the blob refers to. Those labels
//! lead from an image to its layers, and to its top snapshot in each snapshotter.

use std::collections::BTreeMap;

use super::{
    Error,
    runtime::{
        Runtime,
        messages::{Blob, Container, ImageRecord, Labels},
    },
    snapshots::{SOCI, Snapshots},
};
use crate::{
    base::clock::Timestamp,
    oci::{ImageName, Reference},
};

/// A label prefix. The snapshotter's name follows it.
pub const SNAPSHOT_REFERENCE: &str = "containerd.io/gc.ref.snapshot.";
const CONTENT_REFERENCE: &str = "containerd.io/gc.ref.content.";
const LAYER_REFERENCE: &str = "containerd.io/gc.ref.content.l.";
const SOURCE_LABEL: &str = "containerd.io/distribution.source.";
const PINNED_LABEL: &str = "io.cri-containerd.pinned";
const CRI_LABEL: &str = "io.cri-containerd.kind";
/// How many levels of references to follow. An image index, its manifests and their configs take three levels, and
/// indexes may be nested.
const MAX_DEPTH: usize = 8;

pub struct Inventory {
    pub images: Vec<Image>,
    pub containers: Vec<Container>,
    /// `None` if containerd does not know the SOCI snapshotter.
    pub soci: Option<Snapshots>,
}

/// One image, with all the names that it has.
#[derive(Default)]
pub struct Image {
    pub names: Vec<String>,
    digest: String,
    pub pulled_at: Timestamp,
    /// Whether the image is pinned, as the sandbox image is. The kubelet never removes a pinned image.
    pub is_pinned: bool,
    /// Whether the image was pulled from a registry, rather than imported from a file.
    pub was_pulled: bool,
    /// Whether containerd has every layer's blob, and so can unpack the image for any snapshotter.
    pub has_blobs: bool,
    pub unpacked: Vec<Unpacked>,
}

/// Where containerd believes an image to be unpacked.
pub struct Unpacked {
    pub snapshotter: String,
    pub top: String,
    /// The digest of the config blob, whose label names the top snapshot.
    pub config: String,
}

impl Inventory {
    pub async fn take(runtime: &Runtime) -> Result<Self, Error> {
        // List images first. containerd records an image only after its blobs and snapshots, so the later lists cannot
        // miss any of those.
        let (records, blobs) = (runtime.images().await?, runtime.blobs().await?);
        let (containers, soci) = (runtime.containers().await?, Snapshots::list(runtime, SOCI).await?);
        Ok(Self { images: images(records, &blobs), containers, soci })
    }

    pub fn is_lazy(&self, image: &Image) -> bool {
        self.soci.as_ref().zip(image.top_in(SOCI)).is_some_and(|(soci, top)| soci.is_lazy(top))
    }

    /// Whether containers can be created from the image's snapshots in the SOCI snapshotter.
    pub fn is_sound(&self, image: &Image) -> bool {
        self.soci.as_ref().zip(image.top_in(SOCI)).is_some_and(|(soci, top)| soci.contains(top) && !soci.is_dead(top))
    }

    /// Whether the image depends on a dead snapshot, or has lost its snapshots and has no blobs to rebuild them from.
    pub fn is_broken(&self, image: &Image) -> bool {
        let is_broken = |(soci, top): (&Snapshots, _)| soci.is_dead(top) || (!soci.contains(top) && !image.has_blobs);
        self.soci.as_ref().zip(image.top_in(SOCI)).is_some_and(is_broken)
    }

    /// Whether any container, running or not, was created from the image.
    pub fn is_used(&self, image: &Image) -> bool {
        let is_on_top = |container: &Container| {
            let below = self.soci.iter().flat_map(|soci| soci.chain(&container.snapshot)).nth(1);
            below.is_some_and(|below| Some(&*below.name) == image.top_in(SOCI))
        };
        self.containers.iter().any(|container| image.names.contains(&container.image) || is_on_top(container))
    }

    /// The containers in the SOCI snapshotter that the kubelet did not create. Their files may exist nowhere else.
    pub fn foreign_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|container| container.is_in_soci() && !container.labels.contains_key(CRI_LABEL))
    }
}

impl Container {
    pub fn is_in_soci(&self) -> bool {
        self.snapshotter == SOCI && !self.snapshot.is_empty()
    }

    /// The namespace and name of the container's pod, or the container's ID if it has no pod.
    pub fn title(&self) -> String {
        let [namespace, pod] = ["namespace", "name"].map(|key| self.labels.get(&format!("io.kubernetes.pod.{key}")));
        namespace.zip(pod).map_or_else(|| self.id.clone(), |(namespace, pod)| format!("{namespace}/{pod}"))
    }
}

impl Image {
    pub fn unpacked_in(&self, snapshotter: &str) -> Option<&Unpacked> {
        self.unpacked.iter().find(|unpacked| unpacked.snapshotter == snapshotter)
    }

    pub fn top_in(&self, snapshotter: &str) -> Option<&str> {
        self.unpacked_in(snapshotter).map(|unpacked| &*unpacked.top)
    }

    /// The image's registry references. The name that CRI makes from the config's digest is left out.
    pub fn references(&self) -> impl Iterator<Item = ImageName> {
        self.names.iter().filter(|name| !name.starts_with("sha256:")).filter_map(|name| name.parse().ok())
    }

    /// The name by which this exact image can be pulled again, even if its tag has moved.
    pub fn by_digest(&self) -> Option<ImageName> {
        Some(ImageName { reference: Reference::Digest(self.digest.parse().ok()?), ..self.references().next()? })
    }

    pub fn title(&self) -> String {
        self.references().next().map_or_else(|| self.digest.clone(), |name| name.to_string())
    }
}

fn images(records: Vec<ImageRecord>, blobs: &[Blob]) -> Vec<Image> {
    let blobs = BTreeMap::from_iter(blobs.iter().map(|blob| (&*blob.digest, &blob.labels)));
    let mut images = BTreeMap::<_, Image>::new();
    for ImageRecord { name, labels, target, updated_at } in records {
        let digest = target.unwrap_or_default().digest;
        let image = images.entry(digest).or_insert_with_key(|digest| describe(digest, &blobs));
        image.pulled_at = image.pulled_at.max(Timestamp(updated_at.unwrap_or_default().seconds as u64 * 1000));
        image.is_pinned |= labels.contains_key(PINNED_LABEL);
        image.names.push(name);
    }
    images.into_values().collect()
}

fn describe(digest: &str, blobs: &BTreeMap<&str, &Labels>) -> Image {
    let (mut image, mut level, mut layers) =
        (Image { digest: digest.into(), ..Image::default() }, vec![digest], vec![]);
    for _ in 0..MAX_DEPTH {
        for (blob, labels) in std::mem::take(&mut level).into_iter().filter_map(|blob| blobs.get_key_value(blob)) {
            for (key, value) in *labels {
                if let Some(snapshotter) = key.strip_prefix(SNAPSHOT_REFERENCE) {
                    image.unpacked.push(Unpacked {
                        snapshotter: snapshotter.into(),
                        top: value.clone(),
                        config: (*blob).into(),
                    });
                } else if key.starts_with(LAYER_REFERENCE) {
                    layers.push(&**value);
                } else if key.starts_with(CONTENT_REFERENCE) {
                    level.push(value);
                }
                image.was_pulled |= key.starts_with(SOURCE_LABEL);
            }
        }
    }
    // With `discard_unpacked_layers`, a manifest refers to none of its layers.
    image.has_blobs = !layers.is_empty() && layers.iter().all(|layer| blobs.contains_key(layer));
    image
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::node::{runtime::messages::Target, snapshots::tests::tree};

    #[test]
    fn an_image_is_broken_by_a_dead_layer_or_by_lost_snapshots_that_it_cannot_unpack_again() {
        for (top, layer_blob, is_broken) in
            [("live", "absent", false), ("dead", "present", true), ("lost", "absent", true), ("lost", "present", false)]
        {
            let blobs = [
                (
                    "index",
                    vec![("containerd.io/gc.ref.content.m.0", "manifest"), ("containerd.io/gc.ref.content.m.1", "arm")],
                ),
                (
                    "manifest",
                    vec![
                        ("containerd.io/gc.ref.content.config", "config"),
                        ("containerd.io/gc.ref.content.l.0", layer_blob),
                    ],
                ),
                ("config", vec![("containerd.io/gc.ref.snapshot.soci", top)]),
                ("present", vec![]),
            ];
            let blobs = blobs.map(|(digest, labels)| Blob {
                digest: digest.into(),
                labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            });
            let target = Some(Target { digest: "index".into() });
            let records = ["a.b/app:v1", "a.b/app:latest"].map(|name| ImageRecord {
                name: name.into(),
                target: target.clone(),
                ..ImageRecord::default()
            });
            let soci = Some(tree(&[("live", "", Some("L")), ("dead", "", Some("D"))], &["L"]));
            let inventory = Inventory { images: images(records.into(), &blobs), containers: Vec::new(), soci };
            assert_eq!((inventory.images.len(), inventory.is_broken(&inventory.images[0])), (1, is_broken), "{top}");
        }
    }
}
