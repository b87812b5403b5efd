//! Builds a zTOC whose spans are cut to a profile, from the layer's uniform zTOC and the spans that change.

use std::{ops::Range, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Error, Indexer, Verdict, layer::build, progress::Tracker, queue::BuildTurn};
use crate::{
    base::tasks,
    cache::{Form, Priority, RepoBlob, Wanted},
    oci::{Digest, Hasher},
    soci::{Builder, Cuts, Encoded, Refinement, Unindexable, Ztoc},
    store,
    upstream::Remote,
};

/// The most spans that are worked on at once. Each holds about 10 MiB.
const MOST_AT_ONCE: usize = 8;

impl Indexer {
    /// The uniform zTOC must have been built.
    pub(super) async fn refine(
        &self,
        remote: &Remote,
        digest: Digest,
        layer: &RepoBlob,
        cuts: Cuts,
        (mut turn, progress): (BuildTurn, &Tracker),
    ) -> Result<Result<Ztoc, Unindexable>, Error> {
        let Some(Verdict::Indexed(uniform)) = self.stored_verdict(remote, digest, &cuts.span_size.into()).await? else {
            return Err(store::Error::Damaged.into());
        };
        let registry = remote.registry();
        let thinned = match self.cache.form(registry, uniform.ztoc, Form::Thinned).await? {
            _ if !cuts.is_thin => Bytes::new(),
            Some(list) => self.read_generated(registry, list).await?,
            None => {
                let pass = Box::pin(build(layer.clone(), Builder::new(cuts.span_size, 1), turn, progress));
                let list = pass.await?.map_err(Error::Unindexable)?.windows;
                self.cache.keep_form(registry, uniform.ztoc, Form::Thinned, list.clone()).await?;
                turn = self.queue.turn(digest, layer.size()).await;
                list
            }
        };
        let layer = match uniform.copy {
            Some(copy) => &layer.copy(copy, Wanted::Size).await?,
            None => layer,
        };
        let stored = self.decode(registry, uniform.ztoc, uniform.ztoc_size).await?;
        let (entries, at_once) = (stored.entries.len(), (turn.cores() + 1).min(MOST_AT_ONCE));
        let refinement = in_background(move || Refinement::new(stored, &thinned, cuts)).await?;
        let refinement = Arc::new(refinement.ok_or(store::Error::Damaged)?);

        let split = stream::iter(refinement.to_split()).map(|(span, range)| {
            let (refinement, layer) = (refinement.clone(), layer.clone());
            async move {
                let pieces: Vec<Bytes> = layer.read(range, Priority::Background).into_stream().try_collect().await?;
                in_background(move || refinement.split(span, pieces.concat().into())).await
            }
        });
        let added = split.buffered(at_once).try_concat().await?;
        let hashed = stream::iter(refinement.spans(added)).map(|span| {
            let layer = layer.clone();
            async move {
                let digest = match span.digest {
                    Some(known) => known,
                    None => hash(layer, span.compressed.clone()).await?,
                };
                Ok::<_, Error>((span, digest))
            }
        });
        let spans = hashed.buffered(at_once).try_collect().await?;
        let refinement = Arc::into_inner(refinement).ok_or(Error::Thread)?;
        Ok(in_background(move || refinement.finish(spans)).await?.map(|(encoded, layout)| {
            let Encoded { pieces, digest, size, uses_xattrs } = encoded;
            Ztoc {
                pieces,
                digest,
                size,
                diff_id: uniform.diff_id,
                uses_xattrs,
                entries,
                layout,
                windows: Bytes::new(),
                copy: uniform.copy,
            }
        }))
    }
}

async fn hash(layer: RepoBlob, range: Range<u64>) -> Result<Digest, Error> {
    let (mut reader, mut hasher) = (layer.read(range, Priority::Background), Hasher::sha256());
    while let Some(piece) = reader.next().await? {
        let update = move || {
            hasher.update(&piece);
            hasher
        };
        hasher = in_background(update).await?;
    }
    Ok(hasher.finish())
}

pub(super) async fn in_background<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tasks::in_background(work).await.ok_or(Error::Thread)
}
