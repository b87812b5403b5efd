//! Lists and finds the images that nodes have used, with their states. It never asks an upstream.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::{
    base::clock::Timestamp,
    catalog::{Catalog, CatalogEntry, ImageKey, Search, Words},
    index::{Announcements, Gate, Lookups},
    manifests::{Manifests, Tags},
    oci::{Digest, Reference, RepositoryId, Tag},
    policy::{self, Policy},
    soci,
    starts::{
        LazyReads, Readings,
        timing::{Counts, Timing},
    },
    ztoc::Builds,
};

const ROWS_AT_ONCE: usize = 32;
/// An index's digest alone is looked for among this many of the latest images.
const SEARCHED_FOR_AN_INDEX: usize = 1000;

#[derive(Default)]
pub struct Filter {
    pub search: String,
    /// If this is set, only images that were read lazily within this time are listed.
    pub lazy_within: Option<Duration>,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ImageState {
    Ready,
    Building,
    Failed,
    Denied,
    #[strum(to_string = "no index")]
    NoIndex,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    /// The image's repository and digest.
    pub image: String,
    pub platform: Option<String>,
    pub tags: Vec<Tag>,
    /// The tags that still led to this image when they were last checked.
    pub current_tags: Vec<Tag>,
    pub size: u64,
    pub asked_at: String,
    pub read_lazily_at: Option<String>,
    #[serde(skip)]
    pub read_at: Option<Timestamp>,
    pub pinned: bool,
    pub state: ImageState,
    pub failure: Option<String>,
    pub starts: Counts,
}

#[derive(Serialize, Deserialize)]
pub struct ImageListing {
    pub images: Vec<Row>,
    /// How many images match, on all pages.
    pub total: usize,
    /// How many images could not be searched by their tags yet.
    pub unsearched: usize,
}

pub struct Listings {
    pub announcements: Arc<Announcements>,
    pub builds: Builds,
    pub catalog: Arc<Catalog>,
    pub gate: Arc<Gate>,
    pub lookups: Arc<Lookups>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    pub search: Arc<Search>,
    pub timing: Arc<Timing>,
    pub tags: Arc<Tags>,
    pub lazy_reads: Arc<LazyReads>,
}

impl Listings {
    pub async fn list(&self, filter: &Filter) -> Result<ImageListing, Error> {
        let (words, readings) = (Words::of(&filter.search), self.lazy_reads.readings().await?);
        let mut matches = self.search.find(&words, filter.lazy_within.is_some()).await?;
        if matches.names.is_empty() && words.have_digest() {
            matches.names = self.with_index(&words).await?;
        }
        if let Some(within) = filter.lazy_within {
            let repositories = readings.repositories_within(within);
            matches.names.retain(|(repository, _)| repositories.contains(repository));
            let is_read = |entry: &CatalogEntry| readings.of(entry).is_some_and(|at| at.age() <= within);
            let entries = self.catalog.entries(matches.names).await?;
            matches.names = entries.into_iter().filter(is_read).map(|own| (own.repository_id(), own.digest)).collect();
        }
        let (total, unsearched) = (matches.names.len(), matches.unread);
        let page = matches.names.into_iter().skip(filter.offset).take(filter.limit).collect();
        Ok(ImageListing { images: self.rows(page, &readings).await?, total, unsearched })
    }

    async fn with_index(&self, words: &Words) -> Result<Vec<ImageKey>, Error> {
        let latest = self.search.find(&Words::of(""), false).await?.names.into_iter().take(SEARCHED_FOR_AN_INDEX);
        let check = |name: ImageKey| async move {
            let history = self.announcements.all_listed(&name.0, name.1).await.ok()?;
            history.iter().filter_map(|own| own.referrer.digest()).any(|index| words.name(&index)).then_some(name)
        };
        let found: Vec<_> = stream::iter(latest).map(check).buffered(ROWS_AT_ONCE).collect().await;
        Ok(found.into_iter().flatten().collect())
    }

    /// Returns the images that a name leads to: itself, those of a list, or the image of a variant or an index.
    pub async fn resolve(&self, repository: &RepositoryId, reference: &Reference) -> Result<Vec<Row>, Error> {
        let mut digest = match reference {
            Reference::Digest(digest) => Some(*digest),
            Reference::Tag(tag) => match (self.tags.last_known(repository, tag).await, soci::tag_behind(tag)) {
                (None, Some(behind)) => self.tags.last_known(repository, &behind).await,
                (known, _) => known,
            },
        };
        let mut names = Vec::new();
        // A variant's list leads to the original's list, and that to its images.
        for _ in 0..2 {
            let Some(own) = digest.take() else { break };
            let Some(manifest) = self.manifests.stored(repository, own).await? else { break };
            names = manifest.family().map(|digest| (repository.clone(), digest)).collect();
            digest = soci::source_of(&manifest).or(manifest.subject());
        }
        self.rows(names, &self.lazy_reads.readings().await?).await
    }

    async fn rows(&self, names: Vec<ImageKey>, readings: &Readings) -> Result<Vec<Row>, Error> {
        let (entries, mut repositories) = (self.catalog.entries(names).await?, HashMap::<_, Vec<Digest>>::new());
        entries.iter().for_each(|entry| repositories.entry(entry.repository_id()).or_default().push(entry.digest));
        let count = |(id, images): (RepositoryId, Vec<Digest>)| async move {
            let timeline = self.timing.timeline(&id).await.unwrap_or_default();
            Vec::from_iter(images.into_iter().map(|image| ((id.clone(), image), timeline.counts(image))))
        };
        let counts = stream::iter(repositories).map(count).buffer_unordered(ROWS_AT_ONCE).concat().await;
        let counts = &HashMap::<_, _>::from_iter(counts);
        let row = |entry: CatalogEntry| {
            let starts = counts.get(&(entry.repository_id(), entry.digest)).copied().unwrap_or_default();
            Box::pin(self.row(readings.of(&entry), entry, starts))
        };
        Ok(stream::iter(entries).map(row).buffered(ROWS_AT_ONCE).collect().await)
    }

    async fn row(&self, read_at: Option<Timestamp>, entry: CatalogEntry, starts: Counts) -> Row {
        let (id, digest, mut current_tags) = (&entry.repository_id(), entry.digest, Vec::new());
        for tag in &entry.tags {
            let Some(target) = self.tags.last_known(id, tag).await else { continue };
            let is_current = target == digest
                || entry.lists.contains(&target)
                || self
                    .manifests
                    .stored_or_miss(id, target)
                    .await
                    .is_some_and(|own| own.family().any(|own| own == digest));
            current_tags.extend(is_current.then(|| tag.clone()));
        }
        let (state, failure) = self.state_of(&entry).await;
        Row {
            image: format!("{id}@{digest}"),
            platform: entry.platform,
            tags: entry.tags,
            current_tags,
            size: entry.size,
            asked_at: entry.asked_at.to_string(),
            read_lazily_at: read_at.map(|at| at.to_string()),
            read_at,
            pinned: self.policy.decisions().is_pinned(id, &digest),
            state,
            failure,
            starts,
        }
    }

    async fn state_of(&self, entry: &CatalogEntry) -> (ImageState, Option<String>) {
        let (id, digest) = (&entry.repository_id(), entry.digest);
        if matches!(self.policy.check_manifest(id, digest).await, Err(policy::Error::Denied(_))) {
            return (ImageState::Denied, None);
        }
        let names_index = async || {
            let image = self.manifests.stored_or_miss(id, digest).await.and_then(|manifest| manifest.image());
            image.is_some_and(|image| image.annotations.contains_key(soci::INDEX_ANNOTATION))
                && self.gate.finding(id, digest).await.is_none()
        };
        let history = self.announcements.all_listed(id, digest).await.unwrap_or_default();
        if !history.is_empty() || !entry.variants.is_empty() || names_index().await {
            return (ImageState::Ready, None);
        }
        if entry.layers.iter().any(|layer| self.builds.of(layer).is_some()) {
            return (ImageState::Building, None);
        }
        let failure = self.lookups.failure_of(id, digest).await;
        (if failure.is_some() { ImageState::Failed } else { ImageState::NoIndex }, failure)
    }
}
