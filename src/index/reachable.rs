//! Finds every digest that a node may ask for after it has pulled some manifests: the platforms' manifests, configs,
//! layers, gzip copies, SOCI indexes and zTOCs. It reads only what is stored, and never asks an upstream.

use std::collections::HashSet;

use super::Announcements;
use crate::{
    oci::{Digest, RepositoryId},
    soci, store,
};

/// A node is likely to be still starting only the last few images that it has pulled.
const LATEST: usize = 16;

pub struct Reachable {
    pub digests: HashSet<Digest>,
    /// If this is set, the store failed and some digests may be missing.
    pub failure: Option<store::Error>,
}

impl Reachable {
    pub fn if_complete(self) -> Result<HashSet<Digest>, store::Error> {
        self.failure.map_or(Ok(self.digests), Err)
    }
}

impl Announcements {
    pub async fn reachable(&self, repository: &RepositoryId, mut manifests: Vec<Digest>) -> Reachable {
        let (mut digests, mut seen, mut failure) = (HashSet::new(), HashSet::new(), None);
        let mut note =
            |error| failure = Some(error).filter(|error| !matches!(error, store::Error::Damaged)).or(failure.take());
        while let Some(digest) = manifests.pop() {
            let manifest = if seen.insert(digest) { self.manifests.stored(repository, digest).await } else { Ok(None) };
            let Ok(Some(manifest)) = manifest.map_err(&mut note) else { continue };
            manifests.extend(manifest.child_digests());
            let Some(image) = manifest.image() else { continue };
            digests.extend(image.blobs().map(|blob| blob.digest));
            digests.extend(image.layers.iter().flat_map(soci::companions_of));
            manifests.extend(soci::index_named_by(&image));
            if image.is_runnable() {
                let history = self.whole_history(repository, digest).await.map_err(&mut note).unwrap_or_default();
                manifests.extend(history.iter().filter_map(|announced| announced.referrer.digest()));
            }
        }
        digests.extend(seen);
        Reachable { digests, failure }
    }

    /// Like [`Announcements::reachable`], but it also sees an index that another replica has just announced for one of
    /// the last manifests.
    pub async fn reachable_now(&self, repository: &RepositoryId, manifests: Vec<Digest>) -> Reachable {
        manifests.iter().rev().take(LATEST).for_each(|&image| self.reread(repository, image));
        self.reachable(repository, manifests).await
    }
}
