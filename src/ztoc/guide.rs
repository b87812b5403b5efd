//! Makes a layer's guide, which is what an agent takes in the place of its zTOC: an outline, and a list of windows.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;

use super::{Error, Indexer};
use crate::{
    base::{flight::Flights, lru::Lru, tasks::unblock},
    cache::Form,
    oci::{Digest, RepositoryId},
    soci::{BlobRef, IndexedLayer},
    upstream::Remote,
};

/// After this time the store is asked again whether it still has a guide.
const HELD_FOR: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Guide {
    pub outline: BlobRef,
    pub windows: Option<BlobRef>,
}

pub struct Guides {
    /// The digest is the zTOC's.
    known: Lru<(RepositoryId, Digest), Guide>,
    making: Flights<(RepositoryId, Digest), Result<Guide, Error>>,
}

impl Default for Guides {
    fn default() -> Self {
        Self { known: Lru::new(10_000).time_to_live(HELD_FOR), making: Flights::default() }
    }
}

impl Indexer {
    /// Returns the guide for a layer of a plain index, whose blobs the repository then holds.
    pub async fn guide(self: &Arc<Self>, remote: &Remote, layer: &IndexedLayer) -> Result<Guide, Error> {
        let name = (remote.id().clone(), layer.ztoc);
        if let Some(guide) = self.guides.known.get(&name) {
            return Ok(guide);
        }
        let (this, remote, own) = (self.clone(), remote.clone(), layer.clone());
        let make = self.guides.making.join(name.clone(), async move {
            let guide = this.find_or_make_guide(&remote, (own.ztoc, own.ztoc_size), own.spans()).await?;
            let link = async |BlobRef { digest, size }| match this.cache.generated_link(&remote, digest).await {
                Some(_) => Ok(()),
                None => this.cache.link_generated(&remote, digest, size).await,
            };
            try_join_all(guide.windows.into_iter().chain([guide.outline]).map(link)).await?;
            this.guides.known.insert(name, guide);
            Ok(guide)
        });
        make.await
    }

    /// `spans` is the uncorrected zTOC, under which the windows are kept.
    pub(super) async fn find_or_make_guide(
        &self,
        remote: &Remote,
        (ztoc, size): (Digest, u64),
        spans: Digest,
    ) -> Result<Guide, Error> {
        let (cache, registry) = (&self.cache, remote.registry());
        let windows = async {
            match cache.form(registry, spans, Form::Thinned).await? {
                None => cache.form(registry, spans, Form::Windows).await,
                thinned => Ok(thinned),
            }
        };
        let (outline, windows) = tokio::try_join!(cache.form(registry, ztoc, Form::Outline), windows)?;
        let (outline, windows) = match outline.zip(windows) {
            Some(both) => both,
            None => {
                let _turn = self.decoded.acquire().await;
                let decoded = self.decode(registry, ztoc, size).await?;
                let split =
                    move || (if windows.is_none() { decoded.windows() } else { Bytes::new() }, decoded.into_outline());
                let (list, outline) = unblock(split).await;
                let outline = cache.keep_form(registry, ztoc, Form::Outline, outline.map_err(Error::Unindexable)?);
                match windows {
                    Some(windows) => (outline.await?, windows),
                    None => tokio::try_join!(outline, cache.keep_form(registry, spans, Form::Windows, list))?,
                }
            }
        };
        Ok(Guide { outline, windows: (windows.size > 0).then_some(windows) })
    }
}
