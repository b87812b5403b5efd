//! Keeps the other forms of a zTOC, each a generated blob of its own, and makes the one that the stock snapshotter takes.

use std::{io::Write, time::Duration};

use bytes::Bytes;
use flate2::{Compression, write::GzEncoder};
use futures_util::TryStreamExt;

use super::{Cache, Error, Priority, RepoBlob, blocking};
use crate::{
    base::{flight::Flights, lru::Lru},
    oci::{Digest, RegistryName},
    soci::BlobRef,
    store::Key,
};

/// A zTOC is sent with gzip only if a sample of this size, from its end, shrinks to a quarter. Windows that have not been
/// thinned do not, and would take a node longer to inflate than to receive.
const SAMPLE: u64 = 128 << 10;
const GZIPPED_HELD_FOR: Duration = Duration::from_secs(30);

/// The name is a part of the record's key. Its number must be raised when the form's bytes change.
#[derive(Clone, Copy, strum::Display)]
pub enum Form {
    #[strum(serialize = "outline1")]
    Outline,
    /// The list of thinned checkpoints, which only a pass over the layer can make.
    #[strum(serialize = "thinned1")]
    Thinned,
    /// The list of checkpoints as the zTOC has them.
    #[strum(serialize = "windows1")]
    Windows,
    #[strum(serialize = "gzip1")]
    Gzip,
}

pub struct Gzipped {
    known: Lru<(RegistryName, Digest), Option<BlobRef>>,
    making: Flights<(RegistryName, Digest), Option<BlobRef>>,
}

impl Default for Gzipped {
    fn default() -> Self {
        Self { known: Lru::new(10_000).time_to_live(GZIPPED_HELD_FOR), making: Flights::default() }
    }
}

impl Cache {
    /// Returns `None` if the form has not been made, or has been lost.
    pub async fn form(&self, registry: &RegistryName, ztoc: Digest, form: Form) -> Result<Option<BlobRef>, Error> {
        let key = Key::Form(registry.clone(), ztoc, form.to_string());
        let Some(blob) = self.store.get_json_unless_damaged::<BlobRef>(&key).await? else { return Ok(None) };
        Ok(self.store.has_object(&Key::Generated(registry.clone(), blob.digest), blob.size).await?.then_some(blob))
    }

    pub async fn keep_form(
        &self,
        registry: &RegistryName,
        ztoc: Digest,
        form: Form,
        bytes: Bytes,
    ) -> Result<BlobRef, Error> {
        let (blob, bytes) = blocking(move || (BlobRef::of(&bytes), bytes)).await?;
        let object = Key::Generated(registry.clone(), blob.digest);
        self.store.put_object(&object, vec![bytes]).await?;
        // Without the bucket's copy, another replica only makes the form again.
        let _ = self.store.copy_to_bucket(&object).await;
        let record = Key::Form(registry.clone(), ztoc, form.to_string());
        self.store.put_best_effort(&record, crate::store::json(&blob)).await;
        Ok(blob)
    }
}

impl RepoBlob {
    /// Returns this generated blob as gzip, if that makes it much smaller. The first call makes that form.
    pub async fn gzipped(&self) -> Option<Self> {
        let (Gzipped { known, making }, name) = (&self.cache.gzipped, (self.blob.id.upstream.clone(), self.digest()));
        let form = match known.get(&name) {
            Some(form) => form,
            None if self.size() < 2 * SAMPLE => None,
            None => {
                let (this, known) = (self.clone(), known.clone());
                let make = making.join(name.clone(), async move {
                    let form = Box::pin(this.find_or_make_gzip()).await.ok()?;
                    known.get_with(name, || form)
                });
                make.await
            }
        };
        self.sibling(form?).await.ok()
    }

    async fn find_or_make_gzip(&self) -> Result<Option<BlobRef>, Error> {
        let (cache, registry) = (&self.cache, self.remote.registry());
        if let Some(form) = cache.form(registry, self.digest(), Form::Gzip).await? {
            // A damaged form would fail every node's pull, so it is read whole, once for each time that it is looked up.
            match self.sibling(form).await?.read_all().await {
                Ok(_) => return Ok(Some(form)),
                Err(_) => cache.drop_damaged(&self.remote, form.digest).await?,
            }
        }
        let compress = async |from: u64| {
            let pieces = self.clone().read(from..self.size(), Priority::Background).into_stream();
            let write = |mut encoder: GzEncoder<Vec<u8>>, piece: Bytes| {
                blocking(move || encoder.write_all(&piece).map(|()| encoder).expect("memory takes any write"))
            };
            let encoder = pieces.try_fold(GzEncoder::new(Vec::new(), Compression::new(4)), write).await?;
            Ok::<_, Error>(encoder.finish().expect("memory takes any write"))
        };
        if compress(self.size() - SAMPLE).await?.len() as u64 > SAMPLE / 4 {
            return Ok(None);
        }
        cache.keep_form(registry, self.digest(), Form::Gzip, compress(0).await?.into()).await.map(Some)
    }
}
