//! Learns what a container reads when it starts, so that later nodes fetch exactly that, all at once.
//!
//! - `reports` applies what agents have seen to each layer's `profile`, and `packs` makes their start packs from that.
//! - `lenders` gives a new layer the profile of an earlier one, through the `files` that both have, and `harvest` has its
//!   pass keep the bytes for its pack.
//! - The stock snapshotter reports nothing. So `watch` gathers its reads, `followed` keeps them as the traces of a few
//!   starts, `study` makes lessons of those that were the container's, and `teach` applies the lessons.
//! - `recut` has zTOCs built whose spans fit the profiles, and `prefetch` turns profiles into that client's prefetch.
//! - `usage` tells an image's owner which files are read, and which are not.

mod files;
mod followed;
mod harvest;
mod lenders;
mod packs;
mod prefetch;
mod profile;
mod ranges;
mod recut;
mod reports;
mod study;
mod teach;
mod usage;
mod watch;

use std::{ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use self::{
    files::LayerFiles,
    followed::FollowedStarts,
    lenders::Lending,
    packs::Packs,
    profile::{Profile, Shape},
    recut::Recuts,
    reports::Reporters,
    watch::Watches,
};
pub use self::{
    prefetch::Audience,
    reports::ReportedLayer,
    usage::{FileUsage, PathUsage},
};
use crate::{
    base::{
        fault::{Classify, Fault},
        flight::Flights,
        lru::Lru,
        tasks::unblock,
    },
    cache::{self, Cache},
    config::{Config, Rules},
    oci::{Digest, RepositoryId},
    soci::{FileParts, Layout},
    store::{self, Cached, Key, Store},
    upstream::Remote,
    ztoc::{self, Built, Indexer},
};

/// After this time a profile is read from the store again, because another replica may have learnt more.
const PROFILE_HELD_FOR: Duration = Duration::from_secs(5);
/// A profile counts once more for each 1,024 runs of pages, which take about 64 KiB.
const PROFILES_HELD: u64 = 1024;
/// Only a replica with other settings adds a span size that this one does not know.
const SIZES_HELD_FOR: Duration = Duration::from_secs(600);
/// The layouts in memory have this many spans in all, at 16 bytes each. That describes 2 TiB of files.
const SPANS_HELD: u64 = 512 << 10;
/// The tables in memory list this many files in all, at about 130 bytes each.
const FILES_HELD: u64 = 2 * files::MAX_FILES as u64;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] store::Error),
    #[error(transparent)]
    Indexer(#[from] ztoc::Error),
    #[error(transparent)]
    Cache(#[from] cache::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Store(error) => error.fault(),
            Self::Indexer(error) => error.fault(),
            Self::Cache(error) => error.fault(),
        }
    }
}

/// A layer's profile, as operators see it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Learnt {
    /// The uncompressed ranges that a start reads, in the order in which it first reads them.
    pub hot: Vec<Range<u64>>,
    pub starts: u32,
    pub generation: u32,
    pub settled: bool,
    /// Whether the layer's spans have been cut to fit the profile.
    pub cut: bool,
    /// The size of the layer's start pack in bytes, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pack: Option<u64>,
    /// The same ranges as parts of files. This list and the next are filled in only on request.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileParts>,
    /// The pages that agents have seen a start read.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pages: Vec<FileParts>,
}

impl Learnt {
    pub fn bytes(&self) -> u64 {
        ranges::total(&self.hot)
    }
}

/// A layer in a repository.
type LayerKey = (RepositoryId, Digest);

pub struct Learning {
    cache: Arc<Cache>,
    indexer: Arc<Indexer>,
    store: Arc<Store>,
    rules: Rules,
    watches: Watches,
    lending: Lending,
    recuts: Recuts,
    packs: Packs,
    reporters: Reporters,
    profiles: Cached<Profile>,
    layouts: Cached<Layout>,
    /// The span sizes at which a layer has been indexed.
    span_sizes: Lru<LayerKey, Arc<[u64]>>,
    /// The key is a zTOC's digest.
    files: Lru<Digest, Arc<LayerFiles>>,
    listings: Flights<Digest, Result<Arc<LayerFiles>, Error>>,
}

impl Learning {
    pub fn new(config: &Config, cache: Arc<Cache>, indexer: Arc<Indexer>, store: Arc<Store>) -> Arc<Self> {
        Arc::new(Self {
            cache,
            indexer,
            rules: config.rules.clone(),
            watches: Watches::default(),
            lending: Lending::new(store.clone()),
            recuts: Recuts::default(),
            packs: Packs::new(config),
            reporters: Reporters::default(),
            profiles: Cached::new(
                store.clone(),
                Lru::new(PROFILES_HELD)
                    .weigher(|own: &Arc<Profile>| 1 + (own.reads.count() >> 10) as u32)
                    .time_to_live(PROFILE_HELD_FOR),
            ),
            span_sizes: Lru::new(10_000).time_to_live(SIZES_HELD_FOR),
            layouts: Cached::new(
                store.clone(),
                Lru::new(SPANS_HELD).weigher(|layout: &Arc<Layout>| 16 + layout.spans() as u32),
            ),
            files: Lru::new(FILES_HELD).weigher(|files: &Arc<LayerFiles>| 16 + files.count() as u32),
            listings: Flights::default(),
            store,
        })
    }

    /// Returns `None` until a start has been seen, or a profile has been borrowed.
    pub async fn learnt(&self, repository: &RepositoryId, layer: Digest) -> Result<Option<Learnt>, Error> {
        let profile = self.profile(repository, layer).await?;
        Ok((profile.starts > 0 || !profile.hot.is_empty()).then(|| Learnt {
            hot: profile.hot.clone(),
            starts: profile.starts,
            generation: profile.generation,
            settled: profile.is_settled(),
            cut: matches!(profile.shape, Shape::Cut(_)),
            pack: profile.pack.as_ref().map(|pack| pack.blobs().map(|blob| blob.size).sum()),
            ..Learnt::default()
        }))
    }

    /// Fills in the files of a profile that [`Learning::learnt`] has returned.
    pub async fn name_files(&self, repository: &RepositoryId, layer: Digest, learnt: &mut Learnt) -> Result<(), Error> {
        let (files, profile) = (self.files(repository, layer).await?, self.profile(repository, layer).await?);
        (learnt.files, learnt.pages) = (files.parts_of(&learnt.hot), files.parts_of(&profile.read_pages()));
        Ok(())
    }

    pub async fn usage(&self, repository: &RepositoryId, layer: Digest) -> Result<FileUsage, Error> {
        let (files, profile) = (self.files(repository, layer).await?, self.profile(repository, layer).await?);
        // An agent's pages are exact. The hot ranges are whole spans, and so take in the neighbours of the files that are read.
        let read = ranges::set_of(&if profile.reads.is_empty() { profile.hot.clone() } else { profile.read_pages() });
        Ok(unblock(move || FileUsage::of(&files, &read)).await)
    }

    /// Forgets all that is known of these layers' starts. They borrow no profile afterwards.
    pub async fn forget(&self, remote: &Remote, layers: &[Digest]) -> Result<(), Error> {
        self.change_followed(remote.id(), |starts| starts.forget(layers)).await?;
        for &layer in layers {
            self.change_packs(remote, layer, |profile| *profile = Profile::given(Vec::new(), Vec::new())).await?;
        }
        Ok(())
    }

    async fn profile(&self, repository: &RepositoryId, layer: Digest) -> Result<Arc<Profile>, Error> {
        let mut profile = self.profiles.get_or_default(Key::Profile(repository.clone(), layer)).await?;
        if profile.needs_upgrade() {
            Arc::make_mut(&mut profile).upgrade();
        }
        Ok(profile)
    }

    async fn change_profile(
        &self,
        repository: &RepositoryId,
        layer: Digest,
        mut change: impl FnMut(&mut Profile),
    ) -> Result<Arc<Profile>, Error> {
        let change = |profile: &mut Profile| {
            profile.upgrade();
            change(profile);
        };
        let changed = self.profiles.update(Key::Profile(repository.clone(), layer), change).await?;
        self.watches.mark_again(&(repository.clone(), layer));
        Ok(changed)
    }

    async fn change_followed(
        &self,
        repository: &RepositoryId,
        change: impl FnMut(&mut FollowedStarts),
    ) -> Result<Arc<FollowedStarts>, Error> {
        Ok(self.store.update(&Key::Followed(repository.clone()), change).await?.into())
    }

    fn span_size(&self, repository: &RepositoryId) -> u64 {
        self.rules.of(repository).span_size
    }

    /// Returns the layer's uniform zTOCs with their span sizes. That of the configured size is first. An image keeps its
    /// index when `span_size` changes, so nodes may have another.
    async fn uniforms(&self, repository: &RepositoryId, layer: Digest) -> Vec<(u64, Built)> {
        let (configured, name) = (self.span_size(repository), (repository.clone(), layer));
        let others = match self.span_sizes.get(&name) {
            Some(sizes) => sizes,
            None => match self.indexer.span_sizes(&repository.registry, layer).await {
                Ok(sizes) => self.span_sizes.get_with(name, || sizes.into()),
                Err(_) => Arc::default(),
            },
        };
        let mut uniforms = Vec::new();
        for size in [configured].into_iter().chain(others.iter().copied().filter(|&size| size != configured)) {
            uniforms
                .extend(self.indexer.built(&repository.registry, layer, &size.into()).await.map(|built| (size, built)));
        }
        uniforms
    }

    /// Returns the first of [`Learning::uniforms`].
    async fn uniform(&self, repository: &RepositoryId, layer: Digest) -> Option<(u64, Built)> {
        let configured = self.span_size(repository);
        match self.indexer.built(&repository.registry, layer, &configured.into()).await {
            Some(built) => Some((configured, built)),
            None => self.uniforms(repository, layer).await.into_iter().next(),
        }
    }

    /// Returns the zTOC that the profile's prefetch is for, and its layout.
    async fn current_layout(
        &self,
        repository: &RepositoryId,
        layer: Digest,
        profile: &Profile,
    ) -> Result<Option<(Digest, Arc<Layout>)>, Error> {
        let ztoc = match profile.cut() {
            Some(cut) => Some(cut.ztoc),
            None => self.uniform(repository, layer).await.map(|(_, built)| built.ztoc),
        };
        let Some(ztoc) = ztoc else { return Ok(None) };
        Ok(self.layout(repository, ztoc).await?.map(|layout| (ztoc, layout)))
    }

    async fn layout(&self, repository: &RepositoryId, ztoc: Digest) -> Result<Option<Arc<Layout>>, Error> {
        Ok(self.layouts.get_unless_damaged(Key::Layout(repository.registry.clone(), ztoc)).await?)
    }

    /// Returns the layer's files. The table is empty if the layer has no zTOC.
    async fn files(&self, repository: &RepositoryId, layer: Digest) -> Result<Arc<LayerFiles>, Error> {
        let Some((_, built)) = self.uniform(repository, layer).await else { return Ok(Arc::default()) };
        if let Some(files) = self.files.get(&built.ztoc) {
            return Ok(files);
        }
        let (indexer, held, registry) = (self.indexer.clone(), self.files.clone(), repository.registry.clone());
        let listing = self.listings.join(built.ztoc, async move {
            let entries = indexer.entries(&registry, &built).await?;
            let files = Arc::new(unblock(move || LayerFiles::of(&entries)).await);
            held.insert(built.ztoc, files.clone());
            Ok(files)
        });
        listing.await
    }
}

#[cfg(test)]
mod tests;
