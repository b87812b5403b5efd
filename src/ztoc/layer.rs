//! Builds one layer's zTOC. A reader of the cache feeds the builder, which runs on its own thread.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{sync::mpsc, time::sleep};
use tracing::info;

use super::{
    Error, Indexer,
    progress::{BuildProgress, Tracker},
    queue::BuildTurn,
    unindexed::{Unindexed, UnindexedCode},
};
use crate::{
    base::tasks::in_background,
    cache::{self, Draft, Form, Priority, RepoBlob, Wanted},
    oci::{Digest, RegistryName},
    soci::{self, Builder, Cuts, GzipCopy, Unindexable, Ztoc},
    store::{self, Key, Work},
    telemetry::{
        metrics::{METRICS, label},
        trace,
    },
    upstream::Remote,
};

/// This many chunks are queued for the builder, so that it does not wait for a disk read.
const CHUNKS_QUEUED: usize = 4;
/// A build yields to a more urgent one after this many chunks, which is about every third of a second.
const CHUNKS_A_TURN: usize = 64;
/// A replica waits this long for each build that it already runs before it tries for a lease. Idle replicas thus get
/// the lease first, and an image's layers are spread over the replicas.
const HEAD_START: Duration = Duration::from_millis(150);
/// A layer of up to this size is indexed in less time than taking and releasing a lease would cost.
const LARGEST_UNLEASED: u64 = 16 << 20;
const FOLLOW_EVERY: Duration = Duration::from_millis(400);

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Indexed(Built),
    Refused(Unindexed),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Built {
    pub layer_size: u64,
    pub diff_id: Digest,
    pub ztoc: Digest,
    pub ztoc_size: u64,
    pub uses_xattrs: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy: Option<GzipCopy>,
}

impl Indexer {
    /// Returns the layer's verdict for these cuts, and builds its zTOC first if there is none.
    pub async fn verdict(self: &Arc<Self>, remote: &Remote, digest: Digest, cuts: Cuts) -> Result<Verdict, Error> {
        // Even a stored verdict needs this check that the repository holds the layer, because a zTOC reveals file names
        // and content.
        let layer = self.cache.find(remote, digest, Wanted::Size).await?;
        let work = self.clone().stored_or_built(remote.clone(), digest, layer, cuts.clone());
        self.builds.join((remote.registry().clone(), digest, cuts), work).await
    }

    /// Returns the layer's zTOC for these cuts, if one has been built. It starts no build.
    pub async fn built(&self, registry: &RegistryName, layer: Digest, cuts: &Cuts) -> Option<Built> {
        match self.store.get_json_or_miss(&key(registry, layer, cuts)).await? {
            Verdict::Indexed(built) => Some(built),
            Verdict::Refused(_) => None,
        }
    }

    /// A stored verdict, unless its zTOC has been lost, or it is from a release that made no gzip copies.
    pub(super) async fn stored_verdict(
        &self,
        remote: &Remote,
        digest: Digest,
        cuts: &Cuts,
    ) -> Result<Option<Verdict>, Error> {
        Ok(match self.store.get_json_or_miss(&key(remote.registry(), digest, cuts)).await {
            Some(Verdict::Indexed(built))
                if !self.cache.has_generated(remote, &built.ztoc, built.ztoc_size).await? =>
            {
                None
            }
            Some(Verdict::Refused(Unindexed { code: UnindexedCode::NoCopier, .. })) => None,
            verdict => verdict,
        })
    }

    /// Returns the stored verdict, or builds the zTOC once this replica has the lease on the layer. If another replica
    /// holds the lease and finishes first, its verdict is used.
    async fn stored_or_built(
        self: Arc<Self>,
        remote: Remote,
        digest: Digest,
        layer: RepoBlob,
        cuts: Cuts,
    ) -> Result<Verdict, Error> {
        let mut contender = self.store.contend(Work::Build(&key(remote.registry(), digest, &cuts)));
        let progress = self.progress.start(remote.to_string(), digest, layer.size());
        loop {
            if let Some(verdict) = self.stored_verdict(&remote, digest, &cuts).await? {
                return Ok(verdict);
            }
            let turn = self.queue.turn(digest, layer.size()).await;
            let is_leased = self.store.has_bucket() && layer.size() > LARGEST_UNLEASED;
            if is_leased {
                sleep(HEAD_START * turn.others_running() as u32).await;
            }
            let lease = if is_leased { contender.try_to_hold().await } else { None };
            if lease.is_some() || !is_leased {
                let meanwhile = if is_leased { self.stored_verdict(&remote, digest, &cuts).await? } else { None };
                return match meanwhile {
                    Some(verdict) => Ok(verdict),
                    None => {
                        let (build, started) =
                            (self.build_and_keep(&remote, digest, layer, cuts, (turn, &progress)), Instant::now());
                        let verdict = trace::child("index.build", build).await;
                        let outcome = match verdict {
                            Ok(Verdict::Indexed(_)) => "indexed",
                            Ok(Verdict::Refused(_)) => "refused",
                            Err(_) => "failed",
                        };
                        METRICS.build_time.record(started.elapsed().as_secs_f64(), &[label("outcome", outcome)]);
                        verdict
                    }
                };
            }
            drop(turn);
            progress.set(BuildProgress::Elsewhere);
            sleep(FOLLOW_EVERY).await;
        }
    }

    async fn build_and_keep(
        &self,
        remote: &Remote,
        digest: Digest,
        layer: RepoBlob,
        cuts: Cuts,
        (turn, progress): (BuildTurn, &Tracker),
    ) -> Result<Verdict, Error> {
        let (started, layer_size) = (Instant::now(), layer.size());
        trace::describe(|| [("layer", digest.to_string()), ("size", layer_size.to_string())]);
        let built = match cuts.is_refining() {
            true => Box::pin(self.refine(remote, digest, &layer, cuts.clone(), (turn, progress))).await?,
            false => {
                let (tap, harvest) = self.harvests.tap(remote.registry(), digest).unzip();
                let built = Box::pin(build(layer.clone(), Builder::new(cuts.clone(), 1).tapped(tap), turn, progress));
                built.await?.inspect(|_| harvest.iter().for_each(|harvest| harvest.note_verified()))
            }
        };
        let verdict = match built {
            Ok(Ztoc {
                pieces,
                digest: ztoc,
                size: ztoc_size,
                diff_id,
                uses_xattrs,
                entries,
                layout,
                windows,
                copy,
            }) => {
                let thinned = OptionFuture::from(
                    (!windows.is_empty())
                        .then(|| self.cache.keep_form(remote.registry(), ztoc, Form::Thinned, windows)),
                );
                tokio::join!(self.cache.put_generated(remote, &ztoc, pieces), thinned).0?;
                self.store.put_best_effort(&Key::Layout(remote.registry().clone(), ztoc), store::json(&layout)).await;
                let done = if cuts.is_uniform() { "indexed a layer" } else { "cut a layer to its profile" };
                let seconds = format_args!("{:.1}", started.elapsed().as_secs_f32());
                info!(repository = %remote, layer = %digest, bytes = layer_size, entries, spans = layout.spans(), gzip_copy = copy.map(|copy| copy.size), seconds, "{done}");
                Verdict::Indexed(Built { layer_size, diff_id, ztoc, ztoc_size, uses_xattrs, copy })
            }
            Err(reason) => {
                info!(repository = %remote, layer = %digest, "the layer is served without an index: {reason}");
                Verdict::Refused(reason.into())
            }
        };
        // The verdict is stored last, because other replicas take it to mean that the zTOC, link and seal are in the
        // bucket.
        let (key, record) = (key(remote.registry(), digest, &cuts), store::json(&verdict));
        let copied = async {
            if let Verdict::Indexed(built) = &verdict {
                self.cache.copy_generated_to_bucket(remote, &built.ztoc).await?;
            }
            layer.copy_records_to_bucket().await?;
            Ok::<_, cache::Error>(self.store.put(&key, record.clone()).await?)
        };
        if copied.await.is_err() {
            self.store.put_best_effort(&key, record).await;
        }
        Ok(verdict)
    }
}

fn key(registry: &RegistryName, layer: Digest, cuts: &Cuts) -> Key {
    let name =
        if cuts.is_uniform() { cuts.span_size.to_string() } else { blake3::hash(&store::json(cuts)).to_string() };
    Key::verdict(registry, layer, soci::REVISION, &name)
}

pub(super) async fn build(
    layer: RepoBlob,
    builder: Builder,
    mut turn: BuildTurn,
    progress: &Tracker,
) -> Result<Result<Ztoc, Unindexable>, Error> {
    let (feed, mut chunks) = mpsc::channel::<(Bytes, usize)>(CHUNKS_QUEUED);
    // The draft stays empty unless the layer turns out to be compressed with zstd.
    let (draft, mut is_zstd) = (Arc::new(Mutex::new(layer.draft())), false);
    let written = draft.clone();
    let mut builder = builder.copying(layer.size(), move |piece| written.lock().write(&piece));
    let outcome = in_background(move || {
        let _ = std::iter::from_fn(|| chunks.blocking_recv()).try_for_each(|(chunk, threads)| {
            builder.set_threads(threads);
            builder.push(chunk)
        });
        drop(chunks);
        builder.finish()
    });

    // Read to the end even if the builder has given up. Only the digest shows whether the layer itself is malformed or
    // our copy is damaged.
    let (size, mut done, mut pass) = (layer.size(), 0, layer.pass());
    let mut reader = layer.clone().read(0..size, Priority::Background);
    for count in 1_usize.. {
        progress.set(BuildProgress::Building(done));
        let Some(chunk) = reader.next().await? else { break };
        is_zstd |= done == 0 && soci::has_zstd_magic(&chunk);
        done += chunk.len() as u64;
        if is_zstd {
            pass.advance(chunk.len());
        }
        let _ = feed.send((chunk, turn.cores())).await;
        if count.is_multiple_of(CHUNKS_A_TURN) {
            turn.make_way().await;
        }
    }
    drop(feed);
    let outcome = outcome.await.ok_or(Error::Thread)?;
    drop(turn);
    if let Ok(Ztoc { copy: Some(copy), .. }) = outcome {
        let draft: Draft = Arc::into_inner(draft).ok_or(Error::Thread)?.into_inner();
        layer.keep_copy(draft, copy).await?;
    }
    Ok(outcome)
}
