//! Unpacks a pull's upper layers while containerd is still busy with a lower one.
//!
//! containerd downloads all the layers that the agent has left to it at once, but unpacks them in turn. So each blob is
//! unpacked here as soon as containerd has it, and is handed over when containerd gets to it. After any failure, containerd
//! simply unpacks that layer itself.

use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::{Arc, LazyLock},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, SemaphorePermit, oneshot},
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
            messages::{BlobName, COMMITTED, Labels, Snapshot, SnapshotRequest, SnapshotUsage},
            snapshots::{CHAIN_LABEL, LAYER_LABEL, LAYERS_LABEL},
        },
    },
    oci::{Digest, media_type},
};

/// The most layers that are unpacked early at once, on the whole node.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(CORES.min(12)));
/// A smaller layer is unpacked too quickly for this to pay.
const SMALLEST: u64 = 1 << 20;
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// Pulls have ended once containerd has unpacked nothing and waited for nothing for this long.
const ENDED_AFTER: Duration = Duration::from_secs(10);
/// A folder without an entry takes its attributes from the lower layers, which are not there yet. This stands in for them.
/// No path can be looked up in it, so containerd fails on such a folder, where it would otherwise make a wrong one.
const NO_LOWER_LAYERS: &str = "/dev/null";

/// A snapshot's folder, which is deleted as soon as it is dropped, unless its draft has been taken out.
struct EarlyFolder(Option<SnapshotDraft>);

impl Drop for EarlyFolder {
    fn drop(&mut self) {
        if let Some(draft) = self.0.take() {
            let _ = thread::Builder::new().spawn(move || drop((fs::remove_dir_all(&draft.folder), draft)));
        }
    }
}

struct EarlyLayer {
    folder: EarlyFolder,
    diff_id: Digest,
    usage: SnapshotUsage,
}

/// The pulls that are under way in one of containerd's namespaces. They may share layers, which are known by their digests.
#[derive(Default)]
struct FollowedPulls {
    /// The snapshots into which containerd is unpacking.
    active: Vec<String>,
    /// Each wait for an early layer holds a clone of this.
    waits: Arc<()>,
    /// The layers that nobody has begun to unpack, lowest first, and all that have ever been in that list or been asked for.
    waiting: Vec<String>,
    seen: HashSet<String>,
    /// An unpack is cancelled when its receiver is dropped.
    begun: HashMap<String, oneshot::Receiver<EarlyLayer>>,
}

pub struct EarlyUnpacks {
    records: Arc<SnapshotRecords>,
    socket: String,
    by_namespace: Mutex<HashMap<String, FollowedPulls>>,
}

/// Returns the digest of the layer that is to be unpacked, unless its owners are to be shifted.
fn layer_of(request: &SnapshotRequest) -> Option<&String> {
    request.labels.get(LAYER_LABEL).filter(|_| !MAP_LABELS.iter().any(|(label, _)| request.labels.contains_key(*label)))
}

impl EarlyUnpacks {
    pub fn new(records: Arc<SnapshotRecords>, socket: String) -> Self {
        Self { records, socket, by_namespace: Mutex::default() }
    }

    /// Commits the layer that containerd asks for, if it has been unpacked early. Returns `None` if containerd must unpack it.
    pub async fn hand_over(&self, request: &SnapshotRequest) -> Option<()> {
        let (layer, chain) = (layer_of(request)?, request.labels.get(CHAIN_LABEL)?);
        let (begun, _wait) = self.by_namespace.lock().get_mut(request.namespace()).and_then(|pulls| {
            pulls.waiting.retain(|own| own != layer);
            Some((pulls.begun.remove(layer)?, pulls.waits.clone()))
        })?;
        let EarlyLayer { mut folder, diff_id, usage } = lock::unless_it_holds_up(&self.socket, begun).await?.ok()?;
        // The chain ID comes from the image's config, so this is containerd's own check of the diff ID.
        let below = self.records.get(&request.parent).ok()?.info.labels.get(CHAIN_LABEL)?.parse().ok()?;
        let draft = folder.0.take_if(|_| diff_id.chained_on(below).to_string() == *chain)?;
        let (records, SnapshotRequest { key, parent, labels, .. }) = (self.records.clone(), request.clone());
        let info = Snapshot { name: key, parent, kind: COMMITTED, labels, ..Snapshot::default() };
        unblock(move || records.add(&draft, SnapshotRecord { info, usage, ..SnapshotRecord::default() })).await.ok()?;
        info!(layer, "unpacked a layer early");
        Some(())
    }

    /// Takes up the layers above the one that containerd is about to unpack. The first call returns when the pulls have ended.
    pub async fn follow(&self, request: &SnapshotRequest) -> Option<()> {
        let (namespace, own, layers) = (request.namespace(), layer_of(request)?, request.labels.get(LAYERS_LABEL)?);
        let is_first = {
            let all = &mut *self.by_namespace.lock();
            let (is_first, pulls) = (!all.contains_key(namespace), all.entry(namespace.into()).or_default());
            pulls.active.push(request.key.clone());
            let new =
                layers.split(',').map(String::from).filter(|layer| pulls.seen.insert(layer.clone()) && layer != own);
            pulls.waiting.extend(new);
            is_first
        };
        is_first.then_some(())?;
        if let Err(error) = self.watch(namespace).await {
            debug!(%error, "containerd unpacks the rest of its pulls by itself");
        }
        self.by_namespace.lock().remove(namespace).map(drop)
    }

    async fn watch(&self, namespace: &str) -> Result<(), Error> {
        let (containerd, mut busy_at) = (Runtime::connect(&self.socket).await?.in_namespace(namespace), Instant::now());
        while busy_at.elapsed() < ENDED_AFTER {
            sleep(LOOK_EVERY).await;
            let waiting = self.by_namespace.lock().get_mut(namespace).map(|pulls| {
                pulls.active.retain(|key| self.records.get(key).is_ok());
                if !pulls.active.is_empty() || Arc::strong_count(&pulls.waits) > 1 {
                    busy_at = Instant::now();
                }
                pulls.waiting.clone()
            });
            for digest in waiting.unwrap_or_default() {
                let Ok(turn) = TURNS.try_acquire() else { break };
                if let Some(size) = containerd.blob_size(&digest).await? {
                    self.begin(&containerd, digest, size, turn);
                }
            }
        }
        Ok(())
    }

    fn begin(&self, containerd: &Runtime, digest: String, size: u64, turn: SemaphorePermit<'static>) -> Option<()> {
        let (all, (mut done, begun)) = (&mut *self.by_namespace.lock(), oneshot::channel());
        let pulls = all.get_mut(containerd.namespace())?;
        pulls.waiting.remove(pulls.waiting.iter().position(|own| *own == digest)?);
        (size >= SMALLEST).then(|| pulls.begun.insert(digest.clone(), begun))?;
        let (records, containerd) = (self.records.clone(), containerd.clone());
        start_job("an early unpack", async move {
            let _turn = turn;
            tokio::select! {
                unpacked = unpack(records, &containerd, &digest, size) => match unpacked {
                    Ok(layer) => drop(done.send(layer)),
                    Err(error) => info!(layer = digest, %error, "a layer is left to be unpacked in its turn"),
                },
                () = done.closed() => {}
            }
        });
        Some(())
    }
}

async fn unpack(
    records: Arc<SnapshotRecords>,
    containerd: &Runtime,
    digest: &str,
    size: u64,
) -> Result<EarlyLayer, Error> {
    let lay_out =
        move || records.draft().and_then(|draft| overlay::make_upper(&draft.folder, &[], None).map(|()| draft));
    let draft = unblock(lay_out).await?;
    let (path, folder) = (draft.folder.clone(), EarlyFolder(Some(draft)));
    // With this media type, containerd tells any compression from the blob's first bytes.
    let blob = BlobName { media_type: media_type::OCI_GZIP.into(), digest: digest.into(), size };
    let mount = overlay::mount(Some(&path), &[NO_LOWER_LAYERS.into()], Vec::new());
    let found = containerd.apply(blob, mount, Labels::new()).await?;
    let diff_id = found.parse().map_err(|_| "containerd has given no diff ID")?;
    Ok(EarlyLayer { folder, diff_id, usage: unblock(move || disk_usage(&path.join(FILES))).await })
}
