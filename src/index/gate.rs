//! Keeps every index that we have not checked from snapshotters.
//!
//! A node shares layers between images by diff ID, and a lazy mount checks none. An image that brings its own index
//! could thus plant files in every other image on the node. A v2 image names its index in its manifest, which the
//! snapshotter always fetches from us, so that request is answered only once the index has passed its audit. After a
//! refusal, containerd pulls the image in full.

use std::sync::Arc;

use tracing::warn;

use super::{Announcements, Error, Repair};
use crate::{
    base::{
        fault::{Classify, Fault},
        flight::Flights,
    },
    cache::{Cache, Wanted},
    catalog::Catalog,
    config::Rules,
    manifests::Manifests,
    oci::{Digest, Image, Manifest, RepositoryId},
    soci,
    store::{self, Key, Store},
    upstream::Remote,
    ztoc::{AMBIGUOUS, Indexer},
};

const UNCHECKED: &str = "it is an index that the proxy has neither made nor checked";

/// What is stored of an audit: the reason why the image's index must not be used, if there is one.
type Finding = Option<String>;

pub struct Gate {
    pub announcements: Arc<Announcements>,
    pub cache: Arc<Cache>,
    pub catalog: Arc<Catalog>,
    pub indexer: Arc<Indexer>,
    pub manifests: Arc<Manifests>,
    pub repair: Arc<Repair>,
    pub rules: Rules,
    pub store: Arc<Store>,
    pub audits: Flights<(RepositoryId, Digest), Result<Finding, Error>>,
}

/// The finding about a v2 image, or the note that a v2 index has passed with some image.
fn key(repository: &RepositoryId, manifest: Digest) -> Key {
    let name = format!("fit{}-audit-{}", soci::FIT_REVISION, blake3::hash(repository.name.as_str().as_bytes()));
    Key::verdict(&repository.registry, manifest, soci::REVISION, &name)
}

/// Records that a v2 image may be mounted with its index.
pub(super) async fn let_pass(store: &Store, repository: &RepositoryId, pair: [Digest; 2]) -> Result<(), store::Error> {
    let [image, index] = pair.map(|manifest| key(repository, manifest));
    tokio::try_join!(store.put_json(&image, &Finding::None), store.put_json(&index, &Finding::None)).map(drop)
}

impl Gate {
    /// Returns once a snapshotter may have this manifest. For a v2 image, that can take as long as indexing it.
    pub async fn admit(self: Arc<Self>, remote: Remote, manifest: Manifest) -> Result<(), Error> {
        if self.rules.of(remote.id()).trust_indexes {
            return Ok(());
        }
        let finding = match manifest.image() {
            _ if manifest.is_ambiguous() => Some(AMBIGUOUS.into()),
            // A list is no index, and its own annotations could name one only to a pull that fails.
            None if manifest.fields().contains_key("manifests") => None,
            None => Some("the proxy cannot read it".into()),
            Some(index) if soci::is_index(&index) => {
                (!self.is_checked(remote.id(), &manifest).await?).then(|| UNCHECKED.into())
            }
            Some(image) => match image.annotations.get(soci::INDEX_ANNOTATION).filter(|named| !named.is_empty()) {
                Some(named) => match named.parse() {
                    Ok(index) => self.audited(remote, manifest, index).await?,
                    Err(_) => Some("it names its index by a malformed digest".into()),
                },
                None => None,
            },
        };
        finding.map_or(Ok(()), |reason| Err(Error::Withheld(reason)))
    }

    /// Says why snapshotters do not get this v2 image's index. It starts no audit.
    pub async fn finding(&self, repository: &RepositoryId, image: Digest) -> Finding {
        let stored = self.store.get_json_or_miss(&key(repository, image)).await;
        stored.flatten().filter(|_| !self.rules.of(repository).trust_indexes)
    }

    /// Whether the index has passed an audit, or is one that we announced.
    async fn is_checked(&self, repository: &RepositoryId, manifest: &Manifest) -> Result<bool, Error> {
        let Some(image) = manifest.subject() else {
            return Ok(self.store.get_unless_damaged(&key(repository, manifest.digest)).await?.is_some());
        };
        for is_last_try in [false, true] {
            let history = self.announcements.whole_history(repository, image).await?;
            if history.iter().any(|known| known.is_ours() && known.referrer.digest() == Some(manifest.digest)) {
                return Ok(true);
            }
            if !is_last_try {
                self.announcements.reread(repository, image);
            }
        }
        Ok(false)
    }

    async fn audited(self: Arc<Self>, remote: Remote, image: Manifest, index: Digest) -> Result<Finding, Error> {
        let (id, digest) = (remote.id().clone(), image.digest);
        self.catalog.note_use(&remote, digest);
        let [of_image, of_index] = [digest, index].map(|manifest| key(&id, manifest));
        let stored = self.store.get_json_unless_damaged::<Finding>(&of_image);
        match tokio::try_join!(stored, self.store.get_unless_damaged(&of_index))? {
            (Some(Some(reason)), _) => return Ok(Some(reason)),
            (Some(None), Some(_)) => return Ok(None),
            _ => {}
        }
        let this = self.clone();
        let audit = self.audits.join((id, digest), async move { Box::pin(this.audit(&remote, &image, index)).await });
        self.indexer.hurrying(&[digest], audit).await
    }

    async fn audit(&self, remote: &Remote, image: &Manifest, index: Digest) -> Result<Finding, Error> {
        if self.manifests.stored(remote.id(), index).await?.is_none() {
            self.repair.repair(remote, index).await?;
        }
        let index = self.manifests.get(remote, index).await?;
        let finding = match index.image().filter(|parsed| soci::is_index(parsed) && !index.is_ambiguous()) {
            Some(parsed) => {
                self.repair_if_ours(remote, image, &parsed).await?;
                self.indexer.audit(remote, image, &parsed).await?
            }
            None => Some("the manifest that it names is not an index".into()),
        };
        match &finding {
            None => let_pass(&self.store, remote.id(), [image.digest, index.digest]).await?,
            Some(reason) => {
                warn!(repository = %remote, manifest = %image.digest, "nodes do not get the image's own index: {reason}");
                self.store.put_best_effort(&key(remote.id(), image.digest), store::json(&finding)).await;
            }
        }
        Ok(finding)
    }

    /// Of a variant that was not used for a long time, retention has left only the manifests.
    async fn repair_if_ours(&self, remote: &Remote, image: &Manifest, index: &Image) -> Result<(), Error> {
        for entry in index.layers.iter().filter(|_| soci::source_of(image).is_some()) {
            let found = self.cache.find(remote, entry.digest, Wanted::Size).await;
            if found.is_err_and(|error| error.fault() == Fault::NotFound) {
                return self.repair.repair(remote, entry.digest).await.map(drop);
            }
        }
        Ok(())
    }
}
