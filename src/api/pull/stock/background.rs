//! Follows the background fetch of each mount, and redirects it under `redirect = "background"`.

use std::{ops::Range, sync::Arc, time::Duration};

use axum::response::Response;
use parking_lot::Mutex;
use tracing::warn;

use super::offload::{Handling, JudgedRead, Offload};
use crate::{
    api::pull::{blob::BlobRead, label::address_number},
    base::{clock::Timestamp, lru::Lru},
    cache::{RepoBlob, Saturation},
    oci::Digest,
    pull::{Redirects, SignedUrl},
    starts::{Mount, Sweep},
    telemetry::{Throttle, metrics::METRICS},
};

/// A read that ends within this many bytes is for the gzip header, without which the mount fails.
const HEADER: u64 = 1024;
/// The most mounts that are followed, at up to 800 bytes each.
const MAX_MOUNTS: u64 = 200_000;
const MOUNT_IDLE: Duration = Duration::from_secs(1800);
/// A snapshotter whose signed URL is refused asks for a new mount URL within this time.
const RENEWS_WITHIN: Duration = Duration::from_secs(3);

#[derive(Default)]
struct SweepState {
    sweep: Sweep,
    offload: Offload,
}

pub struct Background {
    redirects: Arc<Redirects>,
    saturation: Arc<Saturation>,
    /// The key is the hash of a mount's label, which still names the mount when it is too old to be checked.
    mounts: Lru<blake3::Hash, Arc<Mutex<SweepState>>>,
    /// The latest redirects, by their nodes and layers.
    latest: Lru<(u64, Digest), SignedUrl>,
    complaints: Throttle,
}

impl Background {
    pub fn new(redirects: Arc<Redirects>, saturation: Arc<Saturation>) -> Self {
        let mounts = Lru::new(MAX_MOUNTS).time_to_idle(MOUNT_IDLE);
        let latest = Lru::new(MAX_MOUNTS).time_to_live(RENEWS_WITHIN);
        Self { redirects, saturation, mounts, latest, complaints: Throttle::default() }
    }

    fn state_of(&self, label: &str) -> Arc<Mutex<SweepState>> {
        self.mounts.get_with(blake3::hash(label.as_bytes()), Arc::default)
    }

    /// Works out whether a read through a mount URL is a start's, the background fetch's, or neither.
    pub fn judge(&self, label: &str, mount: Option<Mount>, blob: &RepoBlob, range: &Range<u64>) -> JudgedRead {
        let (now, is_hot) = (Timestamp::now(), blob.is_read_by_starts(range));
        let is_starting = mount.is_some_and(|mount| mount.is_starting(now));
        let step =
            || self.state_of(label).lock().sweep.step(range, now, |from, to| blob.is_all_read_by_starts(from, to));
        JudgedRead { range: range.clone(), is_hot, is_starting, step: (!is_hot && !is_starting).then(step).flatten() }
    }

    /// Redirects one read of a mount to a signed URL, if no start waits for it.
    pub async fn redirect(
        &self,
        read: &BlobRead<'_>,
        label: &str,
        blob: &RepoBlob,
        judged: JudgedRead,
    ) -> Option<Response> {
        if judged.range.end <= HEADER || !self.redirects.are_for_background(read.pull.pass.remote.id(), blob) {
            return None;
        }
        let (state, is_saturated) = (self.state_of(label), judged.is_hot && self.saturation.is_saturated());
        let handling = state.lock().offload.choose(&judged, is_saturated);
        if handling == Handling::NoRoute {
            self.note_failure(read, "it has asked again for a read that was redirected");
        }
        if handling != Handling::Redirect {
            return None;
        }
        let url = Box::pin(read.signed_url(blob, false)).await;
        if is_saturated {
            self.saturation.note_redirect(url.is_some());
        }
        let url = url?;
        state.lock().offload.note_redirect(&judged, url.expiry);
        self.latest.insert((address_number(&read.api.access, &read.pull.peer), blob.layer()), url.clone());
        Some(read.redirect_to(&url, blob, &judged.range))
    }

    /// Call this when a node asks for a mount URL. Returns whether it does so because a signed URL has refused it, in
    /// which case the snapshotter repeats its read only once. A URL that has expired says nothing about the node.
    pub fn has_been_refused(&self, read: &BlobRead<'_>, blob: &RepoBlob) -> bool {
        let latest = self.latest.get(&(address_number(&read.api.access, &read.pull.peer), blob.layer()));
        let is_refused = latest.is_some_and(|url| !url.expiry.is_some_and(Timestamp::has_come));
        if is_refused {
            self.note_failure(read, "it has asked for a new mount URL right after a redirect");
        }
        is_refused
    }

    fn note_failure(&self, read: &BlobRead<'_>, sign: &str) {
        METRICS.redirect_failures.add(1, &[]);
        self.saturation.note_redirect(false);
        if self.complaints.allows() {
            let repository = &read.pull.pass.remote;
            warn!(%repository, "a node cannot use signed URLs, so the proxy serves that mount itself: {sign}");
        }
    }
}
