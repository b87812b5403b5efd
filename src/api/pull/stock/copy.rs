//! Finds the gzip copy that a mount URL leads to.
//!
//! The snapshotter gives up on an answer's headers after 3 s, and on the read after eight such tries. But it waits five
//! minutes for a body. So while a lost copy is being made again, its answers begin at once and their bodies follow.

use std::{
    fmt::Display,
    ops::ControlFlow::{self, Break, Continue},
    sync::LazyLock,
};

use axum::response::Response;
use bytes::Bytes;
use futures_util::FutureExt;
use tokio::time::timeout;
use tracing::warn;

use super::Stock;
use crate::{
    api::{
        pull::{
            Pull,
            blob::{self, BlobRead, COPY_PATIENCE},
        },
        refusal::Refusal,
    },
    cache::{self, RepoBlob, Wanted},
    soci::GZIP_HEADER,
    starts::Mount,
    telemetry::Throttle,
    ztoc,
};

impl Stock {
    /// Returns the copy, or else the whole answer. `stated` is the copy's size according to the URL.
    pub(super) async fn find_copy(
        &self,
        read: &BlobRead<'_>,
        stated: u64,
    ) -> Result<ControlFlow<Response, RepoBlob>, Refusal> {
        static COMPLAINTS: LazyLock<Throttle> = LazyLock::new(Throttle::default);
        let (Pull { peer, pass, .. }, layer, range) = (read.pull, read.find(Some(0)).await?, read.ranges.only());
        if range.as_ref().is_some_and(|range| range.end == layer.size()) && stated > layer.size() && COMPLAINTS.allows()
        {
            warn!(
                repository = %pass.remote, layer = %layer.digest(), node = %peer.address,
                "a node's read of a gzip copy ends at the zstd layer's size, as after a pull with nerdctl: turn lazy_zstd off for it"
            );
        }
        if let Ok(known) = timeout(COPY_PATIENCE, layer.known_copy(Wanted::From(0))).await {
            match known.map_err(|error| read.failed(&error))? {
                Some(copy) => {
                    self.policy.check_digest(copy.digest()).map_err(|error| read.failed(&error))?;
                    return Ok(Continue(copy));
                }
                None if !layer.is_zstd().await.unwrap_or(true) => return Err(read.failed(&ztoc::Error::NoCopy)),
                None => {}
            }
        }
        // No copy is needed for these bytes. A snapshotter that pulls in full asks for them too.
        if range == Some(Mount::FIRST_RANGE) {
            return Ok(Break(beginning("*")));
        }
        let coming = Box::pin(self.indexer.clone().copy_for_mount(pass.remote.clone(), layer));
        if stated == 0 {
            return coming.await.map(Continue).map_err(|error| read.failed(&error));
        }
        if read.is_head() {
            return Ok(Break(blob::headers(stated, None)));
        }
        let range = range.filter(|range| range.end <= stated).ok_or_else(Refusal::late)?;
        let coming = coming.map(move |copy| match copy {
            Ok(copy) if copy.size() == stated => Ok(copy),
            Err(ztoc::Error::Cache(error)) => Err(error),
            _ => Err(cache::Error::WrongCopy),
        });
        Ok(Break(read.send_later(coming, range, stated)))
    }
}

/// Answers a request for the first two bytes of a gzip copy, which are the same for every copy.
pub fn beginning(size: impl Display) -> Response {
    let mut response = blob::headers(Mount::FIRST_RANGE.end, None);
    blob::set_range(&mut response, &Mount::FIRST_RANGE, size);
    *response.body_mut() = Bytes::from_static(&GZIP_HEADER[..Mount::FIRST_RANGE.end as usize]).into();
    response
}
