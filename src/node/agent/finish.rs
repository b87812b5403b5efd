//! Finishes a lazy layer's pull: downloads it whole, has containerd unpack it, and puts those files in its mount's place.

use std::{
    fs::{self, File},
    path::Path,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytesize::ByteSize;
use rustix::fs::{CWD, RenameFlags, renameat_with, statvfs, syncfs};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    layer::{LAZY, Layer, LayerStage},
    metrics::AGENT_METRICS,
    mounts::LazyMounts,
    overlay,
    snapshots::{FILES, SnapshotRecord, SnapshotRecords, make_folder},
    sources::{SourceOrder, Sources},
    unpack::{Unpacking, is_mismatch},
    verify,
};
use crate::{
    base::tasks::{start_job, unblock},
    node::{Doing, Error, host::state::entries},
    store::nonce,
};

/// containerd's own default is the same.
const DOWNLOADS_AT_ONCE: usize = 3;
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Each attempt unpacks into a new folder with this prefix, since containerd may still be writing into the last one's.
const ATTEMPT: &str = "unpacked-";

pub struct Finisher {
    records: Arc<SnapshotRecords>,
    mounts: Arc<LazyMounts>,
    sources: Arc<Sources>,
    downloads: Semaphore,
}

/// Fails unless the disk has this many free bytes.
pub fn check_room(folder: &Path, needed: u64) -> Result<(), Error> {
    let disk = statvfs(folder).doing("cannot measure the disk")?;
    let (needed, free) = (ByteSize(needed), ByteSize(disk.f_bfree * disk.f_frsize));
    let message = format!("no space left on device: the node's unfinished layers need {needed}, and {free} are free");
    if needed <= free { Ok(()) } else { Err(Error::Call { code: tonic::Code::ResourceExhausted, message }) }
}

impl Finisher {
    pub fn new(records: Arc<SnapshotRecords>, mounts: Arc<LazyMounts>, sources: Arc<Sources>) -> Arc<Self> {
        Arc::new(Self { records, mounts, sources, downloads: Semaphore::new(DOWNLOADS_AT_ONCE) })
    }

    /// Works on the layer until it is finished or removed.
    pub fn begin(self: &Arc<Self>, layer: Arc<Layer>, record: &SnapshotRecord) {
        let (this, source, below, size) =
            (self.clone(), &layer.source, self.records.chain(&record.info.parent), record.usage.size);
        let (namespace, from, blob) = (source.namespace.clone(), source.from.clone(), source.blob.clone());
        let unpacking =
            Unpacking { sources: self.sources.clone(), namespace, from, blob, snapshot: layer.id, is_background: true };
        layer.room_needed.store(if layer.is_unfinished() { size.saturating_add(source.blob.size) } else { 0 }, Relaxed);
        start_job("the end of a pull", async move {
            let mut is_removed = layer.is_removed.subscribe();
            tokio::select! {
                () = Box::pin(this.keep_trying(&layer, &unpacking, &below, size)) => {}
                true = async { is_removed.wait_for(|&is_removed| is_removed).await.is_ok() } => {}
            }
            layer.room_needed.store(0, Relaxed);
            let stage = layer.stage.borrow().clone();
            if let (LayerStage::Finished(files, _), true) = (stage, layer.has_spans()) {
                unblock(move || verify::verify(&layer, &files)).await;
            }
            unpacking.release().await;
        });
    }

    async fn keep_trying(&self, layer: &Arc<Layer>, unpacking: &Unpacking, below: &[u64], size: u64) {
        let (mut route, mut round, mut complaint) = (SourceOrder::ProxyFirst, 0, String::new());
        while layer.is_unfinished() {
            let hurried = layer.pace.hurried.notified();
            let Err(error) = self.attempt(layer, unpacking, below, size, (round, route)).await else { continue };
            if is_mismatch(&error) {
                route =
                    if route == SourceOrder::ProxyFirst { SourceOrder::RegistryFirst } else { SourceOrder::ProxyFirst };
            }
            if std::mem::replace(&mut complaint, error.to_string()) != complaint {
                warn!(image = layer.source.image, layer = %layer.source.blob.digest, %error, "a pull cannot be finished yet");
            }
            layer.stage.send_replace(LayerStage::Unfinished(Some(error)));
            sleep(SHORTEST_PAUSE).await;
            let _ = timeout(LONGEST_PAUSE.min(SHORTEST_PAUSE * (1 << round.min(8))), hurried).await;
            round += 1;
        }
    }

    async fn attempt(
        &self,
        layer: &Arc<Layer>,
        unpacking: &Unpacking,
        below: &[u64],
        size: u64,
        (round, route): (u32, SourceOrder),
    ) -> Result<(), Error> {
        // The disk is never filled on purpose, since running containers write to it too.
        let pace = |stored: u64| async move {
            let needed = size.saturating_add(layer.source.blob.size - stored);
            layer.room_needed.store(needed, Relaxed);
            layer.pace.turn(layer.began).await;
            check_room(&layer.folder, needed)
        };
        layer.pace.turn(layer.began).await;
        let turn = self.downloads.acquire().await;
        Box::pin(unpacking.download(round, route, pace)).await?;
        drop(turn);
        // The unpacker copies the attributes of folders from the layers below, so those must have been verified.
        for lower in self.mounts.unfinished(below) {
            let _ = lower.stage.subscribe().wait_for(|stage| !matches!(stage, LayerStage::Unfinished(_))).await;
            if !lower.is_finished() {
                return Err("a layer below it is forged".into());
            }
        }
        let (own, lowers) =
            (layer.clone(), Vec::from_iter(below.iter().map(|id| self.records.folder(*id).join(FILES))));
        unblock(move || discard_attempts(&own)).await;
        pace(layer.source.blob.size).await?;
        let folder = layer.folder.join(LAZY).join(format!("{ATTEMPT}{}", nonce()));
        make_folder(&folder, 0o700).and_then(|()| overlay::make_upper(&folder, &lowers, None))?;
        let (applied, layer) = (unpacking.apply(&folder, &lowers, layer.source.diff_id).await, layer.clone());
        unblock(move || {
            let outcome = applied.and_then(|is_genuine| conclude(&layer, is_genuine.then_some(&folder)));
            discard_attempts(&layer);
            outcome
        })
        .await
    }
}

/// `unpacked` is the folder of the attempt, unless the blob has another diff ID than the layer was mounted with.
fn conclude(layer: &Layer, unpacked: Option<&std::path::PathBuf>) -> Result<(), Error> {
    let Some(new) = unpacked.map(|folder| folder.join(FILES)) else {
        verify::report(layer, "the blob does not have the diff ID that the image's config gives");
        layer.stage.send_replace(LayerStage::Forged);
        return Ok(());
    };
    let exchange = || {
        let files = File::open(&new)?;
        // After a power cut the layer must be either lazy or whole.
        syncfs(&files)?;
        renameat_with(CWD, &new, CWD, layer.folder.join(FILES), RenameFlags::EXCHANGE)?;
        layer.stage.send_replace(LayerStage::Finished(files.into(), Instant::now()));
        let _ = File::open(&layer.folder).and_then(|folder| folder.sync_all());
        std::io::Result::Ok(())
    };
    exchange().doing("cannot put a layer's files in their place")?;
    AGENT_METRICS.layers.with_label_values(&["finished"]).inc();
    info!(image = layer.source.image, layer = %layer.source.blob.digest, "finished a layer");
    Ok(())
}

fn discard_attempts(layer: &Layer) {
    let attempts =
        entries(&layer.folder.join(LAZY)).filter(|entry| entry.file_name().to_string_lossy().starts_with(ATTEMPT));
    attempts.for_each(|entry| drop(fs::remove_dir_all(entry.path())));
}
