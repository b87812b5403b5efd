//! Decides when a node fetches a layer from a signed URL and not from us, and finds that URL.

use std::{ops::Range, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tracing::warn;

use super::{
    expiry,
    offload::{Choice, Offload, Read},
};
use crate::{
    cache::{Lifetimes, RepoBlob, Saturation},
    clock::Timestamp,
    config::{Config, Redirect, Rules},
    flight::Flights,
    learning::Mount,
    lru::{Lru, lru},
    oci::{Digest, RepositoryId},
    telemetry::{Throttle, metrics::METRICS},
    upstream::{self, Remote},
};

/// An upstream's URL may not say when it expires, so it is tested again after this time.
const URL_REUSED_FOR: Duration = Duration::from_secs(10);
/// An upstream's URL that says when it expires must outlast its reuse by this time, for the node's way there.
const SPARE_LIFE: Duration = Duration::from_secs(5);
/// A smaller blob, such as a config, is not worth the client's extra round trip.
const SMALLEST: u64 = 1 << 20;
/// A read that ends within this many bytes is for the gzip header, without which the mount fails.
const HEADER: u64 = 1024;
/// The most mounts whose routes are remembered, at about 800 bytes each.
const MAX_MOUNTS: u64 = 100_000;
const MOUNT_IDLE: Duration = Duration::from_secs(1800);
/// A snapshotter whose signed URL is refused asks for a new mount URL within this time.
const RENEWS_WITHIN: Duration = Duration::from_secs(3);

/// One range that a snapshotter asks for through a mount URL.
pub struct MountRead<'a> {
    pub label: &'a str,
    /// It is `None` once the label is too old to be checked.
    pub mount: Option<Mount>,
    pub node: u64,
    pub range: Range<u64>,
}

pub struct Redirects {
    rules: Rules,
    /// False if no rule ever redirects, which spares every blob request the matching of rules.
    is_possible: bool,
    saturation: Arc<Saturation>,
    urls: Lru<(RepositoryId, Digest), Option<String>>,
    lookups: Flights<(RepositoryId, Digest), Option<String>>,
    /// The key is the hash of a mount's label.
    mounts: Lru<blake3::Hash, Arc<Mutex<Offload>>>,
    /// The nodes and layers of the latest redirects, and when their URLs expire.
    latest: Lru<(u64, Digest), Option<Timestamp>>,
    complaints: Throttle,
}

impl Redirects {
    pub fn new(config: &Config, saturation: Arc<Saturation>) -> Arc<Self> {
        Arc::new(Self {
            rules: config.rules.clone(),
            is_possible: config.rules.may_redirect(),
            saturation,
            urls: lru(10_000).time_to_live(URL_REUSED_FOR.min(Lifetimes::from(config).url / 4)).build(),
            lookups: Flights::default(),
            mounts: lru(MAX_MOUNTS).time_to_idle(MOUNT_IDLE).build(),
            latest: lru(MAX_MOUNTS).time_to_live(RENEWS_WITHIN).build(),
            complaints: Throttle::default(),
        })
    }

    fn when(&self, repository: &RepositoryId, blob: &RepoBlob) -> Redirect {
        let is_eligible = self.is_possible && !blob.is_generated() && blob.size() >= SMALLEST;
        if is_eligible { self.rules.of(repository).redirect } else { Redirect::Never }
    }

    /// Whether every request for this blob is to be redirected now.
    pub fn are_wanted(&self, repository: &RepositoryId, blob: &RepoBlob) -> bool {
        match self.when(repository, blob) {
            Redirect::Never | Redirect::Background => false,
            Redirect::Saturated => self.saturation.is_saturated(),
            Redirect::Always => true,
        }
    }

    pub fn are_for_background(&self, repository: &RepositoryId, blob: &RepoBlob) -> bool {
        self.when(repository, blob) == Redirect::Background
    }

    /// Returns the URL for one read of a mount, unless the read is to be served. `is_usable` is asked about the URL.
    pub async fn for_read(
        &self,
        remote: &Remote,
        blob: &RepoBlob,
        MountRead { label, mount, node, range }: MountRead<'_>,
        is_usable: impl FnOnce(&str) -> bool,
    ) -> Option<String> {
        if range.end <= HEADER {
            return None;
        }
        let (is_hot, is_starting) =
            (blob.is_read_by_starts(&range), mount.is_some_and(|own| own.is_starting(Timestamp::now())));
        let read = Read { range, is_hot, is_starting, is_saturated: is_hot && self.saturation.is_saturated() };
        let offload = self.mounts.get_with(blake3::hash(label.as_bytes()), Arc::default);
        let choice = offload.lock().choose(&read, |from, to| blob.is_all_read_by_starts(from, to));
        if choice == Choice::NoRoute {
            self.note_failure(remote, "it has asked again for a read that was redirected");
        }
        if choice != Choice::Redirect {
            return None;
        }
        let url = self.signed_url(remote, blob, false).await.filter(|url| is_usable(url));
        if read.is_saturated {
            self.saturation.note_redirect(url.is_some());
        }
        if let Some(expiry) = url.as_deref().map(expiry::of) {
            offload.lock().note_redirect(&read.range, expiry);
            self.latest.insert((node, blob.copy_of().unwrap_or(blob.digest())), expiry);
        }
        url
    }

    /// Call this when a node asks for a mount URL. Returns whether it does so because a signed URL has refused it, in
    /// which case the snapshotter repeats its read only once. A URL that has expired says nothing about the node.
    pub fn has_been_refused(&self, remote: &Remote, node: u64, layer: Digest) -> bool {
        let is_refused = self.is_possible && self.latest.get(&(node, layer)).is_some_and(|at| !expiry::has_come(at));
        if is_refused {
            self.note_failure(remote, "it has asked for a new mount URL right after a redirect");
        }
        is_refused
    }

    fn note_failure(&self, remote: &Remote, sign: &str) {
        METRICS.redirect_failures.add(1, &[]);
        self.saturation.note_redirect(false);
        if self.complaints.allows() {
            warn!(repository = %remote, "a node cannot use signed URLs, so the proxy serves that mount itself: {sign}");
        }
    }

    /// Returns the upstream's signed URL, or else the bucket's. Set `afresh` for a node whose URL may just have
    /// expired.
    pub async fn signed_url(&self, remote: &Remote, blob: &RepoBlob, afresh: bool) -> Option<String> {
        let name = (remote.id().clone(), blob.digest());
        if let Some(url) = self.urls.get(&name).filter(|_| !afresh) {
            return url;
        }
        let when = self.when(remote.id(), blob);
        let is_theirs = blob.copy_of().is_none() && remote.config().takes_redirects(remote.registry(), when);
        let (from, blob, urls) = (remote.clone(), blob.clone(), self.urls.clone());
        let lookup = self.lookups.join(name.clone(), async move {
            let theirs = if is_theirs { from.briefly(from.signed_url(&name.1)).await } else { Ok(None) };
            let url = match theirs {
                Ok(Some(url)) => {
                    let needed_until = Timestamp::now().after(URL_REUSED_FOR + SPARE_LIFE);
                    expiry::of(&url).is_none_or(|at| at > needed_until).then_some(url)
                }
                Ok(None) | Err::<_, upstream::Error>(_) => blob.bucket_url().await,
            };
            if url.is_some() && when == Redirect::Background {
                blob.demote_cold();
            }
            urls.insert(name, url.clone());
            url
        });
        tokio::time::timeout(Duration::from_secs(1), lookup).await.ok()?
    }
}
