//! Tells a pod's owner how its image arrives, in the pod's events: lazily or in full, whether reads stall, and when the pull
//! has finished. Nothing waits for this.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use bytesize::ByteSize;
use tokio::time::{Instant, sleep};

use super::{
    layer::{Layer, LayerStage},
    mounts::LazyMounts,
    pods::{PodName, pod_name, tell},
    snapshots::{SnapshotRecord, SnapshotRecords},
    sources::Sources,
    stories::{FullPullCause, PullStories, PullStory},
};
use crate::{
    base::{lru::Lru, tasks::start_job},
    node::{
        containerd::{
            KUBERNETES, Runtime,
            inventory::CRI_LABEL,
            snapshots::{CHAIN_LABEL, IMAGE_LABEL, MANIFEST_LABEL},
        },
        host::kubernetes::PodEvent,
    },
    oci::{Digest, RepositoryId},
    soci::Intent,
};

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// containerd records a container just after its snapshot, but after a reboot it may take a minute to start.
const LOOKS_FOR_POD: usize = 120;
/// Reads must stall, or flow again, at this many looks in a row to be worth an event.
const STEADY_LOOKS: u32 = 6;

pub struct PodEvents {
    records: Arc<SnapshotRecords>,
    mounts: Arc<LazyMounts>,
    sources: Arc<Sources>,
    stories: Arc<PullStories>,
    /// The pods and the images' top snapshots that have been taken up, so that a container's restart repeats nothing.
    told: Lru<(PodName, String), ()>,
}

impl PodEvents {
    /// Goes on with the containers that began lazily under an earlier agent.
    pub fn start(
        records: Arc<SnapshotRecords>,
        mounts: Arc<LazyMounts>,
        sources: Arc<Sources>,
        stories: Arc<PullStories>,
    ) -> Arc<Self> {
        let this = Arc::new(Self { records, mounts, sources, stories, told: Lru::new(4096) });
        this.records.all().iter().filter(|record| record.began_lazily).for_each(|record| this.take_up(record, false));
        this
    }

    /// Looks whether the snapshot is a pod's, and whether there is anything to tell.
    pub fn take_up(self: &Arc<Self>, SnapshotRecord { info, .. }: &SnapshotRecord, is_new: bool) {
        // containerd names a snapshot by its namespace, a number and the client's key.
        let [KUBERNETES, _, key] = Vec::from_iter(info.name.splitn(3, '/'))[..] else { return };
        let Some(top) = self.records.get(&info.parent).ok().filter(|_| !info.labels.contains_key(CHAIN_LABEL)) else {
            return;
        };
        let manifest = top.info.labels.get(MANIFEST_LABEL).and_then(|digest| digest.parse().ok());
        let story = manifest.and_then(|manifest| Some((manifest, self.stories.get(manifest)?)));
        let lazy = self.mounts.unfinished(&self.records.chain(&info.parent));
        let Some(image) = top.info.labels.get(IMAGE_LABEL).cloned().filter(|_| story.is_some() || !lazy.is_empty())
        else {
            return;
        };
        let (this, key, waited) = (self.clone(), key.to_owned(), story.as_ref().map(|(_, own)| own.began.elapsed()));
        // An image may share lazy layers with another, while its own were pulled in full.
        let failed_since = story.as_ref().filter(|(_, own)| own.cause.is_some()).map(|(_, own)| own.began);
        let is_lazy = lazy.iter().any(|layer| failed_since.is_none_or(|began| layer.began >= began));
        let started = (is_lazy && is_new).then(|| started(&image, &lazy, waited));
        start_job("the events of a pod", async move {
            let pod = this.pod_of(&key).await?;
            let is_first = this.told.add((pod.clone(), top.info.name));
            story.iter().for_each(|(manifest, _)| this.stories.note_told(*manifest));
            is_first.then_some(())?;
            if let Some(((manifest, story), waited)) = story.zip(waited).filter(|_| !is_lazy) {
                let (seconds, cause) = (waited.as_secs_f64(), Box::pin(this.cause_of(manifest, story)).await);
                tell(&pod, PodEvent::FULL, false, format!("Pulled {image} in full, in {seconds:.1} s. {cause}")).await;
            }
            if !lazy.is_empty() {
                Box::pin(follow(&pod, &image, &lazy, started)).await;
            }
            Some(())
        });
    }

    /// A container's snapshot has the container's ID as its key, and an image volume's key has its pod's ID in it.
    async fn pod_of(&self, key: &str) -> Option<PodName> {
        for _ in 0..LOOKS_FOR_POD {
            sleep(LOOK_EVERY).await;
            let filters = key.split('/').filter(|part| !part.is_empty()).map(|part| format!("id=={part:?}"));
            let found =
                async { Runtime::connect(&self.sources.settings.containerd).await?.containers_with(filters).await };
            if let Some(container) = found.await.unwrap_or_default().pop() {
                let is_sandbox = container.id == key && container.labels.get(CRI_LABEL)? == "sandbox";
                return pod_name(&container).filter(|_| !is_sandbox);
            }
        }
        None
    }

    async fn cause_of(&self, manifest: Digest, PullStory { image, cause, .. }: PullStory) -> String {
        let (sources, id) = (&self.sources, &RepositoryId::new(&image.registry, &image.repository));
        let ask = |login: Option<_>| async move {
            Ok(sources
                .at_proxy(id, login.as_ref(), Some(Intent::Check), None)
                .await?
                .index_page(&manifest, None)
                .await?)
        };
        match cause {
            Some(FullPullCause::Because(cause)) => cause,
            Some(FullPullCause::NoIndex) => sources.with_each_login(id, ask).await.ok().and_then(|page| page.obstacle).unwrap_or(
                "Its index was not ready in time. Warm an image with `soci-proxy warm` before its first pull.".into(),
            ),
            None => "The layers that this node lacked are small, or cannot be mounted lazily. `soci-proxy inspect` says which."
                .into(),
        }
    }
}

/// The bytes that the layers' starts have fetched, and the layers' size.
fn bytes_of(layers: &[Arc<Layer>]) -> [ByteSize; 2] {
    let sum = |bytes: fn(&Layer) -> u64| ByteSize(layers.iter().map(|layer| bytes(layer)).fold(0, u64::saturating_add));
    [sum(|layer| layer.source.from.fetched.load(Relaxed)), sum(|layer| layer.source.blob.size)]
}

fn started(image: &str, layers: &[Arc<Layer>], waited: Option<Duration>) -> String {
    let when = waited
        .map_or("while its pull goes on".into(), |own| format!("{:.1} s after its pull began", own.as_secs_f64()));
    let [fetched, size] = bytes_of(layers);
    format!("Started {image} lazily, {when}, with {fetched} of {size} fetched.")
}

async fn follow(pod: &PodName, image: &str, layers: &[Arc<Layer>], started: Option<String>) {
    let began = layers.iter().map(|layer| layer.began).min().unwrap_or_else(Instant::now);
    let is_whole_story = started.is_some();
    if let Some(message) = started {
        tell(pod, PodEvent::LAZY, false, message).await;
    }
    let (mut is_stalled, mut looks_otherwise) = (false, 0);
    while layers.iter().any(|layer| layer.is_unfinished() && !*layer.is_removed.borrow()) {
        sleep(LOOK_EVERY).await;
        let stalled = layers.iter().find(|layer| layer.stalled_reads.load(Relaxed) > 0);
        looks_otherwise = if stalled.is_some() == is_stalled { 0 } else { looks_otherwise + 1 };
        if looks_otherwise < STEADY_LOOKS {
            continue;
        }
        (is_stalled, looks_otherwise) = (!is_stalled, 0);
        match stalled.map(|layer| layer.stage.borrow().clone()) {
            Some(stage) => {
                let cause =
                    if let LayerStage::Unfinished(Some(error)) = stage { format!(": {error}") } else { String::new() };
                let message =
                    format!("Reads of {image} wait, because neither the proxy nor the registry delivers{cause}.");
                tell(pod, "ReadsStalled", true, message).await;
            }
            None => tell(pod, "ReadsResumed", false, format!("Reads of {image} no longer wait.")).await,
        }
    }
    if layers.iter().all(|layer| layer.is_finished()) {
        let ([fetched, size], seconds) = (bytes_of(layers), began.elapsed().as_secs());
        // An agent that has taken over knows neither figure.
        let figures = format!(" That took {seconds} s, in which its containers needed {fetched}.");
        let message = format!("Finished the pull of {image}. Its {size} are local and verified, and need no proxy.");
        tell(pod, "PullFinished", false, message + if is_whole_story { &figures } else { "" }).await;
    }
}
