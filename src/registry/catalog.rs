//! The images that nodes use, one entry for each repository and platform. A scanner's requests make none.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::{Registry, recent};
use crate::{
    clock::Timestamp,
    oci::{Digest, Image, Manifest, RegistryName, Repository, Tag},
    soci,
    store::{self, Key},
    upstream::Remote,
};

const MAX_REMEMBERED: u64 = 50_000;
const TAGS_AN_IMAGE: usize = 8;
const READS_AT_ONCE: usize = 16;

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub upstream: RegistryName,
    pub repository: Repository,
    pub digest: Digest,
    /// Those by which it was asked for, the latest last.
    pub tags: Vec<Tag>,
    pub layers: Vec<Digest>,
    pub size: u64,
    pub variants: BTreeSet<Digest>,
    pub asked_at: Timestamp,
}

pub struct Catalog {
    noted: moka::sync::Cache<(Remote, Digest), ()>,
    tags: moka::sync::Cache<(Remote, Digest), Tag>,
}

impl Catalog {
    pub fn new(note_use_every: Duration) -> Self {
        Self {
            noted: recent(MAX_REMEMBERED).time_to_live(note_use_every).build(),
            tags: recent(MAX_REMEMBERED).build(),
        }
    }

    pub fn tagged(&self, remote: &Remote, tag: &Tag, manifest: &Manifest) {
        for image in manifest.family() {
            self.tags.insert((remote.key(), image), tag.clone());
        }
    }
}

impl Registry {
    /// `manifest` is an image, or any manifest of a variant, which stands for the images that it is made from.
    pub(super) fn note_use(self: &Arc<Self>, remote: &Remote, manifest: Digest) {
        if !self.catalog.noted.entry((remote.key(), manifest)).or_default().is_fresh() {
            return;
        }
        let (registry, remote) = (self.clone(), remote.clone());
        tokio::spawn(async move {
            let Ok(manifest) = registry.manifest_by_digest(&remote, manifest).await else { return };
            for digest in manifest.family() {
                let Some(held) = registry.held_manifest(&remote, digest).await else { continue };
                let source = soci::source_of(&held).or(Some(digest).filter(|&own| own == manifest.digest));
                if let Some(image) = source.filter(|_| held.image().is_some()) {
                    let _ = registry.update_entry(&remote, image, None).await;
                }
            }
        });
    }

    pub(super) async fn update_entry(
        &self,
        remote: &Remote,
        digest: Digest,
        variant: Option<Digest>,
    ) -> Result<(), store::Error> {
        let Some(image) = self
            .stored_manifest(remote, digest)
            .await?
            .and_then(|manifest| manifest.image())
            .filter(Image::is_runnable)
        else {
            return Ok(());
        };
        let tag = self.catalog.tags.get(&(remote.key(), digest));
        let change = |entry: &mut Option<Entry>| {
            let (mut tags, mut variants) =
                entry.take().map(|earlier| (earlier.tags, earlier.variants)).unwrap_or_default();
            tags.retain(|other| Some(other) != tag.as_ref());
            tags.extend(tag.clone());
            variants.extend(variant);
            *entry = Some(Entry {
                upstream: remote.registry().clone(),
                repository: remote.repository().clone(),
                digest,
                tags: tags.split_off(tags.len().saturating_sub(TAGS_AN_IMAGE)),
                layers: image.layers.iter().map(|layer| layer.digest).collect(),
                size: image.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)),
                variants,
                asked_at: Timestamp::now(),
            });
        };
        self.store.update(&key(remote, &digest), change).await.map(drop)
    }

    pub(super) async fn entry(&self, remote: &Remote, image: &Digest) -> Option<Entry> {
        self.store.recall_json(&key(remote, image)).await
    }

    /// The `most` that were asked for last, in that order.
    pub async fn entries(&self, most: usize) -> Result<Vec<Entry>, store::Error> {
        self.read_entries(self.store.list(&Key::images()).await?, most).await
    }

    pub(super) async fn read_entries(
        &self,
        mut listed: Vec<(Key, Timestamp)>,
        most: usize,
    ) -> Result<Vec<Entry>, store::Error> {
        listed.sort_by_key(|(_, written_at)| std::cmp::Reverse(*written_at));
        let read = |(key, _): (Key, _)| async move { self.store.find_json(&key).await };
        let entries: Vec<Option<Entry>> =
            stream::iter(listed).take(most).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(entries.into_iter().flatten().collect())
    }
}

fn key(remote: &Remote, image: &Digest) -> Key {
    Key::image(remote.registry(), remote.repository(), image)
}
