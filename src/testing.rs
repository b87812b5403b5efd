//! Runs the real services in the test's own process, in front of the fake registry.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr},
    ops::{Deref, Range},
    sync::Arc,
    time::Duration,
};

use rig::{Image, Layer, Origin};

use crate::{
    config::{Config, Settings},
    index::{Query, Referrers},
    oci::{Digest, Manifest, Reference},
    pull::Pulls,
    services::Services,
    soci::INDEX_V1,
    starts::{Client, learning::Learnt},
    store::Store,
    upstream::{Remote, Upstreams},
};

pub const MIB: usize = 1 << 20;
/// The address from which the bench pulls.
pub const NODE: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

pub struct Bench {
    services: Services,
    pub config: Config,
    pub origin: Origin,
    pub pulls: Arc<Pulls>,
    /// The origin's repository `app`.
    pub remote: Remote,
    _folder: tempfile::TempDir,
}

impl Bench {
    /// Runs `test` with these lines in the config file. Layers of any size are indexed.
    pub fn with(settings: &str, test: impl AsyncFnOnce(&Self)) {
        let (origin, folder) = (Origin::start(), rig::scratch());
        let (path, url) = (folder.path().join("config.toml"), origin.url());
        let common = "cache_dir = 'cache'\nmemory_size = '64MiB'\nmin_layer_size = '1B'";
        fs::write(&path, format!("{common}\n{settings}\n[[upstream]]\nname = 'origin.test'\nurl = '{url}'")).unwrap();
        let config = Config::load(Some(&path), Settings::default()).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let upstreams = runtime.block_on(Upstreams::new(&config.upstreams)).unwrap();
        let remote = Remote::new(upstreams.first().unwrap(), "app".parse().unwrap());
        let services = Services::new(&config, Store::open(&config).unwrap(), upstreams);
        runtime.block_on(services.policy.read());
        let bench = Self { pulls: services.pulls(&config), services, config, origin, remote, _folder: folder };
        runtime.block_on(async { tokio::time::timeout(Duration::from_secs(120), test(&bench)).await }).unwrap();
        // The runtime's tasks use the folder, so they end before it is removed.
        drop(runtime);
    }

    /// Pushes an image with one small layer for each seed.
    pub fn push(&self, tag: &str, seeds: &[u64]) -> Image {
        let image = Image::new(&Vec::from_iter(seeds.iter().map(|&seed| Layer::seeded(seed, 50_000))));
        self.origin.push("app", tag, &image);
        image
    }

    /// Gives an indexed layer a profile, and cuts its spans if that is worthwhile.
    pub async fn set_profile(&self, layer: Digest, hot: Vec<Range<u64>>) {
        let learnt = [(layer, Learnt { hot, ..Learnt::default() })].into();
        self.learning.adopt(&self.remote, &[layer], &learnt).await.unwrap();
    }

    pub async fn pull(&self, name: &str) -> Manifest {
        self.pulls.manifest(&self.remote, &tag(name), Client::Ordinary, NODE).await.unwrap().manifest
    }

    /// Asks for an image's indexes as a snapshotter does, through every page.
    pub async fn indexes_of(&self, subject: Digest, client: Client) -> Vec<Digest> {
        let mut query = Query {
            subject,
            artifact_type: Some(INDEX_V1),
            waited: Duration::ZERO,
            deadline: tokio::time::Instant::now(),
            client,
        };
        loop {
            query.deadline = tokio::time::Instant::now() + Query::PAGE_WAIT;
            match self.pulls.referrers(&self.remote, query).await.unwrap() {
                Referrers::Complete(listed) => return listed.iter().map(|index| index.digest().unwrap()).collect(),
                Referrers::Building { waited } => query.waited = waited,
            }
        }
    }
}

impl Deref for Bench {
    type Target = Services;

    fn deref(&self) -> &Services {
        &self.services
    }
}

pub fn tag(name: &str) -> Reference {
    Reference::Tag(name.parse().unwrap())
}

pub fn digest(text: &str) -> Digest {
    text.parse().unwrap()
}

/// Waits until `holds` is true. The bench's own time limit ends the wait.
pub async fn until(mut holds: impl AsyncFnMut() -> bool) {
    while !holds().await {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}
