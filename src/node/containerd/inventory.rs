//! The images and containers in one of containerd's namespaces, and what each is built on.
//!
//! No blob is read. For its garbage collector, containerd labels each blob with what the blob refers to. Those labels
//! lead from an image to its layers, and to its top snapshot in each snapshotter.

use std::collections::BTreeMap;

use super::{
    Runtime,
    messages::{Container, ContentInfo, ImageRecord, Labels},
    snapshots::Snapshots,
};
use crate::{node::Error, oci::ImageName};

/// A label prefix. The snapshotter's name follows it.
pub const SNAPSHOT_REFERENCE: &str = "containerd.io/gc.ref.snapshot.";
const CONTENT_REFERENCE: &str = "containerd.io/gc.ref.content.";
const LAYER_REFERENCE: &str = "containerd.io/gc.ref.content.l.";
pub const SOURCE_LABEL: &str = "containerd.io/distribution.source.";
pub const DIFF_ID_LABEL: &str = "containerd.io/uncompressed";
const PINNED_LABEL: &str = "io.cri-containerd.pinned";
/// Only the containers of CRI have this label. Its value is `sandbox` or `container`.
pub const CRI_LABEL: &str = "io.cri-containerd.kind";
/// How many levels of references to follow. An image index, its manifests and their configs take three levels, and
/// indexes may be nested.
const MAX_DEPTH: usize = 8;

pub struct Inventory {
    pub images: Vec<NodeImage>,
    pub containers: Vec<Container>,
    /// The snapshotter that the methods here speak of.
    pub snapshotter: &'static str,
    /// `None` if containerd does not know it.
    pub snapshots: Option<Snapshots>,
}

/// One image, with all the names that it has.
#[derive(Default)]
pub struct NodeImage {
    pub names: Vec<String>,
    digest: String,

    /// Whether the image is pinned, as the sandbox image is. The kubelet never removes a pinned image.
    pub is_pinned: bool,
    /// Whether the image was pulled from a registry, rather than imported from a file.
    pub was_pulled: bool,
    /// Whether containerd has every layer's blob, and so can unpack the image for any snapshotter.
    pub has_blobs: bool,
    pub unpacked: Vec<UnpackedAt>,
}

/// Where containerd believes an image to be unpacked.
pub struct UnpackedAt {
    pub snapshotter: String,
    pub top: String,
    /// The digest of the config blob, whose label names the top snapshot.
    pub config: String,
}

impl Inventory {
    pub async fn take(runtime: &Runtime, snapshotter: &'static str) -> Result<Self, Error> {
        // List images first. containerd records an image only after its blobs and snapshots, so the later lists cannot
        // miss any of those.
        let (records, blobs) = (runtime.images().await?, runtime.blobs().await?);
        let (containers, snapshots) = (runtime.containers().await?, Snapshots::list(runtime, snapshotter).await?);
        Ok(Self { images: images(records, &blobs), containers, snapshotter, snapshots })
    }

    fn top_of<'a>(&'a self, image: &'a NodeImage) -> Option<(&'a Snapshots, &'a str)> {
        self.snapshots.as_ref().zip(image.unpacked_in(self.snapshotter).map(|unpacked| &*unpacked.top))
    }

    pub fn is_lazy(&self, image: &NodeImage) -> bool {
        self.top_of(image).is_some_and(|(all, top)| all.is_lazy(top))
    }

    /// Whether containers can be created from the image's snapshots.
    pub fn is_sound(&self, image: &NodeImage) -> bool {
        self.top_of(image).is_some_and(|(all, top)| all.contains(top) && !all.is_dead(top))
    }

    /// Whether the image depends on a dead snapshot, or has lost its snapshots and has no blobs to rebuild them from.
    pub fn is_broken(&self, image: &NodeImage) -> bool {
        let is_broken = |(all, top): (&Snapshots, _)| all.is_dead(top) || (!all.contains(top) && !image.has_blobs);
        self.top_of(image).is_some_and(is_broken)
    }

    /// Whether any container, running or not, was created from the image.
    pub fn is_used(&self, image: &NodeImage) -> bool {
        let is_on_top = |container: &Container| {
            self.top_of(image)
                .is_some_and(|(all, top)| all.chain(&container.snapshot).nth(1).is_some_and(|own| own.name == top))
        };
        self.containers.iter().any(|container| image.names.contains(&container.image) || is_on_top(container))
    }

    pub fn own_containers(&self) -> impl Iterator<Item = &Container> {
        self.containers.iter().filter(|own| own.snapshotter == self.snapshotter && !own.snapshot.is_empty())
    }

    /// The containers in the snapshotter that the kubelet did not create. Their files may exist nowhere else.
    pub fn foreign_containers(&self) -> impl Iterator<Item = &Container> {
        self.own_containers().filter(|container| !container.labels.contains_key(CRI_LABEL))
    }
}

/// Names the pod or the container that uses a snapshot. The key of an image volume's snapshot has its pod's ID in it.
pub fn user_of(key: &str, containers: &[Container]) -> String {
    let is_user = |container: &&Container| container.snapshot == key || key.split('/').any(|part| part == container.id);
    containers.iter().find(is_user).map_or(key.into(), Container::title)
}

impl Container {
    /// The namespace and name of the container's pod, or the container's ID if it has no pod.
    pub fn title(&self) -> String {
        let [namespace, pod] = ["namespace", "name"].map(|key| self.labels.get(&format!("io.kubernetes.pod.{key}")));
        namespace.zip(pod).map_or_else(|| self.id.clone(), |(namespace, pod)| format!("{namespace}/{pod}"))
    }
}

impl NodeImage {
    pub fn unpacked_in(&self, snapshotter: &str) -> Option<&UnpackedAt> {
        self.unpacked.iter().find(|unpacked| unpacked.snapshotter == snapshotter)
    }

    /// The image's registry references. The name that CRI makes from the config's digest is left out.
    pub fn references(&self) -> impl Iterator<Item = ImageName> {
        self.names.iter().filter(|name| !name.starts_with("sha256:")).filter_map(|name| name.parse().ok())
    }

    pub fn title(&self) -> String {
        self.references().next().map_or_else(|| self.digest.clone(), |name| name.to_string())
    }
}

fn images(records: Vec<ImageRecord>, blobs: &[ContentInfo]) -> Vec<NodeImage> {
    let blobs = BTreeMap::from_iter(blobs.iter().map(|blob| (&*blob.digest, &blob.labels)));
    let mut images = BTreeMap::<_, NodeImage>::new();
    for ImageRecord { name, labels, target, .. } in records {
        let digest = target.unwrap_or_default().digest;
        let image = images.entry(digest).or_insert_with_key(|digest| describe(digest, &blobs));

        image.is_pinned |= labels.contains_key(PINNED_LABEL);
        image.names.push(name);
    }
    images.into_values().collect()
}

fn describe(digest: &str, blobs: &BTreeMap<&str, &Labels>) -> NodeImage {
    let (mut image, mut level, mut layers) =
        (NodeImage { digest: digest.into(), ..NodeImage::default() }, vec![digest], vec![]);
    for _ in 0..MAX_DEPTH {
        for (blob, labels) in std::mem::take(&mut level).into_iter().filter_map(|blob| blobs.get_key_value(blob)) {
            for (key, value) in *labels {
                if let Some(snapshotter) = key.strip_prefix(SNAPSHOT_REFERENCE) {
                    image.unpacked.push(UnpackedAt {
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
    use crate::node::containerd::{messages::BlobName, snapshots::tests::tree};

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
            let blobs = blobs.map(|(digest, labels)| ContentInfo {
                size: 0,
                digest: digest.into(),
                labels: labels.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            });
            let target = Some(BlobName { digest: "index".into(), ..BlobName::default() });
            let records = ["a.b/app:v1", "a.b/app:latest"].map(|name| ImageRecord {
                name: name.into(),
                target: target.clone(),
                ..ImageRecord::default()
            });
            let snapshots = Some(tree(&[("live", "", Some("L")), ("dead", "", Some("D"))], &["L"]));
            let inventory = Inventory {
                images: images(records.into(), &blobs),
                containers: Vec::new(),
                snapshotter: "soci",
                snapshots,
            };
            assert_eq!((inventory.images.len(), inventory.is_broken(&inventory.images[0])), (1, is_broken), "{top}");
        }
    }
}
