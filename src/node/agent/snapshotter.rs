//! Does what containerd asks of a snapshotter. Without a lazy layer, that is what its own overlay snapshotter does.

use std::{fs, sync::Arc};

use tokio::sync::{Mutex, watch};
use tonic::Code;
use tracing::warn;

use super::{
    early::EarlyUnpacks,
    events::PodEvents,
    idmap::{MAP_LABELS, OwnerMaps},
    layer::{LayerStage, WRONG},
    metrics::AGENT_METRICS,
    mounts::LazyMounts,
    overlay,
    pace::StartPace,
    pulls::LazyPulls,
    snapshots::{FILES, SnapshotRecord, SnapshotRecords, disk_usage, refusal},
    sources::is_barred,
    status::{AgentStatus, UnfinishedLayer},
};
use crate::{
    base::tasks::{start_job, unblock},
    node::{
        Error,
        containerd::{
            messages::{ACTIVE, COMMITTED, CommitSnapshot, Snapshot, SnapshotMount, SnapshotRequest, SnapshotUsage},
            snapshots::IMAGE_LABEL,
        },
    },
};

pub struct Snapshotter {
    pub records: Arc<SnapshotRecords>,
    pub mounts: Arc<LazyMounts>,
    pub pulls: Arc<LazyPulls>,
    /// This is `None` while the node's setup is being removed.
    pub early: Option<EarlyUnpacks>,
    pub events: Arc<PodEvents>,
    pub pace: Arc<StartPace>,
    pub stopping: watch::Sender<bool>,
    pub cleaning: Mutex<()>,
}

impl Snapshotter {
    pub fn stopping(&self) -> impl Future<Output = ()> + use<> {
        let mut stopping = self.stopping.subscribe();
        async move { drop(stopping.wait_for(|&is_stopping| is_stopping).await) }
    }

    /// Makes a writable snapshot. For a layer that the agent supplies, the answer is that its snapshot exists already.
    pub async fn prepare(self: Arc<Self>, request: SnapshotRequest) -> Result<SnapshotMount, Error> {
        self.records.check_new(&request.key, &request.parent)?;
        let supplied = tokio::select! {
            supplied = Box::pin(self.pulls.supply(&request)) => supplied,
            () = self.stopping() => Ok(false),
        };
        let provided = || Err(refusal(Code::AlreadyExists, &request.key, "is provided by the agent"));
        match supplied {
            Ok(true) => return provided(),
            Ok(false) => {}
            Err(error) if is_barred(&error) => {
                return Err(Error::Call { code: Code::PermissionDenied, message: error.to_string() });
            }
            Err(error @ Error::Call { code: Code::ResourceExhausted, .. }) => return Err(error),
            Err(error) => warn!(image = request.labels.get(IMAGE_LABEL), %error, "a layer is pulled in full"),
        }
        if let Some(early) = &self.early {
            tokio::select! {
                handed = Box::pin(early.hand_over(&request)) => if handed.is_some() { return provided() },
                () = self.stopping() => {}
            }
        }
        let (this, asked) = (self.clone(), request.clone());
        let mount = unblock(move || this.create(asked, ACTIVE)).await?;
        start_job("the early unpacks of a pull", async move { self.early.as_ref()?.follow(&request).await });
        Ok(mount)
    }

    /// This blocks.
    pub fn create(
        &self,
        SnapshotRequest { key, parent, labels, .. }: SnapshotRequest,
        kind: i32,
    ) -> Result<SnapshotMount, Error> {
        self.records.check_new(&key, &parent)?;
        let (draft, owners) = (self.records.draft()?, OwnerMaps::of(&labels)?);
        let began_lazily = !self.mounts.unfinished(&self.records.chain(&parent)).is_empty();
        let info = Snapshot { name: key, parent, kind, labels, ..Snapshot::default() };
        let record = SnapshotRecord { info, began_lazily, id: draft.id, ..SnapshotRecord::default() };
        let (lowers, _) = self.mounts.lowers(&record)?;
        overlay::make_upper(&draft.folder, &lowers, owners.map(|owners| owners.shift(0, 0)))?;
        if began_lazily {
            self.pace.note_start();
        }
        let record = self.records.add(&draft, record)?;
        self.mount_of(&record).inspect(|_| self.events.take_up(&record, true))
    }

    /// This blocks.
    pub fn mount_of(&self, record: &SnapshotRecord) -> Result<SnapshotMount, Error> {
        if record.info.kind == COMMITTED {
            return Err(refusal(Code::FailedPrecondition, &record.info.name, "is committed"));
        }
        let (folder, (mut lowers, is_shifted)) = (self.records.folder(record.id), self.mounts.lowers(record)?);
        let maps = MAP_LABELS
            .iter()
            .filter_map(|(label, option)| Some(format!("{option}={}", record.info.labels.get(*label)?)));
        let upper = (record.info.kind == ACTIVE).then_some(&*folder);
        lowers.extend((upper.is_none() && lowers.is_empty()).then(|| folder.join(FILES)));
        Ok(overlay::mount(upper, &lowers, maps.filter(|_| !is_shifted).collect()))
    }

    /// This blocks.
    pub fn commit(&self, CommitSnapshot { name, key, labels, .. }: CommitSnapshot) -> Result<(), Error> {
        match self.records.get(&key)?.info.kind {
            ACTIVE => self.records.commit(&key, &name, labels, self.usage(&key)?),
            _ => Err(refusal(Code::FailedPrecondition, &key, "is not active")),
        }
    }

    /// This blocks.
    pub fn usage(&self, key: &str) -> Result<SnapshotUsage, Error> {
        let record = self.records.get(key)?;
        Ok(if record.info.kind == ACTIVE {
            disk_usage(&self.records.folder(record.id).join(FILES))
        } else {
            record.usage
        })
    }

    /// This blocks, but leaves the deletion of the files for later, since containerd starts no container meanwhile.
    pub fn remove(self: Arc<Self>, key: &str) -> Result<(), Error> {
        self.records.remove(key)?;
        start_job("the deletion of a snapshot", self.clean_up());
        Ok(())
    }

    /// Deletes the files of the snapshots that have been removed.
    pub async fn clean_up(self: Arc<Self>) {
        let (_turn, this) = (self.cleaning.lock().await, self.clone());
        unblock(move || {
            this.mounts.tidy();
            this.records.clean_up();
        })
        .await;
    }

    /// Has every pull finished at once, and forgets why earlier attempts have failed.
    pub fn hurry(&self) {
        for layer in self.mounts.layers() {
            layer.stage.send_if_modified(|stage| match stage {
                LayerStage::Unfinished(trouble) => trouble.take().is_some(),
                _ => false,
            });
        }
        self.pace.hurry();
        self.pace.hurried.notify_waiters();
    }

    /// This blocks.
    pub fn status(&self) -> AgentStatus {
        let unfinished = self.mounts.layers().into_iter().filter_map(|layer| {
            let trouble = match &*layer.stage.borrow() {
                LayerStage::Unfinished(trouble) => trouble.as_ref().map(Error::to_string),
                LayerStage::Forged => Some("a layer is forged, so the image must be removed".into()),
                // Its spans have yet to be compared.
                LayerStage::Finished(..) if layer.has_spans() => None,
                LayerStage::Finished(..) => return None,
            };
            Some(UnfinishedLayer { image: layer.source.image.clone(), trouble })
        });
        let unfinished = unfinished.collect();
        // containerd names a snapshot by its namespace, a number and the client's key.
        let name = |record: SnapshotRecord| {
            let (namespace, rest) = record.info.name.split_once('/').unwrap_or_default();
            (namespace.into(), rest.split_once('/').map_or(&*record.info.name, |(_, key)| key).into())
        };
        let [readers, cut_off] =
            <[_; 2]>::from(self.mounts.readers()).map(|records| records.into_iter().map(name).collect());
        let wrong = self
            .records
            .all()
            .into_iter()
            .filter_map(|own| fs::read_to_string(self.records.folder(own.id).join(WRONG)).ok());
        let stalled_reads = AGENT_METRICS.stalled_reads.get() as u64;
        AgentStatus { unfinished, readers, cut_off, wrong: wrong.collect(), stalled_reads }
    }
}
