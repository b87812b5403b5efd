//! Has containerd take a layer's blob and unpack it, as in its own pulls. containerd checks the blob's digest, and works out
//! its diff ID.

use std::{ops::Range, path::Path, sync::Arc};

use futures_util::{StreamExt, stream};
use tonic::Code;

use super::{
    overlay,
    sources::{Provenance, RangeWanted, SourceOrder, Sources},
};
use crate::{
    base::tasks::start_job,
    node::{
        Error,
        containerd::{Runtime, inventory::SOURCE_LABEL, messages::BlobName},
    },
    oci::{Descriptor, Digest},
    soci::Intent,
};

/// A download fetches this many ranges of this size at once.
const RANGES_AT_ONCE: usize = 4;
const RANGE: u64 = 8 << 20;

/// A layer's blob on its way into containerd.
#[derive(Clone)]
pub struct Unpacking {
    pub sources: Arc<Sources>,
    pub namespace: String,
    pub from: Provenance,
    pub blob: Descriptor,
    /// The number of the layer's snapshot.
    pub snapshot: u64,
    /// Whether no container waits for the layer.
    pub is_background: bool,
}

impl Unpacking {
    /// The name of the write and of its lease. It is the same for the next agent, which goes on with the write.
    fn name(&self) -> String {
        format!("soci-proxy-{}-{}", self.snapshot, &self.blob.digest.to_string()[7..23])
    }

    async fn containerd(&self) -> Result<Runtime, Error> {
        Ok(Runtime::connect(&self.sources.settings.containerd).await?.in_namespace(&self.namespace))
    }

    /// Before each range this calls `pace` with the number of bytes that containerd has.
    pub async fn download<F>(&self, round: u32, route: SourceOrder, pace: impl Fn(u64) -> F) -> Result<(), Error>
    where
        F: Future<Output = Result<(), Error>>,
    {
        let containerd = self.containerd().await?.with_lease(&self.name()).await?;
        let Some(mut writer) = containerd.write_blob(&self.name(), &self.blob).await? else { return Ok(()) };
        let (size, shared) = (self.blob.size, Arc::new(self.clone()));
        let fetch = |range: Range<u64>| {
            let this = shared.clone();
            start_job("the download of a range", async move {
                let (from, blob, intent) = (
                    &this.from,
                    this.blob.digest,
                    this.is_background.then_some(Intent::Background { may_redirect: true }),
                );
                this.sources.fetch(&RangeWanted { from, blob, size, range, digest: None, intent, route, round }).await
            })
        };
        let starts = (writer.offset..size).step_by(RANGE as usize);
        let mut ranges =
            stream::iter(starts).map(|start| fetch(start..size.min(start + RANGE))).buffered(RANGES_AT_ONCE);
        while writer.offset < size {
            pace(writer.offset).await?;
            writer
                .write(ranges.next().await.and_then(|fetched| fetched.ok()?).ok_or("a download has ended early")??)
                .await?;
        }
        let committed = writer.commit().await;
        if committed.as_ref().is_err_and(is_mismatch) {
            containerd.abort_write(&self.name()).await?;
        }
        committed
    }

    /// Unpacks the blob into a folder that [`overlay::make_upper`] has made, and returns whether it has this diff ID.
    pub async fn apply(&self, folder: &Path, lowers: &[std::path::PathBuf], diff_id: Digest) -> Result<bool, Error> {
        let (containerd, Descriptor { media_type, digest, size, .. }) = (self.containerd().await?, self.blob.clone());
        let blob = BlobName { media_type, digest: digest.to_string(), size };
        // containerd's own pulls leave the port out of this label.
        let host = self.from.registry.as_str().split(':').next().unwrap_or_default();
        let source = (format!("{SOURCE_LABEL}{host}"), self.from.repository.to_string());
        let found = containerd.apply(blob, overlay::mount(Some(folder), lowers, Vec::new()), [source].into()).await?;
        Ok(found == diff_id.to_string())
    }

    /// Leaves the blob to the image, which keeps it unless containerd is set to discard unpacked layers.
    pub async fn release(&self) {
        if let Ok(containerd) = self.containerd().await {
            let _ = containerd.end_lease(&self.name(), false).await;
        }
    }
}

/// Whether a whole blob has not matched its digest.
pub fn is_mismatch(error: &Error) -> bool {
    matches!(error, Error::Call { code: Code::FailedPrecondition, .. })
}
