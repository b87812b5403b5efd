//! Supplies the layers of a pull without containerd's download, where the proxy has an index for the image.
//!
//! containerd asks for one layer after another, lowest first. The first request makes a plan, which gets all the others ready
//! at once. Once containerd has had to unpack a layer itself, it downloads every layer above it too. So a layer that is not
//! lazy, but lies below one that is, is unpacked here.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Write,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, oneshot},
    time::{Instant, sleep, timeout},
};
use tracing::{info, warn};

use super::{
    finish::{Finisher, check_room},
    guess::CORES,
    layer::{LAZY, Layer, OUTLINE, SOURCE},
    lock,
    logins::LONGEST_WAIT,
    metrics::AGENT_METRICS,
    mounts::LazyMounts,
    overlay,
    pace::StartPace,
    pack::PACK_TABLE,
    pages,
    runtimes::{other_sandboxes, tell_sandboxes},
    snapshots::{FILES, SnapshotDraft, SnapshotRecord, SnapshotRecords, disk_usage, make_folder, write_durably},
    sources::{Provenance, SourceOrder, Sources},
    spans::LazySource,
    start::Start,
    stories::{FullPullCause, PullStories},
    stream::stream_packs,
    unpack::Unpacking,
};
use crate::{
    base::{
        clock::Timestamp,
        flight::Flights,
        tasks::{start_job, unblock},
    },
    node::{
        Doing, Error,
        containerd::{
            messages::{COMMITTED, Snapshot, SnapshotRequest, SnapshotUsage},
            snapshots::{CHAIN_LABEL, IMAGE_LABEL, MANIFEST_LABEL},
        },
    },
    oci::{Digest, ImageName, RepositoryId},
    soci::{self, Offer, OfferedLayer},
    starts::Mount,
    store,
};

/// A plan is forgotten when containerd has asked for none of its layers for this long.
const PLAN_IDLE: Duration = Duration::from_secs(120);

/// These bound the outlines that are being decoded, and the small layers that are being downloaded.
static OUTLINES: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(CORES.clamp(2, 8)));
static DOWNLOADS: Semaphore = Semaphore::const_new(8);
/// What a mount does not need is done for this many layers at once, and after this time for one whose pack is streaming.
static AFTER_MOUNTS: Semaphore = Semaphore::const_new(4);
const PACK_FIRST: Duration = Duration::from_secs(1);
/// The stream of an image's packs waits this long for a layer's table, and then goes on without it.
const TABLE_PATIENCE: Duration = Duration::from_secs(5);

/// containerd's namespace, the repository and the image's manifest.
type PlanName = (String, RepositoryId, Digest);
/// The layers that the agent supplies, by their chain IDs.
type PullPlan = Arc<HashMap<String, PlannedLayer>>;

struct PlannedLayer {
    is_lowest: bool,
    is_last: bool,
    is_taken: AtomicBool,
    readied: Shared<BoxFuture<'static, Result<Readied, Error>>>,
}

#[derive(Clone)]
struct Readied(Arc<SnapshotDraft>, LayerSupply);

#[derive(Clone)]
enum LayerSupply {
    Lazy(Arc<Layer>),
    /// The blob is in containerd's content store, and must have this diff ID.
    Whole(Arc<Unpacking>, Digest),
}

pub struct LazyPulls {
    pub stories: Arc<PullStories>,
    records: Arc<SnapshotRecords>,
    mounts: Arc<LazyMounts>,
    finisher: Arc<Finisher>,
    sources: Arc<Sources>,
    pace: Arc<StartPace>,
    /// Each plan has the time of its last use.
    plans: Mutex<HashMap<PlanName, (PullPlan, Instant)>>,
    planning: Flights<PlanName, Result<PullPlan, Error>>,
}

impl LazyPulls {
    pub fn new(
        records: Arc<SnapshotRecords>,
        mounts: Arc<LazyMounts>,
        finisher: Arc<Finisher>,
        sources: Arc<Sources>,
        pace: Arc<StartPace>,
    ) -> Arc<Self> {
        let (stories, plans, planning) = Default::default();
        Arc::new(Self { stories, records, mounts, finisher, sources, pace, plans, planning })
    }

    /// Drops the repository's plans as a new pull begins, which may find other layers on the node, or another index.
    pub fn begin_pull(&self, repository: &RepositoryId) {
        self.plans.lock().retain(|(_, own, _), _| own != repository);
    }

    pub fn forget_idle_plans(&self) {
        self.plans.lock().retain(|_, (_, used_at)| used_at.elapsed() < PLAN_IDLE);
    }

    /// Returns true once the layer is a committed snapshot, and false if containerd is to unpack it.
    pub async fn supply(self: &Arc<Self>, request: &SnapshotRequest) -> Result<bool, Error> {
        let (settings, label) = (&self.sources.settings, |key| request.labels.get(key));
        let image = label(IMAGE_LABEL).and_then(|name| name.parse::<ImageName>().ok());
        let manifest = label(MANIFEST_LABEL).and_then(|digest| digest.parse().ok());
        let (Some(chain), Some(image), Some(manifest)) = (label(CHAIN_LABEL), image, manifest) else {
            return Ok(false);
        };
        self.stories.note_layer(manifest, &image, chain);
        let cause = if settings.leaving {
            "This node's setup is being removed.".into()
        } else if !settings.serves(&image.registry) {
            format!(
                "This node does not pull from {} through the proxy. Add it to the chart's upstreams, or to the proxy's \
                 upstreams and the node's --registry.",
                image.registry
            )
        } else {
            let supplied = self.supply_planned(request, chain, image, manifest).await;
            return supplied.inspect_err(|error| self.stories.note_cause(manifest, error.into()));
        };
        self.stories.note_cause(manifest, FullPullCause::Because(cause));
        Ok(false)
    }

    async fn supply_planned(
        self: &Arc<Self>,
        request: &SnapshotRequest,
        chain: &String,
        image: ImageName,
        manifest: Digest,
    ) -> Result<bool, Error> {
        let name = (request.namespace().into(), RepositoryId::new(&image.registry, &image.repository), manifest);
        let known = self.plans.lock().get_mut(&name).map(|(plan, used_at)| (plan.clone(), *used_at = Instant::now()));
        let plan = match known {
            Some((plan, ())) => plan,
            None => {
                let plan = self.planning.join(name.clone(), self.clone().plan(name.clone(), image, chain.clone()));
                self.wait(&name, plan).await?
            }
        };
        let Some(planned) = plan.get(chain) else { return Ok(false) };
        // A layer's table of files is right only for its place in the chain.
        if request.parent.is_empty() != planned.is_lowest {
            return Ok(false);
        }
        let Readied(draft, supply) = self.wait(&name, planned.readied.clone()).await?;
        if planned.is_taken.swap(true, Relaxed) {
            // An earlier pull has used this folder, and its snapshot has gone or has failed.
            self.plans.lock().remove(&name);
            return Ok(false);
        }
        self.pace.note_start();
        let (labels, parent) = (request.labels.clone(), request.parent.clone());
        let info = Snapshot { name: request.key.clone(), parent, kind: COMMITTED, labels, ..Snapshot::default() };
        let committed = match supply {
            LayerSupply::Lazy(layer) => {
                let this = self.clone();
                unblock(move || this.commit_lazy(&draft, &layer, info)).await
            }
            LayerSupply::Whole(unpacking, diff_id) => {
                Box::pin(self.commit_whole(&name, draft, unpacking, diff_id, info)).await
            }
        };
        if planned.is_last {
            self.end_plan(name);
        }
        committed.map(|()| true)
    }

    /// Leaves the pull's remaining layers to containerd, so that they do not ask for the index again.
    fn end_plan(&self, name: PlanName) {
        self.plans.lock().insert(name, (PullPlan::default(), Instant::now()));
    }

    /// Waits for `work`, unless the node's other containers then have to wait too.
    async fn wait<T>(&self, name: &PlanName, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        lock::unless_it_holds_up(&self.sources.settings.containerd, work).await.unwrap_or_else(|| {
            self.end_plan(name.clone());
            Err("containerd creates no other container while this pull waits".into())
        })
    }

    fn commit_lazy(&self, draft: &SnapshotDraft, layer: &Arc<Layer>, info: Snapshot) -> Result<(), Error> {
        let tree = layer.tree()?;
        let usage = SnapshotUsage { size: tree.disk_usage(), inodes: tree.files().len() as u64 };
        let others = self.mounts.layers().into_iter().map(|own| own.room_needed.load(Relaxed));
        check_room(&draft.folder, others.chain([usage.size, layer.source.blob.size]).fold(0, u64::saturating_add))?;
        let record = SnapshotRecord { info, usage, ..SnapshotRecord::default() };
        self.mounts.add(layer, || self.records.add(draft, record.clone()))?;
        self.finisher.begin(layer.clone(), &record);
        AGENT_METRICS.layers.with_label_values(&["mounted"]).inc();
        info!(image = layer.source.image, layer = %layer.source.blob.digest, "mounted a layer lazily");
        Ok(())
    }

    async fn commit_whole(
        self: &Arc<Self>,
        name: &PlanName,
        draft: Arc<SnapshotDraft>,
        unpacking: Arc<Unpacking>,
        diff_id: Digest,
        info: Snapshot,
    ) -> Result<(), Error> {
        let (this, folder, record) =
            (self.clone(), draft.folder.clone(), SnapshotRecord { info, ..SnapshotRecord::default() });
        let below = record.clone();
        let lay_out = move || {
            this.mounts
                .lowers(&below)
                .and_then(|(lowers, _)| overlay::make_upper(&folder, &lowers, None).map(|()| lowers))
        };
        if !self.wait(name, unpacking.apply(&draft.folder, &unblock(lay_out).await?, diff_id)).await? {
            return Err("a layer does not have the diff ID that its image's config gives".into());
        }
        let records = self.records.clone();
        unblock(move || records.add(&draft, SnapshotRecord { usage: disk_usage(&draft.folder.join(FILES)), ..record }))
            .await?;
        start_job("the end of a lease", async move { unpacking.release().await });
        Ok(())
    }

    /// `first` is the chain ID of the lowest layer that the node lacks. After a failure the plan is empty.
    async fn plan(self: Arc<Self>, name: PlanName, image: ImageName, first: String) -> Result<PullPlan, Error> {
        let (id, manifest) = (&name.1, name.2);
        let asked = self.sources.with_each_login(id, |login| {
            let sources = self.sources.clone();
            async move {
                let (remote, mut next) = (sources.at_proxy(id, login.as_ref(), None, None).await?, None);
                loop {
                    let page = remote.index_page(&manifest, next).await?;
                    match (page.offer, page.next) {
                        (None, more @ Some(_)) => {
                            // The proxy holds each request for a while, and this pause only bounds the rate.
                            next = sleep(Duration::from_millis(10)).map(|()| more).await;
                        }
                        (offer, _) => return Ok(offer),
                    }
                }
            }
        });
        // Nearly every node has no runtime with another snapshotter, and knows that without asking containerd.
        let plan = match Box::pin(other_sandboxes(&self.sources.settings.containerd)).await {
            Some(sandboxes) => {
                tell_sandboxes(&sandboxes);
                Ok(Err(FullPullCause::Because(format!(
                    "A pod on this node has a runtime class with the snapshotter {:?}, which needs whole images.",
                    sandboxes[0].snapshotter
                ))))
            }
            None => {
                let found = timeout(LONGEST_WAIT, Box::pin(self.sources.while_proxy_lives(asked))).await;
                found.doing("the index has not come").flatten().map(|offer| offer.ok_or(FullPullCause::NoIndex))
            }
        };
        let plan = plan.map(|offer| match offer {
            Ok(offer) => self.lay_out(&name, &image, &first, &offer),
            Err(cause) => {
                self.stories.note_cause(manifest, cause);
                PullPlan::default()
            }
        });
        if !plan.as_ref().is_err_and(super::sources::is_barred) {
            self.plans.lock().insert(name.clone(), (plan.clone().unwrap_or_default(), Instant::now()));
        }
        plan
    }

    fn lay_out(
        self: &Arc<Self>,
        (namespace, ..): &PlanName,
        image: &ImageName,
        first: &str,
        offer: &Offer,
    ) -> PullPlan {
        let (chains, mut lazy) = (Vec::from_iter(offer.chains().map(|chain| chain.to_string())), Vec::new());
        let shared = Start::new(offer.wants_pages);
        let start = chains.iter().position(|chain| chain == first).unwrap_or(chains.len());
        let mut wanted =
            Vec::from_iter(offer.layers[start..].iter().take_while(|layer| soci::is_archive(&layer.blob.media_type)));
        while wanted.pop_if(|layer| layer.lazy.is_none()).is_some() {}
        let planned = wanted.iter().zip(start..).map(|(&layer, nth)| {
            let from = Provenance {
                registry: image.registry.clone(),
                repository: image.repository.clone(),
                tickets: layer.tickets.clone(),
                fetched: Arc::default(),
            };
            let (this, draft, namespace) = (self.clone(), self.records.draft().map(Arc::new), namespace.clone());
            let OfferedLayer { blob, diff_id, lazy: offer, .. } = layer.clone();
            let work = match offer {
                Some(offer) => {
                    let (image, is_lowest, pulled_at) = (image.to_string(), nth == 0, Timestamp::now());
                    let source = LazySource { image, namespace, from, blob, diff_id, is_lowest, offer, pulled_at };
                    let made = draft.and_then(|draft| {
                        make_folder(&draft.folder.join(LAZY), 0o700)?;
                        let (sources, pace, folder) = (self.sources.clone(), self.pace.clone(), draft.folder.clone());
                        Ok((Layer::new(draft.id, folder, source, sources, pace, shared.clone()), draft))
                    });
                    let (loaded, is_loaded) = oneshot::channel();
                    lazy.extend(made.as_ref().ok().map(|(layer, _)| (layer.clone(), is_loaded)));
                    async move { this.ready_lazy(made?, loaded).await }.boxed()
                }
                None => async move {
                    let (draft, sources, _turn) = (draft?, this.sources.clone(), DOWNLOADS.acquire().await);
                    let unpacking =
                        Unpacking { sources, namespace, from, blob, snapshot: draft.id, is_background: false };
                    unpacking.download(0, SourceOrder::ProxyFirst, |_| async { Ok(()) }).await?;
                    Ok(Readied(draft, LayerSupply::Whole(unpacking.into(), diff_id)))
                }
                .boxed(),
            };
            let readied = start_job("the preparation of a layer", work)
                .map(|ended| ended.ok().flatten().ok_or("its preparation has failed")?);
            let is_last = nth + 1 == start + wanted.len();
            (
                chains[nth].clone(),
                PlannedLayer {
                    is_lowest: nth == 0,
                    is_last,
                    is_taken: false.into(),
                    readied: readied.boxed().shared(),
                },
            )
        });
        let plan = Arc::new(planned.collect());
        if shared.is_reported {
            let layers = lazy.iter().map(|(layer, _)| Arc::downgrade(layer)).collect();
            start_job(
                "the report of a start",
                pages::report(self.sources.clone(), image.to_string(), shared.clone(), layers),
            );
        }
        let sources = self.sources.clone();
        start_job("the stream of start packs", async move {
            let tables = lazy
                .into_iter()
                .map(|(layer, is_loaded)| timeout(TABLE_PATIENCE, with_pack(&sources, layer, is_loaded)));
            stream_packs(shared, join_all(tables).await.into_iter().flatten().flatten().collect()).await;
        });
        plan
    }

    /// `loaded` is told when the layer's files are known.
    async fn ready_lazy(
        &self,
        (layer, draft): (Arc<Layer>, Arc<SnapshotDraft>),
        loaded: oneshot::Sender<()>,
    ) -> Result<Readied, Error> {
        let (outline, own) =
            (self.sources.fetch_generated(&layer.source.from, layer.source.offer.outline).await?, layer.clone());
        let (folder, turn) = (draft.folder.join(LAZY), OUTLINES.acquire().await);
        let load = move || {
            let file = File::create(folder.join(OUTLINE))
                .and_then(|mut file| file.write_all(&outline).map(|()| file))
                .doing("cannot store an outline")?;
            own.load(|| Ok(outline)).map(|_| (folder, file))
        };
        let (folder, outline) = unblock(load).await?;
        drop(turn);
        let _ = loaded.send(());
        let source = store::json(&layer.source);
        unblock(move || write_durably(&folder.join(SOURCE), &source)).await?;
        let (sources, own) = (self.sources.clone(), Arc::downgrade(&layer));
        start_job("the rest of a mount", async move {
            sleep(if own.upgrade()?.source.offer.pack.is_some() { PACK_FIRST } else { Duration::ZERO }).await;
            let (_turn, layer) = (AFTER_MOUNTS.acquire().await, own.upgrade()?);
            // The read tells the proxy that this node has mounted the layer. Without the windows, it could not turn to the
            // registry. If the power fails before the outline is synced, the layer is finished before it is used again.
            let (notice, spans) = (layer.source.wanted(Mount::FIRST_RANGE, None, 0, false), layer.spans()?);
            Some(tokio::join!(sources.fetch(&notice), spans.load_windows(), unblock(move || outline.sync_data())))
        });
        Ok(Readied(draft, LayerSupply::Lazy(layer)))
    }
}

/// Returns the layer once it has the table of its pack. No mount waits for this, and a failure costs only speed.
async fn with_pack(sources: &Arc<Sources>, layer: Arc<Layer>, is_loaded: oneshot::Receiver<()>) -> Option<Arc<Layer>> {
    let (table, own) =
        (Box::pin(sources.fetch_generated(&layer.source.from, layer.source.offer.pack?)).await, layer.clone());
    is_loaded.await.ok()?;
    let take = move || {
        let table = table?;
        fs::write(own.folder.join(LAZY).join(PACK_TABLE), &table).doing("cannot store its table")?;
        own.take_pack(&table)
    };
    let (image, digest) = (&layer.source.image, layer.source.blob.digest);
    unblock(take)
        .await
        .inspect_err(|error| warn!(image, layer = %digest, %error, "a start goes on without its pack"))
        .ok()?;
    Some(layer)
}
