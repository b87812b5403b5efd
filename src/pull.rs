//! The front for pulls. It applies the operators' policy, and hands each request to the service that can answer it.

mod redirects;
mod signed_url;

use std::{net::IpAddr, sync::Arc};

pub use self::{redirects::Redirects, signed_url::SignedUrl};
use crate::{
    base::{
        fault::{Classify, Fault},
        tasks,
    },
    cache::{self, Cache, RepoBlob, Wanted},
    catalog::Catalog,
    index::{self, Indexes, Query, Referrers},
    manifests::{self, Manifests, Resolved, Tags},
    oci::{Digest, Reference},
    policy::{self, Policy},
    soci,
    starts::{Client, Starts},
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
    Index(#[from] index::Error),
    #[error(transparent)]
    Policy(#[from] policy::Error),
}

impl Classify for Error {
    fn fault(&self) -> Fault {
        match self {
            Self::Cache(error) => error.fault(),
            Self::Manifests(error) => error.fault(),
            Self::Index(error) => error.fault(),
            Self::Policy(error) => error.fault(),
        }
    }
}

pub struct Pulls {
    cache: Arc<Cache>,
    catalog: Arc<Catalog>,
    indexes: Indexes,
    manifests: Arc<Manifests>,
    policy: Arc<Policy>,
    starts: Arc<Starts>,
    tags: Arc<Tags>,
}

impl Pulls {
    pub fn new(
        cache: Arc<Cache>,
        catalog: Arc<Catalog>,
        indexes: Indexes,
        manifests: Arc<Manifests>,
        policy: Arc<Policy>,
        starts: Arc<Starts>,
        tags: Arc<Tags>,
    ) -> Arc<Self> {
        Arc::new(Self { cache, catalog, indexes, manifests, policy, starts, tags })
    }

    /// This downloads nothing but the manifest, unless a variant is asked for, because scanners ask for manifests by
    /// the thousand.
    pub async fn manifest(
        &self,
        remote: &Remote,
        reference: &Reference,
        client: Client,
        address: IpAddr,
    ) -> Result<Resolved, Error> {
        let resolved = match reference {
            Reference::Tag(tag) => match soci::tag_behind(tag) {
                Some(behind) => self.indexes.variant(remote, tag, &behind).await?,
                None => self.tags.resolve(remote, tag).await?,
            },
            Reference::Digest(digest) => self.manifests.get(remote, *digest).await?.into(),
        };
        self.policy.check_manifest(remote.id(), resolved.manifest.digest).await?;
        if soci::source_of(&resolved.manifest).is_some() {
            self.indexes.revive_variant(remote, &resolved.manifest).await;
            self.catalog.note_use(remote, resolved.manifest.digest);
        }
        // A pull begins with containerd's request, which an agent passes on, and never with the stock snapshotter's.
        let begins_pull = client != Client::Stock;
        if begins_pull {
            self.indexes.note_pull(remote.id());
        }
        self.starts.note_manifest(remote.id(), &resolved.manifest, begins_pull.then_some(address));
        Ok(resolved)
    }

    /// Returns up to `count` tags that sort after `last`, and whether there are more.
    pub async fn tags(&self, remote: &Remote, last: Option<&str>, count: usize) -> Result<(Vec<String>, bool), Error> {
        Ok(self.tags.list(remote, last, count).await?)
    }

    pub async fn referrers(&self, remote: &Remote, query: Query<'_>) -> Result<Referrers, Error> {
        self.policy.check_manifest(remote.id(), query.subject).await?;
        if query.wants_index() {
            self.catalog.note_use(remote, query.subject);
        }
        Ok(self.indexes.referrers(remote, query).await?)
    }

    pub async fn blob(&self, remote: &Remote, digest: Digest, wanted: Wanted) -> Result<RepoBlob, Error> {
        self.policy.check_digest(digest)?;
        let blob = self.cache.find(remote, digest, wanted).await?;
        blob.copy_of().or(blob.made_from()).map_or(Ok(()), |layer| self.policy.check_digest(layer))?;
        Ok(blob)
    }

    /// A read of a layer shows that its image is being pulled, so this starts to index that image.
    pub fn index_what_is_pulled(&self, remote: &Remote, layer: Digest) {
        for image in self.starts.images_shown_by(remote.id(), &layer) {
            self.catalog.note_use(remote, image);
            let build = self.indexes.index_unasked(remote, image);
            tasks::start_job("the indexing of a pulled image", tasks::in_this_trace(build));
        }
    }

    /// Generates a manifest or a blob again if it is one of ours, and returns whether serving it is worth another try.
    pub async fn repair(&self, remote: &Remote, digest: Digest) -> Result<bool, Error> {
        Ok(self.indexes.repair(remote, digest).await?)
    }
}

#[cfg(test)]
mod tests;
