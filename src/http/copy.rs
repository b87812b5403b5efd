//! Finds the gzip copy that a mount URL leads to.
//!
//! The snapshotter gives up on an answer's headers after 3 s, and on the read after eight such tries. But it waits five
//! minutes for a body. So while a lost copy is being made again, its answers begin at once and their bodies follow.

use std::{ops::Range, sync::LazyLock, time::Duration};

use futures_util::future::BoxFuture;
use tokio::time::timeout;
use tracing::warn;

use super::{Pull, error::Refusal};
use crate::{
    cache::{RepoBlob, Wanted},
    indexer,
    learning::Mount,
    registry::Registry,
    telemetry::Throttle,
};

/// The parameter that leads a mount URL to the copy of recipe 1. Its value is the copy's size, or 0 if that was unknown.
pub const SIZE: &str = "gzip1";
/// An answer waits this long for its copy, and as long again for its first piece.
pub const PATIENCE: Duration = Duration::from_secs(1);

pub enum Found {
    Copy(RepoBlob),
    /// No record of the copy is left. It has the size that the URL states.
    Coming(u64, BoxFuture<'static, Result<RepoBlob, indexer::Error>>),
    /// No copy is known, and none is needed: every copy begins with the same bytes. A snapshotter that pulls in full
    /// asks for those too.
    Beginning,
}

/// `range` is the one range that is asked for, if there is one.
pub async fn find(
    registry: &Registry,
    pull: &Pull,
    layer: RepoBlob,
    range: Option<Range<u64>>,
) -> Result<Found, Refusal> {
    static COMPLAINTS: LazyLock<Throttle> = LazyLock::new(Throttle::default);
    let (remote, object) = (&pull.pass.remote, &pull.route.object);
    let stated = pull.route.parameter(SIZE).and_then(|size| size.parse::<u64>().ok());
    let stated = stated.ok_or_else(|| Refusal::invalid_parameter(SIZE))?;
    if range.as_ref().is_some_and(|range| range.end == layer.size()) && stated > layer.size() && COMPLAINTS.allows() {
        warn!(
            repository = %remote, layer = %layer.digest(), node = %pull.peer.address,
            "a node's read of a gzip copy ends at the zstd layer's size, as after a pull with nerdctl: turn lazy_zstd off for it"
        );
    }
    if let Ok(known) = timeout(PATIENCE, layer.known_copy(Wanted::From(0))).await {
        match known.map_err(|error| Refusal::failed(&error, object))? {
            Some(copy) => {
                registry.policy.check_digest(copy.digest()).map_err(|error| Refusal::failed(&error, object))?;
                return Ok(Found::Copy(copy));
            }
            None if !layer.is_zstd().await.unwrap_or(true) => {
                return Err(Refusal::failed(&indexer::Error::NoCopy, object));
            }
            None => {}
        }
    }
    if range == Some(Mount::FIRST_RANGE) {
        return Ok(Found::Beginning);
    }
    let coming = Box::pin(registry.indexer.clone().copy_for_mount(remote.clone(), layer));
    match stated {
        0 => coming.await.map(Found::Copy).map_err(|error| Refusal::failed(&error, object)),
        size => Ok(Found::Coming(size, coming)),
    }
}
