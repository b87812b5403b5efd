//! Reads and stores the zTOCs that are made from other zTOCs, without a pass over their layer.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Built, Error, Indexer};
use crate::{
    base::tasks::unblock,
    oci::{Digest, RegistryName},
    soci::{self, BlobRef, Encoded, IndexedLayer, StoredZtoc, tar::Entry},
    store::{self, Key},
};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DerivedZtoc {
    pub digest: Digest,
    pub size: u64,
    pub uses_xattrs: bool,
}

impl Indexer {
    /// Gives the layer the spans of the zTOC `spans`, which has this `size`. A corrected table of files is kept.
    pub async fn use_spans(
        self: &Arc<Self>,
        registry: &RegistryName,
        layer: &mut IndexedLayer,
        (spans, size): (Digest, u64),
    ) -> Result<(), Error> {
        if layer.spans_from.is_none() {
            (layer.ztoc, layer.ztoc_size) = (spans, size);
        } else if layer.spans() != spans {
            let name = format!("joined-{}", blake3::hash(&store::json(&[layer.ztoc, spans])));
            let key = Key::verdict(registry, layer.layer.digest, soci::REVISION, &name);
            let (this, registry, own, files) =
                (self.clone(), registry.clone(), key.clone(), (layer.ztoc, layer.ztoc_size));
            let joined =
                self.joins.join(key, async move { this.join(&registry, &own, files, (spans, size)).await }).await?;
            (layer.ztoc, layer.ztoc_size, layer.spans_from) = (joined.digest, joined.size, Some(spans));
        }
        Ok(())
    }

    /// Makes the zTOC that has the files of one zTOC and the spans of another.
    async fn join(
        &self,
        registry: &RegistryName,
        key: &Key,
        files: (Digest, u64),
        spans: (Digest, u64),
    ) -> Result<DerivedZtoc, Error> {
        if let Some(joined) = self.store.get_json_or_miss(key).await
            && self.holds(registry, &joined).await?
        {
            return Ok(joined);
        }
        let _turn = self.decoded.acquire().await;
        let entries = self.decode(registry, files.0, files.1).await?.entries;
        let mut ztoc = self.decode(registry, spans.0, spans.1).await?;
        ztoc.entries = entries;
        let joined = self.keep(registry, unblock(|| ztoc.encode()).await.map_err(Error::Unindexable)?).await?;
        self.store.put_best_effort(key, store::json(&joined)).await;
        Ok(joined)
    }

    /// Reads the table of files from a zTOC.
    pub async fn entries(&self, registry: &RegistryName, built: &Built) -> Result<Vec<Entry>, Error> {
        let _turn = self.decoded.acquire().await;
        Ok(self.decode(registry, built.ztoc, built.ztoc_size).await?.entries)
    }

    pub(super) async fn decode(&self, registry: &RegistryName, digest: Digest, size: u64) -> Result<StoredZtoc, Error> {
        let bytes = self.read_generated(registry, BlobRef { digest, size }).await?;
        Ok(unblock(move || StoredZtoc::decode(&bytes)).await.ok_or(store::Error::Damaged)?)
    }

    /// Reads a generated blob from the store. A damaged one is removed, so that it is made again.
    pub(super) async fn read_generated(&self, registry: &RegistryName, blob: BlobRef) -> Result<Bytes, Error> {
        let key = Key::Generated(registry.clone(), blob.digest);
        let bytes = self.store.read_object(&key, 0..blob.size).await;
        if let Err(error @ store::Error::Bucket(_)) = bytes {
            return Err(error.into());
        }
        match unblock(move || bytes.ok().filter(|bytes| blob.digest.matches(bytes))).await {
            Some(bytes) => Ok(bytes),
            None => Err(self.store.drop_damaged(&key, blob.digest).await.err().unwrap_or(store::Error::Damaged).into()),
        }
    }

    pub(super) async fn keep(&self, registry: &RegistryName, ztoc: Encoded) -> Result<DerivedZtoc, Error> {
        let Encoded { pieces, digest, size, uses_xattrs } = ztoc;
        self.store.put_object(&Key::Generated(registry.clone(), digest), pieces).await?;
        Ok(DerivedZtoc { digest, size, uses_xattrs })
    }

    pub(super) async fn holds(&self, registry: &RegistryName, ztoc: &DerivedZtoc) -> Result<bool, Error> {
        Ok(self.store.has_object(&Key::Generated(registry.clone(), ztoc.digest), ztoc.size).await?)
    }
}
