//! Finds the gzip copy of a zstd layer, and makes it again when it has been lost.
//!
//! A copy is cached like any blob, under its own digest. No registry has it, so its source is its layer.

use std::{
    num::NonZero,
    ops::ControlFlow,
    sync::{Arc, atomic::Ordering::Relaxed},
    thread,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use tokio::{sync::mpsc, time::sleep};
use tracing::warn;

use super::{Cache, Error, Priority, RepoBlob, Wanted, blocking, chunk::chunk_at, disk::ChunkFile};
use crate::{
    base::tasks,
    oci::{Digest, RegistryName},
    soci::{self, Copier, GzipCopy},
    store::Key,
    telemetry::metrics::METRICS,
};

/// The most copies that are made again at once. Each holds its zstd window, of up to 128 MiB.
pub const AT_ONCE: usize = 3;
const PIECES_QUEUED: usize = 4;
/// If a layer's first bytes take longer than this to arrive, the store is asked whether it has a copy.
const MAGIC_WAIT: Duration = Duration::from_millis(300);

impl Cache {
    /// Returns the copy that has been made of a layer, by any replica.
    pub async fn recorded_copy(&self, upstream: &RegistryName, layer: Digest) -> Option<GzipCopy> {
        self.store.get_json_or_miss(&Key::gzip_copy(upstream, layer)).await
    }
}

impl RepoBlob {
    /// Tells from the blob's first bytes whether it is compressed with zstd, as containerd does.
    pub async fn is_zstd(&self) -> Result<bool, Error> {
        if let Some(&known) = self.blob.is_zstd.get() {
            return Ok(known);
        }
        // The first bytes of an unsealed blob may be wrong, so what they show is not kept.
        let is_sealed = self.blob.seal.is_set();
        let head =
            self.clone().read(0..self.size().min(4), Priority::Client).into_stream().map_ok(Vec::from).try_concat();
        // A layer that has a copy may have left every tier, and its upstream may be down.
        let is_zstd = tokio::select! {
            head = Box::pin(head) => match head {
                Ok(head) => soci::has_zstd_magic(&head),
                Err(error) => self.recorded_copy().await.map(|_| true).ok_or(error)?,
            },
            Some(_) = sleep(MAGIC_WAIT).then(|()| Box::pin(self.recorded_copy())) => true,
        };
        if is_sealed || self.blob.gzip_copy.get().is_some() {
            let _ = self.blob.is_zstd.set(is_zstd);
        }
        Ok(is_zstd)
    }

    async fn recorded_copy(&self) -> Option<GzipCopy> {
        if let Some(&known) = self.blob.gzip_copy.get() {
            return Some(known);
        }
        let recorded = self.cache.recorded_copy(&self.blob.id.upstream, self.digest()).await?;
        Some(*self.blob.gzip_copy.get_or_init(|| recorded))
    }

    /// Returns this layer's gzip copy, if one has been made.
    pub async fn known_copy(&self, wanted: Wanted) -> Result<Option<Self>, Error> {
        let copy = match self.blob.gzip_copy.get() {
            None if Box::pin(self.is_zstd()).await? => Box::pin(self.recorded_copy()).await,
            known => known.copied(),
        };
        let Some(copy) = copy else { return Ok(None) };
        Box::pin(self.copy(copy, wanted)).await.map(Some)
    }

    /// Records that this layer has that copy.
    pub async fn record_copy(&self, copy: GzipCopy) {
        let _ = (self.blob.is_zstd.set(true), self.blob.gzip_copy.set(copy));
        let key = Key::gzip_copy(&self.blob.id.upstream, self.digest());
        if self.cache.store.put_json(&key, &copy).await.is_err() {
            self.cache.store.put_best_effort(&key, crate::store::json(&copy)).await;
        }
    }

    /// Begins a pass over this layer that makes its copy.
    pub fn pass(&self) -> CopyPass {
        CopyPass { file: self.blob.file.clone(), done: 0 }
    }

    pub(super) async fn demote_all(&self) {
        self.cache.disk.flush().await;
        let file = self.blob.file.clone();
        let _ = blocking(move || file.demote_all()).await;
    }

    /// Starts to make this copy again. The future is boxed, because reading the layer may start fills in turn.
    pub(super) fn make_again(&self, layer: Digest) -> BoxFuture<'_, Result<Remaking, Error>> {
        Box::pin(async move {
            let layer = self.cache.find(&self.remote, layer, Wanted::Size).await?;
            warn!(repository = %self.remote, layer = %layer.digest(), "making a layer's gzip copy again, since no tier has all of it");
            METRICS.copies_made_again.add(1, &[]);
            let ((feed, mut input), (output, pieces)) = (mpsc::channel(PIECES_QUEUED), mpsc::channel(PIECES_QUEUED));
            let (failures, copier) = (output.clone(), Copier::new(layer.size()));
            let mut reader = layer.clone().read(0..layer.size(), Priority::Background);
            let mut pass = layer.pass();
            tasks::start_job("the reading of a zstd layer", async move {
                while let Some(piece) = reader.next().await.transpose() {
                    match piece {
                        Ok(piece) if feed.send(piece.clone()).await.is_ok() => pass.advance(piece.len()),
                        Ok(_) => break,
                        Err(error) => return drop(failures.send(Err(error)).await),
                    }
                }
            });
            let cores = thread::available_parallelism().map_or(1, NonZero::get);
            let write =
                move |piece| output.blocking_send(Ok(piece)).map_or(ControlFlow::Break(()), ControlFlow::Continue);
            drop(tasks::in_background(move || copier.run(std::iter::from_fn(|| input.blocking_recv()), cores, write)));
            Ok(Remaking { layer, pieces })
        })
    }
}

/// Makes the part of a layer that has been copied the first to be evicted. The copy then never evicts its own beginning
/// to keep a layer that lazy nodes do not read.
pub struct CopyPass {
    file: Arc<ChunkFile>,
    done: u64,
}

impl CopyPass {
    pub fn advance(&mut self, bytes: usize) {
        self.done += bytes as u64;
        self.file.passed.store(chunk_at(self.done), Relaxed);
    }
}

impl Drop for CopyPass {
    fn drop(&mut self) {
        if self.done > 0 {
            self.file.demote(0..chunk_at(self.done));
            self.file.passed.store(0, Relaxed);
        }
    }
}

/// The pieces of a copy that is being made again, in order. Dropping it ends the work.
pub struct Remaking {
    layer: RepoBlob,
    pieces: mpsc::Receiver<Result<Bytes, Error>>,
}

impl Remaking {
    pub async fn next(&mut self) -> Result<Bytes, Error> {
        self.pieces.recv().await.unwrap_or(Err(Error::WrongCopy))
    }

    pub async fn end(self) {
        drop(self.pieces);
        self.layer.demote_all().await;
    }
}
