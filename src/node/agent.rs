//! The agent, which is containerd's snapshotter. It mounts an image's layers lazily, and then finishes their pull.
//! Each module here uses only those that are listed after it.
//!
//! - `grpc` serves containerd's snapshot API from the `snapshotter`, and `mirror` passes containerd's pulls on.
//! - `events` tells `pods` the `stories` of their `pulls`, which decides which layers are lazy, with an eye on other `runtimes`
//!   and on containerd's `lock`. `pages` reports what a start has read, and `stream` brings in the packs of earlier starts.
//! - `early` unpacks the layers that are left to containerd, ahead of their turn.
//! - `finish` has containerd `unpack` a lazy layer, at the right `pace`, and `verify` compares the result.
//! - `mounts` keeps each lazy `layer` mounted through `fuse`, and `idmap` shifts owners for user namespaces.
//! - `ahead` records each read for its `start`, and reads ahead of it, by a `guess` and through the `pusher`.
//! - `pack`, `pack_map`, `spans` and `windows` hold what has been fetched of a layer, from its `sources`, with the pulls'
//!   `logins`.
//! - `overlay` lays a snapshot out, `snapshots` keeps the records, and `keeper` has systemd hold the descriptors that must
//!   outlive this process.

mod grpc;

mod mirror;

mod snapshotter;

mod events;

mod pulls;

mod early;

mod stories;

mod runtimes;

mod pods;

mod lock;

mod pages;

mod stream;

mod finish;

mod unpack;

mod verify;

mod mounts;

mod fuse;

mod idmap;

mod ahead;

mod guess;

mod pusher;

mod layer;

mod start;

mod pack;

mod pack_map;

mod spans;

mod windows;

mod sources;

mod logins;

mod pace;

mod overlay;

mod snapshots;

mod keeper;

mod metrics;

mod rounds;

mod settings;

mod status;

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    net::TcpListener,
    os::unix::{fs::DirBuilderExt, net::UnixListener},
    sync::Arc,
    time::Duration,
};

use axum::serve::ListenerExt;

use sd_notify::NotifyState;
use tokio::time::{sleep, timeout};
use tracing::info;

use self::{
    early::EarlyUnpacks, events::PodEvents, finish::Finisher, keeper::Inherited, mounts::LazyMounts, pace::StartPace,
    pulls::LazyPulls, snapshots::SnapshotRecords, snapshotter::Snapshotter, sources::Sources,
};
pub use self::{
    metrics::AGENT_METRICS,
    mounts::clear_run_folder,
    pusher::serve_pushes,
    rounds::Rounds,
    settings::{AgentSettings, USUAL_MIRROR},
    status::{AgentStatus, finish_now},
};
pub use super::host::layout::AGENT_CONFIG;
use super::{
    Doing, Error,
    containerd::{Runtime, carry::adopt_images},
    host::AGENT,
};
use crate::{base::tasks::unblock, soci::NodeStatus};

/// The calls under way get this long to end when the agent stops. Reads are served meanwhile.
const DRAIN: Duration = Duration::from_secs(2);
const TIDY_EVERY: Duration = Duration::from_millis(500);
const ADOPT_EVERY: Duration = Duration::from_millis(300);
const RUNTIMES_EVERY: Duration = Duration::from_secs(2);
const CLEAN_EVERY: Duration = Duration::from_secs(60);

pub struct Agent {
    pub settings: Arc<AgentSettings>,
    snapshotter: Arc<Snapshotter>,
    sources: Arc<Sources>,
    /// The socket for containerd's calls, and the mirror's.
    listeners: (UnixListener, TcpListener),
    /// The lock that keeps a second agent out of the data folder.
    _lock: File,
}

impl Agent {
    /// Takes over from the last agent. This needs neither the network nor containerd, which asks for mounts as it starts.
    pub fn start(settings: AgentSettings) -> Result<Self, Error> {
        let (settings, mut inherited) = (Arc::new(settings), Inherited::take()?);
        for folder in [&settings.data, &settings.run] {
            let made = DirBuilder::new().recursive(true).mode(0o700).create(folder);
            made.doing(format_args!("cannot make {}", folder.display()))?;
        }
        let lock = File::open(&settings.data).doing("cannot open the data folder")?;
        lock.try_lock().doing(format_args!("another agent uses {}", settings.data.display()))?;
        let socket = settings.socket();
        let calls = inherited.listener("calls", || {
            let _ = fs::remove_file(&socket);
            UnixListener::bind(&socket).doing(format_args!("cannot listen on {}", socket.display()))
        })?;
        let mirror = inherited.listener(&format!("mirror-{}", settings.mirror.port()), || {
            TcpListener::bind(settings.mirror).doing(format_args!("cannot listen on {}", settings.mirror))
        })?;

        let (records, sources) = (SnapshotRecords::open(&settings.data)?, Sources::new(settings.clone()));
        let pace = StartPace::new(settings.finish_after.0, settings.leaving);
        let mounts = LazyMounts::take_over(&records, &sources, &pace, inherited)?;
        let (finisher, all) = (Finisher::new(records.clone(), mounts.clone(), sources.clone()), records.all());
        for layer in mounts.layers() {
            all.iter().filter(|record| record.id == layer.id).for_each(|record| finisher.begin(layer.clone(), record));
        }
        let pulls = LazyPulls::new(records.clone(), mounts.clone(), finisher, sources.clone(), pace.clone());
        let events = PodEvents::start(records.clone(), mounts.clone(), sources.clone(), pulls.stories.clone());
        let (stopping, cleaning) = Default::default();
        let early = Some(EarlyUnpacks::new(records.clone(), settings.containerd.clone())).filter(|_| !settings.leaving);
        let snapshotter = Arc::new(Snapshotter { records, mounts, pulls, early, events, pace, stopping, cleaning });
        Ok(Self { settings, snapshotter, sources, listeners: (calls, mirror), _lock: lock })
    }

    /// Serves until `stop` completes, and leaves the mounts to the next agent.
    pub async fn serve(&self, stop: impl Future) -> Result<(), Error> {
        let Self { snapshotter, sources, listeners: (calls, mirror), .. } = self;
        let calls = calls.set_nonblocking(true).and_then(|()| calls.try_clone()?.try_into());
        let mirror = mirror.set_nonblocking(true).and_then(|()| mirror.try_clone()?.try_into());
        let (calls, mirror): (tokio::net::UnixListener, tokio::net::TcpListener) =
            (calls.doing("cannot use the agent's socket")?, mirror.doing("cannot use the mirror's socket")?);
        let stopping = || snapshotter.stopping();
        let calls = axum::serve(calls, grpc::router(snapshotter.clone())).with_graceful_shutdown(stopping());
        let mirror = mirror.tap_io(|socket| drop(socket.set_nodelay(true)));
        let mirror = axum::serve(mirror, mirror::router(snapshotter.clone(), sources.clone()));
        let mut serving = Box::pin(async { tokio::try_join!(calls, mirror.with_graceful_shutdown(stopping())) });

        let _ = sd_notify::notify(&[NotifyState::Ready]);
        info!("the agent has started");
        tokio::select! {
            ended = &mut serving => return ended.map(drop).doing("a listener has failed"),
            () = Box::pin(self.keep_house()) => {}
            _ = stop => {}
        }
        snapshotter.stopping.send_replace(true);
        let _ = timeout(DRAIN, serving).await;
        let mounts = snapshotter.mounts.clone();
        unblock(move || mounts.hand_over()).await;
        Ok(())
    }

    async fn keep_house(&self) {
        let tidy = async {
            loop {
                let (snapshotter, sources) = (self.snapshotter.clone(), self.sources.clone());
                unblock(move || sources.logins.sweep(&snapshotter.mounts.tidy())).await;
                pusher::end_if_idle();
                sleep(TIDY_EVERY).await;
            }
        };
        // containerd starts after the agent, and lists images that it cannot unpack until they have been carried over.
        let adopt = async {
            while Runtime::connect(&self.settings.containerd).await.is_err() {
                sleep(ADOPT_EVERY).await;
            }
            let mut rounds = Rounds::new("carry the node's images over", ADOPT_EVERY);
            while !self.settings.leaving && !rounds.is_done(adopt_images(&self.settings.containerd, AGENT).await).await
            {
            }
        };
        // A pull that is given up leaves the folders that were ready for its other layers.
        let clean = async {
            loop {
                self.snapshotter.pulls.forget_idle_plans();
                self.snapshotter.clone().clean_up().await;
                sleep(CLEAN_EVERY).await;
            }
        };
        // A pod of another runtime may want an image that is lazy, and its container cannot be made until that is finished.
        let make_way = async {
            loop {
                sleep(RUNTIMES_EVERY).await;
                if !self.unfinished().is_empty() && runtimes::other_sandboxes(&self.settings.containerd).await.is_some()
                {
                    self.snapshotter.pace.hurry();
                }
            }
        };
        tokio::join!(tidy, adopt, clean, make_way, self.sources.watch_proxy());
    }

    /// The images that have unfinished layers, sorted.
    pub fn unfinished(&self) -> Vec<String> {
        let layers = self.snapshotter.mounts.layers().into_iter().filter(|layer| !layer.is_finished());
        BTreeSet::from_iter(layers.map(|layer| layer.source.image.clone())).into_iter().collect()
    }

    /// Tells the proxy how the node is.
    pub async fn report(&self, status: NodeStatus) -> Result<(), Error> {
        let status = NodeStatus { layers: self.snapshotter.records.layers(), ..status };
        self.sources.report(&status.with_unfinished(&self.unfinished())).await
    }
}
