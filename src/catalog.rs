//! Records which images nodes use, with one entry for each repository and platform.
//!
//! Retention, repair and the status page all start from these entries. A request for a manifest alone makes no entry,
//! because scanners ask for manifests by the thousand.

mod search;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use tokio::{sync::watch, time::timeout};

pub use self::search::{Search, Words};
use crate::{
    base::{clock::Timestamp, lru::Lru, tasks},
    cache::Cache,
    config::Config,
    manifests::{Manifests, Tags, config_of},
    oci::{Digest, Image, RegistryName, Repository, RepositoryId, Tag},
    soci,
    store::{self, Key, Prefix, Store},
    upstream::Remote,
};

const MAX_REMEMBERED: u64 = 50_000;
const TAGS_AN_IMAGE: usize = 64;
const LISTS_AN_IMAGE: usize = 8;
const CONFIG_WAIT: Duration = Duration::from_secs(2);
const NOTE_WAIT: Duration = Duration::from_secs(3);
const READS_AT_ONCE: usize = 16;

/// An image in a repository.
pub type ImageKey = (RepositoryId, Digest);

#[derive(Clone, Serialize, Deserialize)]
pub struct CatalogEntry {
    pub upstream: RegistryName,
    pub repository: Repository,
    pub digest: Digest,
    /// The tags by which the image was asked for, with the latest last.
    pub tags: Vec<Tag>,
    /// The multi-platform manifests that those tags led through, with the latest last.
    #[serde(default)]
    pub lists: Vec<Digest>,
    #[serde(default)]
    pub platform: Option<String>,
    pub layers: Vec<Digest>,
    pub size: u64,
    pub variants: BTreeSet<Digest>,
    pub asked_at: Timestamp,
}

impl CatalogEntry {
    pub fn repository_id(&self) -> RepositoryId {
        RepositoryId::new(&self.upstream, &self.repository)
    }

    /// The image's own manifest and those of its variants, from which everything else that it needs can be reached.
    pub fn roots(&self) -> Vec<Digest> {
        self.variants.iter().copied().chain([self.digest]).collect()
    }
}

pub struct Catalog {
    cache: Arc<Cache>,
    manifests: Arc<Manifests>,
    tags: Arc<Tags>,
    store: Arc<Store>,
    /// The manifests whose use has been recorded so recently that it need not be recorded again.
    noted: Lru<(RepositoryId, Digest, Option<Tag>), ()>,
    /// How many entries this replica has written in each repository. A note that is under way holds a receiver.
    writes: Lru<RepositoryId, watch::Sender<u64>>,
    retention: Duration,
}

impl Catalog {
    pub fn new(
        config: &Config,
        cache: Arc<Cache>,
        manifests: Arc<Manifests>,
        tags: Arc<Tags>,
        store: Arc<Store>,
    ) -> Arc<Self> {
        Arc::new(Self {
            cache,
            manifests,
            tags,
            store,
            noted: Lru::new(MAX_REMEMBERED).time_to_live(config.note_use_every()),
            writes: Lru::new(MAX_REMEMBERED),
            retention: config.retention,
        })
    }

    /// Records in the background that an image is in use. A variant's manifest stands for the images that it is made
    /// from.
    pub fn note_use(self: &Arc<Self>, remote: &Remote, manifest: Digest) {
        let tag = self.tags.last_tag_of(remote.id(), manifest).map(|(tag, _)| tag);
        if !self.noted.add((remote.id().clone(), manifest, tag)) {
            return;
        }
        let (catalog, remote) = (self.clone(), remote.clone());
        let under_way = self.writes_to(remote.id()).subscribe();
        let note = async move {
            let _under_way = under_way;
            let Ok(manifest) = catalog.manifests.get(&remote, manifest).await else { return };
            for digest in manifest.family() {
                let Some(held) = catalog.manifests.stored_or_miss(remote.id(), digest).await else { continue };
                let source = soci::source_of(&held).or(Some(digest).filter(|&own| own == manifest.digest));
                if let Some(image) = source.filter(|_| held.image().is_some()) {
                    let _ = catalog.update(&remote, image, None).await;
                }
            }
        };
        tasks::start_job("the note of an image's use", tasks::in_this_trace(note));
    }

    fn writes_to(&self, repository: &RepositoryId) -> watch::Sender<u64> {
        self.writes.get_with(repository.clone(), Default::default)
    }

    /// Returns a number that changes when this replica writes an entry of the repository. It first waits a little
    /// for the notes that are under way.
    pub async fn revision(&self, repository: &RepositoryId) -> u64 {
        let Some(writes) = self.writes.get(repository) else { return 0 };
        let _ = timeout(NOTE_WAIT, writes.closed()).await;
        *writes.borrow()
    }

    /// Marks the image as asked for now, and adds `variant` to its entry. It does nothing for an artifact.
    pub async fn update(&self, remote: &Remote, digest: Digest, variant: Option<Digest>) -> Result<(), store::Error> {
        let repository = remote.id();
        let image = self.manifests.stored(repository, digest).await?.and_then(|manifest| manifest.image());
        let Some(image) = image.filter(Image::is_runnable) else { return Ok(()) };
        let (tag, list) = self.tags.last_tag_of(repository, digest).unzip();
        let config = timeout(CONFIG_WAIT, Box::pin(config_of(&self.cache, remote, &image))).await;
        let platform = config.ok().and_then(Result::ok).flatten().map(|config| config.platform.to_string());
        let mut has_arrived = false;
        let change = |entry: &mut Option<CatalogEntry>| {
            has_arrived = entry.as_ref().is_none_or(|own| own.asked_at.age() >= self.retention);
            let (tags, lists, known, mut variants) =
                entry.take().map(|own| (own.tags, own.lists, own.platform, own.variants)).unwrap_or_default();
            variants.extend(variant);
            *entry = Some(CatalogEntry {
                upstream: repository.registry.clone(),
                repository: repository.name.clone(),
                digest,
                tags: with_latest(tags, tag.clone(), TAGS_AN_IMAGE),
                lists: with_latest(lists, list.filter(|&list| list != digest), LISTS_AN_IMAGE),
                platform: platform.clone().or(known),
                layers: image.layers.iter().map(|layer| layer.digest).collect(),
                size: image.layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)),
                variants,
                asked_at: Timestamp::now(),
            });
        };
        self.store.update(&Key::Image(repository.clone(), digest), change).await?;
        // An entry that was there may be new all the same, because another replica has just written it.
        self.writes_to(repository).send_modify(|count| *count += 1);
        if has_arrived {
            // A round of retention that misses this note would go on to delete what the image needs.
            self.store.put_json(&Key::Arrival(repository.clone(), digest), &()).await?;
        }
        Ok(())
    }

    pub async fn entry(&self, repository: &RepositoryId, image: Digest) -> Option<CatalogEntry> {
        self.store.get_json_or_miss(&Key::Image(repository.clone(), image)).await
    }

    /// Returns up to `most` entries, starting with the one that was asked for last.
    pub async fn latest(&self, most: usize) -> Result<Vec<CatalogEntry>, store::Error> {
        self.read(self.store.list(&Prefix::Images).await?, most).await
    }

    /// Like [`Catalog::latest`], for one repository. It includes entries that the bucket has lost and the folder still
    /// has.
    pub async fn latest_of(&self, repository: &RepositoryId, most: usize) -> Result<Vec<CatalogEntry>, store::Error> {
        self.read(self.store.list_with_folder_best_effort(&Prefix::ImagesOf(repository.clone())).await?, most).await
    }

    async fn read(&self, mut listed: Vec<(Key, Timestamp)>, most: usize) -> Result<Vec<CatalogEntry>, store::Error> {
        listed.sort_by_key(|(_, written_at)| std::cmp::Reverse(*written_at));
        self.read_all(listed.into_iter().take(most).map(|(key, _)| key).collect()).await
    }

    /// Returns the entries of those images that have one, in the same order.
    pub async fn entries(&self, names: Vec<ImageKey>) -> Result<Vec<CatalogEntry>, store::Error> {
        self.read_all(names.into_iter().map(|(repository, image)| Key::Image(repository, image)).collect()).await
    }

    async fn read_all(&self, keys: Vec<Key>) -> Result<Vec<CatalogEntry>, store::Error> {
        let read = |key: Key| async move { self.store.get_json_unless_damaged(&key).await };
        let entries: Vec<Option<CatalogEntry>> =
            stream::iter(keys).map(read).buffered(READS_AT_ONCE).try_collect().await?;
        Ok(entries.into_iter().flatten().collect())
    }
}

fn with_latest<T: PartialEq>(mut all: Vec<T>, latest: Option<T>, most: usize) -> Vec<T> {
    all.retain(|other| Some(other) != latest.as_ref());
    all.extend(latest);
    all.split_off(all.len().saturating_sub(most))
}

#[cfg(test)]
mod tests;
