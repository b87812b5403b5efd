//! The front for pulls. It applies the operators' policy, hands each request to the service that can answer it, and
//! tells the catalog, the starts and learning what nodes are doing.

mod expiry;
mod offload;
mod pulls;
mod redirects;
mod traffic;

use std::{ops::Range, sync::Arc};

pub use self::{
    pulls::Pulls,
    redirects::{MountRead, Redirects},
    traffic::{CELLS, Readings, Traffic},
};
use crate::{
    cache::{self, Cache, RepoBlob, Wanted},
    catalog::Catalog,
    fault::{Classify, Fault},
    indexer::Indexer,
    indexes::{self, Indexes, Query, Referrers, Variants},
    learning::{Learning, Mount},
    manifests::{self, Manifests, Resolved, Tags},
    oci::{Digest, Reference, Referrer},
    policy::{self, Policy},
    soci,
    starts::{Guess, Node, Outcome, Starts, Tally},
    tasks,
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
    pub starts: Arc<Starts>,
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
            self.variants.revive(remote, &resolved.manifest).await;
            self.catalog.note_use(remote, resolved.manifest.digest);
        }
        self.pulls.served(remote.id(), &resolved.manifest);
        Ok(resolved)
    }

    pub async fn referrers(&self, remote: &Remote, query: Query<'_>) -> Result<Referrers, Error> {
        self.policy.check_manifest(remote.id(), query.subject).await?;
        if query.wants_index() {
            self.catalog.note_use(remote, query.subject);
        }
        if self.indexes.withholds_index(remote, query) {
            return Ok(Referrers::Complete(Vec::new()));
        }
        Ok(self.indexes.referrers(remote, query).await?)
    }

    /// Notes a snapshotter's last page of indexes, with which its start begins.
    pub fn note_answer(&self, remote: &Remote, node: Node, query: Query<'_>, listed: &[Referrer]) {
        let outcome = match listed.iter().any(|referrer| referrer.is_of_type(soci::INDEX_V1)) {
            true => Outcome::Lazy,
            false if self.policy.decisions().lazy_stopped => Outcome::Stopped,
            false if query.waited.is_zero() => Outcome::NoIndex,
            false => Outcome::GaveUp,
        };
        self.starts.answered(remote.id(), node, query.subject, outcome, query.waited_until_now());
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

    /// Notes a request for one range of a blob, or for all of it. If it is part of a start, its bytes are to be tallied.
    pub fn observe(
        &self,
        remote: &Remote,
        blob: &RepoBlob,
        range: Range<u64>,
        node: Node,
        client: Client,
    ) -> Option<Tally> {
        let (id, address, size) = (remote.id(), node.address, blob.size());
        let (layer, by_snapshotter) = (blob.copy_of().unwrap_or(blob.digest()), client != Client::Other);
        if blob.is_generated() || range.is_empty() {
            return (by_snapshotter && blob.is_generated()).then(|| self.starts.index_read(id, node));
        }
        let guess = || {
            let wanted = [layer, blob.digest()].into_iter().find_map(|own| self.pulls.wanted_by(id, address, own));
            wanted.map(|(image, is_sure)| Guess { image, is_sure, is_stopped: self.policy.decisions().lazy_stopped })
        };
        let (begins, mount) = match client {
            Client::Mount(mount) => (false, mount),
            _ => (traffic::begins_full_pull(&range, size), None),
        };
        if begins || (!matches!(client, Client::Mount(_)) && traffic::continues_full_pull(&range, size)) {
            let download = || self.starts.download((id, node), blob, by_snapshotter, begins.then(guess));
            return (!self.pulls.is_config(id, layer)).then(download);
        }
        if by_snapshotter {
            self.traffic.read_lazily(id, layer, size, &range);
            self.learning.observe(remote, layer, blob, mount, range.clone());
        }
        self.starts.mount_read((id, node), (&mount?, blob), &range, guess)
    }
}

/// Who asks for a blob.
#[derive(Clone, Copy, PartialEq)]
pub enum Client {
    /// The request came through a mount URL, whose label may be too old to name its mount.
    Mount(Option<Mount>),
    Snapshotter,
    Other,
}

#[cfg(test)]
mod tests;
