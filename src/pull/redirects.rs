//! Decides when a node fetches a layer from a signed URL and not from us, and finds that URL.

use std::{sync::Arc, time::Duration};

use super::SignedUrl;
use crate::{
    base::{clock::Timestamp, flight::Flights, lru::Lru},
    cache::{Lifetimes, RepoBlob, Saturation},
    config::{Config, Redirect, Rules},
    oci::{Digest, RepositoryId},
    upstream::{self, Remote},
};

/// An upstream's URL may not say when it expires, so it is tested again after this time.
const URL_REUSED_FOR: Duration = Duration::from_secs(10);
/// An upstream's URL that says when it expires must outlast its reuse by this time, for the node's way there.
const SPARE_LIFE: Duration = Duration::from_secs(5);
/// A smaller blob, such as a config, is not worth the client's extra round trip.
const SMALLEST: u64 = 1 << 20;

pub struct Redirects {
    rules: Rules,
    /// False if no rule ever redirects, which spares every blob request the matching of rules.
    is_possible: bool,
    saturation: Arc<Saturation>,
    urls: Lru<(RepositoryId, Digest), Option<SignedUrl>>,
    lookups: Flights<(RepositoryId, Digest), Option<SignedUrl>>,
}

impl Redirects {
    pub fn new(config: &Config, saturation: Arc<Saturation>) -> Arc<Self> {
        Arc::new(Self {
            rules: config.rules.clone(),
            is_possible: config.rules.may_redirect(),
            saturation,
            urls: Lru::new(10_000).time_to_live(URL_REUSED_FOR.min(Lifetimes::from(config).url / 4)),
            lookups: Flights::default(),
        })
    }

    fn when(&self, repository: &RepositoryId, blob: &RepoBlob) -> Redirect {
        let is_eligible =
            self.is_possible && (!blob.is_generated() || blob.made_from().is_some()) && blob.size() >= SMALLEST;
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

    /// Whether what an agent fetches ahead of its container is to be redirected now.
    pub fn are_for_reading_ahead(&self, repository: &RepositoryId, blob: &RepoBlob) -> bool {
        self.are_wanted(repository, blob)
            || (self.are_for_background(repository, blob) && self.saturation.is_saturated())
    }

    /// Returns the upstream's signed URL, or else the bucket's. Set `afresh` for a node whose URL may just have
    /// expired.
    pub async fn signed_url(&self, remote: &Remote, blob: &RepoBlob, afresh: bool) -> Option<SignedUrl> {
        let name = (remote.id().clone(), blob.digest());
        if let Some(url) = self.urls.get(&name).filter(|_| !afresh) {
            return url;
        }
        let when = self.when(remote.id(), blob);
        let is_theirs = blob.copy_of().is_none()
            && !blob.is_generated()
            && remote.config().takes_redirects(remote.registry(), when);
        let (from, blob, urls) = (remote.clone(), blob.clone(), self.urls.clone());
        let lookup = self.lookups.join(name.clone(), async move {
            let theirs = if is_theirs { from.briefly(from.signed_url(&name.1)).await } else { Ok(None) };
            let url = match theirs.map(|url| url.map(SignedUrl::new)) {
                Ok(Some(url)) => {
                    let needed_until = Timestamp::now().after(URL_REUSED_FOR + SPARE_LIFE);
                    url.expiry.is_none_or(|at| at > needed_until).then_some(url)
                }
                Ok(None) | Err::<_, upstream::Error>(_) => blob.bucket_url().await.map(SignedUrl::new),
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
