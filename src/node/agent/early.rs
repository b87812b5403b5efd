//! Unpacks a pull's upper layers while containerd is still busy with a lower one.
//!
//! containerd downloads all the layers that the agent has left to it at once, but unpacks them in turn. So each blob is
//! unpacked here as soon as containerd has it, and is handed over when containerd gets to it. After any failure, containerd
//! simply unpacks that layer itself.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, sleep},
};
use tracing::{debug, info};

use super::{
    guess::CORES,
    idmap::MAP_LABELS,
    lock, overlay,
    snapshots::{FILES, SnapshotDraft, SnapshotRecord, SnapshotRecords, disk_usage},
};
use crate::{
    base::tasks::{start_job, unblock},
    node::{
        Error,
        containerd::{
            Runtime,
            inventory::DIFF_ID_LABEL,
            messages::{ACTIVE, BlobName, COMMITTED, Snapshot, SnapshotRequest, SnapshotUsage},
            snapshots::{CHAIN_LABEL, LAYER_LABEL, LAYERS_LABEL, MANIFEST_LABEL},
        },
    },
    oci::{Digest, media_type},
};

/// The most layers that are unpacked early at once, on the whole node.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(CORES.min(12)));
/// A smaller layer is unpacked too quickly for this to pay.
const SMALLEST: u64 = 1 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// A pull has ended once nothing has been unpacked for it for this long.
const ENDED_AFTER: Duration = Duration::from_secs(10);
/// The wait for an early layer may hold other containers up for this long.
const LONGEST_HOLD: Duration = Duration::from_secs(1);
/// A folder without an entry takes its attributes from the lower layers, which are not there yet. This stands in for them.
/// No path can be looked up in it, so containerd fails on such a folder, where it would otherwise make a wrong one.
const NO_LOWER_LAYERS: &str = "/dev/null";

/// containerd's namespace, and the image's manifest.
type PullName = (String, String);

struct EarlyLayer {
    draft: SnapshotDraft,
    diff_id: Digest,
    usage: SnapshotUsage,
}

struct FollowedPull {
    /// The snapshot that containerd has last asked for, and when the pull was last known to go on.
    latest: (String, Instant),
    /// The layers that nobody has begun to unpack, lowest first, and all that have ever been in that list.
    waiting: Vec<String>,
    seen: HashSet<String>,
    begun: HashMap<String, oneshot::Receiver<EarlyLayer>>,
}

pub struct EarlyUnpacks {
    records: Arc<SnapshotRecords>,
    socket: String,
    pulls: Mutex<HashMap<PullName, FollowedPull>>,
}

fn name_of(request: &SnapshotRequest) -> Option<PullName> {
    let is_shifted = MAP_LABELS.iter().any(|(label, _)| request.labels.contains_key(*label));
    let manifest = request.labels.get(MANIFEST_LABEL).filter(|_| !is_shifted)?;
    Some((request.namespace().into(), manifest.clone()))
}

impl EarlyUnpacks {
    pub fn new(records: Arc<SnapshotRecords>, socket: String) -> Self {
        Self { records, socket, pulls: Mutex::default() }
    }

    /// Commits the layer that containerd asks for, if it has been unpacked early. Returns `None` if containerd must unpack it.
    pub async fn hand_over(&self, request: &SnapshotRequest) -> Option<()> {
        let (layer, chain) = (request.labels.get(LAYER_LABEL)?, request.labels.get(CHAIN_LABEL)?);
        let begun = self.pulls.lock().get_mut(&name_of(request)?).and_then(|pull| {
            pull.latest = (request.key.clone(), Instant::now());
            pull.waiting.retain(|own| own != layer);
            pull.begun.remove(layer)
        })?;
        let EarlyLayer { draft, diff_id, usage } =
            lock::unless_it_holds_up(&self.socket, LONGEST_HOLD, begun).await?.ok()?;
        // The chain ID comes from the image's config, so this is containerd's own check of the diff ID.
        let below = self.records.get(&request.parent).ok()?.info.labels.get(CHAIN_LABEL)?.parse().ok()?;
        (diff_id.chained_on(below).to_string() == *chain).then_some(())?;
        let (records, SnapshotRequest { key, parent, labels, .. }) = (self.records.clone(), request.clone());
        let info = Snapshot { name: key, parent, kind: COMMITTED, labels, ..Snapshot::default() };
        unblock(move || records.add(&draft, SnapshotRecord { info, usage, ..SnapshotRecord::default() })).await.ok()?;
        info!(layer, "unpacked a layer early");
        Some(())
    }

    /// Takes up the layers above the one that containerd is about to unpack. The first call for a pull returns when that pull
    /// has ended, with whether it may have left files to delete.
    pub async fn follow(&self, request: &SnapshotRequest) -> Option<bool> {
        let (name, own) = (name_of(request)?, request.labels.get(LAYER_LABEL)?);
        let above = request.labels.get(LAYERS_LABEL)?.split(',').filter(|&layer| layer != own).map(String::from);
        let is_first = {
            let (pulls, above) = (&mut *self.pulls.lock(), Vec::from_iter(above));
            let is_first = !pulls.contains_key(above.first().map(|_| &name)?);
            let pull = pulls.entry(name.clone()).or_insert_with(|| {
                let (waiting, seen, begun) = Default::default();
                FollowedPull { latest: (request.key.clone(), Instant::now()), waiting, seen, begun }
            });
            pull.waiting.extend(above.into_iter().filter(|layer| pull.seen.insert(layer.clone())));
            is_first
        };
        is_first.then_some(())?;
        let mut jobs = Vec::new();
        if let Err(error) = self.watch(&name, &mut jobs).await {
            debug!(%error, "containerd unpacks the rest of a pull by itself");
        }
        self.pulls.lock().remove(&name);
        Some(!join_all(jobs).await.is_empty())
    }

    async fn watch(&self, name: &PullName, jobs: &mut Vec<tokio::task::JoinHandle<Option<()>>>) -> Result<(), Error> {
        let containerd = Runtime::connect(&self.socket).await?.in_namespace(&name.0);
        loop {
            let waiting =
                self.pulls.lock().get_mut(name).and_then(|FollowedPull { latest: (key, at), waiting, .. }| {
                    if self.records.get(key).is_ok_and(|own| own.info.kind == ACTIVE)
                        || jobs.iter().any(|job| !job.is_finished())
                    {
                        *at = Instant::now();
                    }
                    (at.elapsed() < ENDED_AFTER).then(|| waiting.clone())
                });
            let Some(waiting) = waiting else { return Ok(()) };
            for digest in waiting {
                let Ok(turn) = TURNS.try_acquire() else { break };
                let Some(size) = containerd.blob_size(&digest).await? else { continue };
                let (pulls, (done, begun)) = (&mut *self.pulls.lock(), oneshot::channel());
                let Some(pull) = pulls.get_mut(name).filter(|pull| pull.waiting.contains(&digest)) else { continue };
                pull.waiting.retain(|own| *own != digest);
                if size < SMALLEST {
                    continue;
                }
                pull.begun.insert(digest.clone(), begun);
                let (records, containerd) = (self.records.clone(), containerd.clone());
                jobs.push(start_job("an early unpack", async move {
                    match unpack(records, &containerd, digest.clone(), size).await {
                        Ok(layer) => drop(done.send(layer)),
                        Err(error) => info!(layer = digest, %error, "a layer is left to be unpacked in its turn"),
                    }
                    drop(turn);
                }));
            }
            sleep(LOOK_EVERY).await;
        }
    }
}

async fn unpack(
    records: Arc<SnapshotRecords>,
    containerd: &Runtime,
    digest: String,
    size: u64,
) -> Result<EarlyLayer, Error> {
    let lay_out =
        move || records.draft().and_then(|draft| overlay::make_upper(&draft.folder, &[], None).map(|()| draft));
    let draft = unblock(lay_out).await?;
    // With this media type, containerd tells any compression from the blob's first bytes.
    let blob = BlobName { media_type: media_type::OCI_GZIP.into(), digest: digest.clone(), size };
    let mount = overlay::mount(Some(&draft.folder), &[NO_LOWER_LAYERS.into()], Vec::new());
    let found = containerd.apply(blob, mount).await?;
    let diff_id = found.parse().map_err(|_| "containerd has given no diff ID")?;
    containerd.label_blob(&digest, [(DIFF_ID_LABEL.into(), found)].into()).await?;
    Ok(unblock(move || EarlyLayer { usage: disk_usage(&draft.folder.join(FILES)), draft, diff_id }).await)
}
