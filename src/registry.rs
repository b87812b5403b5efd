//! The front for pulls. It applies the operators' policy, hands each request to the service that can answer it, and
//! tells the catalog, the traffic counts and learning what nodes are doing.

mod offload;
mod pulls;
mod redirects;
mod traffic;

use std::{ops::Range, sync::Arc};

pub use self::{
    pulls::Pulls,
    redirects::{MountRead, Redirects},
    traffic::{CELLS, Starts, Traffic},
};
use crate::{
    cache::{self, Cache, RepoBlob, Wanted},
    catalog::Catalog,
    fault::{Classify, Fault},
    indexer::Indexer,
    indexes::{self, Asker, Indexes, Query, Referrers, Variants},
    learning::{Learning, Mount},
    manifests::{self, Manifests, Resolved, Tags},
    oci::{Digest, Reference},
    policy::{self, Policy},
    soci, tasks,
    telemetry::trace,
    upstream::Remote,
};

/// Why a pull request could not be answered.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cache(#[from] cache::Error),
    #[error(transparent)]
    Manifests(#[from] manifests::Error),
    #[error(transparent)]
    Indexes(#[from] indexes::Error),
    #[error(transparent)]
    Policy(#[from] policy::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Cache(error) => error.fault(),
            Self::Manifests(error) => error.fault(),
            Self::Indexes(error) => error.fault(),
            Self::Policy(error) => error.fault(),
        }
    }
}

pub struct Registry {
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub indexer: Arc<Indexer>,
    pub indexes: Indexes,
    pub learning: Arc<Learning>,
    pub manifests: Arc<Manifests>,
    pub policy: Arc<Policy>,
    pub pulls: Pulls,
    pub tags: Arc<Tags>,
    pub traffic: Arc<Traffic>,
    pub variants: Arc<Variants>,
}

impl Registry {
    /// This downloads nothing but the manifest, unless a variant is asked for, because scanners ask for manifests by
    /// the thousand.
    pub async fn manifest(&self, remote: &Remote, reference: &Reference) -> Result<Resolved, Error> {
        let resolved = match reference {
            Reference::Tag(tag) => match soci::tag_behind(tag) {
                Some(behind) => self.variants.resolve(remote, tag, &behind).await?,
                None => self.tags.resolve(remote, tag).await?,
            },
            Reference::Digest(digest) => self.manifests.get(remote, *digest).await?.into(),
        };
        self.policy.check_manifest(remote.id(), resolved.manifest.digest).await?;
        if soci::source_of(&resolved.manifest).is_some() {
            self.catalog.note_use(remote, resolved.manifest.digest);
        }
        self.pulls.served(remote.id(), &resolved.manifest);
        Ok(resolved)
    }

    pub async fn referrers(&self, remote: &Remote, query: Query<'_>) -> Result<Referrers, Error> {
        self.policy.check_manifest(remote.id(), query.subject).await?;
        if self.indexes.withholds_index(remote, query) {
            return Ok(Referrers::Complete(Vec::new()));
        }
        if query.wants_index() {
            self.catalog.note_use(remote, query.subject);
        }
        let found = self.indexes.referrers(remote, query).await?;
        if let (Referrers::Complete(listed), Asker::Snapshotter(_), true) = (&found, query.asker, query.wants_index()) {
            self.traffic.snapshotter_was_told(remote.id(), query.subject, listed, query.waited);
        }
        Ok(found)
    }

    pub async fn blob(&self, remote: &Remote, digest: Digest, wanted: Wanted) -> Result<RepoBlob, Error> {
        self.policy.check_digest(digest)?;
        let blob = self.cache.find(remote, digest, wanted).await?;
        blob.copy_of().map_or(Ok(()), |layer| self.policy.check_digest(layer))?;
        Ok(blob)
    }

    /// A read of a layer shows that its image is being pulled, so this starts to index that image.
    pub fn index_what_is_pulled(&self, remote: &Remote, layer: Digest) {
        for image in self.pulls.shown_by(remote.id(), &layer) {
            self.catalog.note_use(remote, image);
            let build = self.indexes.lookups.clone().index_unasked(remote.clone(), image);
            tasks::start_job("the indexing of a pulled image", trace::inherit(build));
        }
    }

    /// Notes a request for one range of a blob, or for all of it.
    pub fn observe(
        &self,
        remote: &Remote,
        blob: &RepoBlob,
        range: Range<u64>,
        is_snapshotter: bool,
        mount: Option<Mount>,
    ) {
        if blob.is_generated() || range.is_empty() {
            return;
        }
        if traffic::begins_full_pull(&range, blob.size()) {
            if let Some(image) = self.pulls.led_by(remote.id(), &blob.digest()) {
                self.traffic.pulled_in_full(remote.id(), image);
            }
        } else if is_snapshotter {
            let layer = blob.copy_of().unwrap_or(blob.digest());
            self.traffic.snapshotter_read(remote.id(), layer, blob.size(), &range);
            self.learning.observe(remote, layer, blob, mount, range);
        }
    }
}

#[cfg(test)]
mod tests;
